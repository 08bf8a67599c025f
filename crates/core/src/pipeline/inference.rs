//! Hands the requests' events to `engine`'s explainer, and takes its statements back.
//!
//! Explaining is the only work of a pipeline that grows with the number of open requests. So it is cut
//! into jobs that run outside the pipeline's lock, and a scrape or a probe never waits for one.

use std::sync::{Arc, Mutex, MutexGuard};

use slab::Slab;

use super::event::Unread;
use super::name::Name;
use crate::engine::{self, EngineState, Explainer, Statement, Ticket};
use base::lock;
use base::time::Stamp;

/// Some seconds of a saturated process. If the explainer is further behind, its requests go unexplained.
const MOST_UNTOLD: usize = 1 << 18;

/// A request's place in the inference, until its statement is back.
#[derive(Clone, Copy)]
pub struct Slot(usize);

enum Message {
    Open(Slot, Name),
    Event(Slot, f64, engine::Event),
    Unread(Unread),
}

/// The side that jobs work on.
#[derive(Default)]
struct Worked {
    explainer: Explainer<Name>,
    /// By slot.
    tickets: Vec<Ticket>,
}

/// The side that stays with the pipeline.
#[derive(Default)]
pub struct Inference {
    worked: Arc<Mutex<Worked>>,
    slots: Slab<()>,
    untold: Vec<Message>,
    /// The engines whose costs are known, as of the last job.
    pub engines: Vec<EngineState>,
}

pub struct Job {
    worked: Arc<Mutex<Worked>>,
    messages: Vec<Message>,
    until_ms: f64,
    is_final: bool,
}

pub struct Results {
    worked: Arc<Mutex<Worked>>,
    statements: Vec<Statement<Name>>,
    engines: Vec<EngineState>,
}

/// Reads what has been explained of open requests so far. It waits for a job that is running.
pub struct Interim(Arc<Mutex<Worked>>);

impl Inference {
    pub fn open(&mut self, name: &Name) -> Slot {
        let slot = Slot(self.slots.insert(()));
        self.untold.push(Message::Open(slot, name.clone()));
        slot
    }

    #[inline]
    pub fn tell(&mut self, slot: Slot, at_ms: f64, event: engine::Event) {
        self.untold.push(Message::Event(slot, at_ms, event));
    }

    pub fn tell_unread(&mut self, unread: Unread) {
        self.untold.push(Message::Unread(unread));
    }

    pub fn close(&mut self, slot: Slot) {
        self.slots.try_remove(slot.0);
    }

    pub fn is_overrun(&self) -> bool {
        self.untold.len() > MOST_UNTOLD
    }

    /// Jobs must run one at a time, in the order in which they were made.
    pub fn job(&mut self, until_ms: f64, is_final: bool) -> Job {
        let room = Vec::with_capacity(self.untold.len());
        let messages = std::mem::replace(&mut self.untold, room);
        Job { worked: Arc::clone(&self.worked), messages, until_ms, is_final }
    }

    /// The results of an inference that has since been abandoned are dropped.
    pub fn take(&mut self, results: Results) -> Vec<Statement<Name>> {
        if !Arc::ptr_eq(&results.worked, &self.worked) {
            return Vec::new();
        }
        self.engines = results.engines;
        results.statements
    }

    pub fn interim(&self) -> Interim {
        Interim(Arc::clone(&self.worked))
    }
}

impl Job {
    /// `rest` is called every few microseconds, so that the caller can let go of its core.
    pub fn run(self, rest: fn()) -> Results {
        let mut worked = lock(&self.worked);
        let Worked { explainer, tickets } = &mut *worked;
        for (number, message) in self.messages.into_iter().enumerate() {
            match message {
                Message::Open(Slot(slot), name) => {
                    tickets.resize(tickets.len().max(slot + 1), 0);
                    tickets[slot] = explainer.open(name);
                }
                Message::Event(Slot(slot), at, event) => explainer.tell(tickets[slot], at, event),
                Message::Unread(Unread { at, running, until }) => {
                    explainer.tell_unread(at.as_millis(), running, until.map(Stamp::as_millis));
                }
            }
            if number % 256 == 255 {
                rest();
            }
        }
        let statements = explainer.advance(self.until_ms, self.is_final, rest);
        let engines = explainer.engines();
        drop(worked);
        Results { worked: self.worked, statements, engines }
    }
}

impl Interim {
    pub fn lock(&self) -> Explained<'_> {
        Explained(lock(&self.0))
    }
}

/// No job runs while this is held.
pub struct Explained<'a>(MutexGuard<'a, Worked>);

impl Explained<'_> {
    /// A slot is used again once its request has ended, and the explainer learns that only with its next job. So the
    /// name has to match too.
    pub(super) fn account(&self, Slot(slot): Slot, name: &Name) -> Option<&engine::Account<Name>> {
        self.0.explainer.account(*self.0.tickets.get(slot)?, name)
    }
}
