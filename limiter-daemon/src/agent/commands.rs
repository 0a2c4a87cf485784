//! What the agent does for each request on its control socket.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Agent;
use crate::admin::control::{Reach, Request};
use crate::config::BackstopMode;
use crate::fleet::Link;
use crate::orders::{Order, Terms};

/// How long the other hosts have to confirm an order.
const CONFIRMATION: Duration = Duration::from_secs(2);

impl Agent {
    pub(super) async fn command(&self, request: Request, sender: String) -> Result<Value> {
        match request {
            Request::Order { subject, terms, lasts, reason } => {
                let note = terms.as_ref().map(|terms| self.vet(terms, lasts)).transpose()?.flatten();
                let by = format!("{sender} on {}", self.name);
                let issued = self.orders.issue(&subject, terms, lasts, &by, &reason);
                Ok(json!(Reach { note, ..self.reach(issued).await }))
            }
        }
    }

    /// Refuses an order that cannot work. It may return a remark on one that can.
    fn vet(&self, terms: &Terms, lasts: Duration) -> Result<Option<String>> {
        let config = self.shared.config.load();
        ensure!(
            lasts <= Order::LONGEST,
            "an order lasts at most {}",
            humantime::format_duration(Order::LONGEST)
        );
        match terms {
            Terms::Brake { .. } => {
                ensure!(
                    config.backstop.mode != BackstopMode::Off,
                    "the brake is part of the backstop, and backstop.mode is \"off\""
                );
                Ok((config.backstop.mode == BackstopMode::Shadow)
                    .then(|| "backstop.mode is \"shadow\", so nothing is shed".into()))
            }
        }
    }

    async fn reach(&self, issued: u64) -> Reach {
        let Some(fleet) = &self.shared.admission.fleet else {
            return Reach { hosts: 1, reached: 1, missing: Vec::new(), note: None };
        };
        let cards = fleet.cards(CONFIRMATION, |cards| cards.iter().all(|card| card.orders >= issued)).await;
        let Some(cards) = cards.filter(|cards| {
            cards.iter().any(|card| card.orders >= issued) || fleet.status().state == Link::Connected
        }) else {
            let missing = vec!["the other hosts, which get it when Redis is back".into()];
            return Reach { hosts: fleet.status().hosts as usize, reached: 1, missing, note: None };
        };
        let missing: Vec<_> =
            cards.iter().filter(|card| card.orders < issued).map(|card| card.name.clone()).collect();
        Reach { hosts: cards.len(), reached: cards.len() - missing.len(), missing, note: None }
    }
}
