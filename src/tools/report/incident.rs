//! What the HTML report shows beside the summary: figures over time, and the timeline's lanes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use super::summary::Report;
use super::tally::Tally;
use crate::page::{self, Document};
use crate::record::{Figure, Lane, Outcome, Record, unix_millis};
use crate::tools::output::Output;

const MOST_INTERVALS: u64 = 200;
const MOST_LANES: usize = 10_000;

struct Interval {
    /// Microseconds of TTFT, and of TPOT.
    latencies: [Histogram<u32>; 2],
    /// Requests, failures, and abandoned waits.
    counts: [u64; 3],
}

impl Interval {
    fn new() -> Result<Self> {
        Ok(Self { latencies: [Histogram::new(2)?, Histogram::new(2)?], counts: [0; 3] })
    }
}

#[derive(Default)]
pub struct Incident {
    /// An interval is a second, doubled this many times.
    doublings: u32,
    intervals: BTreeMap<u64, Interval>,
    latest: VecDeque<Arc<Lane>>,
    /// The lanes around the longest wait so far, once they are all there.
    around_worst: VecDeque<Arc<Lane>>,
    longest_wait: f64,
    since_worst: usize,
}

impl Incident {
    pub fn add(&mut self, record: &Record) -> Result<()> {
        let interval =
            self.interval((unix_millis(record.start.0) / 1e3) as u64 >> self.doublings)?;
        let counted = [true, record.outcome.is_failure(), record.is_abandoned_wait()];
        interval
            .counts
            .iter_mut()
            .zip(counted)
            .for_each(|(count, applies)| *count += u64::from(applies));
        for sequence in record.sequences.iter().filter(|_| record.outcome == Outcome::Ok) {
            for (histogram, ms) in interval
                .latencies
                .iter_mut()
                .zip([Figure::Ttft, Figure::Tpot].map(|it| sequence.sample(it)))
            {
                ms.map(|ms| histogram.record((ms * 1e3) as u64)).transpose()?;
            }
        }
        self.coarsen()?;

        self.latest.push_back(Arc::new(Lane::of(record)));
        self.latest.drain(..self.latest.len().saturating_sub(MOST_LANES));
        self.since_worst =
            if record.lost_ms() > self.longest_wait { 0 } else { self.since_worst + 1 };
        self.longest_wait = self.longest_wait.max(record.lost_ms());
        if self.since_worst >= MOST_LANES / 2
            && self.latest.len() == MOST_LANES
            && self.around_worst.is_empty()
        {
            self.around_worst = self.latest.clone();
        } else if self.since_worst == 0 {
            self.around_worst.clear();
        }
        Ok(())
    }

    fn interval(&mut self, number: u64) -> Result<&mut Interval> {
        Ok(match self.intervals.entry(number) {
            std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::btree_map::Entry::Vacant(place) => place.insert(Interval::new()?),
        })
    }

    fn span(&self) -> Option<std::ops::RangeInclusive<u64>> {
        Some(*self.intervals.keys().next()?..=*self.intervals.keys().next_back()?)
    }

    fn coarsen(&mut self) -> Result<()> {
        while self.span().is_some_and(|span| span.end() - span.start() > MOST_INTERVALS) {
            self.doublings += 1;
            for (number, half) in std::mem::take(&mut self.intervals) {
                let whole = self.interval(number / 2)?;
                whole.counts.iter_mut().zip(half.counts).for_each(|(sum, count)| *sum += count);
                whole
                    .latencies
                    .iter_mut()
                    .zip(half.latencies)
                    .try_for_each(|(sum, part)| sum.add(part))?;
            }
        }
        Ok(())
    }

    /// Sums the tally up, and writes the page. The summary outlives a failure to write.
    pub fn write(
        self,
        output: &Output,
        title: &str,
        tally: Tally,
        selection: String,
    ) -> (Report, Result<()>) {
        let interval_ms = 1000u64 << self.doublings;
        let point = |number: u64| {
            let interval = self.intervals.get(&number);
            let percentiles = |figure: usize| {
                let micros =
                    Some(&interval?.latencies[figure]).filter(|micros| !micros.is_empty())?;
                Some([0.5, 0.9, 0.99].map(|share| {
                    micros.median_equivalent(micros.value_at_quantile(share)) as f64 / 1e3
                }))
            };
            let [requests, failed, gave_up] = interval.map_or([0; 3], |interval| interval.counts);
            json!({"time": number * interval_ms, "ttft_ms": percentiles(0), "tpot_ms": percentiles(1), "requests": requests, "failed": failed, "gave_up": gave_up})
        };
        let intervals: Vec<Value> = self.span().into_iter().flatten().map(point).collect();
        let distributions = json!({"TTFT": tally.all.ttft.bands(), "TPOT": tally.all.tpot.bands()});
        let title =
            if selection.is_empty() { title.into() } else { format!("{title}, only {selection}") };
        let report = tally.into_report(selection);
        let lanes = if self.around_worst.is_empty() { &self.latest } else { &self.around_worst };
        let data = json!({"title": title, "report": report, "interval_ms": interval_ms, "intervals": intervals, "distributions": distributions, "lanes": lanes});
        let written = page::self_contained(Document::Report, &data)
            .map_err(Into::into)
            .and_then(|page| output.replace_with(&page));
        (report, written)
    }
}
