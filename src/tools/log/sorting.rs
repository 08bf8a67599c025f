//! Sorts any number of records by their starts, in bounded memory, and drops those that occur twice.
//!
//! It is an external merge sort. Each batch is sorted in memory, and all but the last are kept compressed in a
//! temporary file, where a record takes about 250 bytes.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use anyhow::{Context, Result};

use record::Record;

/// About 150 MB.
const BATCH: usize = 60_000;

/// Records that begin together are ordered by all that they hold, so that equal ones are neighbours.
struct InOrder(Box<Record>);

impl Ord for InOrder {
    fn cmp(&self, other: &Self) -> Ordering {
        let (ours, theirs) = (&self.0, &other.0);
        let text = |record: &Record| serde_json::to_vec(record).ok();
        (ours.start.0, &ours.request_id).cmp(&(theirs.start.0, &theirs.request_id)).then_with(
            || match ours == theirs {
                true => Ordering::Equal,
                false => text(ours).cmp(&text(theirs)),
            },
        )
    }
}

impl PartialOrd for InOrder {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for InOrder {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for InOrder {}

#[derive(Default)]
pub struct Sorter {
    batch: Vec<InOrder>,
    spilled: Vec<File>,
}

impl Sorter {
    pub fn add(&mut self, record: Record) -> Result<()> {
        if self.batch.len() == BATCH {
            self.spill().context(
                "cannot sort so large a log in the temporary folder; TMPDIR names another",
            )?;
        }
        self.batch.push(InOrder(Box::new(record)));
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        self.batch.sort_unstable();
        let mut out = BufWriter::new(zstd::Encoder::new(tempfile::tempfile()?, 1)?);
        for InOrder(record) in self.batch.drain(..) {
            serde_json::to_writer(&mut out, &record)?;
            out.write_all(b"\n")?;
        }
        let mut file = out.into_inner().map_err(|error| error.into_error())?.finish()?;
        file.rewind()?;
        self.spilled.push(file);
        Ok(())
    }

    pub fn finish(mut self, mut take: impl FnMut(Record)) -> Result<()> {
        self.batch.sort_unstable();
        let mut batches: Vec<Box<dyn Iterator<Item = Result<InOrder>>>> =
            vec![Box::new(self.batch.into_iter().map(Ok))];
        for file in self.spilled {
            let lines = BufReader::new(zstd::Decoder::new(file)?).lines();
            batches.push(Box::new(lines.map(|line| Ok(InOrder(serde_json::from_str(&line?)?)))));
        }
        let mut heads = BinaryHeap::new();
        for (number, batch) in batches.iter_mut().enumerate() {
            heads.extend(batch.next().transpose()?.map(|head| Reverse((head, number))));
        }
        while let Some(Reverse((first, number))) = heads.pop() {
            heads.extend(batches[number].next().transpose()?.map(|head| Reverse((head, number))));
            // Without an id, two records that are alike may still be two requests.
            let is_repeated = first.0.request_id.is_some()
                && heads.peek().is_some_and(|Reverse((next, _))| *next == first);
            if !is_repeated {
                take(*first.0);
            }
        }
        Ok(())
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
