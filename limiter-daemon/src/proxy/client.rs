//! The state of one client connection.

use std::cell::Cell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::Waker;

use limiter_core::connection::Ticket;
use limiter_core::units::Ticks;

use super::worker::Worker;
use crate::clock;
use crate::config::Proxy;
use crate::kernel::Slot;

/// How long an idle connection may still send a request once draining has started. Closing at once
/// would lose the requests that are already on their way.
const DRAIN_GRACE: Ticks = Ticks::from_millis(500);

pub struct Client {
    pub worker: Rc<Worker>,
    pub peer: SocketAddr,
    slot: Option<Slot>,
    holds_slot: Cell<bool>,
    /// Live [`Turn`]s.
    turns: Cell<u32>,
    /// When the head that is now awaited began. For the first one, when the connection did.
    head_since: Cell<Option<Ticks>>,
    last_progress: Cell<Ticks>,
    /// Whether the client is not reading what it is sent.
    blocked: Cell<bool>,
    /// Whether a request's body was left unread.
    pub abandoned_upload: Cell<bool>,
    /// Whether a request of an identified tenant has come over it.
    pub has_tenant: Cell<bool>,
    task: usize,
}

/// What a connection was waiting for when its time ran out.
#[derive(Clone, Copy, PartialEq)]
pub enum Awaited {
    Head,
    Activity,
}

impl Client {
    pub fn new(worker: Rc<Worker>, peer: SocketAddr, task: Waker) -> Rc<Self> {
        let now = clock::now();
        let task = worker.tasks.borrow_mut().insert(task);
        Rc::new(Self {
            slot: worker.shared.bridge.map(|bridge| bridge.slot(peer)),
            holds_slot: Cell::new(false),
            turns: Cell::new(0),
            head_since: Cell::new(Some(now)),
            last_progress: Cell::new(now),
            blocked: Cell::new(false),
            abandoned_upload: Cell::new(false),
            has_tenant: Cell::new(false),
            worker,
            peer,
            task,
        })
    }

    /// Starts a request, and collects the kernel's ticket for it.
    pub fn begin(self: &Rc<Self>) -> (Turn, Option<Ticket>) {
        self.head_since.set(None);
        let ticket = self.take_slot();
        (Turn::new(self), ticket)
    }

    pub fn note_read(&self) {
        let now = clock::now();
        self.last_progress.set(now);
        if self.turns.get() == 0 && self.head_since.get().is_none() {
            self.head_since.set(Some(now));
        }
    }

    pub fn note_write(&self, blocked: bool) {
        self.blocked.set(blocked);
        if !blocked {
            self.last_progress.set(clock::now());
        }
    }

    /// When to give up on the client. `None` while it is the upstream's turn.
    pub fn deadline(&self, limits: &Proxy) -> Option<(Ticks, Awaited)> {
        let idle = |span| Some((self.last_progress.get() + span, Awaited::Activity));
        match (self.turns.get(), self.head_since.get()) {
            _ if self.blocked.get() => idle(limits.idle_timeout.0),
            (0, _) if self.worker.draining.get() => idle(DRAIN_GRACE),
            (0, since) if self.worker.crowded.get() && !self.has_tenant.get() => {
                Some((since.unwrap_or(self.last_progress.get()) + Ticks::SECOND, Awaited::Activity))
            }
            (0, Some(since)) => Some((since + limits.head_timeout.0, Awaited::Head)),
            (0, None) => idle(limits.idle_timeout.0),
            _ => None,
        }
    }

    fn take_slot(&self) -> Option<Ticket> {
        let ticket = self.slot.filter(|_| !self.holds_slot.get())?.begin().ok()?;
        self.holds_slot.set(true);
        ticket
    }

    fn release_slot(&self) {
        if let Some(slot) = self.slot.filter(|_| self.holds_slot.replace(false)) {
            slot.end();
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.worker.shared.admission.refund(self.take_slot());
        self.release_slot();
        self.worker.tasks.borrow_mut().remove(self.task);
        self.worker.tally().connections.down();
    }
}

/// Held by each part of a request that is still in flight. While there is one, the kernel program
/// does not read the connection's packets: they may be a body.
pub struct Turn(Rc<Client>);

impl Turn {
    fn new(client: &Rc<Client>) -> Self {
        client.turns.update(|turns| turns + 1);
        Self(Rc::clone(client))
    }
}

impl std::ops::Deref for Turn {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

impl Clone for Turn {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.turns.update(|turns| turns - 1);
        if self.turns.get() == 0 {
            self.release_slot();
        }
    }
}
