//! The percentiles that Prometheus would compute from our native histograms, beside the true ones.

use std::collections::BTreeMap;
use std::fmt;

use prost::Message;

use crate::trial::{Trial, percentile};

mod scrape {
    include!(concat!(env!("OUT_DIR"), "/scrape.rs"));
}

const PERCENTS: [usize; 3] = [50, 90, 99];

/// Pooled over rounds. Times are in milliseconds.
#[derive(Default)]
pub struct Percentiles {
    truth: Vec<f64>,
    /// Samples by native bucket. The zero bucket is `i32::MIN`.
    buckets: BTreeMap<i32, u64>,
    buckets_per_doubling: f64,
}

impl Percentiles {
    pub fn add(&mut self, truth: impl Iterator<Item = f64>, trial: &Trial, metric: &str) {
        self.truth.extend(truth);
        let mut rest = &trial.native_scrape[..];
        let family = std::iter::repeat_with(|| scrape::Family::decode_length_delimited(&mut rest))
            .map(Result::unwrap)
            .find(|family| family.name == metric);
        for histogram in family.unwrap().series.into_iter().filter_map(|series| series.histogram) {
            self.buckets_per_doubling = f64::from(1 << histogram.schema);
            *self.buckets.entry(i32::MIN).or_default() += histogram.zero_count;
            let (mut index, mut count, mut changes) = (0, 0, histogram.count_changes.iter());
            for run in histogram.runs {
                index += run.skipped;
                for change in changes.by_ref().take(run.length as usize) {
                    count += change;
                    *self.buckets.entry(index).or_default() += count.cast_unsigned();
                    index += 1;
                }
            }
        }
    }

    fn count(&self) -> f64 {
        self.buckets.values().sum::<u64>() as f64
    }

    /// Interpolates within a bucket on a logarithmic scale, as `histogram_quantile` does.
    fn published(&self, percent: usize) -> f64 {
        let mut rank = self.count() * percent as f64 / 100.0;
        for (index, count) in &self.buckets {
            if *count > 0 && rank <= *count as f64 {
                let place = f64::from(*index) - 1.0 + rank / *count as f64;
                return 1e3 * (place / self.buckets_per_doubling).exp2();
            }
            rank -= *count as f64;
        }
        f64::NAN
    }

    /// Published, and true.
    fn pairs(&self) -> [(f64, f64); 3] {
        PERCENTS.map(|percent| (self.published(percent), percentile(self.truth.clone(), percent)))
    }

    pub fn are_within(&self, allowed: impl Fn(f64) -> f64) -> bool {
        self.pairs().iter().all(|(published, truth)| (published - truth).abs() <= allowed(*truth))
    }

    pub fn missing_share(&self) -> f64 {
        1.0 - self.count() / self.truth.len() as f64
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let cells = self.pairs().map(|(published, truth)| format!("{published:.1} ({truth:.1})"));
        out.write_str(&cells.join(", "))
    }
}
