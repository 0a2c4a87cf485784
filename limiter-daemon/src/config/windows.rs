//! A tenant's `[[windows]]`.

use std::time::Duration;

use croner::Cron;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;
use toml::Spanned;

use super::named::{Limit, Named};
use super::problem::Problem;
use super::source::Source;
use super::values::{self, FromText, Text};
use crate::policy::Schedule;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub name: Spanned<String>,
    cron: Option<Text<Box<Cron>>>,
    timezone: Option<Text<TimeZone>>,
    duration: Option<Text<Duration>>,
    /// Quoted or not.
    from: Option<Spanned<toml::Value>>,
    until: Option<Spanned<toml::Value>>,
    pub limits: Named<Limit>,
}

impl Entry {
    pub fn schedule(&self, source: &Source) -> Result<Schedule, Problem> {
        let instant = |value: &Spanned<toml::Value>| {
            let text = value
                .get_ref()
                .as_datetime()
                .map(ToString::to_string)
                .or(value.get_ref().as_str().map(String::from));
            let time = values::parse::<Timestamp>(&text.unwrap_or_default());
            time.map(|time| time.as_millisecond().max(0) as u64)
                .map_err(|_| source.at(value, "this is not an instant", format!("write {}", Timestamp::FORM)))
        };
        match (&self.cron, &self.duration, &self.from, &self.until) {
            (Some(cron), Some(duration), None, None) => {
                let zone = self.timezone.as_ref().map_or(TimeZone::UTC, |zone| zone.0.clone());
                Ok(Schedule::Recurring { cron: cron.0.clone(), zone, millis: duration.as_millis() as u64 })
            }
            (None, None, Some(from), Some(until)) if self.timezone.is_none() => {
                let span = instant(from)?..instant(until)?;
                if span.is_empty() {
                    Err(source.at(until, "the window ends before it begins", "put `until` after `from`"))
                } else {
                    Ok(Schedule::Once(span))
                }
            }
            _ => Err(source.at(
                &self.name,
                "the window has no single schedule",
                "give `cron`, `duration` and `timezone`; or else `from` and `until`",
            )),
        }
    }
}

impl FromText for Box<Cron> {
    const FORM: &str = r#"a minute, an hour, a day, a month and a weekday, such as "0 2 * * *""#;

    fn from_text(text: &str) -> Result<Self, String> {
        if !text.starts_with('@') && text.split_whitespace().count() != 5 {
            return Err(format!("the schedule {text:?} does not have five fields"));
        }
        let cron: Cron = text.parse().map_err(|error| format!("{text:?} is not a schedule: {error}"))?;
        let comes =
            cron.find_next_occurrence(&TimeZone::UTC.to_datetime(Timestamp::UNIX_EPOCH), true).is_ok();
        comes.then(|| cron.into()).ok_or(format!("the schedule {text:?} names a day that never comes"))
    }
}

impl FromText for TimeZone {
    const FORM: &str = r#"an IANA name, such as "Europe/Berlin""#;

    fn from_text(text: &str) -> Result<Self, String> {
        Self::get(text).map_err(|_| format!("unknown time zone {text:?}"))
    }
}

impl FromText for Timestamp {
    const FORM: &str =
        "a date and a time with its offset, such as 2027-11-26T00:00:00Z or 2027-11-26T09:00:00+01:00";

    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("{text:?} is not an instant"))
    }
}
