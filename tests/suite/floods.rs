//! Holds.

use std::time::{Duration, Instant};

use limiter_core::units::Ticks;
use limiter_daemon::clock;
use limiter_tests::client::{bearer, head};
use limiter_tests::packet::{ACK, FIN, Packet, RST, SYN};
use limiter_tests::process::Process;
use limiter_tests::{Agent, Client, Lab, certificates, http2, policy, wait_for};

use crate::packets::{on_both_hooks, request};

/// A refusal budget that is gone after five.
const TIGHT: &str = "[holds]\nrefusal_rate = \"1/h\"\nrefusal_burst = 5\n";

fn held(agent: &Agent) -> f64 {
    agent.metric("limiter_held_packets_total", &[])
}

/// Sends until a request has been held, and returns its status and how long it took.
fn until_held(agent: &Agent, client: &mut Client, tenant: &str) -> (u16, Duration) {
    let (before, mut last) = (held(agent), (0, Duration::ZERO));
    wait_for("a hold", || {
        let started = Instant::now();
        last = (client.get("/", tenant).status, started.elapsed());
        held(agent) > before
    });
    last
}

#[test]
fn a_thousand_refusals_are_answered_at_once_and_then_a_flood_is_held() {
    let lab = Lab::new();
    let other = "[[routes]]\nmatch = \"/other\"\nclass = \"other\"\n[holds]\nrefusal_rate = \"1/s\"";
    let agent = lab.agent(&(policy(r#"rate = "1/day""#, &["a", "b"]) + other));
    let mut client = agent.client();
    assert_eq!((client.passes(1001, "/", "a"), held(&agent)), (1, 0.0));
    let (status, took) = until_held(&agent, &mut client, "a");
    assert!(status == 429 && took >= Duration::from_millis(900), "{status} {took:?}");
    println!("a held request was answered after {took:?}");

    let before = held(&agent);
    assert_eq!([agent.get("/other", "a").status, agent.get("/", "b").status], [200, 200]);
    assert_eq!(held(&agent), before);
    wait_for("the log", || {
        ["a hold has started", "a hold has ended"].iter().all(|line| agent.process.log().contains(line))
    });
}

#[test]
fn a_held_request_is_served_when_its_quota_allows_and_charged_once() {
    let lab = Lab::new();
    let agent = lab.agent(&(policy(r#"rate = "1/s""#, &["a"]) + TIGHT));
    assert_eq!(until_held(&agent, &mut agent.client(), "a").0, 200);
    assert_eq!(agent.metric("limiter_decisions_total", &["admitted"]), lab.upstream.requests() as f64);
    assert!(agent.process.log().contains("a hold has started"));
}

#[test]
fn a_held_request_is_answered_when_the_agent_drains() {
    let lab = Lab::alone();
    let agent = lab.agent(&(policy(r#"rate = "1/day""#, &["a"]) + TIGHT));
    let mut client = agent.client();
    until_held(&agent, &mut client, "a");
    let before = held(&agent);
    client.send(head("GET", "/", &[&bearer("a")]));
    wait_for("the hold", || held(&agent) > before);
    agent.process.signal(nix::sys::signal::Signal::SIGTERM);
    assert_eq!(client.response().status, 429);
}

#[test]
fn http2_calls_that_each_obey_are_not_held() {
    let lab = Lab::new();
    let agent = lab.agent(&(policy(r#"rate = "1/day""#, &["a"]) + TIGHT));
    let mut client = agent.client();
    client.send(http2::opening());
    for call in 1..=200 {
        client.send(http2::get(call * 2 - 1, "/", "a"));
        wait_for("the decision", || agent.decided("proxy") == f64::from(call));
    }
    assert_eq!(held(&agent), 0.0);
}

#[test]
fn strangers_get_no_mark_on_an_http2_connection_that_carries_a_tenant() {
    let lab = Lab::new();
    let agent = lab.agent(&(policy(r#"rate = "1/day""#, &["a"]) + TIGHT + "[proxy]\nmax_streams = 10"));
    let (mut client, started) = (agent.client(), Instant::now());
    client.send(http2::opening());
    for call in (1..).take_while(|_| started.elapsed().as_secs() < 2) {
        client.send(http2::get(call * 2 - 1, "/", if call == 1 { "a" } else { "made-up" }));
        wait_for("the decision", || agent.decided("proxy") == f64::from(call));
        std::io::Read::read(&mut client.0, &mut [0; 1 << 16]).map(drop).unwrap();
    }
    assert_eq!(held(&agent), 0.0);
}

#[test]
fn a_client_that_obeys_is_never_held() {
    let lab = Lab::new();
    let agent = lab.agent(&(policy(r#"rate = "1/s""#, &["a"]) + TIGHT));
    let mut clients: Vec<_> = (0..300).map(|_| agent.client()).collect();
    let obey = |client: &mut Client| {
        for _ in 0..4 {
            let response = client.get("/", "a");
            let wait = response.header("retry-after").map_or(1, |seconds| seconds.parse().unwrap());
            std::thread::sleep(Duration::from_secs(wait));
        }
    };
    std::thread::scope(|scope| clients.iter_mut().for_each(|client| drop(scope.spawn(|| obey(client)))));
    assert_eq!(held(&agent), 0.0);
}

#[test]
fn balancers_are_spared_and_holds_can_be_turned_off() {
    let lab = Lab::new();
    for (rest, shares) in
        [("[identity]\ntrusted_proxies = [\"127.0.0.1\"]", false), ("", true), ("enabled = false", false)]
    {
        let agent = lab.agent(&(policy(r#"rate = "1/day""#, &["a", "b"]) + TIGHT + rest));
        let mut shared = agent.client();
        shared.get("/", "a");
        shared.get("/", if shares { "b" } else { "a" });
        assert_eq!((agent.client().passes(200, "/", "a"), held(&agent)), (0, 0.0), "{rest}");
    }
}

#[test]
fn a_flooding_connections_request_in_another_class_passes() {
    let lab = Lab::new();
    let other = "[[routes]]\nmatch = \"/other\"\nclass = \"other\"\n";
    let agent = lab.agent(&(policy(r#"rate = "1/day""#, &["a"]) + other + TIGHT));
    let mut client = agent.client();
    (0..3).for_each(|_| _ = until_held(&agent, &mut client, "a"));
    let before = held(&agent);
    assert_eq!((client.get("/other", "a").status, held(&agent)), (200, before));
}

#[test]
fn made_up_tokens_pipelining_tls_and_http2_are_held_by_the_proxys_mark() {
    let lab = Lab::new();
    certificates::issue(&lab, "site");
    let config = policy(r#"rate = "1/day""#, &["a"]) + TIGHT;
    let plain = lab.agent(&config);
    assert!(
        [200, 429].contains(&until_held(&plain, &mut plain.client(), "made-up").0),
        "admitted five times a second, and still held"
    );

    let (mut client, before) = (plain.client(), held(&plain));
    wait_for("a pipelined flood to be held", || {
        client.send(head("GET", "/", &[&bearer("a")]).repeat(20));
        (0..20).for_each(|_| _ = client.response());
        held(&plain) > before
    });
    for flag in ["--h1", "--max-concurrent-streams=20"] {
        let secure = lab.agent(&(config.clone() + "[tls]\ncert = \"site.pem\"\nkey = \"site.key\""));
        let mut flood = std::process::Command::new("h2load");
        let _flood = Process::spawn(
            flood.args(["--duration=20", flag, "-H", &bearer("a"), &format!("https://{}/", secure.address)]),
            &lab.path("flood.log"),
        );
        wait_for("a TLS flood to be held", || held(&secure) > 0.0);
    }
    drop(client);
    wait_for("abandoned connections to go", || plain.metric("limiter_connections", &[]) == 0.0);
}

#[test]
fn an_endless_backlog_is_answered_a_little_at_a_time() {
    let lab = Lab::new();
    let agent = lab.agent(&(policy(r#"rate = "1/day""#, &["a"]) + TIGHT + "[proxy]\nmax_streams = 20"));
    let (mut client, started) = (agent.client(), Instant::now());
    client.send(head("GET", "/", &[&bearer("a")]).repeat(1000));
    assert!((0..170).map(|_| client.response().status).skip(1).all(|status| status == 429));
    // The first read takes 8 KiB, which is 140 of them.
    let refused = agent.metric("limiter_decisions_total", &["quota"]);
    assert!(refused <= 160.0 + 20.0 * started.elapsed().as_secs_f64(), "{refused}");
    drop(client);
    wait_for("the abandoned connection to go", || agent.metric("limiter_connections", &[]) == 0.0);
}

#[test]
fn new_connections_are_limited_only_on_request_and_only_for_the_flooding_address() {
    let lab = Lab::alone();
    for limit in [false, true] {
        let agent = lab.agent(
            &(policy(r#"rate = "1/day""#, &["a", "b"]) + &format!("[holds]\nlimit_connections = {limit}")),
        );
        let dropped = || agent.metric("limiter_dropped_syns_total", &[]);
        let is_limited = (0..30).any(|_| {
            (0..200).any(|_| (Instant::now(), agent.get("/", "a")).0.elapsed().as_millis() > 500)
                && dropped() > 0.0
        });
        let before = dropped();
        assert_eq!(Client::connect_from([127, 0, 0, 2].into(), agent.address).get("/", "b").status, 200);
        assert_eq!((is_limited, dropped()), (limit, before));
    }
}

#[test]
fn a_hold_drops_only_its_own_connections_data_while_the_daemon_lives() {
    on_both_hooks(|program, account| {
        let (mut packet, slot) = (request(1), program.kernel.bridge.slot(request(1).from));
        slot.begin().unwrap();
        slot.arm(packet.to.ip(), clock::now() + Ticks::from_secs(60), false);
        slot.end();
        assert!(
            !program.run(&packet.frame(), 1).dropped && program.collect(packet.from).is_some(),
            "a request that fits"
        );
        account.bucket.adjust(clock::now(), |_| 1000.0);
        packet.advance();
        let table = [
            ("one that does not", packet.clone(), true),
            ("anything after it", Packet { payload: vec![0; 9], ..packet.clone() }, true),
            ("a bare ACK", Packet { payload: Vec::new(), ..packet.clone() }, false),
            ("a FIN", Packet { flags: FIN | ACK, ..packet.clone() }, false),
            ("a reset", Packet { flags: RST, ..packet.clone() }, false),
            ("another connection", request(2), false),
            (
                "another server address",
                Packet { to: ([192, 0, 2, 3], packet.to.port()).into(), ..packet.clone() },
                false,
            ),
        ];
        for (name, packet, dropped) in table {
            assert_eq!(program.run(&packet.frame(), 1).dropped, dropped, "{name}");
        }
        assert_eq!(program.kernel.counts().held_packets, 2);
        program.kernel.tables.settings.heartbeat.store(0);
        assert!(!program.run_unattended(&packet.frame(), 1).dropped);
        program.run(&Packet { flags: SYN, payload: Vec::new(), ..packet.clone() }.frame(), 1);
        assert!(!program.run(&packet.frame(), 1).dropped, "a new connection from the same port");
    });
}

#[test]
fn a_mark_lapses_when_its_address_turns_out_to_be_a_balancer() {
    on_both_hooks(|program, _| {
        let (bridge, until) = (program.kernel.bridge, clock::now() + Ticks::from_secs(60));
        let [first, second] = [1, 2].map(|port| {
            let (packet, slot) =
                (Packet { payload: vec![0; 9], ..request(port) }, bridge.slot(request(port).from));
            slot.begin().unwrap();
            slot.arm(packet.to.ip(), until, true);
            slot.end();
            packet
        });
        assert!(program.run(&first.frame(), 1).dropped);
        bridge.peer(second.from.ip()).take_for_balancer(until);
        assert!(!program.run(&second.frame(), 1).dropped);
    });
}
