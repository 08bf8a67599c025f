//! Gathers the findings about one request into its record.

use std::time::Duration;

use super::events::Stalled;
use crate::base::clock::Stamp;
use crate::record::{ByCause, Doubt, PartsSource, Record, Stall, TtftParts, millis};

const MOST_STALLS: usize = 16;

#[derive(Clone, Default)]
pub struct Account {
    pub start: Stamp,
    pub scheduled: Option<Stamp>,
    /// The longest, and the latest, which may still grow. Each has its culprit's id.
    stalls: Vec<(Stalled, Option<String>)>,
    pub stalled_ms: ByCause,
    pub stalled_others: Duration,
}

impl Account {
    pub fn new(start: Stamp) -> Self {
        Self { start, ..Self::default() }
    }

    /// Gaps in a row with one cause are one stall.
    pub fn add(&mut self, gap: Stalled, culprit: impl FnOnce() -> Option<String>) {
        *self.stalled_ms.of(gap.cause) += millis(gap.to.since(gap.from));
        match self.stalls.last_mut() {
            Some((last, _)) if (last.to, last.cause, last.by) == (gap.from, gap.cause, gap.by) => {
                last.to = gap.to
            }
            _ => {
                keep_longest(&mut self.stalls);
                self.stalls.push((gap, culprit()));
            }
        }
    }

    pub fn stalls(&self) -> Vec<Stall> {
        let mut stalls = self.stalls.clone();
        keep_longest(&mut stalls);
        stalls.sort_by_key(|(stall, _)| stall.from);
        let stored = |(stall, by): (Stalled, _)| Stall {
            at_ms: millis(stall.from.since(self.start)),
            ms: millis(stall.to.since(stall.from)),
            cause: stall.cause,
            by,
        };
        stalls.into_iter().map(stored).collect()
    }

    pub fn write_into(&self, record: &mut Record) {
        record.stalls = self.stalls();
        record.stalled_ms = Some(self.stalled_ms.rounded());
        record.stalled_others_ms = Some(millis(self.stalled_others));
        record.ttft_parts = self.parts(record);
    }

    /// What the engine states beats what the wire suggests.
    pub fn parts(&self, record: &Record) -> Option<TtftParts> {
        let wait = record.first_wait_ms()?;
        let proxy = record.upstream_wait_ms.map_or(wait, |sent| sent.min(wait));
        let stated = record.server_timing.unwrap_or_default();
        let inferred = || {
            // Until output that was held back shows, the engine's other streams show nothing of it.
            let was_held_back = record.sequences.iter().any(|sequence| {
                sequence.withheld.tpot == Some(Doubt::UnplacedTokens)
                    || sequence.finish_reason.as_ref().is_some_and(|reason| reason.contains("tool"))
            });
            let on_wire = self.scheduled.map(|at| millis(at.since(self.start)) - proxy);
            stated
                .prefill_ms
                .map(|prefill| wait - proxy - prefill)
                .or(on_wire)
                .filter(|_| !was_held_back)
        };
        let queue = stated.queue_ms.or_else(inferred).map(|queue| queue.clamp(0.0, wait - proxy));
        let rounded = |ms: f64| (ms * 1e3).round() / 1e3;
        Some(TtftParts {
            proxy_ms: Some(proxy),
            queue_ms: queue.map(rounded),
            prefill_ms: queue.map(|queue| rounded(wait - proxy - queue)),
            source: if stated.queue_ms.is_some() {
                PartsSource::Server
            } else {
                PartsSource::Inferred
            },
        })
    }
}

fn keep_longest(stalls: &mut Vec<(Stalled, Option<String>)>) {
    let length = |position: &usize| stalls[*position].0.to.since(stalls[*position].0.from);
    if let Some(shortest) =
        (0..stalls.len()).min_by_key(length).filter(|_| stalls.len() > MOST_STALLS)
    {
        stalls.remove(shortest);
    }
}
