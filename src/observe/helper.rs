//! A thread that takes over an exchange's measuring while it has a large event to parse.
//!
//! The calls that the exchange makes meanwhile wait their turn, each with its own instant. So its
//! figures are the same, and only later.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::reading::{Direction, Reading};
use super::watch::Watch;
use crate::base::budget::{Budget, Lease};
use crate::base::clock::{Arrival, Stamp};
use crate::base::threads::{self, lock};
use crate::record::Unmeasured;

/// What a waiting call costs beside its bytes.
const CALL_COST: usize = 128;

/// Bytes that have waited longer than this are not parsed, so that records and the gauge of open
/// requests never lag further behind, however little CPU there is.
const OLDEST_DATA: Duration = Duration::from_secs(2);

type Call = Box<dyn FnOnce(&mut Watch) + Send>;

pub struct Helper {
    /// Holds at most one job for each exchange.
    jobs: Sender<Box<dyn FnOnce() + Send>>,
    budget: Arc<Budget>,
}

impl Helper {
    pub fn start(budget: &Arc<Budget>) -> io::Result<Arc<Self>> {
        let (jobs, waiting) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        threads::spawn_background("parse", waiting, |job| job())?;
        Ok(Arc::new(Self { jobs, budget: Arc::clone(budget) }))
    }

    pub(super) fn errand(self: &Arc<Self>, watch: Box<Watch>) -> Errand {
        let desk = Desk {
            watch: Some(watch),
            calls: VecDeque::new(),
            cost: 0,
            lease: Lease::new(&self.budget),
        };
        Errand { helper: Arc::clone(self), desk: Arc::new(Mutex::new(desk)), has_lost: [false; 2] }
    }

    /// Waits until the calls so far are made. `OLDEST_DATA` bounds that.
    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        if self.jobs.send(Box::new(move || _ = done.send(()))).is_ok() {
            _ = wait.recv();
        }
    }
}

pub struct Errand {
    helper: Arc<Helper>,
    desk: Arc<Mutex<Desk>>,
    /// By direction.
    has_lost: [bool; 2],
}

struct Desk {
    /// `None` from when a call is added until none is left.
    watch: Option<Box<Watch>>,
    calls: VecDeque<(Call, usize)>,
    cost: usize,
    lease: Lease,
}

impl Errand {
    pub fn take_back(&self) -> Option<Box<Watch>> {
        lock(&self.desk).watch.take()
    }

    pub fn add(&self, call: Call) {
        self.add_at_cost(call, 0);
    }

    pub fn add_data(&mut self, direction: Direction, bytes: &[u8], at: Arrival) {
        if self.has_lost[direction as usize] {
            return;
        }
        let cost = bytes.len() + CALL_COST;
        if lock(&self.desk).admit(cost) {
            let (bytes, due) = (bytes.to_vec(), Stamp::now() + OLDEST_DATA);
            let read = move |reading: &mut Reading| {
                if Stamp::now() > due {
                    return reading.lose_data(direction, Unmeasured::Backlog, at);
                }
                reading.data(direction, &bytes, at);
                threads::breathe();
            };
            self.add_at_cost(Box::new(move |watch| watch.read(read)), cost);
        } else {
            self.has_lost[direction as usize] = true;
            let lose =
                move |it: &mut Reading| it.lose_data(direction, Unmeasured::MemoryBudget, at);
            self.add(Box::new(move |watch| watch.read(lose)));
        }
    }

    fn add_at_cost(&self, call: Call, cost: usize) {
        let mut desk = lock(&self.desk);
        desk.calls.push_back((call, cost));
        if let Some(watch) = desk.watch.take() {
            let desk = Arc::clone(&self.desk);
            _ = self.helper.jobs.send(Box::new(move || work(watch, &desk)));
        }
    }
}

impl Desk {
    fn admit(&mut self, cost: usize) -> bool {
        let fits = self.lease.cover(self.cost + cost);
        self.cost += if fits { cost } else { 0 };
        fits
    }
}

fn work(mut watch: Box<Watch>, desk: &Mutex<Desk>) {
    loop {
        let mut desk = lock(desk);
        let Some((call, cost)) = desk.calls.pop_front() else {
            desk.watch = Some(watch);
            return;
        };
        desk.cost -= cost;
        let left = desk.cost;
        desk.lease.cover(left);
        drop(desk);
        call(&mut watch);
    }
}
