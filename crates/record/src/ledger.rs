//! Where a request's time went, and what it cost its engine. These are stored: add keys with defaults, and
//! change none.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::figures::to_the_microsecond;
use base::named_enum;

named_enum! {
    /// In about the order in which a request meets them.
    pub enum Part {
        Upload = "upload",
        Proxy = "proxy",
        Load = "load",
        Queue = "queue",
        OwnPrefill = "own_prefill",
        OwnDecode = "own_decode",
        OthersPrefill = "others_prefill",
        OthersDecode = "others_decode",
        PutAside = "put_aside",
        Pause = "pause",
        Unknown = "unknown",
    }
}

impl Part {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Upload => "upload",
            Self::Proxy => "proxy",
            Self::Load => "model load",
            Self::Queue => "queue",
            Self::OwnPrefill => "own prefill",
            Self::OwnDecode => "own decoding",
            Self::OthersPrefill => "others' prefill",
            Self::OthersDecode => "others' decoding",
            Self::PutAside => "put aside",
            Self::Pause => "engine pause",
            Self::Unknown => "unknown",
        }
    }

    /// As what time is lost to, in a sentence.
    pub fn as_wait(self, queue_for: Option<QueueFor>) -> String {
        match (self, queue_for) {
            (Self::Queue, Some(reason)) => format!("the queue {}", reason.in_words()),
            (Self::Queue | Self::Upload | Self::Proxy | Self::Load, _) => {
                format!("the {}", self.in_words())
            }
            (Self::PutAside, _) => "being put aside".into(),
            (Self::Pause, _) => "pauses of the whole engine".into(),
            _ => self.in_words().into(),
        }
    }
}

/// Milliseconds by part. A request's add up to its duration.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ledger([f64; Part::ALL.len()]);

impl Ledger {
    pub fn each(self) -> impl Iterator<Item = (Part, f64)> {
        Part::ALL.into_iter().zip(self.0)
    }

    /// The parts that are known not to be the request's own work.
    pub fn waits(self) -> impl Iterator<Item = (Part, f64)> {
        self.each()
            .filter(|(part, _)| !matches!(part, Part::OwnPrefill | Part::OwnDecode | Part::Unknown))
    }

    pub fn add(&mut self, more: &Self) {
        self.0.iter_mut().zip(more.0).for_each(|(sum, ms)| *sum += ms);
    }

    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    pub fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self(self.0.map(change))
    }

    pub fn rounded(self) -> Self {
        self.map(to_the_microsecond)
    }

    /// Moves up to `ms` into a part, from the others in turn.
    pub fn shift(&mut self, mut ms: f64, from: &[Part], to: Part) {
        for part in from {
            let taken = ms.min(self[*part]).max(0.0);
            self[*part] -= taken;
            self[to] += taken;
            ms -= taken;
        }
    }
}

impl Index<Part> for Ledger {
    type Output = f64;

    fn index(&self, part: Part) -> &f64 {
        &self.0[part as usize]
    }
}

impl IndexMut<Part> for Ledger {
    fn index_mut(&mut self, part: Part) -> &mut f64 {
        &mut self.0[part as usize]
    }
}

impl Serialize for Ledger {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.each())
    }
}

/// A part that a later release adds counts as unknown, so that the ledger still adds up.
impl<'de> Deserialize<'de> for Ledger {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut ledger = Self::default();
        for (name, ms) in BTreeMap::<String, f64>::deserialize(deserializer)? {
            let part = Part::ALL.into_iter().find(|part| part.name() == name);
            ledger[part.unwrap_or(Part::Unknown)] += ms;
        }
        Ok(ledger)
    }
}

named_enum! {
    /// What a request queued for.
    pub enum QueueFor {
        Prefill = "prefill",
        Slots = "slots",
        Memory = "memory",
        Pause = "pause",
    }
}

impl QueueFor {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Prefill => "behind prompt processing",
            Self::Slots => "for a free slot",
            Self::Memory => "for room in the KV cache",
            Self::Pause => "during a pause of the whole engine",
        }
    }
}

named_enum! {
    /// Why a request's time in its engine is unknown.
    pub enum Unexplained {
        OutOfStep = "out_of_step",
        NoSteps = "no_steps",
        WhichEngine = "which_engine",
    }
}

impl Unexplained {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::OutOfStep => {
                "its model's streams do not move in step, so they could not be sorted into engines"
            }
            Self::NoSteps => "no stream ran beside it to show the engine's steps",
            Self::WhichEngine => {
                "it streamed nothing that shows which of several engines it was on"
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delay {
    pub request_id: String,
    pub ms: f64,
}

/// What a request added to its engine's steps, beyond their fixed cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineWork {
    pub prefill: f64,
    /// `None` until the engine's costs are known.
    pub decode: Option<f64>,
}

impl EngineWork {
    pub fn total(self) -> f64 {
        self.prefill + self.decode.unwrap_or(0.0)
    }
}
