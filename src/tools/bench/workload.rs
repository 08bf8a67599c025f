//! The jobs of a run that replays nothing: made up, or from a dataset.

use std::ops::{ControlFlow, Range};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::Options;
use super::dataset::{self, Exchange};
use super::job::{Facts, Job};
use crate::tokenizer::Tokenizer;
use crate::tools::input;
use crate::tools::traffic::{DEFAULT_TOKENS, Passage, Text, Writer};
use base::caution;

const DEFAULT_REQUESTS: usize = 100;

pub struct Workload<'a> {
    options: &'a Options,
    /// Empty without a dataset.
    rows: Vec<Job>,
}

impl<'a> Workload<'a> {
    pub fn new(options: &'a Options, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let rows = options.dataset.as_ref().map(|path| read_dataset(path, options, tokenizer));
        Ok(Self { options, rows: rows.transpose()?.unwrap_or_default() })
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// How many a level has, unless its duration decides.
    pub fn requests(&self) -> usize {
        let all = if self.rows.is_empty() { DEFAULT_REQUESTS } else { self.rows.len() };
        self.options.requests.map_or(all, usize::from)
    }

    /// Numbers past the end of a dataset start over.
    pub fn jobs(&self, numbers: Range<usize>, writer: Writer) -> impl Iterator<Item = Job> + Send {
        let options = self.options;
        let mut random = StdRng::seed_from_u64(options.seed.unwrap_or(0));
        let mut spread = move |length: usize| {
            let factor = 1.0 + options.length_spread * random.random_range(-1.0..=1.0);
            ((length as f64 * factor).round() as usize).max(1)
        };
        let prefix = writer.write([Passage::start_of(Text::Shared(0), options.prefix_len as u64)]);
        numbers.map(move |number| {
            let mut job = match number.checked_rem(self.rows.len()) {
                // A warm-up of the measured prompts would leave them in the prefix cache.
                Some(row) if writer.is_warm_up() => {
                    let Job { system, prompt, facts, .. } = &self.rows[row];
                    let words = system.iter().chain([prompt]).flat_map(|it| it.split_whitespace());
                    let prompt = writer
                        .write([Passage::start_of(Text::Own(number as u64), words.count() as u64)]);
                    Job { prompt, facts: facts.clone(), ..Job::default() }
                }
                Some(row) => self.rows[row].clone(),
                None => {
                    let limit = options.output_len.map_or(DEFAULT_TOKENS, u32::from);
                    Job {
                        prompt: writer.write([Passage::start_of(
                            Text::Own(number as u64),
                            spread(options.input_len.get()) as u64,
                        )]),
                        facts: Facts { limit: spread(limit as usize) as u32, ..Facts::default() },
                        ..Job::default()
                    }
                }
            };
            if !prefix.is_empty() {
                job.system.as_mut().unwrap_or(&mut job.prompt).insert_str(0, &format!("{prefix} "));
            }
            job.facts.prompt_tokens =
                job.system.iter().chain([&job.prompt]).map(|text| writer.count(text)).sum();
            Job { stream: true, sequences: options.n.get(), ..job }
        })
    }
}

fn read_dataset(path: &Path, options: &Options, tokenizer: Option<&Tokenizer>) -> Result<Vec<Job>> {
    let wanted = options.requests.filter(|_| !options.has_levels());
    let wanted = wanted.map_or(usize::MAX, usize::from);
    let name = input::name(path);
    let mut jobs = Vec::new();
    let skipped = dataset::read(input::open(path)?, |Exchange { system, prompt, answer }| {
        // About four characters make a token.
        let tokens = |answer: String| {
            let count = tokenizer.and_then(|tokenizer| tokenizer.count(&answer));
            let count = count.unwrap_or_else(|| answer.chars().count().div_ceil(4) as u64);
            count.clamp(1, u32::MAX.into()) as u32
        };
        let limit = options.output_len.map(u32::from).or_else(|| answer.map(tokens));
        let facts = Facts { limit: limit.unwrap_or(DEFAULT_TOKENS), ..Facts::default() };
        jobs.push(Job { system, prompt, facts, ..Job::default() });
        if jobs.len() < wanted { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    let skipped = skipped.with_context(|| name.clone())?;
    ensure!(
        !jobs.is_empty(),
        "{name} has no usable row ({skipped} skipped); a row is {{\"conversations\": [{{\"value\": PROMPT}}, {{\"value\": ANSWER}}]}}, or has messages, an instruction or turns"
    );
    caution!(
        "read {} rows from {name}, and skipped {skipped} without a prompt and its answer",
        jobs.len()
    );
    if tokenizer.is_none() && options.output_len.is_none() {
        caution!(
            "note: without --tokenizer the answers' token counts are unavailable, so each output limit is a quarter of the answer's characters"
        );
    }
    Ok(jobs)
}
