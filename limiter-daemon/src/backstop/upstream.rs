//! Finds the rate that the upstream can take, and holds traffic just under it.
//!
//! While a queue stands, the upstream answers at its capacity, so that is measured and not searched
//! for. Times are in seconds, and rates in requests a second.

use std::collections::VecDeque;

use super::latency::{Latency, Reading, Sample};

/// A shorter delay is never taken for a queue.
const LEAST_DELAY: f64 = 0.015;
/// An overload is a delay that reaches this many new highs, at least this far apart. A delay that
/// jumps and then stays is a slower upstream, which shedding would not help.
const HIGHS: u32 = 3;
const HIGH_SPACING: f64 = 0.04;
/// A failure rate above this, for this long, is an overload too.
const FAILING: f64 = 0.1;
const FAILING_FOR: f64 = 0.2;
/// The least part of the capacity that is admitted while a queue drains, and afterwards.
const DRAINING: f64 = 0.3;
const CRUISING: f64 = 0.93;
/// How long a cut has to show that it helps, and how long a steady delay takes to become the baseline.
const TRIAL: f64 = 2.5;

#[derive(Default)]
pub struct Upstream {
    latency: Latency,
    /// The running totals of admitted and of well answered requests, by time.
    history: VecDeque<(f64, f64, f64)>,
    suspicion: Option<Suspicion>,
    failing_since: Option<f64>,
    /// A failure rate that shedding did not lower, and until when it is accepted.
    tolerated: (f64, f64),
    cut: Option<Cut>,
}

/// One tick's traffic.
pub struct Traffic<'a> {
    pub seconds: f64,
    pub samples: &'a [Sample],
    /// Counts.
    pub admitted: f64,
    pub answered: f64,
    /// The recent rate of requests within quota.
    pub demand: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowed {
    pub rate: f64,
    /// The highest capacity that this cut has measured.
    pub peak_capacity: f64,
    /// Whether the pressure has outlasted a cut, so that deep cuts are pointless.
    pub unrelieved: bool,
}

struct Suspicion {
    since: f64,
    first: f64,
    /// The highest delay, and when it was seen.
    high: (f64, f64),
    highs: u32,
}

struct Cut {
    /// Answers and seconds while the upstream was saturated, with the older ones fading.
    saturated: (f64, f64),
    peak_capacity: f64,
    /// What is admitted when there is no queue.
    cruise: f64,
    /// The last median delay, and when its requests were admitted.
    delay: (f64, f64),
    /// The start of the present pressure, and its size then.
    trial: Option<(f64, f64)>,
    /// As of the last response.
    is_queued: bool,
    last_pressure: f64,
    /// When the cut last held anything back.
    last_needed: f64,
    unrelieved: bool,
}

impl Upstream {
    /// Whether a cut is in force or may be about to begin.
    pub fn is_alert(&self) -> bool {
        self.cut.is_some() || self.suspicion.is_some() || self.failing_since.is_some()
    }

    pub fn forget(&mut self) {
        (self.cut, self.suspicion, self.failing_since) = (None, None, None);
    }

    /// `None` if the upstream needs no protection. Unless `enforcing`, a cut cannot show that it helps.
    pub fn tick(
        &mut self,
        traffic: &Traffic<'_>,
        configured: Option<f64>,
        enforcing: bool,
        now: f64,
    ) -> Option<Allowed> {
        let (_, admitted, answered) = self.history.back().copied().unwrap_or_default();
        self.history.push_back((now, admitted + traffic.admitted, answered + traffic.answered));
        while self.history.pop_front_if(|&mut (at, ..)| now - at > 30.0).is_some() {}
        let reading = self.latency.read(traffic.samples, configured, !self.is_alert(), now);
        let failing = reading.failing > FAILING + if now < self.tolerated.1 { self.tolerated.0 } else { 0.0 };
        if self.cut.is_none() {
            self.failing_since = failing.then(|| self.failing_since.unwrap_or(now));
            let since = self
                .detect_queue(&reading, configured.is_some(), now)
                .or(self.failing_since.filter(|since| now - since >= FAILING_FOR))?;
            let (start, _, before) = self.totals_at(since.max(now - 1.0));
            let saturated =
                ((answered + traffic.answered - before).max(1.0), (now - start).max(traffic.seconds));
            (self.suspicion, self.failing_since) = (None, None);
            let cruise = saturated.0 / saturated.1;
            self.cut = Some(Cut {
                saturated,
                peak_capacity: 0.0,
                cruise,
                delay: (0.0, now),
                trial: None,
                is_queued: false,
                last_pressure: now,
                last_needed: now,
                unrelieved: false,
            });
        }
        let allowed = self.steer(traffic, &reading, failing, now);
        let cut = self.cut.as_mut()?;
        if traffic.demand > allowed.rate {
            cut.last_needed = now;
        }
        cut.unrelieved &= now - cut.last_pressure < 1.0;
        if enforcing && cut.is_futile(&reading, failing, now) {
            cut.unrelieved = true;
            if configured.is_none() || failing {
                self.tolerated = (reading.failing, now + 60.0);
                self.latency.rebase();
                self.cut = None;
            }
        }
        self.cut.take_if(|cut| now - cut.last_needed > 3.0);
        self.cut.as_ref().map(|_| allowed)
    }

    /// When the queue began, once it is certain.
    fn detect_queue(&mut self, reading: &Reading, configured: bool, now: f64) -> Option<f64> {
        if self.suspicion.take_if(|suspicion| now - suspicion.high.1 > TRIAL).is_some() && !configured {
            self.latency.rebase();
            return None;
        }
        let (delay, median) = reading.delays?;
        if delay < if configured { f64::MIN_POSITIVE } else { LEAST_DELAY } {
            self.suspicion = None;
            return None;
        }
        let suspicion = self.suspicion.get_or_insert(Suspicion {
            since: now,
            first: delay,
            high: (delay, now),
            highs: 0,
        });
        // A queue under overload never shrinks. A long delay that does is just how the upstream answers now.
        if !configured && delay < suspicion.high.0 * 0.75 {
            if suspicion.high.0 - delay > 2.0 * reading.baseline && median - delay > 0.4 * delay {
                self.latency.rebase();
            }
            self.suspicion = None;
            return None;
        }
        // Past a configured latency, the operator has said that standing still is too slow as well.
        if (configured || delay > suspicion.high.0 * 1.1 + 0.002) && now - suspicion.high.1 >= HIGH_SPACING {
            (suspicion.high, suspicion.highs) = ((delay, now), suspicion.highs + 1);
        }
        // In a queue all wait about as long, and ever longer. Slower requests of mixed lengths do neither.
        let is_queue = delay > reading.baseline.max(2.0 * suspicion.first)
            && median - delay < (0.4 * delay).max(reading.baseline);
        let (since, growth, is_certain) =
            (suspicion.since, delay - suspicion.first, suspicion.highs >= HIGHS && (configured || is_queue));
        // Clients that wait for each answer make a delay, but no backlog that grows with it.
        let [(then, admitted_then, answered_then), (_, admitted, answered)] =
            [since, now].map(|time| self.totals_at(time));
        let backlog = (admitted - admitted_then) - (answered - answered_then);
        let piles_up = backlog * (now - then) >= 0.5 * growth * (answered - answered_then);
        (is_certain && (configured || piles_up)).then_some(since)
    }

    fn steer(&mut self, traffic: &Traffic<'_>, reading: &Reading, failing: bool, now: f64) -> Allowed {
        let (baseline, seconds) = (reading.baseline, traffic.seconds);
        let mut cut = self.cut.take().expect("there is a cut to steer");
        if let Some((_, median)) = reading.delays {
            cut.delay = (median, now - median.max(0.0) - baseline);
        }
        // The median delay at which nearly every request waits less than it takes.
        let target = (baseline / 16.0).max(reading.spread.min(baseline) / 3.0).max(0.0005);
        cut.is_queued = reading.delays.map_or(
            cut.is_queued && now - cut.delay.1 < 1.0 + 2.0 * (cut.delay.0 + baseline),
            |(standing, _)| standing > (baseline / 4.0).max(0.003),
        );
        let is_queued = cut.is_queued;
        if is_queued || failing {
            let fading = (-seconds / 0.7).exp();
            cut.saturated = (cut.saturated.0 * fading + traffic.answered, cut.saturated.1 * fading + seconds);
            cut.last_pressure = now;
        }
        // Failures that are not overload fall with the traffic, and would drag the estimate down with them.
        let least = if failing && !is_queued { cut.peak_capacity * 0.8 } else { 0.0 };
        let capacity = (cut.saturated.0 / cut.saturated.1).max(least).max(1.0);
        cut.peak_capacity = cut.peak_capacity.max(capacity);

        let error = ((target - cut.delay.0.max(0.0)) / target).clamp(-3.0, 1.0);
        if is_queued || failing {
            cut.cruise = cut.cruise.min(capacity * 0.97);
        } else if error < 0.0 {
            cut.cruise *= 1.0 + 0.03 * error * seconds;
        } else if traffic.demand > cut.cruise * 0.9 {
            // It speeds up for as long as no queue forms. Growing with demand evens out the hosts' cuts.
            let growth = if cut.cruise < capacity {
                0.03
            } else {
                (0.03 + 1.5 * (cut.cruise / capacity - 1.0)).min(0.6)
            };
            cut.cruise +=
                growth * error * seconds * cut.cruise * (traffic.demand / cut.cruise).clamp(1.0, 16.0).sqrt();
        }
        cut.cruise = cut.cruise.max(capacity * CRUISING);

        // A response tells of the queue as it was. What has been admitted since is what is in it now.
        let (then, admitted_then, _) = self.totals_at(cut.delay.1);
        let surplus = (self.totals_at(now).1 - admitted_then) / capacity.max(cut.cruise) - (now - then);
        let queue = (cut.delay.0.max(0.0) + surplus - target).max(0.0);
        let rate = (cut.cruise * (1.0 - queue / (3.0 * baseline).max(0.1))).max(capacity * DRAINING);
        let allowed = Allowed { rate, peak_capacity: cut.peak_capacity, unrelieved: cut.unrelieved };
        self.cut = Some(cut);
        allowed
    }

    fn totals_at(&self, time: f64) -> (f64, f64, f64) {
        self.history[self.history.partition_point(|&(at, ..)| at < time).min(self.history.len() - 1)]
    }
}

impl Cut {
    /// Whether pressure has lasted a whole trial, and has neither grown, as a queue would, nor eased.
    fn is_futile(&mut self, reading: &Reading, failing: bool, now: f64) -> bool {
        if now - self.last_pressure > 0.5 {
            self.trial = None;
        }
        if self.last_pressure < now {
            return false;
        }
        let size = if failing { reading.failing } else { self.delay.0 };
        let (since, first) = *self.trial.get_or_insert((now, size));
        // A failure rate is a noisier figure than a delay.
        let drift = if failing { 3.0 } else { 1.6 };
        if !(first / drift..=first * drift).contains(&size) {
            self.trial = Some((now, size));
            return false;
        }
        // An upstream with a queue goes on answering at its capacity, however little is admitted.
        let answers_fell = self.saturated.0 / self.saturated.1 < 0.6 * self.peak_capacity;
        (failing || answers_fell) && now - since > TRIAL + 2.0 * self.delay.0
    }
}
