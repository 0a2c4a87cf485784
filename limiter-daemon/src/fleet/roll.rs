//! The roll call: which hosts there are, what each says of itself, and the operators' orders.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use limiter_core::units::Ticks;
use serde::{Deserialize, Serialize};

use super::store::{Script, Store};
use super::{Fleet, Link};
use crate::clock;
use crate::logging::warn_throttled;
use crate::orders::{Order, Orders};

const EVERY: Duration = Duration::from_millis(250);
/// In seconds: how long a host counts after its last roll call.
const PRESENCE: u32 = 3;
/// The fleet is as large as the largest of this many counts. After a flush, the first ones are too low.
const COUNTS_KEPT: usize = 4;

static ROLL_CALL: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("roll_call.lua")));
static ORDERS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("orders.lua")));
static LEAVE: LazyLock<Script> = LazyLock::new(|| {
    Script::new("redis.call('ZREM', KEYS[1], ARGV[1]) return redis.call('HDEL', KEYS[2], ARGV[1])")
});

/// What a host says of itself.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    pub id: String,
    /// The host's name and its listener.
    pub name: String,
    pub version: String,
    /// Its policy's fingerprint.
    pub policy: String,
    /// The time of the latest order that it knows.
    pub orders: u64,
    /// Units a second by priority, if `backstop.capacity` needs them.
    pub demand: Option<[f64; 4]>,
}

/// Keeps this host on the roll.
pub async fn attend(fleet: Arc<Fleet>, store: Rc<Store>, orders: Arc<Orders>) {
    let (mut counts, mut asked_sentinel, mut book) = (VecDeque::new(), clock::now(), orders.watch());
    // The version of the fleet's orders that this host has merged with its own.
    let (mut merged, mut failures) = (None, 0u64);
    loop {
        if book.borrow_and_update().has_changed() {
            merged = None;
        }
        let round = async {
            let (hosts, version) = call(&fleet, &store, &orders).await?;
            counts.truncate(COUNTS_KEPT - 1);
            counts.push_front(hosts);
            fleet.hosts.store(counts.iter().copied().fold(1, u32::max), Relaxed);
            if merged != Some(version) {
                merged = Some(exchange(&store, &orders).await?);
            }
            anyhow::Ok(())
        };
        match round.await {
            Ok(()) => failures = 0,
            Err(error) => {
                fleet.counts.errors.fetch_add(1, Relaxed);
                failures = if fleet.status().state == Link::Connected { failures + 1 } else { 0 };
                if failures > 8 {
                    warn_throttled!(
                        "the roll call fails, so this host cannot count the fleet or get orders: {error}"
                    );
                }
            }
        }
        if clock::now() - asked_sentinel >= Ticks::SECOND {
            store.follow_sentinel().await;
            asked_sentinel = clock::now();
        }
        let _ = tokio::time::timeout(EVERY, book.clone().changed()).await;
    }
}

/// If this fails, the host is forgotten in a few seconds.
pub async fn leave(store: &Store) {
    let _ =
        store.run::<u32>(&LEAVE, &["hosts", "cards"].map(|name| store.keys.common(name)), &store.host).await;
}

/// Returns the number of hosts and the version of the orders.
async fn call(fleet: &Fleet, store: &Store, orders: &Orders) -> Result<(u32, String)> {
    let card = Card { orders: orders.latest(), ..fleet.card.lock().clone() };
    let wants_cards = card.demand.is_some() || fleet.cards.receiver_count() > 0;
    let keys = ["hosts", "cards", "orders-version"].map(|name| store.keys.common(name));
    let arguments = (&store.host, PRESENCE, serde_json::to_string(&card)?, u8::from(wants_cards));
    let (hosts, version, cards): (u32, String, Vec<String>) = store.run(&ROLL_CALL, &keys, arguments).await?;
    if wants_cards {
        fleet.cards.send_replace(cards.iter().filter_map(|card| serde_json::from_str(card).ok()).collect());
    }
    Ok((hosts, version))
}

/// Returns the version that results.
async fn exchange(store: &Store, orders: &Orders) -> Result<String> {
    let own = orders
        .book()
        .into_iter()
        .map(|(subject, order)| Ok((subject, serde_json::to_string(&order)?)))
        .collect::<Result<Vec<_>>>()?;
    let keys = ["orders", "orders-version"].map(|name| store.keys.common(name));
    let (version, all): (String, Vec<(String, String)>) =
        store.run(&ORDERS, &keys, (Order::LONGEST.as_secs(), fastrand::u64(..), own)).await?;
    // An order that this version cannot read is left for the hosts that can.
    orders.merge(
        all.into_iter().filter_map(|(subject, order)| Some((subject, serde_json::from_str(&order).ok()?))),
    );
    Ok(version)
}
