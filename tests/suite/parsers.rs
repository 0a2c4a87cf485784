//! The fuzzer's seeds and findings.

use std::path::Path;

use limiter_tests::parsers::CHECKS;

#[test]
fn every_kept_case_passes_its_check() {
    for (name, check) in CHECKS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/cases").join(name);
        let cases: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(!cases.is_empty(), "{name}");
        for case in cases {
            println!("{}", case.display());
            check(&std::fs::read(case).unwrap());
        }
    }
}
