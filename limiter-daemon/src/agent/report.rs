//! Gathers the [`Status`] from the agent's parts.

use limiter_core::decision::Outcome;

use super::Agent;
use crate::admin::status::{self, ByName, Status};
use crate::admission::Decider;

use crate::kernel::Hook;
use crate::proxy::{Failure, Tally};

impl Agent {
    pub fn status(&self) -> Status {
        let (config, tallies) = (self.shared.config.load(), &*self.shared.tallies);
        let decided = |outcome| {
            by_name(
                Decider::ALL.map(|by| (by.name(), Tally::sum(tallies, |tally| tally.decisions(outcome, by)))),
            )
        };
        let [tenants, anonymous] = self.shared.admission.ledger.occupancy();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            listen: self.listen,
            uptime_seconds: self.started.elapsed().as_secs(),
            draining: self.workers.borrow().is_none(),
            policy: status::Policy {
                digest: config.policy.fingerprint().into(),
                restart_needed: self.host.differences(&config.host).into_iter().map(String::from).collect(),
                tenants: config.policy.tenants.all().len(),
                routes: config.policy.router.configured().len(),
                reloads: self.reloads.borrow().clone(),
            },
            kernel: self.kernel_status(),
            redis: self.shared.admission.fleet.as_ref().map(|fleet| fleet.status()).unwrap_or_default(),
            backstop: self.shared.backstop.status(config.backstop.mode),
            orders: self.orders.standing(),
            decisions: by_name(Outcome::ALL.map(|outcome| (outcome.name(), decided(outcome)))),
            shadow_refusals: Tally::sum(tallies, |tally| &tally.spared),
            lost_access_log_lines: self.shared.access_log.lost.load(std::sync::atomic::Ordering::Relaxed),
            exempt_requests: Tally::sum(tallies, |tally| &tally.exempt),
            failures: by_name(
                Failure::ALL
                    .map(|failure| (failure.name(), Tally::sum(tallies, |tally| tally.failures(failure)))),
            ),
            connections: Tally::sum(tallies, |tally| &tally.connections),
            max_connections: self.shared.max_connections(&config),
            buckets: by_name([("tenants", tenants), ("anonymous", anonymous)]),
        }
    }

    fn kernel_status(&self) -> status::Kernel {
        let kernel = self.kernel.borrow();
        let interfaces = kernel.as_ref().map_or(Vec::new(), |kernel| kernel.attachments().to_vec());
        status::Kernel {
            mode: interfaces.iter().map(|attachment| attachment.mode).max().unwrap_or(Hook::Off),
            reason: kernel.as_ref().err().cloned(),
            counts: kernel.as_ref().map(|kernel| kernel.counts()).unwrap_or_default(),
            held_buckets: self.shared.holds.count(),
            refunded_tickets: self.shared.admission.refunds(),
            interfaces,
        }
    }
}

fn by_name<T>(entries: impl IntoIterator<Item = (&'static str, T)>) -> ByName<T> {
    entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
