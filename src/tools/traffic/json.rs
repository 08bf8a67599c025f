//! The traces of Mooncake, AIPerf, Qwen Bailian and guidellm. They share the names of their members and not their
//! units, so a row must be one of them beyond doubt.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::prompts::numbered;
use super::rows::{Row, Rows, Unit, after_epoch, count, traced};
use base::Generations;

/// The sessions whose last turn is remembered. When they are this many, the older half is forgotten.
const MOST_SESSIONS: usize = 200_000;

#[derive(Deserialize)]
struct Line {
    timestamp: Option<serde_json::Number>,
    input_length: f64,
    output_length: f64,
    hash_ids: Option<Vec<serde_json::Number>>,
    /// AIPerf's, with its delay in milliseconds.
    session_id: Option<Value>,
    delay: Option<f64>,
    /// Bailian's.
    chat_id: Option<Value>,
    parent_chat_id: Option<Value>,
    /// guidellm's, in seconds.
    duration: Option<f64>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// The objects may stand one after another or in an array, on one line each or on several.
pub fn objects<T: DeserializeOwned, U>(
    mut input: impl BufRead,
    mut read: impl FnMut(T) -> Result<U>,
) -> impl Iterator<Item = Result<U>> {
    let mut next = move || -> Result<Option<U>> {
        if !skip_to_row(&mut input)? {
            return Ok(None);
        }
        // An object ends with its brace, so nothing beyond it is taken from the input.
        let object = T::deserialize(&mut serde_json::Deserializer::from_reader(&mut input));
        let object = object.map_err(|error| {
            anyhow!("{}", error.to_string().split(" at line ").next().unwrap_or_default())
        })?;
        read(object).map(Some)
    };
    (1u64..).map_while(move |number| next().with_context(|| format!("row {number}")).transpose())
}

/// Returns false at the end of the input.
fn skip_to_row(input: &mut impl BufRead) -> Result<bool> {
    loop {
        match input.fill_buf()?.first() {
            None => return Ok(false),
            Some(byte) if byte.is_ascii_whitespace() || b"[],\xEF\xBB\xBF".contains(byte) => {
                input.consume(1)
            }
            Some(_) => return Ok(true),
        }
    }
}

pub fn rows(input: impl BufRead + 'static, unit: Option<Unit>) -> Rows {
    let mut reader = Reader { unit, sessions: Default::default() };
    Box::new(objects(input, move |line| reader.row(line)))
}

struct Reader {
    unit: Option<Unit>,
    /// By the id that a later turn would name: its session, and its start.
    sessions: Generations<String, (String, SystemTime)>,
}

impl Reader {
    fn row(&mut self, line: Line) -> Result<Row> {
        let [input, output] =
            [line.input_length, line.output_length].map(|it| count(&it.to_string()));
        let input = input?;
        let ids = line.hash_ids.as_deref().unwrap_or_default();
        let is_bailian = line.chat_id.is_some() && line.parent_chat_id.is_some();
        let (name, block_tokens) =
            if is_bailian { ("Qwen Bailian", 16) } else { ("Mooncake", 512) };
        ensure!(
            ids.is_empty() || ids.len().abs_diff(input.div_ceil(block_tokens) as usize) <= 1,
            "it has {} hash_ids for {input} tokens, where {name}'s trace has one for every {block_tokens}; so it is another format, whose units are unknown",
            ids.len()
        );
        let per_second =
            match self.unit.map_or_else(|| line.unit(is_bailian, !ids.is_empty()), Ok)? {
                Unit::Seconds => 1.0,
                Unit::Milliseconds => 1e3,
            };
        let text = |id: &Value| id.as_str().map_or_else(|| id.to_string(), String::from);
        let [own, parent] = [&line.chat_id, &line.parent_chat_id].map(|chat| {
            chat.as_ref().filter(|_| is_bailian).or(line.session_id.as_ref()).map(text)
        });
        let earlier = parent.and_then(|id| self.sessions.get(&id).cloned());
        let pause =
            line.delay.map(|ms| after_epoch(ms / 1e3)?.duration_since(SystemTime::UNIX_EPOCH).ok());
        let pause = pause.map(|pause| pause.context("its delay is not a time")).transpose()?;
        let (start, pause) = match (line.timestamp.and_then(|ticks| ticks.as_f64()), &earlier) {
            (Some(ticks), _) => {
                (after_epoch(ticks / per_second).context("its timestamp is not a time")?, None)
            }
            (None, Some((_, start))) => {
                (*start + pause.unwrap_or(Duration::ZERO), Some(pause.unwrap_or(Duration::ZERO)))
            }
            (None, None) => {
                bail!("missing field `timestamp`, which only the later turns of a session may lack")
            }
        };
        let mut row = traced(start, input, output?)?;
        if let Some(own) = own {
            let session =
                earlier.as_ref().map_or_else(|| own.clone(), |(session, _)| session.clone());
            self.sessions.insert_within(MOST_SESSIONS / 2, own, (session.clone(), start));
            row.record.session = Some(session);
        }
        // Data frames write whole numbers as `12.0`.
        let whole =
            |id: &serde_json::Number| id.as_u64().or(id.as_f64().map(|id| id as i64 as u64));
        let blocks = numbered(0, ids.iter().filter_map(whole), block_tokens.into());
        Ok(Row { blocks, pause, is_addition: earlier.is_some() && !is_bailian, ..row })
    }
}

impl Line {
    fn unit(&self, is_bailian: bool, has_blocks: bool) -> Result<Unit> {
        const ADVICE: &str = "give --timestamps seconds or --timestamps milliseconds";
        if is_bailian || self.duration.is_some() {
            return Ok(Unit::Seconds);
        }
        if !has_blocks && self.session_id.is_none() {
            if let Some(other) = self.others.keys().next() {
                bail!(
                    "Mooncake's trace has no {other:?}; so this may be another format, whose units are unknown; {ADVICE}"
                );
            }
            // A decimal point, or what looks like seconds since 1970.
            let is_doubtful = self.timestamp.as_ref().is_some_and(|ticks| {
                ticks.as_i64().is_none_or(|whole| (1_000_000_000..4_000_000_000).contains(&whole))
            });
            ensure!(
                !is_doubtful,
                "its timestamp may be guidellm's seconds or Mooncake's milliseconds; {ADVICE}"
            );
        }
        Ok(Unit::Milliseconds)
    }
}
