//! Whether Redis can be waited for.

use limiter_core::units::Ticks;

/// How long Redis may be late, or failing, before it counts as degraded.
const LATE_FOR: Ticks = Ticks::from_millis(1000);
const FAILING_FOR: Ticks = Ticks::from_millis(200);
/// How many timely replies in a row end that.
const RECOVERY: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// There has been no reply yet.
    Starting,
    Connected,
    /// It answers, but not within `max_wait`. Buckets still sync, and nothing waits.
    Slow,
    /// It does not answer, or answers with errors.
    Away,
}

pub struct Health {
    state: State,
    /// The start of the present run without a timely reply.
    trouble_since: Option<Ticks>,
    last_reply: Ticks,
    timely_run: u32,
    /// When Redis last came back from being away.
    pub returned_at: Ticks,
}

impl Health {
    pub fn new(now: Ticks) -> Self {
        Self {
            state: State::Starting,
            trouble_since: None,
            last_reply: now,
            timely_run: 0,
            returned_at: Ticks::ZERO,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn is_troubled(&self) -> bool {
        self.trouble_since.is_some()
    }

    pub fn replied(&mut self, timely: bool, now: Ticks) {
        if self.state == State::Away {
            self.returned_at = now;
        }
        self.last_reply = now;
        if timely {
            self.trouble_since = None;
            self.timely_run += 1;
        } else {
            self.late(now);
        }
        self.state = match self.state {
            State::Starting => State::Connected,
            State::Slow | State::Away if self.timely_run >= RECOVERY => State::Connected,
            State::Away if !timely => State::Slow,
            state => state,
        };
    }

    /// A batch has been out for longer than `max_wait`.
    pub fn late(&mut self, now: Ticks) {
        if self.troubled_for(now) >= LATE_FOR && self.state != State::Away {
            self.state = if now - self.last_reply >= LATE_FOR { State::Away } else { State::Slow };
        }
    }

    pub fn failed(&mut self, now: Ticks) {
        if self.troubled_for(now) >= FAILING_FOR || self.state == State::Starting {
            self.state = State::Away;
        }
    }

    fn troubled_for(&mut self, now: Ticks) -> Ticks {
        self.timely_run = 0;
        now - *self.trouble_since.get_or_insert(now)
    }
}
