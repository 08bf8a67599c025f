//! Checks a JSON text in one pass, and notes where each of its values lies.
//!
//! Dialects look at an event's members in any order, at several levels, and sometimes twice. With
//! this index none of that touches the text again. Nothing is unescaped, converted or copied.

use std::cell::Cell;

use wide::u8x16;

/// A value. Those inside an array or an object follow it in the index.
pub struct Node {
    /// Where its name lies without the quotes, if it is a member.
    pub name: [u32; 2],
    pub span: [u32; 2],
    /// The position in the index that follows all its contents. While it is open, its parent's.
    pub next: u32,
    pub look: Cell<Look>,
}

/// How much of a value a dialect has asked for.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Look {
    /// At most its type.
    Glance,
    /// The names and types of what lies directly in it.
    Inside,
    Whole,
}

impl Node {
    fn new(name: [u32; 2], span: [u32; 2], next: u32) -> Self {
        Self { name, span, next, look: Cell::new(Look::Glance) }
    }
}

const NO_PARENT: u32 = u32::MAX;

/// `None` if the text is not one JSON value. Members that are null get no node.
pub fn scan(text: &[u8], nodes: &mut Vec<Node>) -> Option<()> {
    let mut end = scan_value(text, nodes)?;
    next_byte(text, &mut end).is_none().then_some(())
}

/// The same for the value with which the text begins. Returns where that ends.
pub fn scan_value(text: &[u8], nodes: &mut Vec<Node>) -> Option<usize> {
    u32::try_from(text.len()).ok()?;
    // The innermost open array or object, and the bracket that closes it.
    let mut open = NO_PARENT;
    let mut closer = 0;
    let mut at = 0;
    loop {
        let mut name = [0; 2];
        if closer == b'}' {
            let start = after(b'"', text, at)?;
            at = string_end(text, start)?;
            name = [start as u32, at as u32 - 1];
            at = after(b':', text, at)?;
        }
        let first = next_byte(text, &mut at)?;
        let start = at as u32;
        let position = nodes.len() as u32;
        if matches!(first, b'{' | b'[') {
            nodes.push(Node::new(name, [start; 2], open));
            (open, closer, at) = (position, closer_of(first), at + 1);
            if next_byte(text, &mut at)? != closer {
                continue;
            }
        } else {
            at = scalar_end(text, at, first)?;
            if first != b'n' || closer != b'}' {
                nodes.push(Node::new(name, [start, at as u32], position + 1));
            }
        }
        // Closes what ends here, up to the comma before the next value.
        loop {
            if open == NO_PARENT {
                return Some(at);
            }
            let byte = if text.get(at) == Some(&b',') { b',' } else { next_byte(text, &mut at)? };
            at += 1;
            if byte == b',' {
                break;
            } else if byte != closer {
                return None;
            }
            let end = nodes.len() as u32;
            let node = &mut nodes[open as usize];
            node.span[1] = at as u32;
            open = std::mem::replace(&mut node.next, end);
            let parent = nodes.get(open as usize);
            closer = parent.map_or(0, |parent| closer_of(text[parent.span[0] as usize]));
        }
    }
}

fn closer_of(opener: u8) -> u8 {
    if opener == b'{' { b'}' } else { b']' }
}

/// The position after the wanted byte, which must be the next but for white space.
#[inline(always)]
fn after(wanted: u8, text: &[u8], mut at: usize) -> Option<usize> {
    (text.get(at) == Some(&wanted) || next_byte(text, &mut at)? == wanted).then_some(at + 1)
}

/// Moves `at` past white space, and returns the byte there.
#[inline(always)]
fn next_byte(text: &[u8], at: &mut usize) -> Option<u8> {
    loop {
        let byte = *text.get(*at)?;
        if byte > b' ' || !matches!(byte, b' ' | b'\t' | b'\n' | b'\r') {
            return Some(byte);
        }
        *at += 1;
    }
}

#[inline(always)]
pub fn scalar_end(text: &[u8], at: usize, first: u8) -> Option<usize> {
    let literal = |word: &[u8]| text[at..].starts_with(word).then_some(at + word.len());
    match first {
        b'"' => string_end(text, at + 1),
        b'n' => literal(b"null"),
        b't' => literal(b"true"),
        b'f' => literal(b"false"),
        _ => number_end(text, at + usize::from(first == b'-')),
    }
}

fn number_end(text: &[u8], mut at: usize) -> Option<usize> {
    let digits_end = |from: usize| {
        let count = text.get(from..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    at = if text.get(at) == Some(&b'0') { at + 1 } else { digits_end(at)? };
    if text.get(at) == Some(&b'.') {
        at = digits_end(at + 1)?;
    }
    if matches!(text.get(at), Some(b'e' | b'E')) {
        at = digits_end(at + 1 + usize::from(matches!(text.get(at + 1), Some(b'+' | b'-'))))?;
    }
    Some(at)
}

/// From inside a string, to just after its closing quote.
#[inline(always)]
fn string_end(text: &[u8], mut at: usize) -> Option<usize> {
    loop {
        let [quotes, others] = match text.get(at..at + 16).and_then(|block| block.try_into().ok()) {
            Some(block) => special_bytes(block),
            None => last_special_bytes(text.get(at..)?),
        };
        // The bits up to the first quote, or all of them.
        if others & (quotes ^ quotes.wrapping_sub(1)) != 0 {
            at = escape_end(text, at + others.trailing_zeros() as usize)?;
        } else if quotes != 0 {
            return Some(at + quotes.trailing_zeros() as usize + 1);
        } else {
            at += 16;
        }
    }
}

/// A bit for each quote, and one for each backslash or control character.
#[inline(always)]
fn special_bytes(block: [u8; 16]) -> [u32; 2] {
    let block = u8x16::from_array(block);
    let is_control = block.min(u8x16::splat(b' ' - 1)).simd_eq(block);
    let [is_quote, is_backslash] = [b'"', b'\\'].map(|byte| block.simd_eq(u8x16::splat(byte)));
    [is_quote.to_bitmask(), (is_backslash | is_control).to_bitmask()]
}

/// What lies past the end reads as control characters.
#[inline(never)]
fn last_special_bytes(rest: &[u8]) -> [u32; 2] {
    let mut block = [0; 16];
    block[..rest.len()].copy_from_slice(rest);
    special_bytes(block)
}

#[inline(never)]
fn escape_end(text: &[u8], at: usize) -> Option<usize> {
    match text.get(at..)? {
        [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => Some(at + 2),
        [b'\\', b'u', rest @ ..] => {
            rest.get(..4)?.iter().all(u8::is_ascii_hexdigit).then_some(at + 6)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};
    use serde::de::IgnoredAny;

    use super::*;

    #[test]
    fn it_accepts_what_serde_json_accepts_and_each_span_is_a_value() {
        let event = r#"{"id":"chatcmpl-8f2c é\n\u00e9","n":[-0.5e+3, 10,[],{ },null],"a":{"b":true,"c":null},"":false}"#;
        let is_json = |text: &[u8]| serde_json::from_slice::<IgnoredAny>(text).is_ok();
        let mut random = StdRng::seed_from_u64(1);
        let mut accepted = 0;
        for _ in 0..30_000 {
            let mut text = event.as_bytes().to_vec();
            for _ in 0..random.random_range(1..3) {
                let at = random.random_range(0..text.len());
                let byte = *b"\"\\{}[],: \n\x0c0-.eu\x80".choose(&mut random).unwrap();
                match random.random_range(0..3) {
                    0 => text[at] = byte,
                    1 => text.insert(at, byte),
                    _ => _ = text.remove(at),
                }
            }
            let mut nodes = Vec::new();
            let is_accepted = scan(&text, &mut nodes).is_some();
            assert_eq!(is_accepted, is_json(&text), "{}", text.escape_ascii());
            if is_accepted {
                accepted += 1;
                assert!(nodes.iter().all(|Node { span: [from, to], .. }| is_json(
                    &text[*from as usize..*to as usize]
                )));
                assert_eq!(nodes[0].next as usize, nodes.len());
            }
        }
        assert!(accepted > 2000, "{accepted}");
    }
}
