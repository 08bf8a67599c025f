//! The prompts and output limits of a run, all prepared before its clock starts.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::{Options, dataset};
use crate::tokenizer::Tokenizer;
use crate::tools::input;

const DEFAULT_REQUESTS: usize = 100;
const DEFAULT_OUTPUT_TOKENS: u32 = 128;
/// Common enough to be one token each in nearly any vocabulary.
const WORDS: [&str; 32] = [
    "the", "time", "people", "year", "way", "day", "man", "world", "life", "hand", "part", "child",
    "eye", "place", "work", "week", "case", "point", "number", "group", "problem", "fact", "water",
    "room", "money", "story", "book", "word", "side", "kind", "head", "house",
];

pub struct Job {
    pub prompt: String,
    pub prompt_tokens: Option<u64>,
    pub limit: u32,
}

pub struct Workload {
    jobs: Vec<Job>,
    /// Measured requests, which follow the warm-up.
    pub requests: usize,
}

impl Workload {
    pub fn new(options: &Options, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let job = |prompt: String, limit| Job {
            prompt_tokens: tokenizer.and_then(|tokenizer| tokenizer.count(&prompt)),
            prompt,
            limit,
        };
        let requests = options.requests.map(usize::from);
        let Some(path) = &options.dataset else {
            let requests = requests.unwrap_or(DEFAULT_REQUESTS);
            let mut random = StdRng::seed_from_u64(options.seed);
            let limit = options.output_len.map_or(DEFAULT_OUTPUT_TOKENS, u32::from);
            let made_up =
                |_| job(made_up_prompt(options.input_len.get(), tokenizer, &mut random), limit);
            return Ok(Self {
                jobs: (0..requests + options.warmup).map(made_up).collect(),
                requests,
            });
        };
        let wanted =
            requests.map_or(usize::MAX, |requests| requests.saturating_add(options.warmup));
        let jobs = read_dataset(path, wanted, |prompt, answer| {
            // About four characters make a token.
            let guess = || answer.chars().count().div_ceil(4) as u64;
            let tokens =
                || tokenizer.and_then(|tokenizer| tokenizer.count(&answer)).unwrap_or_else(guess);
            let limit = options
                .output_len
                .map_or_else(|| tokens().try_into().unwrap_or(u32::MAX), u32::from);
            job(prompt, limit.max(1))
        })?;
        if tokenizer.is_none() && options.output_len.is_none() {
            eprintln!(
                "note: without --tokenizer the answers' token counts are unavailable, so each output limit is a quarter of the answer's characters"
            );
        }
        Ok(Self { requests: requests.unwrap_or(jobs.len()), jobs })
    }

    /// Requests past the end of a dataset start over. The warm-up takes the jobs after the measured
    /// ones, so that where there are enough it fills no cache with their prompts.
    pub fn job(&self, number: usize) -> &Job {
        &self.jobs[number % self.jobs.len()]
    }
}

fn read_dataset(
    path: &Path,
    wanted: usize,
    job: impl Fn(String, String) -> Job,
) -> Result<Vec<Job>> {
    let (name, mut jobs) = (input::name(path), Vec::new());
    let skipped = dataset::read(input::open(path)?, |prompt, answer| {
        jobs.push(job(prompt, answer));
        if jobs.len() < wanted { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    let skipped = skipped.with_context(|| name.clone())?;
    ensure!(
        !jobs.is_empty(),
        "{name} has no usable row ({skipped} skipped); a row is {{\"conversations\": [{{\"value\": PROMPT}}, {{\"value\": ANSWER}}]}}"
    );
    eprintln!(
        "read {} rows from {name}, and skipped {skipped} with fewer than two turns or an empty one",
        jobs.len()
    );
    Ok(jobs)
}

/// Random words, so that no two prompts share a cached prefix.
fn made_up_prompt(tokens: usize, tokenizer: Option<&Tokenizer>, random: &mut StdRng) -> String {
    let mut words: Vec<&str> = (0..tokens).filter_map(|_| WORDS.choose(random).copied()).collect();
    while let Some(count) = tokenizer.and_then(|tokenizer| tokenizer.count(&words.join(" ")))
        && count > tokens as u64
        && words.len() > 1
    {
        words.truncate((words.len() * tokens / count as usize).max(1));
    }
    words.join(" ")
}
