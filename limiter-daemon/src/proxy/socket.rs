//! The streams on either side of the proxy.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::backlog::{Appetite, SIP};
use super::client::Client;

/// A client's stream, which reports its progress to the connection's timeouts.
pub struct Watched<'a, S> {
    stream: &'a mut S,
    client: &'a Client,
    /// What an earlier reader took from the stream and did not use.
    unread: Bytes,
    /// Wakes the task when a backlog's rest is over.
    rest: Option<Pin<Box<Sleep>>>,
}

impl<'a, S> Watched<'a, S> {
    pub fn new(stream: &'a mut S, client: &'a Client, unread: Bytes) -> Self {
        Self { stream, client, unread, rest: None }
    }
}

impl<S: AsyncRead + Unpin> Watched<'_, S> {
    fn poll_stream(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match self.client.conduct.backlog.appetite(self.client.is_serving(), crate::clock::now) {
            Appetite::Any => return Pin::new(&mut self.stream).poll_read(cx, buffer),
            Appetite::NoneFor(span) => {
                ready!(self.rest.insert(Box::pin(sleep(span.into()))).as_mut().poll(cx));
            }
            Appetite::NoneThisTurn => {}
            Appetite::Sip => {
                let mut sip = ReadBuf::new(buffer.initialize_unfilled_to(SIP.min(buffer.remaining())));
                ready!(Pin::new(&mut self.stream).poll_read(cx, &mut sip))?;
                let length = sip.filled().len();
                buffer.advance(length);
                self.client.conduct.backlog.note_sip(length);
                return Poll::Ready(Ok(()));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<'_, S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        match self.unread.len().min(buffer.remaining()) {
            0 => ready!(self.poll_stream(cx, buffer))?,
            length => buffer.put_slice(&self.unread.split_to(length)),
        }
        self.client.note_read(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<'_, S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.client.note_write(written.is_pending());
        written
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.client.note_write(written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.client.note_flush(flushed.is_pending());
        flushed
    }

    /// The connection's owner closes it, since it may have to linger first, or go on in another protocol.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

/// An upstream's stream, on which a failed write waits for the read side to end. An upstream that
/// refuses an upload closes early, and its answer must not lose the race against the broken pipe.
pub struct Patient<S>(pub S);

impl<S: AsyncRead + Unpin> AsyncRead for Patient<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Patient<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.0).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.0).poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        unless_closed(Pin::new(&mut self.0).poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// The close has made the stream readable, which wakes the task.
fn unless_closed<T>(written: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
    match written {
        Poll::Ready(Err(error))
            if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) =>
        {
            Poll::Pending
        }
        written => written,
    }
}
