//! The thread that runs the protocol against Redis.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use limiter_core::units::Ticks;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::protocol::{Machine, State};
use super::store::{Script, Store};
use super::{Fleet, Link};
use crate::clock;
use crate::tables::Tables;

const ROLL_CALL_EVERY: Duration = Duration::from_millis(250);
/// In seconds: how long a host counts after its last roll call.
const PRESENCE: u32 = 3;
/// The fleet is as large as the largest of this many counts. After a flush, the first ones are too low.
const COUNTS_KEPT: usize = 4;

static ROLL_CALL: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("roll_call.lua")));
static LEAVE: LazyLock<Script> = LazyLock::new(|| Script::new("return redis.call('ZREM', KEYS[1], ARGV[1])"));

/// Runs until [`Fleet::leave`], and then until everything is reported.
pub async fn run(fleet: Arc<Fleet>, store: Store, tables: Tables) {
    let store = Rc::new(store);
    let attendance = tokio::task::spawn_local(attend(Arc::clone(&fleet), Rc::clone(&store)));
    let mut machine = Machine::new(fleet.rules(), clock::now());
    let mut calls = FuturesUnordered::new();
    let (mut notices, mut error, mut logged) = (Vec::new(), None, State::Starting);
    let mut timer = std::pin::pin!(sleep(Duration::ZERO));
    loop {
        std::mem::swap(&mut notices, &mut *fleet.inbox.lock());
        notices.drain(..).for_each(|(account, notice, at)| machine.notice(account, notice, at));
        machine.set_hosts(fleet.rules().hosts, tables.buckets);
        let now = clock::now();
        while let Some(batch) = machine.poll(now) {
            let store = Rc::clone(&store);
            calls.push(async move { (batch.lane, store.sync(&batch).await) });
        }
        if machine.state() != logged {
            logged = machine.state();
            announce(&fleet, tables, logged, error.take());
        }
        if fleet.leaving.load(Relaxed) && (machine.is_settled() || logged == State::Away) {
            break;
        }
        timer.as_mut().reset(Instant::now() + (machine.wake_at(now) - now).into());
        tokio::select! {
            biased;
            Some((lane, result)) = calls.next() => match result {
                Ok(levels) => {
                    fleet.counts.batches.fetch_add(1, Relaxed);
                    fleet.counts.reports.fetch_add(levels.len() as u64, Relaxed);
                    machine.replied(lane, &levels, clock::now());
                    error = None;
                }
                Err(cause) => {
                    fleet.counts.errors.fetch_add(1, Relaxed);
                    machine.failed(lane, clock::now());
                    error = Some(cause);
                }
            },
            () = fleet.wake.notified() => {}
            () = &mut timer => {}
        }
    }
    attendance.abort();
    // If this fails, the host is forgotten in a few seconds.
    let _ = store.run::<u32>(&LEAVE, &[store.keys.common("hosts")], &store.host).await;
}

fn announce(fleet: &Fleet, tables: Tables, state: State, error: Option<anyhow::Error>) {
    tables.settings.rationed.store((state == State::Connected).into());
    let reason = match state {
        State::Connected => None,
        State::Slow => Some("Redis is slower than redis.max_wait".into()),
        State::Away | State::Starting => {
            Some(error.map_or("Redis does not answer".into(), |error| describe(&error)))
        }
    };
    let link = if reason.is_some() { Link::Degraded } else { Link::Connected };
    match (fleet.link.send_replace((link, reason.clone())).0 == link, reason) {
        (true, _) => {}
        (false, None) => info!("Redis is connected, and limits hold for the whole fleet"),
        (false, Some(reason)) => warn!("Redis is degraded, and each host limits on its own: {reason}"),
    }
}

/// Keeps this host on the roll, and counts the others.
async fn attend(fleet: Arc<Fleet>, store: Rc<Store>) {
    let mut counts = VecDeque::new();
    let mut asked_sentinel = clock::now();
    loop {
        if let Ok(hosts) =
            store.run::<u32>(&ROLL_CALL, &[store.keys.common("hosts")], (&store.host, PRESENCE)).await
        {
            counts.truncate(COUNTS_KEPT - 1);
            counts.push_front(hosts);
            fleet.hosts.store(counts.iter().copied().fold(1, u32::max), Relaxed);
        }
        if clock::now() - asked_sentinel >= Ticks::SECOND {
            store.follow_sentinel().await;
            asked_sentinel = clock::now();
        }
        sleep(ROLL_CALL_EVERY).await;
    }
}

/// The causes in order. The `redis` crate repeats each in the next.
fn describe(error: &anyhow::Error) -> String {
    let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
    causes.dedup_by(|inner, outer| outer.contains(&**inner));
    causes.join(": ")
}
