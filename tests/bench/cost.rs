//! CPU per request.

use crate::rig::Rig;
use crate::table::{self, in_turn, spread};
use crate::wrk::{self, Load};
use crate::{Options, peers};

/// A held flood gets too few answers to time one.
const NO_HOLDS: &str = "holds.enabled = false";

pub fn run(options: &Options) {
    let rig = Rig::new();
    let redis = peers::redis(&rig);
    let fleet = redis.default_section();
    let contenders = [
        peers::limiter(&rig, "limiter with Redis", NO_HOLDS, &fleet),
        peers::limiter(&rig, "limiter, no Redis or kernel program", "kernel.mode = \"off\"", ""),
        peers::nginx_lua(&rig, redis.address.port()),
        peers::traefik(&rig, redis.address.port()),
        peers::nginx(&rig, ""),
        peers::haproxy(&rig, "HAProxy stick table", "deny deny_status 429", ""),
    ];
    let measure = |path, key| {
        in_turn(&contenders, options.rounds, |peer| {
            wrk::run(&rig, &peer.url(path), &wrk::with_key(key), options.seconds)
        })
    };
    let (admitted, refused) = (measure("/open/orders/7", "key-good"), measure("/tight/orders/7", "key-bad"));
    table::heading("CPU per request", &["", "µs per admitted request", "requests a second", "µs per 429"]);
    for ((contender, admitted), refused) in contenders.iter().zip(&admitted).zip(&refused) {
        assert!(admitted.iter().all(|load| load.refused == 0.0), "{} refused requests", contender.name);
        assert!(
            refused.iter().all(|load| load.refused > 0.99 * load.requests),
            "{} admitted a flood",
            contender.name
        );
        let cells = [
            (admitted, Load::micros_each as fn(&_) -> _, 1),
            (admitted, Load::per_second, 0),
            (refused, Load::micros_each, 1),
        ];
        table::row(
            &contender.name,
            cells.map(|(loads, figure, decimals)| spread(loads.iter().map(figure), decimals)),
        );
    }
    if let Some(path) = &options.chart {
        let median = |index: usize| {
            (&*contenders[index].name, table::quantile(admitted[index].iter().map(Load::micros_each), 0.5))
        };
        let title = "CPU per admitted request, at full load (less is better)";
        std::fs::write(path, crate::chart::bars(title, &[0, 5, 4, 2, 3].map(median))).unwrap();
    }
    let agent = contenders[0].agent.as_ref().unwrap();
    println!(
        "\nThe kernel decided {:.1}% of limiter's requests.",
        100.0 * agent.decided("kernel") / (agent.decided("kernel") + agent.decided("proxy"))
    );
}
