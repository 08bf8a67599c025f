//! Percentiles in memory that does not grow with the number of samples.

use hdrhistogram::Histogram;

use super::merge::Merge;
use super::summary::{Intervals, Percentiles};

/// Percentiles within 0.05%, and an exact mean, minimum and maximum.
#[derive(Clone, Default)]
pub struct Distribution {
    /// A histogram takes a hundred kilobytes, so the samples of a small group stay as they are.
    few: Vec<u64>,
    micros: Option<Histogram<u64>>,
    sum: f64,
    sum_of_squares: f64,
    range: Option<(f64, f64)>,
}

/// Standard errors on either side of a 95% interval.
pub const Z_95: f64 = 1.96;
const MOST_UNBINNED: usize = 1024;
const BANDS_PER_DECADE: f64 = 12.0;

impl Distribution {
    pub fn add(&mut self, ms: Option<f64>) {
        let Some(ms) = ms else { return };
        self.few.push((ms * 1e3).round() as u64);
        self.extend_by(ms, ms * ms, (ms, ms));
    }

    fn extend_by(&mut self, sum: f64, sum_of_squares: f64, (low, high): (f64, f64)) {
        (self.sum, self.sum_of_squares) = (self.sum + sum, self.sum_of_squares + sum_of_squares);
        self.range =
            Some(self.range.map_or((low, high), |(min, max)| (min.min(low), max.max(high))));
        if self.few.len() >= MOST_UNBINNED {
            self.bin();
        }
    }

    /// Moves the samples into the histogram. It takes any latency that a record may hold.
    fn bin(&mut self) -> Option<&mut Histogram<u64>> {
        self.micros = self.micros.take().or_else(|| Histogram::new(3).ok());
        let micros = self.micros.as_mut()?;
        self.few.drain(..).for_each(|sample| _ = micros.record(sample));
        Some(micros)
    }

    fn histogram(&self) -> Option<Histogram<u64>> {
        self.clone().bin().cloned()
    }

    pub fn percentiles(&self) -> Option<Percentiles> {
        let ((min, max), micros) = (self.range?, self.histogram()?);
        let count = micros.len() as f64;
        // Aiming between two ranks keeps rounding from choosing the next one.
        let at_rank = |rank: f64| {
            (micros.median_equivalent(micros.value_at_quantile((rank - 0.5) / count)) as f64 / 1e3)
                .clamp(min, max)
        };
        let [p50, p90, p95, p99] =
            [50, 90, 95, 99].map(|percent| at_rank((micros.len() * percent).div_ceil(100) as f64));
        // The rank of a true percentile among the samples is binomial, whatever their distribution.
        let interval = |share: f64| {
            let reach = Z_95 * (count * share * (1.0 - share)).sqrt();
            [(count * share - reach).floor(), (count * share + reach).ceil()]
                .map(|rank| (1.0..=count).contains(&rank).then(|| at_rank(rank)))
        };
        let mean = self.sum / count;
        let rounded = |ms: f64| (ms * 1e3).round() / 1e3;
        let reach =
            Z_95 * ((self.sum_of_squares / count - mean * mean).max(0.0) / (count - 1.0)).sqrt();
        let of_mean =
            [mean - reach, mean + reach].map(|end| end.is_finite().then(|| rounded(end.max(0.0))));
        let intervals = Intervals {
            mean: of_mean,
            p50: interval(0.5),
            p90: interval(0.9),
            p95: interval(0.95),
            p99: interval(0.99),
        };
        Some(Percentiles {
            count: micros.len(),
            mean: rounded(mean),
            min,
            p50,
            p90,
            p95,
            p99,
            max,
            intervals,
        })
    }

    /// The middle and count of each band, which are of equal width on a logarithmic axis.
    pub fn bands(&self) -> Vec<(f64, u64)> {
        let (Some(micros), Some((min, max))) = (self.histogram(), self.range) else {
            return Vec::new();
        };
        let mut bands: Vec<_> = (band_of(min) - 1..=band_of(max) + 1)
            .map(|band| (10f64.powf(f64::from(band) / BANDS_PER_DECADE), 0))
            .collect();
        for found in micros.iter_recorded() {
            let ms = (found.value_iterated_to() as f64 / 1e3).clamp(min, max);
            bands[(band_of(ms) - band_of(min) + 1) as usize].1 += found.count_at_value();
        }
        bands
    }
}

impl Merge for Distribution {
    fn merge_in(&mut self, other: Self) {
        let Some(range) = other.range else { return };
        self.few.extend(other.few);
        if let Some((theirs, ours)) = other.micros.zip(self.bin()) {
            // It grows to fit, so this cannot fail.
            _ = ours.add(theirs);
        }
        self.extend_by(other.sum, other.sum_of_squares, range);
    }
}

/// The number of the band that holds a sample, in a plot of a distribution.
pub fn band_of(ms: f64) -> i32 {
    (ms.max(1e-3).log10() * BANDS_PER_DECADE).round() as i32
}
