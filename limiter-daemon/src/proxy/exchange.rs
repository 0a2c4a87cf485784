//! One request: identify, decide, then refuse or forward.

use std::borrow::Cow;
use std::convert::Infallible;
use std::rc::Rc;

use http::request::Parts;
use http::{Method, Request, Response, header};
use hyper::body::{Body, Incoming};
use limiter_core::connection::Ticket;
use limiter_core::decision::Outcome;
use limiter_core::tokens::Learned;
use limiter_core::units::Ticks;

use super::answers::{self, Echo};
use super::body::{Content, Progress, Reply, State, Upload};
use super::client::{Client, Turn};
use super::{Failure, headers, upstream};
use crate::admission::{Decider, Decision};
use crate::backstop::{self, Fate};
use crate::clock;
use crate::config::Config;
use crate::identity;
use crate::policy::Caller;

pub fn handle(
    client: &Rc<Client>,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Reply>, Infallible>> + use<> {
    let (turn, ticket) = client.begin();
    async move {
        let config = turn.worker.config();
        let (mut head, body) = request.into_parts();
        let echo = Echo::of(&config, &head.headers);
        let upload = Upload::new(body, &head, &turn);
        let progress = upload.progress();

        let (decision, response) = match headers::validate(&head) {
            Err(failure) => {
                turn.worker.shared.admission.refund(ticket);
                (None, Err(failure))
            }
            Ok(()) => {
                let (caller, decision) = judge(&turn, &config, &head, upload.is_end_stream(), ticket).await;
                match decision {
                    Some(refused) if refused.outcome != Outcome::Admitted => {
                        drop(upload);
                        (None, Ok(answers::refusal(&config, &refused, &echo)))
                    }
                    _ => {
                        let endpoint = backstop::endpoint(&head.method, head.uri.path());
                        headers::to_upstream(&mut head, &config, turn.peer.ip(), caller.tenant());
                        let response = upstream::forward(&turn.worker, &config, head, upload).await;
                        if let Some(fate) = decision
                            .as_ref()
                            .and_then(|decision| fate(&response, decision, progress.as_deref()))
                        {
                            turn.worker.shared.backstop.answered(turn.worker.index, endpoint, &caller, fate);
                        }
                        (decision, response)
                    }
                }
            }
        };
        let mut response: Response<Content> = response.unwrap_or_else(|failure| {
            turn.worker.tally().failures(failure).up();
            answers::failure(failure, &echo)
        });
        if let Some(decision) = &decision {
            answers::stamp(response.headers_mut(), &config, decision, &echo);
        }
        if turn.worker.draining.get() || progress.is_some_and(|progress| progress.spoils_connection()) {
            response.headers_mut().insert(header::CONNECTION, headers::CLOSE);
        }
        Ok(response.map(|content| Reply::new(content, turn)))
    }
}

/// Finds the caller and the route, and charges the request. An exempt route has no decision.
async fn judge<'a>(
    turn: &Turn,
    config: &'a Config,
    head: &Parts,
    bodiless: bool,
    ticket: Option<Ticket>,
) -> (Caller<'a>, Option<Decision>) {
    let (shared, policy, peer) = (&turn.worker.shared, &config.policy, turn.peer.ip());
    let mut route = policy.router.route(&head.method, head.uri.path());
    let tenant = if bodiless && is_preflight(config, head) && route.charge.is_some() {
        route = &policy.preflight.0;
        None
    } else {
        identity::identify(config, &head.headers)
    };
    turn.has_tenant.update(|had| had || tenant.is_some());
    let caller = match tenant {
        Some(tenant) => Caller::Tenant(Cow::Borrowed(tenant)),
        None => {
            Caller::anonymous(identity::client_address(peer, &head.headers, &config.identity.trusted_proxies))
        }
    };
    let Some(charge) = route.charge else {
        shared.admission.refund(ticket);
        turn.worker.tally().exempt.up();
        return (caller, None);
    };
    let decision = shared.admission.decide(policy, &caller, route.class, charge, ticket).await;
    turn.worker.tally().decisions(decision.outcome, decision.by).up();
    shared.backstop.decided(turn.worker.index, decision.account.as_ref(), decision.charge, decision.outcome);
    if let (Decider::Proxy, Some(bridge), Some(tenant), Some(account)) =
        (decision.by, shared.bridge, caller.tenant(), &decision.account)
    {
        let learned =
            Learned { bucket: account.id, max_priority: tenant.plan.max_priority, expires: Ticks::NEVER };
        bridge.learn(config, &head.headers, peer, route.class, learned, decision.at);
    }
    (caller, Some(decision))
}

/// What a forwarded request says about the upstream's load. A slow client says nothing, and nor does
/// an upstream that is down.
fn fate(
    response: &Result<Response<Content>, Failure>,
    decision: &Decision,
    upload: Option<&Progress>,
) -> Option<Fate> {
    let sent = upload.map_or(Some(decision.at), |upload| {
        (upload.state.get() == State::Finished).then(|| upload.moved_at.get())
    });
    match response {
        Ok(response) => Some(Fate::Answered(response.status(), sent.map(|sent| clock::now() - sent))),
        Err(Failure::ConnectTimeout | Failure::ResponseTimeout) => Some(Fate::TimedOut),
        Err(_) => None,
    }
}

/// A browser sends no credentials with one.
fn is_preflight(config: &Config, head: &Parts) -> bool {
    head.method == Method::OPTIONS
        && head.headers.contains_key(header::ORIGIN)
        && head.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
        && !config
            .identity
            .headers
            .0
            .iter()
            .chain([&header::COOKIE])
            .any(|name| head.headers.contains_key(name))
}
