//! `limiter advise`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use jiff::tz::TimeZone;

use super::Common;
use crate::advise::{self, Reader};
use crate::config::values;

#[derive(Args)]
pub struct Arguments {
    /// Access logs in the combined format or as JSON lines, gzipped or not; - is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// Also write a page with charts
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The room to leave above the traffic
    #[arg(long, default_value = "25%", value_parser = super::orders::percentage)]
    headroom: f64,
    /// The time zone in which to look for recurring bursts
    #[arg(long, default_value = "UTC", value_parser = values::parse::<TimeZone>)]
    timezone: TimeZone,
    /// Take unknown users for tenants' names, and print them; never use this if they may be keys
    #[arg(long)]
    users_are_tenants: bool,
}

pub fn run(arguments: &Arguments, common: &Common) -> Result<()> {
    let config = common.load()?;
    let mut reader = Reader::new(&config.policy, arguments.users_are_tenants);
    for path in &arguments.logs {
        let name = path.display().to_string();
        let progress = |lines| eprintln!("{name}: {} million lines so far", lines >> 20);
        open(path)
            .and_then(|log| reader.read(&name, log, progress))
            .with_context(|| format!("cannot read {name}"))?;
    }
    let is_understood = reader.lines_read() > 0;
    let advice = advise::advise(&config.policy, reader, arguments.headroom, &arguments.timezone);
    ensure!(
        is_understood,
        "no line is in the combined format, or JSON with time, method, path and status: {}",
        advice.skipped
    );
    ensure!(
        !advice.tenants.is_empty(),
        "no line names a known tenant or key ({}); for unlisted tenants, see --users-are-tenants",
        advice.skipped
    );
    if let Some(path) = &arguments.report {
        std::fs::write(path, advise::page(&advice))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    common.print(&advice)
}

fn open(path: &Path) -> std::io::Result<Box<dyn BufRead>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let mut source = BufReader::with_capacity(1 << 18, source);
    Ok(match source.fill_buf()? {
        [0x1f, 0x8b, ..] => {
            Box::new(BufReader::with_capacity(1 << 18, flate2::bufread::MultiGzDecoder::new(source)))
        }
        _ => Box::new(source),
    })
}
