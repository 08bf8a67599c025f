//! Least squares with no negative term, which a minority of wild rows does not bend.

#[derive(Clone, Copy)]
pub struct Row<const N: usize> {
    pub at: f64,
    pub terms: [f64; N],
    pub observed: f64,
}

pub struct Fit<const N: usize> {
    pub factors: [f64; N],
    /// The standard error of each factor. It is infinite where the rows cannot tell two terms apart.
    pub errors: [f64; N],
    /// Whether each row agrees with the fit.
    pub agrees: Vec<bool>,
}

pub fn dot<const N: usize>(a: &[f64; N], b: &[f64; N]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Errors count relative to a row's size plus `floor`, and rows by their `weights`.
pub fn fit<const N: usize>(rows: &[Row<N>], weights: &[f64], floor: f64) -> Fit<N> {
    let mut trust = vec![1.0; rows.len()];
    let mut scales: Vec<_> = rows.iter().map(|row| row.observed.abs() + floor).collect();
    let mut factors = [0.0; N];
    let mut sums = Sums::default();
    for _ in 0..4 {
        sums = Sums::default();
        for (position, row) in rows.iter().enumerate() {
            sums.add(row, weights[position] * trust[position], scales[position]);
        }
        factors = sums.best();
        let expected = |row: &Row<N>| dot(&row.terms, &factors).max(0.0);
        scales = rows.iter().map(|row| expected(row) + floor).collect();
        let misses: Vec<_> = rows
            .iter()
            .zip(&scales)
            .map(|(row, scale)| (row.observed - expected(row)).abs() / scale)
            .collect();
        let usual = median(misses.clone()).unwrap_or(0.0).max(0.004);
        trust = misses.iter().map(|miss| 1.0 / (1.0 + (miss / (3.5 * usual)).powi(4))).collect();
    }
    Fit {
        errors: sums.errors(&factors),
        factors,
        agrees: trust.iter().map(|it| *it > 0.3).collect(),
    }
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

/// The normal equations.
struct Sums<const N: usize> {
    products: [[f64; N]; N],
    with_observed: [f64; N],
    squares: f64,
    weight: f64,
}

impl<const N: usize> Default for Sums<N> {
    fn default() -> Self {
        Self { products: [[0.0; N]; N], with_observed: [0.0; N], squares: 0.0, weight: 0.0 }
    }
}

impl<const N: usize> Sums<N> {
    fn add(&mut self, row: &Row<N>, weight: f64, scale: f64) {
        let factor = weight / (scale * scale);
        for (position, term) in row.terms.iter().enumerate() {
            self.with_observed[position] += factor * term * row.observed;
            for (sum, other) in self.products[position].iter_mut().zip(&row.terms) {
                *sum += factor * term * other;
            }
        }
        self.squares += factor * row.observed * row.observed;
        self.weight += weight;
    }

    fn misfit(&self, factors: &[f64; N]) -> f64 {
        (self.squares - dot(factors, &self.with_observed)).max(self.weight * 1e-6)
    }

    /// Tries each choice of terms. One more must earn its place, and earlier ones win a tie.
    fn best(&self) -> [f64; N] {
        let scored = (1..1u32 << N).filter_map(|choice| {
            let factors = self.solve(choice, self.with_observed)?;
            let price = (1.0 + 2.0 / self.weight.max(2.0)).powi(choice.count_ones() as i32);
            let order = 1.0 + f64::from(choice) * 1e-3;
            factors
                .iter()
                .all(|it| *it >= 0.0)
                .then(|| (self.misfit(&factors) * price * order, factors))
        });
        scored.min_by(|a, b| a.0.total_cmp(&b.0)).map_or([0.0; N], |(_, factors)| factors)
    }

    fn errors(&self, factors: &[f64; N]) -> [f64; N] {
        let variance = self.misfit(factors) / (self.weight - N as f64).max(0.01);
        // A term that only mirrors an earlier one adds no doubt.
        let mirrors = |term: usize| {
            (0..term).any(|other| self.products[term].map(|it| -it) == self.products[other])
        };
        let varied = (0..N).filter(|term| self.products[*term][*term] > 0.0 && !mirrors(*term));
        let choice = varied.fold(0, |choice, term| choice | 1 << term);
        std::array::from_fn(|term| {
            let unit = std::array::from_fn(|other| f64::from(u8::from(other == term)));
            self.solve(choice, unit)
                .map_or(f64::INFINITY, |column| (column[term] * variance).sqrt())
        })
    }

    /// Gauss-Jordan elimination over the terms whose bits are in `choice`.
    fn solve(&self, choice: u32, mut right: [f64; N]) -> Option<[f64; N]> {
        let chosen = || (0..N).filter(|term| choice >> term & 1 == 1);
        let mut left = self.products;
        for pivot in chosen() {
            let (line, value) = (left[pivot], right[pivot]);
            if line[pivot] <= self.products[pivot][pivot] * 1e-9 {
                return None;
            }
            for other in chosen().filter(|other| *other != pivot) {
                let factor = left[other][pivot] / line[pivot];
                left[other].iter_mut().zip(line).for_each(|(own, taken)| *own -= factor * taken);
                right[other] -= factor * value;
            }
        }
        let mut solution = [0.0; N];
        chosen().for_each(|term| solution[term] = right[term] / left[term][term]);
        Some(solution)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(observed: impl Fn(f64) -> f64, term: impl Fn(f64) -> f64) -> Fit<2> {
        let row = |step: u32| {
            let x = f64::from(step);
            Row { at: 0.0, terms: [1.0, term(x)], observed: observed(x) }
        };
        fit(&(0..60).map(row).collect::<Vec<_>>(), &[1.0; 60], 0.0)
    }

    #[test]
    fn wild_rows_do_not_bend_it() {
        let found = fitted(|x| if x % 6.0 == 5.0 { 400.0 } else { 13.0 + 0.5 * x }, |x| x);
        assert!((found.factors[0] - 13.0).abs() < 0.05 && (found.factors[1] - 0.5).abs() < 0.01);
        assert_eq!(found.agrees.iter().filter(|agrees| !**agrees).count(), 10);
    }

    #[test]
    fn no_term_is_negative_and_terms_that_never_vary_are_not_told_apart() {
        assert_eq!(fitted(|x| 100.0 - x, |x| x).factors[1], 0.0);
        let flat = fitted(|_| 20.0, |_| 3.0);
        assert!((flat.factors[0] - 20.0).abs() < 1e-9 && flat.errors[0].is_infinite());
    }
}
