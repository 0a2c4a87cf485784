//! The demo's upstream and its client.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_local};

/// The API has this many workers, and a payment or a report takes one for this long.
const WORKERS: usize = 12;
const WORK: Duration = Duration::from_millis(40);
pub const CAPACITY: u32 = WORKERS as u32 * 1000 / WORK.as_millis() as u32;

static FREE_WORKERS: Semaphore = Semaphore::const_new(WORKERS);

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
    if !request.uri().path().starts_with("/v1/orders") {
        let _worker = FREE_WORKERS.acquire().await;
        tokio::time::sleep(WORK).await;
    }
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

/// Sends `per_second` requests a second, answered or not. Returns each one's status and latency.
pub async fn offer(
    address: SocketAddr,
    key: &str,
    request: (&'static str, &'static str),
    per_second: u32,
    seconds: u32,
) -> Result<Vec<(StatusCode, Duration)>> {
    let (mut calls, mut pace) = (JoinSet::new(), tokio::time::interval(Duration::from_secs(1) / per_second));
    for _ in 0..per_second * seconds {
        pace.tick().await;
        let (key, started) = (key.to_owned(), Instant::now());
        calls.spawn_local(async move {
            let response = Client::connect(address, &key).await?.send(request.0, request.1).await?;
            Ok((response.status(), started.elapsed()))
        });
    }
    calls.join_all().await.into_iter().collect()
}
