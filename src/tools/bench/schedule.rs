//! When each request is due. The times are fixed in advance, so slow replies cannot delay them.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Poisson arrivals from zero. An infinite rate makes them all due at once.
pub fn arrivals(rate: f64, seed: u64) -> impl Iterator<Item = Duration> {
    let mut random = StdRng::seed_from_u64(seed);
    let next = move |due: &f64| Some(due - (1.0 - random.random::<f64>()).ln() / rate);
    std::iter::successors(Some(0.0), next).map(Duration::from_secs_f64)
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
        let times: Vec<_> = arrivals(50.0, 1).take(20_001).map(|due| due.as_secs_f64()).collect();
        let above_mean = times.windows(2).filter(|pair| pair[1] - pair[0] > 0.02).count();
        assert!((times[20_000] / 400.0 - 1.0).abs() < 0.02, "{}", times[20_000]);
        assert!((above_mean as f64 / 20_000.0 - (-1f64).exp()).abs() < 0.01, "{above_mean}");
        assert!(arrivals(f64::INFINITY, 1).take(100).all(|due| due.is_zero()));
    }
}
