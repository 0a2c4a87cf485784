//! One client connection, from its first byte to its close.

use std::future::poll_fn;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use limiter_core::units::Ticks;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::client::{Awaited, Client};
use super::socket::Watched;
use super::worker::Worker;
use super::{Failure, answers, exchange};
use crate::clock;
use crate::config::Proxy;

pub async fn serve(worker: Rc<Worker>, mut stream: TcpStream, peer: SocketAddr) {
    let limits = worker.config().proxy;
    let client = Client::new(worker, peer, poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
    let service = service_fn(|request| exchange::handle(&client, request));
    let ended = {
        let io = TokioIo::new(Watched { stream: &mut stream, client: &client });
        let connection = http1::Builder::new()
            .max_header_size(limits.max_head_size.0 as usize)
            .serve_connection(io, service);
        watch(&client, &limits, pin!(connection)).await
    };
    match ended {
        Ok(Ok(())) if !client.abandoned_upload.get() => {}
        Ok(Ok(())) => linger(&mut stream).await,
        Ok(Err(error)) if error.is_parse() => {
            // hyper has answered already.
            crate::logging::warn_throttled!(%peer, "refused a request that could not be read: {error}");
            client
                .worker
                .tally()
                .failures(if error.is_parse_too_large() { Failure::HeadTooLarge } else { Failure::Malformed })
                .up();
            linger(&mut stream).await;
        }
        Err(Awaited::Head) => {
            client.worker.tally().failures(Failure::SlowClient).up();
            turn_away(stream, &answers::raw(Failure::SlowClient));
        }
        Ok(Err(_)) | Err(Awaited::Activity) => {}
    }
}

/// Answers and closes without waiting for anything.
pub fn turn_away(stream: TcpStream, answer: &[u8]) {
    if let Ok(mut stream) = stream.into_std() {
        // Closing with a request unread would reset the connection, and take the answer with it.
        let _ = stream.read(&mut [0; 8192]);
        let _ = stream.write(answer);
    }
}

/// Runs `work` until the client misses a deadline.
///
/// One timer serves the whole connection, and is moved only when it fires or would fire too late.
async fn watch<T>(
    client: &Client,
    limits: &Proxy,
    mut work: Pin<&mut impl Future<Output = T>>,
) -> Result<T, Awaited> {
    let mut timer = pin!(sleep(Duration::ZERO));
    let mut set_for = Ticks::NEVER;
    poll_fn(|cx| {
        if let Poll::Ready(result) = work.as_mut().poll(cx) {
            return Poll::Ready(Ok(result));
        }
        while let Some((deadline, awaited)) = client.deadline(limits) {
            if deadline >= set_for && !timer.is_elapsed() {
                break;
            }
            let now = clock::now();
            if deadline <= now {
                return Poll::Ready(Err(awaited));
            }
            set_for = deadline;
            timer.as_mut().reset(Instant::now() + (deadline - now).into());
            if timer.as_mut().poll(cx).is_pending() {
                break;
            }
        }
        Poll::Pending
    })
    .await
}

/// Closes our half, and reads on for a while. A client that is still sending would otherwise meet a
/// reset before it had read its answer.
async fn linger(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    const SILENCE: Duration = Duration::from_secs(2);
    const LONGEST: Duration = Duration::from_secs(30);
    let _ = timeout(LONGEST, async {
        stream.shutdown().await?;
        let mut discarded = vec![0; 32 << 10];
        while timeout(SILENCE, stream.read(&mut discarded)).await?? > 0 {}
        std::io::Result::Ok(())
    })
    .await;
}
