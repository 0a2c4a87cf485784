//! The requests that have piled up behind a hold.
//!
//! A client that waits for its answers has a few, and gets them all when the hold ends. One that does not
//! wait has ever more, and answering those would undo the hold. So it gets one [`SIP`] of them for each hold.

use std::cell::Cell;

use limiter_core::connection::HOLD;
use limiter_core::units::Ticks;

use crate::clock;

/// In bytes.
pub const SIP: usize = 1024;
/// How long a connection is read in sips after it was armed. That is past the end of the next hold.
const SIPPING: Ticks = Ticks::from_secs(4);

#[derive(Default)]
pub struct Backlog {
    /// Refusals in a row that were waiting already when the connection was armed.
    length: Cell<u32>,
    /// Whether those were more than a client may have open, and there are still more.
    is_endless: Cell<bool>,
    sips_until: Cell<Ticks>,
    rests_until: Cell<Ticks>,
}

/// How much of a connection to read.
pub enum Appetite {
    Any,
    Sip,
    NoneFor(Ticks),
}

impl Backlog {
    pub fn is_endless(&self) -> bool {
        self.is_endless.get()
    }

    /// A refusal has armed the connection. `most` is how many requests a client may have open.
    pub fn note_armed(&self, is_early: bool, most: u32, now: Ticks) {
        self.length.update(|length| if is_early { length.saturating_add(1) } else { 0 });
        self.is_endless.update(|was| was || self.length.get() > most);
        self.sips_until.set(now + SIPPING);
        self.rests_until.set(if self.is_endless() { now + HOLD } else { Ticks::ZERO });
    }

    /// A refusal has left the connection open to new requests.
    pub fn note_free(&self) {
        self.length.set(0);
    }

    /// Says whether there was one.
    pub fn end_rest(&self) -> bool {
        self.length.set(0);
        self.rests_until.take() != Ticks::ZERO
    }

    pub fn note_sip(&self, length: usize) {
        self.is_endless.update(|was| was && length == SIP);
    }

    /// `is_serving` says whether an admitted request is in flight.
    #[inline]
    pub fn appetite(&self, is_serving: bool) -> Appetite {
        if self.sips_until.get() == Ticks::ZERO || is_serving && !self.is_endless() {
            return Appetite::Any;
        }
        let now = clock::now();
        if now < self.rests_until.get() {
            Appetite::NoneFor(self.rests_until.get() - now)
        } else if now < self.sips_until.get() {
            Appetite::Sip
        } else {
            self.sips_until.set(Ticks::ZERO);
            self.is_endless.set(false);
            Appetite::Any
        }
    }
}
