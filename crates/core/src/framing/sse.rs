//! Server-sent events.

use std::sync::Arc;

use super::held::Held;
use super::{BOM, Parsed};
use base::budget::Budget;

#[derive(Debug, PartialEq)]
pub enum SseEvent<'a> {
    Data(&'a [u8]),
    /// An event of type `error`, or the `error:` field that old llama.cpp builds sent.
    Error(&'a [u8]),
    /// A line that is no SSE field. Clients ignore it; a body of nothing else is not SSE.
    Junk,
}

pub struct SseEvents {
    /// The start of a line whose end has not arrived.
    line: Held,
    event: PendingEvent,
    past_first_line: bool,
    after_cr: bool,
}

struct PendingEvent {
    data: Held,
    has_data: bool,
    is_error: bool,
}

impl SseEvents {
    pub fn new(limit: usize, budget: &Arc<Budget>) -> Self {
        let event =
            PendingEvent { data: Held::new(limit, budget), has_data: false, is_error: false };
        Self { line: Held::new(limit, budget), event, past_first_line: false, after_cr: false }
    }

    /// The bytes that wait for the end of their event.
    pub fn pending(&self) -> usize {
        self.line.len() + self.event.data.len()
    }

    pub fn push(&mut self, mut bytes: &[u8], mut emit: impl FnMut(SseEvent) -> Parsed) -> Parsed {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_cr) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) else {
                return self.line.extend(bytes);
            };
            let (mut line, mut rest) = (&bytes[..end], &bytes[end + 1..]);
            self.after_cr = bytes[end] == b'\r';
            if self.line.is_empty() {
                self.line.admit(line.len())?;
            } else {
                self.line.extend(line)?;
                line = &self.line;
            }
            if !std::mem::replace(&mut self.past_first_line, true) {
                line = line.strip_prefix(BOM).unwrap_or(line);
            }
            let blank_line_follows = !self.after_cr && rest.first() == Some(&b'\n');
            match field(line) {
                // Nearly every event is one line and arrives whole, so it needs no copy.
                (b"data", data) if blank_line_follows && self.event.is_empty() => {
                    rest = &rest[1..];
                    emit(SseEvent::Data(data))?;
                }
                _ => self.event.take_line(line, &mut emit)?,
            }
            self.line.clear();
            bytes = rest;
        }
        Ok(())
    }

    /// The stream ended in good order. Some servers leave out their last event's blank line.
    pub fn end(&mut self, emit: impl FnMut(SseEvent) -> Parsed) -> Parsed {
        self.push(b"\r\r", emit)
    }

    /// Whether the bytes so far are one unended line that no SSE stream could start with.
    pub fn is_junk(&self) -> bool {
        let name = field(self.line.strip_prefix(BOM).unwrap_or(&self.line)).0;
        let fields = [&b"data"[..], b"event", b"id", b"retry"];
        !self.past_first_line && !fields.iter().any(|field| field.starts_with(name))
    }
}

impl PendingEvent {
    fn is_empty(&self) -> bool {
        !self.has_data && !self.is_error
    }

    fn take_line(&mut self, line: &[u8], emit: &mut impl FnMut(SseEvent) -> Parsed) -> Parsed {
        if line.is_empty() {
            return self.dispatch(emit);
        }
        match field(line) {
            (name @ (b"data" | b"error"), value) => {
                self.is_error |= name == b"error";
                if std::mem::replace(&mut self.has_data, true) {
                    self.data.extend(b"\n")?;
                }
                self.data.extend(value)?;
            }
            (b"event", name) => self.is_error = name == b"error",
            (b"" | b"id" | b"retry", _) => {}
            _ => emit(SseEvent::Junk)?,
        }
        Ok(())
    }

    fn dispatch(&mut self, emit: &mut impl FnMut(SseEvent) -> Parsed) -> Parsed {
        let has_data = std::mem::take(&mut self.has_data);
        if std::mem::take(&mut self.is_error) {
            emit(SseEvent::Error(&self.data))?;
        } else if has_data {
            emit(SseEvent::Data(&self.data))?;
        }
        self.data.clear();
        Ok(())
    }
}

/// Splits a line into its name and value. A comment has an empty name.
fn field(line: &[u8]) -> (&[u8], &[u8]) {
    let Some(colon) = line.iter().position(|byte| *byte == b':') else { return (line, b"") };
    let value = &line[colon + 1..];
    (&line[..colon], value.strip_prefix(b" ").unwrap_or(value))
}
