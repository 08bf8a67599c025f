//! Why a request waited. These are stored: add keys with defaults, and change none.

use serde::{Deserialize, Serialize};

use base::named_enum;

named_enum! {
    /// Why a stream stood still.
    pub enum Cause {
        Prefill = "prefill",
        Pause = "pause",
        Alone = "alone",
        Unknown = "unknown",
    }
}

impl Cause {
    pub fn as_wait(self) -> &'static str {
        match self {
            Self::Prefill => "others' prefill",
            Self::Pause => "engine pause",
            Self::Alone => "put aside",
            Self::Unknown => "unexplained stall",
        }
    }
}

named_enum! {
    /// Where a queue time comes from.
    pub enum PartsSource {
        Server = "server",
        Inferred = "inferred",
    }
}

/// They add up to the wait for a first token. One that cannot be told is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TtftParts {
    pub proxy_ms: Option<f64>,
    pub queue_ms: Option<f64>,
    pub prefill_ms: Option<f64>,
    /// What is neither: an upload, a model's load, output that was held back, or what cannot be told.
    pub other_ms: Option<f64>,
    pub source: PartsSource,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// From the request's start.
    pub at_ms: f64,
    pub ms: f64,
    /// What the ledger books as lost of that. It is far less if the stream then caught up.
    pub lost_ms: Option<f64>,
    pub cause: Cause,
    /// The id of the request whose prefill it was.
    pub by: Option<String>,
}

/// Milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ByCause {
    pub prefill: f64,
    pub pause: f64,
    pub alone: f64,
    pub unknown: f64,
}

impl ByCause {
    pub fn of(&mut self, cause: Cause) -> &mut f64 {
        match cause {
            Cause::Prefill => &mut self.prefill,
            Cause::Pause => &mut self.pause,
            Cause::Alone => &mut self.alone,
            Cause::Unknown => &mut self.unknown,
        }
    }

    pub fn each(mut self) -> [(Cause, f64); 4] {
        Cause::ALL.map(|cause| (cause, *self.of(cause)))
    }

    pub fn add(&mut self, more: Self) {
        for (cause, ms) in more.each() {
            *self.of(cause) += ms;
        }
    }

    pub fn total(self) -> f64 {
        self.prefill + self.pause + self.alone + self.unknown
    }

    /// To the microsecond.
    pub fn rounded(mut self) -> Self {
        for (cause, ms) in self.each() {
            *self.of(cause) = super::to_the_microsecond(ms);
        }
        self
    }
}

/// What the engine stated about its own time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerTiming {
    pub queue_ms: Option<f64>,
    pub prefill_ms: Option<f64>,
    pub decode_ms: Option<f64>,
    /// Loading the model.
    pub load_ms: Option<f64>,
}

impl ServerTiming {
    pub fn or(self, earlier: Self) -> Self {
        Self {
            queue_ms: self.queue_ms.or(earlier.queue_ms),
            prefill_ms: self.prefill_ms.or(earlier.prefill_ms),
            decode_ms: self.decode_ms.or(earlier.decode_ms),
            load_ms: self.load_ms.or(earlier.load_ms),
        }
    }
}
