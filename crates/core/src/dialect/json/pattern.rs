//! A document with holes. Another text fits it if the two differ only in values that nobody used, and in one string.

use std::borrow::Cow;
use std::ops::Range;

use wide::u8x16;

use super::scan::{Look, scalar_end, scan_value};
use super::{Document, SPARE_NODES};

/// Each stream keeps a pattern, so it must be small.
const MOST_BYTES: usize = 2048;
const MOST_HOLES: usize = 12;

pub struct Pattern {
    bytes: Box<[u8]>,
    holes: [[u16; 2]; MOST_HOLES],
    hole_count: u8,
    /// Which of the holes is the string.
    wanted: u8,
}

impl Pattern {
    /// Call this once the document has been used. `string` is where one of its strings lies in memory.
    pub fn of(document: &Document, string: Range<usize>) -> Option<Self> {
        // If invalid UTF-8 was replaced, these are not the bytes that were sent.
        let Cow::Borrowed(text) = document.text else { return None };
        (text.len() <= MOST_BYTES).then_some(())?;
        let start = text.as_ptr().addr();
        let mut holes = [[0; 2]; MOST_HOLES];
        let mut count = 0;
        let mut wanted = None;
        let mut position = 0;
        while let Some(node) = document.nodes.get(position) {
            let [from, to] = node.span.map(|at| at as usize);
            let is_wanted = (start + from..start + to) == string;
            // A literal's first byte, which a glance shows, is all of it.
            let is_literal = matches!(text.as_bytes()[from], b't' | b'f' | b'n');
            if is_wanted || (node.look.get() == Look::Glance && !is_literal) {
                *holes.get_mut(count)? = [from as u16, to as u16];
                wanted = wanted.or(is_wanted.then_some(count as u8));
                count += 1;
            }
            position =
                if node.look.get() == Look::Inside { position + 1 } else { node.next as usize };
        }
        Some(Self {
            wanted: wanted?,
            bytes: text.as_bytes().into(),
            holes,
            hole_count: count as u8,
        })
    }

    pub fn prefetch(&self) {
        base::prefetch(&*self.bytes);
    }

    /// If the text fits, and so is valid JSON: what it has in the place of the string, with its quotes.
    pub fn fit<'a>(&self, text: &'a [u8]) -> Option<&'a str> {
        // From `own` in the pattern and `theirs` in the text, the two agree until `agreed` in the pattern.
        let (mut own, mut theirs) = (0, 0);
        let mut agreed = common_start(&self.bytes, text);
        let mut string = 0..0;
        for (number, hole) in (0..self.hole_count).zip(self.holes) {
            let [from, to] = hole.map(usize::from);
            (from <= agreed).then_some(())?;
            let start = theirs + from - own;
            let mut end = start + to - from;
            // Only the byte after a number shows that it has ended.
            if agreed <= to {
                end = value_end(text, start, self.bytes[from])?;
                (own, theirs) = (to, end);
                agreed = to + common_start(&self.bytes[to..], &text[end..]);
            }
            if number == self.wanted {
                string = start..end;
            }
        }
        (agreed == self.bytes.len() && theirs + agreed - own == text.len()).then_some(())?;
        str::from_utf8(&text[string]).ok()
    }
}

/// `None` unless the value at `start` is of the same type as one that begins with `like`.
#[inline]
fn value_end(text: &[u8], start: usize, like: u8) -> Option<usize> {
    let is_number = |first: u8| first == b'-' || first.is_ascii_digit();
    let first = *text.get(start)?;
    (first == like || (is_number(first) && is_number(like))).then_some(())?;
    if !matches!(first, b'{' | b'[') {
        return scalar_end(text, start, first);
    }
    let mut nodes = SPARE_NODES.take();
    let length = scan_value(&text[start..], &mut nodes);
    super::keep_spare(nodes);
    Some(start + length?)
}

/// How many bytes the two have in common at their start.
#[inline]
fn common_start(a: &[u8], b: &[u8]) -> usize {
    let mut same = 0;
    for (a, b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
        let equal = u8x16::from_array(*a).simd_eq(u8x16::from_array(*b)).to_bitmask();
        if equal != 0xffff {
            return same + equal.trailing_ones() as usize;
        }
        same += 16;
    }
    if a[same..] == b[same..] {
        return a.len();
    }
    same + a[same..].iter().zip(&b[same..]).take_while(|(a, b)| a == b).count()
}
