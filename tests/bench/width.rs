//! Many tenants and routes: throughput, start, reload, memory and the commands.

use std::io::{BufWriter, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use limiter_daemon::policy::KeyDigest;
use limiter_tests::process::output;
use limiter_tests::{Agent, wait_for};

use crate::rig::{self, GATEWAY, Rig, UPSTREAM};
use crate::table::{self, in_turn, spread, time_and_memory};
use crate::wrk::{self, Load};
use crate::{Options, peers};

/// Lua for a number below `n`. Zipf's exponent is 1.
const UNIFORM: &str = "math.floor(math.random() * n)";
const ZIPF: &str = "math.floor((n + 1) ^ math.random()) - 1";

#[derive(Clone, Copy)]
struct Size {
    tenants: u32,
    routes: u32,
    workers: u32,
}

const SMALL: Size = Size { tenants: 1, routes: 5, workers: 1 };

pub fn run(options: &Options) {
    let rig = Rig::new();
    let redis = peers::redis(&rig);
    let fleet = redis.default_section();
    let turn = |agent: &Agent, size, choice| load(&rig, agent, size, choice, options.seconds);
    let small = start(&rig, SMALL, &fleet);
    table::heading("Width", &["", "requests a second", "% of one tenant's", "µs each", "of which Redis"]);
    let row = |name: String, (agent, size): (&Agent, Size), choice, (baseline, small): (&Agent, Size)| {
        turn(agent, size, choice);
        let pair = [(baseline, small), (agent, size)];
        let turns = in_turn(&pair, options.rounds, |&(agent, size)| {
            let before = redis.process.cpu();
            let load = turn(agent, size, choice);
            [load.per_second(), load.micros_each(), (redis.process.cpu() - before) * 1e6 / load.requests]
        });
        let own = |at: usize, decimals| spread(turns[1].iter().map(|turn| turn[at]), decimals);
        let kept = spread(turns[0].iter().zip(&turns[1]).map(|(one, many)| 100.0 * many[0] / one[0]), 0);
        let micros = if size.workers == 1 { [own(1, 1), own(2, 1)] } else { ["–".into(), "–".into()] };
        table::row(&name, [own(0, 0), kept].into_iter().chain(micros));
    };
    let routed = Size { routes: 2000, ..SMALL };
    row("1 tenant, 2,000 routes".into(), (&start(&rig, routed, &fleet), routed), UNIFORM, (&small, SMALL));
    for (name, tenants) in [("10,000", 10_000), ("100,000", 100_000), ("1,000,000", 1_000_000)] {
        let size = Size { tenants, ..SMALL };
        let agent = start(&rig, size, &fleet);
        for (how, choice) in [("Zipf", ZIPF), ("uniform", UNIFORM)] {
            row(format!("{name} tenants, {how}"), (&agent, size), choice, (&small, SMALL));
        }
    }
    let hot = Size { workers: 2, ..SMALL };
    let spread_out = Size { tenants: 64, ..hot };
    let [one, many] = [hot, spread_out].map(|size| start(&rig, size, &fleet));
    row(
        "a worker on each core: 64 tenants, against one hot bucket".into(),
        (&many, spread_out),
        UNIFORM,
        (&one, hot),
    );
}

/// Start, memory, reload and the commands, at the smallest and the largest size.
pub fn scale(options: &Options) {
    let rig = Rig::new();
    let redis = peers::redis(&rig);
    let fleet = redis.default_section();
    let columns = [SMALL, Size { tenants: 1_000_000, routes: 2000, workers: 1 }].map(|size| {
        let mut agent = start(&rig, size, &fleet);
        agent.process.end(nix::sys::signal::Signal::SIGTERM);
        let started = Instant::now();
        rig::on_gateway(|| agent.revive());
        let startup = started.elapsed().as_secs_f64();
        let megabytes = |field| format!("{:.0}", memory(&agent, field) as f64 / 1e6);
        let rest = || std::thread::sleep(Duration::from_secs(5));
        rest();
        let (before, idle) = (agent.process.cpu(), megabytes("VmRSS"));
        rest();
        let idle_cpu = (agent.process.cpu() - before) / 5.0 * 100.0;
        let calm = load(&rig, &agent, size, UNIFORM, 5 * options.seconds);
        let loaded = megabytes("VmRSS");
        let mut reload = agent.command(&["reload"]);
        let (reloading, (reload, peak)) = std::thread::scope(|scope| {
            let reload = scope.spawn(|| {
                std::thread::sleep(Duration::from_secs(1));
                (time_and_memory(&mut reload).0, megabytes("VmHWM"))
            });
            (load(&rig, &agent, size, UNIFORM, 5 * options.seconds), reload.join().unwrap())
        });
        rest();
        let command = |words: &[&str]| format!("{:.2}", time_and_memory(&mut agent.command(words)).0);
        let slowest = |load: &Load| format!("{:.0}", load.slowest / 1e3);
        wait_for("Redis", || agent.status()["redis"]["state"] == "connected");
        [
            ("start, s", format!("{startup:.2}")),
            ("idle, % of a core", format!("{idle_cpu:.2}")),
            ("MB idle", idle),
            ("MB under uniform load", loaded),
            ("MB at the peak of a reload", peak),
            ("MB after it", megabytes("VmRSS")),
            ("reload under full load, s", format!("{reload:.2}")),
            ("slowest request without a reload, ms", slowest(&calm)),
            ("slowest request with one, ms", slowest(&reloading)),
            ("`check`, s", command(&["check"])),
            ("`status`, s", command(&["status"])),
            ("`top --json`, s, of which one is its sample", command(&["top", "--json"])),
        ]
    });
    table::heading("Scale", &["", "1 tenant, 5 routes", "1,000,000 tenants, 2,000 routes"]);
    let [small, large] = columns;
    for ((name, small), (_, large)) in small.into_iter().zip(large) {
        table::row(name, [small, large]);
    }
}

/// Its limit is one that a single tenant does not reach.
fn start(rig: &Rig, size: Size, fleet: &str) -> Agent {
    let name = format!("policy-{}.toml", rig.lab.port());
    let mut file = BufWriter::new(std::fs::File::create(rig.lab.path(&name)).unwrap());
    for route in 0..size.routes {
        writeln!(file, "[[routes]]\nmatch = \"GET /v1/things-{route}/{{id}}\"\n").unwrap();
    }
    for tenant in 0..size.tenants {
        let key = KeyDigest::of(format!("key-{tenant}").as_bytes());
        writeln!(file, "[tenants.customer-{tenant}]\nplan = \"p\"\nkeys = [\"{key}\"]\n").unwrap();
    }
    file.flush().unwrap();
    let config = format!(
        "upstream = \"http://{UPSTREAM}\"\nworkers = {}\ninclude = [\"{name}\"]\n\
         plans.p.limits.default = {{ rate = \"100000/s\", burst = 200000 }}\n{fleet}",
        size.workers
    );
    let agent = rig::on_gateway(|| rig.lab.agent(&config));
    if size.workers > 1 {
        output(Command::new("taskset").args(["--all-tasks", "--pid", "3", &agent.process.id().to_string()]));
    }
    agent
}

fn load(rig: &Rig, agent: &Agent, size: Size, choice: &str, seconds: u64) -> Load {
    let script = format!(
        r#"local function choose(n) return {choice} end
           math.randomseed({})
           request = function()
             return "GET /v1/things-" .. choose({}) .. "/7 HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer key-" .. choose({}) .. "\r\n\r\n"
           end"#,
        fastrand::u32(..),
        size.routes,
        size.tenants
    );
    let load = wrk::run(rig, &format!("http://{GATEWAY}:{}/", agent.address.port()), &script, seconds);
    assert_eq!(load.refused, 0.0);
    load
}

/// A `field` of the process's status, with its BPF maps counted whole and once.
fn memory(agent: &Agent, field: &str) -> u64 {
    let regions = std::fs::read_to_string(format!("/proc/{}/smaps", agent.process.id())).unwrap();
    let resident = |region: &str| region.split("Rss:").nth(1)?.split_whitespace().next()?.parse::<u64>().ok();
    let mapped: u64 = regions.split("bpf-map").skip(1).filter_map(resident).sum();
    agent.process.memory(field) - mapped * 1024 + maps(agent)
}

fn maps(agent: &Agent) -> u64 {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", agent.process.id())).unwrap();
    let infos = descriptors.filter_map(|entry| std::fs::read_to_string(entry.ok()?.path()).ok());
    let field =
        |info: &str, name| info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
    let by_id: std::collections::HashMap<_, _> =
        infos.filter_map(|info| field(&info, "map_id:").zip(field(&info, "memlock:"))).collect();
    by_id.values().sum()
}
