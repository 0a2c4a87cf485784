//! Answers a gateway that asks whether a request may pass, and does the proxying itself.

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode, Uri};

use super::answers::{self, Echo};
use super::body::Content;
use super::client::Client;
use super::judge::{Case, Judgement, judge};
use super::{Failure, headers};
use crate::config::Config;

/// nginx's `auth_request` passes on only 401 and 403, and no body. On this path a refusal is a 403 that
/// carries its status and body in headers.
const NGINX: &str = "/nginx";

pub async fn answer(client: &Client, config: &Config, head: Parts) -> Response<Content> {
    // gRPC refuses with a 200, which the gateway would take for a yes.
    let echo = Echo { grpc: false, ..Echo::of(config, &head.headers) };
    let original = |names: [&str; 2]| {
        names.into_iter().find_map(|name| head.headers.get(name)).map(HeaderValue::as_bytes)
    };
    let method = original(["x-forwarded-method", "x-original-method"])
        .and_then(|method| Method::from_bytes(method).ok());
    // The query is not needed, and gateways let odder ones through than `Uri` does.
    let uri = original(["x-forwarded-uri", "x-original-uri"])
        .and_then(|uri| uri.split(|&byte| byte == b'?').next())
        .map(String::from_utf8_lossy);
    let (Some(method), Some(uri)) = (method, uri) else {
        client.worker.tally().failures(Failure::NoOriginalRequest).up();
        return answers::failure(Failure::NoOriginalRequest, &echo);
    };
    let absolute = Some(&uri).filter(|uri| !uri.starts_with('/')).and_then(|uri| uri.parse::<Uri>().ok());
    let path = absolute.as_ref().map_or(&*uri, Uri::path);

    let case = Case { method: &method, path, headers: &head.headers, bodiless: true, ticket: None };
    let judgement = judge(client, config, case).await;
    let Judgement { caller, decision, .. } = &judgement;
    let log = |status| {
        client.worker.shared.access_log.add(&method, path, echo.request_id.as_ref(), &judgement, status)
    };
    if let Some(refused) = decision.as_ref().filter(|decision| decision.refuses()) {
        let refusal = answers::refusal(config, refused, &echo);
        log(refusal.status());
        return if head.uri.path() == NGINX { for_nginx(refusal) } else { refusal };
    }
    let mut response = Response::new(Content::Own(Bytes::new()));
    // Present even when empty, so that a gateway which copies it always overwrites the client's own.
    response.headers_mut().insert(
        headers::X_LIMITER_TENANT,
        headers::value(caller.tenant().map_or(Vec::new(), |tenant| tenant.name.as_bytes().to_vec())),
    );
    log(response.status());
    decision.as_ref().inspect(|decision| answers::stamp(response.headers_mut(), config, decision, &echo));
    response
}

fn for_nginx(refusal: Response<Content>) -> Response<Content> {
    let (mut head, Content::Own(body)) = refusal.into_parts() else { unreachable!("refusals are our own") };
    let line: Vec<_> =
        body.trim_ascii().iter().map(|&byte| if byte.is_ascii_control() { b' ' } else { byte }).collect();
    head.headers.insert(
        "x-limiter-status",
        std::mem::replace(&mut head.status, StatusCode::FORBIDDEN).as_u16().into(),
    );
    head.headers.insert("x-limiter-body", headers::value(line));
    Response::from_parts(head, Content::Own(Bytes::new()))
}
