//! A fault in the configuration, with its place and its fix.

use std::fmt;
use std::path::PathBuf;

/// It never quotes a line of the file, which could hold a key or a password.
#[derive(Debug)]
pub struct Problem {
    pub path: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
    pub fix: String,
}

/// Separates cause and fix in an error that has to pass through serde as one string.
pub(super) const FIX: &str = "\n  fix: ";

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        write!(f, ": {}{FIX}{}", self.cause, self.fix)
    }
}

impl std::error::Error for Problem {}

/// Splits a message of toml's or serde's into a cause and a fix.
pub(super) fn explain(message: &str) -> (String, String) {
    if let Some((cause, fix)) = message.split_once(FIX) {
        return (cause.into(), fix.into());
    }
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field") || message.starts_with("unknown variant") {
        let kind = if message.starts_with("unknown field") { "key" } else { "value" };
        let name = quoted.next().unwrap_or_default();
        return (format!("unknown {kind} `{name}`"), choose(name, quoted));
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return (format!("the key {key} is missing"), "add it to this table".into());
    }
    if message.starts_with("cannot extend") {
        return (
            "this table was closed by its inline form".into(),
            "move these keys between its { braces }".into(),
        );
    }
    if message.starts_with("duplicate key") {
        return ("this key or table is defined twice".into(), "merge the two".into());
    }
    match message.split_once(", expected ") {
        Some((found, expected))
            if message.starts_with("invalid type") || message.starts_with("invalid value") =>
        {
            let found = found.split('"').next().unwrap_or_default().trim_end();
            (
                found.replace("map", "table").replace("sequence", "list"),
                format!("write {}", plain_words(expected)),
            )
        }
        _ => (
            message.trim_end().into(),
            r#"correct the TOML here or just above; close each bracket, and use straight "quotes""#.into(),
        ),
    }
}

/// Suggests the closest of `known`, or lists them.
pub fn choose<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let (mut known, name): (Vec<_>, _) = (known.into_iter().collect(), name.to_lowercase());
    match known.iter().map(|&other| (strsim::osa_distance(&name, other), other)).min() {
        Some((distance, closest)) if distance <= 1 + name.len() / 4 => format!("did you mean `{closest}`?"),
        None => "remove it".into(),
        Some(_) if known.len() > 30 => "check its spelling".into(),
        Some(_) => {
            known.sort_unstable();
            format!("use one of: {}", known.join(", "))
        }
    }
}

fn plain_words(expected: &str) -> &str {
    match expected {
        "a sequence" => "a list in [brackets]",
        "a boolean" => "true or false, without quotes",
        "a string" => "text in \"quotes\"",
        _ if expected.starts_with("a nonzero") => "a whole number above 0, without quotes",
        "u16" | "u32" | "u64" | "usize" => "a whole number, without quotes",
        _ if expected.starts_with("struct") || expected == "a map" => "a table, such as { key = value }",
        _ => expected,
    }
}
