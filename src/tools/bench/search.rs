//! Chooses the loads of a capacity search: by doubling or halving, and then by bisecting.

/// It ends when the highest load that passed is this close to the lowest that failed.
const PRECISION: f64 = 1.05;
const MOST_DOUBLINGS: f64 = 4096.0;
const MOST_HALVINGS: f64 = 16.0;

pub struct Search {
    first: f64,
    pub passed: Option<f64>,
    pub failed: Option<f64>,
}

impl Search {
    pub fn new(first: f64) -> Self {
        Self { first, passed: None, failed: None }
    }

    pub fn note(&mut self, load: f64, passes: bool) {
        *(if passes { &mut self.passed } else { &mut self.failed }) = Some(load);
    }

    pub fn next_load(&self) -> Option<f64> {
        match (self.passed, self.failed) {
            (None, None) => Some(self.first),
            (Some(low), None) => (low < self.first * MOST_DOUBLINGS).then_some(low * 2.0),
            (None, Some(high)) => (high > self.first / MOST_HALVINGS).then_some(high / 2.0),
            (Some(low), Some(high)) => (high > low * PRECISION).then_some((low + high) / 2.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ends_just_below_any_capacity_or_finds_none() {
        for capacity in [0.0, 0.1, 0.9, 1.0, 17.3, 1000.0, f64::INFINITY] {
            let mut search = Search::new(1.0);
            while let Some(load) = search.next_load() {
                search.note(load, load <= capacity);
            }
            match search.passed {
                Some(found) if search.failed.is_some() => {
                    assert!(found <= capacity && capacity < found * PRECISION)
                }
                found => assert_eq!(found, (capacity > 0.0).then_some(MOST_DOUBLINGS)),
            }
        }
    }
}
