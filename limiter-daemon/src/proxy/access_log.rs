//! One line of JSON for each request. A disk that cannot keep up loses lines, and delays nobody.

use std::borrow::Cow;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use arc_swap::ArcSwapOption;
use http::{HeaderValue, Method, StatusCode};
use serde::Serialize;

use super::judge::Judgement;
use crate::logging::warn_throttled;

const MOST_QUEUED: usize = 1 << 15;
const LONGEST_PATH: usize = 1000;

#[derive(Default)]
pub struct AccessLog {
    lines: ArcSwapOption<SyncSender<Vec<u8>>>,
    pub lost: Arc<AtomicU64>,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    request_id: Option<Cow<'a, str>>,
    tenant: Option<&'a str>,
    /// Of an anonymous caller.
    address: Option<String>,
    identified_by: Option<&'a str>,
    method: &'a str,
    /// Without the query, which may hold secrets.
    path: &'a str,
    route: Option<String>,
    status: u16,
    outcome: &'a str,
    #[serde(flatten)]
    charged: Option<Charged<'a>>,
}

#[derive(Serialize)]
struct Charged<'a> {
    class: Option<&'a str>,
    cost: u32,
    rule: &'a str,
    limit: u32,
    remaining: u32,
    decided_by: &'a str,
    shadow: bool,
}

impl AccessLog {
    /// Opens the file anew, as log rotation needs.
    pub fn reopen(&self, path: Option<&Path>) -> Result<()> {
        let start = |path: &Path| {
            let file = File::options()
                .create(true)
                .append(true)
                .open(path)
                .with_context(|| format!("cannot open log.access, {}", path.display()))?;
            let ((sender, lines), lost) = (sync_channel(MOST_QUEUED), Arc::clone(&self.lost));
            std::thread::Builder::new()
                .name("access-log".into())
                .spawn(move || write(&lines, file, &lost))?;
            anyhow::Ok(sender.into())
        };
        self.lines.store(path.map(start).transpose()?);
        Ok(())
    }

    pub(super) fn add(
        &self,
        method: &Method,
        path: &str,
        request_id: Option<&HeaderValue>,
        judgement: &Judgement<'_>,
        status: StatusCode,
    ) {
        let Some(lines) = &*self.lines.load() else { return };
        let Judgement { caller, proof, route, decision } = judgement;
        let line = Line {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            request_id: request_id.map(|id| String::from_utf8_lossy(id.as_bytes())),
            tenant: caller.tenant().map(|tenant| &*tenant.name),
            address: caller.tenant().is_none().then(|| caller.to_string()),
            identified_by: proof.map(|proof| proof.name()),
            method: method.as_str(),
            path: &path[..path.floor_char_boundary(LONGEST_PATH)],
            route: route.pattern.as_ref().map(ToString::to_string),
            status: status.as_u16(),
            outcome: decision.as_ref().map_or("exempt", |decision| decision.cause()),
            charged: decision.as_ref().map(|decision| Charged {
                class: decision.account.as_ref().map(|account| &*account.class.name),
                cost: decision.charge.cost,
                rule: decision.rule,
                limit: decision.budget.limit,
                remaining: decision.budget.remaining,
                decided_by: decision.by.name(),
                shadow: decision.shadow,
            }),
        };
        let mut text = serde_json::to_vec(&line).expect("the line is plain data");
        text.push(b'\n');
        self.lost.fetch_add(lines.try_send(text).is_err().into(), Relaxed);
    }
}

/// It sleeps between rounds, so that no request has to wake it.
fn write(lines: &Receiver<Vec<u8>>, mut file: File, lost: &AtomicU64) {
    while let Ok(first) = lines.recv() {
        let round: Vec<_> = [first].into_iter().chain(lines.try_iter().take(MOST_QUEUED)).collect();
        if let Err(error) = file.write_all(&round.concat()) {
            lost.fetch_add(round.len() as u64, Relaxed);
            warn_throttled!("cannot write the access log: {error}");
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
