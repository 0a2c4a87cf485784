//! Log output, and keeping its volume bounded.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering};

use limiter_core::units::Ticks;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::prelude::*;

use crate::clock;
use crate::config::LogFormat;

/// Logs to standard error or the journal. `LIMITER_LOG` overrides `level`. The kernel program's records arrive
/// through the `log` crate, which this hooks up as well.
pub fn start(level: &str, format: LogFormat) {
    let filter = EnvFilter::try_from_env("LIMITER_LOG")
        .unwrap_or_else(|_| EnvFilter::new(format!("{level},redis=error")));
    let logs = tracing_subscriber::registry().with(filter);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let journal = (format == LogFormat::Journald || format == LogFormat::Auto && is_stderr_the_journal())
        .then(tracing_journald::layer);
    match journal {
        Some(Ok(journal)) => logs.with(journal.with_field_prefix(None)).init(),
        _ if format == LogFormat::Json => logs.with(lines.json().flatten_event(true)).init(),
        _ => logs.with(lines.with_ansi(std::io::stderr().is_terminal())).init(),
    }
}

/// The variable alone would not tell: a child with its output redirected inherits it.
fn is_stderr_the_journal() -> bool {
    let own = nix::sys::stat::fstat(std::io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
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
