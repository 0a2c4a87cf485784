//! Building the kernel program, and checking the committed object against its source.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::tools;

const COMMITTED: &str = "limiter-daemon/src/kernel/limiter.bpf.o";

/// Rebuilds the committed object.
pub fn update(sh: &Shell) -> Result<()> {
    sh.copy_file(build(sh)?, COMMITTED)?;
    eprintln!("wrote {COMMITTED}");
    Ok(())
}

/// Fails unless the committed object has the instructions and maps that its source gives.
pub fn verify(sh: &Shell) -> Result<()> {
    let built = build(sh)?;
    ensure!(
        essence(sh, &built)? == essence(sh, Path::new(COMMITTED))?,
        "{COMMITTED} does not match its source; run `cargo xtask build-ebpf` and commit it"
    );
    eprintln!("{COMMITTED} matches its source");
    Ok(())
}

pub fn clippy(sh: &Shell) -> Result<()> {
    cargo(sh, "clippy", &["--", "--deny", "warnings"])
}

fn build(sh: &Shell) -> Result<PathBuf> {
    cargo(sh, "build", &[])?;
    let folder = sh.current_dir().join("target/ebpf/bpfel-unknown-none/release");
    let (full, stripped) = (folder.join("liblimiter_ebpf.so"), folder.join("limiter.bpf.o"));
    // BTF stays; DWARF is ten times the size of the rest.
    let objcopy = rust_objcopy(sh)?;
    cmd!(sh, "{objcopy} --strip-debug {full} {stripped}").quiet().run()?;
    Ok(stripped)
}

fn rust_objcopy(sh: &Shell) -> Result<PathBuf> {
    Ok(PathBuf::from(cmd!(sh, "rustc --print target-libdir").quiet().read()?).join("../bin/rust-objcopy"))
}

fn cargo(sh: &Shell, verb: &str, extra: &[&str]) -> Result<()> {
    let root = sh.current_dir();
    let source = tools::rust_source(sh)?;
    let mut flags = vec![
        format!("-Clinker={}", tools::bpf_linker(sh)?.display()),
        "-Ctarget-cpu=v3".into(),
        "-Cdebuginfo=2".into(),
        "-Clink-arg=--btf".into(),
        "--cfg=bpf_target_arch=\"x86_64\"".into(),
    ];
    // BTF records file names, and the object must not depend on where it was built.
    for (from, to) in [(root.clone(), "limiter"), (source.clone(), "rust"), (registry(sh)?, "crates")] {
        flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    }
    cmd!(sh, "cargo {verb} --quiet --release --manifest-path limiter-ebpf/Cargo.toml")
        .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core", "--target-dir", "target/ebpf"])
        .args(extra)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", source)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .quiet()
        .run()?;
    Ok(())
}

/// The folder that holds the sources of the program's dependencies.
fn registry(sh: &Shell) -> Result<PathBuf> {
    let metadata =
        cmd!(sh, "cargo metadata --quiet --format-version 1 --manifest-path limiter-ebpf/Cargo.toml");
    let metadata: serde_json::Value = serde_json::from_str(&metadata.quiet().read()?)?;
    let aya =
        metadata["packages"].as_array().into_iter().flatten().find(|package| package["name"] == "aya-ebpf");
    let manifest =
        aya.and_then(|package| package["manifest_path"].as_str()).context("aya-ebpf is not a dependency")?;
    Ok(Path::new(manifest).ancestors().nth(2).context("aya-ebpf is not in a registry")?.into())
}

/// An object's instructions and map layouts. The whole file would not do: symbol names change with
/// the place of the build.
fn essence(sh: &Shell, path: &Path) -> Result<impl PartialEq + use<>> {
    let object = aya_obj::Object::parse(&sh.read_binary_file(path)?)?;
    let mut functions: Vec<_> =
        object.functions.values().map(|function| format!("{:?}", function.instructions)).collect();
    functions.sort();
    let layout = |map: &aya_obj::Map| {
        [map.map_type(), map.key_size(), map.value_size(), map.max_entries(), map.map_flags()]
    };
    Ok((
        functions,
        object.maps.iter().map(|(name, map)| (name.clone(), layout(map))).collect::<BTreeMap<_, _>>(),
    ))
}
