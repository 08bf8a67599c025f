//! Finds the records in a line of a log, whatever has been put around them.
//!
//! Log systems do one of two things. `kubectl logs`, CRI, Compose, journald and `logcli` put text before the record.
//! Docker, Loki's API and databases make it a string inside JSON of their own. So a record is any JSON object in the
//! line that parses as one, and failing that, the line's strings are searched in the same way.

use anyhow::{Result, anyhow, ensure};
use memchr::memmem;
use serde::de::DeserializeOwned;

use record::{LOG_VERSION, Record};

/// A record in Docker's JSON in Loki's JSON is in a string in a string.
const DEEPEST: usize = 3;
/// A line that was split into more than this is not a record.
const LONGEST_JOINED: usize = 32 << 20;
/// In a damaged line, only so many objects in a row are tried, since each try may read all of it.
const MOST_FAILURES: usize = 16;
const LEVELS: [&str; 5] = ["INFO", "WARN", "ERROR", "error: ", "-- "];

/// Container runtimes split a line of over 16 KiB into several, and `jq .` gives each key a line.
#[derive(Default)]
pub struct Unwrapper {
    /// The parts of such a record so far.
    parts: Vec<u8>,
    /// Inside a pretty-printed record: how far its own keys are indented.
    key_indent: Option<usize>,
}

impl Unwrapper {
    /// Nothing for a message, and an error for a line that may have been meant as a record.
    pub fn records_in(&mut self, line: &[u8]) -> Vec<Result<Record>> {
        // Logs that were joined can have a byte-order mark on any line.
        let line = line.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(line).trim_ascii_end();
        let part = self.pretty_part(line).or_else(|| cri_part(line)).or_else(|| docker_part(line));
        let Some((part, is_last)) = part else { return records_or_complaint(line) };
        self.parts.extend(part);
        if !is_last && self.parts.len() <= LONGEST_JOINED {
            return Vec::new();
        }
        self.finish().unwrap_or_default()
    }

    /// What the parts so far hold, if there are any. At the end of a file, that is usually a record that was cut short.
    pub fn finish(&mut self) -> Option<Vec<Result<Record>>> {
        let parts = std::mem::take(self).parts;
        (!parts.is_empty()).then(|| records_or_complaint(&parts))
    }

    /// A record's first key is `v`, and its closing brace is the next line that is indented less.
    fn pretty_part(&mut self, line: &[u8]) -> Option<(Vec<u8>, bool)> {
        let text = line.trim_ascii_start();
        let indent = line.len() - text.len();
        if let Some(key_indent) = self.key_indent {
            return Some((text.to_vec(), indent < key_indent && !text.is_empty()));
        }
        self.key_indent = (indent > 0 && text.starts_with(br#""v":"#)).then_some(indent);
        self.key_indent.map(|_| ([b"{", text].concat(), false))
    }
}

/// Such as `2026-01-02T03:04:05Z stdout P {"v":`, where `P` means that more follows.
fn cri_part(line: &[u8]) -> Option<(Vec<u8>, bool)> {
    let mut fields = line
        .first()
        .is_some_and(u8::is_ascii_digit)
        .then(|| line.splitn(4, |byte| *byte == b' '))?;
    match (fields.nth(1)?, fields.next()?) {
        (b"stdout", tag @ (b"P" | b"F")) => {
            Some((fields.next().unwrap_or_default().to_vec(), tag == b"F"))
        }
        _ => None,
    }
}

/// Docker's parts have 16 KiB, and only the last ends with a line feed. Shippers may have trimmed that.
fn docker_part(line: &[u8]) -> Option<(Vec<u8>, bool)> {
    let (text, rest) = value_at::<String>(line.strip_prefix(br#"{"log":"#)?).ok()?;
    let is_last = text.ends_with('\n') || text.len() < 16_000;
    memmem::find(rest, b"stdout").map(|_| (text.into_bytes(), is_last))
}

fn records_or_complaint(line: &[u8]) -> Vec<Result<Record>> {
    let found = search(line, 0);
    let has = |text: &str| memmem::find(line, text.as_bytes()).is_some();
    // The lines of a database's export that hold no record are indented, or are only brackets.
    let is_layout = line.iter().all(|byte| b"[]{},".contains(byte))
        || line.first().is_some_and(u8::is_ascii_whitespace);
    if !found.is_empty() || is_layout || LEVELS.into_iter().any(has) {
        return found;
    }
    vec![value_at(line).map_err(described).and_then(|(record, _)| checked(record))]
}

fn search(line: &[u8], depth: usize) -> Vec<Result<Record>> {
    let (mut found, mut rest, mut failures) = (Vec::new(), line, Vec::new());
    let may_hold_one = |rest: &[u8]| memmem::find(rest, br#""v":"#).is_some();
    while let Some(start) =
        memchr::memchr(b'{', rest).filter(|_| failures.len() < MOST_FAILURES && may_hold_one(rest))
    {
        match value_at(&rest[start..]) {
            Ok((record, after)) => {
                found.push(checked(record));
                (rest, failures) = (after, Vec::new());
            }
            Err(error) => {
                // An object around a record fails at once or for a missing key. A damaged record tells more.
                failures.push((!rest[start..].starts_with(br#"{"v":"#), error));
                rest = &rest[start + 1..];
            }
        }
    }
    found.extend(
        failures
            .into_iter()
            .min_by_key(|(is_other, _)| *is_other)
            .map(|(_, error)| Err(described(error))),
    );
    let mut rest = line;
    if found.is_empty() && depth < DEEPEST && memmem::find(line, br#""v\"#).is_some() {
        while let Some(Ok((text, after))) =
            memchr::memchr(b'"', rest).map(|start| value_at::<String>(&rest[start..]))
        {
            found.extend(search(text.as_bytes(), depth + 1));
            rest = after;
        }
    }
    found
}

/// The JSON value that `bytes` begin with, and what follows it.
fn value_at<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<(T, &[u8])> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    let value = values.next().unwrap_or_else(|| serde_json::from_slice(bytes))?;
    Ok((value, &bytes[values.byte_offset()..]))
}

fn described(error: serde_json::Error) -> anyhow::Error {
    match error.is_eof() {
        true => anyhow!("the record is cut short"),
        false => anyhow!("{}", error.to_string().replace(" at line 1 column", " at column")),
    }
}

fn checked(record: Record) -> Result<Record> {
    ensure!(
        record.v == LOG_VERSION,
        "format version {} needs another release of tokenclock",
        record.v
    );
    ensure!(record.is_possible(), "it holds an impossible latency");
    Ok(record)
}
