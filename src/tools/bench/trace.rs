//! Reads recorded traffic row by row: our own log, or a Mooncake, Azure or BurstGPT trace.

use std::io::{self, BufRead, Cursor, Read};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use crate::base::diagnostics::tell;
use crate::record::{LOG_VERSION, Outcome, Record, SequenceRecord, TokenSource, Usage};
use crate::tools::report::{Entry, moment, reader};

/// Beyond any model's context. A larger count is a slip, and would take all our memory.
pub const MOST_TOKENS: u32 = 20_000_000;
const LONGEST_LINE: u64 = 32 << 20;

pub struct Row {
    /// For a trace, a record with only a start and lengths.
    pub entry: Entry,
    /// Mooncake's names for the blocks of the prompt.
    pub blocks: Vec<u64>,
}

pub type Rows = Box<dyn Iterator<Item = Result<Row>>>;

/// A file may open with a title, a message, or the rest of a line that was cut.
const LINES_TO_KNOW_BY: u64 = 20;

/// The format is known by the first line that is of one.
pub fn rows(mut input: Box<dyn BufRead>) -> Result<Rows> {
    let mut opening = Vec::new();
    for number in 1..=LINES_TO_KNOW_BY {
        let before = opening.len();
        input.by_ref().take(LONGEST_LINE - before as u64).read_until(b'\n', &mut opening)?;
        let line = String::from_utf8_lossy(&opening[before..]).trim().to_lowercase();
        if line.starts_with('{') && line.contains("\"input_length\"") {
            return Ok(json_lines(Cursor::new(opening).chain(input), mooncake));
        } else if line.starts_with('{') && line.contains("\"v\"") {
            return Ok(up_to_a_cut(json_lines(Cursor::new(opening).chain(input), logged)));
        } else if line.contains("timestamp") && !line.starts_with(['{', '[']) {
            let delimiter = [b';', b'\t'].into_iter().find(|mark| line.contains(char::from(*mark)));
            let input = Cursor::new(opening.split_off(before)).chain(input);
            return table(input, delimiter.unwrap_or(b','), number);
        }
    }
    ensure!(!opening.trim_ascii().is_empty(), "it is empty");
    bail!("it is not a request log, nor a Mooncake, Azure or BurstGPT trace")
}

/// A gzipped log that outlived a crash just stops.
fn up_to_a_cut(rows: Rows) -> Rows {
    let is_cut = |error: &&anyhow::Error| {
        error
            .downcast_ref::<io::Error>()
            .is_some_and(|io| io.kind() == io::ErrorKind::UnexpectedEof)
    };
    Box::new(rows.take_while(move |row| {
        let cut = row.as_ref().err().filter(is_cut);
        cut.inspect(|row| tell!("warning: the log is cut short in {row}")).is_none()
    }))
}

/// `parse` gives `None` for a line that it has warned of.
fn json_lines(
    mut input: impl BufRead + 'static,
    parse: fn(&[u8], u64) -> Result<Option<Row>>,
) -> Rows {
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        let length = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
        length.map(|length| (length > 0).then_some(line)).transpose()
    });
    Box::new(lines.zip(1..).filter_map(move |(line, number)| {
        let row = line.map_err(Into::into).and_then(|line| {
            let text = line.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&line).trim_ascii();
            if text.is_empty() { Ok(None) } else { parse(text, number) }
        });
        row.with_context(|| format!("row {number}")).transpose()
    }))
}

/// A log that is still being written, or that outlived a crash, has lines that are cut short.
fn logged(line: &[u8], number: u64) -> Result<Option<Row>> {
    let entry =
        reader::parse(line).inspect_err(|cause| tell!("warning: row {number}: skipped: {cause}"));
    Ok(entry.ok().map(|entry| Row { entry, blocks: Vec::new() }))
}

fn mooncake(line: &[u8], _: u64) -> Result<Option<Row>> {
    #[derive(Deserialize)]
    struct Line {
        timestamp: f64,
        input_length: f64,
        output_length: f64,
        #[serde(default)]
        hash_ids: Vec<u64>,
    }
    let line: Line = serde_json::from_slice(line).map_err(|error| {
        anyhow!("{}", error.to_string().replace(" at line 1 column", " at column"))
    })?;
    let start = after_epoch(line.timestamp / 1e3).context("its timestamp is not a time")?;
    let [input, output] = [line.input_length, line.output_length].map(|it| count(&it.to_string()));
    Ok(Some(Row { blocks: line.hash_ids, ..traced(start, input?, output?)? }))
}

fn table(input: impl Read + 'static, delimiter: u8, headings_row: u64) -> Result<Rows> {
    let mut table = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(input);
    let headings = table.byte_headers()?;
    let column = |names: &[&str]| {
        let is_named =
            |heading: &[u8]| names.iter().any(|name| heading.eq_ignore_ascii_case(name.as_bytes()));
        headings
            .iter()
            .position(is_named)
            .with_context(|| format!("it has no column {}", names.join(" or ")))
    };
    let columns = [
        column(&["Timestamp"])?,
        column(&["ContextTokens", "Request tokens"])?,
        column(&["GeneratedTokens", "Response tokens"])?,
    ];
    let parse = move |cells: &csv::ByteRecord| {
        let [time, input, output] =
            columns.map(|column| String::from_utf8_lossy(cells.get(column).unwrap_or_default()));
        let start = time.parse().map_or_else(|_| moment::instant(&time), after_epoch);
        traced(
            start.with_context(|| format!("{time:?} is not a time"))?,
            count(&input)?,
            count(&output)?,
        )
    };
    let is_blank = |cells: &csv::ByteRecord| cells.iter().all(<[u8]>::is_empty);
    let rows = table
        .into_byte_records()
        .zip(headings_row + 1..)
        .filter(move |(cells, _)| !cells.as_ref().is_ok_and(is_blank));
    Ok(Box::new(rows.map(move |(cells, number): (_, u64)| {
        cells
            .map_err(Into::into)
            .and_then(|cells| parse(&cells))
            .with_context(|| format!("row {number}"))
    })))
}

/// Data frames write whole numbers as `12.0`.
fn count(cell: &str) -> Result<u32> {
    cell.trim_end_matches(".0").parse().map_err(|_| anyhow!("{cell:?} is not a count of tokens"))
}

fn after_epoch(seconds: f64) -> Option<SystemTime> {
    (0.0..2e11)
        .contains(&seconds)
        .then(|| SystemTime::UNIX_EPOCH + Duration::from_secs_f64(seconds))
}

fn traced(start: SystemTime, input: u32, output: u32) -> Result<Row> {
    ensure!(
        input.max(output) <= MOST_TOKENS,
        "{} tokens are more than any model takes",
        input.max(output)
    );
    ensure!(start >= SystemTime::UNIX_EPOCH, "its time is before 1970");
    let source = Some(TokenSource::Server);
    let record = Record {
        v: LOG_VERSION,
        start: humantime::format_rfc3339_micros(start).to_string(),
        stream: true,
        // That is how BurstGPT marks a failed request.
        outcome: if output == 0 { Outcome::Rejected } else { Outcome::Ok },
        usage: Some(Usage::of(Some(input), Some(output))),
        input_tokens: Some(input),
        input_token_source: source,
        sequences_requested: 1,
        sequences: vec![SequenceRecord {
            output_tokens: Some(output.into()),
            token_source: source,
            ..SequenceRecord::default()
        }],
        ..Record::default()
    };
    Ok(Row { entry: Entry { record, start, end: start }, blocks: Vec::new() })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Milliseconds after the first row, and the two lengths.
    fn read(text: &str) -> Result<Vec<(u128, u32, u64)>> {
        let rows: Vec<Row> =
            rows(Box::new(Cursor::new(text.to_owned())))?.collect::<Result<_>>()?;
        let summary = |Row { entry, .. }: &Row| {
            let offset = entry.start.duration_since(rows[0].entry.start).unwrap();
            (
                offset.as_millis(),
                entry.record.input_tokens.unwrap(),
                entry.record.total_output_tokens().unwrap(),
            )
        };
        Ok(rows.iter().map(summary).collect())
    }

    #[test]
    fn every_trace_gives_its_times_and_lengths() {
        for text in [
            "{\"timestamp\":0,\"input_length\":9,\"output_length\":2}\r\n\r\n{\"timestamp\":1500,\"input_length\":7,\"output_length\":3,\"hash_ids\":[1]}",
            "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:20:01.5000000,9,2\r\n2023-11-16 18:20:03.0000000,7,3\r\n",
            "\ngeneratedtokens; NumImages; timestamp; CONTEXTTOKENS\n2;0;2024-05-12 00:00:01+00:00;9\n3;1;2024-05-12 02:00:02.5+02:00;7.0\n;;;\n",
            "{\"timestamp\":0,\"input_length\":9.0,\"output_length\":2}\n{\"timestamp\":1500,\"input_length\":7,\"output_length\":3}",
            "sep=;\nTimestamp;Request tokens;Response tokens\n5;9;2\n6.5;7;3",
            "Timestamp,Session ID,Model,Request tokens,Response tokens\n5,,\"GPT-4, new\",9,2\n6.5,a,ChatGPT,7,3",
        ] {
            assert_eq!(read(text).unwrap(), [(0, 9, 2), (1500, 7, 3)], "{text}");
        }
    }

    #[test]
    fn a_log_that_is_cut_at_either_end_gives_its_whole_rows() {
        use std::io::Write;

        let record = traced(SystemTime::UNIX_EPOCH, 9, 2).unwrap().entry.record;
        let line = serde_json::to_string(&record).unwrap() + "\n";
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        write!(gzip, "{}{line}{line}", &line[30..]).unwrap();
        gzip.flush().unwrap();
        let cut = flate2::read::GzDecoder::new(Cursor::new(gzip.get_ref().clone()));
        let found = rows(Box::new(io::BufReader::new(cut))).unwrap().collect::<Result<Vec<_>>>();
        assert_eq!(found.unwrap().len(), 2);
    }

    #[test]
    fn a_malformed_trace_names_its_row_and_its_fault() {
        let heading = "Timestamp,Request tokens,Response tokens\n1,2,3\n";
        for (text, said) in [
            (format!("{heading}2,many,3"), "row 3: \"many\" is not a count of tokens"),
            (format!("{heading}2,3"), "row 3: \"\" is not a count of tokens"),
            (format!("{heading}NaN,2,3"), "row 3: \"NaN\" is not a time"),
            (
                format!("{heading}2,4000000000,3"),
                "row 3: 4000000000 tokens are more than any model takes",
            ),
            (
                "Timestamp,Request tokens\n".into(),
                "it has no column GeneratedTokens or Response tokens",
            ),
            (
                "{\"timestamp\":0,\"input_length\":9}".into(),
                "row 1: missing field `output_length` at column 32",
            ),
            ("[1]".into(), "it is not a request log, nor a Mooncake, Azure or BurstGPT trace"),
            (" \n".into(), "it is empty"),
        ] {
            assert_eq!(format!("{:#}", read(&text).unwrap_err()), said);
        }
    }
}
