//! The one way in which a page's sentences, tiles, rows and plots lead to requests.
//!
//! A [`Link`] names values of a request's [`keys`], and a [`Rank`] by which those requests are ordered. It becomes the
//! fragment of a URL, as in `#tenant=acme&most=ttft`, and `page/choice.js` finds the requests.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::brief::Brief;
use record::{Figure, Outcome, Part, Record};

#[derive(Clone, Copy, PartialEq)]
pub enum Rank {
    Ttft,
    Tpot,
    Gap,
    Duration,
    /// The time lost to known causes.
    Lost,
    /// All time but its own decoding.
    Waited,
    /// The delay that it caused to others.
    Caused,
    Work,
    /// The prefill that a cache miss cost.
    Missed,
    /// The time between hops.
    Held,
    Input,
    Output,
    Part(Part),
}

impl Rank {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        use Rank::*;
        [Ttft, Tpot, Gap, Duration, Lost, Waited, Caused, Work, Missed, Held, Input, Output]
            .into_iter()
            .chain(record::Part::ALL.map(Part))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ttft => "ttft",
            Self::Tpot => "tpot",
            Self::Gap => "gap",
            Self::Duration => "duration",
            Self::Lost => "lost",
            Self::Waited => "waited",
            Self::Caused => "caused",
            Self::Work => "work",
            Self::Missed => "missed",
            Self::Held => "held",
            Self::Input => "input",
            Self::Output => "output",
            Self::Part(part) => part.name(),
        }
    }

    /// Milliseconds, or tokens. `None` if the record has none of it.
    pub(crate) fn amount(self, record: &Record) -> Option<f64> {
        let most =
            |figure| record.sequences.iter().filter_map(|it| it.sample(figure)).reduce(f64::max);
        let amount = match self {
            Self::Ttft => most(Figure::Ttft).or(record.ttft_ms),
            Self::Tpot => most(Figure::Tpot),
            Self::Gap => most(Figure::MaxGap),
            Self::Duration => record.duration_ms,
            Self::Lost => match record.time_ms {
                Some(ledger) => Some(ledger.waits().map(|(_, ms)| ms).sum()),
                None => Some(record.wait_ms()),
            },
            Self::Waited => Some(record.wait_ms()),
            Self::Caused => record.delay_caused_ms.or(record.stalled_others_ms),
            Self::Work => record.engine_ms.map(|work| work.total()),
            Self::Missed => record.cache.as_ref().and_then(|cache| cache.lost_ms),
            Self::Held => record.between_hops_ms,
            Self::Input => record.input_tokens.map(f64::from),
            Self::Output => record.total_output_tokens().map(|tokens| tokens as f64),
            Self::Part(part) => record.time_ms.map(|ledger| ledger[part]),
        };
        amount.filter(|amount| *amount > 0.0)
    }
}

/// The value of a key that is only true or false.
pub const YES: &str = "yes";
/// In a link, it stands for any value.
pub const ANY: &str = "*";

/// What happened to a request. These keys have few values.
pub(crate) fn kinds(record: &Record) -> impl Iterator<Item = (&'static str, &'static str)> {
    let is_withheld = record.sequences.iter().any(|it| it.withheld.each().next().is_some());
    let kinds = [
        ("outcome", (record.outcome != Outcome::Ok).then(|| record.outcome.name())),
        ("failed", record.outcome.is_failure().then_some(YES)),
        ("gave_up", record.is_abandoned_wait().then_some(YES)),
        ("withheld", is_withheld.then_some(YES)),
        ("unmeasured", record.unmeasured.map(|it| it.name())),
        ("unexplained", record.unexplained.map(|it| it.name())),
        ("queue_for", record.queue_for.map(|it| it.name())),
        ("miss", record.cache.as_ref().and_then(|cache| Some(cache.miss?.name()))),
    ];
    kinds.into_iter().filter_map(|(key, value)| Some((key, value?)))
}

/// Whose a request was, and where it ran. A key that is left out has the value `unknown`, as in `report --by`.
pub(crate) fn owners(record: &Record) -> impl Iterator<Item = (Cow<'static, str>, Cow<'_, str>)> {
    let places = [
        ("model", record.model.as_deref()),
        ("instance", record.instance.as_deref()),
        ("engine", record.engine.as_deref()),
        ("protocol", Some(&*record.protocol)),
    ];
    let places = places.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into())));
    let labels = record.labels.iter().map(|(name, value)| (label_key(name).into(), value.into()));
    [("tenant".into(), record.tenant().into())].into_iter().chain(places).chain(labels)
}

fn label_key(name: &str) -> String {
    format!("label.{name}")
}

#[derive(Clone, Default, Serialize)]
pub struct Link(BTreeMap<String, String>);

impl Link {
    pub fn most(rank: Rank) -> Self {
        Self::default().with("most", rank.name())
    }

    /// The requests with this value, those that did not succeed and those that took longest first.
    pub fn to(key: &str, value: &str) -> Self {
        Self::default().with("most", "trouble").with(key, value)
    }

    /// Ids can repeat, so it holds the request's start too.
    pub fn request(request: &Brief) -> Option<Self> {
        let link = Self::default().with("request", request.request_id.as_ref()?);
        Some(request.start.iter().fold(link, |link, start| link.with("start", start)))
    }

    /// A row of `report --by`. A label of the operator's own comes before a built-in key of that name.
    pub fn group(key: &str, value: &str, is_label: bool) -> Self {
        Self::most(Rank::Duration).with(&if is_label { label_key(key) } else { key.into() }, value)
    }

    /// Of its requests, those that the other link leads to as well.
    pub fn within(mut self, other: &Self) -> Self {
        self.0.extend(other.0.clone());
        self
    }

    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }

    /// Only requests that started then, in milliseconds since 1970.
    pub fn started(self, within: Range<f64>) -> Self {
        self.with("since", &within.start.floor().to_string())
            .with("until", &within.end.ceil().to_string())
    }
}
