//! Turns recorded traffic into jobs, in the order of its arrivals.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use super::Options;
use super::job::{DEFAULT_TOKENS, Facts, Job};
use super::words::{Text, Writer};
use crate::record::{Outcome, Record};
use crate::tools::input;
use crate::tools::report::Tally;
use crate::tools::traffic::rows::{self as trace, MOST_TOKENS, Row};

/// A log is in the order of its requests' ends. This many rows are held to sort it by their starts.
const SORTED_ROWS: usize = 32_768;
const BYTES_PER_TOKEN: u64 = 4;
pub const MOST_SEQUENCES: u32 = 1024;

pub struct Replay<'a> {
    options: &'a Options,
    writer: Writer<'a>,
    speed: f64,
    pub original: Tally,
    taken: u64,
    left_out: u64,
    sized_by_bytes: u64,
    without_size: u64,
    out_of_order: u64,
}

impl<'a> Replay<'a> {
    pub fn new(options: &'a Options, writer: Writer<'a>, speed: f64) -> Self {
        let original = Tally::new(options.presentation.targets());
        Self {
            options,
            writer,
            speed,
            original,
            taken: 0,
            left_out: 0,
            sized_by_bytes: 0,
            without_size: 0,
            out_of_order: 0,
        }
    }

    /// Hands each job to `send`, until that returns false.
    pub fn read(
        &mut self,
        path: &Path,
        is_over: &Arc<AtomicBool>,
        mut send: impl FnMut(Job) -> bool,
    ) -> Result<()> {
        let name = input::name(path);
        let mut rows = trace::rows(input::open_until(path, is_over)?)
            .with_context(|| name.clone())?
            .zip(0u64..)
            .fuse();
        let (mut held, mut times) = (BTreeMap::new(), None);
        let most = self.options.requests.map_or(u64::MAX, |most| most.get() as u64);
        while self.taken < most {
            while held.len() < SORTED_ROWS
                && let Some((row, number)) = rows.next()
            {
                let row = row.with_context(|| name.clone())?;
                match is_generation(&row.record) {
                    true => _ = held.insert((row.record.start.0, number), Box::new(row)),
                    false => self.left_out += 1,
                }
            }
            let Some(((start, _), row)) = held.pop_first() else { break };
            let (first, latest): &mut (SystemTime, SystemTime) =
                times.get_or_insert((start, start));
            self.out_of_order += u64::from(start < *latest);
            *latest = start.max(*latest);
            let due = latest.duration_since(*first).unwrap_or_default().div_f64(self.speed);
            if self.options.duration.is_some_and(|duration| due >= duration.0)
                || !send(self.job(&row, due))
            {
                break;
            }
            self.taken += 1;
            let record = self.options.presentation.token_source.filter(row.record);
            self.original.suspects.note(&record);
            self.original.add(&record)?;
        }
        ensure!(times.is_some(), "{name} holds no request that can be replayed");
        Ok(())
    }

    fn job(&mut self, Row { record, blocks, block_tokens }: &Row, due: Duration) -> Job {
        let length = self.input_tokens(record);
        let cached = record.usage.and_then(|usage| usage.cached_tokens).unwrap_or(0) as usize;
        let blocks = blocks.iter().map(|id| (Text::Block(*id), *block_tokens));
        let parts = blocks.chain([(Text::Shared, cached), (Text::Own(self.taken), length)]);
        let prompt = self.writer.write(parts.scan(length, |left, (text, tokens)| {
            let tokens = tokens.min(*left);
            *left -= tokens;
            Some((text, tokens))
        }));
        let sequences = record.sequences_requested.clamp(1, MOST_SEQUENCES);
        let gave_up = record.duration_ms.filter(|_| record.outcome == Outcome::Cancelled);
        Job {
            facts: Facts {
                due: Some(due),
                prompt_tokens: self.writer.count(&prompt),
                limit: self.options.output_len.map_or_else(|| limit(record, sequences), u32::from),
                labels: record.labels.clone(),
                gives_up_after: gave_up.map(|ms| Duration::from_secs_f64(ms / 1e3)),
            },
            system: None,
            model: record.model.clone(),
            stream: record.stream,
            sequences,
            prompt,
        }
    }

    fn input_tokens(&mut self, record: &Record) -> usize {
        let tokens = match (record.input_tokens, record.request_bytes) {
            (Some(tokens), _) => tokens.into(),
            (None, Some(bytes)) => {
                self.sized_by_bytes += 1;
                bytes / BYTES_PER_TOKEN
            }
            (None, None) => {
                self.without_size += 1;
                self.options.input_len.get() as u64
            }
        };
        tokens.clamp(1, MOST_TOKENS.into()) as usize
    }

    /// Where the replay differs from its original.
    pub fn notes(&self) -> Vec<String> {
        let notes = [
            (
                self.left_out,
                "were refused, failed in the trace or generated nothing, and are left out",
            ),
            (
                self.sized_by_bytes,
                "have no input count, so the request's size stands in, at four bytes a token",
            ),
            (self.without_size, "have neither an input count nor a size, so --input-len stands in"),
            (
                self.out_of_order,
                "lie too far out of order to be sent on time; sort the file by start",
            ),
        ];
        let note =
            |(count, what)| (count > 0).then(|| format!("note: {count} recorded requests {what}"));
        notes.into_iter().filter_map(note).collect()
    }
}

fn is_generation(record: &Record) -> bool {
    let dialect = crate::dialect::by_name(&record.protocol);
    record.outcome != Outcome::Rejected && dialect.is_none_or(|it| it.operation.continues_text())
}

fn limit(record: &Record, sequences: u32) -> u32 {
    let made = record.total_output_tokens().unwrap_or(0).div_ceil(sequences.into());
    let made = made.min(MOST_TOKENS.into()) as u32;
    match record.outcome {
        Outcome::Ok if made > 0 => made,
        // It had more to come.
        _ => {
            record.max_tokens.filter(|most| *most > made).unwrap_or((2 * made).max(DEFAULT_TOKENS))
        }
    }
}
