//! Coverage-guided fuzzing, with libFuzzer on stable Rust.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::tools;

const CASES: &str = "tests/fuzz/cases";
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
                        -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
                        -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";

/// An input that breaks a check is written to its folder of cases, where the tests replay it.
pub fn run(sh: &Shell, parsers: &[String], seconds: u32) -> Result<()> {
    tools::debian(sh, &["g++"])?;
    // Naming the target keeps the flags from build scripts.
    let host = cmd!(sh, "rustc --print host-tuple").quiet().read()?;
    cmd!(sh, "cargo build --locked --package limiter-tests --example fuzz --features fuzz --target {host}")
        .env("RUSTFLAGS", COVERAGE)
        .run()?;
    for cases in sh.read_dir(CASES)? {
        let name =
            cases.file_name().and_then(|name| name.to_str()).context("a folder of cases has no name")?;
        if parsers.is_empty() || parsers.iter().any(|parser| parser == name) {
            tools::as_root(sh, &format!("target/{host}/debug/examples/fuzz"))
                .env("CHECK", name)
                .args([
                    format!("-max_total_time={seconds}"),
                    format!("-artifact_prefix={}/", cases.display()),
                ])
                .args(["-timeout=5", "-verbosity=0", "-print_funcs=0", "-print_final_stats=1"])
                .args([&sh.create_dir(format!("target/fuzz/{name}"))?, &cases])
                .run()?;
        }
    }
    Ok(())
}
