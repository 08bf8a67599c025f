//! What `report` would say of the records, gathered as they come.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::tools::flags;
use crate::tools::output::Output;
use crate::tools::report::{Presentation, Summariser};
use findings::{Finding, Topic, tables};
use record::{Record, Unmeasured};

pub struct Summary {
    presentation: Presentation,
    summariser: Summariser,
    page: Option<Output>,
}

impl Summary {
    pub fn new(presentation: Presentation, page: Option<Output>) -> Self {
        Self { summariser: Summariser::new(&presentation, page.is_some()), presentation, page }
    }

    pub fn add(&mut self, record: &Record) {
        self.summariser.add(record.clone());
    }

    /// `notes` are about the capture itself, and `unrecorded` counts the replies that got no record.
    pub fn print(
        mut self,
        title: &str,
        notes: impl Iterator<Item = String>,
        unrecorded: &BTreeMap<Unmeasured, u64>,
        log: Option<&Path>,
    ) -> Result<()> {
        let tally = &mut self.summariser.tally;
        tally.notes.extend(notes.map(|text| Finding::new(Topic::Health, text)));
        tally.unrecorded = unrecorded.clone();
        let command = log.map(|log| flags::report_command([log]));
        let (report, page) = self.summariser.finish(title, command, String::new());
        self.presentation.print_beside(log, &report, || tables::render(&report, false))?;
        page.zip(self.page).map_or(Ok(()), |(page, output)| page.write(&output, None))
    }
}
