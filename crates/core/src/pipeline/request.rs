//! One request in the pipeline's table, and how it looks while it is open.

use std::sync::Arc;
use std::time::Duration;

use super::completed::{Completed, TraceLink};
use super::event::{Description, End, Key, Opening};
use super::explaining::{Case, Name};
use super::inference::Slot;
use super::origin::Origin;
use crate::engine::Account;
use base::config::{Config, HangThresholds};
use base::named_enum;
use base::time::Stamp;
use record::{Part, Stall};

/// The model of a request that names none.
pub const UNKNOWN_MODEL: &str = "unknown";

pub struct Request<Notes> {
    pub notes: Notes,
    pub origin: Arc<Origin>,
    pub description: Description,
    pub end: Option<Box<End>>,
    pub(super) name: Name,
    pub(super) start: Stamp,
    pub(super) others_in_flight: u64,
    pub(super) first_chunk: Option<Stamp>,
    pub(super) last_chunk: Option<Stamp>,
    pub(super) is_observable: bool,
    /// While it waits for its explanation.
    pub(super) measured: Option<Box<Completed>>,
    pub(super) case: Case,
    /// The time of the latest event that the explainer was told.
    pub(super) told_until: Stamp,
}

impl<Notes: Default> Request<Notes> {
    pub(super) fn new(key: Key, opening: Opening, run: u32) -> Self {
        let Opening { origin, description, start, others_in_flight } = opening;
        let link =
            TraceLink { key, trace_id: origin.parent.as_ref().map(|parent| parent.trace_id) };
        Self {
            notes: Notes::default(),
            name: Name::new(link, origin.request_id.clone().filter(|id| !id.is_empty()), run),
            end: None,
            first_chunk: None,
            last_chunk: None,
            is_observable: true,
            measured: None,
            case: Case::default(),
            told_until: start,
            origin,
            description,
            start,
            others_in_flight,
        }
    }
}

impl<Notes> Request<Notes> {
    /// Its model, and then its value of each configured header.
    pub fn label_values(&self, config: &Config) -> Vec<&str> {
        let header = |label| self.origin.labels.get(label).map_or("", String::as_str);
        let model = self.description.model.as_deref().unwrap_or(UNKNOWN_MODEL);
        [model].into_iter().chain(config.labels.headers.keys().map(header)).collect()
    }

    pub(super) fn phase(&self) -> Phase {
        match self.description.stream {
            false => Phase::Unary,
            // An unreadable stream shows no chunk, which does not mean that it is waiting.
            true if self.last_chunk.is_none() && self.is_observable => Phase::Waiting,
            true => Phase::Streaming,
        }
    }

    pub(super) fn as_open(
        &self,
        thresholds: &HangThresholds,
        watched_since: Stamp,
        now: Stamp,
    ) -> OpenRequest {
        let phase = self.phase();
        let silence = now.since(self.last_chunk.unwrap_or(self.start).max(watched_since));
        OpenRequest {
            name: self.name.clone(),
            slot: self.case.slot,
            id: self.name.so_far(),
            origin: Arc::clone(&self.origin),
            description: self.description.clone(),
            start: self.start,
            first_chunk: self.first_chunk,
            age: now.since(self.start),
            is_hung: self.is_observable && silence > phase.threshold(thresholds),
            stalls: Vec::new(),
            stalled_others_ms: 0.0,
            queue_and_prefill_ms: None,
            phase,
            silence,
        }
    }
}

named_enum! {
    pub enum Phase {
        Waiting = "waiting",
        Streaming = "streaming",
        Unary = "unary",
    }
}

impl Phase {
    pub(super) fn threshold(self, thresholds: &HangThresholds) -> Duration {
        match self {
            Self::Waiting => thresholds.waiting.0,
            Self::Streaming => thresholds.streaming.0,
            Self::Unary => thresholds.unary.0,
        }
    }
}

/// A copy, which can be read without holding up the pipeline.
pub struct OpenRequest {
    pub(super) name: Name,
    pub(super) slot: Option<Slot>,
    pub id: String,
    pub origin: Arc<Origin>,
    pub description: Description,
    pub start: Stamp,
    pub first_chunk: Option<Stamp>,
    pub phase: Phase,
    pub age: Duration,
    pub silence: Duration,
    /// Silent for longer than its phase allows. The metrics call that stalled.
    pub is_hung: bool,
    pub stalls: Vec<Stall>,
    pub stalled_others_ms: f64,
    pub queue_and_prefill_ms: Option<[f64; 2]>,
}

impl OpenRequest {
    pub(super) fn take_account(&mut self, account: &Account<Name>) {
        self.stalls = account.stalls_since(self.start.as_millis(), Name::settled);
        self.stalled_others_ms = account.stalled_others_ms;
        self.queue_and_prefill_ms =
            account.prefill_steps_ms.map(|ms| [account.ledger[Part::Queue], ms]);
    }

    /// Sorts the hung first, then streams before the others, and then the oldest.
    pub fn urgency(&self) -> impl Ord + use<> {
        (!self.is_hung, self.phase == Phase::Unary, std::cmp::Reverse(self.age))
    }
}
