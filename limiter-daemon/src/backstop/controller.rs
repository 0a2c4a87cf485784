//! Turns pressure into a factor for each priority. It does no I/O and reads no clock.
//!
//! Each signal says what part of each priority's demand to keep. The smallest part counts, and the
//! census turns it into the factor that has that effect. Arrays of four are by priority, lowest first.

use limiter_core::units::Priority;
use serde::{Deserialize, Serialize};

use super::census::{Amount, Census, Measure};
use super::host::Shortage;
use super::latency::Sample;
use super::upstream::{Traffic, Upstream};

/// The least part of each priority's demand that is kept. Only the operator's brake goes lower.
const FLOORS: [f64; 4] = [0.01, 0.05, 0.1, 0.25];
/// The same under pressure that shedding does not relieve.
const UNRELIEVED_FLOORS: [f64; 4] = [0.05, 0.8, 1.0, 1.0];
/// The time constant of demand, in seconds.
pub const MEMORY: f64 = 0.3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    Upstream,
    HostCpu,
    HostMemory,
    HostIo,
    Capacity,
    Brake,
}

impl Signal {
    pub const ALL: [Self; 6] =
        [Self::Upstream, Self::HostCpu, Self::HostMemory, Self::HostIo, Self::Capacity, Self::Brake];

    pub const fn name(self) -> &'static str {
        ["upstream", "host_cpu", "host_memory", "host_io", "capacity", "brake"][self as usize]
    }
}

/// What happened since the last tick, and what holds now.
#[derive(Default)]
pub struct Input<'a> {
    pub now: f64,
    pub seconds: f64,
    /// Requests within quota, and those of them that were admitted.
    pub asked: [Amount; 4],
    pub admitted: [Amount; 4],
    /// Responses that were not failures, and a sample of all responses.
    pub answered: f64,
    pub samples: &'a [Sample],
    pub watch_upstream: bool,
    pub upstream_latency: Option<f64>,
    pub shortage: Shortage,
    /// The fleet's capacity, and the other hosts' demand, in units a second.
    pub capacity: Option<(f64, [f64; 4])>,
    /// The part to keep, of this priority and the lower ones.
    pub brake: Option<(f64, Priority)>,
    pub enforcing: bool,
}

/// A priority's factor, and the signal behind it if it is below 1.
pub type Factors = [(f64, Option<Signal>); 4];

#[derive(Default)]
pub struct Controller {
    /// A second's.
    demand: [Amount; 4],
    upstream: Upstream,
    /// For each resource, from 0 to [`Self::HOST_TOP`]: about the seconds for which it has been short.
    host: [f64; 3],
    /// Corrects the census, in which rare requests look like busy ones. 0 is no correction.
    trim: [f64; 4],
}

#[derive(Clone, Copy)]
struct Keep {
    part: f64,
    measure: Measure,
    signal: Option<Signal>,
}

impl Controller {
    /// A shortage starts to count after the first of these, and has its whole effect after the second.
    const HOST_ONSET: f64 = 1.5;
    const HOST_TOP: f64 = 4.5;

    /// Whether it needs the census, and quick ticks.
    pub fn is_alert(&self) -> bool {
        self.upstream.is_alert() || self.host.iter().any(|&level| level > Self::HOST_ONSET / 2.0)
    }

    /// In units a second.
    pub fn demand(&self) -> [f64; 4] {
        self.demand.map(|amount| amount[Measure::Units as usize])
    }

    pub fn tick(&mut self, input: &Input<'_>, census: &Census) -> Factors {
        let weight = 1.0 - (-input.seconds / MEMORY).exp();
        for (demand, asked) in self.demand.as_flattened_mut().iter_mut().zip(input.asked.as_flattened()) {
            *demand += weight * (asked / input.seconds - *demand);
        }
        let mut keeps = [Keep { part: 1.0, measure: Measure::Requests, signal: None }; 4];
        let mut lower = |parts: [f64; 4], measure, signal| {
            for (keep, part) in keeps.iter_mut().zip(parts).filter(|(keep, part)| *part < keep.part) {
                *keep = Keep { part, measure, signal: Some(signal) };
            }
        };
        if let Some(parts) = self.protect_upstream(input) {
            lower(parts, Measure::Requests, Signal::Upstream);
        }
        for (resource, signal) in
            [Signal::HostCpu, Signal::HostMemory, Signal::HostIo].into_iter().enumerate()
        {
            lower(self.protect_host(resource, input), Measure::Requests, signal);
        }
        if let Some((capacity, elsewhere)) = input.capacity {
            let own = self.demand();
            lower(
                share_out(capacity, [0, 1, 2, 3].map(|index| own[index] + elsewhere[index]), FLOORS),
                Measure::Units,
                Signal::Capacity,
            );
        }
        if let Some((part, highest)) = input.brake {
            lower(
                Priority::ALL.map(|priority| if priority <= highest { part } else { 1.0 }),
                Measure::Units,
                Signal::Brake,
            );
        }
        Priority::ALL.map(|priority| {
            (self.factor(priority, keeps[priority as usize], input, census), keeps[priority as usize].signal)
        })
    }

    fn protect_upstream(&mut self, input: &Input<'_>) -> Option<[f64; 4]> {
        if !input.watch_upstream {
            self.upstream.forget();
            return None;
        }
        let requests = |amounts: [Amount; 4]| amounts.map(|amount| amount[Measure::Requests as usize]);
        let demand = requests(self.demand);
        let (admitted, total) = (requests(input.admitted).iter().sum(), demand.iter().sum());
        let traffic = Traffic {
            seconds: input.seconds,
            samples: input.samples,
            admitted,
            answered: input.answered,
            demand: total,
        };
        let allowed = self.upstream.tick(&traffic, input.upstream_latency, input.enforcing, input.now)?;
        let mut floors = if allowed.unrelieved { UNRELIEVED_FLOORS } else { FLOORS };
        // Critical requests are never cut to drain a queue, only if they alone are too many.
        let critical = Priority::Critical as usize;
        if demand[critical] < allowed.peak_capacity * 1.2 {
            floors[critical] = 1.0;
        }
        Some(share_out(allowed.rate, demand, floors))
    }

    /// The host may be short because of a neighbour, so this stops at [`UNRELIEVED_FLOORS`]. If our own
    /// traffic is the cause, the upstream's delay grows too, and that signal cuts deeper.
    fn protect_host(&mut self, resource: usize, input: &Input<'_>) -> [f64; 4] {
        let change = if input.shortage[resource] { input.seconds } else { -input.seconds };
        self.host[resource] = (self.host[resource] + change).clamp(0.0, Self::HOST_TOP);
        let depth = (self.host[resource] - Self::HOST_ONSET) / (Self::HOST_TOP - Self::HOST_ONSET) * 2.0;
        // The scheduler gives a lightly loaded proxy its turn, however crowded the CPUs are.
        let depths = [depth, if resource == 0 { 0.0 } else { depth - 1.0 }, 0.0, 0.0];
        [0, 1, 2, 3].map(|index| 1.0 - (1.0 - UNRELIEVED_FLOORS[index]) * depths[index].clamp(0.0, 1.0))
    }

    fn factor(&mut self, priority: Priority, keep: Keep, input: &Input<'_>, census: &Census) -> f64 {
        let (index, measure) = (priority as usize, keep.measure as usize);
        let trim = &mut self.trim[index];
        if keep.signal.is_none() {
            *trim *= (-input.seconds).exp();
            return 1.0;
        }
        let (wanted, demand) = (keep.part * self.demand[index][measure], self.demand[index]);
        if input.enforcing && demand[0] > 0.0 {
            // Over about a second, or twenty requests if that is longer.
            let scale = wanted.max(20.0 * demand[measure] / demand[0]);
            *trim =
                (*trim + (wanted * input.seconds - input.admitted[index][measure]) / scale).clamp(-2.0, 0.3);
        }
        census.factor(priority, keep.part * trim.exp(), keep.measure)
    }
}

/// The part of each priority's demand that fits into `room`: first the floors, then from the top down.
fn share_out(room: f64, demand: [f64; 4], floors: [f64; 4]) -> [f64; 4] {
    let mut left = room - demand.iter().zip(floors).map(|(demand, floor)| demand * floor).sum::<f64>();
    let mut parts = floors;
    for (part, demand) in parts.iter_mut().zip(demand).rev() {
        let wanted = demand * (1.0 - *part);
        *part = if wanted <= left || *part == 1.0 {
            1.0
        } else {
            *part + left.max(0.0) / demand.max(f64::MIN_POSITIVE)
        };
        left -= wanted;
    }
    parts
}

#[cfg(test)]
mod tests;
