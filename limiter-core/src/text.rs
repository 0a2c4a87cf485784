//! Text that is read a word at a time.

/// The longest head that is read.
pub const MAX_HEAD: u32 = 4096;

/// The start of a TCP payload.
pub trait Text {
    /// The eight bytes from `at`, little-endian. The first eight past the end read as zero.
    fn word(&self, at: u64) -> u64;

    /// Zero, in a form that the verifier cannot see through. It would follow each value of an offset
    /// that started from a constant.
    fn zero(&self) -> u64;

    /// `value + N`, in a form that the compiler cannot see through. It would derive counters of its own, and
    /// the verifier of Linux 6.1 would follow each pair of their values.
    fn add<const N: i32>(&self, value: u64) -> u64;
}

impl Text for &[u8] {
    fn word(&self, at: u64) -> u64 {
        let bytes = self.iter().take(MAX_HEAD as usize).skip(at as usize).take(8);
        bytes.rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
    }

    fn zero(&self) -> u64 {
        0
    }

    fn add<const N: i32>(&self, value: u64) -> u64 {
        value.wrapping_add_signed(N.into())
    }
}

/// The bit of a 64-bit filter for a header line that starts with `word`.
#[inline(always)]
pub const fn start_bit(word: u64) -> u64 {
    1 << ((word as u32 | 0x2020_2020).wrapping_mul(0x9e37_79b1) >> 26)
}
