//! Hosts that run the shipped protocol against a model of Redis, in virtual time.

mod model;
mod tests;

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use limiter_core::bucket::{Bucket, BucketId};
use limiter_core::decision::{Conditions, Outcome, Undecided, Verdict, decide};
use limiter_core::units::{Charge, Limit, Priority, Rate, Ticks};

use self::model::Model;
use super::protocol::{self, Machine, Notice, Rules, State, Waiter};
use super::wire::{Batch, Level};
use crate::ledger::Account;
use crate::policy::{Caller, Class, ClassId, Limits, Plan, Tenant};

const INTERVAL: f64 = 0.1;
const MAX_WAIT: f64 = 0.01;
/// How long a host has been up when the simulation starts, in seconds.
const UPTIME: f64 = 3600.0;

/// Times are in seconds of true time.
pub struct Fleet {
    /// One way, at least and at most.
    pub delay: Range<f64>,
    /// The chance that a batch is lost on its way, and that its reply is. Each breaks the connection.
    pub loss: f64,
    /// When Redis is silent.
    pub outage: Range<f64>,
    pub requests: Vec<Request>,
    pub reports: usize,
    pub now: f64,
    hosts: Vec<Option<Host>>,
    redis: Model,
    /// By time, each with its host's id.
    events: BTreeMap<(u64, usize), (u64, Event)>,
    scheduled: usize,
    random: fastrand::Rng,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub arrived: f64,
    pub decided: f64,
    pub admitted: bool,
}

struct Host {
    id: u64,
    machine: Machine<Ticket>,
    account: Arc<Account>,
    /// The host's clock is `offset + speed × true time`.
    offset: f64,
    speed: f64,
    started: f64,
    waiting: Vec<(f64, Ticket)>,
    wake_at: f64,
}

enum Event {
    Request,
    Wake,
    Arrival(Batch),
    Reply(usize, Option<Vec<Option<Level>>>),
}

/// A waiting request: its verdict, once there is one.
#[derive(Clone, Default)]
struct Ticket(Rc<Cell<Option<Verdict>>>);

impl Waiter for Ticket {
    fn answer(self, verdict: Verdict) -> bool {
        self.0.set(Some(verdict));
        !self.is_gone()
    }

    fn is_gone(&self) -> bool {
        Rc::strong_count(&self.0) == 1
    }
}

pub fn limit(per_second: f64, burst: u32) -> Limit {
    Limit::new(Rate::new(1000, Ticks::from_secs_f64(1000.0 / per_second)).unwrap(), burst).unwrap()
}

fn account(name: &str, limit: Limit, now: Ticks) -> Arc<Account> {
    let bucket: &Bucket = Box::leak(Box::default());
    let id = BucketId { slot: 0, generation: bucket.assign(0, limit, 1, now, now).unwrap() };
    let plan = Plan {
        name: "p".into(),
        default: limit,
        limits: Limits::default(),
        max_priority: Priority::Normal,
        max_in_flight: None,
        shadow: false,
    };
    let caller = Caller::Tenant(Cow::Owned(Arc::new(Tenant::new(name.into(), Arc::new(plan)))));
    Arc::new(Account::new(
        id,
        bucket,
        &caller,
        &Arc::new(Class::new(ClassId::DEFAULT, "default", 1)),
        0,
        Arc::default(),
    ))
}

impl Fleet {
    /// The hosts have had a second to connect by time 0.
    pub fn new(hosts: usize, limit: Limit, seed: u64) -> Self {
        let (requests, redis, events) = Default::default();
        let mut fleet = Self {
            delay: 0.0001..0.0005,
            loss: 0.0,
            outage: 0.0..0.0,
            requests,
            reports: 0,
            now: -1.0,
            hosts: (0..hosts).map(|_| None).collect(),
            redis,
            events,
            scheduled: 0,
            random: fastrand::Rng::with_seed(seed),
        };
        for index in 0..hosts {
            fleet.run_until(fleet.now + INTERVAL / hosts as f64);
            fleet.start(index, limit);
            fleet.hosts[index].as_mut().unwrap().started = -UPTIME;
        }
        fleet.run_until(0.0);
        fleet
    }

    /// Starts a host, or restarts it with nothing kept. Its clock is up to 1,000 s and 0.02% off.
    pub fn start(&mut self, index: usize, limit: Limit) {
        let (offset, speed) = (10_000.0 + 1000.0 * self.random.f64(), 1.0 + (self.random.f64() - 0.5) * 4e-4);
        let now = Ticks::from_secs_f64(offset + speed * self.now);
        let (machine, account) = (Machine::new(self.rules(), now), account("a", limit, now));
        let id = self.random.u64(..1 << 40) * self.hosts.len() as u64 + index as u64;
        self.hosts[index] = Some(Host {
            id,
            machine,
            account,
            offset,
            speed,
            started: self.now,
            waiting: Vec::new(),
            wake_at: f64::MIN,
        });
        self.step(index);
    }

    pub fn kill(&mut self, index: usize) {
        self.hosts[index] = None;
    }

    pub fn flush_redis(&mut self) {
        self.redis = Model::default();
    }

    pub fn states(&self) -> Vec<State> {
        self.hosts.iter().flatten().map(|host| host.machine.state()).collect()
    }

    /// Sends a request to the host `index`, or to the next one that is up.
    pub fn request(&mut self, at: f64, index: usize) {
        self.run_until(at);
        let index = (0..self.hosts.len())
            .map(|step| (index + step) % self.hosts.len())
            .find(|&index| self.hosts[index].is_some());
        self.handle(index.unwrap(), Event::Request);
    }

    /// Requests at random times for `seconds`, each to the host that `place` picks for its time.
    pub fn offer(&mut self, per_second: f64, seconds: f64, place: impl Fn(f64, &mut fastrand::Rng) -> usize) {
        let end = self.now + seconds;
        loop {
            let at = self.now - (1.0 - self.random.f64()).ln() / per_second;
            if at >= end {
                return self.run_until(end);
            }
            let index = place(at, &mut self.random);
            self.request(at, index);
        }
    }

    pub fn run_until(&mut self, end: f64) {
        while let Some(first) = self.events.first_entry().filter(|first| time_of(first.key().0) <= end) {
            let ((time, _), (id, event)) = first.remove_entry();
            self.now = self.now.max(time_of(time));
            self.deliver(id, event);
        }
        self.now = self.now.max(end);
    }

    fn deliver(&mut self, id: u64, event: Event) {
        let index = id as usize % self.hosts.len();
        if let Event::Arrival(batch) = event {
            let lost = [(); 2].map(|()| self.random.f64() < self.loss);
            let silent = self.outage.contains(&self.now);
            let levels = (!lost[0] && !silent).then(|| self.redis.sync(id, &batch, 1.8e9 + self.now));
            let delay = if silent { 1.0 } else { self.one_way() };
            self.schedule(self.now + delay, id, Event::Reply(batch.lane, levels.filter(|_| !lost[1])));
        } else if self.hosts[index].as_ref().is_some_and(|host| host.id == id) {
            self.handle(index, event);
        }
    }

    fn handle(&mut self, index: usize, event: Event) {
        let (rules, true_time) = (self.rules(), self.now);
        let host = self.hosts[index].as_mut().unwrap();
        let now = host.clock(true_time);
        match event {
            Event::Request => {
                let rationed = matches!(host.machine.state(), State::Connected | State::Starting);
                let uptime = Ticks::from_secs_f64(true_time - host.started);
                let mut outcome = host.decide(rationed, now);
                if outcome.is_none() && protocol::prime(&host.account, &rules, uptime) {
                    outcome = host.decide(rationed, now);
                }
                match outcome {
                    Some(outcome) => self.requests.push(Request {
                        arrived: true_time,
                        decided: true_time,
                        admitted: outcome == Outcome::Admitted,
                    }),
                    None => {
                        let ticket = Ticket::default();
                        host.machine.notice(
                            Arc::clone(&host.account),
                            Notice::Waiting(1, ticket.clone()),
                            now,
                        );
                        host.waiting.push((true_time, ticket));
                    }
                }
            }
            Event::Reply(lane, Some(levels)) => host.machine.replied(lane, &levels, now),
            Event::Reply(lane, None) => host.machine.failed(lane, now),
            Event::Wake | Event::Arrival(_) => {}
        }
        self.step(index);
    }

    /// What the workers and the shell do after anything has happened.
    fn step(&mut self, index: usize) {
        let (hosts, true_time) = (self.rules().hosts, self.now);
        let host = self.hosts[index].as_mut().unwrap();
        let (id, now) = (host.id, host.clock(true_time));
        host.machine.set_hosts(hosts, std::slice::from_ref(host.account.bucket));
        let is_over = |(arrived, ticket): &mut (f64, Ticket)| {
            ticket.is_gone() || true_time - *arrived >= MAX_WAIT - 1e-6
        };
        for (arrived, ticket) in host.waiting.extract_if(.., is_over).collect::<Vec<_>>() {
            let outcome = ticket.0.get().map(|verdict| verdict.outcome).or_else(|| host.decide(false, now));
            self.requests.push(Request {
                arrived,
                decided: true_time,
                admitted: outcome == Some(Outcome::Admitted),
            });
        }
        let batches: Vec<_> = std::iter::from_fn(|| host.machine.poll(now)).collect();
        let wake_at = true_time + (host.machine.wake_at(now) - now).as_secs_f64() / host.speed + 1e-7;
        let wake_at = host.waiting.first().map_or(wake_at, |(arrived, _)| wake_at.min(arrived + MAX_WAIT));
        if host.wake_at <= true_time + 1e-8 || wake_at < host.wake_at - 1e-6 {
            host.wake_at = wake_at;
            self.schedule(wake_at, id, Event::Wake);
        }
        for batch in batches {
            self.reports += batch.reports.len();
            let arrival = true_time + self.one_way();
            self.schedule(arrival, id, Event::Arrival(batch));
        }
    }

    fn schedule(&mut self, at: f64, host: u64, event: Event) {
        self.scheduled += 1;
        self.events.insert((((at + 10.0) * 1e9) as u64, self.scheduled), (host, event));
    }

    fn one_way(&mut self) -> f64 {
        self.delay.start + self.random.f64() * (self.delay.end - self.delay.start)
    }

    fn rules(&self) -> Rules {
        let hosts = self.hosts.iter().flatten().count().max(1) as u32;
        Rules { interval: Ticks::from_secs_f64(INTERVAL), max_wait: Ticks::from_secs_f64(MAX_WAIT), hosts }
    }
}

impl Host {
    fn clock(&self, true_time: f64) -> Ticks {
        Ticks::from_secs_f64(self.offset + self.speed * true_time)
    }

    /// `None` if the allowance is gone.
    fn decide(&mut self, rationed: bool, now: Ticks) -> Option<Outcome> {
        let charge = Charge { cost: 1, priority: Priority::Normal };
        let outcome = match decide(
            self.account.bucket,
            self.account.id.generation,
            charge,
            Conditions { rationed, ..Conditions::calm(now) },
        ) {
            Err(Undecided::NoAllowance) => return None,
            verdict => verdict.unwrap().outcome,
        };
        if let Some(urgency) = protocol::count(&self.account, 1, outcome) {
            self.machine.notice(Arc::clone(&self.account), Notice::Used(urgency), now);
        }
        Some(outcome)
    }
}

fn time_of(key: u64) -> f64 {
    key as f64 / 1e9 - 10.0
}
