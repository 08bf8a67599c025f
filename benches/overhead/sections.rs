//! Error and cost under steady loads, and the targets that they must reach.

use std::time::Duration;

use crate::events::Events;
use crate::load::{Load, PACED, Transport};
use crate::peers::Peer;
use crate::table::{Bench, Figure, Target, heading, number, spread};
use crate::trial::{Disturbance, Trial, mean, percentile};

const SLOW: Load =
    Load { chunks: 30, gap: Duration::from_millis(100), ramp: Duration::from_secs(1), ..PACED };
const GRPC: Load = Load { transport: Transport::Grpc, ..PACED };
const PER_CALL: Load = Load { settings: "forwarding.http2_connections=per_call", ..GRPC };

/// Each with the most CPU that it may take, as a share of nginx's.
const COSTED: [(&str, Load, Option<f64>); 10] = [
    ("OpenAI", PACED, Some(1.1)),
    ("Running usage", Load { events: Events::RunningUsage, ..PACED }, Some(1.1)),
    ("A changing field", Load { events: Events::ChangingField, ..PACED }, Some(1.1)),
    ("Anthropic", Load { events: Events::Anthropic, ..PACED }, Some(1.1)),
    ("Responses", Load { events: Events::Responses, ..PACED }, Some(1.1)),
    ("Ollama", Load { events: Events::Ollama, ..PACED }, Some(1.1)),
    ("Logprobs", Load { events: Events::Logprobs, ..PACED }, Some(1.2)),
    ("TLS", Load { transport: Transport::SseTls, ..PACED }, Some(0.95)),
    ("gRPC", GRPC, Some(0.6)),
    ("A connection for each call", PER_CALL, None),
];

impl Bench {
    pub async fn paced(&mut self) {
        Self::comparison_heading("400 streams, 25 ms gaps");
        for (name, load, most) in COSTED {
            if !self.wants(name) {
                continue;
            }
            let delay = most.map_or(Target::None, |_| Target::AtMostNginxPlus(0.1));
            let trials = self.interleave(&self.peers, load, Disturbance::None).await;
            self.compare(
                &format!("{name}: CPU per chunk, µs"),
                &trials,
                Trial::cpu_micros_per_chunk,
                most.map_or(Target::None, Target::AtMostTimesNginx),
            );
            self.compare(
                &format!("{name}: p99 delay per chunk, ms"),
                &trials,
                Trial::p99_chunk_delay,
                delay,
            );
            self.compare(
                &format!("{name}: added TTFT, ms"),
                &trials,
                Trial::median_time_in_transit,
                delay,
            );
        }
    }

    pub async fn prompts(&mut self) {
        Self::comparison_heading("One request at a time");
        let (gap, ramp) = (Duration::from_millis(1), Duration::from_secs(2));
        let load = Load { streams: 50, chunks: 2, prompt_bytes: 500_000, gap, ramp, ..PACED };
        let trials = self.interleave(&self.peers, load, Disturbance::None).await;
        let (name, target) = ("500 KB prompt: time in transit, ms", Target::AtMostDirectPlus(1.0));
        self.compare(name, &trials, Trial::median_time_in_transit, target);
    }

    pub async fn saturated(&mut self) {
        Self::comparison_heading("400 streams, no gaps");
        for (name, paced) in [("OpenAI", PACED), ("gRPC", GRPC)] {
            if !self.wants(name) {
                continue;
            }
            for (chunks_per_write, chunks) in [(1, 400), (8, 2400)] {
                let load = Load {
                    gap: Duration::ZERO,
                    ramp: Duration::from_millis(100),
                    chunks,
                    chunks_per_write,
                    ..paced
                };
                let trials = self.interleave(&self.peers, load, Disturbance::None).await;
                let (name, thousands) =
                    (format!("{name}, {chunks_per_write} per write"), |trial: &Trial| {
                        trial.chunks_per_second() / 1e3
                    });
                self.compare(
                    &format!("{name}: 1,000 chunks/s"),
                    &trials,
                    thousands,
                    Target::AtLeastTimesNginx(0.9),
                );
                self.compare(
                    &format!("{name}: core busy, %"),
                    &trials,
                    Trial::busy_percent,
                    Target::None,
                );
            }
        }
    }

    pub async fn memory(&mut self) {
        Self::comparison_heading("8,000 streams, 2 KB prompts");
        let proxies: Vec<_> =
            self.peers.iter().copied().filter(|peer| *peer != Peer::Direct).collect();
        for (name, transport, most) in
            [("SSE", Transport::Sse, 8.0), ("gRPC", Transport::Grpc, 7.0)]
        {
            let load = Load {
                transport,
                streams: 8000,
                chunks: 12,
                gap: Duration::from_millis(400),
                ramp: Duration::from_secs(3),
                ..PACED
            };
            let trials = self.interleave(&proxies, load, Disturbance::None).await;
            if transport == Transport::Sse {
                self.compare("Idle memory, MiB", &trials, Trial::idle_mib, Target::AtMost(15.0));
            }
            self.compare(
                &format!("{name}: memory per stream, KiB"),
                &trials,
                Trial::kib_per_stream,
                Target::AtMost(most),
            );
            self.compare(
                &format!("{name}: streams lost"),
                &trials,
                |trial| trial.run.lost() as f64,
                Target::AtMost(0.0),
            );
        }
    }

    pub async fn accuracy(&mut self) {
        let columns = [
            "TTFT mean",
            "TTFT p99",
            "TPOT mean",
            "TPOT p99",
            "Above client's",
            "After sending: TTFT",
            "TPOT",
            "Target",
        ];
        heading("Error in ms, 1,000 streams", &columns);
        let brisk = Load { streams: 1000, chunks: 50, gap: Duration::from_millis(50), ..SLOW };
        for (name, load, disturbance, most) in [
            ("SSE", brisk, Disturbance::None, 0.5),
            (
                "gRPC, one shared connection",
                Load { transport: Transport::Grpc, ..brisk },
                Disturbance::None,
                0.5,
            ),
            (
                "SSE, no HTTP/2 window for 1 s",
                Load { transport: Transport::SseWithheld, ..brisk },
                Disturbance::None,
                1.0,
            ),
        ] {
            let rounds: Vec<_> =
                self.ours(load, disturbance).await.iter().map(Trial::figures).collect();
            let over_rounds = |observer: usize, figure: usize, reduce: fn(Vec<f64>) -> f64| {
                let errors = |round: &Vec<[[f64; 2]; 3]>| {
                    round
                        .iter()
                        .map(|seen| (seen[observer][figure] - seen[0][figure]).abs())
                        .collect()
                };
                percentile(rounds.iter().map(errors).map(reduce).collect(), 50)
            };
            let means = |observer| {
                [0, 1].map(|figure| over_rounds(observer, figure, |errors| mean(&errors)))
            };
            let [ttft_p99, tpot_p99] =
                [0, 1].map(|figure| over_rounds(1, figure, |errors| percentile(errors, 99)));
            let ([ttft, tpot], [late_ttft, late_tpot]) = (means(1), means(2));
            let above =
                rounds.iter().flatten().filter(|[_, logged, client]| logged[0] > client[0]).count();
            let holds = ttft.max(tpot) <= most && above == 0;
            let verdict = self.judge(name, format!("≤ {most}"), Some(holds));
            let cells =
                [ttft, ttft_p99, tpot, tpot_p99, above as f64, late_ttft, late_tpot].map(number);
            println!("| {name} | {} | {verdict} |", cells.join(" | "));
        }
    }

    pub async fn growth(&mut self) {
        heading("Ten times the size", &["Small", "Large", "Ratio", "Target"]);
        let few = Load { streams: 4, chunks: 2, ramp: Duration::from_millis(400), ..PACED };
        let one = Load { streams: 1, gap: Duration::ZERO, ramp: Duration::ZERO, ..few };
        let streams = |streams| Load { streams, ..SLOW };
        let prompt = |prompt_bytes| Load { prompt_bytes, ..few };
        let reply = |chunks| Load { chunks, ..one };
        let event = |event_padding| Load { event_padding, ..one };
        let (per_chunk, per_stream): (Figure, Figure) =
            (Trial::cpu_micros_per_chunk, Trial::cpu_ms_per_stream);
        for (name, small, large, figure, most) in [
            (
                "300 and 3,000 streams: CPU per chunk, µs",
                streams(300),
                streams(3000),
                per_chunk,
                1.5,
            ),
            (
                "1 MB and 10 MB prompt: CPU, ms",
                prompt(1_000_000),
                prompt(10_000_000),
                per_stream,
                15.0,
            ),
            ("10,000 and 100,000 tokens: CPU, ms", reply(10_000), reply(100_000), per_stream, 15.0),
            (
                "1 MB and 10 MB events in 1 KiB pieces: CPU, ms",
                event(1_000_000),
                event(10_000_000),
                per_stream,
                15.0,
            ),
        ] {
            let (small, large) = (
                self.ours(small, Disturbance::None).await,
                self.ours(large, Disturbance::None).await,
            );
            let [small, large] =
                [small, large].map(|trials| trials.iter().map(figure).collect::<Vec<_>>());
            let ratio = percentile(large.clone(), 50) / percentile(small.clone(), 50);
            let verdict = self.judge(name, format!("≤ {most}"), Some(ratio <= most));
            println!(
                "| {name} | {} | {} | {ratio:.1} | {verdict} |",
                spread(&small),
                spread(&large)
            );
        }
    }

    pub async fn scrape(&mut self) {
        heading("100 models, 400 streams", &["Not scraped", "Scraped 4 times a second", "Target"]);
        let mut delays = [Vec::new(), Vec::new()];
        for _ in 0..self.rounds {
            for (delays, disturbance) in
                delays.iter_mut().zip([Disturbance::None, Disturbance::Scrape])
            {
                delays.push(
                    Trial::run(
                        Peer::Tokenclock,
                        self.cores,
                        Load { models: 100, ..PACED },
                        disturbance,
                    )
                    .await
                    .p99_chunk_delay(),
                );
            }
        }
        let added = percentile(delays[1].clone(), 50) - percentile(delays[0].clone(), 50);
        let verdict = self.judge("scraping", "≤ 0.25 more".into(), Some(added <= 0.25));
        println!(
            "| p99 delay per chunk, ms | {} | {} | {verdict} |",
            spread(&delays[0]),
            spread(&delays[1])
        );
    }
}
