//! Closed-loop load from wrk.

use std::process::Command;

use limiter_tests::process::output;

use crate::rig::{self, Rig};

pub struct Load {
    pub requests: f64,
    pub refused: f64,
    pub seconds: f64,
    /// In microseconds.
    pub p99: f64,
    pub slowest: f64,
    /// On the gateway's core, in seconds.
    pub cpu: f64,
}

impl Load {
    pub fn micros_each(&self) -> f64 {
        self.cpu * 1e6 / self.requests
    }

    pub fn per_second(&self) -> f64 {
        self.requests / self.seconds
    }
}

const REPORT: &str = r#"
done = function(summary, latency)
  io.write(string.format("\n%d %d %d %d %d", summary.requests, summary.errors.status, summary.duration, latency:percentile(99), latency.max))
end"#;

/// 64 connections to `url`. `script` is wrk's Lua, and sets the request.
pub fn run(rig: &Rig, url: &str, script: &str, seconds: u64) -> Load {
    let script = rig.lab.write("wrk.lua", format!("{script}\n{REPORT}"));
    let mut command = Command::new("wrk");
    command
        .args([
            "--threads",
            "1",
            "--connections",
            "64",
            "--duration",
            &format!("{seconds}s"),
            "--timeout",
            "60s",
            "--script",
        ])
        .arg(script)
        .arg(url);
    let remote = &rig.remote;
    let (text, cpu) = rig::gateway_cpu(|| remote.run(|| output(&mut command)));
    let figures: Vec<f64> =
        text.lines().last().unwrap().split(' ').map(|figure| figure.parse().unwrap()).collect();
    Load {
        requests: figures[0],
        refused: figures[1],
        seconds: figures[2] / 1e6,
        p99: figures[3],
        slowest: figures[4],
        cpu,
    }
}

/// The script for requests with this key.
pub fn with_key(key: &str) -> String {
    format!(
        r#"wrk.headers["Authorization"] = "Bearer {key}"; wrk.headers["User-Agent"] = "bench/1.0"; wrk.headers["Accept"] = "*/*""#
    )
}
