//! What is published when the proxy is starved of CPU, beside the truth.

use std::time::Duration;

use base::config::{Period, Slo};
use record::{Figure, Record, slo};

use crate::events::Events;
use crate::load::{Load, Opening, PACED, Transport};
use crate::published::Percentiles;
use crate::table::{Bench, heading};
use crate::trial::{Disturbance, Trial, ms};

pub const SSE: Load = Load {
    streams: 200,
    chunks: 60,
    gap: Duration::from_millis(10),
    ramp: Duration::from_millis(1200),
    ..PACED
};
const GRPC: Load = Load { transport: Transport::Grpc, ..SSE };
const PER_CALL: Load = Load { settings: "forwarding.http2_connections=per_call", ..GRPC };
/// How far bounds may miss the truth, which is read on another core's clock.
const SLACK_MS: f64 = 0.5;

#[derive(Default)]
struct Count {
    requests: f64,
    missed_bounds: f64,
    wrong_verdicts: f64,
    exact_ttfts: f64,
    samples: f64,
    doubtful: f64,
    ttft: Percentiles,
    token_gap: Percentiles,
}

/// By `Figure`, the least and the most that each can have been. A write happens somewhere between the two
/// readings of the clock around it, and those lie milliseconds apart if the writer is descheduled in between.
pub fn truth(trial: &Trial, record: &Record) -> [[f64; 2]; 3] {
    let stream = trial.stream_of(record);
    let (before, after) = (stream.writes.borrow(), stream.written.borrow());
    let (last, together) = (before.len() - 1, trial.run.load.chunks_per_write);
    let between =
        |from: usize, to: usize| [ms(after[from], before[to]), ms(before[from], after[to])];
    let gaps = (together..=last).map(|to| between(to - together, to));
    [
        [ms(stream.request_written.get(), before[0]), ms(stream.requested.get(), after[0])],
        between(0, last).map(|span| span / (before.len() - together) as f64),
        gaps.fold([0.0; 2], |[least, most], [low, high]| [low.max(least), high.max(most)]),
    ]
}

/// Targets just beside the truth on either side, so that any error shows as a wrong verdict.
fn wrong_verdicts(record: &Record, figure: Figure, [least, most]: [f64; 2]) -> usize {
    let is_wrong = |margin: &f64| {
        let truth = if *margin < 0.0 { least } else { most };
        if truth + margin < 0.0 {
            return false;
        }
        let target = Some(Period(Duration::from_secs_f64((truth + margin) / 1e3)));
        let slo = match figure {
            Figure::Ttft => Slo { ttft: target, ..Slo::default() },
            Figure::Tpot => Slo { tpot: target, ..Slo::default() },
            Figure::MaxGap => Slo { max_gap: target, ..Slo::default() },
        };
        slo::verdict(&slo, record).is_some_and(|met| met != (*margin > 0.0))
    };
    [-5.0, 5.0].into_iter().filter(is_wrong).count()
}

impl Count {
    fn add(&mut self, trial: &Trial) {
        for record in &trial.records {
            let truths = truth(trial, record);
            for (figure, truth) in Figure::ALL.into_iter().zip(truths) {
                let [low, high] = record.sequences[0].bounds(figure).unwrap();
                let misses = truth[1] < low - SLACK_MS || truth[0] > high + SLACK_MS;
                self.missed_bounds += f64::from(misses);
                self.wrong_verdicts += wrong_verdicts(record, figure, truth) as f64;
            }
            self.exact_ttfts += f64::from(
                record
                    .ttft_ms
                    .is_some_and(|ttft| (truths[0][0] - 1.0..=truths[0][1] + 1.0).contains(&ttft)),
            );
            self.requests += 1.0;
        }
        let scrape = trial.scrape.as_ref().unwrap();
        let streams = || trial.run.streams.iter();
        let ttfts = streams().map(|stream| ms(stream.requested.get(), stream.writes.borrow()[0]));
        self.ttft.add(ttfts, trial, "gen_ai_server_time_to_first_token_seconds");
        let together = trial.run.load.chunks_per_write;
        let gaps = streams().flat_map(|stream| {
            let writes = stream.writes.borrow();
            let gap = |pair: &[_]| ms(pair[0], pair[together]) / together as f64;
            writes.windows(together + 1).map(gap).collect::<Vec<_>>()
        });
        self.token_gap.add(gaps, trial, "tokenclock_inter_token_latency_seconds");
        self.doubtful += scrape.sum("tokenclock_withheld_samples_total");
        // Two for each gap, and five for each request.
        self.samples +=
            2.0 * scrape.sum("tokenclock_output_chunks_total") + 3.0 * trial.records.len() as f64;
    }
}

impl Bench {
    pub async fn late(&mut self) {
        let columns = [
            "Bounds that miss, %",
            "Wrong SLO results",
            "TTFTs within 1 ms, %",
            "Doubtful samples, %",
            "Gaps missing, %",
            "TTFT p50, p90, p99: published (true), ms",
            "Token gaps, likewise",
            "Target",
        ];
        heading("200 streams, 10 ms gaps", &columns);
        let in_step = |load| Load {
            streams: 256,
            is_in_step: true,
            ramp: Duration::from_millis(300),
            ..load
        };
        let mut rows = Vec::new();
        for (name, load) in [("SSE", SSE), ("gRPC", GRPC), ("A connection for each call", PER_CALL)]
        {
            rows.push((format!("{name}, frozen 30 ms in 50"), load, Disturbance::Freeze(30)));
            rows.push((format!("{name}, frozen 80 ms in 100"), load, Disturbance::Freeze(80)));
            rows.push((format!("{name}, not frozen"), load, Disturbance::None));
            rows.push((format!("{name}, 256 streams in step"), in_step(load), Disturbance::None));
        }
        for frozen in [30, 80] {
            let freeze = format!("frozen {frozen} ms in {}", frozen + 20);
            let mut add = |name: &str, load| {
                rows.push((format!("{name}, {freeze}"), load, Disturbance::Freeze(frozen)));
            };
            add("SSE, no opening event", Load { opening: Opening::None, ..SSE });
            add("SSE, opening after the head", Load { opening: Opening::AfterHead, ..SSE });
            add(
                "SSE, opening with the first token",
                Load { opening: Opening::WithFirstToken, ..SSE },
            );
            add(
                "Anthropic",
                Load { events: Events::Anthropic, opening: Opening::AfterHead, ..SSE },
            );
            for (name, load) in [("SSE", SSE), ("gRPC", GRPC)] {
                let stalling = Load { streams: 16, chunks: 300, stalls: 0.007, ..in_step(load) };
                add(&format!("{name}, 16 streams in step with stalls"), stalling);
            }
        }
        let together = Load { chunks: 240, chunks_per_write: 4, ..SSE };
        rows.push((
            "SSE, in step, four events a write".into(),
            in_step(together),
            Disturbance::None,
        ));
        for frozen in [30, 80] {
            let name = format!("SSE with Nagle on, frozen {frozen} ms in {}", frozen + 20);
            rows.push((name, Load { has_nagle: true, ..SSE }, Disturbance::Freeze(frozen)));
        }
        rows.push((
            "SSE with Nagle on, not frozen".into(),
            Load { has_nagle: true, ..SSE },
            Disturbance::None,
        ));
        rows.push((
            "TLS, frozen 30 ms in 50".into(),
            Load { transport: Transport::SseTls, ..SSE },
            Disturbance::Freeze(30),
        ));
        rows.retain(|(name, ..)| self.wants(name));
        for (name, load, disturbance) in rows {
            let mut count = Count::default();
            self.ours(load, disturbance).await.iter().for_each(|trial| count.add(trial));
            let missed = 100.0 * count.missed_bounds / (3.0 * count.requests);
            let exact = 100.0 * count.exact_ttfts / count.requests;
            let doubtful = 100.0 * count.doubtful / count.samples;
            let missing = 100.0 * count.token_gap.missing_share();
            let allowed = |truth: f64| match disturbance {
                Disturbance::Freeze(frozen) => frozen as f64,
                _ => (0.05 * truth).max(1.0),
            };
            let is_unbent =
                [&count.ttft, &count.token_gap].iter().all(|found| found.are_within(allowed));
            let is_true = is_unbent && missed < 0.1 && count.wrong_verdicts == 0.0;
            let (rule, holds) = match (disturbance, load.transport) {
                (Disturbance::None, _) => {
                    ("within 5% or 1 ms, missing < 1", is_unbent && missing < 1.0)
                }
                (_, Transport::Grpc) => ("within a freeze, miss < 0.1, none wrong", is_true),
                _ => (
                    "within a freeze, miss < 0.1, none wrong, TTFTs ≥ 90",
                    is_true && exact >= 90.0,
                ),
            };
            let verdict = self.judge(&name, rule.into(), Some(holds));
            println!(
                "| {name} | {missed:.2} | {} | {exact:.1} | {doubtful:.2} | {missing:.2} | {} | {} | {verdict} |",
                count.wrong_verdicts, count.ttft, count.token_gap
            );
        }
    }
}
