//! The last few minutes at a glance, for the live page and the demo's summary.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;

use super::recent::KEPT;
use crate::metrics::store::Snapshot;
use crate::metrics::store::histogram::Histogram;
use base::time::{Moment, Stamp};
use tokenclock_core::pipeline::{InFlight, Phase};

use record::{Ledger, Outcome, Part, TokenSource};

/// Each point covers this many ticks, so that sparse traffic still gives a line.
const WINDOW_TICKS: usize = 5;
const MOST_TENANTS: usize = 8;

#[derive(Serialize)]
pub struct Overview {
    pub version: &'static str,
    pub upstream: String,
    pub measuring: bool,
    pub now: f64,
    /// When the process started, and with it the totals.
    pub since: f64,
    /// Exchanges that held no generation.
    pub other_traffic: u64,
    pub forwarded_routes: BTreeMap<String, u64>,
    pub points: Vec<Point>,
    /// Since the start.
    pub outcomes: BTreeMap<Outcome, u64>,
}

#[derive(Clone, Serialize)]
pub struct Point {
    /// Seconds since 1970.
    pub time: f64,
    /// p50, p90 and p99.
    pub ttft_ms: Option<[f64; 3]>,
    pub itl_ms: Option<[f64; 3]>,
    /// The share of `itl_ms` that is gaps between chunks, whose tokens the server did not state.
    pub itl_chunk_share: Option<f64>,
    /// The mean, over the sequences that ended with a count.
    pub tokens_per_chunk: Option<f64>,
    pub tokens_per_second: f64,
    pub chunks_per_second: f64,
    pub in_flight: u64,
    pub waiting: u64,
    pub stalled: u64,
    /// Where the time went of the requests that ended in the window, for each second of it.
    pub time_ms: Ledger,
    /// Likewise their work, by tenant.
    pub work_ms: BTreeMap<String, f64>,
}

/// Sums over all label sets at one instant.
#[derive(Default)]
struct Totals {
    at: Stamp,
    first_token: Histogram,
    token_gap: Histogram,
    chunk_sourced_gaps: u64,
    tokens_per_chunk: Histogram,
    tokens: u64,
    chunks: u64,
    time_ms: Ledger,
    work_ms: BTreeMap<String, f64>,
}

#[derive(Default)]
pub struct History {
    window: VecDeque<Totals>,
    points: VecDeque<Point>,
    expiries_seen: u64,
}

impl History {
    pub const TICK: Duration = Duration::from_secs(2);

    /// Adds a point.
    pub fn tick(&mut self, snapshot: &Snapshot, in_flight: InFlight, moment: Moment) {
        let expiries = snapshot.totals.expiries;
        if std::mem::replace(&mut self.expiries_seen, expiries) != expiries {
            // The totals have fallen, so no window may span this moment.
            self.window.clear();
        }
        let mut totals = Totals { at: moment.now, ..Totals::default() };
        for set in &snapshot.sets {
            proxy::runtime::threads::breathe();
            let series = set.series();
            series.first_token.iter().for_each(|class| totals.first_token.merge(class));
            series.token_gap.iter().for_each(|source| totals.token_gap.merge(source));
            totals.chunk_sourced_gaps += series.token_gap[TokenSource::Chunks as usize].count;
            totals.tokens_per_chunk.merge(&series.tokens_per_chunk);
            totals.tokens += series.output_tokens.iter().sum::<u64>();

            totals.chunks += series.chunks;
            totals.time_ms.add(&series.time_ms);
            let header_values = set.labels.values.iter().skip(1).map(String::as_str);
            let tenant: Vec<_> = header_values.filter(|value| !value.is_empty()).collect();
            *totals.work_ms.entry(tenant.join(", ")).or_default() +=
                series.prefill_work_ms + series.decode_work_ms;
        }
        if let Some(earlier) = self.window.front() {
            self.points.push_back(Self::point(in_flight, earlier, &totals, moment));
        }
        self.window.push_back(totals);
        self.window.drain(..self.window.len().saturating_sub(WINDOW_TICKS));
        let most_points = (KEPT.as_secs() / Self::TICK.as_secs()) as usize;
        self.points.drain(..self.points.len().saturating_sub(most_points));
    }

    fn point(in_flight: InFlight, earlier: &Totals, latest: &Totals, moment: Moment) -> Point {
        let percentiles = |latest: &Histogram, earlier: &Histogram| {
            let at = |quantile| Some(latest.quantile_since(earlier, quantile)? * 1e3);
            Some([at(0.5)?, at(0.9)?, at(0.99)?])
        };
        let per = |amount: f64, latest: &Histogram, earlier: &Histogram| {
            (latest.count > earlier.count).then(|| amount / (latest.count - earlier.count) as f64)
        };
        let chunk_sourced = latest.chunk_sourced_gaps.saturating_sub(earlier.chunk_sourced_gaps);
        let (sizes, earlier_sizes) = (&latest.tokens_per_chunk, &earlier.tokens_per_chunk);
        let seconds = latest.at.since(earlier.at).as_secs_f64().max(1e-3);

        let mut time_ms = Ledger::default();
        for part in Part::ALL {
            time_ms[part] = (latest.time_ms[part] - earlier.time_ms[part]).max(0.0) / seconds;
        }
        let work = |(tenant, ms): (&String, &f64)| {
            (tenant.clone(), (ms - earlier.work_ms.get(tenant).unwrap_or(&0.0)) / seconds)
        };
        let work = latest.work_ms.iter().map(work).filter(|(_, ms)| *ms > 0.0).collect();
        Point {
            time_ms: time_ms.rounded(),
            work_ms: busiest_tenants(work),
            time: unix_seconds(moment.wall),
            ttft_ms: percentiles(&latest.first_token, &earlier.first_token),
            itl_ms: percentiles(&latest.token_gap, &earlier.token_gap),
            itl_chunk_share: per(chunk_sourced as f64, &latest.token_gap, &earlier.token_gap),
            tokens_per_chunk: per(sizes.sum - earlier_sizes.sum, sizes, earlier_sizes),
            tokens_per_second: latest.tokens.saturating_sub(earlier.tokens) as f64 / seconds,
            chunks_per_second: latest.chunks.saturating_sub(earlier.chunks) as f64 / seconds,
            in_flight: in_flight.open.iter().sum(),
            waiting: in_flight.open[Phase::Waiting as usize],
            stalled: in_flight.hung.iter().sum(),
        }
    }

    pub fn overview(&self, snapshot: Snapshot, moment: Moment) -> Overview {
        let mut outcomes = BTreeMap::new();
        for set in &snapshot.sets {
            let [unstreamed, streamed] = set.series().requests;
            for outcome in Outcome::ALL {
                if let count @ 1.. = unstreamed[outcome as usize] + streamed[outcome as usize] {
                    *outcomes.entry(outcome).or_default() += count;
                }
            }
        }
        Overview {
            version: env!("CARGO_PKG_VERSION"),
            upstream: snapshot.config.http_upstream().map(ToString::to_string).unwrap_or_default(),
            measuring: snapshot.config.measure,
            now: unix_seconds(moment.wall),
            since: unix_seconds(moment.wall_time(Stamp::default())),
            forwarded_routes: snapshot.forwarded_routes,
            other_traffic: snapshot.totals.other_traffic.iter().sum(),
            points: self.points.iter().cloned().collect(),
            outcomes,
        }
    }
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// The rest are added to `other`, which may be there already, as the label of tenants that got no series of their own.
fn busiest_tenants(mut work_ms: BTreeMap<String, f64>) -> BTreeMap<String, f64> {
    for (_, ms) in base::ranking::remove_smallest(&mut work_ms, MOST_TENANTS, |_, ms| *ms) {
        *work_ms.entry("other".into()).or_default() += ms;
    }
    work_ms
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_smallest_tenants_are_added_to_those_that_were_already_other() {
        let tenants = (1..=9).map(|ms| (format!("t{ms}"), f64::from(ms)));
        let work = super::busiest_tenants(tenants.chain([("other".into(), 100.0)]).collect());
        assert_eq!((work.len(), work["other"]), (8, 103.0));
    }
}
