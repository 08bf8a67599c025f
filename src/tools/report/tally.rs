//! Adds records up into a summary.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;

use super::Presentation;
use super::summary::{Goodput, Percentiles, Report, Slow, Summary};
use crate::config::Slo;
use crate::record::slo;
use crate::record::{Outcome, Record, TokenSource};

const REPORT_VERSION: u32 = 1;
const MOST_MODELS: usize = 100;
const SLOWEST: usize = 5;

pub struct Tally {
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    pub skipped_lines: u64,
    filtered_out: u64,
    targets: Option<Slo>,
    all: Group,
    models: Option<BTreeMap<String, Group>>,
}

impl Tally {
    pub fn new(presentation: &Presentation, by_model: bool) -> Self {
        Self {
            since: None,
            until: None,
            skipped_lines: 0,
            filtered_out: 0,
            targets: presentation.targets(),
            all: Group::default(),
            models: by_model.then(BTreeMap::new),
        }
    }

    pub fn add(&mut self, record: &Record) -> Result<()> {
        let start =
            humantime::parse_rfc3339_weak(&record.start).context("its start is not a UTC time")?;
        if self.since.is_some_and(|since| start < since)
            || self.until.is_some_and(|until| start >= until)
        {
            self.filtered_out += 1;
            return Ok(());
        }
        self.all.add(record, start, self.targets.as_ref())?;
        if let Some(models) = &mut self.models {
            let model = record.model.as_deref().unwrap_or("unknown");
            // A name that has only been refused is more likely a typo than a model.
            let gets_group = models.len() < MOST_MODELS
                && (record.outcome != Outcome::Rejected || models.len() < MOST_MODELS / 2);
            let name = if gets_group || models.contains_key(model) { model } else { "other" };
            models.entry(name.into()).or_default().add(record, start, self.targets.as_ref())?;
        }
        Ok(())
    }

    pub fn into_report(self) -> Report {
        let models =
            self.models.into_iter().flatten().map(|(name, group)| (name, group.into_summary()));
        let Self { skipped_lines, filtered_out, .. } = self;
        Report {
            v: REPORT_VERSION,
            all: self.all.into_summary(),
            models: models.collect(),
            skipped_lines,
            filtered_out,
        }
    }
}

#[derive(Default)]
struct Group {
    summary: Summary,
    /// The first start, the last start and the last end.
    times: Option<[SystemTime; 3]>,
    ttft: Distribution,
    tpot: Distribution,
    tokens_per_chunk: Distribution,
    max_gap: Distribution,
    duration: Distribution,
}

fn add_to(sum: &mut Option<u64>, count: u64) {
    *sum = Some(sum.unwrap_or(0).saturating_add(count));
}

impl Group {
    fn add(&mut self, record: &Record, start: SystemTime, targets: Option<&Slo>) -> Result<()> {
        let logged_end = || humantime::parse_rfc3339_weak(record.end.as_deref()?).ok();
        let end = record
            .duration_ms
            .map(|ms| start + Duration::from_secs_f64(ms / 1e3))
            .or_else(logged_end)
            .unwrap_or(start);
        let [first, last, latest_end] = self.times.unwrap_or([start, start, end]);
        self.times = Some([first.min(start), last.max(start), latest_end.max(end)]);

        let summary = &mut self.summary;
        summary.requests += 1;
        *summary.outcomes.entry(record.outcome).or_default() += 1;
        record.unmeasured.inspect(|reason| *summary.unmeasured.entry(*reason).or_default() += 1);
        record
            .processed_input_tokens()
            .inspect(|(_, tokens)| add_to(&mut summary.input_tokens, *tokens));
        for (source, tokens) in record.output_tokens() {
            add_to(&mut summary.output_tokens, tokens);
            let sum = summary.output_tokens_by_source.entry(source).or_default();
            *sum = sum.saturating_add(tokens);
        }
        if let Some(targets) = targets {
            let (goodput, verdict) =
                (summary.goodput.get_or_insert_default(), slo::verdict(targets, record));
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
        if record.outcome == Outcome::Ok {
            self.duration.add(record.duration_ms)?;
            for sequence in &record.sequences {
                self.ttft.add(sequence.ttft_ms)?;
                self.tpot.add(sequence.tpot_ms)?;
                if let Some(source) = sequence.tpot_ms.and(sequence.token_source) {
                    *self.summary.tpot_samples_by_source.entry(source).or_default() += 1;
                }
                self.tokens_per_chunk.add(sequence.tokens_per_chunk)?;
                self.max_gap.add(sequence.max_gap_ms)?;
            }
        }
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

    fn rank(&mut self, record: &Record) {
        let (slowest, Some(duration_ms)) = (&mut self.summary.slowest, record.duration_ms) else {
            return;
        };
        let rank = slowest.partition_point(|slow| slow.duration_ms >= duration_ms);
        if rank < SLOWEST {
            let slow = Slow {
                start: record.start.clone(),
                request_id: record.request_id.clone(),
                model: record.model.clone(),
                outcome: record.outcome,
                duration_ms,
                ttft_ms: record.ttft_ms,
                output_tokens: record.total_output_tokens(),
            };
            slowest.insert(rank, slow);
            slowest.truncate(SLOWEST);
        }
    }

    fn into_summary(self) -> Summary {
        let mut summary = self.summary;
        let Some([first, last, end]) = self.times else { return summary };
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
            ..summary
        }
    }
}

/// Percentiles within 0.05%, and an exact mean, minimum and maximum.
#[derive(Default)]
struct Distribution {
    micros: Option<Histogram<u64>>,
    sum: f64,
    range: Option<(f64, f64)>,
}

impl Distribution {
    fn add(&mut self, ms: Option<f64>) -> Result<()> {
        let Some(ms) = ms else { return Ok(()) };
        let micros = match &mut self.micros {
            Some(micros) => micros,
            empty => empty.insert(Histogram::new(3)?),
        };
        micros.record((ms * 1e3).round() as u64)?;
        self.sum += ms;
        self.range = Some(self.range.map_or((ms, ms), |(min, max)| (min.min(ms), max.max(ms))));
        Ok(())
    }

    fn percentiles(&self) -> Option<Percentiles> {
        let (micros, (min, max)) = (self.micros.as_ref()?, self.range?);
        let count = micros.len();
        let [p50, p90, p95, p99] = [50, 90, 95, 99].map(|percent| {
            // The nearest rank. Aiming between two ranks keeps rounding from choosing the next one.
            let quantile = ((count * percent).div_ceil(100) as f64 - 0.5) / count as f64;
            (micros.median_equivalent(micros.value_at_quantile(quantile)) as f64 / 1e3)
                .clamp(min, max)
        });
        Some(Percentiles {
            count,
            mean: (self.sum / count as f64 * 1e3).round() / 1e3,
            min,
            p50,
            p90,
            p95,
            p99,
            max,
        })
    }
}
