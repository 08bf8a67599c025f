//! The loads that are run, the tables that they fill, and the targets that they must reach.

use std::time::Duration;

use crate::load::{Extra, Load, Transport};
use crate::peers::{Cores, Peer};
use crate::trial::{Disturbance, Trial, mean, percentile};

const PACED: Load = Load {
    transport: Transport::Sse,
    streams: 400,
    chunks: 100,
    gap: Duration::from_millis(25),
    chunks_per_write: 1,
    ramp: Duration::from_millis(500),
    prompt_bytes: 2048,
    event_padding: 0,
    models: 1,
    extra: Extra::Nothing,
};
const SLOW: Load =
    Load { chunks: 30, gap: Duration::from_millis(100), ramp: Duration::from_secs(1), ..PACED };
const BOTH: [(&str, Transport); 2] = [("SSE", Transport::Sse), ("gRPC", Transport::Grpc)];
const COSTED: [(&str, Load); 4] = [
    ("SSE", PACED),
    ("SSE with running usage", Load { extra: Extra::RunningUsage, ..PACED }),
    ("SSE with logprobs", Load { extra: Extra::Logprobs, ..PACED }),
    ("gRPC", Load { transport: Transport::Grpc, ..PACED }),
];

type Figure = fn(&Trial) -> f64;

#[derive(Clone, Copy)]
enum Target {
    None,
    AtMost(f64),
    AtMostTimesNginx(f64),
    AtLeastTimesNginx(f64),
    AtMostNginxPlus(f64),
}

impl Target {
    /// Logprobs show the dearest kind of event, for which we promise nothing.
    fn under(self, load: Load) -> Self {
        if load.extra == Extra::Logprobs { Self::None } else { self }
    }
}

pub struct Bench {
    pub cores: Cores,
    pub rounds: usize,
    pub peers: Vec<Peer>,
    pub missed: Vec<String>,
}

fn number(value: f64) -> String {
    let decimals =
        [1000.0, 100.0, 1.0].iter().zip([0, 0, 1]).find(|(least, _)| value.abs() >= **least);
    format!(
        "{value:.*}",
        decimals.map_or(if value == 0.0 { 0 } else { 3 }, |(_, decimals)| decimals)
    )
}

/// The median, and the range over the rounds.
fn spread(values: &[f64]) -> String {
    let [median, least, most] =
        [50, 0, 100].map(|percent| number(percentile(values.to_vec(), percent)));
    if least == most { median } else { format!("{median} ({least}–{most})") }
}

fn heading(title: &str, columns: &[&str]) {
    println!("\n| {title} | {} |\n|---|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

impl Bench {
    /// Each round runs every peer once, starting with another each time.
    async fn interleave(
        &self,
        peers: &[Peer],
        load: Load,
        disturbance: Disturbance,
    ) -> Vec<(Peer, Trial)> {
        let mut trials = Vec::new();
        for round in 0..self.rounds {
            for peer in peers.iter().cycle().skip(round).take(peers.len()) {
                trials.push((*peer, Trial::run(*peer, self.cores, load, disturbance).await));
            }
        }
        trials
    }

    async fn ours(&self, load: Load, disturbance: Disturbance) -> Vec<Trial> {
        self.interleave(&[Peer::Tokenclock], load, disturbance)
            .await
            .into_iter()
            .map(|(_, trial)| trial)
            .collect()
    }

    fn judge(&mut self, name: &str, rule: String, holds: Option<bool>) -> String {
        self.missed.extend((holds == Some(false)).then(|| name.to_owned()));
        format!(
            "{rule}: {}",
            holds.map_or("not judged", |holds| if holds { "met" } else { "MISSED" })
        )
    }

    fn compare(&mut self, name: &str, trials: &[(Peer, Trial)], figure: Figure, target: Target) {
        let of = |peer| {
            trials
                .iter()
                .filter(|trial| trial.0 == peer)
                .map(|trial| figure(&trial.1))
                .collect::<Vec<_>>()
        };
        let [ours, nginx, haproxy, direct] = Peer::ALL.map(of);
        // Ratios and differences are taken within a round, so that the machine's drift cancels.
        let paired = |combine: fn(f64, f64) -> f64| {
            let pairs: Vec<_> =
                ours.iter().zip(&nginx).map(|(ours, nginx)| combine(*ours, *nginx)).collect();
            (!pairs.is_empty()).then(|| percentile(pairs, 50))
        };
        let (ratio, excess) =
            (paired(|a, b| a / b).filter(|ratio| ratio.is_finite()), paired(|a, b| a - b));
        let verdict = match target {
            Target::None => String::new(),
            Target::AtMost(most) => {
                self.judge(name, format!("≤ {most}"), Some(ours.iter().all(|value| *value <= most)))
            }
            Target::AtMostTimesNginx(most) => {
                self.judge(name, format!("≤ {most} ×"), ratio.map(|ratio| ratio <= most))
            }
            Target::AtLeastTimesNginx(least) => {
                self.judge(name, format!("≥ {least} ×"), ratio.map(|ratio| ratio >= least))
            }
            Target::AtMostNginxPlus(most) => {
                self.judge(name, format!("≤ nginx + {most}"), excess.map(|excess| excess <= most))
            }
        };
        let direct = if direct.iter().all(|value| *value == 0.0) { Vec::new() } else { direct };
        let cells = [ours, nginx, haproxy, direct]
            .map(|values| if values.is_empty() { String::new() } else { spread(&values) });
        println!(
            "| {name} | {} | {} | {verdict} |",
            cells.join(" | "),
            ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default()
        );
    }

    fn comparison_heading(title: &str) {
        heading(title, &["tokenclock", "nginx", "HAProxy", "direct", "× nginx", "Target"]);
    }

    pub async fn paced(&mut self) {
        Self::comparison_heading("400 streams, 25 ms gaps");
        for (name, load) in COSTED {
            let trials = self.interleave(&self.peers, load, Disturbance::None).await;
            self.compare(
                &format!("{name}: CPU per chunk, µs"),
                &trials,
                Trial::cpu_micros_per_chunk,
                Target::AtMostTimesNginx(1.2).under(load),
            );
            self.compare(
                &format!("{name}: p99 delay per chunk, ms"),
                &trials,
                Trial::p99_chunk_delay,
                Target::AtMostNginxPlus(0.25).under(load),
            );
            self.compare(
                &format!("{name}: added TTFT, ms"),
                &trials,
                Trial::median_time_in_transit,
                Target::AtMostNginxPlus(0.25).under(load),
            );
        }
    }

    pub async fn saturated(&mut self) {
        Self::comparison_heading("400 streams, no gaps");
        for (name, paced) in COSTED {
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
                    Target::AtLeastTimesNginx(0.75).under(load),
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
        for (name, transport) in BOTH {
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
                Target::AtMost(40.0),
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
                "SSE, proxy frozen 30 ms in 50",
                Load { streams: 1000, ..SLOW },
                Disturbance::Freeze,
                1.0,
            ),
            (
                "SSE, no HTTP/2 window for 1 s",
                Load { transport: Transport::SseWithheld, ..brisk },
                Disturbance::None,
                1.0,
            ),
            (
                "gRPC, proxy frozen 30 ms in 50",
                Load { streams: 1000, transport: Transport::Grpc, ..SLOW },
                Disturbance::Freeze,
                f64::NAN,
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
            let verdict = if most.is_nan() {
                String::new()
            } else {
                self.judge(name, format!("≤ {most}"), Some(holds))
            };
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
