//! One worker's counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use limiter_core::decision::Outcome;

use super::Failure;
use super::summary::Refusals;
use crate::admission::{Decider, Decision};

/// Aligned so that two workers never write to one cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct Tally {
    decisions: [[Count; Decider::ALL.len()]; Outcome::ALL.len()],
    failures: [Count; Failure::ALL.len()],
    pub exempt: Count,
    /// Requests that shadow mode let through.
    pub spared: Count,
    pub refusals: Refusals,
    /// Open now.
    pub connections: Count,
}

impl Tally {
    /// The one place that counts a decision.
    pub fn note(&self, decision: &Decision) {
        self.decisions(decision.outcome, decision.by).up();
        self.refusals.add(decision);
        decision
            .account
            .as_ref()
            .inspect(|account| _ = account.outcomes[decision.outcome as usize].fetch_add(1, Relaxed));
        if decision.shadow && decision.outcome != Outcome::Admitted {
            self.spared.up();
        }
    }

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
