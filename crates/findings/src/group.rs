//! Adds records up into one summary.

use std::time::SystemTime;

use super::culprits::{Culprits, Suspects};
use super::distribution::Distribution;
use super::merge::Merge;
use super::summary::{Goodput, Slow, Summary};
use base::config::Slo;
use record::{Figure, Outcome, Record};

#[derive(Clone, Copy)]
struct Period {
    first: SystemTime,
    last: SystemTime,
}

impl From<SystemTime> for Period {
    fn from(at: SystemTime) -> Self {
        Self { first: at, last: at }
    }
}

impl Period {
    fn join(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        a.into_iter()
            .chain(b)
            .reduce(|a, b| Self { first: a.first.min(b.first), last: a.last.max(b.last) })
    }

    fn seconds(self) -> f64 {
        self.last.duration_since(self.first).unwrap_or_default().as_secs_f64()
    }
}

/// The figures whose percentiles a summary gives.
#[derive(Clone, Copy)]
pub enum Measure {
    Ttft,
    Tpot,
    TokensPerChunk,
    MaxGap,
    Duration,
    AbandonedWait,
    Queue,
    Prefill,
    ScheduleDelay,
    TtftFromDue,
    DurationFromDue,
}

#[derive(Default)]
pub struct Group {
    summary: Summary,
    starts: Option<Period>,
    ends: Option<Period>,
    distributions: [Distribution; Measure::DurationFromDue as usize + 1],
    culprits: Culprits,
}

impl Group {
    pub fn add(&mut self, record: &Record, targets: Option<&Slo>) {
        self.starts = Period::join(self.starts, Some(record.start.0.into()));
        self.ends = Period::join(self.ends, Some(record.ended().into()));
        self.summary.add_counts(Summary::of(record, targets));
        self.culprits.add(record);
        if let Some(duration_ms) = record.duration_ms {
            self.summary.offer_duration(duration_ms, || Slow::of(record));
            if record.wait_ms() > 0.0 {
                self.summary.offer_wait(record.wait_ms(), || Slow::of(record));
            }
        }
        let mut add = |measure: Measure, ms| self.distributions[measure as usize].add(ms);
        let stated = record.server_timing.unwrap_or_default();
        add(Measure::Queue, record.ttft_parts.map_or(stated.queue_ms, |parts| parts.queue_ms));
        add(
            Measure::Prefill,
            record.ttft_parts.map_or(stated.prefill_ms, |parts| parts.prefill_ms),
        );
        add(Measure::AbandonedWait, record.duration_ms.filter(|_| record.is_abandoned_wait()));
        add(Measure::ScheduleDelay, record.schedule_delay_ms);
        if record.outcome != Outcome::Ok {
            return;
        }
        let from_due = |ms: Option<f64>| Some(ms? + record.schedule_delay_ms?);
        add(Measure::Duration, record.duration_ms);
        add(Measure::DurationFromDue, from_due(record.duration_ms));
        for sequence in &record.sequences {
            add(Measure::Ttft, sequence.sample(Figure::Ttft));
            add(Measure::TtftFromDue, from_due(sequence.sample(Figure::Ttft)));
            add(Measure::Tpot, sequence.sample(Figure::Tpot));
            add(Measure::MaxGap, sequence.sample(Figure::MaxGap));
            add(Measure::TokensPerChunk, sequence.tokens_per_chunk);
        }
    }

    pub fn distribution(&self, measure: Measure) -> &Distribution {
        &self.distributions[measure as usize]
    }

    /// What makes a group worth its row: its requests that were not refused, and one for each second of delay that it
    /// caused. Refused requests only break a tie, since a name that is always refused is more likely a typo than a model.
    pub fn weight(&self) -> f64 {
        let Summary { requests, spending, .. } = &self.summary;
        (requests - self.summary.refusals()) as f64
            + (spending.caused_ms() / 1e3).floor()
            + *requests as f64 / 1e12
    }

    /// The seconds over which an engine worked on these requests. Where they were chosen by when they ended, as
    /// on the live page, one long stream began long before the others, and must not stretch that time. The
    /// same goes for the last end of requests that were chosen by when they began.
    pub fn working_seconds(&self) -> Option<f64> {
        let (starts, ends) = self.starts.zip(self.ends)?;
        let whole = Period { first: starts.first, last: ends.last }.seconds();
        let usual_duration =
            self.distribution(Measure::Duration).percentiles().map_or(whole, |it| it.p90 / 1e3);
        Some(whole.min(starts.seconds().min(ends.seconds()) + usual_duration))
    }

    pub fn into_summary(self, suspects: &Suspects) -> Summary {
        let mut summary = self.summary;
        let Some((Period { first, last }, Period { last: end, .. })) = self.starts.zip(self.ends)
        else {
            return summary;
        };
        let seconds = |until: SystemTime| Some(until.duration_since(first).ok()?.as_secs_f64());
        let ratio = |count: u64, per: f64| (per > 0.0).then(|| count as f64 / per);
        let per_second = |count: u64| ratio(count, seconds(end)?);
        summary.start = Some(humantime::format_rfc3339_micros(first).to_string());
        summary.seconds = seconds(end);
        summary.arrivals_per_second =
            seconds(last).and_then(|span| ratio(summary.requests - 1, span));
        summary.successes_per_second =
            per_second(summary.outcomes.get(&Outcome::Ok).map_or(0, |count| *count));
        summary.input_tokens_per_second = summary.input_tokens.and_then(per_second);
        summary.output_tokens_per_second = summary.output_tokens.and_then(per_second);
        summary.goodput = summary.goodput.map(|goodput| Goodput {
            share: ratio(goodput.met, (goodput.met + goodput.missed) as f64),
            per_second: per_second(goodput.met),
            ..goodput
        });
        let comparison = &mut summary.token_comparison;
        comparison.coverage =
            ratio(comparison.pairs, (comparison.pairs + comparison.unavailable) as f64);
        comparison.partial = comparison.unavailable > 0;
        let percentiles = |measure: Measure| self.distributions[measure as usize].percentiles();
        Summary {
            ttft_ms: percentiles(Measure::Ttft),
            tpot_ms: percentiles(Measure::Tpot),
            tokens_per_chunk: percentiles(Measure::TokensPerChunk).map(|found| found.mean),
            max_gap_ms: percentiles(Measure::MaxGap),
            duration_ms: percentiles(Measure::Duration),
            abandoned_wait_ms: percentiles(Measure::AbandonedWait),
            schedule_delay_ms: percentiles(Measure::ScheduleDelay),
            ttft_from_due_ms: percentiles(Measure::TtftFromDue),
            duration_from_due_ms: percentiles(Measure::DurationFromDue),
            queue_ms: percentiles(Measure::Queue),
            prefill_ms: percentiles(Measure::Prefill),
            stalled_ms: summary.stalled_ms.map(|stalled| stalled.rounded()),
            cached_input_share: ratio(summary.cached_tokens, summary.cacheable_tokens as f64),
            culprits: self.culprits.top(suspects),
            spending: summary.spending.rounded(),
            ..summary
        }
    }
}

impl Merge for Group {
    fn merge_in(&mut self, other: Self) {
        self.starts = Period::join(self.starts, other.starts);
        self.ends = Period::join(self.ends, other.ends);
        self.distributions
            .iter_mut()
            .zip(other.distributions)
            .for_each(|(ours, theirs)| ours.merge_in(theirs));
        self.culprits.merge_in(other.culprits);
        self.summary.add_counts(other.summary);
    }
}
