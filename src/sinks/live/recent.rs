//! The requests that ended last, for the live page.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use base::ranking;
use base::time::Stamp;
use record::Record;

/// How far back the live page looks, and how many requests each of its tables lists.
pub const KEPT: Duration = Duration::from_secs(300);
pub const ROWS: usize = 8;
/// A record is about as large as its sequences together.
const MOST_SEQUENCES: usize = 5000;

/// Each with the time that it lost, the most first.
type Ranked = Vec<(f64, Arc<Record>)>;

fn size(record: &Record) -> usize {
    record.sequences.len().max(1)
}

#[derive(Default)]
pub struct Recent {
    records: VecDeque<(Stamp, Arc<Record>)>,
    sequences: usize,
    /// Those that lost most in each ten seconds. On a busy server they outlast the others.
    slowest: VecDeque<(Stamp, Ranked)>,
    /// How many there have ever been.
    pub count: u64,
}

impl Recent {
    pub fn add(&mut self, record: &Arc<Record>, now: Stamp) {
        self.count += 1;
        self.sequences += size(record);
        self.records.push_back((now, Arc::clone(record)));
        while let Some((_, old)) = self
            .records
            .pop_front_if(|(at, _)| self.sequences > MOST_SEQUENCES || now.since(*at) > KEPT)
        {
            self.sequences -= size(&old);
        }
        if self.slowest.back().is_none_or(|(opened, _)| now.since(*opened).as_secs() >= 10) {
            self.slowest.retain(|(opened, _)| now.since(*opened) < KEPT);
            self.slowest.push_back((now, Vec::new()));
        }
        let Some((_, slowest)) = self.slowest.back_mut() else { return };
        let lost = record.wait_ms();
        if lost > 0.0 {
            ranking::offer(slowest, ROWS, |it| it.0, lost, || (lost, Arc::clone(record)));
        }
    }

    /// Those that are still kept, of all but the first `seen`.
    pub fn after(&self, seen: u64) -> impl Iterator<Item = &(Stamp, Arc<Record>)> {
        let new = self.count.saturating_sub(seen).min(self.records.len() as u64) as usize;
        self.records.range(self.records.len() - new..)
    }

    pub fn slowest(&self, now: Stamp) -> Vec<Arc<Record>> {
        let mut all: Vec<_> = self
            .slowest
            .iter()
            .filter(|(opened, _)| now.since(*opened) < KEPT)
            .flat_map(|(_, it)| it)
            .collect();
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        all.into_iter().take(ROWS).map(|(_, record)| Arc::clone(record)).collect()
    }
}
