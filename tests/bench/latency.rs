//! Latency and CPU at fixed rates, well below saturation.

use std::time::Duration;

use limiter_tests::client::{bearer, head};
use limiter_tests::load::{Stream, offer, quantile};

use crate::rig::{self, GATEWAY, Rig};
use crate::table::{self, in_turn, spread};
use crate::{Options, peers};

pub fn run(options: &Options) {
    let rig = Rig::new();
    let redis = peers::redis(&rig);
    let fleet = redis.default_section();
    let contenders = [
        peers::limiter(&rig, "limiter with Redis", "", &fleet),
        peers::nginx_lua(&rig, redis.address.port()),
        peers::nginx(&rig, ""),
        peers::haproxy(&rig, "HAProxy stick table", "deny deny_status 429", ""),
    ];
    table::heading("At a fixed rate, in µs", &["requests a second", "", "median", "p99", "CPU per request"]);
    let (span, remote) = (Duration::from_secs(options.seconds), &rig.remote);
    for per_second in [1000.0, 10_000.0] {
        let results = in_turn(&contenders, options.rounds, |contender| {
            let target = [format!("{GATEWAY}:{}", contender.port).parse().unwrap()];
            let request = head("GET", "/open/orders/7", &[&bearer("good")]);
            let resting = rig::gateway_load(span / 2);
            let (samples, load) = std::thread::scope(|scope| {
                let load = scope.spawn(|| rig::gateway_load(span));
                let stream = || Stream::of(request, &target, per_second, 0.0..span.as_secs_f64());
                (remote.run(|| offer(vec![stream()], span)), load.join().unwrap())
            });
            assert!(samples.iter().all(|sample| sample.status == 200), "{} failed requests", contender.name);
            // The first requests open the connections.
            let latency = |at| {
                quantile(samples.iter().filter(|sample| sample.sent > 0.2).map(|sample| sample.latency), at)
            };
            [latency(0.5), latency(0.99), (load - resting) / per_second].map(|seconds| seconds * 1e6)
        });
        for (contender, turns) in contenders.iter().zip(results) {
            let cells = [0, 1, 2].map(|at| spread(turns.iter().map(|turn| turn[at]), 0));
            table::row(&per_second.to_string(), [contender.name.clone()].into_iter().chain(cells));
        }
    }
}
