//! What changes in a message on its way through.

use std::net::IpAddr;
use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Uri, Version};

use super::Failure;
use crate::config::Config;
use crate::policy::Tenant;

pub const CLOSE: HeaderValue = HeaderValue::from_static("close");
const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const X_LIMITER_TENANT: HeaderName = HeaderName::from_static("x-limiter-tenant");

/// Refuses what two servers could read in two ways. hyper has checked the lengths.
pub fn validate(head: &Parts) -> Result<(), Failure> {
    if head.method == Method::CONNECT {
        return Err(Failure::Unsupported);
    }
    let hosts = head.headers.get_all(header::HOST).iter().count();
    let needs_host = head.version == Version::HTTP_11 && head.uri.authority().is_none();
    let has_path =
        head.uri.path().starts_with('/') || head.method == Method::OPTIONS && head.uri.path() == "*";
    if hosts > 1 || hosts == 0 && needs_host || !has_path {
        return Err(Failure::Malformed);
    }
    match head.headers.get_all(header::TRANSFER_ENCODING).iter().enumerate().last() {
        Some((earlier, coding)) if earlier > 0 || !is_chunked(coding) => Err(Failure::AmbiguousFraming),
        _ => Ok(()),
    }
}

/// Turns a client's request into ours.
pub fn to_upstream(head: &mut Parts, config: &Config, peer: IpAddr, tenant: Option<&Arc<Tenant>>) {
    let trusted = config.identity.trusted_proxies.contains(peer);
    let headers = &mut head.headers;
    let wants_trailers = tokens(headers, header::TE).any(|coding| coding.eq_ignore_ascii_case("trailers"));
    // hyper sends `100 Continue` when the body is first read.
    strip(headers, |name| is_ours(name) || name == "expect" || !trusted && is_forwarding(name));
    if wants_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }

    let mut chain = Vec::new();
    for earlier in headers.get_all(X_FORWARDED_FOR) {
        chain.extend_from_slice(earlier.as_bytes());
        chain.extend_from_slice(b", ");
    }
    chain.extend_from_slice(peer.to_string().as_bytes());
    headers.insert(X_FORWARDED_FOR, value(chain));
    headers.entry(X_FORWARDED_PROTO).or_insert(HeaderValue::from_static("http"));
    if let Some(tenant) = tenant {
        headers.insert(X_LIMITER_TENANT, value(tenant.name.as_bytes().to_vec()));
    }

    let authority = |uri: &Uri| {
        uri.authority()
            .map(|authority| value(authority.as_str().rsplit('@').next().unwrap_or_default().to_owned()))
    };
    if let Some(host) = authority(&head.uri) {
        headers.insert(header::HOST, host);
        head.uri = origin_form(&head.uri);
    } else if head.version == Version::HTTP_10 && !headers.contains_key(header::HOST) {
        headers.extend(authority(&config.upstream.uri).map(|host| (header::HOST, host)));
    }
    head.version = Version::HTTP_11;
}

/// Turns the upstream's response into ours.
pub fn to_client(head: &mut http::response::Parts) {
    if let Some(coding) = head.headers.get(header::TRANSFER_ENCODING) {
        // hyper frames the body anew. Any other coding is part of the content.
        if is_chunked(coding) {
            head.headers.remove(header::TRANSFER_ENCODING);
        }
        head.headers.remove(header::CONTENT_LENGTH);
    }
    strip(&mut head.headers, |_| false);
    head.version = Version::HTTP_11;
}

/// Whether only the limiter may send this header. CGI and its heirs read `_` as `-`.
pub fn is_ours(name: &str) -> bool {
    has_prefix(name, "x-limiter-")
}

/// Removes the hop-by-hop headers, and those that `also` picks.
pub fn strip(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let goes = |name: &str| {
        matches!(
            name,
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "te"
                | "upgrade"
        ) || also(name)
    };
    let mut names: Vec<_> = headers.keys().filter(|name| goes(name.as_str())).cloned().collect();
    if names.is_empty() {
        return;
    }
    let listed =
        tokens(headers, header::CONNECTION).filter(|token| !token.eq_ignore_ascii_case("keep-alive"));
    let frames = [header::HOST, header::CONTENT_LENGTH, header::TRANSFER_ENCODING];
    names.extend(listed.filter_map(|token| token.parse().ok()).filter(|name| !frames.contains(name)));
    for name in names {
        headers.remove(name);
    }
}

/// The items of a header that is a list.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .filter_map(|token| str::from_utf8(token.trim_ascii()).ok())
}

/// `bytes` must have no control characters.
pub fn value(bytes: impl Into<bytes::Bytes>) -> HeaderValue {
    HeaderValue::from_maybe_shared(bytes.into())
        .expect("the text comes from headers, numbers and checked names")
}

fn is_forwarding(name: &str) -> bool {
    name == "forwarded" || has_prefix(name, "x-forwarded-") || has_prefix(name, "x-real-ip")
}

fn has_prefix(name: &str, prefix: &str) -> bool {
    name.len() >= prefix.len()
        && name
            .bytes()
            .zip(prefix.bytes())
            .all(|(own, wanted)| own == wanted || (own, wanted) == (b'_', b'-'))
}

fn is_chunked(coding: &HeaderValue) -> bool {
    coding.as_bytes().eq_ignore_ascii_case(b"chunked")
}

fn origin_form(uri: &Uri) -> Uri {
    match (uri.path_and_query(), uri.query()) {
        (Some(path), _) if path.as_str().starts_with('/') => path.clone().into(),
        (_, Some(query)) => format!("/?{query}").parse().unwrap_or_default(),
        _ => Uri::default(),
    }
}
