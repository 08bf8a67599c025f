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
    /// The rows that there were to choose from so far.
    pub offered: Vec<String>,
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

/// The 95% confidence interval of the median, by the sign test. It takes at least six rounds.
fn likely_medians(mut values: Vec<f64>) -> Option<[f64; 2]> {
    values.sort_by(f64::total_cmp);
    let count = values.len();
    // The chance that just so many values lie below the true median, and that no more do.
    let mut exactly = 0.5_f64.powi(count as i32);
    let mut at_most = 0.0;
    let is_unlikely = |below: &usize| {
        at_most += exactly;
        exactly *= (count - below) as f64 / (below + 1) as f64;
        at_most <= 0.025
    };
    let outside = (0..count).take_while(is_unlikely).last()?;
    Some([values[outside], values[count - 1 - outside]])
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
        let paired = |combine: fn(f64, f64) -> f64| -> Vec<_> {
            ours.iter().zip(&nginx).map(|(ours, nginx)| combine(*ours, *nginx)).collect()
        };
        let median = |values: Vec<f64>| (!values.is_empty()).then(|| percentile(values, 50));
        let ratios = paired(|a, b| a / b);
        let ratio = median(ratios.clone()).filter(|ratio| ratio.is_finite());
        let excess = median(paired(|a, b| a - b));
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
        let ratio = ratio.map(|ratio| match likely_medians(ratios) {
            Some([low, high]) => format!("{ratio:.2} [{low:.2}, {high:.2}]"),
            None => format!("{ratio:.2}"),
        });
        println!("| {name} | {} | {} | {verdict} |", cells.join(" | "), ratio.unwrap_or_default());
    }

    pub fn comparison_heading(title: &str) {
        heading(title, &["tokenclock", "nginx", "HAProxy", "direct", "× nginx", "Target"]);
    }

    pub fn wants(&mut self, row: &str) -> bool {
        self.offered.push(row.to_owned());
        self.rows.is_empty() || self.rows.iter().any(|part| row.contains(part))
    }

    /// A name that chose no row. It measured nothing, which must not pass for a target met.
    pub fn unknown_row(&self) -> Option<&String> {
        self.rows.iter().find(|part| !self.offered.iter().any(|row| row.contains(*part)))
    }
}
