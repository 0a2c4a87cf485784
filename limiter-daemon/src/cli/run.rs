//! `limiter run`.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::Common;
use crate::agent::Agent;
use crate::{logging, systemd};

pub fn run(common: &Common) -> Result<()> {
    let runtime = crate::threads::runtime()?;
    let result = runtime.block_on(async {
        // Before anything slow: the default for each of these is to die.
        let mut hangup = signal(SignalKind::hangup())?;
        let stop = stop_signal()?;
        let config = common.load()?;
        logging::start("info", config.log.format);
        let agent = Agent::start(config, systemd::drop_capabilities).await?;
        tokio::task::spawn_local(systemd::attend());
        let reloads = async {
            while hangup.recv().await.is_some() {
                // The agent has logged the problem.
                let _ = agent.reload().await;
            }
        };
        tokio::select! {
            () = reloads => {}
            () = stop => {}
        }
        systemd::stopping();
        agent.stop().await;
        Ok(())
    });
    runtime.shutdown_background();
    result
}

/// Completes on SIGTERM or SIGINT.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
