//! Adds records up into a report: all together, and in groups.

use std::collections::BTreeMap;

use anyhow::Result;

use super::culprits::Suspects;
use super::group::Group;
use super::reader::Entry;
use super::selection::value_of;
use super::summary::{Report, Summary};
use crate::config::Slo;
use crate::record::Outcome;

const REPORT_VERSION: u32 = 1;
const MOST_GROUPS: usize = 100;

#[derive(Default)]
pub struct Tally {
    pub skipped_lines: u64,
    pub filtered_out: u64,
    pub suspects: Suspects,
    pub all: Group,
    targets: Option<Slo>,
    models: Option<Groups>,
    groups: Option<Groups>,
}

struct Groups {
    key: String,
    by_value: BTreeMap<String, Group>,
}

impl Tally {
    pub fn new(targets: Option<Slo>) -> Self {
        Self { targets, ..Self::default() }
    }

    pub fn grouped(self, by_model: bool, by: Option<&str>) -> Self {
        let groups = |key: &str| Groups { key: key.into(), by_value: BTreeMap::new() };
        Self { models: by_model.then(|| groups("model")), groups: by.map(groups), ..self }
    }

    pub fn add(&mut self, entry: &Entry) -> Result<()> {
        self.all.add(entry, self.targets.as_ref())?;
        for Groups { key, by_value } in self.models.iter_mut().chain(&mut self.groups) {
            let value = value_of(&entry.record, key);
            // A name that has only been refused is more likely a typo than a model.
            let room = if entry.record.outcome == Outcome::Rejected {
                MOST_GROUPS / 2
            } else {
                MOST_GROUPS
            };
            let name =
                if by_value.len() < room || by_value.contains_key(value) { value } else { "other" };
            by_value.entry(name.into()).or_default().add(entry, self.targets.as_ref())?;
        }
        Ok(())
    }

    pub fn into_report(self, selection: String) -> Report {
        let summaries = |groups: Option<Groups>| -> BTreeMap<String, Summary> {
            let groups = groups.into_iter().flat_map(|groups| groups.by_value);
            groups.map(|(name, group)| (name, group.into_summary(&self.suspects))).collect()
        };
        Report {
            v: REPORT_VERSION,
            by: self.groups.as_ref().map(|groups| groups.key.clone()),
            models: summaries(self.models),
            groups: summaries(self.groups),
            all: self.all.into_summary(&self.suspects),
            skipped_lines: self.skipped_lines,
            filtered_out: self.filtered_out,
            selection,
        }
    }
}
