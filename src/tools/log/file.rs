//! Reads one request log line by line, and skips what is damaged. A benchmark's saved results are imported first.

use std::io::{self, BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;

use super::wrapping::Unwrapper;
use crate::tools::{import, input};
use base::caution;
use record::Record;

/// Loki's API gives thousands of records in one line.
const LONGEST_LINE: u64 = 128 << 20;
const MOST_WARNINGS: u64 = 20;

/// Returns how many lines were skipped.
pub fn read(
    path: &Path,
    bar: &ProgressBar,
    mut take: impl FnMut(Record) -> Result<()>,
) -> Result<u64> {
    let warn = |words: String| bar.suspend(|| caution!("warning: {words}"));
    let ((input, benchmark), name) = (import::open(path)?, input::name(path));
    if let Some(format) = benchmark {
        return import::records(input, format, &name)?.into_iter().try_for_each(take).map(|()| 0);
    }
    let (before, mut skipped) = (bar.position(), 0);
    for (number, line) in lines(input) {
        if line.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::UnexpectedEof) {
            warn(format!("{name} is cut short in line {number}; what comes before that was read"));
            skipped += 1;
            break;
        }
        match line.with_context(|| format!("cannot read {name}, line {number}"))? {
            Ok(record) => take(record).map(|()| bar.inc(1))?,
            Err(cause) => {
                skipped += 1;
                if skipped <= MOST_WARNINGS {
                    warn(format!("{name}, line {number}: skipped: {cause}"));
                }
            }
        }
    }
    if skipped > MOST_WARNINGS {
        warn(format!("{name}: skipped {} more lines", skipped - MOST_WARNINGS));
    }
    let has_records = bar.position() > before;
    ensure!(
        has_records || skipped <= 1,
        "{name} holds no request record; a log is UTF-8 text, plain or gzipped, with one JSON object on each line"
    );
    if !has_records && skipped == 0 {
        warn(format!("{name} is empty of request records"));
    }
    Ok(skipped)
}

/// Each record, with the number of its line. The outer error is the file's, and the inner one the line's.
pub fn lines(mut input: impl BufRead) -> impl Iterator<Item = (u64, io::Result<Result<Record>>)> {
    let (mut line, mut unwrapper) = (Vec::new(), Unwrapper::default());
    let next = move |number: u64| {
        line.clear();
        let read = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
        let is_too_long = line.len() as u64 == LONGEST_LINE && !line.ends_with(b"\n");
        let found = match if is_too_long { input.skip_until(b'\n').and(read) } else { read } {
            Ok(0) => unwrapper.finish()?.into_iter().map(Ok).collect(),
            Ok(_) => unwrapper.records_in(&line).into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        };
        Some(found.into_iter().map(move |it| (number, it)))
    };
    (1..).map_while(next).flatten()
}
