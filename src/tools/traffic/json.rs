//! Mooncake's and Qwen Bailian's traces. They share the names of their members and not their units,
//! so a row must be the one or the other beyond doubt.

use std::collections::BTreeMap;
use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::rows::{Row, Rows, after_epoch, count, traced};

#[derive(Deserialize)]
struct Line {
    timestamp: f64,
    input_length: f64,
    output_length: f64,
    #[serde(default)]
    hash_ids: Vec<serde_json::Number>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

struct Format {
    name: &'static str,
    ticks_per_second: f64,
    block_tokens: usize,
}

const MOONCAKE: Format = Format { name: "Mooncake", ticks_per_second: 1e3, block_tokens: 512 };
const BAILIAN: Format = Format { name: "Qwen Bailian", ticks_per_second: 1.0, block_tokens: 16 };

/// The rows may stand one after another or in an array, on one line each or on several.
pub fn rows(mut input: impl BufRead + 'static) -> Rows {
    let mut next = move || -> Result<Option<Row>> {
        if !skip_to_row(&mut input)? {
            return Ok(None);
        }
        // An object ends with its brace, so nothing beyond it is taken from the input.
        let line = Line::deserialize(&mut serde_json::Deserializer::from_reader(&mut input));
        line.map_err(|error| {
            let words = error.to_string();
            anyhow::anyhow!("{}", words.split(" at line ").next().unwrap_or_default())
        })?
        .into_row()
        .map(Some)
    };
    Box::new(
        (1u64..)
            .map_while(move |number| next().with_context(|| format!("row {number}")).transpose()),
    )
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

impl Line {
    fn into_row(self) -> Result<Row> {
        let is_bailian =
            ["chat_id", "parent_chat_id"].iter().all(|name| self.others.contains_key(*name));
        let Format { name, ticks_per_second, block_tokens } =
            if is_bailian { BAILIAN } else { MOONCAKE };
        let [input, output] =
            [self.input_length, self.output_length].map(|it| count(&it.to_string()));
        let (input, blocks) = (input?, self.hash_ids.len());
        ensure!(
            blocks == 0 || blocks.abs_diff((input as usize).div_ceil(block_tokens)) <= 1,
            "it has {blocks} hash_ids for {input} tokens, where {name}'s trace has one for every {block_tokens}; so it is another format, whose units are unknown"
        );
        if let Some(other) = self.others.keys().next().filter(|_| !is_bailian && blocks == 0) {
            bail!(
                "{name}'s trace has no {other:?}; so this may be another format, whose units are unknown. Remove that member if the timestamps are milliseconds"
            );
        }
        let start = after_epoch(self.timestamp / ticks_per_second)
            .context("its timestamp is not a time")?;
        // Data frames write whole numbers as `12.0`.
        let whole =
            |id: &serde_json::Number| id.as_u64().or(id.as_f64().map(|id| id as i64 as u64));
        let blocks = self.hash_ids.iter().filter_map(whole).collect();
        Ok(Row { blocks, block_tokens, ..traced(start, input, output?)? })
    }
}
