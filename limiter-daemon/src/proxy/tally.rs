//! One worker's counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use limiter_core::decision::Outcome;

use super::Failure;
use crate::admission::Decider;

/// Aligned so that two workers never write to one cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct Tally {
    decisions: [[Count; Decider::ALL.len()]; Outcome::ALL.len()],
    failures: [Count; Failure::ALL.len()],
    pub exempt: Count,
    /// Open now.
    pub connections: Count,
}

impl Tally {
    pub fn decisions(&self, outcome: Outcome, by: Decider) -> &Count {
        &self.decisions[outcome as usize][by as usize]
    }

    pub fn failures(&self, failure: Failure) -> &Count {
        &self.failures[failure as usize]
    }

    pub fn sum(all: &[Self], count: impl Fn(&Self) -> &Count) -> u64 {
        all.iter().map(|tally| count(tally).get()).sum()
    }
}

#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn up(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn down(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
