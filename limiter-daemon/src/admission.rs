//! Deciding a request in the daemon: take the kernel's ticket if it is right, or else run the same function.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use limiter_core::connection::Ticket;
use limiter_core::decision::{Budget, Conditions, Outcome, Undecided, Verdict, admit_prepaid, decide};
use limiter_core::units::{Charge, Ticks};

use crate::clock;
use crate::fleet::Fleet;
use crate::ledger::{Account, Ledger, Seat};
use crate::orders::{self, Orders};
use crate::policy::{Caller, Class, ClassId, Policy};
use crate::tables::Tables;
use crate::terms::{self, Term};

/// How long a ticket waits for its request. After that it is refunded.
pub const TICKET_LIFE: Ticks = Ticks::from_millis(100);

pub struct Admission {
    pub tables: Tables,
    pub ledger: Ledger,
    pub fleet: Option<Arc<Fleet>>,
    pub orders: Arc<Orders>,
    refunds: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decider {
    Kernel,
    Proxy,
}

impl Decider {
    pub const ALL: [Self; 2] = [Self::Kernel, Self::Proxy];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Proxy => "proxy",
        }
    }
}

pub struct Decision {
    pub outcome: Outcome,
    pub by: Decider,
    pub class: ClassId,
    /// With the priority capped by the caller's plan.
    pub charge: Charge,
    pub budget: Budget,
    /// `None` if the table had no room, and the request went uncounted.
    pub account: Option<Arc<Account>>,
    pub at: Ticks,
    /// In seconds; 0 for an admitted request.
    pub retry_after: u64,
    /// Held for as long as an admitted request is in flight.
    pub seat: Option<Seat>,
    /// The caller's `max_in_flight`, if that is why it is refused.
    pub full_house: Option<u32>,
    /// Where the limit comes from.
    pub rule: &'static str,
    /// Whether the client must notice nothing.
    pub shadow: bool,
}

impl Decision {
    pub fn refuses(&self) -> bool {
        self.outcome != Outcome::Admitted && !self.shadow
    }

    pub fn cause(&self) -> &'static str {
        if self.full_house.is_some() { "max_in_flight" } else { self.outcome.name() }
    }
}

#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub policy: &'a Policy,
    pub caller: &'a Caller<'a>,
    pub class: ClassId,
    /// The route's.
    pub charge: Charge,
    pub default_max_in_flight: u32,
}

impl Admission {
    pub fn new(tables: Tables, ledger: Ledger, fleet: Option<Arc<Fleet>>, orders: Arc<Orders>) -> Self {
        Self { tables, ledger, fleet, orders, refunds: AtomicU64::new(0) }
    }

    /// Charges a request exactly once. A ticket that is not used is refunded.
    pub async fn decide(&self, ask: Ask<'_>, ticket: Option<Ticket>) -> Decision {
        let (Ask { policy, caller, class, charge, .. }, now) = (ask, clock::now());
        let plan = caller.plan(policy, class);
        let charge = Charge { priority: charge.priority.min(plan.max_priority), ..charge };
        let (term, shadow) =
            (self.term(policy, caller, policy.class(class)), caller.is_in_shadow(policy, class));
        let (limit, rule) = (term.limit, term.origin.name());
        let decision = |outcome, by, budget: Budget, account, seat: Option<Seat>| {
            let seat = seat.filter(|_| outcome == Outcome::Admitted);
            let retry_after = match outcome {
                Outcome::Admitted => 0,
                Outcome::Quota => budget.wait.ceil_secs().max(1),
                Outcome::Shed => fastrand::u64(1..=3),
            };
            Decision {
                outcome,
                by,
                class,
                charge,
                budget,
                account,
                retry_after,
                at: now,
                seat,
                full_house: None,
                rule,
                shadow,
            }
        };
        let Some(account) = self.ledger.account(caller, policy.class(class), term, now) else {
            self.refund(ticket);
            return decision(Outcome::Admitted, Decider::Proxy, Budget::full(limit), None, None);
        };
        let was_current = account.follow(policy, limit, policy.class(class), now);
        let conditions = self.tables.settings.conditions(charge.priority, now);
        let budget = |verdict| Budget::new(account.bucket, limit, charge, verdict, conditions);
        let most = caller
            .tenant()
            .and_then(|tenant| tenant.max_in_flight)
            .or(plan.max_in_flight)
            .map_or(ask.default_max_in_flight, u32::from);
        let seat = Seat::take(&account, most);
        if seat.is_none() {
            self.refund(ticket);
            let budget = budget(Verdict { outcome: Outcome::Quota, backlog: account.bucket.backlog(now) });
            return Decision {
                full_house: Some(most),
                ..decision(Outcome::Quota, Decider::Proxy, budget, Some(account), None)
            };
        }

        if let Some(ticket) =
            ticket.filter(|ticket| was_current && ticket.bucket == account.id && ticket.charge == charge)
        {
            let (outcome, budget) = (ticket.verdict.outcome, budget(ticket.verdict));
            let lasts = match outcome {
                Outcome::Admitted => Ticks::NEVER,
                Outcome::Quota => budget.wait.min(TICKET_LIFE),
                Outcome::Shed => TICKET_LIFE,
            };
            if now - ticket.issued_at < lasts {
                self.count(&account, charge, outcome, ticket.issued_at);
                return decision(outcome, Decider::Kernel, budget, Some(account), seat);
            }
        }
        self.refund(ticket);
        let verdict = match self.decide_here(&account, charge, conditions) {
            Some(verdict) => verdict,
            None => Box::pin(self.ask_fleet(&account, charge, conditions)).await,
        };
        decision(verdict.outcome, Decider::Proxy, budget(verdict), Some(account), seat)
    }

    pub fn term<'a>(&self, policy: &Policy, caller: &'a Caller<'_>, class: &Class) -> Term<'a> {
        let overrides = self.orders.overrides.load();
        let own = caller.tenant().and_then(|tenant| overrides.get(&*tenant.name));
        terms::in_force(policy, caller, class, own.map_or(&[], Vec::as_slice), orders::unix_millis)
    }

    /// Gives back what the kernel charged for a ticket that no request used.
    pub fn refund(&self, ticket: Option<Ticket>) {
        if let Some(ticket) = ticket.filter(|ticket| ticket.verdict.outcome == Outcome::Admitted)
            && let Some(bucket) = self.tables.buckets.get(ticket.bucket.slot as usize)
        {
            bucket.refund(ticket.bucket.generation, ticket.charge.cost);
            self.refunds.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn refunds(&self) -> u64 {
        self.refunds.load(Ordering::Relaxed)
    }

    /// Moves every bucket to a new policy's figures, so that it refills at the new rate from now on.
    pub fn adopt(&self, policy: &Policy) {
        for account in self.ledger.accounts() {
            let Some(class) = policy.class_named(&account.class.name) else { continue };
            let caller = match account.caller.tenant() {
                Some(old) => Caller::Tenant(std::borrow::Cow::Owned(
                    policy.tenant(&old.name, old.claimed_plan.as_deref()),
                )),
                None => account.caller.clone(),
            };
            let (now, term) = (clock::now(), self.term(policy, &caller, class));
            let limit = match account.occurrence {
                0 => caller.limit(policy, class.id).0,
                open if open == term.occurrence => term.limit,
                _ => continue,
            };
            if !account.follow(policy, limit, class, now) && account.bucket.backlog(now) > Ticks::ZERO {
                // Redis has to hear of the new rate now, or it would refill the bucket at the old one.
                self.count(
                    &account,
                    Charge { cost: 0, priority: Default::default() },
                    Outcome::Admitted,
                    now,
                );
            }
        }
    }

    /// `None` if the allowance is gone.
    fn decide_here(&self, account: &Arc<Account>, charge: Charge, conditions: Conditions) -> Option<Verdict> {
        loop {
            match decide(account.bucket, account.id.generation, charge, conditions) {
                Ok(verdict) => {
                    self.count(account, charge, verdict.outcome, conditions.now);
                    return Some(verdict);
                }
                Err(Undecided::Contended) => std::hint::spin_loop(),
                Err(Undecided::NoAllowance)
                    if self.fleet.as_ref().is_some_and(|fleet| fleet.prime(account, conditions.now)) => {}
                Err(Undecided::NoAllowance) => return None,
                Err(Undecided::Reassigned) => unreachable!("an account in use keeps its row"),
            }
        }
    }

    /// Without an answer in time, the replica decides: the limiter fails open.
    async fn ask_fleet(&self, account: &Arc<Account>, charge: Charge, conditions: Conditions) -> Verdict {
        if let Some(fleet) = &self.fleet
            && let Some(verdict) = fleet.ask(account, charge.cost, conditions.now).await
        {
            if verdict.outcome == Outcome::Admitted {
                admit_prepaid(account.bucket, charge, conditions);
            }
            return verdict;
        }
        let open = Conditions { now: clock::now(), rationed: false, ..conditions };
        self.decide_here(account, charge, open).expect("no allowance binds")
    }

    fn count(&self, account: &Arc<Account>, charge: Charge, outcome: Outcome, at: Ticks) {
        if let Some(fleet) = &self.fleet {
            fleet.count(account, charge.cost, outcome, at);
        }
    }
}
