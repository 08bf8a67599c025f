//! Tells one worker's connections that the process is stopping, or that the engine beside it has died.

use std::cell::{Cell, RefCell};
use std::task::{Poll, Waker};

use slab::Slab;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Serving,
    /// Replies ask clients to take their next request elsewhere. This stage and the next can end.
    Shedding,
    /// Likewise, and connections that stay idle are closed.
    Emptying,
    /// The process will stop, and still takes new connections.
    Leaving,
    /// No new connection is taken, and the open ones finish.
    Closing,
}

/// Reading the stage takes no lock, because connections do so for every chunk.
#[derive(Default)]
pub struct Drain {
    stage: Cell<Stage>,
    outages: Cell<u32>,
    connections: RefCell<Slab<Waker>>,
}

impl Drain {
    pub fn stage(&self) -> Stage {
        self.stage.get()
    }

    pub fn advance(&self, stage: Stage) {
        self.stage.set(stage);
        self.wake_connections();
    }

    /// Changes whenever the engine is found dead. A connection that is idle across a change closes,
    /// as the engine's own connections did.
    pub fn outages(&self) -> u32 {
        self.outages.get()
    }

    pub fn note_outage(&self) {
        self.outages.update(|count| count.wrapping_add(1));
        self.wake_connections();
    }

    fn wake_connections(&self) {
        self.connections.borrow().iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    /// Wakes the calling task at each new stage and outage, until the returned value is dropped.
    pub async fn watch(&self) -> Watch<'_> {
        let waker = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        Watch { drain: self, key: self.connections.borrow_mut().insert(waker) }
    }
}

pub struct Watch<'a> {
    drain: &'a Drain,
    key: usize,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.drain.connections.borrow_mut().try_remove(self.key);
    }
}
