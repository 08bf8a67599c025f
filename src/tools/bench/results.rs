//! Adds one level's requests up, and says what would make its figures mislead.

use std::io::Write;

use anyhow::Result;

use super::Options;
use super::collector::Finished;
use super::legacy::Legacy;
use super::sender::Sending;
use crate::tools::report::{Counts, Summariser};
use findings::Summary;
use findings::text::{counted, printable};
use record::Outcome;

/// A smaller share is normal, since chat templates put the same few tokens before every prompt.
const NOTABLE_CACHED_SHARE: f64 = 0.3;

#[derive(Default)]
pub struct Results {
    counts: Counts,
    may_stop_early: bool,
    pub legacy: Legacy,
    pub summariser: Summariser,
    pub finished: u64,
    pub failures: u64,
    first_failure: Option<String>,
    without_input: u64,
    short_replies: u64,
}

impl Results {
    pub fn new(options: &Options) -> Self {
        Self {
            counts: options.presentation.token_source,
            may_stop_early: options.early_stopping,
            summariser: Summariser::new(&options.presentation, options.html.is_some()),
            ..Self::default()
        }
    }

    pub fn add(
        &mut self,
        Finished { record, facts, token_gaps }: Finished,
        log: &mut dyn Write,
    ) -> Result<()> {
        let logged = writeln!(log, "{}", serde_json::to_string(&record)?);
        let record = self.summariser.add(record);
        self.finished += 1;
        match record.outcome {
            Outcome::Ok => {
                // `client_qps_measure` counts a prompt with its own tokenizer, and so without a chat template.
                let input = facts
                    .prompt_tokens
                    .filter(|_| self.counts != Counts::Server)
                    .or(record.input_tokens.map(u64::from));
                let asked = u64::from(facts.limit) * u64::from(record.sequences_requested);
                self.without_input += u64::from(input.is_none());
                self.short_replies += u64::from(
                    record.total_output_tokens().is_some_and(|made| 10 * made < 8 * asked),
                );
                self.legacy.add(&record, input, facts.limit, &token_gaps);
            }
            Outcome::Cancelled if facts.gives_up_after.is_some() => {}
            _ => {
                self.failures += 1;
                self.first_failure
                    .get_or_insert_with(|| record.error_in_words().unwrap_or_default());
            }
        }
        logged.map_err(|error| anyhow::anyhow!("cannot write the request log: {error}"))
    }

    pub fn warnings(&self, sending: &Sending) -> Vec<String> {
        let Self { failures, without_input, short_replies, .. } = *self;
        let words = sending
            .refusal
            .as_ref()
            .map(|words| format!("; the server said: {}", printable(&sentence_in(words))));
        let warnings = [
            sending.lateness.warning(),
            (without_input > 0).then(|| format!("note: input token counts are unavailable for {without_input} requests, and show as 0; give --tokenizer")),
            (short_replies > 0 && !self.may_stop_early).then(|| format!("warning: {short_replies} replies were shorter than asked, so the load was lighter; the server may not honour ignore_eos")),
            self.first_failure.as_ref().map(|cause| format!("warning: {} failed, the first because {cause}{}", counted(failures, "request"), words.unwrap_or_default())),
        ];
        warnings.into_iter().flatten().collect()
    }
}

pub fn cache_warning(summary: &Summary, options: &Options) -> Option<String> {
    let is_meant = options.prefix_len > 0 || options.replay.is_some() && options.seed.is_none();
    let share =
        summary.cached_input_share.filter(|share| *share > NOTABLE_CACHED_SHARE && !is_meant)?;
    Some(format!(
        "warning: {:.0}% of the input was in the server's prefix cache, which shortens TTFT; a dataset, or the same --seed, sends the same prompts again",
        share * 100.0
    ))
}

/// The sentence in an error's JSON, or else its text.
fn sentence_in(body: &str) -> String {
    let json = body
        .find('{')
        .and_then(|at| serde_json::Deserializer::from_str(&body[at..]).into_iter().next()?.ok());
    let json: serde_json::Value = json.unwrap_or_default();
    let sentence = ["/error/message", "/message", "/error", "/detail"]
        .into_iter()
        .find_map(|path| json.pointer(path)?.as_str());
    sentence
        .unwrap_or(body)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(400)
        .collect()
}
