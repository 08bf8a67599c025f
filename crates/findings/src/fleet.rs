//! What lies between replicas: how a router spread the load, the time between hops, and whether sessions can be followed.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::merge::Merge;
use super::periods::Periods;
use record::{Part, Record, Role, to_the_microsecond};

const MOST_REPLICAS: usize = 512;
/// Any router sends one replica a burst now and then, so balance is judged over at least this time.
const BALANCE_MS: u64 = 30_000;
/// A router's own work takes a few milliseconds. A request that spent longer between two hops was held.
const HELD_MS: f64 = 25.0;

/// The requests of one replica. Its JSON form is public: add keys, and change none.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Share {
    pub requests: u64,
    pub time_ms: f64,
    pub queue_ms: f64,
    pub work_ms: f64,
    /// The part of `time_ms` that was their own prefill or that of others.
    #[serde(skip)]
    pub prefill_ms: f64,
}

impl Merge for Share {
    fn merge_in(&mut self, other: Self) {
        self.requests += other.requests;
        self.time_ms += other.time_ms;
        self.queue_ms += other.queue_ms;
        self.work_ms += other.work_ms;
        self.prefill_ms += other.prefill_ms;
    }
}

/// By a replica's number.
type Shares = BTreeMap<usize, Share>;

/// The model that a replica serves, and its instance.
type ReplicaName = (String, String);

pub struct Window<'a> {
    pub from_ms: u64,
    /// By instance.
    pub replicas: Vec<(&'a str, Share)>,
}

#[derive(Default)]
pub struct HopTimes {
    pub requests: u64,
    pub first_wait_ms: f64,
    pub held: u64,
    pub held_ms: f64,
    /// The first and the last instance of the request that was held longest, and for how long.
    pub worst: Option<(f64, String, String)>,
}

#[derive(Default)]
pub struct Fleet {
    numbers: BTreeMap<ReplicaName, usize>,
    periods: Periods<Shares>,
    pub hops: HopTimes,
    /// Turns whose past may lie on another replica, and whose session only their own sidecar knows by its id.
    pub untraceable_turns: u64,
}

impl Fleet {
    pub fn add(&mut self, record: &Record) {
        self.add_hops(record);
        self.untraceable_turns += u64::from(record.is_untraceable());
        let Some((model, instance)) = record.engine_family().zip(record.instance.as_ref()) else {
            return;
        };
        let (name, next) = ((model.to_owned(), instance.clone()), self.numbers.len());
        if next == MOST_REPLICAS && !self.numbers.contains_key(&name) {
            return;
        }
        let ledger = record.time_ms.unwrap_or_default();
        let share = Share {
            requests: 1,
            time_ms: record.duration_ms.unwrap_or(0.0),
            queue_ms: ledger[Part::Queue],
            prefill_ms: ledger[Part::OwnPrefill] + ledger[Part::OthersPrefill],
            work_ms: record.engine_ms.map_or(0.0, |work| work.total()),
        };
        let replica = *self.numbers.entry(name).or_insert(next);
        self.periods.at(record.start.0).entry(replica).or_default().merge_in(share);
    }

    fn add_hops(&mut self, record: &Record) {
        let (Some(ms), hops) = (record.between_hops_ms, &mut self.hops) else { return };
        hops.requests += 1;
        hops.first_wait_ms += record.first_wait_ms().or(record.duration_ms).unwrap_or(0.0);
        if ms > HELD_MS {
            (hops.held, hops.held_ms) = (hops.held + 1, hops.held_ms + ms);
            let instance = |is_engine: bool| {
                record
                    .hops
                    .iter()
                    .find(|hop| (hop.role == Role::Engine) == is_engine)?
                    .instance
                    .clone()
            };
            if hops.worst.as_ref().is_none_or(|(worst, ..)| ms > *worst) {
                hops.worst = Some((
                    ms,
                    instance(false).unwrap_or_default(),
                    instance(true).unwrap_or_default(),
                ));
            }
        }
    }

    /// Whether any model has more than one replica.
    pub fn has_replicas(&self) -> bool {
        self.numbers
            .keys()
            .zip(self.numbers.keys().skip(1))
            .any(|((model, _), (next, _))| model == next)
    }

    /// The requests that started on an instance in this time, which is in milliseconds since 1970.
    pub fn share_of(&self, instance: &str, within: Range<f64>) -> Share {
        let numbers: Vec<_> = self
            .numbers
            .iter()
            .filter(|((_, name), _)| name == instance)
            .map(|(_, number)| number)
            .collect();
        let periods = self
            .periods
            .each()
            .filter(|(at, _)| within.contains(&((at + self.periods.length_ms() / 2) as f64)));
        let mut sum = Share::default();
        periods
            .filter_map(|(_, shares)| shares)
            .flat_map(|it| numbers.iter().filter_map(|number| it.get(number)))
            .for_each(|it| sum.merge_in(*it));
        sum
    }

    /// The same for each other replica of that instance's models.
    pub fn peers_of(&self, instance: &str, within: Range<f64>) -> impl Iterator<Item = Share> {
        let has =
            move |model: &String| self.numbers.contains_key(&(model.clone(), instance.into()));
        let peers = self.numbers.keys().filter(move |(model, name)| name != instance && has(model));
        peers.map(move |(_, name)| self.share_of(name, within.clone()))
    }

    /// By instance. Empty unless there are several.
    pub fn replicas(&self) -> BTreeMap<String, Share> {
        let whole = |(_, instance): &ReplicaName| {
            let share = self.share_of(instance, f64::MIN..f64::MAX);
            let [time_ms, queue_ms, work_ms] =
                [share.time_ms, share.queue_ms, share.work_ms].map(to_the_microsecond);
            (instance.clone(), Share { time_ms, queue_ms, work_ms, ..share })
        };
        self.numbers.keys().filter(|_| self.has_replicas()).map(whole).collect()
    }

    /// For each model, its replicas in each window of time. Pods come and go, so a replica is in the windows from its
    /// first request to its last. In between, it may get none.
    pub fn windows(&self) -> Vec<Vec<Window<'_>>> {
        let first = self.periods.each().next().map_or(0, |(at, _)| at);
        let mut windows = BTreeMap::<u64, Shares>::new();
        for (at, shares) in self.periods.each().filter_map(|(at, shares)| Some((at, shares?))) {
            windows.entry((at - first) / BALANCE_MS).or_default().merge_in(shares.clone());
        }
        let windows: Vec<_> = windows.into_iter().collect();
        let mut models = BTreeMap::new();
        for ((model, instance), number) in &self.numbers {
            let empty = |(window, _): &(u64, _)| Window {
                from_ms: first + window * BALANCE_MS,
                replicas: Vec::new(),
            };
            let own: &mut Vec<_> =
                models.entry(model).or_insert_with(|| windows.iter().map(empty).collect());
            let is_in = |(_, shares): &(_, Shares)| shares.contains_key(number);
            let Some((from, to)) =
                windows.iter().position(is_in).zip(windows.iter().rposition(is_in))
            else {
                continue;
            };
            for (window, (_, shares)) in own.iter_mut().zip(&windows).take(to + 1).skip(from) {
                window
                    .replicas
                    .push((instance.as_str(), shares.get(number).copied().unwrap_or_default()));
            }
        }
        models.into_values().collect()
    }
}
