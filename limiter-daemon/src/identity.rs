//! Who sent a request.

mod address;

use std::borrow::Cow;
use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use http::HeaderMap;

pub use self::address::client_address;
use crate::config::{BasicHalf, Config};
use crate::policy::{KeyDigest, Tenant};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The tenant of the first credential that verifies.
pub fn identify<'a>(config: &'a Config, headers: &HeaderMap) -> Option<&'a Arc<Tenant>> {
    keys(config, headers).find_map(|key| config.policy.keys.get(&KeyDigest::of(&key)))
}

/// The keys that a request offers, in the configured order of headers.
fn keys<'a>(config: &'a Config, headers: &'a HeaderMap) -> impl Iterator<Item = Cow<'a, [u8]>> {
    let values = config.identity.headers.0.iter().flat_map(|name| headers.get_all(name));
    values.filter_map(|value| key(value.as_bytes(), config.identity.basic)).filter(|key| !key.is_empty())
}

/// The key in `Bearer KEY`, in HTTP Basic, or on its own.
fn key(value: &[u8], half: BasicHalf) -> Option<Cow<'_, [u8]>> {
    let after = |scheme: &[u8]| {
        let (start, rest) = value.split_at_checked(scheme.len())?;
        (start.eq_ignore_ascii_case(scheme) && rest.first()?.is_ascii_whitespace()).then(|| rest.trim_ascii())
    };
    if let Some(encoded) = after(b"basic") {
        let pair = BASE64.decode(encoded).ok()?;
        return pair.splitn(2, |&byte| byte == b':').nth(half as usize).map(|key| key.to_vec().into());
    }
    Some(after(b"bearer").or_else(|| after(b"token")).unwrap_or(value).into())
}
