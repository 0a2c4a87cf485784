//! The controller and the real decision function, in front of a queueing model, in virtual time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use limiter_core::bucket::Bucket;
use limiter_core::decision::{Conditions, Outcome, decide};
use limiter_core::units::{Charge, Fraction, Limit, Rate, Ticks};

use super::*;
use crate::backstop::shell::{ALERT_TICK, CALM_TICK};

use Priority::{Critical, Low, Normal};

/// One tenant's traffic to one endpoint.
#[derive(Clone)]
struct Flow {
    priority: Priority,
    limit: u32,
    per_second: f64,
    during: Range<f64>,
    endpoint: u16,
    /// Time that the endpoint takes without holding a worker.
    extra: f64,
    fails: bool,
    /// Whether it needs no worker at all.
    cached: bool,
}

fn flow(priority: Priority, limit: u32, per_second: f64, during: Range<f64>) -> Flow {
    Flow {
        priority,
        limit,
        per_second,
        during,
        endpoint: priority as u16,
        extra: 0.0,
        fails: false,
        cached: false,
    }
}

struct World {
    hosts: usize,
    workers: fn(f64) -> usize,
    service: f64,
    /// Service times vary by up to this part.
    jitter: f64,
    /// Past this wait the upstream answers 503.
    longest_queue: f64,
    flows: Vec<Flow>,
    input: fn(f64) -> Input<'static>,
}

/// 32 workers at 40 ms: 800 requests a second.
const CAPACITY: f64 = 800.0;

impl Default for World {
    fn default() -> Self {
        let input = |_| Input { watch_upstream: true, enforcing: true, ..Input::default() };
        Self {
            hosts: 1,
            workers: |_| 32,
            service: 0.04,
            jitter: 0.05,
            longest_queue: f64::MAX,
            flows: Vec::new(),
            input,
        }
    }
}

#[derive(Default)]
struct Host {
    controller: Controller,
    buckets: Vec<Bucket>,
    /// Each flow's decayed demand, and its requests in this tick.
    seen: Vec<(f64, f64)>,
    asked: [Amount; 4],
    admitted: [Amount; 4],
    factors: [(f64, f64); 4],
    /// Responses by their time in microseconds: the flow and the latency.
    pending: BinaryHeap<Reverse<(u64, usize, Option<u64>)>>,
    last_tick: f64,
}

#[derive(Default)]
struct Run {
    /// The flow, the time, and the latency if it was served.
    requests: Vec<(usize, f64, Option<f64>)>,
    shed: usize,
    /// When a factor was last below 1.
    last_cut: f64,
}

impl World {
    fn run(&self, seconds: f64) -> Run {
        let (mut random, mut run) = (fastrand::Rng::with_seed(9), Run::default());
        let mut hosts: Vec<_> = (0..self.hosts).map(|_| self.host()).collect();
        let mut free_at = [0.0f64; 512];
        let total: f64 = self.flows.iter().map(|flow| flow.per_second).sum();
        let mut now = 0.0;
        while now < seconds {
            now -= (1.0 - random.f64()).ln() / total;
            hosts.iter_mut().for_each(|host| self.tick(host, now, &mut run));
            let mut pick = random.f64() * total;
            let index =
                self.flows.iter().position(|flow| (pick -= flow.per_second, pick <= 0.0).1).unwrap_or(0);
            let (flow, host) = (&self.flows[index], &mut hosts[random.usize(..self.hosts)]);
            if !flow.during.contains(&now) {
                continue;
            }
            let outcome = host.ask(index, flow.priority, now);
            run.shed += usize::from(outcome == Outcome::Shed);
            let mut latency = None;
            if outcome == Outcome::Admitted {
                let worker = free_at[..(self.workers)(now)].iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap();
                if flow.cached {
                    latency = Some(0.0005 + flow.extra * (0.2 + random.f64()));
                } else if *worker - now < self.longest_queue && !flow.fails {
                    *worker =
                        worker.max(now) + self.service * (1.0 + self.jitter * (2.0 * random.f64() - 1.0));
                    latency = Some(*worker - now + flow.extra);
                }
                host.pending.push(Reverse((
                    ((now + latency.unwrap_or(0.0)) * 1e6) as u64,
                    index,
                    latency.map(|latency| (latency * 1e6) as u64),
                )));
            }
            run.requests.push((index, now, latency));
        }
        run
    }

    fn host(&self) -> Host {
        let bucket = |flow: &Flow| {
            let bucket = Bucket::default();
            bucket.assign(
                0,
                Limit::new(Rate::new(flow.limit, Ticks::SECOND).unwrap(), flow.limit * 50).unwrap(),
                1,
                Ticks::ZERO,
                Ticks::ZERO,
            );
            bucket.set_share(Fraction::from_f64(1.0 / self.hosts as f64));
            bucket
        };
        Host {
            buckets: self.flows.iter().map(bucket).collect(),
            seen: vec![(0.0, 0.0); self.flows.len()],
            factors: [(1.0, 0.0); 4],
            ..Host::default()
        }
    }

    fn tick(&self, host: &mut Host, now: f64, run: &mut Run) {
        let seconds = now - host.last_tick;
        if seconds < if host.controller.is_alert() { ALERT_TICK } else { CALM_TICK }.as_secs_f64() {
            return;
        }
        host.last_tick = now;
        let mut samples = Vec::new();
        while host.pending.peek().is_some_and(|response| response.0.0 as f64 <= now * 1e6) {
            let Reverse((_, index, latency)) = host.pending.pop().unwrap();
            samples.push(Sample {
                endpoint: self.flows[index].endpoint,
                caller: index as u32,
                latency: latency.map(|micros| micros as f64 / 1e6),
            });
        }
        let mut census = Census::default();
        for (flow, (demand, count)) in self.flows.iter().zip(&mut host.seen) {
            *demand = *demand * (-seconds / MEMORY).exp() + std::mem::take(count) / MEMORY;
            census.add(flow.priority, [*demand; 2], f64::from(flow.limit) / self.hosts as f64);
        }
        let answered = samples.iter().filter(|sample| sample.latency.is_some()).count() as f64;
        let (asked, admitted) = (std::mem::take(&mut host.asked), std::mem::take(&mut host.admitted));
        let factors = host.controller.tick(
            &Input { now, seconds, asked, admitted, answered, samples: &samples, ..(self.input)(now) },
            &census,
        );
        for ((factor, since), (new, _)) in host.factors.iter_mut().zip(factors) {
            (*factor, *since) = (new, if *factor == 1.0 { now } else { *since });
            run.last_cut = if new < 1.0 { now } else { run.last_cut };
        }
    }
}

impl Host {
    fn ask(&mut self, flow: usize, priority: Priority, now: f64) -> Outcome {
        let (factor, since) = self.factors[priority as usize];
        let at = Conditions {
            factor: Fraction::from_f64(factor),
            cut_since: Ticks::from_secs_f64(since),
            ..Conditions::calm(Ticks::from_secs_f64(now))
        };
        let outcome = decide(&self.buckets[flow], 1, Charge { cost: 1, priority }, at).unwrap().outcome;
        self.seen[flow].1 += 1.0;
        self.asked[priority as usize]
            .iter_mut()
            .for_each(|count| *count += f64::from(outcome != Outcome::Quota));
        self.admitted[priority as usize]
            .iter_mut()
            .for_each(|count| *count += f64::from(outcome == Outcome::Admitted));
        outcome
    }
}

impl Run {
    fn latencies(&self, flow: Option<usize>, during: Range<f64>) -> Vec<Option<f64>> {
        let wanted = self
            .requests
            .iter()
            .filter(|request| flow.is_none_or(|flow| request.0 == flow) && during.contains(&request.1));
        wanted.map(|request| request.2).collect()
    }

    /// The part of a flow's requests that was served.
    fn served(&self, flow: usize, during: Range<f64>) -> f64 {
        let latencies = self.latencies(Some(flow), during);
        latencies.iter().flatten().count() as f64 / latencies.len() as f64
    }

    fn throughput(&self, during: Range<f64>) -> f64 {
        self.latencies(None, during.clone()).iter().flatten().count() as f64 / (during.end - during.start)
    }

    fn p99(&self, flow: usize, during: Range<f64>) -> f64 {
        let mut latencies: Vec<_> = self.latencies(Some(flow), during).into_iter().flatten().collect();
        latencies.sort_by(f64::total_cmp);
        latencies[latencies.len() * 99 / 100]
    }
}

/// Payments, a modest tenant, and from 5 s to 35 s a greedy one and reports: three times the capacity.
fn overload() -> Vec<Flow> {
    vec![
        flow(Critical, 2000, 160.0, 0.0..99.0),
        flow(Normal, 1000, 100.0, 0.0..99.0),
        flow(Normal, 1000, 1000.0, 5.0..35.0),
        flow(Low, 50_000, 1140.0, 5.0..35.0),
    ]
}

#[test]
fn at_three_times_capacity_payments_are_served_and_reports_are_shed() {
    let worlds = [
        ("one host", World::default()),
        ("three hosts", World { hosts: 3, ..World::default() }),
        ("a quick upstream", World { workers: |_| 16, service: 0.02, ..World::default() }),
        ("a slow upstream", World { workers: |_| 80, service: 0.1, ..World::default() }),
        ("an uneven upstream", World { jitter: 0.8, ..World::default() }),
    ];
    let check = |(name, world): (&str, World)| {
        // Uneven service times make single seconds uneven too.
        let least = if world.jitter > 0.5 { 0.85 } else { 0.9 };
        let run = World { flows: overload(), ..world }.run(50.0);
        let served = [0, 1, 2, 3].map(|flow| run.served(flow, 7.0..35.0));
        let slowdown = [7.0..9.0, 7.0..35.0].map(|during| run.p99(0, during) / run.p99(0, 0.0..5.0));
        let worst = (7..35)
            .map(|second| run.throughput(f64::from(second)..f64::from(second + 1)) / CAPACITY)
            .fold(9.0, f64::min);
        let holds = run.served(0, 0.0..50.0) == 1.0
            && served[1] > 0.995
            && served[3] < 0.03
            && slowdown.iter().all(|&ratio| ratio <= 2.0)
            && worst >= least
            && run.throughput(7.0..35.0) >= 0.92 * CAPACITY
            && run.last_cut < 45.0;
        (!holds).then(|| {
            format!(
                "{name}: served {served:.3?}, p99 ×{slowdown:.2?}, worst second {worst:.3}, cut until {:.1}",
                run.last_cut
            )
        })
    };
    let faults: Vec<_> = worlds.into_iter().filter_map(check).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn an_upstream_that_refuses_its_excess_is_relieved_too() {
    let run = World { flows: overload(), longest_queue: 0.01, ..World::default() }.run(50.0);
    let figures = (run.served(0, 7.0..35.0), run.throughput(7.0..35.0) / CAPACITY, run.last_cut);
    assert!(figures.0 > 0.95 && figures.1 > 0.9 && figures.2 < 45.0, "{figures:?}");
}

#[test]
fn the_cut_follows_a_loss_of_capacity_and_ends_when_it_returns() {
    let flows = vec![flow(Critical, 2000, 100.0, 0.0..99.0), flow(Normal, 5000, 600.0, 0.0..99.0)];
    let run =
        World { flows, workers: |now| if (5.0..20.0).contains(&now) { 10 } else { 32 }, ..World::default() }
            .run(40.0);
    let figures =
        (run.served(0, 0.0..40.0), run.p99(0, 9.0..20.0), run.throughput(9.0..20.0) / 250.0, run.last_cut);
    assert!(figures.0 == 1.0 && figures.1 < 0.12 && figures.2 > 0.9 && figures.3 < 30.0, "{figures:?}");
}

#[test]
fn thousands_of_light_tenants_are_cut_as_well() {
    let mut flows = vec![flow(Critical, 2000, 160.0, 0.0..99.0)];
    flows.extend(vec![flow(Normal, 100, 2.24, 5.0..99.0); 1000]);
    let run = World { flows, ..World::default() }.run(20.0);
    let figures = (run.served(0, 0.0..20.0), run.p99(0, 12.0..20.0), run.throughput(12.0..20.0) / CAPACITY);
    assert!(figures.0 == 1.0 && figures.1 < 0.12 && figures.2 > 0.88, "{figures:?}");
}

#[test]
fn nothing_is_shed_without_real_pressure() {
    let usual = |during| flow(Low, 5000, 300.0, during);
    let slow = |endpoint, during| Flow { endpoint, extra: 0.8, ..usual(during) };
    for (name, flows) in [
        ("busy", vec![flow(Low, 5000, 0.85 * CAPACITY, 0.0..99.0)]),
        ("always slow", vec![slow(9, 0.0..99.0)]),
        ("a shift to a slow endpoint", vec![usual(0.0..10.0), slow(9, 10.0..20.0), usual(20.0..99.0)]),
        ("a shift within an endpoint", vec![usual(0.0..10.0), slow(0, 10.0..20.0), usual(20.0..99.0)]),
        (
            "a shift to mixed lengths",
            [(0.0, 0.0..10.0), (0.4, 10.0..99.0)]
                .map(|(extra, during)| Flow { cached: true, extra, per_second: 60.0, ..usual(during) })
                .into(),
        ),
        (
            "a broken endpoint",
            vec![
                usual(0.0..99.0),
                Flow { fails: true, ..slow(9, 5.0..99.0) },
                Flow { fails: true, ..slow(9, 5.0..99.0) },
            ],
        ),
        (
            "one tenant fails",
            vec![Flow { per_second: 30.0, ..usual(0.0..99.0) }, Flow { fails: true, ..usual(5.0..99.0) }],
        ),
    ] {
        for jitter in [0.05, 0.9] {
            assert_eq!(
                World { flows: flows.clone(), jitter, ..World::default() }.run(60.0).last_cut,
                0.0,
                "{name}"
            );
        }
    }
}

#[test]
fn pressure_that_shedding_does_not_relieve_leaves_normal_traffic_its_floor() {
    let flows = vec![
        flow(Critical, 900, 50.0, 0.0..99.0),
        flow(Normal, 900, 200.0, 0.0..99.0),
        flow(Low, 900, 200.0, 0.0..99.0),
    ];
    let neighbour: fn(f64) -> _ =
        |now| Input { shortage: [(5.0..25.0).contains(&now); 3], enforcing: true, ..Input::default() };
    let slow: fn(f64) -> _ = |now| Input {
        upstream_latency: Some(if now < 25.0 { 0.01 } else { 0.1 }),
        watch_upstream: true,
        enforcing: true,
        ..Input::default()
    };
    for input in [neighbour, slow] {
        let run = World { flows: flows.clone(), input, ..World::default() }.run(45.0);
        let served = [0, 1, 2].map(|flow| run.served(flow, 12.0..25.0));
        assert!(
            served[0] == 1.0 && served[1] > 0.75 && (0.03..0.6).contains(&served[2]) && run.last_cut < 35.0,
            "{served:?} {}",
            run.last_cut
        );
    }
    let broken = |flow: &Flow| Flow { fails: true, per_second: 60.0, during: 5.0..99.0, ..flow.clone() };
    let run =
        World { flows: [flows.clone(), vec![broken(&flows[1]); 3]].concat(), ..World::default() }.run(30.0);
    assert!(
        run.served(1, 12.0..30.0) == 1.0 && run.served(0, 0.0..30.0) == 1.0,
        "a broken endpoint: {}",
        run.last_cut
    );
}

#[test]
fn the_brake_and_the_capacity_keep_what_they_say() {
    let brake: fn(f64) -> _ =
        |_| Input { brake: Some((0.5, Priority::High)), enforcing: true, ..Input::default() };
    let run = World { flows: overload(), workers: |_| 512, input: brake, ..World::default() }.run(35.0);
    let served = [0, 1, 2, 3].map(|flow| run.served(flow, 7.0..35.0));
    assert!(
        served[..2] == [1.0; 2] && (served[2] - 0.45).abs() < 0.02 && (served[3] - 0.5).abs() < 0.02,
        "{served:?}"
    );

    let capacity: fn(f64) -> _ =
        |_| Input { capacity: Some((1500.0, [0.0; 4])), enforcing: true, ..Input::default() };
    let run = World { flows: overload(), workers: |_| 512, input: capacity, ..World::default() }.run(35.0);
    let figures = (run.throughput(7.0..35.0), run.served(2, 7.0..35.0));
    assert!((figures.0 - 1500.0).abs() < 30.0 && figures.1 > 0.99, "{figures:?}");
}

#[test]
fn the_queue_is_found_and_drained_in_awkward_traffic() {
    let scaled = |by: f64| {
        overload()
            .into_iter()
            .map(|flow| Flow { per_second: flow.per_second * by, ..flow })
            .collect::<Vec<_>>()
    };
    let cached = Flow { cached: true, endpoint: 9, ..flow(Critical, 9000, 400.0, 0.0..99.0) };
    let slugs = (0..3000).map(|slug| Flow { endpoint: 10 + slug, ..flow(Low, 100, 0.7, 5.0..99.0) });
    for (name, world) in [
        (
            "four workers in step",
            World { flows: scaled(0.125), workers: |_| 4, jitter: 0.0, ..World::default() },
        ),
        (
            "half a second each",
            World { flows: scaled(0.125), workers: |_| 50, service: 0.5, ..World::default() },
        ),
        ("a cache beside it", World { flows: [overload(), vec![cached]].concat(), ..World::default() }),
        (
            "slugs",
            World {
                flows: [flow(Critical, 900, 60.0, 0.0..99.0)].into_iter().chain(slugs).collect(),
                ..World::default()
            },
        ),
    ] {
        let run = world.run(35.0);
        let figures = (
            run.served(0, 0.0..35.0),
            run.p99(0, 15.0..35.0) / world.service,
            run.throughput(15.0..35.0) * world.service / (world.workers)(0.0) as f64,
        );
        assert!(figures.0 == 1.0 && figures.1 < 4.0 && figures.2 > 0.85, "{name}: {figures:?}");
    }
}
