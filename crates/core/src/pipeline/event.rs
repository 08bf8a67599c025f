//! What the forwarding threads tell the pipeline. Whatever is large is boxed, since chunks are not.

use std::sync::Arc;
use std::time::Duration;

use super::origin::Origin;
use crate::dialect::{Dialect, Prompt};
use crate::framing::Digest;
use crate::meter::{ChunkSize, Measurement, Samples};
use base::time::{Arrival, Stamp};
use record::{Outcome, Unmeasured, Usage};

/// Numbers the requests of one process.
pub type Key = u64;

pub enum Event {
    Request(Key, Progress),
    /// An exchange that held no generation has ended. With its path, if it was a POST.
    OtherTraffic(Outcome, Option<Box<str>>),
    /// The reply to a POST on a path that has no dialect is a stream of events.
    UnknownStream(Box<str>),
    /// A request's head was handed to a connection to the upstream, this long after it arrived.
    RequestForwarded(Duration),
    /// This many pieces of a reply, which arrived together, were handed to the client's connection.
    ReplyForwarded {
        arrival: Arrival,
        at: Stamp,
        pieces: u32,
    },
    /// A reply, or a whole connection, that gets no record since its request could not be read.
    Unrecorded(Unmeasured),
    Unread(Unread),
}

/// What is known of the requests that load the engines although we could not read them, as when they began before a capture.
#[derive(Clone, Copy)]
pub struct Unread {
    pub at: Stamp,
    /// How many are streaming.
    pub running: u32,
    /// The latest instant at which one may have arrived.
    pub until: Option<Stamp>,
}

/// What has happened to a request, in the order in which it comes. The meter's `Effect` and the engine's `Event` are parts
/// of this, under the same names.
pub enum Progress {
    Started(Box<Opening>),
    /// All of the request has been read.
    Asked(Stamp, Box<Asked>),
    /// The protocol has given it an id.
    Named(String),
    /// The reply turns out to be a stream, or not, against what was asked.
    IsStream(bool),
    /// The reply has named its worker.
    Worker(String),
    /// The reply has opened its output, as with a role, and has had no token yet.
    OutputOpened(Stamp),
    Chunks(Chunks),
    /// From now on its silence says nothing about the engine, since its output is not followed.
    Unfollowed,
    Ended(Box<End>),
    Measured(Box<Measurement>),
    /// Its observer was lost before it ended.
    Vanished,
}

/// One chunk, or several that arrived together.
#[derive(Default)]
pub struct Chunks {
    pub arrival: Arrival,
    pub count: u32,
    pub samples: Samples,
    /// Counts only the chunks of the leading sequence.
    pub size: Option<ChunkSize>,
}

impl Chunks {
    /// Returns false if `later` has to be told by itself.
    pub(super) fn absorb(&mut self, later: &Self) -> bool {
        let is_together = self.arrival.latest == later.arrival.latest && later.samples.is_empty();
        if is_together {
            self.count += later.count;
            match (&mut self.size, later.size) {
                (Some(size), Some(more)) => size.tokens = size.tokens.saturating_add(more.tokens),
                (size, more) => *size = size.or(more),
            }
        }
        is_together
    }
}

pub struct Opening {
    pub origin: Arc<Origin>,
    pub description: Description,
    pub start: Stamp,
    pub others_in_flight: u64,
}

pub struct Asked {
    pub description: Description,
    /// Only if a tokenizer may want it.
    pub prompt: Option<Prompt>,
    pub digest: Option<Digest>,
    /// Bytes of text, for a prompt without a digest.
    pub rough_size: f64,
    pub sequences: u32,
}

#[derive(Clone)]
pub struct Description {
    pub dialect: &'static Dialect,
    pub model: Option<String>,
    pub stream: bool,
    pub request_bytes: usize,
    pub max_tokens: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct End {
    pub at: Stamp,
    pub outcome: Outcome,
    /// False if the server only acknowledged it.
    pub is_generation: bool,
    /// When its head was handed to a connection to the upstream.
    pub sent: Option<Stamp>,
    pub status: Option<u16>,
    pub grpc_status: Option<u32>,
    pub usage: Option<Usage>,
}
