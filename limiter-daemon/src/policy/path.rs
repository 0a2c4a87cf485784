//! The ways in which a server might read a request's path.
//!
//! The path is forwarded as it came, and servers disagree about odd ones. A caller must not get a
//! dear route at a cheap route's price, so an odd path is matched in each reading.

use std::borrow::Cow;

pub type Segments<'a> = Vec<Cow<'a, [u8]>>;

/// Whether every server splits `path` at its slashes and nothing more.
pub fn is_plain(path: &[u8]) -> bool {
    !path.iter().any(|byte| matches!(byte, b'%' | b';' | b'\\')) && !path.windows(2).any(|pair| pair == b"/.")
}

pub fn split(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|segment| !segment.is_empty())
}

/// The standard reading first: escapes decoded within each segment, and dot segments resolved.
/// Then the same with dot segments kept, and one in which `%2F` and `\` are slashes and
/// `;parameters` are dropped.
pub fn readings(path: &[u8]) -> [Segments<'_>; 3] {
    let literal: Segments = split(path).map(decode).collect();
    let decoded = decode(path);
    let loose = decoded.split(|byte| matches!(byte, b'/' | b'\\'));
    let loose =
        loose.filter_map(|segment| segment.split(|&byte| byte == b';').next()).filter(|s| !s.is_empty());
    [resolve(literal.iter().cloned()), literal, resolve(loose.map(|segment| segment.to_vec().into()))]
}

pub fn decode(text: &[u8]) -> Cow<'_, [u8]> {
    percent_encoding::percent_decode(text).into()
}

fn resolve<'a>(segments: impl Iterator<Item = Cow<'a, [u8]>>) -> Segments<'a> {
    let mut resolved = Vec::new();
    for segment in segments {
        match &*segment {
            b"." => {}
            b".." => drop(resolved.pop()),
            _ => resolved.push(segment),
        }
    }
    resolved
}
