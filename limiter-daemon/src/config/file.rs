//! The files' shape, before names are resolved.

use std::net::SocketAddr;
use std::num::NonZero;
use std::time::Duration;

use limiter_core::units::Priority;
use serde::Deserialize;
use toml::Spanned;

use super::named::{Limit, Named};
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
