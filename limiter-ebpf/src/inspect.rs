//! What happens to one frame.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use limiter_core::connection::{Address, Flow, SLOTS_PER_PAGE, Ticket};
use limiter_core::decision::{Undecided, decide};
use limiter_core::routes::Automaton;
use limiter_core::scan::scan;
use limiter_core::settings::{Counters, Settings};
use limiter_core::shared::{Rows, Word};
use limiter_core::tokens::Fingerprint;
use limiter_core::units::{Charge, Priority, Ticks};

use crate::maps::{
    Buckets, Connections, CpuCounters, CpuScratch, Pages, RouteEdges, RouteNodes, SettingsTable, Tokens,
};
use crate::packet::{Frame, Segment};

pub enum Action {
    Pass,
    Drop,
}

/// Whatever the program is unsure of passes, for the proxy to decide.
#[inline(always)]
pub fn inspect(frame: &impl Frame) -> Action {
    try_inspect(frame).unwrap_or(Action::Pass)
}

#[inline(always)]
fn try_inspect(frame: &impl Frame) -> Option<Action> {
    let settings = SettingsTable.row(0)?;
    let segment = Segment::to_port(frame, settings.port.load() as u16)?;
    let listener = Address([settings.address[0].load(), settings.address[1].load()]);
    let bare = segment.length == 0 && segment.flags & Segment::SYN == 0;
    if bare || segment.flags & Segment::RST != 0 || !(listener.is_any() || listener.is(segment.destination)) {
        return None;
    }
    let flow = Flow::new(settings.flow_seed.load(), segment.source, segment.source_port);
    let connection = Connections.row(flow.slot())?;
    if segment.flags & Segment::SYN != 0 {
        connection.open(flow, segment.sequence.wrapping_add(1));
        return None;
    }
    // SAFETY: the helper takes no arguments.
    let now = Ticks::from_nanos(unsafe { bpf_ktime_get_ns() });
    if !settings.is_alive(now) || !connection.receive(flow, segment.sequence, segment.length) {
        return None;
    }
    match read_and_decide(frame, &segment, settings, now) {
        Some(ticket) => {
            connection.issue(flow, ticket);
            let page = Pages.row(flow.slot() / SLOTS_PER_PAGE)?;
            if page.ticketed.load() == 0 {
                page.ticketed.store(1);
            }
        }
        None => connection.abstain(flow),
    }
    Some(Action::Pass)
}

#[inline(always)]
fn read_and_decide(frame: &impl Frame, segment: &Segment, settings: &Settings, now: Ticks) -> Option<Ticket> {
    if settings.policy_seed.load() == 0 {
        return None;
    }
    let scratch = CpuScratch.row(0)?;
    let routes = Automaton { nodes: &RouteNodes, edges: &RouteEdges, edge_mask: settings.edge_mask.load() };
    let Some(head) = scratch.with_copy(frame, segment, || scan(scratch, &scratch.cursor, settings, &routes))
    else {
        return count(|counters| &counters.unread_heads);
    };
    let cost = head.route.cost.load();
    if cost == 0 {
        return None;
    }
    let fingerprint = Fingerprint::new(settings, head.credentials, head.route.class.load(), segment.source);
    let Some(token) = fingerprint.look_up(&Tokens, now) else {
        return count(|counters| &counters.unknown_tokens);
    };
    let charge =
        Charge { cost, priority: Priority::from_bits(head.route.priority.load()).min(token.max_priority) };
    let Some(bucket) = Buckets.row(token.bucket.slot) else {
        aya_log_ebpf::warn!(frame, "a learned token names bucket {}, outside the table", token.bucket.slot);
        return None;
    };
    match decide(bucket, token.bucket.generation, charge, settings.conditions(charge.priority, now)) {
        Ok(verdict) => {
            count::<()>(|counters| &counters.tickets);
            Some(Ticket { bucket: token.bucket, charge, verdict, issued_at: now })
        }
        Err(Undecided::Reassigned) => count(|counters| &counters.unknown_tokens),
        Err(Undecided::Contended | Undecided::NoAllowance) => count(|counters| &counters.undecided),
    }
}

/// Counts an event. Always `None`, so that it can be returned.
#[inline(always)]
fn count<T>(counter: impl FnOnce(&Counters) -> &Word<u64>) -> Option<T> {
    let counter = counter(CpuCounters.row(0)?);
    counter.store(counter.load().wrapping_add(1));
    None
}
