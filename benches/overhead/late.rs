//! What is published when the proxy is starved of CPU, beside the truth.

use std::time::Duration;

use tokenclock::config::{Period, Slo};
use tokenclock::record::{Figure, Record, slo};

use crate::load::{Load, PACED, Transport};
use crate::table::{Bench, heading};
use crate::trial::{Disturbance, Trial, ms};

const SSE: Load = Load {
    streams: 200,
    chunks: 60,
    gap: Duration::from_millis(10),
    ramp: Duration::from_millis(1200),
    ..PACED
};
const GRPC: Load = Load { transport: Transport::Grpc, ..SSE };
const PER_CALL: Load = Load { settings: "forwarding.http2_connections=per_call", ..GRPC };
/// How far bounds may miss the truth, which is itself a clock read before a write.
const SLACK_MS: f64 = 0.5;

#[derive(Default)]
struct Count {
    requests: f64,
    missed_bounds: f64,
    wrong_verdicts: f64,
    exact_ttfts: f64,
    samples: f64,
    withheld: f64,
}

/// By `Figure`.
fn truth(trial: &Trial, record: &Record) -> [f64; 3] {
    let stream = trial.stream_of(record);
    let writes = stream.writes.borrow();
    let together = trial.run.load.chunks_per_write;
    [
        ms(stream.requested.get(), writes[0]),
        ms(writes[0], writes[writes.len() - 1]) / (writes.len() - together) as f64,
        writes.windows(2).map(|pair| ms(pair[0], pair[1])).fold(0.0, f64::max),
    ]
}

/// Targets just beside the truth on either side, so that any error shows as a wrong verdict.
fn wrong_verdicts(record: &Record, figure: Figure, truth: f64) -> usize {
    let is_wrong = |margin: &f64| {
        let target = Some(Period(Duration::from_secs_f64((truth + margin).max(0.0) / 1e3)));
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
                self.missed_bounds += f64::from(truth < low - SLACK_MS || truth > high + SLACK_MS);
                self.wrong_verdicts += wrong_verdicts(record, figure, truth) as f64;
            }
            self.exact_ttfts +=
                f64::from(record.ttft_ms.is_some_and(|ttft| (ttft - truths[0]).abs() <= 1.0));
            self.requests += 1.0;
        }
        let scrape = trial.scrape.as_ref().unwrap();
        self.withheld += scrape.sum("tokenclock_withheld_samples_total");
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
            "Samples withheld, %",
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
            let withheld = 100.0 * count.withheld / count.samples;
            let is_true = missed < 0.1 && count.wrong_verdicts == 0.0;
            let (rule, holds) = match (disturbance, load.transport) {
                (Disturbance::None, _) => ("withheld < 0.5", withheld < 0.5),
                (_, Transport::Grpc) => ("miss < 0.1, none wrong", is_true),
                _ => ("miss < 0.1, none wrong, TTFTs ≥ 90", is_true && exact >= 90.0),
            };
            let verdict = self.judge(&name, rule.into(), Some(holds));
            println!(
                "| {name} | {missed:.2} | {} | {exact:.1} | {withheld:.2} | {verdict} |",
                count.wrong_verdicts
            );
        }
    }
}
