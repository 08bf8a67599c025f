//! What the HTML report shows beside the summary: figures over time, and the timeline's lanes.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use super::compare::Comparison;
use crate::tools::output::Output;
use base::ranking;
use findings::page::{self, Document};
use findings::{Lane, Measure, Merge, Period, Periods, Report, Tally, tables, tiles};
use record::{Figure, Outcome, Record};

const MOST_LANES: usize = 10_000;
/// For each period and measure. It is as many as a table lists, so that each of its rows has a lane.
const MOST_NOTABLE: usize = 5;

#[derive(Default)]
struct Interval {
    /// Microseconds of TTFT, and of TPOT.
    latencies: [Option<Histogram<u32>>; 2],
    /// Requests, failures, refusals and abandoned waits.
    counts: [u64; 4],
    /// The requests with most of each of a lane's measures.
    notable: [Vec<(f64, Arc<Record>)>; 5],
}

fn offer(notable: &mut Vec<(f64, Arc<Record>)>, amount: f64, record: &Arc<Record>) {
    ranking::offer(notable, MOST_NOTABLE, |it| it.0, amount, || (amount, Arc::clone(record)));
}

impl Merge for Interval {
    fn merge(&mut self, other: Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(sum, count)| *sum += count);
        for (sum, part) in self.latencies.iter_mut().zip(other.latencies) {
            match sum.as_mut().zip(part.as_ref()) {
                // These histograms grow as they need to, so adding cannot fail.
                Some((sum, part)) => _ = sum.add(part),
                None => *sum = sum.take().or(part),
            }
        }
        for (ours, theirs) in self.notable.iter_mut().zip(other.notable) {
            theirs.iter().for_each(|(amount, record)| offer(ours, *amount, record));
        }
    }
}

#[derive(Default)]
pub struct Incident {
    intervals: Periods<Interval>,
    latest: VecDeque<Arc<Record>>,
    /// The lanes around the longest wait so far, once they are all there.
    around_worst: VecDeque<Arc<Record>>,
    longest_wait: f64,
    since_worst: usize,
}

impl Incident {
    pub fn add(&mut self, record: Arc<Record>) {
        let interval = self.intervals.at(record.start.0);
        let counted = [
            true,
            record.outcome.is_failure(),
            record.outcome == Outcome::Rejected,
            record.is_abandoned_wait(),
        ];
        interval
            .counts
            .iter_mut()
            .zip(counted)
            .for_each(|(count, applies)| *count += u64::from(applies));
        for sequence in record.sequences.iter().filter(|_| record.outcome == Outcome::Ok) {
            for (histogram, figure) in
                interval.latencies.iter_mut().zip([Figure::Ttft, Figure::Tpot])
            {
                let Some(ms) = sequence.sample(figure) else { continue };
                let histogram = histogram.get_or_insert_with(|| {
                    Histogram::new(2).expect("two digits are a valid precision")
                });
                // It grows to hold any value below 2^62, and a record's times are far smaller.
                _ = histogram.record((ms * 1e3) as u64);
            }
        }
        for (notable, (_, amount)) in interval.notable.iter_mut().zip(Lane::measures(&record)) {
            offer(notable, amount, &record);
        }

        self.since_worst =
            if record.wait_ms() > self.longest_wait { 0 } else { self.since_worst + 1 };
        self.longest_wait = self.longest_wait.max(record.wait_ms());
        self.latest.push_back(record);
        self.latest.drain(..self.latest.len().saturating_sub(MOST_LANES));
        if self.since_worst >= MOST_LANES / 2
            && self.latest.len() == MOST_LANES
            && self.around_worst.is_empty()
        {
            self.around_worst = self.latest.clone();
        } else if self.since_worst == 0 {
            self.around_worst.clear();
        }
    }

    /// Sums the tally up. `files` are the logs, as a command would name them.
    pub fn conclude(
        self,
        title: &str,
        files: &str,
        tally: Tally,
        selection: String,
    ) -> (Report, Page) {
        let distributions = json!({"TTFT": tally.all.distribution(Measure::Ttft).bands(), "TPOT": tally.all.distribution(Measure::Tpot).bands()});
        let title =
            if selection.is_empty() { title.into() } else { format!("{title}, only {selection}") };
        let report = tally.into_report(selection);
        let spent = report.backdrop.periods.each().map(|(_, period)| period);
        let intervals: Vec<_> = self
            .intervals
            .each()
            .zip(spent)
            .map(|((time, it), spent)| point(time, it, spent))
            .collect();
        let notable = self
            .intervals
            .each()
            .flat_map(|(_, it)| it)
            .flat_map(|it| it.notable.iter().flatten())
            .map(|(_, record)| record);
        let run = if self.around_worst.is_empty() { &self.latest } else { &self.around_worst };
        let mut seen = HashSet::new();
        let lanes = run
            .iter()
            .chain(notable)
            .filter(|record| seen.insert(Arc::as_ptr(record)))
            .cloned()
            .map(Lane::ended);
        let data = json!({
            "title": title, "files": files, "start": report.all.start, "seconds": report.all.seconds, "requests": report.all.requests,
            "findings": report.findings, "tiles": tiles(&report, None), "tables": tables::tables(&report, false),
            "interval_ms": self.intervals.length_ms(), "intervals": intervals, "distributions": distributions,
            "lanes": lanes.collect::<Vec<_>>(),
        });
        (report, Page(data))
    }
}

fn point(time: u64, interval: Option<&Interval>, spent: Option<&Period>) -> Value {
    let percentiles =
        |figure: usize| {
            let micros = interval?.latencies[figure].as_ref()?;
            Some([0.5, 0.9, 0.99].map(|share| {
                micros.median_equivalent(micros.value_at_quantile(share)) as f64 / 1e3
            }))
        };
    let [requests, failed, refused, gave_up] = interval.map_or([0; 4], |interval| interval.counts);
    let work: BTreeMap<_, _> = spent
        .iter()
        .flat_map(|it| &it.0)
        .filter_map(|(tenant, it)| Some((tenant, it.engine_ms?)))
        .collect();
    json!({
        "time": time, "ttft_ms": percentiles(0), "tpot_ms": percentiles(1),
        "requests": requests, "failed": failed, "refused": refused, "gave_up": gave_up,
        "time_ms": spent.and_then(|it| it.total().time_ms), "work_ms": work,
    })
}

pub struct Page(Value);

impl Page {
    pub fn with_table(mut self, table: tables::Table) -> Self {
        if let Some(tables) = self.0["tables"].as_array_mut() {
            tables.insert(0, json!(table));
        }
        self
    }

    pub fn write(mut self, output: &Output, comparison: Option<&Comparison>) -> Result<()> {
        self.0["comparison"] = comparison.map(Comparison::for_page).unwrap_or_default();
        output.replace_with(&page::self_contained(Document::Report, &self.0)?)
    }
}
