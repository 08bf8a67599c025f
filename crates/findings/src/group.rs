//! Adds records up into one summary.

use std::time::SystemTime;

use anyhow::Result;

use super::culprits::{Culprits, Suspects};
use super::distribution::Distribution;
use super::periods::Merge;
use super::spending::Spending;
use super::summary::{Goodput, Slow, Summary, add_to};
use base::config::Slo;
use base::ranking;
use record::{Figure, Outcome, Record, TokenSource, slo};

const SLOWEST: usize = 5;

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

#[derive(Default)]
pub struct Group {
    summary: Summary,
    starts: Option<Period>,
    ends: Option<Period>,
    pub ttft: Distribution,
    pub tpot: Distribution,
    tokens_per_chunk: Distribution,
    max_gap: Distribution,
    duration: Distribution,
    abandoned_wait: Distribution,
    queue: Distribution,
    prefill: Distribution,
    schedule_delay: Distribution,
    ttft_from_due: Distribution,
    duration_from_due: Distribution,
    /// Cached tokens, and the input tokens of the requests that state them.
    cached: [u64; 2],
    culprits: Culprits,
}

impl Group {
    pub fn add(&mut self, record: &Record, targets: Option<&Slo>) -> Result<()> {
        self.starts = Period::join(self.starts, Some(record.start.0.into()));
        self.ends = Period::join(self.ends, Some(record.ended().into()));

        let summary = &mut self.summary;
        summary.requests += 1;
        summary.spending.merge(Spending::of(record));
        *summary.outcomes.entry(record.outcome).or_default() += 1;
        if let Some(reason) = record.unmeasured {
            *summary.unmeasured.entry(reason).or_default() += 1;
        }
        if let Some((_, tokens)) = record.processed_input_tokens() {
            add_to(&mut summary.input_tokens, tokens);
        }
        for (source, tokens) in record.output_tokens() {
            add_to(&mut summary.output_tokens, tokens);
            let sum = summary.output_tokens_by_source.entry(source).or_default();
            *sum = sum.saturating_add(tokens);
        }
        if let Some(targets) = targets {
            let goodput = summary.goodput.get_or_insert_default();
            let verdict = slo::verdict(targets, record);
            goodput.met += u64::from(verdict == Some(true));
            goodput.missed += u64::from(verdict == Some(false));
            goodput.not_counted += u64::from(verdict.is_none());
        }
        for (figure, doubt) in record.sequences.iter().flat_map(|sequence| sequence.withheld.each())
        {
            *summary.withheld.entry(figure).or_default().entry(doubt).or_default() += 1;
        }
        self.compare_counts(record);
        self.rank(record);
        self.add_waits(record)?;
        self.schedule_delay.add(record.schedule_delay_ms)?;
        if record.outcome == Outcome::Ok {
            let from_due = |ms: Option<f64>| Some(ms? + record.schedule_delay_ms?);
            self.duration_from_due.add(from_due(record.duration_ms))?;
            self.duration.add(record.duration_ms)?;
            for sequence in &record.sequences {
                let [ttft, tpot, max_gap] = Figure::ALL.map(|figure| sequence.sample(figure));
                self.ttft.add(ttft)?;
                self.ttft_from_due.add(from_due(ttft))?;
                self.tpot.add(tpot)?;
                if let Some(source) = tpot.and(sequence.token_source) {
                    *self.summary.tpot_samples_by_source.entry(source).or_default() += 1;
                }
                self.tokens_per_chunk.add(sequence.tokens_per_chunk)?;
                self.max_gap.add(max_gap)?;
            }
        }
        Ok(())
    }

    /// What makes a group worth its row: the delay that it caused in whole seconds, its requests that were not
    /// refused, and then all. A name that has only been refused is more likely a typo than a model.
    pub fn weight(&self) -> (u64, u64) {
        let Summary { requests, spending, .. } = &self.summary;
        (requests - self.summary.refusals() + (spending.caused_ms() / 1e3) as u64, *requests)
    }

    pub fn merge(&mut self, other: Self) -> Result<()> {
        self.starts = Period::join(self.starts, other.starts);
        self.ends = Period::join(self.ends, other.ends);
        for (ours, theirs) in [
            (&mut self.ttft, other.ttft),
            (&mut self.tpot, other.tpot),
            (&mut self.tokens_per_chunk, other.tokens_per_chunk),
            (&mut self.max_gap, other.max_gap),
            (&mut self.duration, other.duration),
            (&mut self.abandoned_wait, other.abandoned_wait),
            (&mut self.queue, other.queue),
            (&mut self.prefill, other.prefill),
            (&mut self.schedule_delay, other.schedule_delay),
            (&mut self.ttft_from_due, other.ttft_from_due),
            (&mut self.duration_from_due, other.duration_from_due),
        ] {
            ours.merge(theirs)?;
        }
        self.cached = [0, 1].map(|part| self.cached[part] + other.cached[part]);
        self.culprits.merge(other.culprits);
        self.summary.add_counts(other.summary, SLOWEST);
        Ok(())
    }

    fn compare_counts(&mut self, record: &Record) {
        let comparison = &mut self.summary.token_comparison;
        for sequence in &record.sequences {
            let stated = sequence
                .output_tokens
                .filter(|_| sequence.token_source == Some(TokenSource::Server));
            let Some((server, tokenizer)) = stated.zip(sequence.tokenizer_tokens) else {
                comparison.unavailable += 1;
                continue;
            };
            comparison.pairs += 1;
            comparison.equal_pairs += u64::from(server == tokenizer);
            add_to(&mut comparison.server_tokens, server);
            add_to(&mut comparison.tokenizer_tokens, tokenizer);
        }
    }

    fn add_waits(&mut self, record: &Record) -> Result<()> {
        self.abandoned_wait.add(record.duration_ms.filter(|_| record.is_abandoned_wait()))?;
        let stated = record.server_timing.unwrap_or_default();
        let (queue, prefill) =
            record.ttft_parts.map_or((stated.queue_ms, stated.prefill_ms), |parts| {
                (parts.queue_ms, parts.prefill_ms)
            });
        self.queue.add(queue)?;
        self.prefill.add(prefill)?;
        if let Some(stalled) = record.stalled_ms {
            self.summary.stalled_ms.get_or_insert_default().add(stalled);
        }
        if let Some(ms) = record.stalled_others_ms {
            *self.summary.stalled_others_ms.get_or_insert_default() += ms;
        }
        if let Some((cached, input)) =
            record.usage.and_then(|usage| usage.cached_tokens.zip(usage.input_tokens))
        {
            self.cached[0] += u64::from(cached.min(input));
            self.cached[1] += u64::from(input);
        }
        self.culprits.add(record);
        Ok(())
    }

    fn rank(&mut self, record: &Record) {
        let Some(duration_ms) = record.duration_ms else { return };
        let lost_ms = record.lost_ms();
        let Summary { slowest, longest_waits, .. } = &mut self.summary;
        ranking::offer(slowest, SLOWEST, |it| it.duration_ms, duration_ms, || Slow::of(record));
        if lost_ms > 0.0 {
            ranking::offer(longest_waits, SLOWEST, |it| it.lost_ms, lost_ms, || Slow::of(record));
        }
    }

    /// The seconds over which an engine worked on these requests. Where they were chosen by when they ended, as
    /// on the live page, one long stream began long before the others, and must not stretch that time. The
    /// same goes for the last end of requests that were chosen by when they began.
    pub fn working_seconds(&self) -> Option<f64> {
        let (starts, ends) = self.starts.zip(self.ends)?;
        let whole = Period { first: starts.first, last: ends.last }.seconds();
        let usual_duration = self.duration.percentiles().map_or(whole, |it| it.p90 / 1e3);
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
        Summary {
            ttft_ms: self.ttft.percentiles(),
            tpot_ms: self.tpot.percentiles(),
            tokens_per_chunk: self.tokens_per_chunk.percentiles().map(|found| found.mean),
            max_gap_ms: self.max_gap.percentiles(),
            duration_ms: self.duration.percentiles(),
            abandoned_wait_ms: self.abandoned_wait.percentiles(),
            schedule_delay_ms: self.schedule_delay.percentiles(),
            ttft_from_due_ms: self.ttft_from_due.percentiles(),
            duration_from_due_ms: self.duration_from_due.percentiles(),
            queue_ms: self.queue.percentiles(),
            prefill_ms: self.prefill.percentiles(),
            stalled_ms: summary.stalled_ms.map(|stalled| stalled.rounded()),
            cached_input_share: ratio(self.cached[0], self.cached[1] as f64),
            culprits: self.culprits.top(suspects),
            spending: summary.spending.rounded(),
            ..summary
        }
    }
}
