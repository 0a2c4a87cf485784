//! CPU per request with TLS, HTTP/2, JWTs, large bodies and forward-auth.

use std::process::Command;

use limiter_tests::certificates;
use limiter_tests::jwt::{self, Issuer};
use limiter_tests::process::output;
use serde_json::json;

use crate::peers::{self, Contender};
use crate::rig::{self, GATEWAY, Rig};
use crate::table::{self, in_turn, spread};
use crate::{Options, wrk};

pub fn run(options: &Options) {
    let rig = Rig::new();
    certificates::issue(&rig.lab, "site");
    let issuer = Issuer::new(&rig.lab, "1");
    rig.lab.write("jwks.json", json!({ "keys": [issuer.jwk] }).to_string());
    let auth_port = rig.lab.port();
    let plain = [
        peers::limiter(
            &rig,
            "",
            &format!("forward_auth.listen = \"127.0.0.1:{auth_port}\""),
            &jwt::section("jwks.json"),
        ),
        peers::nginx(&rig, ""),
    ];
    let secure = [
        peers::limiter(&rig, "", "tls = { cert = \"site.pem\", key = \"site.key\" }", ""),
        peers::nginx(&rig, "ssl http2"),
    ];
    let asking = r#"location / { auth_request /_limiter; proxy_pass http://api; }
           location = /_limiter { proxy_pass http://limiter/nginx; proxy_set_header Connection ""; proxy_set_header X-Forwarded-Method $request_method; proxy_set_header X-Forwarded-Uri $request_uri; }"#;
    let asking = [peers::nginx_with(
        &rig,
        "",
        "",
        &format!(
            "upstream limiter {{ server 127.0.0.1:{auth_port}; keepalive 512; keepalive_requests 100000000; }}"
        ),
        "",
        asking,
    )];

    table::heading("Features, in µs of CPU per request", &["", "limiter", "nginx `limit_req`"]);
    let row = |name: &str, contenders: &[Contender], measure: &dyn Fn(&Contender) -> f64| {
        if !options.wants(name) {
            return;
        }
        let results = in_turn(contenders, options.rounds, measure);
        table::row(
            name,
            results.iter().map(|micros| spread(micros.iter().copied(), 1)).chain(["–".into()]).take(2),
        );
    };
    let with_wrk = |url: String, script: &str| {
        let load = wrk::run(&rig, &url, script, options.seconds);
        assert_eq!(load.refused, 0.0);
        load.micros_each()
    };
    let key = wrk::with_key("key-good");
    let https = |peer: &Contender| format!("https://{GATEWAY}:{}/open/", peer.port);
    row("TLS, HTTP/1.1", &secure, &|peer| with_wrk(https(peer), &key));
    row("TLS, HTTP/2", &secure, &|peer| {
        const REQUESTS: f64 = 50_000.0;
        let mut command = Command::new("h2load");
        command.args([
            "-n",
            &REQUESTS.to_string(),
            "-c",
            "8",
            "-m",
            "8",
            "-H",
            "authorization: Bearer key-good",
            &https(peer),
        ]);
        let remote = &rig.remote;
        let (report, cpu) = rig::gateway_cpu(|| remote.run(|| output(&mut command)));
        assert!(report.contains(&format!("{REQUESTS} 2xx")), "{report}");
        cpu * 1e6 / REQUESTS
    });
    let token = wrk::with_key(&issuer.token(json!({ "scope": "x".repeat(300) })));
    row("a 1 KB JWT (nginx does not verify it)", &plain, &|peer| with_wrk(peer.url("/open/"), &token));
    row("a 1 MiB response", &plain, &|peer| with_wrk(peer.url("/big"), &key));
    row("a new connection for each request", &plain, &|peer| {
        with_wrk(peer.url("/open/"), &format!("{key}; wrk.headers[\"Connection\"] = \"close\""))
    });
    row("nginx asking through forward-auth, both counted", &asking, &|peer| {
        with_wrk(peer.url("/open/"), &key)
    });
}
