//! Turns the upstream's response times into queueing delay.
//!
//! Each endpoint has a baseline of its own, so neither a slow endpoint nor a shift towards one looks
//! like a queue.

use std::collections::{HashSet, VecDeque};

pub const ENDPOINTS: usize = 4096;
/// An endpoint's first responses only set its baseline.
const APPRENTICESHIP: u8 = 3;
/// A reading takes at least this many responses, if they are no older than this many seconds.
const SAMPLES: usize = 12;
const OLDEST: f64 = 2.0;
/// Failures are judged on this many responses.
const FAILURE_SAMPLES: usize = 100;

/// One response of the upstream's.
#[derive(Clone, Copy)]
pub struct Sample {
    /// Below [`ENDPOINTS`].
    pub endpoint: u16,
    /// A hash of the tenant. All anonymous callers count as one.
    pub caller: u32,
    /// From the end of the request to the response's head, in seconds. `None` if the upstream said
    /// that it is overloaded, or timed out.
    pub latency: Option<f64>,
}

/// In seconds.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    /// The delay that nine in ten responses had, and the median. `None` without new responses.
    pub delays: Option<(f64, f64)>,
    /// How far the median usually lies above the quickest tenth.
    pub spread: f64,
    /// The median response's baseline.
    pub baseline: f64,
    /// The part of the responses that failed, leaving out the caller with the most failures.
    pub failing: f64,
}

pub struct Latency {
    /// Each endpoint's running median, and how many responses it has seen, up to [`APPRENTICESHIP`].
    /// The last one stands in for those that are new, such as paths with slugs.
    baselines: Vec<(f64, u8)>,
    /// Time, delay and baseline.
    recent: VecDeque<(f64, f64, f64)>,
    outcomes: VecDeque<(f64, Sample)>,
    reading: Reading,
    delay: f64,
}

impl Default for Latency {
    fn default() -> Self {
        let (recent, outcomes, reading) = Default::default();
        Self { baselines: vec![(f64::MAX, 0); ENDPOINTS + 1], recent, outcomes, reading, delay: 0.0 }
    }
}

impl Latency {
    /// `configured` stands in for every baseline. They rise only while `calm`.
    pub fn read(&mut self, samples: &[Sample], configured: Option<f64>, calm: bool, now: f64) -> Reading {
        let mut fresh = 0;
        for sample in samples {
            self.outcomes.push_back((now, *sample));
            let Some(latency) = sample.latency else { continue };
            let learned =
                [usize::from(sample.endpoint) % ENDPOINTS, ENDPOINTS].into_iter().find_map(|endpoint| {
                    let (learned, seen) = &mut self.baselines[endpoint];
                    if *seen == APPRENTICESHIP {
                        return Some(*learned);
                    }
                    (*learned, *seen) = (learned.min((latency - self.delay).max(latency / 100.0)), *seen + 1);
                    None
                });
            let Some(baseline) = configured.or(learned) else { continue };
            self.recent.push_back((now, latency - baseline, baseline));
            fresh += 1;
        }
        while self.recent.len() > fresh.max(SAMPLES)
            || self.recent.front().is_some_and(|&(at, ..)| now - at > OLDEST)
        {
            self.recent.pop_front();
        }
        self.reading.delays = None;
        if fresh > 0 && self.recent.len() >= SAMPLES / 2 {
            let [(quickest, _), (median, baseline)] = self.quantiles([0.1, 0.5]);
            let standing = quickest.max(0.0);
            (self.reading.delays, self.reading.baseline, self.delay) =
                (Some((standing, median)), baseline, standing);
            self.reading.spread += 0.02 * (median - quickest - self.reading.spread);
            self.learn(samples, calm && standing < baseline / 4.0);
        }
        self.reading.failing = self.failing(samples.len(), now);
        self.reading
    }

    /// Accepts the present response times as the usual ones.
    pub fn rebase(&mut self) {
        *self = Self { outcomes: std::mem::take(&mut self.outcomes), ..Self::default() };
    }

    /// Recent delays, each with its baseline. A response weighs as much as its baseline, up to a
    /// typical one, so that instant ones from a cache cannot hide the queue.
    fn quantiles(&self, quantiles: [f64; 2]) -> [(f64, f64); 2] {
        let mut sorted: Vec<_> = self.recent.iter().map(|&(_, delay, baseline)| (delay, baseline)).collect();
        sorted.sort_by(|a, b| a.1.total_cmp(&b.1));
        let heaviest = sorted[sorted.len() / 2].1.max(0.05);
        sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
        let total: f64 = sorted.iter().map(|sample| sample.1.min(heaviest)).sum();
        quantiles.map(|quantile| {
            let mut left = total * quantile;
            let is_past = |sample: &&(f64, f64)| {
                left -= sample.1.min(heaviest);
                left < 0.0
            };
            *sorted.iter().find(is_past).unwrap_or(&sorted[0])
        })
    }

    fn learn(&mut self, samples: &[Sample], unqueued: bool) {
        for (sample, latency) in samples.iter().filter_map(|sample| Some((sample, sample.latency?))) {
            let (baseline, _) = &mut self.baselines[usize::from(sample.endpoint) % ENDPOINTS];
            if unqueued {
                *baseline = latency.clamp(*baseline / 1.01, *baseline * 1.01);
            } else if latency < *baseline / 4.0 {
                *baseline /= 1.002;
            }
        }
    }

    fn failing(&mut self, fresh: usize, now: f64) -> f64 {
        while self.outcomes.len() > fresh.max(FAILURE_SAMPLES)
            || self.outcomes.front().is_some_and(|&(at, ..)| now - at > OLDEST)
        {
            self.outcomes.pop_front();
        }
        let all = || self.outcomes.iter().map(|(_, sample)| sample);
        if all().all(|sample| sample.latency.is_some()) {
            return 0.0;
        }
        // An endpoint that always fails is broken, not overloaded.
        let working: HashSet<_> =
            all().filter(|sample| sample.latency.is_some()).map(|sample| sample.endpoint).collect();
        let judged = || all().filter(|sample| working.contains(&sample.endpoint) || working.is_empty());
        let mut failed: Vec<_> =
            judged().filter(|sample| sample.latency.is_none()).map(|sample| sample.caller).collect();
        failed.sort_unstable();
        let Some(worst) = failed.chunk_by(u32::eq).max_by_key(|failures| failures.len()) else { return 0.0 };
        let others = judged().filter(|sample| sample.caller != worst[0]).count();
        (failed.len() - worst.len()) as f64 / others.max(2 * SAMPLES) as f64
    }
}
