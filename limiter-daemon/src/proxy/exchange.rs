//! One request: have it judged, then refuse or forward it.

use std::convert::Infallible;
use std::rc::Rc;

use http::request::Parts;
use http::{Request, Response, StatusCode, Version, header};
use hyper::body::{Body, Incoming};
use limiter_core::connection::Ticket;

use super::answers::{self, Echo};
use super::body::{Content, Reply};
use super::client::{Client, Role, Tunnel, Turn};
use super::judge::{Case, Judgement, judge};
use super::upload::{Progress, State, Upload};
use super::{Failure, forward_auth, headers, upstream};
use crate::admission::Decision;
use crate::backstop::{self, Fate};
use crate::clock;
use crate::config::Config;

pub fn handle(
    client: &Rc<Client>,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Reply>, Infallible>> + use<> {
    let (mut turn, ticket) = client.begin();
    async move {
        let config = turn.worker.config();
        let (head, body) = request.into_parts();
        let (version, upload) = (head.version, Upload::new(body, &head, &turn));
        let progress = upload.progress();
        let (mut response, decision) = match turn.origin.role {
            Role::Proxy => proxy(&turn, &config, head, upload, ticket).await,
            Role::ForwardAuth => (Box::pin(forward_auth::answer(&turn, &config, head)).await, None),
        };
        let must_close = turn.worker.draining.get().is_some()
            || progress.is_some_and(|progress| progress.spoils_connection());
        if must_close && version != Version::HTTP_2 && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(header::CONNECTION, headers::CLOSE);
        }
        turn.answer(decision.and_then(|decision| decision.seat));
        if let Content::Switched(switched) = response.body_mut()
            && let Some((upstream, unread)) = switched.take().map(|parts| *parts)
        {
            let _turn = turn.hand_over();
            turn.tunnel.set(Some(Box::new(Tunnel { upstream, unread, _turn })));
        }
        Ok(response.map(|content| Reply::new(content, turn)))
    }
}

async fn proxy(
    turn: &Turn,
    config: &Config,
    mut head: Parts,
    upload: Upload,
    ticket: Option<Ticket>,
) -> (Response<Content>, Option<Decision>) {
    let (worker, echo) = (&turn.worker, Echo::of(config, &head.headers));
    let fail = |failure| {
        worker.tally().failures(failure).up();
        answers::failure(failure, &echo)
    };
    let validity = headers::validate(&head, &turn.recently_read());
    if let Err(failure) = validity {
        worker.shared.admission.refund(ticket);
        return (fail(failure), None);
    }
    let case = Case {
        method: &head.method,
        path: head.uri.path(),
        headers: &head.headers,
        bodiless: upload.is_end_stream(),
        ticket,
    };
    let judgement = judge(turn, config, case).await;
    let Judgement { caller, decision, .. } = &judgement;
    let asked = config.log.access.is_some().then(|| (head.method.clone(), head.uri.clone()));
    let log = |response: &Response<Content>| {
        if let Some((method, uri)) = &asked {
            worker.shared.access_log.add(
                method,
                uri.path(),
                echo.request_id.as_ref(),
                &judgement,
                response.status(),
            );
        }
    };
    if let Some(refused) = decision.as_ref().filter(|decision| decision.refuses()) {
        let forwarded =
            ["x-forwarded-for", "forwarded", "via"].iter().any(|name| head.headers.contains_key(*name));
        worker.shared.holds.refused(turn, config, refused, forwarded);
        let response = answers::refusal(config, refused, &echo);
        log(&response);
        return (response, judgement.decision);
    }
    turn.serve();
    worker.shared.holds.served(turn, decision.as_ref());

    let (endpoint, progress) = (backstop::endpoint(&head.method, head.uri.path()), upload.progress());
    let upgrade = headers::to_upstream(&mut head, config, turn, caller.tenant());
    if upload.size_hint().exact().is_none() {
        // From HTTP/2, a body may come without any framing, and hyper would take a GET for bodiless.
        head.headers.insert(header::TRANSFER_ENCODING, http::HeaderValue::from_static("chunked"));
    }
    let response = upstream::forward(
        worker,
        config,
        Request::from_parts(head, upload),
        upstream::Needs { grpc: echo.grpc, upgrade },
    )
    .await;
    if let Some(fate) = decision.as_ref().and_then(|decision| fate(&response, decision, progress.as_deref()))
    {
        worker.shared.backstop.answered(worker.index, endpoint, caller, fate);
    }
    let mut response = response.unwrap_or_else(fail);
    if let Some(decision) = decision {
        answers::stamp(response.headers_mut(), config, decision, &echo);
    }
    log(&response);
    (response, judgement.decision)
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
