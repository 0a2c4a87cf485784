//! The API behind the proxy.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::Uri;
use rustls::ClientConfig;
use serde::Deserialize;

use super::values::FromText;

pub struct Upstream {
    pub endpoint: Endpoint,
    pub protocol: Protocol,
    /// For an `https` upstream: one that offers HTTP/1.1, and one that offers HTTP/2.
    pub tls: Option<[Arc<ClientConfig>; 2]>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// HTTP/2 for gRPC, and HTTP/1.1 for the rest.
    #[default]
    Auto,
    Http1,
    Http2,
}

impl Upstream {
    pub(super) fn new(endpoint: Endpoint, protocol: Protocol, tls: &ClientConfig) -> Self {
        let offering = |protocol: &str| {
            let mut tls = tls.clone();
            tls.alpn_protocols = vec![protocol.into()];
            Arc::new(tls)
        };
        Self { tls: endpoint.is_secure().then(|| ["http/1.1", "h2"].map(offering)), endpoint, protocol }
    }
}

/// A server to connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub uri: Uri,
}

impl Endpoint {
    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.uri.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.uri.port_u16().unwrap_or(if self.is_secure() { 443 } else { 80 })
    }

    pub fn is_secure(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }

    /// A URL that may have a path. It may also hold a password, so errors do not repeat it.
    pub(super) fn with_path(text: &str) -> Result<Self, String> {
        let uri: Uri = text.parse().map_err(|_| "this is not a URL")?;
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        let host = uri.host().unwrap_or_default();
        if !matches!(uri.scheme_str(), Some("http" | "https")) || host.is_empty() || authority.contains('@') {
            return Err("the URL does not start with http:// or https:// and a host".into());
        }
        if authority.len() > host.len() && uri.port_u16().is_none_or(|port| port == 0) {
            return Err("the URL's port is not a number from 1 to 65535".into());
        }
        Ok(Self { uri })
    }

    pub(super) fn address(&self) -> Option<IpAddr> {
        if self.host() == "localhost" { Some([127, 0, 0, 1].into()) } else { self.host().parse().ok() }
    }

    pub(super) fn is(&self, listener: SocketAddr) -> bool {
        let covers = |address: IpAddr| {
            address == listener.ip() || listener.ip().is_unspecified() && address.is_loopback()
        };
        self.port() == listener.port() && self.address().is_some_and(covers)
    }
}

impl FromText for Endpoint {
    const FORM: &str = r#"a URL without a path, such as "http://127.0.0.1:9000""#;

    fn from_text(text: &str) -> Result<Self, String> {
        let endpoint = Self::with_path(text)?;
        if endpoint.uri.path_and_query().is_some_and(|path| path != "/") {
            return Err("the URL has a path, but requests are forwarded unchanged".into());
        }
        Ok(endpoint)
    }
}
