//! Reads a dataset of conversations one row at a time, from a JSON array or from JSON Lines.

use std::io::BufRead;
use std::ops::ControlFlow;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde_json::Value;

pub struct Exchange {
    pub system: Option<String>,
    pub prompt: String,
    /// `None` in a dataset of questions alone.
    pub answer: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a list of conversations")]
struct Row {
    #[serde(alias = "conversation", alias = "messages")]
    conversations: Option<Vec<Utterance>>,
    // Alpaca's and MT-Bench's members. Other datasets use these names for other things.
    instruction: Option<Value>,
    input: Option<Value>,
    output: Option<Value>,
    turns: Option<Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "a turn with a value")]
struct Utterance {
    #[serde(alias = "content")]
    value: Option<Value>,
    from: Option<Value>,
    role: Option<Value>,
}

#[derive(PartialEq)]
enum Role {
    System,
    User,
    Assistant,
    Tool,
    Unstated,
}

impl Utterance {
    fn role(&self) -> Role {
        let name = self.role.iter().chain(&self.from).find_map(Value::as_str);
        match &*name.unwrap_or_default().to_lowercase() {
            "system" | "developer" => Role::System,
            "user" | "human" | "prompter" => Role::User,
            "assistant" | "gpt" | "chatgpt" | "bing" | "bard" | "model" | "bot" => Role::Assistant,
            "tool" | "function" | "function_call" | "observation" => Role::Tool,
            _ => Role::Unstated,
        }
    }
}

/// A string, or the text parts of a list, unless that is blank.
fn text(content: Option<&Value>) -> Option<String> {
    let joined = match content? {
        Value::Array(parts) => {
            let texts = parts.iter().filter_map(|part| part.as_str().or(part["text"].as_str()));
            texts.collect::<Vec<_>>().join("\n")
        }
        other => other.as_str()?.into(),
    };
    Some(joined).filter(|text| !text.trim().is_empty())
}

impl Row {
    fn exchange(self) -> Option<Exchange> {
        let Some(turns) = self.conversations else {
            let asked = text(
                self.instruction.as_ref().or(self.turns.as_ref().and_then(|turns| turns.get(0))),
            )?;
            let prompt = [asked]
                .into_iter()
                .chain(text(self.input.as_ref()))
                .collect::<Vec<_>>()
                .join("\n\n");
            return Some(Exchange { system: None, prompt, answer: text(self.output.as_ref()) });
        };
        let next = |role: Role, from: usize| {
            (from..turns.len()).find(|at| [&role, &Role::Unstated].contains(&&turns[*at].role()))
        };
        let asked = next(Role::User, 0)?;
        let system = turns[..asked].iter().find(|turn| turn.role() == Role::System);
        Some(Exchange {
            system: system.and_then(|turn| text(turn.value.as_ref())),
            prompt: text(turns[asked].value.as_ref())?,
            answer: Some(text(turns[next(Role::Assistant, asked + 1)?].value.as_ref())?),
        })
    }
}

/// Calls `take` with each usable row, until it breaks. Returns how many rows were skipped.
pub fn read(mut input: impl BufRead, take: impl FnMut(Exchange) -> ControlFlow<()>) -> Result<u64> {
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

impl<F: FnMut(Exchange) -> ControlFlow<()>> Rows<F> {
    fn add<E: Error>(&mut self, row: Row) -> Result<(), E> {
        self.read += 1;
        match row.exchange() {
            Some(exchange) => self.has_enough = (self.take)(exchange).is_break(),
            None => self.skipped += 1,
        }
        // An error is the only way to stop serde in the middle of an array.
        if self.has_enough { Err(E::custom("enough rows")) } else { Ok(()) }
    }
}

impl<'de, F: FnMut(Exchange) -> ControlFlow<()>> Visitor<'de> for &mut Rows<F> {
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
        let skipped = read(text.as_bytes(), |Exchange { system, prompt, answer }| {
            let texts: Vec<_> = [system, Some(prompt), answer].into_iter().flatten().collect();
            pairs.push(texts.join(" "));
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
    fn turns_go_by_role_and_other_datasets_are_read() {
        let rows = r#"
            {"messages":[{"role":"system","content":"Be brief."},{"role":"user","content":[{"type":"image"},{"type":"text","text":"Why?"}]},{"role":"assistant","content":"So."}]}
            {"conversations":[{"from":"gpt","value":"Hello"},{"from":"Human","value":"Who?"},{"from":"observation","value":"x"},{"from":"gpt","value":"Me."}]}
            {"instruction":"Add","input":"1 and 2","output":"3"}
            {"question_id":1,"turns":["First?","Second?"]}"#;
        assert_eq!(
            pairs(rows, 9).unwrap().0,
            ["Be brief. Why? So.", "Who? Me.", "Add\n\n1 and 2 3", "First?"]
        );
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
