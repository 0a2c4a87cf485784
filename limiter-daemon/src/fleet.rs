//! One limit for the whole fleet. `docs/fleet.md` states the promise.
//!
//! Each host decides from its replica of a bucket, within an allowance, and reports to Redis in
//! batches. This module is the workers' handle; `protocol` is the logic, and `shell` its thread.

mod protocol;
mod roll;
mod shell;
#[cfg(test)]
mod simulation;
mod store;
mod wire;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::Result;

use limiter_core::decision::{Outcome, Verdict};
use limiter_core::units::Ticks;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::timeout;

use self::protocol::{Notice, Rules, Urgency, Waiter};
pub use self::roll::Card;
pub use self::store::Store;
use crate::ledger::Account;
use crate::meter::{Meter, Pace};
use crate::orders::Orders;
use crate::tables::Tables;
use crate::{clock, config};

/// How many anonymous requests a second may wait for Redis on one host. The rest are decided from the
/// replica, so that a flood of addresses cannot crowd out the tenants' reports.
const ANONYMOUS_WAITS: Pace = Pace::per_second(500, 500);

type Waiting = oneshot::Sender<Verdict>;
type Post = (Arc<Account>, Notice<Waiting>, Ticks);

pub struct Fleet {
    interval: Ticks,
    max_wait: Ticks,
    started: Ticks,
    hosts: AtomicU32,
    card: Mutex<Card>,
    /// Every host's. They are fetched only while someone needs them.
    cards: watch::Sender<Vec<Card>>,
    inbox: Mutex<Vec<Post>>,
    wake: Notify,
    /// With the reason for being degraded.
    link: watch::Sender<(Link, Option<String>)>,
    anonymous_waits: Meter,
    counts: Counts,
    leaving: AtomicBool,
    left: Notify,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    #[default]
    Off,
    Connected,
    Degraded,
}

impl Link {
    pub const ALL: [Self; 3] = [Self::Off, Self::Connected, Self::Degraded];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Connected => "connected",
            Self::Degraded => "degraded",
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub state: Link,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub hosts: u32,
    pub batches: u64,
    pub reports: u64,
    pub errors: u64,
    pub waits: u64,
    pub unanswered_waits: u64,
}

#[derive(Default)]
struct Counts {
    batches: AtomicU64,
    reports: AtomicU64,
    errors: AtomicU64,
    waits: AtomicU64,
    unanswered_waits: AtomicU64,
}

impl Fleet {
    /// Starts syncing. It returns once Redis has answered or failed to, within about a second.
    pub async fn join(
        config: &config::Redis,
        tables: Tables,
        orders: Arc<Orders>,
        name: String,
    ) -> Result<Arc<Self>> {
        let (now, store) = (clock::now(), Store::new(config)?);
        let fleet = Arc::new(Self {
            interval: config.sync_interval,
            max_wait: config.max_wait,
            started: now,
            hosts: AtomicU32::new(1),
            card: Mutex::new(Card {
                id: store.host.clone(),
                name,
                version: env!("CARGO_PKG_VERSION").into(),
                ..Card::default()
            }),
            cards: watch::Sender::default(),
            inbox: Mutex::default(),
            wake: Notify::new(),
            link: watch::Sender::default(),
            anonymous_waits: Meter::default(),
            counts: Counts::default(),
            leaving: AtomicBool::new(false),
            left: Notify::new(),
        });
        let own = Arc::clone(&fleet);
        crate::threads::spawn("fleet".into(), move || async move {
            shell::run(Arc::clone(&own), store, tables, orders).await;
            own.left.notify_one();
        })?;
        fleet.link.subscribe().wait_for(|(link, _)| *link != Link::Off).await?;
        Ok(fleet)
    }

    /// Reports what is left to report, and takes this host off the roll.
    pub async fn leave(&self) {
        self.leaving.store(true, Relaxed);
        self.wake.notify_one();
        let _ =
            timeout(self.interval.times(2).min(Ticks::from_millis(500)).into(), self.left.notified()).await;
    }

    /// Notes a request that was decided on this host.
    #[inline]
    pub fn count(&self, account: &Arc<Account>, cost: u32, outcome: Outcome, at: Ticks) {
        if let Some(urgency) = protocol::count(account, cost, outcome) {
            self.post(account, Notice::Used(urgency), at);
        }
    }

    /// Gives a new bucket its first allowance if that is safe, and says whether it did.
    pub fn prime(&self, account: &Account, now: Ticks) -> bool {
        protocol::prime(account, &self.rules(), now - self.started)
    }

    /// Lets Redis decide a request. `None` if it did not within `max_wait`.
    pub async fn ask(&self, account: &Arc<Account>, cost: u32, now: Ticks) -> Option<Verdict> {
        if account.caller.tenant().is_none() && !self.anonymous_waits.take(ANONYMOUS_WAITS, now) {
            return None;
        }
        let (waiter, mut answer) = oneshot::channel();
        self.post(account, Notice::Waiting(cost, waiter), now);
        self.counts.waits.fetch_add(1, Relaxed);
        // The timer rounds up to the next millisecond.
        let patience = Duration::from(self.max_wait) - Duration::from_millis(1);
        let verdict = match timeout(patience, &mut answer).await {
            Ok(verdict) => verdict.ok(),
            Err(_) => {
                // An answer that was sent counts as taken, so look once more after shutting the door.
                answer.close();
                answer.try_recv().ok()
            }
        };
        self.counts.unanswered_waits.fetch_add(verdict.is_none().into(), Relaxed);
        verdict
    }

    pub fn announce_policy(&self, fingerprint: &str) {
        fingerprint.clone_into(&mut self.card.lock().policy);
    }

    /// Tells the fleet this host's demand, and returns the other hosts' as it was last heard.
    pub fn exchange_demand(&self, own: Option<[f64; 4]>) -> [f64; 4] {
        let mut card = self.card.lock();
        card.demand = own;
        let others = self.cards.borrow();
        let demands = others.iter().filter(|other| other.id != card.id).filter_map(|other| other.demand);
        demands.fold([0.0; 4], |sum, demand| [0, 1, 2, 3].map(|index| sum[index] + demand[index]))
    }

    /// The hosts' cards once they are `wanted`, or as they are after `patience`. `None` without Redis.
    pub async fn cards(&self, patience: Duration, wanted: impl Fn(&[Card]) -> bool) -> Option<Vec<Card>> {
        let (mut cards, mut latest) = (self.cards.subscribe(), None);
        let follow = async {
            while cards.changed().await.is_ok() && !wanted(latest.insert(cards.borrow_and_update().clone())) {
            }
        };
        let _ = timeout(patience, follow).await;
        latest
    }

    pub fn status(&self) -> Status {
        let (state, reason) = self.link.borrow().clone();
        let Counts { batches, reports, errors, waits, unanswered_waits } = &self.counts;
        let [batches, reports, errors, waits, unanswered_waits] =
            [batches, reports, errors, waits, unanswered_waits].map(|count| count.load(Relaxed));
        Status {
            state,
            reason,
            hosts: self.hosts.load(Relaxed),
            batches,
            reports,
            errors,
            waits,
            unanswered_waits,
        }
    }

    fn rules(&self) -> Rules {
        Rules { interval: self.interval, max_wait: self.max_wait, hosts: self.hosts.load(Relaxed) }
    }

    fn post(&self, account: &Arc<Account>, notice: Notice<Waiting>, at: Ticks) {
        let can_wait = matches!(notice, Notice::Used(Urgency::Routine));
        self.inbox.lock().push((Arc::clone(account), notice, at));
        if !can_wait {
            self.wake.notify_one();
        }
    }
}

impl Waiter for Waiting {
    fn answer(self, verdict: Verdict) -> bool {
        self.send(verdict).is_ok()
    }

    fn is_gone(&self) -> bool {
        self.is_closed()
    }
}
