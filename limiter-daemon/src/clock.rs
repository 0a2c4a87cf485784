//! The clock that the kernel program reads too.

use std::time::Duration;

use limiter_core::units::Ticks;
use nix::time::{ClockId, clock_gettime};

#[inline]
pub fn now() -> Ticks {
    let time = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock"));
    Ticks::from_nanos(time.as_nanos() as u64)
}
