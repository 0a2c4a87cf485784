//! The kernel program on real interfaces.

use std::time::Duration;

use limiter_tests::client::{bearer, head};
use limiter_tests::lab::GATEWAY;
use limiter_tests::process::shell;
use limiter_tests::{Agent, Client, Lab, Remote, policy, wait_for};

pub fn on_veth(mode: &str) -> String {
    format!("[kernel]\nmode = \"{mode}\"\ninterfaces = [\"gateway\"]\n")
}

#[test]
fn the_kernel_decides_keep_alive_requests_over_both_ip_versions() {
    let lab = Lab::new();
    let remote = lab.remote();
    for mode in ["xdp", "tc"] {
        let agent = lab.agent(&(policy(r#"rate = "300/day""#, &["a"]) + &on_veth(mode)));
        assert_eq!(agent.status()["kernel"]["mode"], mode);
        let passed = GATEWAY
            .map(|gateway| remote.client(gateway, agent.address.port()).passes(200, "/v1/orders/7", "a"));
        assert_eq!(passed, [200, 100]);
        assert!(agent.decided("kernel") >= 0.95 * 400.0, "{mode}: {}", agent.status());
        assert!(agent.metric("limiter_decisions_total", &["kernel", "quota"]) >= 95.0);
    }
}

#[test]
fn a_token_counts_wherever_it_lies_in_the_packet() {
    let lab = Lab::new();
    let remote = lab.remote();
    // Frames above a page reach XDP in several buffers.
    shell("ip link set gateway mtu 9000");
    remote.run(|| shell("ip link set remote mtu 9000"));
    for mode in ["xdp", "tc"] {
        let agent = lab.agent(
            &(policy(r#"rate = "5/day""#, &["100", "1400", "6000", "split", "jumbo"]) + &on_veth(mode)),
        );
        let mut client = remote.client(GATEWAY[0], agent.address.port());
        for offset in [100, 1400, 6000] {
            let headers = [format!("X-Padding: {}", "x".repeat(offset - 40)), bearer(&offset.to_string())];
            let passed =
                (0..10).filter(|_| client.request("GET", "/", &[&headers[0], &headers[1]]).status == 200);
            assert_eq!(passed.count(), 5, "{mode} {offset}");
        }
        let split = head("GET", "/", &[&bearer("split")]);
        let (first, second) = split.split_at(split.len() - 8);
        assert_eq!((0..10).filter(|_| client.send(first).send(second).response().status == 200).count(), 5);

        let before = agent.decided("kernel");
        let upload = head("POST", "/", &[&bearer("jumbo"), "Content-Length: 8000"]) + &"x".repeat(8000);
        assert_eq!((0..10).filter(|_| client.send(&upload).response().status == 200).count(), 5);
        assert!(agent.decided("kernel") >= before + 5.0, "{mode}");
    }
}

#[test]
fn one_traffic_mix_gets_the_same_answers_in_every_mode() {
    let lab = Lab::new();
    let remote = lab.remote();
    let routes = "[[routes]]\nmatch = \"POST /pay\"\nclass = \"write\"\ncost = 3\n[[routes]]\nmatch = \"/free\"\nexempt = true\n\
                  [plans.anonymous]\nlimits.default.rate = \"9/day\"\n";
    let run = |mode| {
        let agent = lab.agent(&(policy(r#"rate = "40/day""#, &["a", "b"]) + routes + &on_veth(mode)));
        let answers = mix(&remote, &agent);
        assert_eq!(agent.decided("kernel") > 20.0, mode != "off");
        answers
    };
    let expected = run("off");
    assert!([200, 429].iter().all(|status| expected.iter().any(|(own, _)| own == status)));
    for lossy in [false, true] {
        if lossy {
            // The input hook comes after the program, so that it sees segments which never arrive.
            let rule = "nft 'table inet loss { chain in { type filter hook input priority 0; iifname != lo meta l4proto tcp numgen random mod 100 < 5 drop; }; }'";
            shell(rule);
            remote.run(|| shell(rule));
        }
        for mode in ["xdp", "tc"] {
            assert_eq!(run(mode), expected, "{mode}, lossy: {lossy}");
        }
    }
}

/// Statuses and remaining units of a seeded mix of awkward requests.
fn mix(remote: &Remote, agent: &Agent) -> Vec<(u16, Option<String>)> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut clients = GATEWAY.map(|gateway| remote.client(gateway, agent.address.port()));
    let request = |random: &mut fastrand::Rng, extra: &str| {
        let (method, path) =
            [("GET", "/a"), ("GET", "/%61"), ("POST", "/pay"), ("GET", "/free"), ("GET", "/b")]
                [random.usize(..5)];
        head(method, path, &[&bearer(["a", "a", "b", "b", "nobody"][random.usize(..5)]), extra])
    };
    let pause = || std::thread::sleep(Duration::from_millis(2));
    let mut answers = Vec::new();
    for _ in 0..120 {
        let client: &mut Client = &mut clients[random.usize(..2)];
        let (plain, other) = (request(&mut random, "Accept: */*"), request(&mut random, "Accept: */*"));
        let (writes, responses) = match random.u8(..7) {
            0 => {
                let (first, second) = plain.split_at(random.usize(1..plain.len()));
                (vec![first.into(), second.into()], 1)
            }
            1 => (vec![plain + &other], 2),
            2 => (vec![plain, other], 2),
            3 => (vec![request(&mut random, &format!("Content-Length: {}", other.len())), other], 1),
            _ => (vec![plain], 1),
        };
        for (index, bytes) in writes.iter().enumerate() {
            if index > 0 {
                pause();
            }
            client.send(bytes);
        }
        for _ in 0..responses {
            let response = client.response();
            answers.push((response.status, response.header("x-ratelimit-remaining").map(str::to_owned)));
        }
    }
    answers
}

#[test]
fn a_ticket_whose_request_never_arrives_is_refunded() {
    let lab = Lab::new();
    let remote = lab.remote();
    let agent = lab.agent(&(policy(r#"rate = "5/day""#, &["a"]) + &on_veth("tc")));
    let mut lost = remote.client(GATEWAY[0], agent.address.port());
    lost.get("/", "a");
    shell("nft 'table inet loss { chain in { type filter hook input priority 0; iifname gateway drop; }; }'");
    lost.send(head("GET", "/", &[&bearer("a")]));
    wait_for("the refund", || agent.metric("limiter_kernel_refunds_total", &[]) == 1.0);
    assert_eq!(agent.client().passes(9, "/", "a"), 4);
}

#[test]
fn auto_takes_tc_on_virtual_interfaces_and_an_explicit_mode_must_work() {
    let lab = Lab::new();
    let _remote = lab.remote();
    let agent = lab.agent(&policy(r#"rate = "5/day""#, &[]));
    let kernel = &agent.status()["kernel"];
    assert_eq!((&kernel["mode"], kernel["interfaces"].as_array().unwrap().len()), (&"tc".into(), 2));

    std::fs::write(&agent.config, format!("listen = \"{}\"\nupstream = \"http://a\"\nkernel.mode = \"xdp\"\nadmin.socket = \"other\"\nplans.p.limits.default.rate = \"1/s\"", lab.address())).unwrap();
    let failed = agent.command(&["run"]).output().unwrap();
    assert_eq!(failed.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&failed.stderr).contains("cannot use XDP on lo"));
}
