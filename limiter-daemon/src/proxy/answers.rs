//! Every response that the proxy makes itself, and the limit headers.

use bytes::{BufMut, Bytes, BytesMut};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode};
use limiter_core::decision::Outcome;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::body::Content;
use super::failure::Failure;
use super::headers::{self, value};
use crate::admission::Decision;
use crate::config::{Config, Field, HeaderFamily};

const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
const X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const EXPOSED: HeaderValue = HeaderValue::from_static(
    "retry-after, ratelimit, ratelimit-policy, x-ratelimit-limit, x-ratelimit-remaining, x-ratelimit-reset, x-request-id",
);
const LONGEST_REQUEST_ID: usize = 200;
/// What is left after this is inert in JSON, XML and HTML.
const UNSAFE_IN_BODY: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b':').remove(b'=');

/// What an answer repeats from its request.
pub struct Echo {
    pub request_id: Option<HeaderValue>,
    /// The value for `Access-Control-Allow-Origin`.
    pub origin: Option<HeaderValue>,
    pub grpc: bool,
}

impl Echo {
    pub fn of(config: &Config, request: &HeaderMap) -> Self {
        Self {
            grpc: request
                .get(header::CONTENT_TYPE)
                .and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"))
                .is_some_and(|rest| !rest.starts_with(b"-web")),
            request_id: request.get(X_REQUEST_ID).filter(|id| id.len() <= LONGEST_REQUEST_ID).cloned(),
            origin: request.get(header::ORIGIN).and_then(|origin| config.cors.allow(origin)).cloned(),
        }
    }
}

impl Failure {
    fn problem(self, request_id: Option<&HeaderValue>) -> Bytes {
        problem(
            "about:blank",
            self.status().canonical_reason().unwrap_or_default(),
            self.status(),
            request_id,
            |body| {
                put!(body, r#""detail":""#, self.detail(), "\"");
            },
        )
    }
}

pub fn failure(failure: Failure, echo: &Echo) -> Response<Content> {
    if echo.grpc {
        let code = match failure {
            Failure::ResponseTimeout | Failure::SlowClient => Grpc::DeadlineExceeded,
            _ if failure.status().is_client_error() => Grpc::Internal,
            _ => Grpc::Unavailable,
        };
        return grpc(code, failure.detail(), echo);
    }
    let mut response = own(failure.status(), PROBLEM_JSON, failure.problem(echo.request_id.as_ref()), echo);
    if failure.status().is_client_error() {
        response.headers_mut().insert(header::CONNECTION, headers::CLOSE);
    }
    response
}

/// A whole HTTP/1.1 response, for a connection that hyper is not serving.
pub fn raw(failure: Failure) -> Vec<u8> {
    let (status, body) = (failure.status(), failure.problem(None));
    let retry = if status == StatusCode::SERVICE_UNAVAILABLE { "retry-after: 1\r\n" } else { "" };
    let head = format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\n{retry}content-type: application/problem+json\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), &body].concat()
}

/// The 429 or 503 for a request that was not admitted.
pub fn refusal(config: &Config, decision: &Decision, echo: &Echo) -> Response<Content> {
    let budget = decision.budget;
    let class = if decision.full_house.is_some() {
        "max_in_flight"
    } else {
        &*config.policy.class(decision.class).name
    };
    let retry_after = decision.retry_after;
    let (status, operators) = match decision.outcome {
        Outcome::Shed => (StatusCode::SERVICE_UNAVAILABLE, &config.responses.shed),
        _ => (StatusCode::TOO_MANY_REQUESTS, &config.responses.quota),
    };
    let answer = |mut response: Response<Content>| {
        response.headers_mut().insert(header::RETRY_AFTER, retry_after.into());
        limit_headers(response.headers_mut(), config, decision, retry_after);
        response
    };
    if echo.grpc {
        let mut response = match decision.outcome {
            Outcome::Shed => grpc(Grpc::Unavailable, "The service is under pressure; retry shortly.", echo),
            _ if decision.full_house.is_some() => {
                grpc(Grpc::ResourceExhausted, "Too many calls are in flight (max_in_flight).", echo)
            }
            _ => grpc(Grpc::ResourceExhausted, "Quota exceeded.", echo),
        };
        response.headers_mut().insert("grpc-retry-pushback-ms", (retry_after * 1000).into());
        return answer(response);
    }
    let (content_type, body) = match operators {
        Some(operators) => {
            let body = operators.body.render(|field, body| {
                let mut number = |number: u64| body.push_str(itoa::Buffer::new().format(number));
                match field {
                    Field::RetryAfter => number(retry_after),
                    Field::Limit => number(budget.limit.into()),
                    Field::Remaining => number(budget.remaining.into()),
                    Field::Reset => number(budget.reset.ceil_secs()),
                    Field::Class => body.push_str(class),
                    Field::RequestId => body.extend(
                        echo.request_id.iter().flat_map(|id| percent_encode(id.as_bytes(), UNSAFE_IN_BODY)),
                    ),
                }
            });
            (operators.content_type.0.clone(), body.into())
        }
        None => (PROBLEM_JSON, refusal_problem(status, decision, class, retry_after, echo)),
    };
    answer(own(status, content_type, body, echo))
}

/// Adds the limit headers to the response to an admitted request.
pub fn stamp(headers: &mut HeaderMap, config: &Config, decision: &Decision, echo: &Echo) {
    if decision.shadow {
        return;
    }
    limit_headers(headers, config, decision, decision.budget.reset.ceil_secs());
    if echo.origin.is_some()
        && !headers::tokens(headers, header::ACCESS_CONTROL_EXPOSE_HEADERS).any(|name| name == "ratelimit")
    {
        headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
    }
}

/// `wait` is the `w` of `RateLimit`, in seconds.
fn limit_headers(headers: &mut HeaderMap, config: &Config, decision: &Decision, wait: u64) {
    let (budget, class) = (decision.budget, &*config.policy.class(decision.class).name);
    // One allocation holds all five values.
    let mut text = BytesMut::with_capacity(128 + 2 * class.len());
    let mut insert = |name, text: &mut BytesMut| drop(headers.insert(name, value(text.split())));
    if config.responses.headers != HeaderFamily::Ietf {
        insert(LIMIT, put!(&mut text, budget.limit));
        insert(REMAINING, put!(&mut text, budget.remaining));
        insert(RESET, put!(&mut text, budget.reset.ceil_secs()));
    }
    if config.responses.headers != HeaderFamily::XRatelimit {
        insert(
            POLICY,
            put!(&mut text, "\"", class, "\";q=", budget.limit, ";w=", budget.window.ceil_secs().max(1)),
        );
        insert(
            RATELIMIT,
            put!(&mut text, "\"", class, "\";a=", budget.remaining, ";w=", wait, ";c=", decision.charge.cost),
        );
    }
}

fn refusal_problem(
    status: StatusCode,
    decision: &Decision,
    class: &str,
    retry_after: u64,
    echo: &Echo,
) -> Bytes {
    let (kind, title) = match decision.outcome {
        Outcome::Shed => (
            "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity",
            "Temporarily reduced capacity",
        ),
        _ => ("https://iana.org/assignments/http-problem-types#quota-exceeded", "Quota exceeded"),
    };
    problem(kind, title, status, echo.request_id.as_ref(), |body| {
        match decision.outcome {
            Outcome::Shed => {
                put!(body, r#""detail":"You are within your quota, but the service is under pressure."#)
            }
            _ if let Some(most) = decision.full_house => put!(
                body,
                r#""detail":"You have "#,
                most,
                " requests in flight, which is your max_in_flight."
            ),
            _ => put!(
                body,
                r#""detail":"This request costs "#,
                decision.charge.cost,
                " and your budget has ",
                decision.budget.remaining,
                " left."
            ),
        };
        put!(
            body,
            " It was not processed; retry in ",
            retry_after,
            r#" s.","violated-policies":[""#,
            class,
            r#""],"retry_after":"#,
            retry_after
        );
    })
}

/// An RFC 9457 problem. `members` writes those that are particular to it.
fn problem(
    kind: &str,
    title: &str,
    status: StatusCode,
    request_id: Option<&HeaderValue>,
    members: impl FnOnce(&mut BytesMut),
) -> Bytes {
    let mut body = BytesMut::with_capacity(384);
    members(put!(
        &mut body,
        r#"{"type":""#,
        kind,
        r#"","title":""#,
        title,
        r#"","status":"#,
        status.as_str(),
        ","
    ));
    if let Some(id) = request_id {
        let writer = put!(&mut body, r#","request_id":"#).writer();
        serde_json::to_writer(writer, &String::from_utf8_lossy(id.as_bytes()))
            .expect("memory takes any write");
    }
    put!(&mut body, "}\n").split().freeze()
}

fn own(status: StatusCode, content_type: HeaderValue, body: Bytes, echo: &Echo) -> Response<Content> {
    let mut response = Response::new(Content::Own(body));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.reserve(12);
    headers.insert(header::CONTENT_TYPE, content_type);
    if let Some(id) = &echo.request_id {
        headers.insert(X_REQUEST_ID, id.clone());
    }
    if let Some(origin) = &echo.origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
        if origin != "*" {
            headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
            headers.insert(header::VARY, HeaderValue::from_static("origin"));
        }
    }
    response
}

#[derive(Clone, Copy)]
enum Grpc {
    DeadlineExceeded = 4,
    ResourceExhausted = 8,
    Internal = 13,
    Unavailable = 14,
}

/// A response of trailers only.
fn grpc(code: Grpc, message: &'static str, echo: &Echo) -> Response<Content> {
    let mut response = own(StatusCode::OK, HeaderValue::from_static("application/grpc"), Bytes::new(), echo);
    response.headers_mut().insert("grpc-status", (code as u16).into());
    response.headers_mut().insert("grpc-message", HeaderValue::from_static(message));
    response
}

/// Text or a number, for `put!`.
trait Piece {
    fn put(self, text: &mut BytesMut);
}

impl Piece for &str {
    fn put(self, text: &mut BytesMut) {
        text.extend_from_slice(self.as_bytes());
    }
}

impl Piece for u64 {
    fn put(self, text: &mut BytesMut) {
        itoa::Buffer::new().format(self).put(text);
    }
}

impl Piece for u32 {
    fn put(self, text: &mut BytesMut) {
        u64::from(self).put(text);
    }
}

/// Appends its pieces and returns the buffer. `write!` costs several times as much, on every request.
macro_rules! put {
    ($text:expr, $($piece:expr),+) => {{
        let text: &mut BytesMut = $text;
        $(Piece::put($piece, text);)+
        text
    }};
}
use put;
