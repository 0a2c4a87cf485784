//! Sending a request to the upstream, and streaming its response back.

mod link;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use hyper::body::{Body, Frame, Incoming};
use tokio::time::{Instant, timeout};

use self::link::Link;
pub use self::link::Pool;
use super::body::{Content, Progress, State, Upload};
use super::worker::Worker;
use super::{Failure, headers};
use crate::clock;
use crate::config::Config;
use crate::logging::warn_throttled;

/// A pooled connection may have been closed just as it was reused. The request then goes again, on a
/// new connection, if it was never sent or is safe to repeat.
pub async fn forward(
    worker: &Rc<Worker>,
    config: &Config,
    head: Parts,
    upload: Upload,
) -> Result<Response<Content>, Failure> {
    let progress = upload.progress();
    let mut request = Request::from_parts(head, upload);
    let mut pooled = worker.pool.take(config);
    loop {
        let mut link = match pooled.take() {
            Some(link) => link,
            None => Box::pin(connect(worker, config)).await?,
        };
        let spare =
            (link.reused && progress.is_none() && request.method().is_idempotent()).then(|| copy(&request));
        let patience = config.proxy.response_timeout.0;
        let sent = link.sender.try_send_request(request);
        let mut error = match wait(&mut link, pin!(sent), progress.as_deref(), patience).await? {
            Ok(response) => {
                let (mut head, body) = response.into_parts();
                headers::to_client(&mut head);
                let unfinished = progress.filter(|progress| progress.state.get() != State::Finished);
                let unfinished =
                    unfinished.map(|progress| (progress, head.status.is_success().then_some(patience)));
                let download =
                    Download { body, link: Some(link), worker: Rc::clone(worker), unfinished, ended: false };
                return Ok(Response::from_parts(head, Content::Upstream(download)));
            }
            Err(error) => error,
        };
        match error.take_message().or(spare) {
            Some(again) if link.reused => request = again,
            _ if progress.is_some_and(|progress| progress.state.get() == State::Broken) => {
                return Err(Failure::Malformed);
            }
            _ => {
                warn_throttled!(
                    "the upstream broke off a request: {:#}",
                    anyhow::Error::from(error.into_error())
                );
                return Err(Failure::UpstreamBroke);
            }
        }
    }
}

async fn connect(worker: &Worker, config: &Config) -> Result<Box<Link>, Failure> {
    let (failure, cause) = match timeout(config.proxy.connect_timeout.0, worker.pool.connect(config)).await {
        Ok(Ok(link)) => return Ok(link),
        Ok(Err(error)) => (Failure::UpstreamUnreachable, error.to_string()),
        Err(_) => (Failure::ConnectTimeout, "no answer within proxy.connect_timeout".into()),
    };
    warn_throttled!("cannot connect to the upstream {}: {cause}", config.upstream.uri);
    Err(failure)
}

/// Drives the link until the response's head is there. `patience` runs from the upload's last move.
async fn wait<T>(
    link: &mut Link,
    mut response: Pin<&mut impl Future<Output = T>>,
    upload: Option<&Progress>,
    patience: Duration,
) -> Result<T, Failure> {
    link.timer.as_mut().reset(Instant::now() + patience);
    poll_fn(|cx| {
        link.drive(cx);
        // Only driving the link can complete the response, so it needs no waker.
        if let Poll::Ready(result) = response.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return Poll::Ready(Ok(result));
        }
        while link.timer.as_mut().poll(cx).is_ready() {
            let stalled = upload.map_or(patience, |upload| (clock::now() - upload.moved_at.get()).into());
            if stalled >= patience {
                let is_client = upload.is_some_and(|upload| upload.state.get() == State::AwaitingClient);
                return Poll::Ready(Err(if is_client {
                    Failure::SlowClient
                } else {
                    Failure::ResponseTimeout
                }));
            }
            link.timer.as_mut().reset(Instant::now() + (patience - stalled));
        }
        Poll::Pending
    })
    .await
}

fn copy(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::new(Upload::default());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    copy
}

/// The upstream's response body. Its link returns to the pool when it has been read to the end.
pub struct Download {
    pub body: Incoming,
    link: Option<Box<Link>>,
    worker: Rc<Worker>,
    /// An upload that the response overtook, and how long it may still take if the upstream accepted it.
    unfinished: Option<(Rc<Progress>, Option<Duration>)>,
    ended: bool,
}

impl Download {
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let mut frame = Pin::new(&mut self.body).poll_frame(cx);
        if let Some(link) = self.link.as_mut().filter(|_| frame.is_pending() || self.unfinished.is_some()) {
            link.drive(cx);
        }
        if frame.is_pending() {
            frame = Pin::new(&mut self.body).poll_frame(cx);
        }
        self.ended = matches!(frame, Poll::Ready(None));
        frame
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let Some(mut link) = self.link.take().filter(|_| self.ended || self.body.is_end_stream()) else {
            return;
        };
        match self.unfinished.take() {
            None => self.worker.pool.put(link),
            Some((progress, Some(patience))) => {
                let worker = Rc::clone(&self.worker);
                tokio::task::spawn_local(timeout(patience, async move {
                    poll_fn(|cx| {
                        link.drive(cx);
                        let is_over = !link.is_open()
                            || progress.state.get() == State::Finished && link.sender.is_ready();
                        if is_over { Poll::Ready(()) } else { Poll::Pending }
                    })
                    .await;
                    worker.pool.put(link);
                }));
            }
            Some((_, None)) => {}
        }
    }
}
