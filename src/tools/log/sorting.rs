//! Sorts any number of records by their starts, in bounded memory, and drops those that occur twice.
//!
//! It is an external merge sort. Each batch is sorted in memory, and all but the last are kept compressed in a
//! temporary file, where a record takes about 250 bytes.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use anyhow::{Context, Result};
use itertools::Itertools;

use record::Record;

/// About 150 MB.
const BATCH: usize = 60_000;

/// Records that begin together are ordered by all that they hold, so that equal ones are neighbours.
fn order(a: &Record, b: &Record) -> Ordering {
    let text = |record: &Record| serde_json::to_vec(record).ok();
    let by_content = || if a == b { Ordering::Equal } else { text(a).cmp(&text(b)) };
    (a.start.0, &a.request_id).cmp(&(b.start.0, &b.request_id)).then_with(by_content)
}

#[derive(Default)]
pub struct Sorter {
    batch: Vec<Record>,
    spilled: Vec<File>,
}

impl Sorter {
    pub fn add(&mut self, record: Record) -> Result<()> {
        if self.batch.len() == BATCH {
            self.spill().context(
                "cannot sort so large a log in the temporary folder; TMPDIR names another",
            )?;
        }
        self.batch.push(record);
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        self.batch.sort_unstable_by(order);
        let mut out = BufWriter::new(zstd::Encoder::new(tempfile::tempfile()?, 1)?);
        for record in self.batch.drain(..) {
            serde_json::to_writer(&mut out, &record)?;
            out.write_all(b"\n")?;
        }
        let mut file = out.into_inner().map_err(|error| error.into_error())?.finish()?;
        file.rewind()?;
        self.spilled.push(file);
        Ok(())
    }

    pub fn finish(mut self, take: impl FnMut(Record)) -> Result<()> {
        self.batch.sort_unstable_by(order);
        let mut batches: Vec<Box<dyn Iterator<Item = Result<Record>>>> =
            vec![Box::new(self.batch.into_iter().map(Ok))];
        for file in self.spilled {
            let lines = BufReader::new(zstd::Decoder::new(file)?).lines();
            batches.push(Box::new(lines.map(|line| Ok(serde_json::from_str(&line?)?))));
        }
        let merged = itertools::kmerge_by(batches, |a: &Result<_>, b: &Result<_>| match (a, b) {
            (Ok(a), Ok(b)) => order(a, b).is_lt(),
            _ => a.is_err(),
        });
        // Without an id, two records that are alike may still be two requests.
        let is_repeated = |a: &Record, b: &Record| a.request_id.is_some() && a == b;
        merged.process_results(|records| records.dedup_by(is_repeated).for_each(take))
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn batches_on_disk_are_merged_and_their_repeats_dropped() {
        let mut sorter = Sorter::default();
        for batch in [[5, 1, 3], [4, 3, 2], [6, 1, 0]] {
            sorter.spill().unwrap();
            for second in batch {
                let start = record::Time(UNIX_EPOCH + Duration::from_secs(second));
                sorter
                    .add(Record {
                        start,
                        request_id: Some(second.to_string()),
                        ..Record::default()
                    })
                    .unwrap();
            }
        }
        let mut ids = String::new();
        sorter.finish(|record| ids.extend(record.request_id)).unwrap();
        assert_eq!(ids, "0123456");
    }
}
