//! The requests that the live page can show: the latest, and for much longer the slow and the failed ones.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use base::time::Stamp;
use findings::{Merge, Notable};
use record::Record;

/// How far back the live page's plots and tables look, and how many requests each table lists.
pub const KEPT: Duration = Duration::from_secs(300);
pub const ROWS: usize = 8;
/// Notable requests are chosen for each point of the plots. Later they are chosen for each `KEPT`, for this long.
const POINT: Duration = Duration::from_secs(10);
const NOTABLE_KEPT: Duration = Duration::from_secs(3600);
/// A record is about as large as its sequences together.
const MOST_SEQUENCES: usize = 5000;
/// A notable request can stay for long, so one with more sequences than this is not among them.
const MOST_SEQUENCES_OF_NOTABLE: usize = 32;

/// Each with the instant at which its period began.
type ByPeriod = VecDeque<(Stamp, Notable<32>)>;

fn size(record: &Record) -> usize {
    record.sequences.len().max(1)
}

fn period_at(periods: &mut ByPeriod, at: Stamp, length: Duration) -> &mut Notable<32> {
    if periods.back().is_none_or(|(began, _)| at.since(*began) >= length) {
        periods.push_back((at, Notable::default()));
    }
    let last = periods.len() - 1;
    &mut periods[last].1
}

#[derive(Default)]
pub struct Recent {
    records: VecDeque<(Stamp, Arc<Record>)>,
    sequences: usize,
    notable: ByPeriod,
    older_notable: ByPeriod,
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
        while let Some((began, old)) =
            self.notable.pop_front_if(|(began, _)| now.since(*began) > KEPT + POINT)
        {
            period_at(&mut self.older_notable, began, KEPT).merge_in(old);
            self.older_notable.retain(|(began, _)| now.since(*began) < NOTABLE_KEPT + KEPT);
        }
        if size(record) <= MOST_SEQUENCES_OF_NOTABLE {
            period_at(&mut self.notable, now, POINT).add(self.count, record);
        }
    }

    /// Whether `latest` is limited by its size, and so may reach back less far than `KEPT`.
    pub fn is_full(&self) -> bool {
        2 * self.sequences > MOST_SEQUENCES && self.count > self.records.len() as u64
    }

    /// The latest requests, with none left out between them.
    pub fn latest(&self) -> impl Iterator<Item = &(Stamp, Arc<Record>)> {
        self.records.iter()
    }

    /// All that are still kept, of all but the first `seen`.
    pub fn after(&self, seen: u64) -> Vec<Arc<Record>> {
        let dropped = self.count - self.records.len() as u64;
        let periods = self.older_notable.iter().chain(&self.notable).filter(|_| seen < dropped);
        let notable = periods
            .flat_map(|(_, it)| it.records())
            .filter(|(number, _)| (seen + 1..=dropped).contains(number));
        let notable: BTreeMap<_, _> = notable.collect();
        let latest = self
            .records
            .iter()
            .skip(seen.saturating_sub(dropped) as usize)
            .map(|(_, record)| record);
        notable.into_values().chain(latest).cloned().collect()
    }

    /// Those that waited longest.
    pub fn slowest(&self, now: Stamp) -> Vec<Arc<Record>> {
        let periods = self.notable.iter().filter(|(began, _)| now.since(*began) < KEPT);
        let distinct: BTreeMap<_, _> = periods.flat_map(|(_, it)| it.records()).collect();
        let mut all: Vec<_> = distinct
            .into_values()
            .map(|it| (it.wait_ms(), it))
            .filter(|(ms, _)| *ms > 0.0)
            .collect();
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        all.into_iter().take(ROWS).map(|(_, record)| Arc::clone(record)).collect()
    }
}

#[cfg(test)]
mod tests {
    use record::Outcome;

    use super::*;

    #[test]
    fn a_failed_and_a_slow_request_outlast_half_an_hour_of_others() {
        let mut recent = Recent::default();
        for number in 0..90_000u64 {
            let record = Record {
                request_id: Some(number.to_string()),
                outcome: if number == 700 { Outcome::Truncated } else { Outcome::Ok },
                duration_ms: Some(if number == 900 { 9000.0 } else { 100.0 }),
                ..Record::default()
            };
            recent.add(&Arc::new(record), Stamp::from_nanos(number * 20_000_000));
        }
        let ids: Vec<u64> = recent
            .after(0)
            .iter()
            .map(|it| it.request_id.as_ref().unwrap().parse().unwrap())
            .collect();
        assert!(ids.contains(&700) && ids.contains(&900) && !ids.contains(&800));
        assert!(ids.is_sorted_by(|a, b| a < b) && ids.len() < 6000, "{}", ids.len());
        assert_eq!(recent.after(89_998).len(), 2);
    }
}
