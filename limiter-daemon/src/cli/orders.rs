//! `limiter brake`.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use limiter_core::units::Priority;

use super::Common;
use crate::admin::control::{Reach, Request};
use crate::config::values::{self, Text};
use crate::orders::{self, Terms};

#[derive(Subcommand)]
pub enum Brake {
    /// Cut the whole fleet's traffic for a while
    Set {
        /// The part of current traffic to keep, such as 50%
        #[arg(long, value_parser = percentage)]
        keep: f64,
        /// The highest priority to cut; the lower ones are cut too
        #[arg(long, default_value = "high", value_parser = values::parse::<Priority>)]
        priority: Priority,
        #[command(flatten)]
        grounds: Grounds,
    },
    /// End the brake now
    Release,
}

/// What every order needs.
#[derive(Args)]
pub struct Grounds {
    /// How long it lasts, such as 10m
    #[arg(long = "for", value_name = "DURATION", value_parser = values::parse::<Duration>)]
    lasts: Duration,
    /// Why; it is logged on every host
    #[arg(long, value_parser = reason)]
    reason: String,
}

pub fn brake(command: Brake, common: &Common) -> Result<()> {
    match command {
        Brake::Set { keep, priority, grounds } => order(
            common,
            orders::BRAKE.into(),
            Some((Terms::Brake { keep, priority: Text(priority) }, grounds)),
        ),
        Brake::Release => order(common, orders::BRAKE.into(), None),
    }
}

/// Fails unless it reached every host.
fn order(common: &Common, subject: String, order: Option<(Terms, Grounds)>) -> Result<()> {
    let (terms, Grounds { lasts, reason }) = order
        .map_or((None, Grounds { lasts: Duration::ZERO, reason: String::new() }), |(terms, grounds)| {
            (Some(terms), grounds)
        });
    let reach: Reach = common.call(Request::Order { subject, terms, lasts, reason })?;
    common.print(&reach)?;
    ensure!(reach.missing.is_empty(), "not confirmed by {}", reach.missing.join(", "));
    Ok(())
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "reached {} of {} hosts", self.reached, self.hosts)?;
        self.note.iter().try_for_each(|note| writeln!(f, "note: {note}"))
    }
}

/// The sign is required, because a bare 0.5 could be meant as a half.
fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    number
        .filter(|number| (0.0..100.0).contains(number))
        .map(|number| number / 100.0)
        .ok_or("write a percentage below 100 with its sign, such as 50%")
}

fn reason(text: &str) -> Result<String, &'static str> {
    let is_fine = (1..=500).contains(&text.trim().len()) && !text.contains(char::is_control);
    is_fine.then(|| text.trim().into()).ok_or("give one line of up to 500 bytes")
}
