//! Reads a request log line by line, and skips what is damaged. A benchmark's saved results are imported first.

use std::io::{self, BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use crate::tools::{import, input};
use base::tell;
use record::{LOG_VERSION, Record};

/// More than a record with the most sequences that can be configured.
const LONGEST_LINE: u64 = 32 << 20;
const MOST_WARNINGS: u64 = 20;

/// Returns how many lines were skipped. `take` may refuse a record, which skips it too.
pub fn read(path: &Path, warns: bool, mut take: impl FnMut(Record) -> Result<()>) -> Result<u64> {
    let warn = |words: String| {
        if warns {
            tell!("warning: {words}")
        }
    };
    let ((input, benchmark), name) = (import::open(path)?, input::name(path));
    if let Some(format) = benchmark {
        return import::records(input, format, &name)?.into_iter().try_for_each(take).map(|()| 0);
    }
    let (mut taken, mut skipped) = (0u64, 0);
    for (number, line) in lines(input) {
        if line.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::UnexpectedEof) {
            warn(format!("{name} is cut short in line {number}; what comes before that was read"));
            skipped += 1;
            break;
        }
        match line
            .with_context(|| format!("cannot read {name}, line {number}"))?
            .and_then(&mut take)
        {
            Ok(()) => taken += 1,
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
    ensure!(
        taken > 0 || skipped <= 1,
        "{name} holds no request record; a log has one JSON object on each line"
    );
    if taken + skipped == 0 {
        warn(format!("{name} is empty"));
    }
    Ok(skipped)
}

/// Each line that is not empty, with its number. The outer error is the file's, and the inner one the line's.
pub fn lines(mut input: impl BufRead) -> impl Iterator<Item = (u64, io::Result<Result<Record>>)> {
    let mut line = Vec::new();
    let next = move |number: u64| {
        line.clear();
        let read = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
        let is_too_long = line.len() as u64 == LONGEST_LINE && !line.ends_with(b"\n");
        let read = if is_too_long { input.skip_until(b'\n').and(read) } else { read };
        // Logs that were joined can have a byte-order mark on any line.
        let text = line.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&line).trim_ascii();
        match read {
            Ok(0) => None,
            Ok(_) => Some((!text.is_empty()).then(|| (number, Ok(parse(text))))),
            Err(error) => Some(Some((number, Err(error)))),
        }
    };
    (1..).map_while(next).flatten()
}

fn parse(line: &[u8]) -> Result<Record> {
    let record: Record = serde_json::from_slice(line).map_err(|error| match error.is_eof() {
        true => anyhow!("the record is cut short"),
        false => anyhow!("{}", error.to_string().replace(" at line 1 column", " at column")),
    })?;
    ensure!(
        record.v == LOG_VERSION,
        "format version {} needs another release of tokenclock",
        record.v
    );
    ensure!(record.is_possible(), "it holds an impossible latency");
    Ok(record)
}
