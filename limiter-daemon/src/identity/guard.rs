//! Bounds the work that one address can cause with credentials that turn out to be false.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use limiter_core::units::Ticks;

use crate::clock;
use crate::policy::Caller;

/// An address may fail once in this time, and save up for this long.
const INTERVAL: Ticks = Ticks::from_millis(50);
const SAVINGS: Ticks = Ticks::from_secs(2);
const PLACES: usize = 1 << 14;

/// Addresses share places by a keyed hash, so its size is fixed.
pub struct Guard {
    hasher: foldhash::fast::RandomState,
    paid_until: Box<[AtomicU64]>,
}

impl Default for Guard {
    fn default() -> Self {
        Self { hasher: Default::default(), paid_until: (0..PLACES).map(|_| AtomicU64::new(0)).collect() }
    }
}

impl Guard {
    pub fn place(&self, address: IpAddr) -> usize {
        self.hasher.hash_one(Caller::anonymous(address).digest()) as usize % PLACES
    }

    pub fn allows(&self, place: usize) -> bool {
        Ticks(self.paid_until[place].load(Relaxed)) < clock::now() + SAVINGS
    }

    pub fn failed(&self, place: usize) {
        self.paid_until[place].fetch_max(clock::now().0, Relaxed);
        self.paid_until[place].fetch_add(INTERVAL.0, Relaxed);
    }
}
