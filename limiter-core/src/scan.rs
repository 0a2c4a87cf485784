//! The kernel's reading of an HTTP/1.x request head.
//!
//! It takes plain, complete heads and abstains from the rest. It does not validate what it skips: the
//! proxy has a full parser, and refunds the ticket of a request that it refuses.
//!
//! Text is read a word at a time. Nested loops share one count of strides, so the verifier's work grows
//! with their sum and not with their product.

use crate::hash::Hash;
use crate::routes::{Automaton, RouteEdge, RouteNode, method_seed};
use crate::settings::Settings;
use crate::shared::Rows;
use crate::swar;
use crate::text::{Text, start_bit};

/// How many strides are read of the path, of the query and of the headers. A part of one counts whole.
const PATH_STRIDES: u64 = 32;
const QUERY_STRIDES: u64 = 32;
const HEADER_STRIDES: u64 = 80;
/// The words in a stride: of a path segment or a header's name, and of a query or a header's value.
const SHORT: usize = 1;
const LONG: usize = 8;

#[derive(Clone, Copy)]
pub struct Head {
    /// The automaton's node that has the route.
    pub node: u32,
    /// The sum of [`crate::hash::bytes`] over the credential headers, each seeded by its name's hash.
    pub credentials: u64,
}

/// Finds the route and the credentials of the request that starts `text`, or abstains.
#[inline(always)]
pub fn scan<N: Rows<RouteNode> + ?Sized, E: Rows<RouteEdge> + ?Sized>(
    text: &impl Text,
    settings: &Settings,
    routes: &Automaton<'_, N, E>,
) -> Option<Head> {
    let seed = settings.policy_seed.load();
    let (method, length) = method(text.word(0))?;
    let mut reader =
        Reader { text, at: text.zero().wrapping_add(u64::from(length) + 1), strides: PATH_STRIDES };
    let state = reader.path(seed, routes)?;
    let node = routes.finish(state, Hash::new(method_seed(seed)).push(swar::lowercase(method)).finish());
    reader.strides = QUERY_STRIDES;
    reader.end_of_request_line()?;
    reader.strides = HEADER_STRIDES;
    Some(Head { node, credentials: reader.headers(seed, settings)? })
}

/// The method in a payload's first word, and its length. CORS preflights have their own budget,
/// which the proxy keeps, so `OPTIONS` is left out.
#[inline(always)]
fn method(word: u64) -> Option<(u64, u32)> {
    let ends = swar::except(swar::within(word, b'A', b'Z'));
    if ends == 0 || word == u64::from_le_bytes(*b"OPTIONS ") {
        return None;
    }
    let (mask, length) = swar::before_first(ends);
    (length >= 3 && (word >> (length * 8)) as u8 == b' ').then_some((word & mask, length))
}

struct Reader<'a, T> {
    text: &'a T,
    at: u64,
    /// How many more it may read.
    strides: u64,
}

impl<T: Text> Reader<'_, T> {
    /// Returns the automaton's state at the path's end.
    #[inline(always)]
    fn path<N: Rows<RouteNode> + ?Sized, E: Rows<RouteEdge> + ?Sized>(
        &mut self,
        seed: u64,
        routes: &Automaton<'_, N, E>,
    ) -> Option<u32> {
        let mut state = self.text.zero() as u32;
        self.expect(*b"/")?;
        loop {
            let (start, first) = (self.at, self.peek() as u8);
            let label = self.run::<SHORT>(seed, segment_ends, swar::lowercase).filter(|_| first != b'.')?;
            if self.at != start {
                state = routes.step(state, label)?;
            }
            match self.peek() as u8 {
                b'/' => self.at = self.at.wrapping_add(1),
                b' ' | b'?' => return Some(state),
                _ => return None,
            }
        }
    }

    #[inline(always)]
    fn end_of_request_line(&mut self) -> Option<()> {
        self.run::<LONG>(0, |word| swar::first_below(word, b'!'), |_| 0)?;
        self.expect(*b" HTTP/1.")?;
        self.at = self.at.wrapping_add(1);
        self.expect(*b"\r\n")
    }

    /// Reads up to the empty line, and returns [`Head::credentials`].
    #[inline(always)]
    fn headers(&mut self, seed: u64, settings: &Settings) -> Option<u64> {
        let line_ends = |word| swar::first_below(word, b' ');
        let mut credentials = 0u64;
        while self.expect(*b"\r\n").is_none() {
            let mut name = None;
            if start_bit(self.peek()) & settings.credential_starts.load() != 0 {
                name = Some(self.run::<SHORT>(seed, name_ends, swar::lowercase)?);
            }
            if let Some(name) = name.filter(|&name| settings.is_credential(name)) {
                self.expect(*b": ")?;
                let first = self.peek() as u8;
                credentials = credentials.wrapping_add(self.run::<LONG>(name, line_ends, |word| word)?);
                // A full parser would trim these spaces.
                if first == b' ' || self.text.word(self.at.wrapping_sub(1)) as u8 == b' ' {
                    return None;
                }
            } else {
                self.run::<LONG>(0, line_ends, |_| 0)?;
            }
            self.expect(*b"\r\n")?;
        }
        Some(credentials)
    }

    /// Reads up to the first byte that `ends` marks, and returns the hash of what it passed.
    #[inline(always)]
    fn run<const WORDS: usize>(
        &mut self,
        seed: u64,
        ends: impl Fn(u64) -> u64,
        map: impl Fn(u64) -> u64,
    ) -> Option<u64> {
        let mut hash = Hash::new(seed);
        loop {
            if self.strides == 0 {
                return None;
            }
            self.strides = self.text.add::<-1>(self.strides);
            for _ in 0..WORDS {
                let word = self.peek();
                let marks = ends(word);
                if marks != 0 {
                    let (mask, length) = swar::before_first(marks);
                    self.at = self.at.wrapping_add(length.into());
                    return Some(hash.push(map(word) & mask).finish());
                }
                hash = hash.push(map(word));
                self.at = self.text.add::<8>(self.at);
            }
        }
    }

    /// Passes over `bytes`, if they come next.
    #[inline(always)]
    fn expect<const N: usize>(&mut self, bytes: [u8; N]) -> Option<()> {
        let wanted = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        (self.peek() & (u64::MAX >> (64 - 8 * N)) == wanted).then(|| self.at = self.at.wrapping_add(N as u64))
    }

    #[inline(always)]
    fn peek(&self) -> u64 {
        self.text.word(self.at)
    }
}

/// Slashes, the path's end, and what servers disagree about: escapes, parameters and backslashes.
#[inline(always)]
fn segment_ends(word: u64) -> u64 {
    // `?` and `;` differ in one bit.
    swar::first_below(word, b'&')
        | swar::first(word, b'/')
        | swar::first(word | swar::all(4), b'?')
        | swar::first(word, b'\\')
}

#[inline(always)]
fn name_ends(word: u64) -> u64 {
    swar::first_below(word, b'!') | swar::first(word, b':')
}
