//! Tells the kernel program which connections it may hold, and logs the holds. `docs/floods.md` has the rules.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use limiter_core::connection::Watch;
use limiter_core::units::Ticks;
use parking_lot::Mutex;
use tracing::{info, warn};

use super::client::Client;
use super::conduct::{Arming, QUIET, Refusal};
use crate::admission::{Decider, Decision};
use crate::clock;
use crate::config::Config;
use crate::ledger::Account;
use crate::meter::{ByAddress, Meter, Pace};
use crate::policy::Caller;

/// How long an address counts as a balancer after it shared a connection between tenants.
const SHARED_FOR: Ticks = Ticks::from_secs(3600);
const REFUSED_CONNECTIONS: Pace = Pace::per_second(900, 500);
const LOG_LINES: Pace = Pace::per_second(2, 20);

#[derive(Default)]
pub struct Holds {
    refused_connections: ByAddress<Meter>,
    /// Each with whether its start was logged.
    held: Mutex<Vec<(Arc<Account>, bool)>>,
    log: Meter,
}

impl Holds {
    pub fn identified(&self, client: &Client, caller: &Caller<'_>) {
        if caller.tenant().is_some_and(|tenant| client.conduct.identified(tenant.digest))
            && let Some(bridge) = client.worker.shared.bridge
        {
            bridge.peer(client.origin.peer.ip()).take_for_balancer(clock::now() + SHARED_FOR);
        }
    }

    /// A request goes to the upstream, so its connection must flow.
    pub fn served(&self, client: &Client, decision: Option<&Decision>) {
        let watch = self.end_watch(client, decision);
        client.conduct.served(watch, clock::now);
        Self::free(client);
    }

    /// `forwarded` says whether the request came with a proxy's headers.
    pub fn refused(&self, client: &Client, config: &Config, decision: &Decision, forwarded: bool) {
        let Some(account) = &decision.account else { return };
        let (section, now) = (&config.holds, decision.at);
        let budget = Pace { interval: section.refusal_rate.interval(), burst: section.refusal_burst.0 };
        let slot = client
            .held_slot()
            .filter(|_| section.enabled && !client.is_serving() && !Self::is_spared(client, config, now));
        // A mark holds requests unseen, so it is kept from what may be a balancer's connection, unless the
        // kernel can still pick out the tenants on it.
        let may_mark = match account.caller.tenant() {
            Some(_) => !forwarded,
            None => client.is_legible() || !forwarded && !client.conduct.has_tenant(),
        };
        let arming = client.conduct.refused(Refusal {
            now,
            retry_after: Ticks::from_secs(decision.retry_after),
            watch: self.end_watch(client, Some(decision)),
            by_kernel: decision.by == Decider::Kernel,
            is_over_budget: !account.refusals.take(budget, now),
            may_hold: slot.is_some(),
            may_mark,
            is_legible: client.is_legible(),
            is_http2: client.is_http2(),
            max_streams: config.proxy.max_streams.0,
        });
        let Some((slot, Arming { until, marked })) = slot.zip(arming) else { return Self::free(client) };
        client.conduct.is_watched.set(true);
        slot.arm(client.local_address(), until, marked);
    }

    pub fn closed(&self, client: &Client) {
        self.end_watch(client, None);
        if !client.conduct.was_only_refused() {
            return;
        }
        let (config, peer, now) = (client.worker.config(), client.origin.peer.ip(), clock::now());
        if let Some(bridge) = client.worker.shared.bridge
            && config.holds.limit_connections
            && !Self::is_spared(client, &config, now)
            && bridge.limit_connections(
                peer,
                !self.refused_connections.of(peer).take(REFUSED_CONNECTIONS, now),
                now,
            )
            && self.log.take(LOG_LINES, now)
        {
            warn!(address = %peer, "limiting new connections from {peer}: it opens one for each refused request");
        }
    }

    /// Ends the holds that have gone quiet.
    pub fn review(&self) {
        let (mut held, now) = (self.held.lock(), clock::now());
        for (account, logged) in
            held.extract_if(.., |(account, _)| now - Ticks(account.held_at.load(Relaxed)) > QUIET)
        {
            account.held_at.store(0, Relaxed);
            if logged {
                info!(caller = ?account.caller.to_string(), class = &*account.class.name, "a hold has ended for {}", account.caller);
            }
        }
    }

    /// How many buckets have connections on hold.
    pub fn count(&self) -> usize {
        self.held.lock().len()
    }

    fn note_held(&self, account: &Arc<Account>, now: Ticks) {
        if account.held_at.swap(now.0, Relaxed) == 0 {
            let logged = self.log.take(LOG_LINES, now);
            if logged {
                warn!(caller = ?account.caller.to_string(), class = &*account.class.name, "a hold has started for {}, which ignores Retry-After", account.caller);
            }
            self.held.lock().push((Arc::clone(account), logged));
        }
    }

    /// A balancer's connections carry other tenants' requests too.
    fn is_spared(client: &Client, config: &Config, now: Ticks) -> bool {
        let peer = client.origin.peer.ip();
        let names_tenants =
            config.identity.tenant_header.as_ref().is_some_and(|header| header.from.contains(peer));
        client.is_trusted(config)
            || names_tenants
            || client.worker.shared.bridge.is_some_and(|bridge| bridge.peer(peer).is_balancer(now))
    }

    fn free(client: &Client) {
        if client.conduct.backlog.note_free() {
            client.wake();
        }
    }

    /// Stops the watch on a connection, and says what had come of it.
    fn end_watch(&self, client: &Client, decision: Option<&Decision>) -> Option<Watch> {
        let watch = client.held_slot().filter(|_| client.conduct.is_watched.take()).map(|slot| slot.disarm());
        if let Some(Decision { account: Some(account), at, .. }) = decision
            && client.conduct.was_held(watch, *at)
        {
            self.note_held(account, *at);
        }
        watch
    }
}
