//! Calls to the operator's identity services.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode, Uri, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

/// Also the longest that a request waits to be identified.
pub const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_BODY: usize = 1 << 20;

pub struct Fetcher(Client<HttpsConnector<HttpConnector>, Empty<Bytes>>);

impl Fetcher {
    pub fn new(trust: &rustls::ClientConfig) -> Self {
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(trust.clone())
            .https_or_http()
            .enable_http1()
            .build();
        Self(
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(Duration::from_secs(4))
                .build(connector),
        )
    }

    pub async fn get(&self, url: &Uri, authorization: Option<HeaderValue>) -> Result<(StatusCode, Bytes)> {
        let mut request = Request::get(url)
            .header(header::ACCEPT, "application/json")
            .header(header::USER_AGENT, "limiter")
            .body(Empty::new())?;
        request.headers_mut().extend(authorization.map(|value| (header::AUTHORIZATION, value)));
        let call = async {
            let (head, body) = self.0.request(request).await?.into_parts();
            Ok((
                head.status,
                Limited::new(body, LONGEST_BODY).collect().await.map_err(|error| anyhow!(error))?.to_bytes(),
            ))
        };
        tokio::time::timeout(PATIENCE, call).await.context("no answer in time")?
    }
}
