//! Runs loads in interleaved rounds, prints their tables, and judges their targets.

use crate::load::{Load, Transport};
use crate::peers::{Cores, Peer};
use crate::trial::{Disturbance, Trial, percentile};

pub type Figure = fn(&Trial) -> f64;

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtMost(f64),
    AtMostTimesNginx(f64),
    AtLeastTimesNginx(f64),
    AtMostNginxPlus(f64),
    AtMostDirectPlus(f64),
}

pub struct Bench {
    pub cores: Cores,
    pub rounds: usize,
    pub peers: Vec<Peer>,
    /// Only rows whose name holds one of these are run, if there are any.
    pub rows: Vec<String>,
    pub missed: Vec<String>,
}

pub fn number(value: f64) -> String {
    let decimals =
        [1000.0, 100.0, 1.0].iter().zip([0, 0, 1]).find(|(least, _)| value.abs() >= **least);
    format!(
        "{value:.*}",
        decimals.map_or(if value == 0.0 { 0 } else { 3 }, |(_, decimals)| decimals)
    )
}

/// The median, and the range over the rounds.
pub fn spread(values: &[f64]) -> String {
    let [median, least, most] =
        [50, 0, 100].map(|percent| number(percentile(values.to_vec(), percent)));
    if least == most { median } else { format!("{median} ({least}–{most})") }
}

pub fn heading(title: &str, columns: &[&str]) {
    println!("\n| {title} | {} |\n|---|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

impl Bench {
    /// Each round runs every peer once, starting with another each time.
    pub async fn interleave(
        &self,
        peers: &[Peer],
        load: Load,
        disturbance: Disturbance,
    ) -> Vec<(Peer, Trial)> {
        let mut trials = Vec::new();
        let speaks = |peer: &&Peer| **peer != Peer::Direct || load.transport != Transport::SseTls;
        let peers: Vec<_> = peers.iter().filter(speaks).copied().collect();
        for round in 0..self.rounds {
            for peer in peers.iter().cycle().skip(round).take(peers.len()) {
                trials.push((*peer, Trial::run(*peer, self.cores, load, disturbance).await));
            }
        }
        trials
    }

    pub async fn ours(&self, load: Load, disturbance: Disturbance) -> Vec<Trial> {
        self.interleave(&[Peer::Tokenclock], load, disturbance)
            .await
            .into_iter()
            .map(|(_, trial)| trial)
            .collect()
    }

    pub fn judge(&mut self, name: &str, rule: String, holds: Option<bool>) -> String {
        self.missed.extend((holds == Some(false)).then(|| name.to_owned()));
        format!(
            "{rule}: {}",
            holds.map_or("not judged", |holds| if holds { "met" } else { "MISSED" })
        )
    }

    pub fn compare(
        &mut self,
        name: &str,
        trials: &[(Peer, Trial)],
        figure: Figure,
        target: Target,
    ) {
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
            Target::AtMostDirectPlus(most) => {
                let added = percentile(ours.clone(), 50) - percentile(direct.clone(), 50);
                self.judge(name, format!("≤ direct + {most}"), Some(added <= most))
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

    pub fn comparison_heading(title: &str) {
        heading(title, &["tokenclock", "nginx", "HAProxy", "direct", "× nginx", "Target"]);
    }

    pub fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|part| row.contains(part))
    }
}
