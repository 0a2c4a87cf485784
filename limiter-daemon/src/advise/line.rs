//! One line of an access log: nginx's and Apache's common or combined format, or JSON.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;

pub struct Line<'a> {
    /// Seconds since 1970.
    pub time: u32,
    pub who: Who<'a>,
    /// The method and the target. `None` for something that was not HTTP.
    pub request: Option<(Cow<'a, str>, Cow<'a, str>)>,
    pub status: u16,
}

pub enum Who<'a> {
    Nobody,
    /// A tenant's name, or with HTTP Basic its secret key.
    User(Cow<'a, str>),
    Tenant(Cow<'a, str>),
}

/// It remembers the last time that it read, since most lines repeat it.
#[derive(Default)]
pub struct Parser(String, Option<u32>);

#[derive(Deserialize)]
struct Json<'a> {
    #[serde(borrow, alias = "time_iso8601")]
    time: Option<&'a RawValue>,
    #[serde(borrow, alias = "time_local", alias = "@timestamp")]
    timestamp: Option<&'a RawValue>,
    #[serde(borrow)]
    ts: Option<&'a RawValue>,
    /// Text or a number.
    #[serde(borrow, alias = "tenant_id")]
    tenant: Option<&'a RawValue>,
    #[serde(borrow, alias = "remote_user")]
    user: Option<Text<'a>>,
    #[serde(borrow, alias = "request_method")]
    method: Option<Text<'a>>,
    #[serde(borrow)]
    path: Option<Text<'a>>,
    #[serde(borrow, alias = "url")]
    uri: Option<Text<'a>>,
    #[serde(borrow)]
    request_uri: Option<Text<'a>>,
    #[serde(borrow)]
    request: Option<Text<'a>>,
    #[serde(borrow, alias = "status_code")]
    status: &'a RawValue,
}

/// Inside an `Option`, a bare `Cow` would always be copied.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Parser {
    pub fn parse<'a>(&mut self, line: &'a str) -> Option<Line<'a>> {
        if line.starts_with('{') { self.json(line) } else { self.combined(line) }
    }

    /// `address ident user [time] "request" status ...`, perhaps after a virtual host.
    fn combined<'a>(&mut self, line: &'a str) -> Option<Line<'a>> {
        let close = memchr::memchr_iter(b']', line.as_bytes()).find(|&at| line[at..].starts_with("] \""))?;
        let (fields, time) = line[..close].rsplit_once('[')?;
        let rest = &line[close + 3..];
        let end = memchr::memchr_iter(b'"', rest.as_bytes())
            .find(|&at| !rest[..at].ends_with('\\') || rest[..at].ends_with("\\\\"))?;
        let user = fields
            .trim_end()
            .split_once(" - ")
            .map_or_else(|| fields.split(' ').nth(2), |(_, user)| Some(user))?;
        let who = if matches!(user, "-" | "\"\"") { Who::Nobody } else { Who::User(user.into()) };
        let request = split_request(&rest[..end]).map(|(method, target)| (method.into(), target.into()));
        Some(Line { time: self.time(time)?, who, request, status: rest.get(end + 2..end + 5)?.parse().ok()? })
    }

    fn json<'a>(&mut self, line: &'a str) -> Option<Line<'a>> {
        let json: Json = serde_json::from_str(line).ok()?;
        let named =
            |text: Option<Text<'a>>| text.map(|text| text.0).filter(|name| !matches!(&**name, "" | "-"));
        let tenant = json.tenant.map(|raw| {
            if raw.get().starts_with('"') {
                serde_json::from_str(raw.get())
            } else {
                Ok(Text(raw.get().into()))
            }
        });
        let who = named(tenant.transpose().ok()?)
            .map(Who::Tenant)
            .or(named(json.user).map(Who::User))
            .unwrap_or(Who::Nobody);
        let request = match json.method.zip(json.request_uri.or(json.path).or(json.uri)) {
            Some((method, target)) => Some((method.0, target.0)),
            None => split_request(&json.request?.0)
                .map(|(method, target)| (method.to_owned().into(), target.to_owned().into())),
        };
        Some(Line {
            time: self.time(json.time.or(json.timestamp).or(json.ts)?.get().trim_matches('"'))?,
            who,
            request,
            status: json.status.get().trim_matches('"').parse().ok()?,
        })
    }

    /// The combined format's, RFC 3339, or seconds or milliseconds since 1970.
    fn time(&mut self, text: &str) -> Option<u32> {
        if self.0 != text {
            let stamp = || {
                text.parse()
                    .or_else(|_| Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text))
                    .ok()
                    .map(Timestamp::as_second)
            };
            let seconds = text
                .parse::<f64>()
                .ok()
                .map(|number| (if number > 1e11 { number / 1000.0 } else { number }) as i64)
                .or_else(stamp);
            text.clone_into(&mut self.0);
            self.1 =
                seconds.filter(|seconds| (1..4_000_000_000).contains(seconds)).map(|seconds| seconds as u32);
        }
        self.1
    }
}

fn split_request(request: &str) -> Option<(&str, &str)> {
    let (method, rest) = request.split_once(' ')?;
    Some((method, rest.split(' ').next()?))
}

/// A line's punctuation, with its words hidden: any of them could be a key.
pub fn shape(line: &str) -> String {
    let hide = |c: char| match c {
        '0'..='9' => '9',
        _ if c.is_ascii_punctuation() || c == ' ' => c,
        _ => 'x',
    };
    line.chars().take(120).map(hide).collect()
}
