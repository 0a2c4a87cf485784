//! What the agent exchanges with systemd. Without it, all of this does nothing.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Result, ensure};
use caps::{CapSet, Capability};
use sd_notify::NotifyState;

/// The listeners of a socket unit.
pub struct Inherited(Vec<TcpListener>);

impl Inherited {
    pub fn take() -> Result<Self> {
        let mut passed = listenfd::ListenFd::from_env();
        Ok(Self(
            (0..passed.len())
                .filter_map(|index| passed.take_tcp_listener(index).transpose())
                .collect::<Result<_, _>>()?,
        ))
    }

    /// The one with the port of `address`, or else a new one.
    pub fn listen(&mut self, address: SocketAddr) -> Result<TcpListener> {
        let fits = |own: SocketAddr| {
            own.port() == address.port() && (own.ip() == address.ip() || address.ip().is_unspecified())
        };
        match self.0.iter().position(|listener| listener.local_addr().is_ok_and(fits)) {
            Some(index) => Ok(crate::proxy::prepare(self.0.remove(index).into())?),
            None => crate::proxy::listen(address),
        }
    }

    /// A listener that nobody accepts from would leave its clients hanging.
    pub fn finish(self) -> Result<()> {
        let unused = self.0.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
        ensure!(
            unused.is_empty(),
            "the socket unit listens on {unused:?}, but the configuration does not; make its ListenStream equal `listen`"
        );
        Ok(())
    }
}

/// Gives up what only loading, attaching and binding need. Threads that start later lack it too.
pub fn drop_capabilities() -> Result<()> {
    use Capability::{CAP_BPF, CAP_NET_ADMIN, CAP_NET_BIND_SERVICE, CAP_PERFMON, CAP_SYS_ADMIN};
    for set in [CapSet::Effective, CapSet::Permitted, CapSet::Inheritable] {
        let mut kept = caps::read(None, set)?;
        kept.retain(|capability| {
            ![CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN, CAP_NET_BIND_SERVICE, CAP_SYS_ADMIN].contains(capability)
        });
        caps::set(None, set, &kept)?;
    }
    Ok(())
}

/// Says that the agent is ready, and then keeps the watchdog at bay.
pub async fn attend() {
    let _ = sd_notify::notify(false, &[NotifyState::Ready]);
    let mut micros = 0;
    if sd_notify::watchdog_enabled(false, &mut micros) {
        loop {
            let _ = sd_notify::notify(false, &[NotifyState::Watchdog]);
            tokio::time::sleep(Duration::from_micros(micros / 4)).await;
        }
    }
}

pub fn stopping() {
    let _ = sd_notify::notify(false, &[NotifyState::Stopping]);
}
