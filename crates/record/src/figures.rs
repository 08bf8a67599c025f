//! The figures that have bounds, and why one may be withheld.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use base::named_enum;

named_enum! {
    /// The figures of a sequence that have bounds.
    pub enum Figure {
        Ttft = "ttft",
        Tpot = "tpot",
        MaxGap = "max_gap",
    }
}

named_enum! {
    /// Why a figure's bounds are wide.
    pub enum Doubt {
        LateRead = "late_read",
        UnplacedTokens = "unplaced_tokens",
    }
}

impl Doubt {
    /// What an operator can do about it.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::LateRead => {
                "tokenclock read too late to tell when chunks arrived; give it more CPU"
            }
            Self::UnplacedTokens => {
                "the stream did not show when its tokens were made; turn off buffering in any gateway before the server, and have it state running usage \
                 (vLLM: --enable-force-include-usage; for others, see docs/protocols.md)"
            }
        }
    }
}

/// Something for each figure, where there is one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, bound(deserialize = "T: Deserialize<'de>"))]
pub struct ByFigure<T> {
    pub ttft: Option<T>,
    pub tpot: Option<T>,
    pub max_gap: Option<T>,
}

impl<T> Default for ByFigure<T> {
    fn default() -> Self {
        Self { ttft: None, tpot: None, max_gap: None }
    }
}

impl<T: Copy> ByFigure<T> {
    pub fn get(&self, figure: Figure) -> Option<T> {
        match figure {
            Figure::Ttft => self.ttft,
            Figure::Tpot => self.tpot,
            Figure::MaxGap => self.max_gap,
        }
    }

    pub fn each(&self) -> impl Iterator<Item = (Figure, T)> {
        Figure::ALL.into_iter().filter_map(|figure| Some((figure, self.get(figure)?)))
    }
}

/// Milliseconds, to the microsecond.
pub fn millis(span: impl Into<Duration>) -> f64 {
    (span.into().as_nanos() as f64 / 1e3).round() / 1e3
}

pub fn to_the_microsecond(ms: f64) -> f64 {
    // Adding zero turns a negative zero into the usual one.
    (ms * 1e3).round() / 1e3 + 0.0
}

/// Zero for what is not a span of time.
pub fn from_millis(ms: f64) -> Duration {
    Duration::try_from_secs_f64(ms / 1e3).unwrap_or_default()
}
