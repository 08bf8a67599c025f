//! One request in the pipeline's table, and how it looks while it is open.

use std::array::from_fn;
use std::sync::Arc;
use std::time::Duration;

use super::completed::Completed;
use super::event::{Description, End, Key, Opening};
use super::explaining::Case;
use super::inference::{Explained, Slot};
use super::name::{Name, TraceLink, UNKNOWN_MODEL};
use super::origin::Origin;
use base::config::{Config, HangThresholds};
use base::named_enum;
use base::time::Stamp;
use record::{Part, PartsSource, Stall, TtftParts};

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
    pub(super) is_followed: bool,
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
            is_followed: true,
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
            true if self.last_chunk.is_none() && self.is_followed => Phase::Waiting,
            true => Phase::Streaming,
        }
    }

    pub(super) fn state(
        &self,
        thresholds: &HangThresholds,
        watched_since: Stamp,
        now: Stamp,
    ) -> OpenState {
        let phase = self.phase();
        let silence = now.since(self.last_chunk.unwrap_or(self.start).max(watched_since));
        let is_hung = self.is_followed && phase.is_hang(silence, thresholds);
        OpenState { phase, age: now.since(self.start), silence, is_hung }
    }

    pub(super) fn as_open(&self, state: OpenState) -> OpenRequest {
        OpenRequest {
            name: self.name.clone(),
            slot: self.case.slot,
            id: self.name.so_far(),
            origin: Arc::clone(&self.origin),
            description: self.description.clone(),
            start: self.start,
            first_chunk: self.first_chunk,
            state,
            stalls: Vec::new(),
            stalled_others_ms: 0.0,
            ttft_parts: None,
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
    /// The one rule for a hang, of one request or of a whole engine: output is owed for longer than the phase allows.
    pub(super) fn is_hang(self, silence: Duration, thresholds: &HangThresholds) -> bool {
        silence > [thresholds.waiting, thresholds.streaming, thresholds.unary][self as usize].0
    }
}

#[derive(Clone, Copy)]
pub struct OpenState {
    pub phase: Phase,
    pub age: Duration,
    pub silence: Duration,
    /// Silent for longer than its phase allows. The metrics call that stalled.
    pub is_hung: bool,
}

/// Counts of open requests, indexed by `Phase`. The gauges need no more, and a copy of each request would take
/// megabytes on a busy server.
#[derive(Clone, Copy, Default)]
pub struct InFlight {
    pub open: [u64; Phase::ALL.len()],
    pub hung: [u64; Phase::ALL.len()],
    pub oldest_waiting: Duration,
}

impl InFlight {
    pub(super) fn count(&mut self, state: OpenState) {
        self.open[state.phase as usize] += 1;
        self.hung[state.phase as usize] += u64::from(state.is_hung);
        if state.phase == Phase::Waiting {
            self.oldest_waiting = self.oldest_waiting.max(state.age);
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            open: from_fn(|phase| self.open[phase] + other.open[phase]),
            hung: from_fn(|phase| self.hung[phase] + other.hung[phase]),
            oldest_waiting: self.oldest_waiting.max(other.oldest_waiting),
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
    pub state: OpenState,
    pub stalls: Vec<Stall>,
    pub stalled_others_ms: f64,
    /// Once its prefill is over.
    pub ttft_parts: Option<TtftParts>,
}

impl OpenRequest {
    /// Adds what has been explained of it so far.
    pub fn add_from(&mut self, explained: &Explained) {
        let Some(account) = self.slot.and_then(|slot| explained.account(slot, &self.name)) else {
            return;
        };
        self.stalls = account.stalls_since(self.start.as_millis(), Name::settled);
        self.stalled_others_ms = account.stalled_others_ms;
        self.ttft_parts = account.prefill_steps_ms.map(|prefill_ms| TtftParts {
            proxy_ms: None,
            queue_ms: Some(account.ledger[Part::Queue]),
            prefill_ms: Some(prefill_ms),
            other_ms: None,
            source: PartsSource::Inferred,
        });
    }

    /// Sorts the hung first, then streams before the others, and then the oldest.
    pub fn urgency(&self) -> impl Ord + use<> {
        let OpenState { is_hung, phase, age, .. } = self.state;
        (!is_hung, phase == Phase::Unary, std::cmp::Reverse(age))
    }
}
