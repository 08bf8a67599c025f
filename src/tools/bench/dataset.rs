//! Reads a ShareGPT dataset one row at a time, from a JSON array or from JSON Lines.

use std::io::BufRead;
use std::ops::ControlFlow;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};

#[derive(Deserialize)]
#[serde(expecting = "an object with a list of conversations")]
struct Row {
    #[serde(alias = "conversation", alias = "messages")]
    conversations: Option<Vec<Turn>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a turn with a value")]
struct Turn {
    #[serde(alias = "content")]
    value: Option<String>,
}

/// Calls `take` with each usable row's prompt and answer, until it breaks. Returns how many rows
/// were skipped for having fewer than two turns or an empty one.
pub fn read(
    mut input: impl BufRead,
    take: impl FnMut(String, String) -> ControlFlow<()>,
) -> Result<u64> {
    let mut rows = Rows { take, read: 0, skipped: 0, has_enough: false };
    let result = if is_array(&mut input)? {
        let mut parser = serde_json::Deserializer::from_reader(input);
        parser.deserialize_seq(&mut rows).and_then(|()| parser.end())
    } else {
        let mut lines = serde_json::Deserializer::from_reader(input).into_iter();
        lines.try_for_each(|row| rows.add(row?))
    };
    match result {
        Err(error) if !rows.has_enough => Err(anyhow!("row {}: {error}", rows.read + 1)),
        _ => Ok(rows.skipped),
    }
}

/// Looks past leading white space. It is left in place if it can be, so that line numbers hold.
fn is_array(input: &mut impl BufRead) -> Result<bool> {
    loop {
        let buffered = input.fill_buf()?;
        match (buffered.trim_ascii_start().first(), buffered.len()) {
            (None, 0) => return Ok(false),
            (None, blank) => input.consume(blank),
            (Some(first), _) => return Ok(*first == b'['),
        }
    }
}

struct Rows<F> {
    take: F,
    read: u64,
    skipped: u64,
    has_enough: bool,
}

impl<F: FnMut(String, String) -> ControlFlow<()>> Rows<F> {
    fn add<E: Error>(&mut self, row: Row) -> Result<(), E> {
        self.read += 1;
        let texts = row.conversations.into_iter().flatten().map(|turn| turn.value);
        let mut texts = texts.map(|text| text.filter(|text| !text.trim().is_empty()));
        match texts.next().flatten().zip(texts.next().flatten()) {
            Some((prompt, answer)) => self.has_enough = (self.take)(prompt, answer).is_break(),
            None => self.skipped += 1,
        }
        // An error is the only way to stop serde in the middle of an array.
        if self.has_enough { Err(E::custom("enough rows")) } else { Ok(()) }
    }
}

impl<'de, F: FnMut(String, String) -> ControlFlow<()>> Visitor<'de> for &mut Rows<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an array of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut rows: A) -> Result<(), A::Error> {
        while let Some(row) = rows.next_element()? {
            self.add(row)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: [&str; 5] = [
        r#"{"id":"a","conversations":[{"from":"human","value":"Name a bird."},{"from":"gpt","value":"Owl."}]}"#,
        r#"{"conversations":[{"from":"human","value":"Alone"}]}"#,
        r#"{"conversations":[{"value":"Well?"},{"value":" "}]}"#,
        r#"{"conversations":null}"#,
        r#"{"messages":[{"content":"Two?"},{"content":"Yes."},{"content":"Three"}]}"#,
    ];

    fn pairs(text: &str, most: usize) -> Result<(Vec<String>, u64)> {
        let mut pairs = Vec::new();
        let skipped = read(text.as_bytes(), |prompt, answer| {
            pairs.push(format!("{prompt} {answer}"));
            if pairs.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok((pairs, skipped))
    }

    #[test]
    fn arrays_and_lines_give_the_same_rows() {
        for text in [format!("\n [{}]\r\n", ROWS.join(",\r\n")), ROWS.join("\r\n\r\n")] {
            assert_eq!(
                pairs(&text, 9).unwrap(),
                (vec!["Name a bird. Owl.".into(), "Two? Yes.".into()], 3)
            );
        }
    }

    #[test]
    fn a_broken_file_names_its_row_unless_that_row_is_not_needed() {
        for text in
            [format!("[{},{},{{\"conv", ROWS[0], ROWS[1]), format!("{}\n{}\n7", ROWS[0], ROWS[1])]
        {
            assert!(pairs(&text, 9).unwrap_err().to_string().starts_with("row 3: "));
            assert_eq!(pairs(&text, 1).unwrap().0.len(), 1);
        }
    }
}
