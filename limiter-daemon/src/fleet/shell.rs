//! The thread that runs the protocol against Redis.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::protocol::{Machine, State};
use super::store::Store;
use super::{Fleet, Link, roll};
use crate::clock;
use crate::orders::Orders;
use crate::tables::Tables;

/// Runs until [`Fleet::leave`], and then until everything is reported.
pub async fn run(fleet: Arc<Fleet>, store: Store, tables: Tables, orders: Arc<Orders>) {
    let store = Rc::new(store);
    let attendance = tokio::task::spawn_local(roll::attend(Arc::clone(&fleet), Rc::clone(&store), orders));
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
    roll::leave(&store).await;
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

/// The causes in order. The `redis` crate repeats each in the next.
fn describe(error: &anyhow::Error) -> String {
    let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
    causes.dedup_by(|inner, outer| outer.contains(&**inner));
    causes.join(": ")
}
