//! The demo's upstream and its client.

use std::convert::Infallible;
use std::net::SocketAddr;

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_local;

/// Starts an API that says who called it.
pub async fn start_upstream() -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    spawn_local(async move {
        while let Ok((stream, _)) = listener.accept().await {
            spawn_local(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service_fn(answer)),
            );
        }
    });
    Ok(address)
}

async fn answer(request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    let tenant = request.headers().get("x-limiter-tenant").and_then(|tenant| tenant.to_str().ok());
    let body = serde_json::json!({ "served": request.uri().path(), "tenant": tenant });
    Ok(Response::new(format!("{body}\n").into()))
}

/// A keep-alive connection with one key.
pub struct Client {
    sender: SendRequest<Empty<Bytes>>,
    key: String,
}

impl Client {
    pub async fn connect(address: SocketAddr, key: &str) -> Result<Self> {
        let (sender, connection) = handshake(TokioIo::new(TcpStream::connect(address).await?)).await?;
        spawn_local(connection);
        Ok(Self { sender, key: key.into() })
    }

    pub async fn send(&mut self, method: &str, path: &str) -> Result<Response<Bytes>> {
        let request = Request::builder().method(method).uri(path).header(header::HOST, "demo");
        let request =
            request.header(header::AUTHORIZATION, format!("Bearer {}", self.key)).body(Empty::new())?;
        self.sender.ready().await?;
        let (head, body) = self.sender.send_request(request).await?.into_parts();
        Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    }
}
