//! The `[redis]` section.

use std::path::PathBuf;

use limiter_core::units::Ticks;
use redis::{ConnectionInfo, IntoConnectionInfo};
use serde::Deserialize;
use toml::Spanned;

use super::problem::Problem;
use super::source::Source;
use super::values::{FromText, Text};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    url: Option<Text<Url>>,
    #[serde(default)]
    cluster: Vec<Text<Url>>,
    #[serde(default)]
    sentinels: Vec<Text<Url>>,
    master: Option<String>,
    username: Option<String>,
    password_file: Option<PathBuf>,
    password_env: Option<String>,
    ca_file: Option<PathBuf>,
    prefix: Option<Spanned<String>>,
    sync_interval: Option<Spanned<Text<Ticks>>>,
    max_wait: Option<Spanned<Text<Ticks>>>,
}

#[derive(Clone, PartialEq)]
pub struct Redis {
    pub topology: Topology,
    pub username: Option<String>,
    password_file: Option<PathBuf>,
    password_env: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub prefix: String,
    pub sync_interval: Ticks,
    pub max_wait: Ticks,
}

#[derive(Clone, PartialEq)]
pub enum Topology {
    Single(Box<Url>),
    Cluster(Vec<Url>),
    Sentinel { sentinels: Vec<Url>, master: String },
}

impl Redis {
    pub(super) fn new(spanned: Spanned<Section>, source: &Source) -> Result<Self, Problem> {
        let section = spanned.get_ref();
        let urls = |list: &[Text<Url>]| list.iter().map(|url| url.0.clone()).collect();
        let topology = match (&section.url, &section.cluster[..], &section.sentinels[..], &section.master) {
            (Some(url), [], [], None) => Topology::Single(url.0.clone().into()),
            (None, nodes @ [_, ..], [], None) => Topology::Cluster(urls(nodes)),
            (None, [], sentinels @ [_, ..], Some(master)) => {
                Topology::Sentinel { sentinels: urls(sentinels), master: master.clone() }
            }
            _ => {
                return Err(source.at(
                    &spanned,
                    "[redis] does not name one deployment",
                    "give `url`, or `cluster`, or `sentinels` with `master`",
                ));
            }
        };
        if section.password_file.is_some() && section.password_env.is_some() {
            return Err(source.at(
                &spanned,
                "[redis] has two sources for its password",
                "keep `password_file` or `password_env`",
            ));
        }
        let first = &section
            .url
            .iter()
            .chain(&section.cluster)
            .chain(&section.sentinels)
            .next()
            .expect("there is a deployment")
            .info;
        if section.ca_file.is_some() && !matches!(first.addr(), redis::ConnectionAddr::TcpTls { .. }) {
            return Err(source.at(
                &spanned,
                "[redis] has a `ca_file`, but its URL is not for TLS",
                "start the URL with rediss://",
            ));
        }
        let has_password = section.password_file.is_some()
            || section.password_env.is_some()
            || first.redis_settings().password().is_some();
        if section.username.is_some() && !has_password {
            return Err(source.at(
                &spanned,
                "[redis] has a `username` without a password",
                "add `password_file` or `password_env`",
            ));
        }
        if let Some(prefix) = section.prefix.as_ref().filter(|prefix| prefix.get_ref().contains(['{', '}'])) {
            return Err(source.at(
                prefix,
                "the prefix has a brace, which Redis reads as a hash tag",
                "remove it",
            ));
        }
        let millis = |value: &Option<Spanned<Text<Ticks>>>, default, [least, most]: [u64; 2]| match value {
            None => Ok(Ticks::from_millis(default)),
            Some(value)
                if (Ticks::from_millis(least)..=Ticks::from_millis(most)).contains(value.get_ref()) =>
            {
                Ok(value.get_ref().0)
            }
            Some(value) => {
                Err(source.at(value, "this duration is out of range", format!("use {least}ms to {most}ms")))
            }
        };
        Ok(Self {
            topology,
            username: section.username.clone(),
            password_file: section.password_file.as_ref().map(|path| source.resolve(path)),
            password_env: section.password_env.clone(),
            ca_file: section.ca_file.as_ref().map(|path| source.resolve(path)),
            prefix: section.prefix.as_ref().map_or("limiter".into(), |prefix| prefix.get_ref().clone()),
            sync_interval: millis(&section.sync_interval, 100, [10, 1000])?,
            max_wait: millis(&section.max_wait, 10, [2, 1000])?,
        })
    }

    /// Read for each connection, so that a rotated password needs no restart.
    pub fn password(&self) -> anyhow::Result<Option<String>> {
        use anyhow::Context;
        if let Some(path) = &self.password_file {
            let text = std::fs::read_to_string(path)
                .with_context(|| format!("cannot read redis.password_file, {}", path.display()))?;
            return Ok(Some(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into()));
        }
        // Someone may have written the password where its variable's name belongs, so the error omits it.
        let variable =
            |name| std::env::var(name).ok().context("the variable that redis.password_env names is not set");
        self.password_env.as_ref().map(variable).transpose()
    }
}

/// It may hold a password, so it cannot be printed.
#[derive(Clone)]
pub struct Url {
    text: String,
    pub info: ConnectionInfo,
}

impl PartialEq for Url {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl FromText for Url {
    const FORM: &str =
        r#"a URL such as "redis://host:6379", or "rediss://" for TLS; percent-encode a password in it"#;

    fn from_text(text: &str) -> Result<Self, String> {
        Ok(Self {
            text: text.into(),
            info: text.into_connection_info().map_err(|_| "this is not a Redis URL")?,
        })
    }
}
