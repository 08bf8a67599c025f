//! Joins the records that several instances wrote about one request: one before a router and one beside the engine,
//! or those of a prefill leg and a decode leg. The outer record says what the user had, and the inner one what the
//! engine did. Their clocks differ, so times only say which records belong together, and all figures come of durations.

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use rustc_hash::FxBuildHasher;

use base::Generations;
use record::{Hop, Ledger, Miss, Outcome, Part, Record, Role, to_the_microsecond};

/// The most by which two hosts' clocks are taken to differ.
const SKEW: Duration = Duration::from_secs(5);
/// If more requests than this are open in a fleet at once, those that end first are passed on early.
const MOST_HELD: usize = 100_000;
/// A client that sends one id with everything must not make each request be compared with all others.
const MOST_NAMESAKES: usize = 16;
const MOST_INSTANCES: usize = 1 << 16;
/// An id of a reply that is this long is random. A shorter one may be a count, which every replica goes through.
const UNIQUE_ID: usize = 24;
/// The replies that are remembered, to notice records that should have been joined.
const MOST_REPLIES: usize = 1 << 18;

/// The end of a request's first record, and a serial number.
type Key = (SystemTime, u64);

#[derive(Default)]
pub struct Hops {
    /// The records of each request that may still get another.
    held: BTreeMap<Key, Vec<Record>>,
    by_id: HashMap<String, Vec<Key>>,
    serials: u64,
    /// The evidence that an instance stands in front of others. Each request in which it surely did adds one, and each that
    /// it served alone takes one away, down to -1. So two ids that are equal by chance do not make a replica an edge for long.
    edges: BTreeMap<Option<String>, i64>,
    /// The hashes of the replies that have been passed on, and of their instances.
    replies: Generations<u64, u64>,
    unjoined: u64,
}

impl Hops {
    /// Records come in the order of their starts.
    pub fn add(&mut self, record: Record, take: &mut impl FnMut(Record)) {
        while self.held.first_key_value().is_some_and(|((end, _), _)| *end + SKEW < record.start.0)
            || self.held.len() > MOST_HELD
        {
            self.release_first(take);
        }
        let fits = |key: &&Key| {
            let is_other_reply = |other: &Record| {
                [other, &record].iter().all(|it| it.outcome == Outcome::Ok)
                    && !are_one(other, &record)
            };
            self.held[*key]
                .iter()
                .all(|other| other.instance != record.instance && !is_other_reply(other))
                && self.held[*key].iter().any(|other| are_one(other, &record))
        };
        let found = ids_of(&record).find_map(|id| self.by_id.get(id)?.iter().rfind(fits).copied());
        self.serials += 1;
        let key = found.unwrap_or((record.ended(), self.serials));
        for id in ids_of(&record) {
            let keys = self.by_id.entry(id.clone()).or_default();
            keys.extend((!keys.contains(&key)).then_some(key));
            keys.drain(..keys.len().saturating_sub(MOST_NAMESAKES));
        }
        self.held.entry(key).or_default().push(record);
    }

    /// Returns how many replies two instances saw without their records being joined.
    pub fn finish(mut self, take: &mut impl FnMut(Record)) -> u64 {
        while !self.held.is_empty() {
            self.release_first(take);
        }
        self.unjoined
    }

    fn notice_unjoined(&mut self, record: &Record) {
        let Some(id) = reply_id(record) else { return };
        let reply = FxBuildHasher.hash_one((id, record.input_tokens, record.total_output_tokens()));
        let instance = FxBuildHasher.hash_one(&record.instance);
        let seen_by = self.replies.insert_within(MOST_REPLIES / 2, reply, instance);
        self.unjoined += u64::from(seen_by.is_some_and(|it| it != instance));
    }

    fn release_first(&mut self, take: &mut impl FnMut(Record)) {
        let Some((key, mut records)) = self.held.pop_first() else { return };
        for id in records.iter().flat_map(ids_of) {
            if let Some((id, mut keys)) = self.by_id.remove_entry(id) {
                keys.retain(|other| *other != key);
                self.by_id.extend((!keys.is_empty()).then_some((id, keys)));
            }
        }
        // A failure leaves nothing to compare but its id, which clients reuse and a router sends to the next replica. So it
        // is taken for a part of another instance's request only if that instance may be an edge, or failed around it.
        let is_sure = records.iter().tuple_combinations().any(|(a, b)| are_surely_one(a, b));
        self.sort_outermost_first(&mut records);
        let may_be_edge = records.first().is_some_and(|outer| {
            let (lead, failed) = (self.edges.get(&outer.instance), outer.outcome != Outcome::Ok);
            let is_inside =
                |it: &Record| outer.start.0 <= it.start.0 && it.ended() <= outer.ended();
            lead.map_or(failed, |lead| *lead >= 0) || failed && records.iter().all(is_inside)
        });
        if is_sure || may_be_edge {
            joined(records).into_iter().for_each(|record| self.pass_on(record, is_sure, take));
        } else {
            records.into_iter().for_each(|record| self.pass_on(record, false, take));
        }
    }

    /// An outer hop lasts longer than an inner one, unless it gave up: the engine hears of that later, or never.
    fn sort_outermost_first(&self, records: &mut [Record]) {
        let is_edge = |it: &Record| self.edges.get(&it.instance) > Some(&0);
        let gave_up = |it: &Record| matches!(it.outcome, Outcome::Cancelled | Outcome::Timeout);
        records.sort_by(|a, b| duration(b).total_cmp(&duration(a)));
        if records.iter().any(|it| is_edge(it) && gave_up(it)) {
            records.sort_by_key(|it| !is_edge(it));
        }
    }

    fn pass_on(&mut self, mut record: Record, is_sure: bool, take: &mut impl FnMut(Record)) {
        self.notice_unjoined(&record);
        let shows_order = is_sure && record.outcome == Outcome::Ok;
        for hop in record.hops.iter().filter(|hop| shows_order && hop.role == Role::Front) {
            self.count(&hop.instance, 1);
        }
        if record.hops.is_empty() && record.outcome == Outcome::Ok {
            self.count(&record.instance, -1);
        }
        // If the replica's record is missing, an edge's guess at its engines must not count as more replicas.
        if record.hops.is_empty() && self.edges.get(&record.instance) > Some(&0) {
            (record.engine, record.engine_costs, record.engine_saturation) = (None, None, None);
        }
        take(record);
    }

    fn count(&mut self, instance: &Option<String>, change: i64) {
        if let Some(lead) = self.edges.get_mut(instance) {
            *lead = (*lead).max(0) + change;
        } else if self.edges.len() < MOST_INSTANCES {
            self.edges.insert(instance.clone(), change);
        }
    }
}

/// Whether two records of one group share more than an id and a time.
fn are_surely_one(a: &Record, b: &Record) -> bool {
    [a, b].iter().all(|it| it.outcome == Outcome::Ok)
        || is_prefill_leg(a) != is_prefill_leg(b)
        || reply_id(a).is_some_and(|id| reply_id(b) == Some(id))
}

fn reply_id(record: &Record) -> Option<&String> {
    record.response_id.as_ref().filter(|id| id.len() >= UNIQUE_ID)
}

/// The reply's id serves where a router does not pass the request's on.
fn ids_of(record: &Record) -> impl Iterator<Item = &String> {
    record.request_id.iter().chain(reply_id(record))
}

/// llm-d asks the prefill worker for one token, not streamed.
fn is_prefill_leg(record: &Record) -> bool {
    !record.stream && record.max_tokens == Some(1)
}

fn duration(record: &Record) -> f64 {
    record.duration_ms.unwrap_or(0.0)
}

/// Whether two records with one id are of one request. Clients also reuse ids, so the replies must agree too.
fn are_one(a: &Record, b: &Record) -> bool {
    let (outer, inner) = if duration(a) >= duration(b) { (a, b) } else { (b, a) };
    let is_inside = inner.start.0 + SKEW >= outer.start.0 && inner.ended() <= outer.ended() + SKEW;
    let differ =
        |of: &dyn Fn(&Record) -> Option<String>| of(a).zip(of(b)).is_some_and(|(a, b)| a != b);
    let input = |record: &Record| Some(record.usage?.input_tokens?.to_string());
    let output = |record: &Record| Some(record.usage?.output_tokens?.to_string());
    match (is_prefill_leg(a), is_prefill_leg(b)) {
        (true, false) => b.start.0 <= a.ended() + SKEW && a.start.0 <= b.ended() + SKEW,
        (false, true) => are_one(b, a),
        // A router may try another replica after a failure.
        _ if inner.outcome != Outcome::Ok => is_inside,
        _ => {
            is_inside
                && !differ(&input)
                && !differ(&output)
                && !differ(&|record| record.response_id.clone())
        }
    }
}

/// The outermost of the `records` comes first.
fn joined(mut records: Vec<Record>) -> Option<Record> {
    if records.len() == 1 {
        return records.pop();
    }
    let has_other = !records.iter().all(is_prefill_leg);
    let prefill = records.extract_if(.., |it| has_other && is_prefill_leg(it)).last();
    let served = records
        .iter()
        .rposition(|it| it.outcome == records[0].outcome)
        .filter(|at| *at > 0)
        .unwrap_or(records.len() - 1);
    let hop = |role, it: &Record| Hop {
        role,
        instance: it.instance.clone(),
        duration_ms: duration(it),
        ttft_ms: it.ttft_ms,
    };
    let role = |at: usize| match at {
        _ if at == served => Role::Engine,
        _ if at > 0 && records[at].outcome != records[0].outcome => Role::FailedTry,
        _ => Role::Front,
    };
    let mut hops: Vec<_> = records
        .iter()
        .enumerate()
        .map(|(at, it)| hop(role(at), it))
        .chain(prefill.iter().map(|it| hop(Role::Prefill, it)))
        .collect();
    hops.sort_by_key(|hop| hop.role);
    let mut record = records.swap_remove(served);
    // A sidecar before llm-d's routing sidecar has had the prefill leg inside its own wait for a first token.
    let contains = |leg: &Record| {
        record.ttft_ms >= leg.duration_ms
            && record.start.0
                <= leg.start.0 + leg.ended().duration_since(leg.start.0).unwrap_or_default() / 2
    };
    let inside = prefill
        .as_ref()
        .filter(|leg| contains(leg))
        .map(|leg| record.ttft_ms.unwrap_or(0.0) - duration(leg));
    if let Some(leg) = prefill.filter(|_| inside.is_none()) {
        prepend(&mut record, leg);
    }
    let outside = records
        .into_iter()
        .next()
        .filter(|_| served > 0)
        .map(|outer| take_outer(&mut record, outer));
    record.between_hops_ms =
        inside.into_iter().chain(outside).reduce(|a, b| a + b).map(to_the_microsecond);
    record.hops = hops;
    Some(record)
}

/// Adds a prefill leg that came before the record began.
fn prepend(record: &mut Record, leg: Record) {
    let ms = duration(&leg);
    let mut unknown = Ledger::default();
    unknown[Part::Unknown] = ms;
    record.time_ms.iter_mut().for_each(|ledger| ledger.add(&leg.time_ms.unwrap_or(unknown)));
    let times = record.sequences.iter_mut().flat_map(|it| {
        it.ttft_ms
            .iter_mut()
            .chain(&mut it.first_answer_ms)
            .chain(it.bounds_ms.ttft.iter_mut().flatten())
    });
    let of_request = record
        .duration_ms
        .iter_mut()
        .chain(&mut record.ttft_ms)
        .chain(record.duration_bounds_ms.iter_mut().flatten());
    let stalls = record.stalls.iter_mut().map(|stall| &mut stall.at_ms);
    let prefill = record.ttft_parts.iter_mut().map(|parts| parts.prefill_ms.get_or_insert(0.0));
    times
        .chain(of_request)
        .chain(stalls)
        .chain(prefill)
        .for_each(|time| *time = to_the_microsecond(*time + ms));
    record.start = leg.start;
}

/// Leaves the causes of a record's first `ms`. Those up to the first token came in order, and the others are mixed.
fn cut_short(record: &mut Record, mut ms: f64) {
    record.stalls.retain(|stall| stall.at_ms < ms);
    let Some(ledger) = &mut record.time_ms else { return };
    let (in_order, mixed) = Part::ALL.split_at(Part::OwnDecode as usize);
    for part in in_order {
        ledger[*part] = ledger[*part].min(ms);
        ms -= ledger[*part];
    }
    let share = ms / mixed.iter().map(|part| ledger[*part]).sum::<f64>().max(1e-9);
    mixed.iter().for_each(|part| ledger[*part] *= share);
    *ledger = ledger.rounded();
}

/// Gives the engine's record the user's figures. Returns the time between the two.
fn take_outer(record: &mut Record, outer: Record) -> f64 {
    if duration(record) > duration(&outer) {
        cut_short(record, duration(&outer));
    }
    let between = (duration(&outer) - duration(record)).max(0.0);
    let before = outer
        .ttft_ms
        .zip(record.ttft_ms)
        .map_or(0.0, |(outer, inner)| (outer - inner).clamp(0.0, between));
    record
        .time_ms
        .iter_mut()
        .for_each(|ledger| ledger[Part::Proxy] = to_the_microsecond(ledger[Part::Proxy] + between));
    record.ttft_parts.iter_mut().for_each(|parts| {
        parts.proxy_ms = Some(to_the_microsecond(parts.proxy_ms.unwrap_or(0.0) + before))
    });
    record.stalls.iter_mut().for_each(|stall| stall.at_ms += before);
    // The edge has seen every turn of a session, and so knows what the client changed, and what the prompt shared.
    let cached = record.cached_tokens();
    if let Some((cache, seen)) = record.cache.as_mut().zip(outer.cache) {
        (cache.cached_tokens, cache.shared_tokens) =
            (cached.try_into().ok(), seen.shared_tokens.max(cache.shared_tokens));
        if cache.miss.is_none() && seen.miss == Some(Miss::PrefixChanged) {
            *cache = record::Cache { cached_tokens: cache.cached_tokens, ..seen };
        }
    }
    if outer.session.is_some() {
        (record.session, record.turn) = (outer.session, outer.turn);
    }
    record.labels.extend(outer.labels);
    (record.start, record.end, record.stream) = (outer.start, outer.end, outer.stream);
    (record.outcome, record.status, record.error) = (outer.outcome, outer.status, outer.error);
    (record.duration_ms, record.duration_bounds_ms) = (outer.duration_ms, outer.duration_bounds_ms);
    (record.ttft_ms, record.sequences, record.unmeasured) =
        (outer.ttft_ms, outer.sequences, outer.unmeasured);
    between
}
