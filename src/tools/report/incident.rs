//! What the HTML report shows beside the summary: figures over time, and the timeline's lanes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use super::compare::Comparison;
use crate::tools::output::Output;
use findings::page::Document;
use findings::{
    Finding, Lane, Measure, Merge, Notable, Period, Periods, Report, Tally, Topic, band_of, tables,
    tiles,
};
use record::{Figure, Outcome, Record};

/// The page holds so many requests in a row, and beside them those to which its links lead.
const MOST_IN_A_ROW: usize = 10_000;

#[derive(Default)]
struct Interval {
    /// Microseconds of TTFT, and of TPOT.
    latencies: [Option<Histogram<u32>>; 2],
    requests: u64,
    failed: u64,
    refused: u64,
    gave_up: u64,
    output_tokens: u64,
    notable: Notable<12>,
}

impl Merge for Interval {
    fn merge_in(&mut self, other: Self) {
        self.requests += other.requests;
        self.failed += other.failed;
        self.refused += other.refused;
        self.gave_up += other.gave_up;
        for (sum, part) in self.latencies.iter_mut().zip(other.latencies) {
            match sum.as_mut().zip(part.as_ref()) {
                // These histograms grow as they need to, so adding cannot fail.
                Some((sum, part)) => _ = sum.add(part),
                None => *sum = sum.take().or(part),
            }
        }
        self.output_tokens.merge_in(other.output_tokens);
        self.notable.merge_in(other.notable);
    }
}

/// A record with its place in the log.
type Numbered = (u64, Arc<Record>);

#[derive(Default)]
pub struct Incident {
    intervals: Periods<Interval>,
    count: u64,
    notable: Notable<400>,
    /// One request for each point of the distributions of TTFT and of TPOT.
    by_band: BTreeMap<(Figure, i32), Numbered>,
    latest: VecDeque<Numbered>,
    /// The lanes around the longest wait so far, once they are all there.
    around_worst: VecDeque<Numbered>,
    longest_wait: f64,
    since_worst: usize,
}

impl Incident {
    pub fn add(&mut self, record: Arc<Record>) {
        self.count += 1;
        let interval = self.intervals.at(record.start.0);
        interval.requests += 1;
        interval.failed += u64::from(record.outcome.is_failure());
        interval.refused += u64::from(record.outcome == Outcome::Rejected);
        interval.gave_up += u64::from(record.is_abandoned_wait());
        for sequence in record.sequences.iter().filter(|_| record.outcome == Outcome::Ok) {
            for (histogram, figure) in
                interval.latencies.iter_mut().zip([Figure::Ttft, Figure::Tpot])
            {
                let Some(ms) = sequence.sample(figure) else { continue };
                self.by_band
                    .entry((figure, band_of(ms)))
                    .or_insert_with(|| (self.count, Arc::clone(&record)));
                let histogram = histogram.get_or_insert_with(|| {
                    Histogram::new(2).expect("two digits are a valid precision")
                });
                // It grows to hold any value below 2^62, and a record's times are far smaller.
                _ = histogram.record((ms * 1e3) as u64);
            }
        }
        interval.output_tokens.merge_in(record.total_output_tokens().unwrap_or(0));
        interval.notable.add(self.count, &record);
        self.notable.add(self.count, &record);

        self.since_worst =
            if record.wait_ms() > self.longest_wait { 0 } else { self.since_worst + 1 };
        self.longest_wait = self.longest_wait.max(record.wait_ms());
        self.latest.push_back((self.count, record));
        self.latest.drain(..self.latest.len().saturating_sub(MOST_IN_A_ROW));
        if self.since_worst >= MOST_IN_A_ROW / 2
            && self.latest.len() == MOST_IN_A_ROW
            && self.around_worst.is_empty()
        {
            self.around_worst = self.latest.clone();
        } else if self.since_worst == 0 {
            self.around_worst.clear();
        }
    }

    /// The requests to which links lead, and with them a long run of requests if `is_whole`.
    pub fn lanes(&self, is_whole: bool) -> Vec<Lane> {
        let run = if self.around_worst.is_empty() { &self.latest } else { &self.around_worst };
        let run = run
            .iter()
            .filter(|_| is_whole)
            .chain(self.by_band.values())
            .map(|(number, it)| (*number, it));
        let of_intervals = self
            .intervals
            .each()
            .flat_map(|(_, it)| it)
            .filter(|_| is_whole)
            .flat_map(|it| it.notable.records());
        let distinct: BTreeMap<_, _> =
            run.chain(of_intervals).chain(self.notable.records()).collect();
        distinct.into_values().cloned().map(Lane::ended).collect()
    }

    /// Sums the tally up. `command` reads the same records again, if they were kept.
    pub fn conclude(
        self,
        title: &str,
        command: Option<String>,
        tally: Tally,
        selection: String,
    ) -> (Report, Page) {
        let distributions = json!({"TTFT": tally.all.distribution(Measure::Ttft).bands(), "TPOT": tally.all.distribution(Measure::Tpot).bands()});
        let title =
            if selection.is_empty() { title.into() } else { format!("{title}, only {selection}") };
        let report = tally.into_report(selection);
        let mut findings = report.findings.clone();
        findings.extend(
            (report.all.requests == 0 && findings.is_empty())
                .then(|| Finding::new(Topic::Doubt, tables::emptiness(&report))),
        );
        let spent = report.backdrop.periods.each().map(|(_, period)| period);
        let intervals: Vec<_> = self
            .intervals
            .each()
            .zip(spent)
            .map(|((time, it), spent)| point(time, it.unwrap_or(&Interval::default()), spent))
            .collect();
        let data = json!({
            "title": title, "command": command, "start": report.all.start, "seconds": report.all.seconds, "requests": report.all.requests,
            "findings": Finding::for_page(&findings), "tiles": tiles(&report, report.all.seconds, None), "tables": tables::tables(&report, false),
            "interval_ms": self.intervals.length_ms(), "intervals": intervals, "distributions": distributions,
            "lanes": self.lanes(true),
        });
        (report, Page(data))
    }
}

fn point(time: u64, interval: &Interval, spent: Option<&Period>) -> Value {
    let [ttft, tpot] = interval.latencies.each_ref().map(|micros| {
        let micros = micros.as_ref()?;
        let ms = |share| micros.median_equivalent(micros.value_at_quantile(share)) as f64 / 1e3;
        Some([0.5, 0.9, 0.99].map(ms))
    });
    let Interval { requests, failed, refused, gave_up, output_tokens, .. } = interval;
    let work: BTreeMap<_, _> = spent
        .iter()
        .flat_map(|it| &it.0)
        .filter_map(|(tenant, it)| Some((tenant, it.engine_ms?)))
        .collect();
    json!({
        "time": time, "ttft_ms": ttft, "tpot_ms": tpot,
        "requests": requests, "failed": failed, "refused": refused, "gave_up": gave_up,
        "output_tokens": output_tokens,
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

    /// Adds the requests of the log that this one is compared with. Only links that name that side lead to them.
    pub fn with_base(mut self, mut base: Self) -> Self {
        self.0["base_lanes"] = base.0["lanes"].take();
        self
    }

    pub fn write(mut self, output: &Output, comparison: Option<&Comparison>) -> Result<()> {
        self.0["comparison"] = comparison.map(Comparison::for_page).unwrap_or_default();
        output.write_page(Document::Report, self.0)
    }
}
