//! A keyed hash that takes eight bytes at a time.
//!
//! It indexes the kernel's tables. It never authenticates: the proxy checks every credential by
//! its SHA-256 digest, and refunds a ticket that disagrees.

#[derive(Clone, Copy)]
pub struct Hash {
    seed: u64,
    state: u64,
}

impl Hash {
    #[inline(always)]
    pub const fn new(seed: u64) -> Self {
        Self { seed, state: seed }
    }

    #[inline(always)]
    #[must_use]
    pub const fn push(self, word: u64) -> Self {
        // The first multiplication does not wait for the state, so long inputs pipeline.
        let mixed = (word ^ self.seed).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self {
            seed: self.seed,
            state: (self.state ^ mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93),
        }
    }

    /// Never 0, which marks an empty row.
    #[inline(always)]
    pub const fn finish(self) -> u64 {
        self.state ^ (self.state >> 32) | 1 << 63
    }
}

/// The hash that the head scan computes for the same bytes.
pub fn bytes(seed: u64, bytes: &[u8]) -> u64 {
    words(seed, bytes, |word| word)
}

/// As [`bytes`], ignoring ASCII case.
pub fn caseless(seed: u64, bytes: &[u8]) -> u64 {
    words(seed, bytes, crate::swar::lowercase)
}

fn words(seed: u64, bytes: &[u8], map: impl Fn(u64) -> u64) -> u64 {
    let (whole, rest) = bytes.as_chunks::<8>();
    let hash = whole.iter().fold(Hash::new(seed), |hash, word| hash.push(map(u64::from_le_bytes(*word))));
    hash.push(map(rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))).finish()
}
