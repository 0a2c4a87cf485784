//! The kernel's reading of an HTTP/1.x request head.
//!
//! It accepts only plain, complete heads, and abstains from everything else: the proxy has a full
//! parser. Text is read a word at a time, because a loop per byte exhausts the verifier.

pub mod swar;

use crate::hash::Hash;
use crate::routes::{Automaton, RouteEdge, RouteNode, method_seed};
use crate::settings::Settings;
use crate::shared::Rows;

/// The longest head that is read.
pub const MAX_HEAD: u32 = 4096;
/// The longest header value or query, in words.
const MAX_VALUE_WORDS: u32 = 256;
/// The longest path segment or header name, in words.
const MAX_NAME_WORDS: u32 = 12;
const MAX_SEGMENTS: u32 = 32;
const MAX_HEADERS: u32 = 64;

/// The start of a TCP payload.
pub trait Text {
    /// The eight bytes from `at`, little-endian. The first eight past the end read as zero.
    fn word(&self, at: u32) -> u64;

    /// Calls `step` until it returns false, at most `times` times. The kernel uses `bpf_loop`,
    /// so that the verifier walks the body once.
    fn repeat(&self, times: u32, step: impl FnMut() -> bool);
}

row! {
    /// The scan's variables. They live in a map and not on the stack, where the verifier would
    /// follow each of their values.
    pub struct Cursor {
        at: u32,
        state: u32,
        /// Set by a loop that reached its proper end.
        finished: u64,
        credentials: u64,
    }
}

pub struct Head<'a> {
    pub route: &'a RouteNode,
    /// The sum of [`crate::hash::bytes`] over the credential headers, each seeded by its name's hash.
    pub credentials: u64,
}

/// Finds the route and the credentials of the request that starts `text`, or abstains.
#[inline(always)]
pub fn scan<'a, N: Rows<RouteNode> + ?Sized, E: Rows<RouteEdge> + ?Sized>(
    text: &impl Text,
    cursor: &Cursor,
    settings: &Settings,
    routes: &Automaton<'a, N, E>,
) -> Option<Head<'a>> {
    let (method, length) = method(text.word(0))?;
    let method = Hash::new(method_seed(settings.policy_seed.load())).push(swar::lowercase(method)).finish();
    cursor.at.store(length + 1);
    cursor.state.store(0);
    cursor.credentials.store(0);
    if text.word(length + 1) as u8 != b'/' {
        return None;
    }
    run_loop(text, cursor, MAX_SEGMENTS, || segment(text, cursor, settings, routes))?;
    run_loop(text, cursor, 1, || end_of_request_line(text, cursor))?;
    run_loop(text, cursor, MAX_HEADERS, || header(text, cursor, settings))?;
    Some(Head { route: routes.finish(cursor.state.load(), method)?, credentials: cursor.credentials.load() })
}

/// The method in a payload's first word, and its length. CORS preflights have their own budget,
/// which the proxy keeps, so `OPTIONS` is left out.
#[inline(always)]
pub fn method(word: u64) -> Option<(u64, u32)> {
    let ends = swar::except(swar::within(word, b'A', b'Z'));
    if ends == 0 || word == u64::from_le_bytes(*b"OPTIONS ") {
        return None;
    }
    let (mask, length) = swar::before_first(ends);
    (length >= 3 && (word >> (length * 8)) as u8 == b' ').then_some((word & mask, length))
}

enum Step {
    More,
    Finished,
}

#[inline(always)]
fn run_loop(text: &impl Text, cursor: &Cursor, times: u32, step: impl Fn() -> Option<Step>) -> Option<()> {
    cursor.finished.store(0);
    text.repeat(times, move || match step() {
        Some(Step::More) => true,
        Some(Step::Finished) => {
            cursor.finished.store(1);
            false
        }
        None => false,
    });
    (cursor.finished.load() != 0).then_some(())
}

/// Reads from one slash to the next.
#[inline(always)]
fn segment<N: Rows<RouteNode> + ?Sized, E: Rows<RouteEdge> + ?Sized>(
    text: &impl Text,
    cursor: &Cursor,
    settings: &Settings,
    routes: &Automaton<'_, N, E>,
) -> Option<Step> {
    let start = cursor.at.load().wrapping_add(1);
    if text.word(start) as u8 == b'.' {
        return None;
    }
    let seed = settings.policy_seed.load();
    let (end, label) = run::<MAX_NAME_WORDS>(text, start, seed, segment_bytes, swar::lowercase)?;
    cursor.at.store(end);
    if end != start {
        cursor.state.store(routes.step(cursor.state.load(), label)?);
    }
    match text.word(cursor.at.load()) as u8 {
        b'/' => Some(Step::More),
        b' ' | b'?' => Some(Step::Finished),
        _ => None,
    }
}

#[inline(always)]
fn end_of_request_line(text: &impl Text, cursor: &Cursor) -> Option<Step> {
    let printable = |word| swar::within(word, b'!', b'~');
    let (end, _) = run::<MAX_VALUE_WORDS>(text, cursor.at.load(), 0, printable, |_| 0)?;
    let minor = text.word(end.wrapping_add(8)) as u32 & 0x00ff_ffff;
    let plain = text.word(end) == u64::from_le_bytes(*b" HTTP/1.")
        && (minor == u32::from_le_bytes(*b"1\r\n\0") || minor == u32::from_le_bytes(*b"0\r\n\0"));
    cursor.at.store(end.wrapping_add(11));
    plain.then_some(Step::Finished)
}

/// Reads one header line, or the empty line after the last.
#[inline(always)]
fn header(text: &impl Text, cursor: &Cursor, settings: &Settings) -> Option<Step> {
    const CRLF: u16 = u16::from_le_bytes(*b"\r\n");
    let start = cursor.at.load();
    if text.word(start) as u16 == CRLF {
        return Some(Step::Finished);
    }
    let (colon, name) =
        run::<MAX_NAME_WORDS>(text, start, settings.policy_seed.load(), name_bytes, swar::lowercase)?;
    if colon == start || text.word(colon) as u16 != u16::from_le_bytes(*b": ") {
        return None;
    }
    cursor.at.store(colon.wrapping_add(2));
    let value_bytes = |word| swar::within(word, b' ', b'~');
    let end = if settings.is_credential(name) {
        let (end, value) = run::<MAX_VALUE_WORDS>(text, cursor.at.load(), name, value_bytes, |word| word)?;
        // A full parser would trim these spaces.
        if text.word(cursor.at.load()) as u8 == b' ' || text.word(end.wrapping_sub(1)) as u8 == b' ' {
            return None;
        }
        cursor.credentials.store(cursor.credentials.load().wrapping_add(value));
        end
    } else {
        run::<MAX_VALUE_WORDS>(text, cursor.at.load(), 0, value_bytes, |_| 0)?.0
    };
    cursor.at.store(end.wrapping_add(2));
    (text.word(end) as u16 == CRLF).then_some(Step::More)
}

/// Reads while bytes are `allowed`. Returns where it stopped and the hash of what it passed.
#[inline(always)]
fn run<const WORDS: u32>(
    text: &impl Text,
    mut at: u32,
    seed: u64,
    allowed: impl Fn(u64) -> u64,
    map: impl Fn(u64) -> u64,
) -> Option<(u32, u64)> {
    let mut hash = Hash::new(seed);
    for _ in 0..WORDS {
        let word = text.word(at);
        let stops = swar::except(allowed(word));
        if stops != 0 {
            let (mask, length) = swar::before_first(stops);
            return Some((at.wrapping_add(length), hash.push(map(word) & mask).finish()));
        }
        hash = hash.push(map(word));
        at = at.wrapping_add(8);
    }
    None
}

/// Bytes that mean the same to every server: no escapes, parameters or backslashes.
#[inline(always)]
fn segment_bytes(word: u64) -> u64 {
    swar::within(word, b'a', b'z')
        | swar::within(word, b'@', b'Z')
        | swar::within(word, b'0', b':')
        | swar::within(word, b'+', b'.')
        | swar::within(word, b'_', b'_')
}

#[inline(always)]
fn name_bytes(word: u64) -> u64 {
    swar::letters(word)
        | swar::within(word, b'0', b'9')
        | swar::within(word, b'-', b'-')
        | swar::within(word, b'_', b'_')
}

impl Text for &[u8] {
    fn word(&self, at: u32) -> u64 {
        let bytes = self.iter().take(MAX_HEAD as usize).skip(at as usize).take(8);
        bytes.rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
    }

    fn repeat(&self, times: u32, mut step: impl FnMut() -> bool) {
        (0..times).all(|_| step());
    }
}
