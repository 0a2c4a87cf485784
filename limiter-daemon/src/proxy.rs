//! The HTTP proxy: one thread and one runtime per worker, which share only the buckets.
//!
//! A request's path is `door` (accept), `connection` (HTTP), `exchange` and `judge` (decide), then `answers`
//! or `upstream`.

mod access_log;
mod answers;
mod backlog;
mod body;
mod client;
mod conduct;
mod connection;
mod door;
mod exchange;
mod failure;
mod forward_auth;
mod headers;
mod holds;
mod judge;
mod outbox;
mod socket;
mod summary;
mod tally;
mod upload;
mod upstream;
mod worker;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use socket2::{Domain, Socket, TcpKeepalive, Type};

pub use self::access_log::AccessLog;
pub use self::client::Role;
pub use self::door::Workers;
pub use self::failure::Failure;
pub use self::holds::Holds;
pub use self::summary::Refusals;
pub use self::tally::Tally;
use crate::admission::Admission;
use crate::backstop::Backstop;
use crate::config::Config;
use crate::identity::Identities;
use crate::kernel::Bridge;

/// What the workers share.
pub struct Shared {
    pub config: Arc<ArcSwap<Config>>,
    pub backstop: Arc<Backstop>,
    pub admission: Admission,
    pub identities: Identities,
    pub holds: Holds,
    pub access_log: AccessLog,
    pub bridge: Option<&'static Bridge>,
    /// One for each worker.
    pub tallies: Box<[Tally]>,
    /// The connection limit if the configuration sets none.
    pub default_max_connections: u32,
}

impl Shared {
    pub fn max_connections(&self, config: &Config) -> u32 {
        config.proxy.max_connections.map_or(self.default_max_connections, u32::from)
    }
}

pub fn listen(address: SocketAddr) -> Result<std::net::TcpListener> {
    let bind = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        prepare(socket)
    };
    bind().with_context(|| format!("cannot listen on {address}; check that it is this host's, and free"))
}

/// Accepted connections inherit these options, which saves system calls on each.
pub fn prepare(socket: Socket) -> std::io::Result<std::net::TcpListener> {
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10)),
    )?;
    Ok(socket.into())
}
