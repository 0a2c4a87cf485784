//! The commands that need no running agent.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const CONFIG: &str = r#"listen = "127.0.0.1:8080"
upstream = "http://127.0.0.1:9000"
routes = [{ match = "POST /pay", class = "write", cost = 5, priority = "critical" }, { match = "/up", exempt = true }]
plans.pro = { max_priority = "high", limits.default.rate = "10/s", limits.write = { rate = "500/s", burst = 1000 } }
tenants.acme.plan = "pro"
"#;

/// The exit code, standard output and standard error. `input` is on standard input.
fn limiter(arguments: &str, input: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_limiter"));
    command.args(arguments.split(' ')).args(["--config", "/dev/stdin"]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn report(arguments: &str, input: &str) -> Value {
    serde_json::from_str(&limiter(&format!("{arguments} --json"), input).1).unwrap()
}

#[test]
fn check_accepts_a_valid_file_and_exits_2_on_a_faulty_one() {
    assert_eq!((limiter("check", CONFIG).0, &report("check", CONFIG)["tenants"]), (0, &json!(1)));
    let faulty = CONFIG.replace("\"pro\"", "\"por\"");
    for command in ["check", "run"] {
        let (code, _, error) = limiter(command, &faulty);
        assert_eq!(
            (code, &*error),
            (2, "error: /dev/stdin:5: there is no plan \"por\"\n  fix: did you mean `pro`?\n")
        );
    }
    assert_eq!(report("check", &faulty)["line"], 5);
}

#[test]
fn explain_gives_requests_as_well_as_units() {
    let (_, text, _) = limiter("explain --tenant acme post /pay/?x=1", CONFIG);
    for part in [
        "POST /pay",
        "high (the route's is critical",
        "500/s with a burst of 1000",
        "plans.pro.limits.write",
        "100 a second sustained, and 200 at once",
    ] {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
    assert_eq!(report("explain GET /up", CONFIG)["exempt"], true);
    assert_eq!(report("explain GET /x", CONFIG)["source"], "the built-in anonymous plan");
    let (code, _, error) = limiter("explain --tenant acne GET /", CONFIG);
    assert!(code == 2 && error.contains("did you mean `acme`?"));
}

#[test]
fn a_new_key_hashes_to_its_digest() {
    let new = report("key new", "");
    assert_ne!(new, report("key new", ""));
    assert_eq!(report("key hash", &format!("{}\r\n", new["key"].as_str().unwrap()))["digest"], new["digest"]);
    assert_eq!(
        limiter("key hash", "secret").1,
        "sha256:2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b\n"
    );
    assert_eq!([limiter("key hash", "\n").0, limiter("key hash", "Bearer secret").0], [2, 2]);
}
