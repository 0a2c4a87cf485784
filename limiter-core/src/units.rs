//! Time, rates, costs and priorities.

use core::ops::{Add, Sub};
use core::time::Duration;

/// A span of time, or an instant on `CLOCK_MONOTONIC`, in sixteenths of a nanosecond.
///
/// Whole nanoseconds would round a rate of millions a second by up to a percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticks(pub u64);

impl Ticks {
    pub const ZERO: Self = Self(0);
    pub const SECOND: Self = Self::from_millis(1000);
    pub const NEVER: Self = Self(u64::MAX);
    const PER_NANO: u64 = 16;

    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos.wrapping_mul(Self::PER_NANO))
    }

    pub const fn from_millis(millis: u64) -> Self {
        Self::from_nanos(millis * 1_000_000)
    }

    pub const fn from_secs(secs: u64) -> Self {
        Self::from_millis(secs * 1000)
    }

    pub fn from_secs_f64(secs: f64) -> Self {
        Self((secs * Self::SECOND.0 as f64) as u64)
    }

    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / Self::SECOND.0 as f64
    }

    pub const fn ceil_secs(self) -> u64 {
        self.0.div_ceil(Self::SECOND.0)
    }

    /// Callers keep the product in range: see [`Limit::LONGEST_REFILL`].
    #[inline(always)]
    pub const fn times(self, count: u32) -> Self {
        Self(self.0.wrapping_mul(count as u64))
    }
}

impl Add for Ticks {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

/// Stops at zero.
impl Sub for Ticks {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl From<Duration> for Ticks {
    fn from(span: Duration) -> Self {
        Self(u64::try_from(span.as_nanos() * u128::from(Self::PER_NANO)).unwrap_or(u64::MAX))
    }
}

impl From<Ticks> for Duration {
    fn from(span: Ticks) -> Self {
        Self::from_nanos(span.0 / Ticks::PER_NANO)
    }
}

/// Cost units per period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    units: u32,
    period: Ticks,
}

impl Rate {
    pub const MOST_PER_SECOND: u32 = 100_000_000;

    /// `None` for a rate of zero, or above [`Self::MOST_PER_SECOND`].
    pub const fn new(units: u32, period: Ticks) -> Option<Self> {
        let shortest = Ticks::SECOND.0 / Self::MOST_PER_SECOND as u64;
        if units == 0 || period.0 / (units as u64) < shortest { None } else { Some(Self { units, period }) }
    }

    pub const fn units(self) -> u32 {
        self.units
    }

    pub const fn period(self) -> Ticks {
        self.period
    }

    pub fn per_second(self) -> f64 {
        f64::from(self.units) / self.period.as_secs_f64()
    }

    /// The time that one unit takes to come back, rounded up so that the rate is never exceeded.
    pub const fn interval(self) -> Ticks {
        Ticks(self.period.0.div_ceil(self.units as u64))
    }
}

/// A token bucket's figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    rate: Rate,
    burst: u32,
}

impl Limit {
    /// The longest that an empty bucket may take to fill. It leaves 64 bits room for debt and uptime.
    pub const LONGEST_REFILL: Ticks = Ticks::from_secs(400 * 86_400);

    /// `None` for a burst of zero, or one that takes longer than [`Self::LONGEST_REFILL`] to fill.
    pub const fn new(rate: Rate, burst: u32) -> Option<Self> {
        let refill = rate.interval().0.saturating_mul(burst as u64);
        if burst == 0 || refill > Self::LONGEST_REFILL.0 { None } else { Some(Self { rate, burst }) }
    }

    pub const fn rate(self) -> Rate {
        self.rate
    }

    pub const fn burst(self) -> u32 {
        self.burst
    }

    /// The time that an empty bucket takes to fill.
    pub const fn refill(self) -> Ticks {
        Ticks((self.rate.period.0 as u128 * self.burst as u128 / self.rate.units as u128) as u64)
    }
}

/// A number above 0 and at most 1, in fixed point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fraction(u32);

impl Fraction {
    pub const ONE: Self = Self(1 << Self::BITS);
    const BITS: u32 = 20;

    /// Zero stands for one, so that zeroed memory limits nothing.
    #[inline(always)]
    pub const fn from_bits(bits: u32) -> Self {
        if bits == 0 || bits > Self::ONE.0 { Self::ONE } else { Self(bits) }
    }

    pub const fn to_bits(self) -> u32 {
        self.0
    }

    pub fn from_f64(value: f64) -> Self {
        Self(((value * f64::from(Self::ONE.0)) as u32).clamp(1, Self::ONE.0))
    }

    pub fn to_f64(self) -> f64 {
        f64::from(self.0) / f64::from(Self::ONE.0)
    }

    #[inline(always)]
    pub fn of(self, other: Self) -> Self {
        Self((((u64::from(self.0) * u64::from(other.0)) >> Self::BITS) as u32).max(1))
    }

    #[inline(always)]
    pub const fn doubled(self) -> Self {
        Self::from_bits(self.0 << 1)
    }

    /// `span` divided by this fraction, without 128-bit arithmetic, which BPF lacks. At most 2^61.
    #[inline(always)]
    pub fn stretch(self, span: Ticks) -> Ticks {
        const ROOM: u64 = 1 << (61 - Fraction::BITS);
        let divisor = u64::from(self.0.max(1));
        Ticks(if span.0 < ROOM {
            (span.0 << Self::BITS) / divisor
        } else {
            (span.0 / divisor).min(ROOM) << Self::BITS
        })
    }
}

/// Who is shed first under pressure: the lowest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Priority {
    Low,
    #[default]
    Normal,
    High,
    Critical,
}

impl Priority {
    pub const ALL: [Self; 4] = [Self::Low, Self::Normal, Self::High, Self::Critical];

    #[inline(always)]
    pub const fn from_bits(bits: u32) -> Self {
        match bits & 3 {
            0 => Self::Low,
            1 => Self::Normal,
            2 => Self::High,
            _ => Self::Critical,
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Normal => "normal",
            Self::High => "high",
            Self::Critical => "critical",
        }
    }
}

/// What one request asks of a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    /// In cost units.
    pub cost: u32,
    pub priority: Priority,
}
