//! `limiter key`.

use std::fmt;
use std::io::Read;

use anyhow::{Result, bail};
use clap::Subcommand;
use serde::Serialize;

use super::{Common, Usage};
use crate::policy::KeyDigest;

#[derive(Subcommand)]
pub enum Command {
    /// Make a key for the client, and its digest for the configuration
    New,
    /// Digest a key that is read from standard input
    Hash,
}

#[derive(Serialize)]
struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    digest: String,
}

pub fn run(command: &Command, common: &Common) -> Result<()> {
    let key = match command {
        Command::New => generate()?,
        Command::Hash => read()?,
    };
    let digest = KeyDigest::of(key.as_bytes()).to_string();
    common.print(&Report { key: matches!(command, Command::New).then_some(key), digest })
}

pub fn generate() -> Result<String> {
    let mut secret = [0; 20];
    getrandom::fill(&mut secret)?;
    Ok(format!("lk_{}", hex::encode(secret)))
}

fn read() -> Result<String> {
    let text = std::io::read_to_string(std::io::stdin().take(KeyDigest::LONGEST_KEY as u64 + 1));
    let text = text.map_err(|error| Usage(format!("cannot read the key: {error}")))?;
    let key = text.trim_start_matches('\u{feff}').trim();
    if key.is_empty() || text.len() > KeyDigest::LONGEST_KEY || key.contains(char::is_whitespace) {
        bail!(Usage(
            "give one key of up to 16 KiB on standard input, without \"Bearer\" or other words".into()
        ));
    }
    Ok(key.into())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.key {
            Some(key) => write!(f, "key:    {key}\ndigest: {}", self.digest),
            None => f.write_str(&self.digest),
        }
    }
}
