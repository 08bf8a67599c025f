//! A linear model that follows an engine: it is fitted again as rows come, and forgets the old ones.

use std::collections::VecDeque;

use super::fit::{Row, dot, fit, median};

const MOST_ROWS: usize = 400;
/// A row counts half once it is this much older than the newest, and is dropped at four times that.
const HALF_LIFE_MS: f64 = 20_000.0;
/// An engine with little traffic keeps so many rows, however old.
const LEAST_ROWS: usize = 40;
/// A fit that is not pinned down still replaces the one before if it misses by only this share as much.
const CLEARLY_BETTER: f64 = 0.7;
/// So many rows on end, all off the model by this factor in one direction, are a change of speed.
const SHIFT_ROWS: usize = 12;
const SHIFT: f64 = 1.08;

/// A linear model, and the rows that it is fitted on.
pub struct Line<const N: usize> {
    pub rows: VecDeque<Row<N>>,
    new_rows: usize,
    pub factors: Option<[f64; N]>,
    /// The rows of some time have told the terms apart.
    pub is_pinned: bool,
    /// The largest of each term among the rows that agree with the fit.
    pub seen: [f64; N],
}

impl<const N: usize> Default for Line<N> {
    fn default() -> Self {
        Self { rows: VecDeque::new(), new_rows: 0, factors: None, is_pinned: false, seen: [0.0; N] }
    }
}

impl<const N: usize> Line<N> {
    /// `is_sure` says from the factors and their errors whether the rows pin the model down.
    pub fn add(&mut self, row: Row<N>, floor: f64, is_sure: impl Fn(&[f64; N], &[f64; N]) -> bool) {
        self.rows.push_back(row);
        while self.rows.len() > MOST_ROWS
            || (self.rows.len() > LEAST_ROWS && row.at - self.rows[0].at > 4.0 * HALF_LIFE_MS)
        {
            self.rows.pop_front();
        }
        self.new_rows += 1;
        if self.new_rows * 24 < self.rows.len() {
            return;
        }
        self.new_rows = 0;
        let rows = &*self.rows.make_contiguous();
        let weight = |(age, older): (usize, &Row<N>)| {
            0.5f64.powf(
                ((row.at - older.at) / HALF_LIFE_MS).min(2.0 * age as f64 / LEAST_ROWS as f64),
            )
        };
        let weights: Vec<_> = (0..rows.len()).rev().zip(rows).map(weight).collect();
        let found = fit(rows, &weights, floor);
        let agreeing = rows.iter().zip(&found.agrees).filter(|(_, agrees)| **agrees);
        self.seen = agreeing.fold([0.0; N], |most, (row, _)| {
            std::array::from_fn(|term| most[term].max(row.terms[term]))
        });
        // An engine whose speed wanders, as on a shared CPU, never gets more exact, however long it is watched.
        let is_noise = !self.is_pinned && rows.len() >= LEAST_ROWS;
        let errors = found.errors.map(|error| if is_noise { error / 2.0 } else { error });
        let is_pinned = rows.len() >= 12 && is_sure(&found.factors, &errors);
        // Noise can hide a cost, which is no proof that it has gone.
        let varies = |factors: &[f64; N]| factors[1..].iter().any(|factor| *factor > 0.0);
        self.factors = Some(match self.factors.filter(|_| self.is_pinned) {
            Some(held) if !is_pinned || (varies(&held) && !varies(&found.factors)) => {
                held_unless_clearly_worse(held, found.factors, rows, &weights, floor)
            }
            _ => found.factors,
        });
        self.is_pinned |= is_pinned;
    }
}

/// A steady load hides a model's shape, but still shows its speed. So the `held` shape stays, at the speed of the
/// latest rows, unless what was `found` is clearly better.
fn held_unless_clearly_worse<const N: usize>(
    held: [f64; N],
    found: [f64; N],
    rows: &[Row<N>],
    weights: &[f64],
    floor: f64,
) -> [f64; N] {
    let ratio = |factors: &[f64; N], row: &Row<N>| {
        (row.observed + floor) / (dot(&row.terms, factors).max(0.0) + floor)
    };
    let latest = rows.iter().rev().take(rows.len() / 2 + 1).map(|row| ratio(&held, row));
    let speed = median(latest.collect()).filter(|it| it.is_finite()).unwrap_or(1.0);
    let held = held.map(|factor| factor * speed);
    let miss = |factors: &[f64; N]| -> f64 {
        let each = rows.iter().map(|row| (ratio(factors, row) - 1.0).abs().min(1.0));
        each.zip(weights).map(|(miss, weight)| miss * weight).sum()
    };
    if miss(&found) < CLEARLY_BETTER * miss(&held) { found } else { held }
}

impl Line<3> {
    /// After a sudden change of speed, restates the older rows at the new one. A fit over both speeds would
    /// take the change for a cost of the batch, and so blame the other requests for it.
    pub fn follow_speed(&mut self) {
        let Some(factors) = self.factors.as_mut().filter(|_| self.is_pinned) else { return };
        let pace = |row: &Row<3>| row.observed / dot(&row.terms, factors);
        let rows = self.rows.make_contiguous();
        let run =
            |is_off: fn(f64) -> bool| rows.iter().rev().take_while(|row| is_off(pace(row))).count();
        let shifted = run(|pace| pace > SHIFT).max(run(|pace| pace < 1.0 / SHIFT));
        // A longer run has had its chances, and by now the fit has begun to take it in.
        if !(SHIFT_ROWS..=4 * SHIFT_ROWS).contains(&shifted) {
            return;
        }
        let (older, latest) = rows.split_at_mut(rows.len() - shifted);
        // The model may just be wrong about a new load, as at a batch size past which an engine works differently.
        // So a row is compared only with those of as many sequences or up to a quarter more, and a like context.
        let change = |row: &Row<3>| {
            let [_, context, further] = row.terms;
            let is_like = |old: &&Row<3>| {
                (further - 0.5..=1.25 * further + 1.0).contains(&old.terms[2])
                    && (old.terms[1] - context).abs() <= 0.3 * context
            };
            Some(pace(row) / median(older.iter().filter(is_like).map(pace).collect())?)
        };
        let changes: Vec<_> = latest.iter().filter_map(change).collect();
        let is_clear = changes.len() >= SHIFT_ROWS / 2;
        if let Some(change) =
            median(changes).filter(|it| is_clear && it.is_finite() && it.max(1.0 / it) > SHIFT)
        {
            older.iter_mut().for_each(|row| row.observed *= change);
            *factors = factors.map(|factor| factor * change);
        }
    }
}
