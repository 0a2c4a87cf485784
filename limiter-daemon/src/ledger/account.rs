//! A bucket, with what the daemon knows about it beside its row.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};

use limiter_core::bucket::{Bucket, BucketId};
use limiter_core::units::{Limit, Ticks};
use parking_lot::Mutex;

use crate::policy::{Caller, Class, Policy};

/// One caller's bucket for one class. Holding it keeps the row.
pub struct Account {
    pub id: BucketId,
    pub bucket: &'static Bucket,
    pub caller: Caller<'static>,
    pub class: Arc<Class>,
    pub sync: SyncState,
    /// When the policy that last set the bucket's figures was loaded.
    policy_time: AtomicU64,
}

impl Account {
    pub fn new(id: BucketId, bucket: &'static Bucket, caller: &Caller<'_>, class: &Arc<Class>) -> Self {
        Self {
            id,
            bucket,
            caller: caller.to_owned(),
            class: Arc::clone(class),
            sync: SyncState::default(),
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
