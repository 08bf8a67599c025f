//! Notices that an engine has changed: its latest rows are nearly all slower, or all faster, than like rows used to be.

use std::collections::VecDeque;

use super::curves::Row;
use super::fit::median;
use super::tuning::TELLING_ROWS;

/// The latest rows that could be compared, each with its time over the usual time of its load.
#[derive(Clone, Default)]
pub struct Drift(VecDeque<(Row, f64)>);

pub struct Change {
    /// The rows that showed it, in order.
    pub rows: Vec<Row>,
    pub factor: f64,
}

impl Drift {
    /// Returns a change if five in six of the latest rows are off by more than the factor `noise`, on one side.
    pub fn note(&mut self, row: &Row, ratio: f64, noise: f64) -> Option<Change> {
        self.0.push_back((row.clone(), ratio));
        self.0.drain(..self.0.len().saturating_sub(TELLING_ROWS));
        let ratios = || self.0.iter().map(|(_, ratio)| *ratio);
        let slower = ratios().filter(|ratio| *ratio > noise).count();
        let faster = ratios().filter(|ratio| ratio * noise < 1.0).count();
        let factor = median(ratios()).filter(|_| 6 * slower.max(faster) >= 5 * TELLING_ROWS)?;
        Some(Change { rows: self.0.drain(..).map(|(row, _)| row).collect(), factor })
    }
}
