//! A histogram that takes weighted observations and keeps classic and native buckets together.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

/// Native buckets are 2^(1/16) wide, 4.4%, so any quantile is within 5% of the true one.
pub const SCHEMA: i32 = 4;
/// Smaller values go to the zero bucket, which bounds the number of native buckets.
pub const ZERO_THRESHOLD: f64 = 1e-6;

const BUCKETS_PER_DOUBLING: f64 = (1 << SCHEMA) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exemplar {
    pub trace_id: u128,
    pub value: f64,
    pub time: SystemTime,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    pub count: u64,
    pub sum: f64,
    /// Not cumulative. Empty until the first observation; then one per bound, and one above.
    classic: Vec<u64>,
    /// The classic bucket of the latest sample, which most often is that of the next.
    latest: usize,
    pub zero: u64,
    /// Native bucket `first + i` is `native[i]`.
    first: i32,
    native: Vec<u64>,
    /// The latest for each classic bucket that has one.
    exemplars: Vec<(usize, Exemplar)>,
    /// A moment before its first sample.
    pub created: Option<SystemTime>,
}

impl Histogram {
    /// Adds `weight` samples of `value`. A histogram must always be given the same `bounds`.
    pub fn observe(&mut self, bounds: &[f64], value: f64, weight: u64) {
        self.count += weight;
        self.sum += value * weight as f64;
        if self.classic.is_empty() {
            self.classic.resize(bounds.len() + 1, 0);
            self.created = Some(just_before_now());
        }
        let is_above = |bucket: usize| bounds.get(bucket).is_some_and(|bound| value > *bound);
        if is_above(self.latest) || (self.latest > 0 && !is_above(self.latest - 1)) {
            self.latest = classic_bucket(bounds, value);
        }
        self.classic[self.latest] += weight;
        if value <= ZERO_THRESHOLD {
            self.zero += weight;
        } else {
            *self.native_bucket(native_index(value)) += weight;
        }
    }

    pub fn attach(&mut self, bounds: &[f64], exemplar: Exemplar) {
        self.keep_latest(classic_bucket(bounds, exemplar.value), exemplar);
    }

    fn keep_latest(&mut self, bucket: usize, exemplar: Exemplar) {
        match self.exemplars.iter_mut().find(|(existing, _)| *existing == bucket) {
            Some((_, kept)) if kept.time <= exemplar.time => *kept = exemplar,
            Some(_) => {}
            None => self.exemplars.push((bucket, exemplar)),
        }
    }

    #[inline]
    fn native_bucket(&mut self, index: i32) -> &mut u64 {
        if usize::try_from(index - self.first).is_ok_and(|position| position < self.native.len()) {
            return &mut self.native[index.abs_diff(self.first) as usize];
        }
        self.new_native_bucket(index)
    }

    #[cold]
    fn new_native_bucket(&mut self, index: i32) -> &mut u64 {
        if self.native.is_empty() {
            self.first = index;
        } else if index < self.first {
            self.native.splice(..0, std::iter::repeat_n(0, self.first.abs_diff(index) as usize));
            self.first = index;
        }
        let position = index.abs_diff(self.first) as usize;
        if position >= self.native.len() {
            self.native.resize(position + 1, 0);
        }
        &mut self.native[position]
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.sum += other.sum;
        self.zero += other.zero;
        self.created = self.created.into_iter().chain(other.created).min();
        self.classic.resize(self.classic.len().max(other.classic.len()), 0);
        self.classic.iter_mut().zip(&other.classic).for_each(|(ours, theirs)| *ours += theirs);
        for (index, count) in other.native_buckets() {
            *self.native_bucket(index) += count;
        }
        for (bucket, exemplar) in &other.exemplars {
            self.keep_latest(*bucket, *exemplar);
        }
    }

    /// The native buckets that hold samples, by index.
    pub fn native_buckets(&self) -> impl Iterator<Item = (i32, u64)> {
        (self.first..).zip(self.native.iter().copied()).filter(|(_, count)| *count > 0)
    }

    /// Each bound, infinity included, with its cumulative count and its exemplar.
    pub fn classic_buckets(&self, bounds: &[f64]) -> Vec<(f64, u64, Option<Exemplar>)> {
        let mut cumulative = 0;
        let bucket = |(position, bound): (usize, &f64)| {
            cumulative += self.classic.get(position).unwrap_or(&0);
            let exemplar = self.exemplars.iter().find(|(bucket, _)| *bucket == position);
            (*bound, cumulative, exemplar.map(|(_, exemplar)| *exemplar))
        };
        bounds.iter().chain([&f64::INFINITY]).enumerate().map(bucket).collect()
    }

    /// A quantile of the samples that were added since `earlier`, a past state of this histogram.
    pub fn quantile_since(&self, earlier: &Self, quantile: f64) -> Option<f64> {
        let before = |index: i32| {
            let position = usize::try_from(index - earlier.first).ok()?;
            earlier.native.get(position).copied()
        };
        let added = self.count.checked_sub(earlier.count).filter(|added| *added > 0)?;
        let rank = ((quantile * added as f64).ceil() as u64).max(1);
        let mut seen = self.zero.saturating_sub(earlier.zero);
        if seen >= rank {
            return Some(0.0);
        }
        let (index, _) = self.native_buckets().find(|(index, count)| {
            seen += count.saturating_sub(before(*index).unwrap_or(0));
            seen >= rank
        })?;
        Some(((f64::from(index) - 0.5) / BUCKETS_PER_DOUBLING).exp2())
    }
}

/// Prometheus keeps time in milliseconds, and takes a creation time only if it is before a sample's.
pub fn just_before_now() -> SystemTime {
    SystemTime::now() - Duration::from_millis(1)
}

/// The logarithm of a positive value in buckets, rounded up. Its bits tell that far sooner than `log2`.
fn native_index(value: f64) -> i32 {
    const FRACTION: u64 = (1 << 52) - 1;
    static BOUNDS: LazyLock<[u64; 1 << SCHEMA]> = LazyLock::new(|| {
        std::array::from_fn(|step| (step as f64 / BUCKETS_PER_DOUBLING).exp2().to_bits() & FRACTION)
    });
    let (doublings, fraction) = ((value.to_bits() >> 52) as i32 - 1023, value.to_bits() & FRACTION);
    (doublings << SCHEMA) + BOUNDS.partition_point(|bound| *bound < fraction) as i32
}

fn classic_bucket(bounds: &[f64], value: f64) -> usize {
    bounds.partition_point(|bound| *bound < value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_counts_as_that_many_samples() {
        let (mut weighted, mut repeated) = (Histogram::default(), Histogram::default());
        weighted.observe(&[0.25, 1.0], 0.25, 4);
        (0..4).for_each(|_| repeated.observe(&[0.25, 1.0], 0.25, 1));
        repeated.created = weighted.created;
        assert_eq!(weighted, repeated);
        // Upper bounds are inclusive in both kinds of bucket.
        assert_eq!(weighted.classic_buckets(&[0.25, 1.0])[0], (0.25, 4, None));
        assert_eq!(weighted.native_buckets().collect::<Vec<_>>(), [(-32, 4)]);
    }

    #[test]
    fn quantiles_are_within_five_percent_at_any_scale() {
        for scale in [1e-5, 1e-3, 1.0, 1e3] {
            let (mut odd, mut all) = (Histogram::default(), Histogram::default());
            for step in (1..=1000).rev() {
                let half = if step % 2 == 1 { &mut odd } else { &mut all };
                half.observe(&[1.0], f64::from(step) * scale, 1);
            }
            all.merge(&odd);
            for quantile in [0.01, 0.5, 0.99] {
                let found = all.quantile_since(&Histogram::default(), quantile).unwrap();
                assert!(
                    (found / (quantile * 1000.0 * scale) - 1.0).abs() < 0.05,
                    "{scale} {found}"
                );
            }
        }
    }

    #[test]
    fn a_window_leaves_out_earlier_samples() {
        let mut histogram = Histogram::default();
        histogram.observe(&[1.0], 100.0, 50);
        let earlier = histogram.clone();
        assert_eq!(histogram.quantile_since(&earlier, 0.5), None);
        histogram.observe(&[1.0], 0.0, 1);
        assert_eq!(histogram.quantile_since(&earlier, 0.99), Some(0.0));
    }
}
