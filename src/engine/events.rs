//! What goes into the explainer, and what comes out.

use crate::base::clock::{Arrival, Stamp};
use crate::record::Cause;

/// Names a request.
pub type Key = u64;

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The engine has the request. Unless it `streams`, nothing will show of its work.
    Asked {
        at: Stamp,
        bytes: u32,
        streams: bool,
    },
    Chunk(Arrival),
    /// From now on, its chunks and its silences say nothing about the engine.
    LostSight {
        at: Stamp,
    },
    /// `is_cut` if it had more to come.
    Ended {
        at: Stamp,
        is_cut: bool,
    },
}

impl Event {
    pub fn at(self) -> Stamp {
        match self {
            Self::Chunk(arrival) => arrival.latest,
            Self::Asked { at, .. } | Self::LostSight { at } | Self::Ended { at, .. } => at,
        }
    }
}

/// One long gap of a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stalled {
    pub from: Stamp,
    pub to: Stamp,
    pub cause: Cause,
    pub by: Option<Key>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Stalled(Stalled),
    /// The request left the queue.
    Scheduled(Stamp),
    /// It has ended, and nothing more will be found about its own waits.
    Done,
}
