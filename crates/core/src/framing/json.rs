//! JSON values in a byte stream: one whole body, or one after another as in NDJSON.
//!
//! Values are split by nesting, not by line, and skimmed as they pass: the members that nobody
//! reads (a long prompt, megabytes of embeddings) are never buffered or parsed in one go. The
//! syntax of what is kept is left to the real parser that reads it.

use std::sync::Arc;

use super::digest::{Digest, Digester};
use super::held::Held;
use super::{BOM, Parsed};
use base::budget::Budget;
use record::Unmeasured;

/// What to do with the value of a top-level member.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    All,
    /// Replace it with `null`.
    Nothing,
    /// Note its shape, set it aside, and replace it with `true`, or `null` if it holds nothing.
    Aside,
    /// Replace it with its count of `items` and its `depth`, or `null` if it holds nothing.
    Outline,
}

/// What the members that were set aside hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    /// Strings, arrays and objects that lie directly in a member's array.
    pub items: u32,
    pub strings: u32,
    pub numbers: u32,
}

pub struct JsonValue<'a> {
    pub kept: &'a [u8],
    /// An object of the members that were set aside, unless they outgrew their limit.
    pub aside: Option<Held>,
    pub shape: Shape,
    pub digest: Option<Digest>,
    /// The size of the value as it was sent.
    pub length: usize,
}

#[derive(Clone, Copy)]
pub struct JsonLimits {
    /// Bytes of one value as it is sent, and of the two parts that are buffered.
    pub value: usize,
    pub kept: usize,
    pub aside: usize,
    pub depth: usize,
}

pub struct JsonValues {
    policy: fn(&[u8]) -> Keep,
    is_wanted_aside: fn(&[u8]) -> bool,
    limits: JsonLimits,
    kept: Held,
    aside: Held,
    digester: Option<Box<Digester>>,
    state: State,
}

#[derive(Default)]
struct State {
    depth: usize,
    length: usize,
    in_object: bool,
    in_string: bool,
    escaped: bool,
    in_scalar: bool,
    /// Where the current top-level member starts in `kept`.
    member_start: usize,
    /// Set inside the value of a member that is not kept, with the shape before that value.
    leaving_out: Option<(Keep, Shape)>,
    shape: Shape,
    /// How deeply the current member's value nests.
    member_depth: usize,
    aside_overflowed: bool,
    /// The depth of the member whose value is being left out of what is set aside.
    unwanted_at: Option<usize>,
}

impl JsonValues {
    pub fn new(policy: fn(&[u8]) -> Keep, limits: JsonLimits, budget: &Arc<Budget>) -> Self {
        let (kept, aside) = (Held::new(limits.kept, budget), Held::new(limits.aside, budget));
        Self {
            policy,
            is_wanted_aside: |_| true,
            limits,
            kept,
            aside,
            digester: None,
            state: State::default(),
        }
    }

    /// Inside what is set aside, other members than these, such as an image, become `null`.
    pub fn setting_aside_only(self, is_wanted_aside: fn(&[u8]) -> bool) -> Self {
        Self { is_wanted_aside, ..self }
    }

    pub fn digesting(self, is_wanted: bool) -> Self {
        Self { digester: is_wanted.then(Box::default), ..self }
    }

    /// The bytes that wait to be parsed at the end of their value.
    pub fn pending(&self) -> usize {
        self.kept.len()
    }

    /// Splits off the first line, if that may be one whole value and no limit can refuse it.
    pub fn whole_line<'a>(&self, bytes: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        (self.state.depth == 0 && bytes.first() == Some(&b'{')).then_some(())?;
        let end = memchr::memchr(b'\n', bytes).filter(|end| *end <= self.limits.kept.min(4096))?;
        let line = &bytes[..end];
        let is_shallow = end <= 2 * self.limits.depth
            || memchr::memchr2_iter(b'{', b'[', line).count() <= self.limits.depth;
        is_shallow.then_some((line, &bytes[end + 1..]))
    }

    pub fn push(&mut self, bytes: &[u8], mut emit: impl FnMut(JsonValue) -> Parsed) -> Parsed {
        // `bytes[stored..at]` has been scanned, but not yet copied to where it belongs.
        let (mut stored, mut at) = (0, 0);
        while at < bytes.len() {
            if self.state.in_string {
                let length = self.state.skip_string(&bytes[at..]);
                if let Some(digester) = &mut self.digester {
                    digester.string(&bytes[at..at + length - usize::from(!self.state.in_string)]);
                    if !self.state.in_string {
                        digester.end_string();
                    }
                }
                at += length;
                continue;
            }
            let byte = bytes[at];
            if self.state.depth == 0 && !matches!(byte, b'{' | b'[') {
                if !byte.is_ascii_whitespace() && !BOM.contains(&byte) {
                    return Err(Unmeasured::MalformedReply);
                }
                at += 1;
                stored = at;
                continue;
            }
            let between_members = self.state.depth == 1 && self.state.in_object;
            if between_members && matches!(byte, b':' | b',' | b'}' | b']') {
                self.store(&bytes[stored..at])?;
                stored = at;
                if byte == b':' {
                    self.start_value()?;
                    stored += 1;
                } else {
                    self.end_value()?;
                }
            }
            if !between_members && self.changes_what_is_set_aside(byte) {
                self.store(&bytes[stored..at])?;
                stored = at;
                self.state.unwanted_at =
                    if byte == b':' { self.leave_out_if_unwanted() } else { None };
            }
            self.state.step(byte);
            if let Some(digester) = &mut self.digester {
                digester.step(byte);
            }
            at += 1;
            if self.state.depth > self.limits.depth {
                self.store(&bytes[stored..at])?;
                return Err(Unmeasured::NestingTooDeep);
            }
            if self.state.depth == 0 {
                self.store(&bytes[stored..at])?;
                stored = at;
                self.finish(&mut emit)?;
            }
        }
        self.store(&bytes[stored..])
    }

    fn store(&mut self, run: &[u8]) -> Parsed {
        self.state.length += run.len();
        if self.state.length > self.limits.value {
            return Err(Unmeasured::EventTooLarge);
        }
        match self.state.leaving_out {
            None => self.kept.extend(run)?,
            Some((Keep::Aside, _)) if self.state.unwanted_at.is_none() => self.set_aside(run),
            Some(_) => {}
        }
        Ok(())
    }

    fn changes_what_is_set_aside(&self, byte: u8) -> bool {
        match self.state.unwanted_at {
            None => byte == b':' && matches!(self.state.leaving_out, Some((Keep::Aside, _))),
            Some(depth) => depth == self.state.depth && matches!(byte, b',' | b'}' | b']'),
        }
    }

    /// What is set aside ends with a member's name.
    fn leave_out_if_unwanted(&mut self) -> Option<usize> {
        let unquoted = self.aside.trim_ascii_end().strip_suffix(b"\"")?;
        let name = &unquoted[memchr::memrchr(b'"', unquoted)? + 1..];
        if (self.is_wanted_aside)(name) {
            return None;
        }
        self.set_aside(b":null");
        Some(self.state.depth)
    }

    fn set_aside(&mut self, run: &[u8]) {
        if !self.state.aside_overflowed && self.aside.extend(run).is_err() {
            self.state.aside_overflowed = true;
            self.aside.clear();
        }
    }

    fn start_value(&mut self) -> Parsed {
        if self.state.leaving_out.is_some() {
            return Err(Unmeasured::MalformedReply);
        }
        // The member starts with the brace or comma before its name.
        let quoted = self.kept.get(self.state.member_start + 1..).unwrap_or_default().trim_ascii();
        let name = quoted.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        let name = name.ok_or(Unmeasured::MalformedReply)?;
        let keep = (self.policy)(name);
        if let Some(digester) = &mut self.digester {
            digester.begin(name, keep == Keep::Aside);
        }
        if keep == Keep::Aside {
            let opening: &[u8] = if self.aside.is_empty() { b"{" } else { b"," };
            self.set_aside(&[opening, quoted, b":"].concat());
        }
        self.store(b":")?;
        self.state.leaving_out = (keep != Keep::All).then_some((keep, self.state.shape));
        Ok(())
    }

    fn end_value(&mut self) -> Parsed {
        if let Some(digester) = &mut self.digester {
            digester.end();
        }
        let depth = std::mem::take(&mut self.state.member_depth);
        match self.state.leaving_out.take() {
            None => {}
            Some((_, before)) if before == self.state.shape => self.kept.extend(b"null")?,
            Some((Keep::Outline, before)) => {
                let items = std::mem::replace(&mut self.state.shape, before).items - before.items;
                self.kept.extend(format!(r#"{{"items":{items},"depth":{depth}}}"#).as_bytes())?;
            }
            Some(_) => self.kept.extend(b"true")?,
        }
        self.state.member_start = self.kept.len();
        Ok(())
    }

    fn finish(&mut self, emit: &mut impl FnMut(JsonValue) -> Parsed) -> Parsed {
        if !self.aside.is_empty() {
            self.set_aside(b"}");
        }
        let State { shape, length, .. } = std::mem::take(&mut self.state);
        let aside = (!self.aside.is_empty()).then(|| self.aside.take());
        let digest = self.digester.as_mut().map(|digester| digester.finish());
        emit(JsonValue { kept: &self.kept, aside, shape, digest, length })?;
        self.kept.clear();
        Ok(())
    }
}

impl State {
    /// Returns how many bytes belong to the open string, its closing quote included.
    fn skip_string(&mut self, bytes: &[u8]) -> usize {
        // The first byte that no backslash has taken.
        let mut free = usize::from(std::mem::take(&mut self.escaped));
        for found in memchr::memchr2_iter(b'"', b'\\', bytes) {
            if found >= free && bytes[found] == b'"' {
                self.in_string = false;
                return found + 1;
            } else if found >= free {
                free = found + 2;
            }
        }
        self.escaped = free > bytes.len();
        bytes.len()
    }

    fn step(&mut self, byte: u8) {
        if matches!(self.leaving_out, Some((Keep::Aside | Keep::Outline, _))) {
            self.note_shape(byte);
        }
        match byte {
            b'"' => self.in_string = true,
            b'{' | b'[' => {
                if self.depth == 0 {
                    self.in_object = byte == b'{';
                }
                self.depth += 1;
            }
            b'}' | b']' => self.depth -= 1,
            _ => {}
        }
    }

    fn note_shape(&mut self, byte: u8) {
        let is_scalar = byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.');
        let starts_scalar = is_scalar && !self.in_scalar;
        self.in_scalar = is_scalar;
        self.member_depth = self.member_depth.max(self.depth - 1);
        let add = |count: &mut u32, seen: bool| *count = count.saturating_add(seen.into());
        add(&mut self.shape.items, self.depth == 2 && matches!(byte, b'"' | b'[' | b'{'));
        add(&mut self.shape.strings, byte == b'"');
        add(&mut self.shape.numbers, starts_scalar && !byte.is_ascii_alphabetic());
    }
}
