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
    /// The parts of a split line so far.
    parts: Vec<u8>,
    /// The pretty-printed objects that have begun and not ended, the innermost last, and their text so far.
    objects: Vec<Object>,
    pretty: Vec<u8>,
}

struct Object {
    indent: usize,
    /// Where it begins in `pretty`.
    from: usize,
    /// It has a record's key `v`, which is the last one after `jq --sort-keys`.
    is_record: bool,
}

impl Unwrapper {
    /// Nothing for a message, and an error for a line that may have been meant as a record.
    pub fn records_in(&mut self, line: &[u8]) -> Vec<Result<Record>> {
        // Logs that were joined can have a byte-order mark on any line.
        let line = line.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(line).trim_ascii_end();
        let mut found = Vec::from_iter(self.pretty_record(line));
        let Some((part, is_last)) = cri_part(line).or_else(|| docker_part(line)) else {
            found.extend(records_or_complaint(line));
            return found;
        };
        self.parts.extend(part);
        if is_last || self.parts.len() > LONGEST_JOINED {
            found.extend(records_or_complaint(&std::mem::take(&mut self.parts)));
        }
        found
    }

    /// What the end of a file has cut short, if anything.
    pub fn finish(&mut self) -> Option<Vec<Result<Record>>> {
        let Self { parts, objects, pretty } = std::mem::take(self);
        match objects.last() {
            Some(_) => Some(vec![whole_record(&pretty)]),
            None => (!parts.is_empty()).then(|| records_or_complaint(&parts)),
        }
    }

    /// The record that this line ends. An object ends at the next line that is indented no further than its first.
    fn pretty_record(&mut self, line: &[u8]) -> Option<Result<Record>> {
        let text = line.trim_ascii_start();
        let (indent, is_closing) = (line.len() - text.len(), text.starts_with(b"}"));
        let open = self.objects.partition_point(|it| it.indent < indent || text.is_empty());
        let ended = self.objects.drain(open..).next().filter(|it| it.is_record || !is_closing);
        self.pretty.extend(text.iter().filter(|_| is_closing));
        let record = ended.map(|object| whole_record(&self.pretty[object.from..]));
        // Whatever lies around a record is of no further use, and would grow with the file.
        if record.is_some() || self.objects.is_empty() || self.pretty.len() > LONGEST_JOINED {
            (self.objects, self.pretty) = Default::default();
        }
        if let Some(object) = self.objects.last_mut() {
            let version = text.strip_prefix(br#""v":"#).and_then(|it| it.trim_ascii().first());
            object.is_record |= version.is_some_and(u8::is_ascii_digit);
            self.pretty.extend(text.iter().filter(|_| !is_closing));
        }
        if text.ends_with(b"{") && is_layout(line) {
            self.pretty.extend(self.objects.is_empty().then_some(b'{'));
            self.objects.push(Object { indent, from: self.pretty.len() - 1, is_record: false });
        }
        record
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
    if !found.is_empty() || is_layout(line) || LEVELS.into_iter().any(has) {
        return found;
    }
    vec![whole_record(line)]
}

/// The lines of pretty-printed JSON, such as a database's export, are indented or are only brackets.
fn is_layout(line: &[u8]) -> bool {
    line.iter().all(|byte| b"[]{}, ".contains(byte))
        || line.first().is_some_and(u8::is_ascii_whitespace)
}

fn whole_record(text: &[u8]) -> Result<Record> {
    value_at(text).map_err(described).and_then(|(record, _)| checked(record))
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
