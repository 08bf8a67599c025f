//! Works out whose tokens a usage object counts: one sequence's, or the whole request's.
//!
//! OpenAI states one total at the end. vLLM and SGLang can add a running total per choice.
//! llama.cpp and TGI state each choice's own usage when it finishes, and no total. Which of these
//! a reply is doing can show as late as its end, so the tally is settled then.

use std::collections::{BTreeMap, BTreeSet};

use super::json::LARGEST_BATCH;
use super::vocabulary::{Fact, Facts, Tokens};
use crate::dialect::usage::unless_blank;
use record::Usage;

#[derive(Default)]
pub struct UsageTally {
    prompts: u32,
    per_prompt: u32,
    /// Set once a choice other than the first shows, whatever the request said.
    saw_several: bool,
    finished: BTreeSet<u32>,
    /// Two finishes named one index, so no share can be tied to a sequence.
    indexes_repeat: bool,
    /// The choice that the previous event finished without usage, and the one that this event does.
    awaiting_usage: [Option<u32>; 2],
    /// The server has shown that its usage is about single choices.
    counts_per_choice: bool,
    keeps_running_totals: bool,
    has_uncounted_output: bool,
    /// Usage that came with or right after a choice's finish.
    shares: Vec<(u32, Usage)>,
    /// Boxed, since it comes only at a stream's end.
    total: Option<Box<Usage>>,
    total_is_partial: bool,
    latest: Option<Usage>,
}

impl UsageTally {
    pub fn new(prompts: u32, per_prompt: u32) -> Self {
        Self { prompts, per_prompt: per_prompt.max(1), ..Self::default() }
    }

    /// For APIs in which every count is about one sequence.
    pub fn per_choice(prompts: u32, per_prompt: u32) -> Self {
        Self { counts_per_choice: true, ..Self::new(prompts, per_prompt) }
    }

    pub fn start_event(&mut self, has_timings: bool) {
        self.awaiting_usage = [self.awaiting_usage[1], None];
        self.counts_per_choice |= has_timings;
    }

    /// Whether usage beside this choice counts that choice, and not the whole request.
    pub fn is_about(&self, index: u32, is_placeholder: bool) -> bool {
        // A server that keeps running totals does so from its first token, which may have no text.
        let may_be_running = self.keeps_running_totals || !self.has_uncounted_output;
        !self.is_finished(index) && (may_be_running || !is_placeholder)
    }

    pub fn is_finished(&self, index: u32) -> bool {
        self.finished.contains(&index)
    }

    /// Notes a choice and the usage beside it. Returns that choice's running total, if it is one.
    pub fn choice(&mut self, index: u32, usage: Option<Usage>, finishes: bool) -> Tokens {
        self.saw_several |= index > 0;
        if let Some(usage) = usage {
            self.note_latest(usage);
        }
        let output = usage.and_then(|usage| usage.output_tokens).filter(|count| *count > 0);
        if finishes && self.finished.len() < LARGEST_BATCH {
            self.indexes_repeat |= !self.finished.insert(index);
            match usage {
                Some(usage) => self.add_share(index, usage),
                None => self.awaiting_usage[1] = Some(index),
            }
        } else if output.is_some() {
            // So what looked like a total was only a running one.
            (self.keeps_running_totals, self.total) = (true, None);
        }
        output.filter(|_| self.keeps_running_totals).map_or(Tokens::Unstated, Tokens::Total)
    }

    /// Notes usage that stands beside no choice, a finished one, or several.
    pub fn unattached(&mut self, usage: Usage, choices: usize) {
        self.note_latest(usage);
        let just_finished = self.awaiting_usage[1].take().or(self.awaiting_usage[0]);
        match just_finished.filter(|_| choices <= 1 && !self.keeps_running_totals) {
            Some(index) => self.add_share(index, usage),
            None => {
                // llama.cpp's non-streamed reply has every choice, but the usage of only one.
                self.total_is_partial = choices > 1 && self.counts_per_choice;
                self.total = Some(Box::new(usage));
            }
        }
    }

    fn note_latest(&mut self, usage: Usage) {
        let earlier = self.latest.filter(|_| !self.has_several());
        self.latest = Some(usage.or(earlier.unwrap_or_default()));
    }

    fn add_share(&mut self, index: u32, usage: Usage) {
        // Bounds the list, whatever the server repeats.
        if self.shares.len() < self.expected().max(self.finished.len()) {
            self.shares.push((index, usage));
        }
    }

    /// Output that arrives after a count makes that count out of date.
    pub fn uncounted_output(&mut self) {
        self.has_uncounted_output = true;
        for usage in [self.latest.as_mut(), self.total.as_deref_mut()].into_iter().flatten() {
            usage.output_tokens = None;
        }
    }

    fn expected(&self) -> usize {
        self.prompts.saturating_mul(self.per_prompt) as usize
    }

    pub fn has_several(&self) -> bool {
        self.expected() > 1 || self.saw_several
    }

    pub fn settle(&mut self, facts: &mut dyn Facts) {
        let mut partial = self.total_is_partial;
        let total = self.total.as_deref().copied();
        let usage = if !self.has_several() {
            self.latest
        } else if self.counts_per_choice || self.keeps_running_totals || self.shares.len() > 1 {
            // Without running totals, trtllm-serve follows each prompt's last choice with that prompt's usage.
            let are_of_prompts = !self.counts_per_choice
                && !self.keeps_running_totals
                && self.per_prompt > 1
                && self.shares.len() == self.prompts as usize;
            let are_of_choices = !self.indexes_repeat && !are_of_prompts;
            for (index, share) in self.shares.iter().filter(|_| are_of_choices) {
                if let Some(tokens) = share.output_tokens {
                    facts.tell(Fact::SequenceTokens { index: *index, tokens });
                }
            }
            let sum = self.sum_of_shares();
            // With them, its last total is only the last prompt's.
            let output = |usage: Option<Usage>| usage?.output_tokens;
            let total = total.filter(|_| self.prompts == 1 || output(total) >= output(sum));
            let is_whole = are_of_prompts || self.shares.len() >= self.expected();
            partial |= total.is_none() && sum.is_some() && !is_whole;
            let one_prompt = self.latest.filter(|_| self.prompts == 1);
            total.or(sum).or(one_prompt.map(|usage| Usage::of(usage.input_tokens, None)))
        } else {
            total.or(self.shares.first().map(|(_, usage)| *usage))
        };
        if let Some(usage) = usage {
            facts.tell(Fact::Usage(usage));
        }
        if partial {
            facts.tell(Fact::UsageIsPartial);
        }
    }

    /// Settles, and then tells the fact that ends the request.
    pub fn close(&mut self, last: Fact, facts: &mut dyn Facts) {
        self.settle(facts);
        facts.tell(last);
    }

    /// Tells that a sequence finished, or that the request failed if that is what the reason means.
    pub fn finish(&mut self, index: u32, reason: &str, facts: &mut dyn Facts) {
        match Fact::finished(index, reason) {
            failure @ Fact::Failed(_) => self.close(failure, facts),
            finish => facts.tell(finish),
        }
    }

    /// Output is summed over the choices, and input over the prompts.
    fn sum_of_shares(&self) -> Option<Usage> {
        fn sum(counts: impl Iterator<Item = Option<u32>>) -> Option<u32> {
            counts.reduce(|sum, count| Some(sum?.saturating_add(count?)))?
        }
        let choices = || self.shares.iter().map(|(_, usage)| usage);
        let by_prompt = |(index, usage): &(u32, Usage)| (index / self.per_prompt, *usage);
        let prompts: BTreeMap<_, _> = self.shares.iter().map(by_prompt).collect();
        unless_blank(Usage {
            input_tokens: sum(prompts.values().map(|usage| usage.input_tokens)),
            cached_tokens: sum(prompts.values().map(|usage| usage.cached_tokens)),
            output_tokens: sum(choices().map(|usage| usage.output_tokens)),
            reasoning_tokens: sum(choices().map(|usage| usage.reasoning_tokens)),
            unlabelled_reasoning: sum(choices().map(|usage| usage.unlabelled_reasoning)),
        })
    }
}
