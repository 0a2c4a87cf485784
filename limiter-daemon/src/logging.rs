//! Log output, and keeping its volume bounded.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering};

use limiter_core::units::Ticks;
use tracing_subscriber::EnvFilter;

use crate::clock;

/// Logs to standard error. `LIMITER_LOG` overrides `level`. The kernel program's records arrive
/// through the `log` crate, which this hooks up as well.
pub fn start(level: &str) {
    let filter = EnvFilter::try_from_env("LIMITER_LOG").unwrap_or_else(|_| EnvFilter::new(level));
    let terminal = std::io::stderr().is_terminal();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(terminal)
        .with_target(false)
        .init();
}

/// Lets a log line that traffic can trigger through once in ten seconds.
pub struct Throttle(AtomicU64);

impl Throttle {
    #[expect(clippy::new_without_default, reason = "only used for statics")]
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn allows(&self) -> bool {
        let (now, next) = (clock::now(), self.0.load(Ordering::Relaxed));
        let later = (now + Ticks::from_secs(10)).0;
        now.0 >= next && self.0.compare_exchange(next, later, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }
}

/// `tracing::warn!`, at most once in ten seconds from this place.
macro_rules! warn_throttled {
    ($($event:tt)*) => {{
        static THROTTLE: $crate::logging::Throttle = $crate::logging::Throttle::new();
        if THROTTLE.allows() {
            tracing::warn!($($event)*);
        }
    }};
}
pub(crate) use warn_throttled;
