//! Divides a log into periods of steady traffic, so that a peak stays a peak when users are added.

use std::ops::Range;

/// A shorter rise is taken for one user's burst, which other users would not have at the same moment.
const SHORTEST_MS: f64 = 20_000.0;
const MOST_BINS: f64 = 256.0;
/// The log-likelihood that another period must add. Arrivals at a steady rate hardly ever give so much by chance.
const EVIDENCE: f64 = 8.0;

/// Scargle's Bayesian blocks: the division of `span` that best explains the sorted `starts` by one Poisson rate in each
/// part. There is at least one.
pub fn steady_periods(starts: &[f64], span: f64) -> Vec<Range<f64>> {
    let bins = (span / SHORTEST_MS).clamp(1.0, MOST_BINS) as usize;
    let edge = |bin: usize| span * bin as f64 / bins as f64;
    let before = |bin: usize| {
        if bin == bins { starts.len() } else { starts.partition_point(|it| *it < edge(bin)) }
    };
    let before: Vec<_> = (0..=bins).map(before).collect();
    // For each edge: the score of the best division up to it, and where that division's last period begins.
    let mut best = vec![(0.0, 0)];
    for end in 1..=bins {
        let with_last = |start: usize| {
            let count = (before[end] - before[start]) as f64;
            let likelihood = count * (count.max(1.0) / (end - start) as f64).ln();
            (best[start].0 + likelihood - EVIDENCE, start)
        };
        best.extend((0..end).map(with_last).max_by(|a, b| a.0.total_cmp(&b.0)));
    }
    let ends = std::iter::successors(Some(bins), |end| Some(best[*end].1).filter(|it| *it > 0));
    let mut periods: Vec<_> = ends.map(|end| edge(best[end].1)..edge(end)).collect();
    periods.reverse();
    periods
}
