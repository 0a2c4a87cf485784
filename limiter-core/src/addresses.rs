//! Addresses whose new connections are limited, because they reconnect for each refused request.

use crate::connection::Address;
use crate::hash::Hash;
use crate::units::Ticks;

pub const ROWS: u32 = 1 << 12;
/// A limited address may still open a connection this often.
const CONNECT_EVERY: Ticks = Ticks::from_millis(20);

row! {
    pub struct Reconnector {
        /// From [`key`].
        pub key: u64,
        pub until: u64,
        next_connection: u64,
        /// SYNs dropped since the limit was set or renewed.
        pub dropped: u64,
    }
}

/// A keyed hash of an IPv4 address or an IPv6 /64. Its row is this modulo [`ROWS`].
#[inline(always)]
pub const fn key(seed: u64, address: Address) -> u64 {
    Hash::new(seed).push(if address.0[0] == 0 { address.0[1] } else { address.0[0] }).finish()
}

impl Reconnector {
    #[inline(always)]
    pub fn limits(&self, key: u64, now: Ticks) -> bool {
        self.key.load() == key && now.0 < self.until.load()
    }

    /// Whether a SYN may pass.
    #[inline(always)]
    pub fn admits(&self, key: u64, now: Ticks) -> bool {
        let next = self.next_connection.load();
        let admits = !self.limits(key, now)
            || now.0 >= next && self.next_connection.replace(next, (now + CONNECT_EVERY).0);
        if !admits {
            self.dropped.add(1);
        }
        admits
    }
}
