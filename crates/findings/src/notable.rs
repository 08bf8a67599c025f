//! Chooses the requests that a page keeps when it cannot keep all: those to which its links lead first.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::link::{Rank, kinds, owners};
use super::merge::Merge;
use base::ranking;
use record::Record;

/// As many as a table of requests lists.
const MOST_LISTED: usize = 8;
const MOST_OF_A_RANK: usize = 3;
const MOST_OF_A_KIND: usize = 5;
/// The links to one tenant, model or replica are ordered by one of these.
const RANKS_OF_OWNERS: [Rank; 7] =
    [Rank::Ttft, Rank::Tpot, Rank::Duration, Rank::Lost, Rank::Caused, Rank::Work, Rank::Missed];

/// Each with its amount and its number in the log, the largest first.
type Ranked = Vec<(f64, u64, Arc<Record>)>;

struct Owner {
    key: String,
    value: String,
    /// The most that one of its requests waited and made others wait.
    weight: f64,
    by_rank: [Ranked; RANKS_OF_OWNERS.len()],
}

/// It follows the `OWNERS` weightiest tenants, models and replicas.
#[derive(Default)]
pub struct Notable<const OWNERS: usize> {
    by_rank: Vec<Ranked>,
    by_kind: BTreeMap<(&'static str, &'static str), Ranked>,
    owners: Vec<Owner>,
}

impl<const OWNERS: usize> Notable<OWNERS> {
    pub fn add(&mut self, number: u64, record: &Arc<Record>) {
        let offer = |list: &mut Ranked, most: usize, amount: Option<f64>| {
            let Some(amount) = amount else { return };
            ranking::offer(list, most, |it| it.0, amount, || (amount, number, Arc::clone(record)));
        };
        self.by_rank.resize_with(Rank::all().count(), Vec::new);
        for (list, rank) in self.by_rank.iter_mut().zip(Rank::all()) {
            let is_listed = matches!(rank, Rank::Duration | Rank::Waited | Rank::Caused);
            offer(list, if is_listed { MOST_LISTED } else { MOST_OF_A_RANK }, rank.amount(record));
        }
        for kind in kinds(record) {
            let rank = if kind.0 == "miss" { Rank::Missed } else { Rank::Duration };
            offer(
                self.by_kind.entry(kind).or_default(),
                MOST_OF_A_KIND,
                rank.amount(record).or(Some(0.0)),
            );
        }
        let amounts = RANKS_OF_OWNERS.map(|rank| rank.amount(record));
        let weight = record.wait_ms() + Rank::Caused.amount(record).unwrap_or(0.0);
        for (key, value) in owners(record) {
            let Some(owner) = self.owner(&key, &value, weight) else { continue };
            owner.weight = owner.weight.max(weight);
            owner.by_rank.iter_mut().zip(amounts).for_each(|(list, amount)| offer(list, 1, amount));
        }
    }

    fn owner(&mut self, key: &str, value: &str, weight: f64) -> Option<&mut Owner> {
        if let Some(known) = self.owners.iter().position(|it| it.value == value && it.key == key) {
            return self.owners.get_mut(known);
        }
        if self.owners.len() == OWNERS {
            let lightest = (0..OWNERS)
                .min_by(|a, b| self.owners[*a].weight.total_cmp(&self.owners[*b].weight));
            self.owners.swap_remove(lightest.filter(|it| self.owners[*it].weight < weight)?);
        }
        self.owners.push(Owner {
            key: key.into(),
            value: value.into(),
            weight,
            by_rank: Default::default(),
        });
        self.owners.last_mut()
    }

    /// With their numbers. A request can come several times.
    pub fn records(&self) -> impl Iterator<Item = (u64, &Arc<Record>)> {
        let of_owners = self.owners.iter().flat_map(|owner| &owner.by_rank);
        let lists = self.by_rank.iter().chain(self.by_kind.values()).chain(of_owners);
        lists.flatten().map(|(_, number, record)| (*number, record))
    }
}

impl<const OWNERS: usize> Merge for Notable<OWNERS> {
    fn merge_in(&mut self, other: Self) {
        let distinct: BTreeMap<_, _> = other.records().collect();
        distinct.into_iter().for_each(|(number, record)| self.add(number, record));
    }
}
