//! Least squares with no negative factor, and small statistics.

use super::tuning::VERDICT_MEMORY;

pub fn dot<const N: usize>(a: &[f64; N], b: &[f64; N]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The lower one, of an even number.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: smallvec::SmallVec<[f64; 16]> = values.into_iter().collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

/// The share of about the latest `MEMORY` observations that said yes.
#[derive(Clone, Copy, Default)]
pub struct RecentMajority<const MEMORY: u8 = VERDICT_MEMORY> {
    pub share: f64,
    pub count: f64,
}

impl<const MEMORY: u8> RecentMajority<MEMORY> {
    pub fn note(&mut self, is_so: bool) {
        self.note_weighted(is_so, 1.0);
    }

    /// Counts as so many observations, which may be a part of one.
    pub fn note_weighted(&mut self, is_so: bool, weight: f64) {
        self.count = (self.count + weight).min(MEMORY.into());
        self.share += (f64::from(is_so) - self.share) * weight / self.count.max(1e-9);
    }

    pub fn holds(self) -> bool {
        self.share > 0.5
    }
}

/// The normal equations of a weighted linear fit.
#[derive(Clone)]
pub struct LeastSquares<const N: usize> {
    products: [[f64; N]; N],
    with_observed: [f64; N],
}

impl<const N: usize> LeastSquares<N> {
    pub const EMPTY: Self = Self { products: [[0.0; N]; N], with_observed: [0.0; N] };

    pub fn add(&mut self, terms: &[f64; N], observed: f64, weight: f64) {
        for (position, term) in terms.iter().enumerate().filter(|(_, term)| **term != 0.0) {
            self.with_observed[position] += weight * term * observed;
            for (sum, other) in self.products[position].iter_mut().zip(terms) {
                *sum += weight * term * other;
            }
        }
    }

    /// The active-set method of Lawson and Hanson, from any `factors` that are not negative.
    pub fn solve(&self, mut factors: [f64; N]) -> [f64; N] {
        let mut is_free = factors.map(|factor| factor > 0.0);
        for _ in 0..4 * N {
            let best = self.unconstrained(is_free);
            let reaches_zero = |term: usize| factors[term] / (factors[term] - best[term]);
            let negative = (0..N).filter(|term| best[*term] < 0.0);
            if let Some(term) =
                negative.min_by(|a, b| reaches_zero(*a).total_cmp(&reaches_zero(*b)))
            {
                let share = reaches_zero(term);
                factors = std::array::from_fn(|it| factors[it] + share * (best[it] - factors[it]));
                (factors[term], is_free[term]) = (0.0, false);
                continue;
            }
            factors = best;
            let gain = |term: usize| {
                (self.with_observed[term] - dot(&self.products[term], &factors))
                    / self.products[term][term].sqrt()
            };
            let useful = (0..N).filter(|term| !is_free[*term] && gain(*term) > 1e-7);
            let Some(term) = useful.max_by(|a, b| gain(*a).total_cmp(&gain(*b))) else { break };
            is_free[term] = true;
        }
        factors.map(|factor| factor.max(0.0))
    }

    /// Gauss-Jordan elimination over the free terms. One that only repeats earlier ones gets no factor.
    fn unconstrained(&self, mut is_free: [bool; N]) -> [f64; N] {
        let (mut left, mut right) = (self.products, self.with_observed);
        for pivot in 0..N {
            let (line, value) = (left[pivot], right[pivot]);
            is_free[pivot] &= line[pivot] > self.products[pivot][pivot] * 1e-11;
            for other in (0..N).filter(|it| is_free[pivot] && is_free[*it] && *it != pivot) {
                let factor = left[other][pivot] / line[pivot];
                left[other].iter_mut().zip(line).for_each(|(own, taken)| *own -= factor * taken);
                right[other] -= factor * value;
            }
        }
        std::array::from_fn(|term| if is_free[term] { right[term] / left[term][term] } else { 0.0 })
    }
}
