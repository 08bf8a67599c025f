//! When each request is due. The times are fixed in advance, so slow replies cannot delay them.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Gamma;

/// Arrivals from zero, with gamma gaps. A burstiness of 1 is Poisson, and less is burstier.
pub fn arrivals(rate: f64, burstiness: f64, seed: u64) -> impl Iterator<Item = f64> {
    let mut random = StdRng::seed_from_u64(seed);
    let gamma = Gamma::new(burstiness, 1.0 / burstiness).ok().filter(|_| burstiness != 1.0);
    let next = move |due: &f64| {
        let gap = match gamma {
            Some(gamma) => random.sample(gamma),
            None => -(1.0 - random.random::<f64>()).ln(),
        };
        Some(due + gap / rate)
    };
    std::iter::successors(Some(0.0), next)
}

/// What to multiply the times by, so that `count` arrivals have just the rate that was asked for.
/// Otherwise a level of a few hundred would be several percent heavier or lighter than its name.
pub fn stretch(rate: f64, burstiness: f64, seed: u64, count: usize) -> f64 {
    let span = arrivals(rate, burstiness, seed).nth(count).filter(|span| *span > 0.0);
    span.map_or(1.0, |span| count as f64 / rate / span)
}

/// How far the sender fell behind.
#[derive(Default)]
pub struct Lateness {
    late: usize,
    worst: Duration,
}

impl Lateness {
    /// Well above the timer's own millisecond.
    const NOTICEABLE: Duration = Duration::from_millis(10);

    pub fn note(&mut self, behind: Duration) {
        self.late += usize::from(behind > Self::NOTICEABLE);
        self.worst = self.worst.max(behind);
    }

    pub fn warning(&self) -> Option<String> {
        (self.late > 0).then(|| {
            format!(
                "warning: fell behind the schedule: {} requests left over {} ms late, the worst by {} ms; --concurrency or this machine held them back",
                self.late,
                Self::NOTICEABLE.as_millis(),
                self.worst.as_millis(),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_exponential_with_the_set_mean() {
        let times: Vec<_> = arrivals(50.0, 1.0, 1).take(20_001).collect();
        let above_mean = times.windows(2).filter(|pair| pair[1] - pair[0] > 0.02).count();
        assert!((times[20_000] / 400.0 - 1.0).abs() < 0.02, "{}", times[20_000]);
        assert!((above_mean as f64 / 20_000.0 - (-1f64).exp()).abs() < 0.01, "{above_mean}");
    }

    #[test]
    fn burstiness_sets_the_spread_of_gaps_and_a_stretch_makes_the_rate_exact() {
        let times: Vec<_> = arrivals(50.0, 0.25, 1).take(50_001).collect();
        let squares: f64 = times.windows(2).map(|pair| (pair[1] - pair[0] - 0.02).powi(2)).sum();
        assert!(((squares / 50_000.0).sqrt() / 0.02 - 2.0).abs() < 0.1, "{squares}");
        assert!((times[100] * stretch(50.0, 0.25, 1, 100) - 2.0).abs() < 1e-9);
    }
}
