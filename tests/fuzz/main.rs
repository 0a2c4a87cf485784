//! libFuzzer's entry point. `CHECK` names one of [`CHECKS`].
#![no_main]

use std::sync::LazyLock;

use limiter_tests::parsers::{CHECKS, Check};

static CHECK: LazyLock<Check> = LazyLock::new(|| {
    let wanted = std::env::var("CHECK").expect("run `cargo xtask fuzz`");
    CHECKS.iter().find(|(name, _)| *name == wanted).expect("there is a check for each folder of cases").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
