//! Judges how a router spread one model's requests over its replicas.

use std::collections::BTreeMap;

use super::fleet::{Share, Window};
use super::merge::Merge;

/// A replica is overloaded if it gets this many times the requests of the others, and queues this many times as long.
const MORE_REQUESTS: f64 = 1.5;
const MORE_QUEUE: f64 = 4.0;
/// With so many requests for each replica in a window, it is no chance that one gets none.
const TELLING_REQUESTS: u64 = 5;

/// What a replica had in the windows in which it was overloaded.
#[derive(Clone, Copy, Default)]
pub struct Overload {
    /// Its queue, beyond that of the others.
    pub cost_ms: f64,
    pub requests: u64,
    /// The mean of the replicas that were not overloaded.
    pub others_requests: f64,
}

/// The time in which fewer replicas got requests than at first.
pub struct Shrinkage {
    pub from_ms: u64,
    pub replicas_before: usize,
    pub fewest_replicas: usize,
    /// The queue in that time, beyond what as many requests had before.
    pub cost_ms: f64,
}

fn sum<'a>(shares: impl IntoIterator<Item = &'a (&'a str, Share)>) -> Share {
    let mut all = Share::default();
    shares.into_iter().for_each(|(_, share)| all.merge_in(*share));
    all
}

fn queue_beyond(own: Share, usual: Share) -> f64 {
    own.queue_ms - own.requests as f64 * usual.queue_ms / usual.requests.max(1) as f64
}

/// The replicas that were sent more than their share while the others hardly queued, the costliest first.
pub fn overloads<'a>(windows: &[Window<'a>]) -> Vec<(&'a str, Overload)> {
    let mut found = BTreeMap::<_, Overload>::new();
    for Window { replicas, .. } in windows {
        // Random routing alone gives a replica its share, give or take about the square root of that.
        let fair = sum(replicas).requests as f64 / replicas.len() as f64;
        let (busy, mut others): (Vec<_>, Vec<_>) =
            replicas.iter().partition(|(_, it)| it.requests as f64 > fair + fair.sqrt());
        let others_requests = sum(others.iter().copied()).requests as f64 / others.len() as f64;
        // A pod that is replaced in mid-window has few requests and may still queue, so the calmer half is the measure.
        let queue_each = |it: &Share| it.queue_ms / it.requests.max(1) as f64;
        others.sort_by(|a, b| queue_each(&a.1).total_cmp(&queue_each(&b.1)));
        let usual = sum(others[..others.len().div_ceil(2)].iter().copied());
        for (instance, own) in busy {
            let cost_ms = queue_beyond(*own, usual);
            if own.requests as f64 > MORE_REQUESTS * others_requests + 2.0 * others_requests.sqrt()
                && own.queue_ms > MORE_QUEUE * (own.queue_ms - cost_ms)
            {
                let it = found.entry(*instance).or_default();
                it.cost_ms += cost_ms;
                it.requests += own.requests;
                it.others_requests += others_requests;
            }
        }
    }
    let mut found: Vec<_> = found.into_iter().collect();
    found.sort_by(|a, b| b.1.cost_ms.total_cmp(&a.1.cost_ms));
    found
}

/// A replica that gets nothing writes no record, so one that a router leaves out looks like one that is gone.
pub fn shrinkage(windows: &[Window]) -> Option<Shrinkage> {
    let first = windows.iter().find(|window| !window.replicas.is_empty())?;
    let (replicas_before, before) = (first.replicas.len(), sum(&first.replicas));
    let shrunk = windows.iter().filter(|Window { replicas, .. }| {
        replicas.len() < replicas_before
            && sum(replicas).requests >= TELLING_REQUESTS * replicas_before as u64
    });
    Some(Shrinkage {
        from_ms: shrunk.clone().next()?.from_ms,
        replicas_before,
        fewest_replicas: shrunk.clone().map(|window| window.replicas.len()).min()?,
        cost_ms: queue_beyond(sum(shrunk.flat_map(|window| &window.replicas)), before),
    })
}
