//! The files' shape, before names are resolved.

use std::net::SocketAddr;
use std::num::NonZero;
use std::time::Duration;

use limiter_core::units::{Priority, Rate};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::values::Text;
use super::{sections, upstream};
use crate::policy::{KeyDigest, Pattern};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Main {
    pub listen: Option<Text<SocketAddr>>,
    pub upstream: Option<Spanned<Text<upstream::Endpoint>>>,
    pub upstream_protocol: upstream::Protocol,
    pub ca_file: Option<Spanned<std::path::PathBuf>>,
    pub tls: Option<super::tls::Section>,
    pub forward_auth: Option<sections::ForwardAuth>,
    pub workers: Option<NonZero<u16>>,
    pub drain_timeout: Option<Text<Duration>>,
    pub include: Vec<Spanned<String>>,
    pub admin: sections::Admin,
    pub kernel: sections::Kernel,
    pub buckets: sections::Buckets,
    pub redis: Option<Spanned<super::redis::Section>>,
    pub proxy: sections::Proxy,
    pub log: sections::Log,
    pub shadow: bool,
    pub overrides: sections::Overrides,
    pub holds: sections::Holds,
    pub backstop: sections::Backstop,
    pub identity: super::identity::Identity,
    pub responses: sections::Responses,
    pub cors: sections::Cors,
    pub routes: Vec<Route>,
    pub plans: Named<Plan>,
    pub tenants: Named<Tenant>,
}

/// All that a command needs to find the agent. A fault elsewhere in the file must not stand in its way.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Contact {
    pub admin: sections::Admin,
}

/// What an included file may hold.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Part {
    pub routes: Vec<Route>,
    pub plans: Named<Plan>,
    pub tenants: Named<Tenant>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    #[serde(rename = "match")]
    pub pattern: Spanned<Text<Pattern>>,
    pub class: Option<Spanned<String>>,
    pub cost: Option<NonZero<u32>>,
    pub priority: Option<Text<Priority>>,
    #[serde(default)]
    pub exempt: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    pub limits: Named<Limit>,
    pub max_priority: Option<Text<Priority>>,
    pub shadow: bool,
    pub max_in_flight: Option<NonZero<u32>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tenant {
    pub plan: Option<Spanned<String>>,
    pub shadow: Option<bool>,
    pub windows: Vec<super::windows::Entry>,
    pub max_in_flight: Option<NonZero<u32>>,
    pub keys: Vec<Spanned<Text<KeyDigest>>>,
    pub limits: Named<Limit>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a limit, such as { rate = "10/s", burst = 50 }"#)]
pub struct Limit {
    pub rate: Text<Rate>,
    pub burst: Option<NonZero<u32>>,
}

/// A table's entries with the places of their names. A list, because there may be a million.
pub struct Named<T>(pub Vec<(Spanned<String>, T)>);

impl<T> Default for Named<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Named<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Named<T> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a table for each name, such as [plans.free] or limits.default = { rate = \"10/s\" }")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        self.0.shrink_to_fit();
        Ok(self)
    }
}
