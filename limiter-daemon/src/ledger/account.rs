//! A bucket, with what the daemon knows about it beside its row.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};

use limiter_core::bucket::{Bucket, BucketId};
use limiter_core::units::{Charge, Limit, Priority, Ticks};
use parking_lot::Mutex;

use crate::meter::Meter;
use crate::policy::{Caller, Class, Policy};

/// One caller's bucket for one class. Holding it keeps the row.
pub struct Account {
    pub id: BucketId,
    pub bucket: &'static Bucket,
    pub caller: Caller<'static>,
    pub class: Arc<Class>,
    /// As in [`crate::terms::Term`].
    pub occurrence: u64,
    /// Requests, by outcome.
    pub outcomes: [AtomicU64; 3],
    pub sync: SyncState,
    pub demand: Demand,
    /// The refusal budget, and when a connection was last held; 0 if none is.
    pub refusals: Meter,
    pub held_at: AtomicU64,
    /// The caller's requests in flight, in all classes.
    pub in_flight: Arc<AtomicU32>,
    /// When the policy that last set the bucket's figures was loaded.
    policy_time: AtomicU64,
}

impl Account {
    pub fn new(
        id: BucketId,
        bucket: &'static Bucket,
        caller: &Caller<'_>,
        class: &Arc<Class>,
        occurrence: u64,
        in_flight: Arc<AtomicU32>,
    ) -> Self {
        Self {
            id,
            bucket,
            caller: caller.detached(),
            class: Arc::clone(class),
            sync: SyncState::default(),
            demand: Demand::default(),
            occurrence,
            outcomes: Default::default(),
            refusals: Meter::default(),
            held_at: AtomicU64::new(0),
            in_flight,
            policy_time: AtomicU64::new(0),
        }
    }

    /// Gives the bucket these figures, and says whether it had them already. A request that began
    /// before a reload cannot bring back the old ones.
    #[inline]
    pub fn follow(&self, policy: &Policy, limit: Limit, class: &Class, now: Ticks) -> bool {
        let current = self.bucket.has_limit(limit, class.dearest);
        if !current && self.policy_time.fetch_max(policy.loaded_at.0, Ordering::Relaxed) <= policy.loaded_at.0
        {
            self.bucket.set_limit(limit, class.dearest, now);
        }
        current
    }
}

/// What the fleet protocol keeps for as long as the account lives.
#[derive(Default)]
pub struct SyncState {
    /// Units asked for since the last report, whatever the outcome.
    pub asked: AtomicU64,
    /// Whether a request was over quota since the last report.
    pub refused: AtomicBool,
    /// The highest urgency that the protocol has been told of since the last report.
    pub announced: AtomicU8,
    /// Whether the bucket has had its first allowance.
    pub primed: AtomicBool,
    /// This host's recent demand in units, decayed up to the given time.
    pub demand: Mutex<(f64, Ticks)>,
}

/// Requests within quota since the backstop last looked. They are counted only while a cut is near.
#[derive(Default)]
pub struct Demand {
    /// By priority: requests above [`Self::UNIT_BITS`], and units below.
    counts: [AtomicU64; 4],
    enrolled: AtomicBool,
}

impl Demand {
    const UNIT_BITS: u32 = 42;

    /// Says whether the account is new to the backstop.
    pub fn add(&self, charge: Charge) -> bool {
        self.counts[charge.priority as usize]
            .fetch_add(1 << Self::UNIT_BITS | u64::from(charge.cost), Ordering::Relaxed);
        !self.enrolled.load(Ordering::Relaxed) && !self.enrolled.swap(true, Ordering::Relaxed)
    }

    /// The requests and the units.
    pub fn take(&self, priority: Priority) -> [f64; 2] {
        let counts = self.counts[priority as usize].swap(0, Ordering::Relaxed);
        [(counts >> Self::UNIT_BITS) as f64, (counts % (1 << Self::UNIT_BITS)) as f64]
    }

    pub fn leave(&self) {
        self.counts.iter().for_each(|count| count.store(0, Ordering::Relaxed));
        self.enrolled.store(false, Ordering::Relaxed);
    }
}

/// One of a caller's requests in flight.
pub struct Seat(Arc<Account>);

impl Seat {
    /// `None` if `most` are taken.
    pub fn take(account: &Arc<Account>, most: u32) -> Option<Self> {
        let (taken, seat) = (account.in_flight.fetch_add(1, Ordering::Relaxed), Self(Arc::clone(account)));
        (taken < most).then_some(seat)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Ordering::Relaxed);
    }
}
