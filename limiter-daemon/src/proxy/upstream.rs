//! Sending a request to the upstream, and streaming its response back.

mod dial;
mod link;
mod pool;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::TrySendError;
use tokio::time::{Instant, Sleep, sleep, timeout};

pub use self::dial::Stream;
use self::link::Link;
pub use self::pool::Pool;
use self::pool::Trunk;
use super::body::{Content, Progress, State, Upload};
use super::worker::Worker;
use super::{Failure, headers};
use crate::clock;
use crate::config::{Config, Protocol, Upstream};
use crate::logging::warn_throttled;

/// What a request needs of its connection.
#[derive(Clone, Copy)]
pub struct Needs {
    pub grpc: bool,
    pub upgrade: bool,
}

type Sent = Result<Response<Content>, TrySendError<Request<Upload>>>;

/// A connection may have been closed just as it was reused. The request then goes once more, on a new
/// one, if it was never sent or is safe to repeat.
pub async fn forward(
    worker: &Rc<Worker>,
    config: &Config,
    mut request: Request<Upload>,
    needs: Needs,
) -> Result<Response<Content>, Failure> {
    let upstream = config.upstream.as_ref().ok_or(Failure::UpstreamUnreachable)?;
    let progress = request.body().progress();
    let http2 = !needs.upgrade
        && (upstream.protocol == Protocol::Http2 || upstream.protocol == Protocol::Auto && needs.grpc);
    if http2 {
        headers::as_http2(&mut request, &upstream.endpoint)?;
    }
    let mut link = if http2 { None } else { worker.pool.idle_link(config) };
    let mut may_repeat = http2 || link.is_some();
    loop {
        let spare =
            (may_repeat && progress.is_none() && request.method().is_idempotent()).then(|| copy(&request));
        let sent = match link.take() {
            Some(link) => over_link(worker, config, link, request, needs).await?,
            None => Box::pin(over_another(worker, config, upstream, request, needs, http2)).await?,
        };
        let mut error = match sent {
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        match error.take_message().or(spare).filter(|_| std::mem::take(&mut may_repeat)) {
            Some(again) => request = again,
            None if progress.is_some_and(|progress| progress.state.get() == State::Broken) => {
                return Err(Failure::Malformed);
            }
            None => {
                warn_throttled!(
                    "the upstream broke off a request: {:#}",
                    anyhow::Error::from(error.into_error())
                );
                return Err(Failure::UpstreamBroke);
            }
        }
    }
}

async fn over_link(
    worker: &Rc<Worker>,
    config: &Config,
    mut link: Box<Link>,
    request: Request<Upload>,
    needs: Needs,
) -> Result<Sent, Failure> {
    let (progress, patience) = (request.body().progress(), config.proxy.response_timeout.0);
    let (mut sent, mut timer) =
        (pin!(link.sender.try_send_request(request)), link.timer.take().expect("an idle link has its timer"));
    let work = |cx: &mut Context<'_>| {
        link.drive(cx);
        // Only driving the link can complete the response, so it needs no waker.
        sent.as_mut().poll(&mut Context::from_waker(Waker::noop()))
    };
    let (mut head, body) = match wait(timer.as_mut(), work, progress.as_deref(), patience).await? {
        Ok(response) => response.into_parts(),
        Err(error) => return Ok(Err(error)),
    };
    link.timer = Some(timer);
    headers::to_client(&mut head);
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        let remains = link.remains.take().filter(|_| needs.upgrade).ok_or(Failure::UpstreamBroke)?;
        return Ok(Ok(Response::from_parts(head, Content::Switched(Some(remains)))));
    }
    let unfinished = progress.filter(|progress| progress.state.get() != State::Finished);
    let unfinished = unfinished.map(|progress| (progress, head.status.is_success().then_some(patience)));
    let download = Download {
        body,
        link: Some(link),
        _trunk: None,
        worker: Rc::clone(worker),
        unfinished,
        ended: false,
    };
    Ok(Ok(Response::from_parts(head, Content::Upstream(download))))
}

/// Over a new HTTP/1.1 connection, or over HTTP/2.
async fn over_another(
    worker: &Rc<Worker>,
    config: &Config,
    upstream: &Upstream,
    request: Request<Upload>,
    needs: Needs,
    http2: bool,
) -> Result<Sent, Failure> {
    if !http2 {
        return over_link(worker, config, worker.pool.new_link(config, upstream).await?, request, needs)
            .await;
    }
    let (trunk, progress) = (worker.pool.trunk(config, upstream).await?, request.body().progress());
    let mut sent = pin!(trunk.borrow_mut().try_send_request(request));
    // A gRPC stream may send its head with its first message, and the caller has a deadline of its own.
    let patience =
        if needs.grpc { Duration::from_secs(365 * 86_400) } else { config.proxy.response_timeout.0 };
    let sent =
        wait(pin!(sleep(Duration::ZERO)), |cx| sent.as_mut().poll(cx), progress.as_deref(), patience).await;
    if !sent.as_ref().is_ok_and(Result::is_ok) {
        worker.pool.retire(&trunk);
    }
    Ok(sent?.map(|response| {
        let (mut head, body) = response.into_parts();
        headers::to_client(&mut head);
        let download = Download {
            body,
            link: None,
            _trunk: Some(trunk),
            worker: Rc::clone(worker),
            unfinished: None,
            ended: false,
        };
        Response::from_parts(head, Content::Upstream(download))
    }))
}

/// Runs `work` until the response's head is there. `patience` runs from the upload's last move.
async fn wait<T>(
    mut timer: Pin<&mut Sleep>,
    mut work: impl FnMut(&mut Context<'_>) -> Poll<T>,
    upload: Option<&Progress>,
    patience: Duration,
) -> Result<T, Failure> {
    timer.as_mut().reset(Instant::now() + patience);
    poll_fn(|cx| {
        if let Poll::Ready(result) = work(cx) {
            return Poll::Ready(Ok(result));
        }
        while timer.as_mut().poll(cx).is_ready() {
            let stalled = upload.map_or(patience, |upload| (clock::now() - upload.moved_at.get()).into());
            if stalled >= patience {
                let is_client = upload.is_some_and(|upload| upload.state.get() == State::AwaitingClient);
                return Poll::Ready(Err(if is_client {
                    Failure::SlowClient
                } else {
                    Failure::ResponseTimeout
                }));
            }
            timer.as_mut().reset(Instant::now() + (patience - stalled));
        }
        Poll::Pending
    })
    .await
}

fn copy(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::new(Upload::default());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    copy
}

/// The upstream's response body. Its link returns to the pool when it has been read to the end.
pub struct Download {
    pub body: Incoming,
    link: Option<Box<Link>>,
    _trunk: Option<Trunk>,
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
