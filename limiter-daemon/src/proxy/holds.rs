//! Which connections the kernel program may hold. `docs/floods.md` has the rules.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use limiter_core::connection::{HOLD, Watch};
use limiter_core::units::Ticks;
use parking_lot::Mutex;
use tracing::{info, warn};

use super::backlog::Backlog;
use super::client::Client;
use crate::admission::{Decider, Decision};
use crate::clock;
use crate::config::Config;
use crate::ledger::Account;
use crate::meter::{ByAddress, Meter, Pace};
use crate::policy::Caller;

/// A connection is marked once it has ignored this many `Retry-After`s over this long. A client that
/// obeys may have many requests on their way, but not for that long.
const RUN: (u32, Ticks) = (8, Ticks::from_millis(250));
/// How long an address counts as a balancer after it shared a connection between tenants.
const SHARED_FOR: Ticks = Ticks::from_secs(3600);
/// A hold is over when no connection has been held for this long.
const QUIET: Ticks = Ticks::from_secs(4);

const REFUSED_CONNECTIONS: Pace = Pace::per_second(900, 500);
const LOG_LINES: Pace = Pace::per_second(2, 20);

#[derive(Default)]
pub struct Holds {
    refused_connections: ByAddress<Meter>,
    /// Each with whether its start was logged.
    held: Mutex<Vec<(Arc<Account>, bool)>>,
    log: Meter,
}

/// How one connection has behaved.
#[derive(Default)]
pub struct Conduct {
    tenant: Cell<Option<u128>>,
    /// The end of its last `Retry-After`.
    retry_at: Cell<Ticks>,
    /// How many requests in a row came before that, and since when.
    run: Cell<(u32, Ticks)>,
    is_flood: Cell<bool>,
    /// Whether the kernel program was told to watch it.
    watched: Cell<bool>,
    was_served: Cell<bool>,
    /// Whether the kernel program left its last refusal to the proxy.
    was_unread: Cell<bool>,
    /// The refusals that an HTTP/2 connection gets without a hold. Its calls each obey on their own, and
    /// all that were held must get their answer before the next hold.
    leeway: Meter,
    pub backlog: Backlog,
}

impl Conduct {
    pub fn has_tenant(&self) -> bool {
        self.tenant.get().is_some()
    }

    pub fn is_watched(&self) -> bool {
        self.watched.get()
    }
}

impl Holds {
    pub fn identified(&self, client: &Client, caller: &Caller<'_>) {
        if let Some(tenant) = caller.tenant().map(|tenant| tenant.digest)
            && client.conduct.tenant.replace(Some(tenant)).is_some_and(|earlier| earlier != tenant)
            && let Some(bridge) = client.worker.shared.bridge
        {
            bridge.peer(client.origin.peer.ip()).take_for_balancer(clock::now() + SHARED_FOR);
        }
    }

    /// A request goes to the upstream, so its connection must flow.
    pub fn served(&self, client: &Client, decision: Option<&Decision>) {
        let conduct = &client.conduct;
        conduct.was_served.set(true);
        Self::free(client);
        let watch = Self::release(client);
        if watch == Some(Watch::Held)
            && let Some(Decision { account: Some(account), at, .. }) = decision
        {
            self.note_held(account, *at);
        }
        let was_quiet =
            matches!(watch, Some(Watch::Armed { .. })) && !conduct.backlog.is_endless(clock::now());
        let grace = if was_quiet { Ticks::ZERO } else { QUIET };
        conduct.is_flood.update(|was| was && clock::now() < conduct.retry_at.get() + grace);
    }

    /// `forwarded` says whether the request came with a proxy's headers.
    pub fn refused(&self, client: &Client, config: &Config, decision: &Decision, forwarded: bool) {
        let Some(account) = &decision.account else { return };
        let (conduct, retry_after, now) =
            (&client.conduct, Ticks::from_secs(decision.retry_after), decision.at);
        // The request that ends a hold is the proxy's to decide, so it takes two to tell.
        let is_unread =
            conduct.was_unread.replace(decision.by == Decider::Proxy) && decision.by == Decider::Proxy;
        let is_endless = conduct.backlog.is_endless(now);
        let is_early = now < conduct.retry_at.replace(now + retry_after) || is_endless;
        let (count, since) = Some(conduct.run.get()).filter(|run| is_early && run.0 > 0).unwrap_or((0, now));
        conduct.run.set((count.saturating_add(1), since));
        match Self::release(client) {
            Some(_) if is_endless => {
                self.note_held(account, now);
                conduct.is_flood.set(true);
            }
            Some(Watch::Held) => self.note_held(account, now),
            Some(Watch::Armed { .. }) if !is_early => conduct.is_flood.set(false),
            _ => conduct.is_flood.update(|was| was || count >= RUN.0 && now - since >= RUN.1),
        }
        // A mark holds requests unseen, so it is kept from what may be a balancer's connection, unless the
        // kernel can still pick out the tenants on it.
        let is_anonymous_in_plain = client.is_legible() && account.caller.tenant().is_none();
        let marked = conduct.is_flood.get() && is_unread && (!forwarded || is_anonymous_in_plain);
        let section = &config.holds;
        let budget = Pace { interval: section.refusal_rate.interval(), burst: section.refusal_burst.0 };
        let streams = config.proxy.max_streams.0;
        // A request that was waiting already must not open the way for new ones.
        let stays_armed = marked && (is_endless || conduct.backlog.is_being_answered(now));
        let has_leeway =
            || client.is_http2() && conduct.leeway.take(Pace::per_second(streams.into(), streams), now);
        if let Some(slot) = client.held_slot()
            && section.enabled
            && (!account.refusals.take(budget, now) || stays_armed)
            && (marked || client.is_legible())
            && !client.is_serving()
            && !Self::is_spared(client, config, now)
            && (stays_armed || !has_leeway())
        {
            conduct.watched.set(true);
            slot.arm(client.local_address(), now + if marked { HOLD } else { retry_after }, marked);
            conduct.backlog.note_armed(streams, now);
        } else {
            Self::free(client);
        }
    }

    pub fn closed(&self, client: &Client) {
        Self::release(client);
        let (conduct, peer) = (&client.conduct, client.origin.peer.ip());
        if conduct.was_served.get() || conduct.retry_at.get() == Ticks::ZERO {
            return;
        }
        let (config, now) = (client.worker.config(), clock::now());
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
    fn release(client: &Client) -> Option<Watch> {
        client.held_slot().filter(|_| client.conduct.watched.take()).map(|slot| slot.disarm())
    }
}
