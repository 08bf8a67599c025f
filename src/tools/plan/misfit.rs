//! How far a simulation is from the log, and whether the log can tell two simulations apart.

use super::outcomes::{Outcomes, Served, statistics};
use record::slo::Latencies;

/// Requests that run together delay each other, so one long prompt can decide the errors of dozens. Evidence is therefore
/// counted by stretches of the log, and not by requests.
const STRETCHES: usize = 16;
/// Standard errors by which a simulation must be further from the log than another, to be ruled out.
const TELLING: f64 = 2.0;

/// The mean distance between each request's figures and the log's, on a logarithmic scale.
pub fn misfit(served: &[Served]) -> f64 {
    let distance = |figure: fn(&Latencies) -> Option<f64>, floor: f64| {
        let pairs = served.iter().filter_map(|it| figure(&it.latencies).zip(figure(&it.seen?)));
        statistics(pairs.map(|(ours, seen)| ((ours + floor) / (seen + floor)).ln().abs()))
            .map_or(0.0, |it| it.mean)
    };
    // Below a stall, the longest gap is the machine's jitter.
    distance(|it| it.ttft, 20.0)
        + distance(|it| Some(it.max_gap?.max(4.0 * it.tpot?)), 20.0)
        + distance(|it| it.tpot, 1.0)
        + distance(|it| Some(it.duration), 20.0)
}

/// A simulation's misfit in each stretch of the log.
#[derive(Clone, Default)]
pub struct Misfits(Vec<f64>);

impl Misfits {
    pub fn of(Outcomes { mut served, .. }: Outcomes) -> Self {
        served.sort_by(|a, b| a.arrived_ms.total_cmp(&b.arrived_ms));
        Self(served.chunks(served.len().div_ceil(STRETCHES).max(1)).map(misfit).collect())
    }

    /// Whether the rival fits worse throughout the log, by a paired t-test.
    pub fn rules_out(&self, rival: &Self) -> bool {
        let losses: Vec<_> = rival.0.iter().zip(&self.0).map(|(its, ours)| its - ours).collect();
        let count = losses.len() as f64;
        let mean = losses.iter().sum::<f64>() / count;
        let variance = losses.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (count - 1.0);
        mean > TELLING * (variance / count).sqrt()
    }
}
