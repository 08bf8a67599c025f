//! Tells one worker's connections that the process is stopping.

use std::cell::{Cell, RefCell};
use std::task::{Poll, Waker};

use slab::Slab;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Serving,
    /// Clients are asked to take their next request elsewhere. This stage alone can end.
    Shedding,
    /// New requests are still served, but no HTTP/1 connection is kept for another.
    Leaving,
    /// Open requests finish, and nothing else is served.
    Closing,
}

/// Reading the stage takes no lock, because connections do so for every chunk.
#[derive(Default)]
pub struct Drain {
    stage: Cell<Stage>,
    connections: RefCell<Slab<Waker>>,
}

impl Drain {
    pub fn stage(&self) -> Stage {
        self.stage.get()
    }

    pub fn advance(&self, stage: Stage) {
        self.stage.set(stage);
        self.connections.borrow().iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    /// Wakes the calling task at each new stage, until the returned value is dropped.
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
