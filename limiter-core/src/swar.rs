//! Tests on the eight bytes of a word at once. Each answers with the top bit of every byte.

const LOW: u64 = 0x0101_0101_0101_0101;
const TOP: u64 = LOW * 0x80;

/// Bytes from `first` to `last`, which must be ASCII.
#[inline(always)]
pub const fn within(word: u64, first: u8, last: u8) -> u64 {
    let ascii = word & !TOP;
    let at_least = ascii.wrapping_add(LOW * (0x80 - first as u64));
    let above = ascii.wrapping_add(LOW * (0x7f - last as u64));
    at_least & !above & !word & TOP
}

/// Marks the first byte below `limit`, which must be ASCII. Later marks may be false.
#[inline(always)]
pub const fn first_below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(all(limit)) & !word & TOP
}

/// Marks the first `byte`. Later marks may be false.
#[inline(always)]
pub const fn first(word: u64, byte: u8) -> u64 {
    first_below(word ^ all(byte), 1)
}

#[inline(always)]
pub const fn all(byte: u8) -> u64 {
    LOW * byte as u64
}

/// The bytes that `marks` leaves out.
#[inline(always)]
pub const fn except(marks: u64) -> u64 {
    !marks & TOP
}

#[inline(always)]
pub const fn lowercase(word: u64) -> u64 {
    word | within(word, b'A', b'Z') >> 2
}

/// A mask of the bytes before the first marked one, and their number. `marks` must not be 0.
#[inline(always)]
pub const fn before_first(marks: u64) -> (u64, u32) {
    let mask = ((marks & marks.wrapping_neg()) >> 7).wrapping_sub(1);
    (mask, ((mask & LOW).wrapping_mul(LOW) >> 56) as u32)
}
