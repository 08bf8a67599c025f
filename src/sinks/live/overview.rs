//! The last few minutes at a glance, for the live page and the demo's summary.

use std::collections::{BTreeMap, VecDeque};

use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use super::slowest::{KEPT, ROWS, SlowRow};
use crate::base::clock::Stamp;
use crate::metrics::store::Snapshot;
use crate::metrics::store::histogram::Histogram;
use crate::pipeline::{OpenRequest, Phase};

use crate::record::{ByCause, Cause, Outcome, TokenSource, millis};

/// Each point covers this many ticks, so that sparse traffic still gives a line.
const WINDOW_TICKS: usize = 5;

#[derive(Serialize)]
pub struct Overview {
    pub version: &'static str,
    pub upstream: String,
    pub measuring: bool,
    pub now: f64,
    /// When the process started, and with it the totals.
    pub since: f64,
    pub explains: bool,
    /// Exchanges that held no generation.
    pub other_traffic: u64,
    pub forwarded_routes: BTreeMap<String, u64>,
    pub points: Vec<Point>,
    pub outcomes: BTreeMap<String, BTreeMap<Outcome, u64>>,
    pub oldest: Vec<OpenRow>,
    pub slowest: Vec<SlowRow>,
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
    pub in_flight: usize,
    pub waiting: usize,
    pub stalled: usize,
    /// The requests that ended in the window, and those of them that failed through no fault of the client.
    pub ended: u64,
    pub failed: u64,
    /// Those that left before their first token.
    pub gave_up: u64,
    /// The time that requests spent in the queue, and stalled, for each second of the window.
    pub queued_per_second: f64,
    pub stalled_per_second: BTreeMap<Cause, f64>,
}

#[derive(Serialize)]
pub struct OpenRow {
    request_id: String,
    labels: BTreeMap<String, String>,
    model: Option<String>,
    protocol: &'static str,
    phase: Phase,
    age_ms: f64,
    silent_ms: f64,
    stalled: bool,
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
    ended: [u64; Outcome::ALL.len()],
    gave_up: u64,
    queued_seconds: f64,
    stalled_ms: ByCause,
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
    pub fn tick(&mut self, snapshot: &Snapshot, open: &[OpenRequest], now: Stamp) {
        let expiries = snapshot.totals.expiries;
        if std::mem::replace(&mut self.expiries_seen, expiries) != expiries {
            // The totals have fallen, so no window may span this moment.
            self.window.clear();
        }
        let mut totals = Totals { at: now, ..Totals::default() };
        for set in &snapshot.sets {
            crate::base::threads::breathe();
            let series = set.series();
            series.first_token.iter().for_each(|class| totals.first_token.merge(class));
            series.token_gap.iter().for_each(|source| totals.token_gap.merge(source));
            totals.chunk_sourced_gaps += series.token_gap[TokenSource::Chunks as usize].count;
            totals.tokens_per_chunk.merge(&series.tokens_per_chunk);
            totals.tokens += series.output_tokens.iter().sum::<u64>();
            totals.gave_up += series.abandoned_wait.count;
            totals.chunks += series.chunks;
            for counts in series.requests {
                totals.ended.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            }
            totals.queued_seconds += series.queue_wait.iter().map(|waits| waits.sum).sum::<f64>();
            totals.stalled_ms.add(series.stalled_ms);
        }
        if let Some(earlier) = self.window.front() {
            self.points.push_back(Self::point(open, earlier, &totals));
        }
        self.window.push_back(totals);
        self.window.drain(..self.window.len().saturating_sub(WINDOW_TICKS));
        let most_points = (KEPT.as_secs() / Self::TICK.as_secs()) as usize;
        self.points.drain(..self.points.len().saturating_sub(most_points));
    }

    fn point(open: &[OpenRequest], earlier: &Totals, latest: &Totals) -> Point {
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

        let ended = |outcome: Outcome| {
            latest.ended[outcome as usize].saturating_sub(earlier.ended[outcome as usize])
        };
        let (mut stalled, mut stalled_earlier) = (latest.stalled_ms, earlier.stalled_ms);
        let mut stalled = |cause| (*stalled.of(cause) - *stalled_earlier.of(cause)).max(0.0) / 1e3;
        Point {
            ended: Outcome::ALL.into_iter().map(ended).sum(),
            failed: Outcome::ALL
                .into_iter()
                .filter(|outcome| outcome.is_failure())
                .map(ended)
                .sum(),
            gave_up: latest.gave_up.saturating_sub(earlier.gave_up),
            queued_per_second: (latest.queued_seconds - earlier.queued_seconds).max(0.0) / seconds,
            stalled_per_second: Cause::ALL.map(|cause| (cause, stalled(cause) / seconds)).into(),
            time: unix_seconds(latest.at),
            ttft_ms: percentiles(&latest.first_token, &earlier.first_token),
            itl_ms: percentiles(&latest.token_gap, &earlier.token_gap),
            itl_chunk_share: per(chunk_sourced as f64, &latest.token_gap, &earlier.token_gap),
            tokens_per_chunk: per(sizes.sum - earlier_sizes.sum, sizes, earlier_sizes),
            tokens_per_second: latest.tokens.saturating_sub(earlier.tokens) as f64 / seconds,
            chunks_per_second: latest.chunks.saturating_sub(earlier.chunks) as f64 / seconds,
            in_flight: open.len(),
            waiting: open.iter().filter(|request| request.phase == Phase::Waiting).count(),
            stalled: open.iter().filter(|request| request.is_hung).count(),
        }
    }

    pub fn overview(
        &self,
        snapshot: Snapshot,
        mut open: Vec<OpenRequest>,
        slowest: Vec<SlowRow>,
        now: Stamp,
    ) -> Overview {
        let mut outcomes: BTreeMap<String, BTreeMap<Outcome, u64>> = BTreeMap::new();
        for set in &snapshot.sets {
            let counts = outcomes.entry(set.labels.model().to_owned()).or_default();
            let requests = set.series().requests;
            let ended = requests.iter().flat_map(|row| Outcome::ALL.iter().zip(row));
            for (outcome, count) in ended.filter(|(_, count)| **count > 0) {
                *counts.entry(*outcome).or_default() += count;
            }
        }
        open.sort_unstable_by_key(OpenRequest::urgency);
        let oldest = open.into_iter().take(ROWS).map(|request| OpenRow {
            labels: request.origin.labels.clone(),
            request_id: request.id,
            model: request.description.model,
            protocol: request.description.dialect.name,
            phase: request.phase,
            age_ms: millis(request.age),
            silent_ms: millis(request.silence),
            stalled: request.is_hung,
        });
        Overview {
            version: env!("CARGO_PKG_VERSION"),
            upstream: snapshot.config.http_upstream().map(ToString::to_string).unwrap_or_default(),
            measuring: snapshot.config.measure,
            now: unix_seconds(now),
            since: unix_seconds(Stamp::default()),
            forwarded_routes: snapshot.forwarded_routes,
            explains: snapshot.config.measure && snapshot.config.explain.enabled,
            other_traffic: snapshot.totals.other_traffic.iter().sum(),
            points: self.points.iter().cloned().collect(),
            outcomes,
            oldest: oldest.collect(),
            slowest,
        }
    }
}

fn unix_seconds(at: Stamp) -> f64 {
    at.wall_time().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
