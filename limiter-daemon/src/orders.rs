//! What operators have ordered at run time. Every order expires.
//!
//! Each host keeps them all, and they meet in Redis. For one subject the latest order wins, so hosts
//! can exchange them in any order and any number of times.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use limiter_core::units::Priority;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

use crate::config::values::Text;

/// By subject.
pub type Book = BTreeMap<String, Order>;

pub const BRAKE: &str = "brake";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// In milliseconds since 1970.
    pub issued: u64,
    pub until: u64,
    pub by: String,
    pub reason: String,
    /// `None` withdraws an earlier order.
    pub terms: Option<Terms>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Terms {
    /// Keep this part of the traffic of `priority` and below.
    Brake { keep: f64, priority: Text<Priority> },
}

#[derive(Default)]
pub struct Orders(watch::Sender<Book>);

pub fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl Orders {
    /// Enters an order, and returns its [`Order::issued`].
    pub fn issue(&self, subject: &str, terms: Option<Terms>, lasts: Duration, by: &str, reason: &str) -> u64 {
        // It is later than every known order, even if another host's clock runs ahead.
        let (now, issued) = (unix_millis(), unix_millis().max(self.latest() + 1));
        let order = Order {
            issued,
            until: now + lasts.as_millis() as u64,
            by: by.into(),
            reason: reason.into(),
            terms,
        };
        self.merge([(subject.into(), order)]);
        issued
    }

    pub fn merge(&self, orders: impl IntoIterator<Item = (String, Order)>) {
        self.0.send_if_modified(|book| {
            let before = book.clone();
            book.retain(|_, order| !order.is_forgotten());
            for (subject, order) in orders.into_iter().filter(|(_, order)| !order.is_forgotten()) {
                if book.get(&subject).is_none_or(|known| known.rank() < order.rank()) {
                    order.log(&subject);
                    book.insert(subject, order);
                }
            }
            *book != before
        });
    }

    pub fn book(&self) -> Book {
        self.0.borrow().clone()
    }

    /// The orders in force.
    pub fn standing(&self) -> Book {
        self.0
            .borrow()
            .iter()
            .filter(|(_, order)| order.in_force().is_some())
            .map(|(subject, order)| (subject.clone(), order.clone()))
            .collect()
    }

    pub fn watch(&self) -> watch::Receiver<Book> {
        self.0.subscribe()
    }

    /// The time of the latest order that this host knows.
    pub fn latest(&self) -> u64 {
        self.0.borrow().values().map(|order| order.issued).max().unwrap_or(0)
    }

    pub fn brake(&self) -> Option<(f64, Priority)> {
        match self.0.borrow().get(BRAKE)?.in_force()? {
            &Terms::Brake { keep, priority } => Some((keep, priority.0)),
        }
    }
}

impl Order {
    /// An order is remembered for as long as an earlier one could last, so that a host which missed it
    /// cannot bring that one back.
    pub const LONGEST: Duration = Duration::from_secs(90 * 86_400);

    pub fn in_force(&self) -> Option<&Terms> {
        self.terms.as_ref().filter(|_| unix_millis() < self.until)
    }

    pub fn is_forgotten(&self) -> bool {
        unix_millis().saturating_sub(self.issued) > Self::LONGEST.as_millis() as u64
    }

    /// Greater for the order that wins.
    pub fn rank(&self) -> (u64, u64) {
        (self.issued, self.until)
    }

    fn log(&self, subject: &str) {
        let (by, reason) = (&*self.by, &*self.reason);
        let until =
            humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(self.until));
        match self.in_force() {
            Some(terms) => warn!(subject, by, reason, %until, "in force: {terms}"),
            None if unix_millis().saturating_sub(self.issued) < 60_000 => warn!(subject, by, "withdrawn"),
            None => {}
        }
    }
}

impl std::fmt::Display for Terms {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Brake { keep, priority } => write!(
                f,
                "a brake that keeps {}% of traffic at {} priority and below",
                (keep * 1e4).round() / 100.0,
                priority.name()
            ),
        }
    }
}
