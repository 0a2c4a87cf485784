//! A part of the bucket table, and the order in which its rows are handed out.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Each row in use has an account, which takes memory. Past this many, a few used rows are tried before a
/// new one, so memory follows the callers that are active and not all that ever were.
const PLENTY: u32 = 1 << 17;
const FEW: u32 = 16;

pub struct Region {
    slots: Range<u32>,
    /// How many rows one request looks at before it gives up.
    probes: u32,
    /// How many rows were ever handed out, and the last of them that was tried again.
    assigned: u32,
    hand: u32,
    overflows: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Occupancy {
    pub rows: u32,
    /// Rows that were ever handed out. Those that are full again are reused.
    pub assigned: u32,
    /// Requests that found no row.
    pub overflows: u64,
}

impl Region {
    pub fn new(slots: Range<u32>, probes: u32) -> Self {
        Self { slots, probes, assigned: 0, hand: 0, overflows: 0 }
    }

    /// Offers rows to `take` until it takes one.
    pub fn offer<T>(&mut self, mut take: impl FnMut(u32) -> Option<T>) -> Option<T> {
        let probes = match self.assigned {
            all if all as usize == self.slots.len() => self.probes.min(all),
            PLENTY.. => FEW,
            _ => 0,
        };
        let reused = (0..probes).find_map(|_| {
            self.hand = (self.hand + 1) % self.assigned;
            take(self.slots.start + self.hand)
        });
        let taken = reused.or_else(|| take(self.new_row()?));
        self.overflows += u64::from(taken.is_none());
        taken
    }

    pub fn new_row(&mut self) -> Option<u32> {
        self.slots.clone().nth(self.assigned as usize).inspect(|_| self.assigned += 1)
    }

    pub fn assigned(&self) -> Range<u32> {
        self.slots.start..self.slots.start + self.assigned
    }

    pub fn occupancy(&self) -> Occupancy {
        Occupancy { rows: self.slots.len() as u32, assigned: self.assigned, overflows: self.overflows }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_plenty_a_new_row_is_taken_only_when_the_used_ones_are_busy() {
        let mut region = Region::new(7..PLENTY + 9, 100);
        (0..PLENTY * 2).for_each(|_| assert!(region.offer(Some).is_some()));
        assert_eq!(region.occupancy().assigned, PLENTY);
        let taken = [0, 1, 2].map(|new| region.offer(|slot| (slot == PLENTY + 7 + new).then_some(new)));
        assert_eq!((taken, region.occupancy().overflows), ([Some(0), Some(1), None], 1));
    }
}
