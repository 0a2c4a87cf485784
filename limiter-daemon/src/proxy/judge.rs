//! Finds a request's caller and route, and has it decided. The proxy and forward-auth share this.

use std::net::IpAddr;

use http::{HeaderMap, Method, header};
use limiter_core::connection::Ticket;
use limiter_core::tokens::Learned;

use super::client::Client;
use crate::admission::{Ask, Decider, Decision};
use crate::config::Config;
use crate::identity::{self, Proof};
use crate::policy::{Caller, Route};

pub struct Case<'a> {
    pub method: &'a Method,
    pub path: &'a str,
    pub headers: &'a HeaderMap,
    pub bodiless: bool,
    pub ticket: Option<Ticket>,
}

pub struct Judgement<'a> {
    pub caller: Caller<'a>,
    pub proof: Option<Proof>,
    pub route: &'a Route,

    /// `None` on an exempt route.
    pub decision: Option<Decision>,
}

pub async fn judge<'a>(client: &Client, config: &'a Config, case: Case<'_>) -> Judgement<'a> {
    let (worker, policy, peer) = (&client.worker, &config.policy, client.origin.peer.ip());
    let shared = &worker.shared;
    let address = || address(client, config, case.headers);
    let mut route = policy.router.route(case.method, case.path);
    let identified = if is_preflight(config, &case) && route.charge.is_some() {
        route = &policy.preflight.0;
        None
    } else {
        shared.identities.identify(config, case.headers, peer, address).await
    };
    let proof = identified.as_ref().map(|identified| identified.by);
    let (caller, expires) = match identified {
        Some(identified) => (Caller::Tenant(identified.tenant), Some(identified.until)),
        None => (Caller::anonymous(address()), None),
    };
    shared.holds.identified(client, &caller);
    let Some(charge) = route.charge else {
        shared.admission.refund(case.ticket);
        worker.tally().exempt.up();
        return Judgement { caller, proof, route, decision: None };
    };
    let ask = Ask {
        policy,
        caller: &caller,
        class: route.class,
        charge,
        default_max_in_flight: shared.max_connections(config).div_ceil(4),
    };
    let decision = shared.admission.decide(ask, case.ticket).await;
    worker.tally().note(&decision);
    shared.backstop.decided(worker.index, decision.account.as_ref(), decision.charge, decision.outcome);
    if decision.by == Decider::Proxy
        && let (Some(bridge), Some(expires), Some(account)) =
            (shared.bridge.filter(|_| client.is_legible()), expires, &decision.account)
    {
        let learned = Learned {
            bucket: account.id,
            max_priority: caller.plan(policy, route.class).max_priority,
            expires,
        };
        bridge.learn(config, case.headers, peer, route.class, learned, decision.at);
    }
    Judgement { caller, proof, route, decision: Some(decision) }
}

pub fn address(client: &Client, config: &Config, headers: &HeaderMap) -> IpAddr {
    let peer = client.origin.peer.ip();
    if client.is_trusted(config) {
        identity::client_address(peer, headers, &config.identity.trusted_proxies)
    } else {
        peer
    }
}

/// A browser sends no credentials with one.
fn is_preflight(config: &Config, case: &Case<'_>) -> bool {
    let has = |name| case.headers.contains_key(name);
    case.method == Method::OPTIONS
        && case.bodiless
        && [&header::ORIGIN, &header::ACCESS_CONTROL_REQUEST_METHOD].into_iter().all(has)
        && !config.identity.deciding_headers().chain([&header::COOKIE]).any(has)
}
