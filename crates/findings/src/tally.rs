//! Adds records up into a report: all together, and in groups.

use std::collections::BTreeMap;

use super::backdrop::Backdrop;
use super::culprits::Suspects;
use super::group::Group;
use super::report::{Finding, Report};
use super::spending::{OTHER, fold_into_other};
use super::summary::Summary;
use base::caution;
use base::config::Slo;
use record::{Record, Unmeasured};

const REPORT_VERSION: u32 = 1;
const MOST_LISTED: usize = 100;
/// The groups that are followed while it is not yet known which are the largest.
const MOST_FOLLOWED: usize = 2000;

#[derive(Default)]
pub struct Tally {
    pub skipped_lines: u64,
    filtered_out: u64,
    /// Some of the traffic of its time was left out.
    pub is_partial: bool,
    /// What the command has to say of its own run. The report opens with these, in every form that it is shown in.
    pub notes: Vec<Finding>,
    /// The replies that `watch` saw and could make no record of.
    pub unrecorded: BTreeMap<Unmeasured, u64>,
    suspects: Suspects,
    pub all: Group,
    backdrop: Backdrop,
    targets: Option<Slo>,
    models: Option<Groups>,
    groups: Option<Groups>,
}

#[derive(Default)]
struct Groups {
    key: String,
    by_value: BTreeMap<String, Group>,
    has_overflowed: bool,
    is_label: bool,
}

impl Groups {
    fn add(&mut self, record: &Record, targets: Option<&Slo>) {
        self.is_label |= record.labels.contains_key(&self.key);
        self.by_value.entry(record.value_of(&self.key).into()).or_default().add(record, targets);
        if self.by_value.len() > MOST_FOLLOWED {
            self.has_overflowed = true;
            fold_into_other(&mut self.by_value, MOST_FOLLOWED / 2, Group::weight);
        }
    }

    fn into_summaries(mut self, suspects: &Suspects) -> BTreeMap<String, Summary> {
        fold_into_other(&mut self.by_value, MOST_LISTED, Group::weight);
        if self.has_overflowed {
            caution!(
                "warning: there are over {MOST_FOLLOWED} values of {}, so `{OTHER}` can hold the first requests of a row; --where gives one value whole",
                self.key
            );
        }
        self.by_value
            .into_iter()
            .map(|(name, group)| (name, group.into_summary(suspects)))
            .collect()
    }
}

impl Tally {
    pub fn new(targets: Option<Slo>) -> Self {
        Self { targets, ..Self::default() }
    }

    /// Also summarises each model, and each value of the key `by`.
    pub fn group(&mut self, by_model: bool, by: Option<&str>) {
        let groups = |key: &str| Groups { key: key.into(), ..Groups::default() };
        (self.models, self.groups) = (by_model.then(|| groups("model")), by.map(groups));
    }

    /// For a record that a filter has not selected. It may still be named as the culprit of one that was.
    pub fn leave_out(&mut self, record: &Record) {
        self.suspects.note(record);
        self.filtered_out += 1;
    }

    pub fn add(&mut self, record: &Record) {
        self.suspects.note(record);
        self.all.add(record, self.targets.as_ref());
        self.backdrop.add(record);
        for groups in self.models.iter_mut().chain(&mut self.groups) {
            groups.add(record, self.targets.as_ref());
        }
    }

    pub fn into_report(mut self, selection: String) -> Report {
        self.backdrop.tenants.trim();
        let seconds = self.all.working_seconds().filter(|_| !self.is_partial);
        let mut all = self.all.into_summary(&self.suspects);
        for (reason, count) in self.unrecorded {
            *all.unmeasured.entry(reason).or_default() += count;
        }
        let summaries = |groups: Option<Groups>| {
            groups.map(|groups| groups.into_summaries(&self.suspects)).unwrap_or_default()
        };
        let mut report = Report {
            v: REPORT_VERSION,
            by: self.groups.as_ref().map(|groups| groups.key.clone()),
            is_by_label: self.groups.as_ref().is_some_and(|groups| groups.is_label),
            models: summaries(self.models),
            groups: summaries(self.groups),
            skipped_lines: self.skipped_lines,
            filtered_out: self.filtered_out,
            is_partial: self.is_partial,
            findings: Vec::new(),
            tenants: self
                .backdrop
                .tenants
                .0
                .iter()
                .map(|(name, it)| (name.clone(), it.clone().rounded()))
                .collect(),
            replicas: self.backdrop.fleet.replicas(),
            engine_costs: self.backdrop.speeds.costs(),
            engine_fullness: seconds.and_then(|seconds| self.backdrop.speeds.fullness(seconds)),
            engine_saturation: self.backdrop.speeds.saturation(),
            backdrop: self.backdrop,
            all,
            selection,
        };
        report.findings = [self.notes, super::headline::findings(&report)].concat();
        report
    }
}
