//! Which records a report is about.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::time::SystemTime;

use crate::tools::moment::{Moment, utc};
use base::caution;
use record::Record;

const BUILT_IN_KEYS: [&str; 5] = ["model", "outcome", "protocol", "instance", "engine"];

#[derive(Clone)]
pub struct Condition {
    key: String,
    value: String,
    is_negated: bool,
}

impl Condition {
    pub fn negated(&self) -> Self {
        Self { is_negated: !self.is_negated, ..self.clone() }
    }

    pub fn holds(&self, record: &Record) -> bool {
        // An instance's name has its admin port only if the log has several of one host, so either form must match.
        let port = record.admin_port.filter(|_| self.key == "instance").map(|it| format!(":{it}"));
        let [own, wanted] = [record.value_of(&self.key), &self.value]
            .map(|name| port.as_ref().and_then(|port| name.strip_suffix(port)).unwrap_or(name));
        (own == wanted) != self.is_negated
    }
}

impl std::fmt::Display for Condition {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}{}={}", self.key, if self.is_negated { "!" } else { "" }, self.value)
    }
}

impl FromStr for Condition {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text
            .split_once('=')
            .filter(|(key, _)| !key.is_empty())
            .ok_or("write KEY=VALUE or KEY!=VALUE, such as tenant=acme")?;
        Ok(Self {
            key: key.trim_end_matches('!').trim().into(),
            value: value.into(),
            is_negated: key.ends_with('!'),
        })
    }
}

#[derive(Clone, Default, clap::Args)]
pub struct Filters {
    /// Keeps requests with this value, or with != without it. KEY is a label, model, outcome, protocol, instance or engine
    #[arg(long = "where", value_name = "KEY=VALUE")]
    conditions: Vec<Condition>,
    /// Keeps requests that started at or after this: a time, a date, or a duration ago. Without a zone it is UTC
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Keeps requests that started before this
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
}

impl Filters {
    /// A condition that does not keep or drop whole engines.
    pub fn splitting_an_engine(&self) -> Option<&Condition> {
        self.conditions.iter().find(|it| !["model", "instance", "engine"].contains(&&*it.key))
    }

    pub fn as_flags(&self) -> Vec<String> {
        let conditions = self
            .conditions
            .iter()
            .map(|it| format!("--where {}", crate::tools::flags::quoted(&it.to_string())));
        let times = [("--since", self.since), ("--until", self.until)]
            .into_iter()
            .filter_map(|(flag, moment)| Some(format!("{flag} {}", moment?)));
        conditions.chain(times).collect()
    }
}

pub struct Selection<'a> {
    filters: &'a Filters,
    log_start: Option<SystemTime>,
    labels_seen: BTreeSet<String>,
}

impl<'a> Selection<'a> {
    pub fn new(filters: &'a Filters) -> Self {
        Self { filters, log_start: None, labels_seen: BTreeSet::new() }
    }

    pub fn has_conditions(&self) -> bool {
        !self.filters.conditions.is_empty()
    }

    pub fn time_of(&self, moment: Moment) -> SystemTime {
        moment.resolve(self.log_start.unwrap_or_else(SystemTime::now))
    }

    pub fn admits(&mut self, record: &Record) -> bool {
        let start = record.start.0;
        self.log_start.get_or_insert(start);
        for label in record.labels.keys() {
            if self.labels_seen.len() < 64 && !self.labels_seen.contains(label) {
                self.labels_seen.insert(label.clone());
            }
        }
        let Filters { conditions, since, until } = self.filters;
        // Several values for one key mean any of them.
        let holds = |condition: &Condition| match condition.is_negated {
            true => condition.holds(record),
            false => conditions.iter().any(|other| {
                other.key == condition.key && !other.is_negated && other.holds(record)
            }),
        };
        since.is_none_or(|since| start >= self.time_of(since))
            && until.is_none_or(|until| start < self.time_of(until))
            && conditions.iter().all(holds)
    }

    /// In words, with its times as they were understood. Empty if it takes everything.
    pub fn describe(&self) -> String {
        let Filters { conditions, since, until } = self.filters;
        let times =
            [("since", since), ("until", until)].into_iter().filter_map(|(word, moment)| {
                Some(format!("{word} {} (UTC)", utc(self.time_of((*moment)?))))
            });
        conditions.iter().map(Condition::to_string).chain(times).collect::<Vec<_>>().join(", ")
    }

    /// A mistyped key would otherwise look like an empty result.
    pub fn warn_of_unknown_keys(&self, grouped_by: Option<&str>) {
        let known: Vec<_> =
            self.labels_seen.iter().map(String::as_str).chain(BUILT_IN_KEYS).collect();
        let used =
            self.filters.conditions.iter().map(|condition| &*condition.key).chain(grouped_by);
        for key in used.filter(|key| self.log_start.is_some() && !known.contains(key)) {
            caution!("warning: no record has the key {key:?}; the keys are {known:?}");
        }
    }
}
