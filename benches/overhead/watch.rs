//! The cost and the error of `watch`, beside the proxy's and nginx's. It needs CAP_NET_RAW.

use std::process::Stdio;
use std::time::{Duration, Instant};

use record::Record;

use crate::late::{SSE, truth};
use crate::load::{Load, PACED};
use crate::packets::{self, Connection, ETHERNET, PORT};
use crate::peers::Peer;
use crate::support::command;
use crate::table::{Bench, heading, spread};
use crate::trial::{Disturbance, Trial, mean, ms, percentile};

type Trials = [(Peer, Trial)];

fn of(trials: &Trials, peer: Peer, figure: impl Fn(&Trial) -> f64) -> Vec<f64> {
    trials.iter().filter(|(own, _)| *own == peer).map(|(_, trial)| figure(trial)).collect()
}

/// Where the kernel copies packets for `watch`, it does so inside the server's write.
fn write_micros(trial: &Trial) -> f64 {
    let writes = trial.run.streams.iter().flat_map(|stream| {
        let (before, after) = (stream.writes.borrow(), stream.written.borrow());
        before
            .iter()
            .zip(&*after)
            .map(|(before, after)| 1e3 * ms(*before, *after))
            .collect::<Vec<_>>()
    });
    percentile(writes.collect(), 50)
}

/// The mean error of TTFT, or of TPOT. A figure that is withheld makes it infinite.
fn error(trial: &Trial, figure: usize) -> f64 {
    let errors: Vec<_> = trial
        .figures()
        .iter()
        .map(|[truth, logged, _]| (logged[figure] - truth[figure]).abs())
        .collect();
    if errors.len() < trial.run.load.streams { f64::INFINITY } else { mean(&errors) }
}

fn percent_within_a_millisecond(trial: &Trial) -> f64 {
    let is_exact = |record: &&Record| {
        let [ttft, _, gap] = truth(trial, record);
        let holds = |ms: Option<f64>, [least, most]: [f64; 2]| {
            ms.is_some_and(|ms| (least - 1.0..=most + 1.0).contains(&ms))
        };
        holds(record.ttft_ms, ttft) && holds(record.sequences[0].max_gap_ms, gap)
    };
    100.0 * trial.records.iter().filter(is_exact).count() as f64 / trial.run.load.streams as f64
}

/// Thousands a second, from a file of 2,000 requests of 200 tokens each, of which 200 run at once.
fn file_speeds(rounds: usize) -> Vec<f64> {
    let exchange = |number: u16| {
        let start = 20.0 * f64::from(number);
        let mut connection = Connection::open(10_000 + number, PORT, start + 1.0);
        connection.ask(start + 1.0, &number.to_string(), 500);
        connection.begin_reply(start + 2.0);
        (0..200).for_each(|token| connection.token(start + 40.0 + 20.0 * token as f64, token));
        connection.end_reply(start + 4020.0, 200);
        connection.hang_up(false, false, start + 4021.0);
        connection.packets
    };
    let mut all: Vec<_> = (0..2000).flat_map(exchange).collect();
    all.sort_by(|a, b| a.ms.total_cmp(&b.ms));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, packets::file(&all, ETHERNET)).unwrap();
    let read = |_| {
        let began = Instant::now();
        let flags = ["watch", "--json", "--port", &PORT.to_string(), "--file"];
        let output =
            command().args(flags).arg(file.path()).stderr(Stdio::inherit()).output().unwrap();
        let seconds = began.elapsed().as_secs_f64();
        let summary: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(summary["outcomes"]["ok"], 2000);
        all.len() as f64 / seconds / 1e3
    };
    (0..rounds).map(read).collect()
}

impl Bench {
    pub async fn watch(&mut self) {
        heading("watch", &["watch", "serve", "nginx", "direct", "Target"]);
        let row = |name: &str, trials: &Trials, figure: &dyn Fn(&Trial) -> f64, verdict: String| {
            let cells = [Peer::Watch, Peer::Tokenclock, Peer::Nginx, Peer::Direct]
                .map(|peer| of(trials, peer, figure));
            let cells = cells.map(|values| {
                if values.iter().all(|it| *it == 0.0) { String::new() } else { spread(&values) }
            });
            println!("| {name} | {} | {verdict} |", cells.join(" | "));
        };
        let peers = self.peers.iter().copied().filter(|peer| *peer != Peer::Haproxy);
        let peers: Vec<_> = peers.chain([Peer::Watch]).collect();
        let trials = self.interleave(&peers, PACED, Disturbance::None).await;
        let [ours, nginx] =
            [Peer::Watch, Peer::Nginx].map(|peer| of(&trials, peer, Trial::cpu_micros_per_chunk));
        let ratios: Vec<_> = ours.iter().zip(nginx).map(|(ours, nginx)| ours / nginx).collect();
        let ratio = (!ratios.is_empty()).then(|| percentile(ratios, 50));
        let rule = format!("{:.2} × nginx ≤ 0.35", ratio.unwrap_or(f64::NAN));
        let verdict = self.judge("watch's CPU", rule, ratio.map(|ratio| ratio <= 0.35));
        row("400 streams: CPU per chunk, µs", &trials, &Trial::cpu_micros_per_chunk, verdict);
        row("400 streams: the server's write, µs", &trials, &write_micros, String::new());

        let both = [Peer::Watch, Peer::Tokenclock];
        let (gap, ramp) = (Duration::from_millis(50), Duration::from_secs(1));
        let trials = self
            .interleave(
                &both,
                Load { streams: 1000, chunks: 50, gap, ramp, ..PACED },
                Disturbance::None,
            )
            .await;
        for (figure, name) in ["TTFT", "TPOT"].into_iter().enumerate() {
            let holds = percentile(of(&trials, Peer::Watch, |it| error(it, figure)), 50) <= 0.1;
            let verdict = self.judge("watch's error", "≤ 0.1".into(), Some(holds));
            row(
                &format!("1,000 streams: mean error of {name}, ms"),
                &trials,
                &|it| error(it, figure),
                verdict,
            );
        }

        let trials = self.interleave(&both, SSE, Disturbance::Freeze(80)).await;
        let holds = mean(&of(&trials, Peer::Watch, percent_within_a_millisecond)) >= 99.0;
        let verdict = self.judge("watch, frozen", "≥ 99".into(), Some(holds));
        row(
            "Frozen 80 ms in 100: TTFT and longest gap within 1 ms, %",
            &trials,
            &percent_within_a_millisecond,
            verdict,
        );

        let speeds = file_speeds(self.rounds);
        let verdict = self.judge(
            "watch, from a file",
            "≥ 200".into(),
            Some(percentile(speeds.clone(), 50) >= 200.0),
        );
        println!(
            "| From a file on one core: 1,000 packets/s | {} | | | | {verdict} |",
            spread(&speeds)
        );
    }
}
