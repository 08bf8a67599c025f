//! What `report` would say of the records, gathered as they come.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use crate::tools::flags;
use crate::tools::output::Output;
use crate::tools::report::{Incident, Presentation};
use findings::{Finding, Tally, Topic, tables};
use record::{Record, Unmeasured};

pub struct Summary {
    presentation: Presentation,
    tally: Tally,
    page: Option<(Incident, Output)>,
}

impl Summary {
    pub fn new(presentation: Presentation, page: Option<Output>) -> Self {
        let tally = Tally::new(presentation.targets());
        Self { presentation, tally, page: page.map(|output| (Incident::default(), output)) }
    }

    pub fn add(&mut self, record: &Record) {
        let record = self.presentation.token_source.filter(record.clone());
        self.tally.suspects.note(&record);
        self.tally.add(&record);
        if let Some((incident, _)) = &mut self.page {
            incident.add(Arc::new(record));
        }
    }

    /// `notes` are about the capture itself, and `unrecorded` counts the replies that got no record.
    pub fn print(
        mut self,
        title: &str,
        notes: impl Iterator<Item = String>,
        unrecorded: &BTreeMap<Unmeasured, u64>,
        log: Option<&Path>,
    ) -> Result<()> {
        self.tally.notes.extend(notes.map(|text| Finding::new(Topic::Health, text)));
        self.tally.unrecorded = unrecorded.clone();
        let command = log.map(|log| flags::report_command([log]));
        let (report, written) = match self.page {
            None => (self.tally.into_report(String::new()), Ok(())),
            Some((incident, output)) => {
                let (report, page) = incident.conclude(title, command, self.tally, String::new());
                (report, page.write(&output, None))
            }
        };
        let text = || tables::render(&report, false);
        match log {
            // Standard output has the records.
            Some(log) if log == "-" => base::tell!("{}", self.presentation.text(&report, text)?),
            _ => self.presentation.print(&report, text)?,
        }
        written
    }
}
