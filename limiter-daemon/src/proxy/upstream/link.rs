//! HTTP/1.1 connections to the upstream, and their pool.
//!
//! A link has no task of its own. The client's task drives it, which saves two task switches for
//! each message.

use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use hyper::client::conn::http1::{Connection, SendRequest, handshake};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use crate::config::{Config, Endpoint};
use crate::proxy::body::Upload;
use crate::proxy::socket::Patient;

/// In seconds. Many servers close an idle connection after 5, and a request that meets their close is lost.
const LONGEST_IDLE: u8 = 4;

pub struct Link {
    pub sender: SendRequest<Upload>,
    /// `None` once it has ended.
    connection: Option<Connection<TokioIo<Patient<TcpStream>>, Upload>>,
    /// For the response timeout. Moving a timer is cheaper than making one.
    pub timer: Pin<Box<Sleep>>,
    pub reused: bool,
    /// The pool's epoch when it was opened.
    epoch: u32,
    idle_seconds: u8,
}

impl Link {
    /// Moves bytes in both directions.
    pub fn drive(&mut self, cx: &mut Context<'_>) {
        if self.connection.as_mut().is_some_and(|connection| Pin::new(connection).poll(cx).is_ready()) {
            self.connection = None;
        }
    }

    pub fn is_open(&self) -> bool {
        self.connection.is_some()
    }

    /// Notices whether the upstream has closed an idle link.
    fn is_usable(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.is_open() && self.sender.is_ready()
    }
}

/// One worker's idle links.
#[derive(Default)]
pub struct Pool(RefCell<Idle>);

#[derive(Default)]
struct Idle {
    /// The most recently used is last.
    #[expect(clippy::vec_box, reason = "a link is large, and moves with every request")]
    links: Vec<Box<Link>>,
    /// The [`crate::policy::Router::seed`] of the configuration that `endpoint` was compared with.
    checked: u64,
    endpoint: Option<Endpoint>,
    /// Counts the changes of upstream.
    epoch: u32,
}

impl Pool {
    pub fn take(&self, config: &Config) -> Option<Box<Link>> {
        self.follow(config);
        std::iter::from_fn(|| self.0.borrow_mut().links.pop())
            .find_map(|mut link| link.is_usable().then_some(link))
    }

    pub async fn connect(&self, config: &Config) -> std::io::Result<Box<Link>> {
        let epoch = self.follow(config);
        let stream = TcpStream::connect((config.upstream.host(), config.upstream.port())).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) =
            handshake(TokioIo::new(Patient(stream))).await.map_err(std::io::Error::other)?;
        let timer = Box::pin(sleep(Duration::ZERO));
        Ok(Box::new(Link {
            sender,
            connection: Some(connection),
            timer,
            reused: false,
            epoch,
            idle_seconds: 0,
        }))
    }

    pub fn put(&self, mut link: Box<Link>) {
        let mut idle = self.0.borrow_mut();
        if link.is_open() && link.epoch == idle.epoch {
            (link.reused, link.idle_seconds) = (true, 0);
            idle.links.push(link);
        }
    }

    /// Closes the links that are dead or old. Call it once a second.
    pub fn tidy(&self, config: &Config) {
        self.follow(config);
        self.0.borrow_mut().links.retain_mut(|link| {
            link.idle_seconds += 1;
            link.idle_seconds < LONGEST_IDLE && link.is_usable()
        });
    }

    pub fn clear(&self) {
        self.0.borrow_mut().links.clear();
    }

    /// Drops the links to an upstream that a reload has replaced.
    fn follow(&self, config: &Config) -> u32 {
        let mut idle = self.0.borrow_mut();
        let seed = config.policy.router.seed();
        if std::mem::replace(&mut idle.checked, seed) != seed
            && idle.endpoint.as_ref() != Some(&config.upstream)
        {
            *idle = Idle {
                links: Vec::new(),
                checked: seed,
                endpoint: Some(config.upstream.clone()),
                epoch: idle.epoch + 1,
            };
        }
        idle.epoch
    }
}
