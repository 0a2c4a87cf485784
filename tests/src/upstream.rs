//! An API that reports what it received. Its query makes it misbehave.
//!
//! | query | does |
//! |---|---|
//! | `sleep=MS` | waits before it answers |
//! | `status=N` | answers with that status |
//! | `header=NAME:VALUE` | adds that header |
//! | `bytes=N` | sends N zeros in place of the report |
//! | `events=N&pause=MS` | sends N server-sent events, each with the time |
//! | `echo` | streams the request's body back |

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Channel, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::sync::oneshot;

pub type Body = BoxBody<Bytes, hyper::Error>;

pub struct Upstream {
    pub address: SocketAddr,
    counts: Arc<[AtomicU64; 2]>,
    _stop: oneshot::Sender<()>,
}

impl Upstream {
    pub fn start(address: SocketAddr) -> Self {
        Self::with(address, answer)
    }

    /// Serves HTTP/1.1 and HTTP/2 with `handler`, until it is dropped.
    pub fn with<F>(
        address: SocketAddr,
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = hyper::Result<Response<Body>>> + Send + 'static,
    {
        let listener = limiter_daemon::proxy::listen(address).unwrap();
        let counts = Arc::new([0, 0].map(AtomicU64::new));
        let (_stop, stopped) = oneshot::channel();
        let counted = Arc::clone(&counts);
        let serve = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                counted[0].fetch_add(1, SeqCst);
                let (counted, handler) = (Arc::clone(&counted), handler.clone());
                let service = hyper::service::service_fn(move |request| {
                    counted[1].fetch_add(1, SeqCst);
                    handler(request)
                });
                tokio::spawn(async move {
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection_with_upgrades(TokioIo::new(stream), service)
                        .await
                });
            }
        };
        std::thread::spawn(move || {
            runtime().block_on(async {
                tokio::select! {
                    () = serve => {}
                    _ = stopped => {}
                }
            });
        });
        Self { address, counts, _stop }
    }

    pub fn connections(&self) -> u64 {
        self.counts[0].load(SeqCst)
    }

    pub fn requests(&self) -> u64 {
        self.counts[1].load(SeqCst)
    }
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

pub async fn answer(request: Request<Incoming>) -> hyper::Result<Response<Body>> {
    let (head, mut body) = request.into_parts();
    let pairs = head
        .uri
        .query()
        .unwrap_or_default()
        .split('&')
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let query: HashMap<_, _> = pairs.clone().collect();
    let number = |name| query.get(name).map(|number| number.parse::<u64>().unwrap());
    let mut response = Response::builder().status(number("status").unwrap_or(200) as u16);
    for (name, value) in
        pairs.filter(|(key, _)| *key == "header").filter_map(|(_, header)| header.split_once(':'))
    {
        response = response.header(name, value);
    }
    if query.contains_key("echo") {
        return Ok(response.body(body.boxed()).unwrap());
    }
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        length += frame?.data_ref().map_or(0, Bytes::len);
    }
    if let Some(millis) = number("sleep") {
        tokio::time::sleep(Duration::from_millis(millis)).await;
    }
    let body = if let Some(bytes) = number("bytes") {
        zeros(bytes as usize)
    } else if let Some(count) = number("events") {
        events(count, Duration::from_millis(number("pause").unwrap()))
    } else {
        let joined = |name| {
            head.headers
                .get_all(name)
                .iter()
                .map(|value| String::from_utf8_lossy(value.as_bytes()))
                .collect::<Vec<_>>()
                .join("|")
        };
        let headers: HashMap<_, _> = head.headers.keys().map(|name| (name.as_str(), joined(name))).collect();
        let (method, uri, version) =
            (head.method.as_str(), head.uri.to_string(), format!("{:?}", head.version));
        full(serde_json::json!({ "method": method, "uri": uri, "version": version, "headers": headers, "length": length }).to_string())
    };
    Ok(response.body(body).unwrap())
}

fn zeros(mut left: usize) -> Body {
    static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
    let (mut sender, body) = Channel::new(2);
    tokio::spawn(async move {
        while left > 0 && sender.send_data(Bytes::from_static(&ZEROS[..left.min(ZEROS.len())])).await.is_ok()
        {
            left = left.saturating_sub(ZEROS.len());
        }
    });
    body.boxed()
}

fn events(count: u64, pause: Duration) -> Body {
    let (mut sender, body) = Channel::new(1);
    tokio::spawn(async move {
        for _ in 0..count {
            let event = format!("data: {}\n\n", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros());
            if sender.send_data(event.into()).await.is_err() {
                break;
            }
            tokio::time::sleep(pause).await;
        }
    });
    body.boxed()
}
