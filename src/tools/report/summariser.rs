//! Adds records up for `report`, `bench` and `watch`, which all end with a summary and may write a page.

use std::sync::Arc;

use super::incident::{Incident, Page};
use super::presentation::{Counts, Presentation};
use findings::{Report, Tally};
use record::Record;

#[derive(Default)]
pub struct Summariser {
    counts: Counts,
    pub tally: Tally,
    /// `None` unless a page is wanted.
    pub incident: Option<Incident>,
}

impl Summariser {
    pub fn new(presentation: &Presentation, wants_page: bool) -> Self {
        Self {
            counts: presentation.token_source,
            tally: Tally::new(presentation.targets()),
            incident: wants_page.then(Incident::default),
        }
    }

    /// Returns the record as it was counted, without the token counts that `--token-source` excludes.
    pub fn add(&mut self, record: Record) -> Arc<Record> {
        let record = Arc::new(self.counts.filter(record));
        self.tally.add(&record);
        if let Some(incident) = &mut self.incident {
            incident.add(Arc::clone(&record));
        }
        record
    }

    /// `command` reads the same records again, if they were kept. `selection` says in words how they were chosen.
    pub fn finish(
        self,
        title: &str,
        command: Option<String>,
        selection: String,
    ) -> (Report, Option<Page>) {
        let Some(incident) = self.incident else {
            return (self.tally.into_report(selection), None);
        };
        let (report, page) = incident.conclude(title, command, self.tally, selection);
        (report, Some(page))
    }
}
