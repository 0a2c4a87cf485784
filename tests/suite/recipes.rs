//! The recipes in `packaging/recipes`, unchanged. Traefik and Caddy run with `cargo xtask recipes`.

use std::process::Command;

use limiter_tests::client::{bearer, head};
use limiter_tests::process::{Process, output};
use limiter_tests::{Agent, Client, Lab, Upstream, policy, wait_for};
use nix::sys::signal::Signal;

const RECIPES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/recipes");

/// The recipes' own ports: the gateway on 8000, the limiter on 8080 or 8081, and the API on 9000.
struct Site {
    agent: Agent,
    api: Upstream,
    _gateway: Process,
}

impl Site {
    fn new(lab: &Lab, gateway: &mut Command) -> Self {
        lab.port();
        let rest = "listen = \"127.0.0.1:8080\"\nupstream = \"http://127.0.0.1:9000\"\nforward_auth.listen = \"127.0.0.1:8081\"\nbackstop.signals = []\n\
                    routes = [{ match = \"POST /pay\", cost = 2 }, { match = \"/low\", priority = \"low\" }, { match = \"/free\", exempt = true }]\n";
        let (api, agent) = (
            Upstream::start(([127, 0, 0, 1], 9000).into()),
            lab.agent(&(rest.to_owned() + &policy(r#"rate = "5/day""#, &["a", "b"]))),
        );
        let _gateway = Process::spawn(gateway.env("HOME", lab.path("")), &lab.path("gateway.log"));
        wait_for("the gateway", || {
            std::net::TcpStream::connect("127.0.0.1:8000").is_ok() && client().get("/free", "a").status == 200
        });
        Self { agent, api, _gateway }
    }

    /// Leaves the agent dead.
    fn check(&mut self, headers_on_success: bool, status_without_agent: u16) {
        let pay = || {
            client()
                .send(
                    head("POST", "/pay", &[&bearer("a"), "X-Limiter-Tenant: b", "Content-Length: 2"]) + "hi",
                )
                .response()
        };
        for left in ["3", "1"] {
            let served = pay();
            assert_eq!(
                (&served.json()["headers"]["x-limiter-tenant"], &served.json()["length"]),
                (&"a".into(), &2.into())
            );
            assert_eq!(served.header("x-ratelimit-remaining"), headers_on_success.then_some(left));
        }
        let refused = pay();
        assert!(
            refused.status == 429 && refused.remaining() == 1 && refused.number("retry-after") > 17_000,
            "{refused:?}"
        );
        assert_eq!(
            (refused.header("content-type"), &refused.json()["status"]),
            (Some("application/problem+json"), &429.into())
        );
        assert_eq!(client().get("/?status=403", "b").status, 403);
        assert_ne!(
            client().request("GET", "/", &["X-Limiter-Tenant: b"]).json()["headers"]["x-limiter-tenant"],
            "b"
        );

        output(&mut self.agent.command(&[
            "brake",
            "set",
            "--keep",
            "1%",
            "--priority",
            "low",
            "--for",
            "1h",
            "--reason",
            "drill",
        ]));
        wait_for("the brake", || self.agent.status()["backstop"]["factors"]["low"] != 1.0);
        let shed = [(); 2].map(|()| client().get("/low", "b"));
        assert!(
            shed[1].status == 503 && shed[1].number("retry-after") <= 3 && shed[1].json()["status"] == 503,
            "{shed:?}"
        );

        // The agent dies with a POST in flight.
        let (before, mut pending) = (self.api.requests(), client());
        pending.send(head("POST", "/?sleep=500", &[&bearer("b"), "Content-Length: 0"]));
        wait_for("the POST", || self.api.requests() > before);
        self.agent.process.end(Signal::SIGKILL);
        pending.response();
        assert_eq!(self.api.requests(), before + 1);
        for _ in 0..5 {
            let unlimited = pay();
            assert!(
                unlimited.status == status_without_agent && !unlimited.text().contains("x-limiter-tenant"),
                "{unlimited:?}"
            );
        }
    }
}

fn client() -> Client {
    Client::connect(([127, 0, 0, 1], 8000).into())
}

#[test]
fn both_nginx_recipes_refuse_properly_and_fail_open() {
    for recipe in ["nginx-forward-auth.conf", "nginx-bypass.conf"] {
        let lab = Lab::new();
        let text = format!(
            "daemon off; master_process off; user root; pid {}; error_log stderr; events {{}} http {{ access_log off; include {RECIPES}/{recipe}; }}",
            lab.path("pid").display()
        );
        Site::new(&lab, Command::new("nginx").arg("-c").arg(lab.write("nginx.conf", text))).check(true, 200);
    }
}

#[test]
#[ignore = "needs Traefik and Caddy from conda-forge: run `cargo xtask recipes`"]
fn the_traefik_and_caddy_recipes_refuse_properly() {
    {
        let lab = Lab::new();
        let flags = [
            "--entrypoints.web.address=:8000",
            "--global.checknewversion=false",
            &format!("--providers.file.filename={RECIPES}/traefik.yml"),
        ];
        Site::new(&lab, Command::new("traefik").args(flags)).check(false, 500);
    }
    let lab = Lab::new();
    Site::new(&lab, Command::new("caddy").args(["run", "--config", &format!("{RECIPES}/Caddyfile")]))
        .check(true, 200);
}

#[test]
fn forward_auth_can_run_alone() {
    let lab = Lab::new();
    let config = lab.write(
        "alone.toml",
        "forward_auth.listen = \"127.0.0.1:8000\"\nadmin.socket = \"sock\"\n".to_owned()
            + &policy(r#"rate = "1/day""#, &["a"]),
    );
    let _agent = Process::spawn(
        Command::new(limiter_tests::agent::binary()).arg("run").arg("--config").arg(config),
        &lab.path("log"),
    );
    wait_for("the agent", || std::net::TcpStream::connect("127.0.0.1:8000").is_ok());
    let ask = |more: &str| {
        client()
            .request(
                "GET",
                "/",
                &[&bearer("a"), "X-Forwarded-Method: POST", "Content-Type: application/grpc", more],
            )
            .status
    };
    assert_eq!([ask("A: b"), ask("X-Forwarded-Uri: /a?q=<b>"), ask("X-Forwarded-Uri: /a")], [400, 200, 429]);
}
