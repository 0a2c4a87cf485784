//! One thread's share of the proxy.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use limiter_core::units::Ticks;

use super::outbox::Outbox;
use super::upstream::Pool;
use super::{Shared, Tally};
use crate::config::Config;

/// A request can hold this without touching a counter that other threads use.
type LocalConfig = Rc<Arc<Config>>;
/// What one thread's connections share.
pub struct Worker {
    pub shared: Arc<Shared>,
    pub index: usize,
    config: RefCell<LocalConfig>,
    pub outbox: Rc<Outbox>,
    pub pool: Pool,
    /// Since when.
    pub draining: Cell<Option<Ticks>>,
    /// Whether connections are running out, so that strangers must not keep idle ones.
    pub crowded: Cell<bool>,
    /// Each connection's task, to be told when one of those two begins.
    pub tasks: RefCell<slab::Slab<Waker>>,
}

impl Worker {
    pub fn config(&self) -> LocalConfig {
        let latest = self.shared.config.load();
        let mut config = self.config.borrow_mut();
        if !Arc::ptr_eq(&latest, &config) {
            *config = Rc::new(Arc::clone(&latest));
        }
        Rc::clone(&config)
    }

    pub fn tally(&self) -> &Tally {
        &self.shared.tallies[self.index]
    }

    pub fn new(shared: Arc<Shared>, index: usize) -> Rc<Self> {
        let config = RefCell::new(Rc::new(shared.config.load_full()));
        let outbox = Rc::default();
        Rc::new(Self {
            shared,
            index,
            config,
            pool: Pool::new(Rc::clone(&outbox)),
            outbox,
            draining: Cell::new(None),
            crowded: Cell::new(false),
            tasks: RefCell::default(),
        })
    }

    pub async fn tidy(self: Rc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            // Reading the configuration also lets go of an old one on an idle worker.
            let config = self.config();
            self.pool.tidy(&config);
            let open = Tally::sum(&self.shared.tallies, |tally| &tally.connections);
            let crowded = open * 8 >= u64::from(self.shared.max_connections(&config)) * 7;
            if !self.crowded.replace(crowded) && crowded {
                self.wake_connections();
            }
        }
    }

    pub fn wake_connections(&self) {
        self.tasks.borrow().iter().for_each(|(_, task)| task.wake_by_ref());
    }
}
