//! SIGHUP.

use limiter_tests::{Lab, Upstream, policy, wait_for};

#[test]
fn a_hundred_reloads_refill_nothing_and_leak_nothing() {
    let lab = Lab::new();
    let config = policy(r#"rate = "5/day""#, &["a"]);
    let agent = lab.agent(&config);
    let mut client = agent.client();
    assert_eq!(client.passes(6, "/", "a"), 5);
    let descriptors = agent.process.descriptors();
    for _ in 0..100 {
        agent.reload(&config);
        assert_eq!(client.passes(2, "/", "a"), 0);
    }
    wait_for("the descriptors to be as few as before", || agent.process.descriptors() <= descriptors);
}

#[test]
fn new_figures_keep_what_was_spent() {
    let lab = Lab::new();
    let route = |class| format!("[[routes]]\nmatch = \"/{class}\"\nclass = \"{class}\"\n");
    let agent = lab.agent(&(policy(r#"rate = "5/day""#, &["a"]) + &route("x")));
    let mut client = agent.client();
    assert_eq!(client.passes(4, "/x", "a"), 4);
    agent.reload(&(policy(r#"rate = "3/day""#, &["a"]) + &route("w") + &route("x")));
    assert_eq!([client.passes(2, "/x", "a"), client.passes(4, "/w", "a")], [0, 3]);
    agent.reload(&(policy(r#"rate = "24/day", burst = 10"#, &["b", "a"]) + &route("x")));
    assert_eq!(client.passes(10, "/x", "a"), 6);
}

#[test]
fn a_revoked_key_stops_working_in_the_kernel_too() {
    let lab = Lab::new();
    let agent = lab.agent(&policy(r#"rate = "500/day""#, &["a"]));
    let mut client = agent.client();
    assert_eq!((client.passes(3, "/", "a"), agent.decided("kernel")), (3, 2.0));
    agent.reload(&(policy(r#"rate = "500/day""#, &[]) + "[tenants.a]\nplan = \"p\""));
    assert_eq!(client.get("/", "a").number("x-ratelimit-limit"), 20);
    assert_eq!(agent.status()["kernel"]["tickets"], 2);
}

#[test]
fn a_faulty_file_is_refused_and_the_old_policy_stays() {
    let lab = Lab::new();
    let agent = lab.agent(&policy(r#"rate = "5/day""#, &["a"]));
    agent.reload(&policy(r#"rate = "5/day", brust = 50"#, &["a"]));
    assert_eq!(agent.client().passes(9, "/", "a"), 5);
    let text = std::fs::read_to_string(&agent.config).unwrap();
    let line = 1 + text.lines().position(|line| line.contains("brust")).unwrap();
    let log = agent.process.log();
    assert!(
        log.contains(&format!(".toml:{line}: unknown key `brust`")) && log.contains("did you mean `burst`?"),
        "{log}"
    );
    assert_eq!(agent.metric("limiter_last_reload_failed", &[]), 1.0);
}

#[test]
fn a_new_upstream_gets_the_requests_of_open_connections() {
    let lab = Lab::new();
    let config = policy(r#"rate = "50/day""#, &["a"]);
    let (agent, other) = (lab.agent(&config), Upstream::start(lab.address()));
    let mut client = agent.client();
    client.get("/", "a");
    agent.reload(&format!("upstream = \"http://{}\"\nworkers = 3\n{config}", other.address));
    assert_eq!((client.passes(3, "/", "a"), other.requests()), (3, 3));
    assert!(agent.process.log().contains("changes to workers take effect at the next restart"));
}
