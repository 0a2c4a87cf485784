//! Open-loop load: requests leave at random times, whether or not earlier ones were answered.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

/// Where a request goes and what it says, given its time in seconds.
type Make<'a> = Box<dyn FnMut(f64, &mut fastrand::Rng) -> (SocketAddr, String) + 'a>;

pub struct Stream<'a> {
    pub per_second: f64,
    /// In seconds from the start.
    pub during: std::ops::Range<f64>,
    pub make: Make<'a>,
}

impl<'a> Stream<'a> {
    /// One request, sent to `targets` at random.
    pub fn of(
        request: String,
        targets: &'a [SocketAddr],
        per_second: f64,
        during: std::ops::Range<f64>,
    ) -> Self {
        Self {
            per_second,
            during,
            make: Box::new(move |_, random| (targets[random.usize(..targets.len())], request.clone())),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The position of its stream.
    pub stream: usize,
    /// In seconds from the start.
    pub sent: f64,
    pub latency: f64,
    /// 0 if there was no answer in time.
    pub status: u16,
}

/// A client gives up after `patience`.
pub fn offer(mut streams: Vec<Stream<'_>>, patience: Duration) -> Vec<Sample> {
    let mut random = fastrand::Rng::with_seed(11);
    let gap = |stream: &Stream, random: &mut fastrand::Rng| -(1.0 - random.f64()).ln() / stream.per_second;
    let mut next: Vec<_> =
        streams.iter().map(|stream| stream.during.start + gap(stream, &mut random)).collect();
    limiter_daemon::threads::runtime().unwrap().block_on(async {
        let (started, pool, mut calls, mut samples) =
            (Instant::now(), Rc::new(Pool::default()), JoinSet::new(), Vec::new());
        while let Some(stream) = (0..streams.len())
            .filter(|&at| next[at] < streams[at].during.end)
            .min_by(|&a, &b| next[a].total_cmp(&next[b]))
        {
            if next[stream] > started.elapsed().as_secs_f64() {
                sleep_until(started + Duration::from_secs_f64(next[stream])).await;
            }
            tokio::task::consume_budget().await;
            let ((target, request), pool) =
                ((streams[stream].make)(next[stream], &mut random), Rc::clone(&pool));
            next[stream] += gap(&streams[stream], &mut random);
            calls.spawn_local(async move {
                let sent = started.elapsed().as_secs_f64();
                let status = timeout(patience, pool.call((stream, target), &request))
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .unwrap_or(0);
                Sample { stream, sent, latency: started.elapsed().as_secs_f64() - sent, status }
            });
            samples.extend(std::iter::from_fn(|| calls.try_join_next()).map(Result::unwrap));
        }
        samples.extend(calls.join_all().await);
        samples
    })
}

pub fn quantile(samples: impl IntoIterator<Item = f64>, quantile: f64) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples.get(((samples.len().max(1) - 1) as f64 * quantile).round() as usize).copied().unwrap_or(f64::NAN)
}

/// Idle connections, by stream and target.
#[derive(Default)]
struct Pool(RefCell<HashMap<(usize, SocketAddr), Vec<TcpStream>>>);

impl Pool {
    async fn call(&self, place: (usize, SocketAddr), request: &str) -> io::Result<u16> {
        let is_open = |stream: &TcpStream| {
            stream.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        let idle = std::iter::from_fn(|| self.0.borrow_mut().entry(place).or_default().pop()).find(is_open);
        let mut stream = match idle {
            Some(stream) => stream,
            None => TcpStream::connect(place.1).await?,
        };
        stream.write_all(request.as_bytes()).await?;
        let mut received = Vec::with_capacity(1024);
        loop {
            if stream.read_buf(&mut received).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let mut headers = [httparse::EMPTY_HEADER; 24];
            let mut response = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(head) = response.parse(&received).map_err(io::Error::other)?
            else {
                continue;
            };
            let header = |name: &str| {
                response
                    .headers
                    .iter()
                    .find(|header| header.name.eq_ignore_ascii_case(name))
                    .map(|header| header.value)
            };
            if received.len()
                >= head
                    + header("content-length")
                        .map_or(0, |length| str::from_utf8(length).unwrap().parse().unwrap())
            {
                if header("connection") != Some(b"close") {
                    self.0.borrow_mut().entry(place).or_default().push(stream);
                }
                return Ok(response.code.unwrap());
            }
        }
    }
}
