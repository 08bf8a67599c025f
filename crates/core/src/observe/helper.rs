//! A thread that takes over an exchange's measuring while it has a large event to parse.
//!
//! The calls that the exchange makes meanwhile wait their turn, each with its own instant. So its
//! figures are the same, and only later.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::exchange::{Direction, Exchange};
use base::budget::{Budget, Lease};
use base::lock;
use base::time::{Arrival, Stamp};
use record::Unmeasured;

/// What a waiting call costs beside its bytes.
const CALL_COST: usize = 128;

/// Bytes that have waited longer than this are not parsed, so that records and the gauge of open
/// requests never lag further behind, however little CPU there is.
const OLDEST_DATA: Duration = Duration::from_secs(2);

type Call = Box<dyn FnOnce(&mut Exchange) + Send>;

/// Whoever makes one runs its jobs, in order, on a thread of low priority.
pub struct Helper {
    /// Holds at most one job for each exchange.
    pub jobs: Sender<Box<dyn FnOnce() + Send>>,
    pub budget: Arc<Budget>,
    pub now: fn() -> Stamp,
    /// Called between pieces of work, so that the thread can let go of its core.
    pub rest: fn(),
}

impl Helper {
    pub(super) fn take_over(self: &Arc<Self>, exchange: Box<Exchange>) -> Offloaded {
        let backlog = Backlog {
            exchange: Some(exchange),
            calls: VecDeque::new(),
            cost: 0,
            lease: Lease::new(&self.budget),
        };
        Offloaded {
            helper: Arc::clone(self),
            backlog: Arc::new(Mutex::new(backlog)),
            has_lost: [false; 2],
        }
    }

    /// Waits until the calls so far are made. `OLDEST_DATA` bounds that.
    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        if self.jobs.send(Box::new(move || _ = done.send(()))).is_ok() {
            _ = wait.recv();
        }
    }
}

pub struct Offloaded {
    helper: Arc<Helper>,
    backlog: Arc<Mutex<Backlog>>,
    /// For each `Direction`, whether some of its bytes were dropped for lack of memory.
    has_lost: [bool; 2],
}

struct Backlog {
    /// `None` while the helper's job has it, which is for as long as there are calls to make.
    exchange: Option<Box<Exchange>>,
    calls: VecDeque<(Call, usize)>,
    cost: usize,
    lease: Lease,
}

impl Offloaded {
    pub fn take_back(&self) -> Option<Box<Exchange>> {
        lock(&self.backlog).exchange.take()
    }

    pub fn add(&self, call: Call) {
        self.add_at_cost(call, 0);
    }

    pub fn add_data(&mut self, direction: Direction, bytes: &[u8], at: Arrival) {
        if self.has_lost[direction as usize] {
            return;
        }
        let cost = bytes.len() + CALL_COST;
        if lock(&self.backlog).admit(cost) {
            let bytes = bytes.to_vec();
            let Helper { now, rest, .. } = *self.helper;
            let due = now() + OLDEST_DATA;
            let read = move |exchange: &mut Exchange| {
                if now() > due {
                    return exchange.lose_data(direction, Unmeasured::Backlog, at);
                }
                exchange.data(direction, &bytes, at);
                rest();
            };
            self.add_at_cost(Box::new(move |exchange| _ = exchange.contain(read)), cost);
        } else {
            self.has_lost[direction as usize] = true;
            let lose =
                move |it: &mut Exchange| it.lose_data(direction, Unmeasured::MemoryBudget, at);
            self.add(Box::new(move |exchange| _ = exchange.contain(lose)));
        }
    }

    fn add_at_cost(&self, call: Call, cost: usize) {
        let mut backlog = lock(&self.backlog);
        backlog.calls.push_back((call, cost));
        if let Some(exchange) = backlog.exchange.take() {
            let backlog = Arc::clone(&self.backlog);
            _ = self.helper.jobs.send(Box::new(move || work(exchange, &backlog)));
        }
    }
}

impl Backlog {
    fn admit(&mut self, cost: usize) -> bool {
        let fits = self.lease.cover(self.cost + cost);
        self.cost += if fits { cost } else { 0 };
        fits
    }
}

fn work(mut exchange: Box<Exchange>, backlog: &Mutex<Backlog>) {
    loop {
        let mut backlog = lock(backlog);
        let Some((call, cost)) = backlog.calls.pop_front() else {
            backlog.exchange = Some(exchange);
            return;
        };
        backlog.cost -= cost;
        let left = backlog.cost;
        backlog.lease.cover(left);
        drop(backlog);
        call(&mut exchange);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::{Observer, Settings};
    use crate::pipeline::{Event, Feed, Progress};

    #[test]
    fn a_large_request_waits_for_the_helper_and_a_small_one_does_not() {
        let budget = Budget::new(1 << 30);
        let feed = Arc::<Feed>::default();
        let settings = Arc::new(Settings::new(&Default::default(), &budget).unwrap());
        let (jobs, waiting) = mpsc::channel();
        let helper = Arc::new(Helper { jobs, budget, now: Stamp::default, rest: || () });
        let (head, ()) = http::Request::post("/v1/completions").body(()).unwrap().into_parts();
        let _observers = [10, 1 << 20].map(|size| {
            let mut observer =
                Observer::new(&settings, &feed, &head, Arrival::default()).helped_by(Some(&helper));
            let body = serde_json::json!({"prompt": "a".repeat(size)}).to_string();
            observer.request_data(body.as_bytes(), Stamp::default());
            observer.catch_up();
            observer
        });
        let read_so_far = || -> Vec<_> {
            let asked = |event| match event {
                Event::Request(key, Progress::Asked(..)) => Some(key),
                _ => None,
            };
            feed.take(Vec::new()).into_iter().filter_map(asked).collect()
        };
        assert_eq!(read_so_far(), [0]);
        waiting.try_iter().for_each(|job| job());
        assert_eq!(read_so_far(), [1]);
    }
}
