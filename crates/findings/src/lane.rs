//! A request as the pages draw, find and tell it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use serde_json::json;

use super::brief::Brief;
use super::link::{Rank, YES, kinds, owners};
use super::story;
use record::{Figure, Record, Role, millis, to_the_microsecond, unix_millis};

#[derive(Clone)]
pub struct Lane {
    /// For an open request, what is known so far.
    pub record: Arc<Record>,
    /// `None` once it has ended.
    pub open: Option<Open>,
}

#[derive(Clone, Copy)]
pub struct Open {
    pub silent_ms: f64,
    pub is_hung: bool,
}

impl Lane {
    pub fn ended(record: Arc<Record>) -> Self {
        Self { record, open: None }
    }

    /// What links can choose it by.
    fn keys(&self) -> BTreeMap<String, String> {
        let record = &*self.record;
        let state = match self.open {
            Some(open) => [Some(("open", YES)), open.is_hung.then_some(("hung", YES))],
            None => [
                Some(("outcome", record.outcome.name())),
                record.session.as_deref().map(|id| ("session", id)),
            ],
        };
        let fixed = kinds(record)
            .map(|(key, value)| (key, value as &str))
            .chain(state.into_iter().flatten());
        let owners = owners(record).map(|(key, value)| (key.into(), value.into()));
        fixed.map(|(key, value)| (key.into(), value.into())).chain(owners).collect()
    }
}

/// About when it came, even if that figure is withheld.
fn first_token_ms(record: &Record) -> Option<f64> {
    let latest =
        record.sequences.iter().filter_map(|sequence| Some(sequence.bounds(Figure::Ttft)?[1]));
    record.ttft_ms.or(latest.reduce(f64::min))
}

/// The parts of its duration, by where it was: each with its kind, its instance and its time.
fn hops(record: &Record) -> Vec<(&'static str, Option<&str>, f64)> {
    let behind = record.hops.iter().filter(|hop| hop.role != Role::Front);
    let mut hops: Vec<_> =
        behind.map(|hop| (hop.role.name(), hop.instance.as_deref(), hop.duration_ms)).collect();
    let between = record.duration_ms.unwrap_or(0.0) - hops.iter().map(|(.., ms)| ms).sum::<f64>();
    if !hops.is_empty() && between > 0.0 {
        hops.insert(0, ("between", None, to_the_microsecond(between)));
    }
    hops
}

impl Serialize for Lane {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (record, silent_ms) = (&*self.record, self.open.map(|open| open.silent_ms));
        let amount = |rank: Rank| Some((rank.name(), to_the_microsecond(rank.amount(record)?)));
        json!({
            "id": record.request_id,
            "about": Brief::of(record).about(),
            "keys": self.keys(),
            "turn": record.turn,
            "start": unix_millis(record.start.0),
            "duration_ms": millis(record.ended().duration_since(record.start.0).unwrap_or_default()),
            "silent_ms": silent_ms,
            "stream": record.stream,
            "first_token_ms": first_token_ms(record),
            "queue_ms": record.ttft_parts.and_then(|parts| parts.queue_ms),
            "prefill_ms": record.ttft_parts.and_then(|parts| parts.prefill_ms),
            "stalls": record.stalls,
            "amounts": Rank::all().filter_map(amount).collect::<BTreeMap<_, _>>(),
            "hops": hops(record),
            "story": story::tell(record, silent_ms),
        })
        .serialize(serializer)
    }
}
