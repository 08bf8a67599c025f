//! A finished report. Its JSON form is public: add keys, and change none.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::backdrop::Backdrop;
use super::fleet::Share;
use super::link::Link;
use super::speed::SpeedChange;
use super::spending::Spending;
use super::summary::Summary;
use base::named_enum;
use record::EngineCosts;

named_enum! {
    pub enum Topic {
        Health = "health",
        Errors = "errors",
        Speed = "speed",
        Imbalance = "imbalance",
        Routing = "routing",
        Hop = "hop",
        Model = "model",
        Cache = "cache",
        Time = "time",
        Victims = "victims",
        Cause = "cause",
        Doubt = "doubt",
        Remedy = "remedy",
    }
}

/// One of the sentences that a report opens with.
#[derive(Clone, Serialize)]
pub struct Finding {
    pub topic: Topic,
    pub text: String,
    /// The time that it cost, if it is about a replica or the router.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_ms: Option<f64>,
    /// The requests behind it. Only pages show this.
    #[serde(skip)]
    pub link: Option<Link>,
}

impl Finding {
    pub fn new(topic: Topic, text: impl Into<String>) -> Self {
        Self { topic, text: text.into(), cost_ms: None, link: None }
    }

    pub fn linked(self, link: impl Into<Option<Link>>) -> Self {
        Self { link: link.into(), ..self }
    }

    pub fn for_page(all: &[Self]) -> Value {
        all.iter().map(|it| json!({"topic": it.topic, "text": it.text, "link": it.link})).collect()
    }
}

#[derive(Serialize)]
pub struct Report {
    pub v: u32,
    #[serde(flatten)]
    pub all: Summary,
    /// Empty unless it was asked for.
    pub models: BTreeMap<String, Summary>,
    /// The key of `groups`, if any were asked for.
    pub by: Option<String>,
    pub groups: BTreeMap<String, Summary>,
    /// Whether `by` is one of the operator's labels.
    #[serde(skip)]
    pub is_by_label: bool,
    /// The filters in words, with their times in UTC.
    #[serde(skip)]
    pub selection: String,
    pub skipped_lines: u64,
    /// Records that the filters left out.
    pub filtered_out: u64,
    /// Some of the traffic of its time was left out, so its tenants need not include the culprit.
    #[serde(skip)]
    pub is_partial: bool,
    pub findings: Vec<Finding>,
    /// By the values of their labels. Requests with none are under the empty name.
    pub tenants: BTreeMap<String, Spending>,
    /// By instance. Empty unless a model has several.
    pub replicas: BTreeMap<String, Share>,
    /// The median, for each model that has engines of its own.
    pub engine_costs: BTreeMap<String, EngineCosts>,
    /// Of the fullest engine, from 0 to 1. `None` if its costs are unknown or some of its traffic was left out.
    pub engine_fullness: Option<f64>,
    /// Near one if more traffic would mostly have queued, whether for work, slots or memory.
    pub engine_saturation: Option<f64>,
    #[serde(skip)]
    pub backdrop: Backdrop,
}

impl Report {
    /// How the engines' speed and the traffic differ in a later run, by model.
    pub fn speed_changes(&self, later: &Self) -> BTreeMap<String, SpeedChange> {
        let seconds =
            [self, later].map(|it| Some(it.all.requests as f64 / it.all.arrivals_per_second?));
        self.backdrop.speeds.changes(&later.backdrop.speeds, seconds)
    }
}
