//! Works out whose tokens a usage object counts: one sequence's, or the whole request's.
//!
//! OpenAI states one total at the end. vLLM and SGLang can add a running total per choice.
//! llama.cpp and TGI state each choice's own usage when it finishes, and no total. Which of these
//! a reply is doing can show as late as its end, so the ledger is settled then.

use std::collections::{BTreeMap, BTreeSet};

use crate::dialect::json::{Raw, members};
use crate::dialect::{Fact, Facts, Tokens, Usage};

members! {
    struct Stated<'a> {
        prompt_tokens: Raw<'a>,
        completion_tokens: Raw<'a>,
        reasoning_tokens: Raw<'a>,
        prompt_tokens_details: Option<Details<'a>>,
        completion_tokens_details: Option<Details<'a>>,
    }
}

members! {
    struct Details<'a> { cached_tokens: Raw<'a>, reasoning_tokens: Raw<'a> }
}

members! {
    struct Timings<'a> { cache_n: Raw<'a>, prompt_n: Raw<'a>, predicted_n: Raw<'a> }
}

members! {
    struct Growing<'a> { completion_tokens: Raw<'a>, total_tokens: Raw<'a> }
}

/// The two figures of a running usage that change with each token: the output's, and the sum.
pub fn growing(usage: Raw) -> [Raw; 2] {
    let growing: Growing = usage.object().unwrap_or_default();
    [growing.completion_tokens, growing.total_tokens]
}

pub fn read(usage: Raw) -> Option<Usage> {
    let stated: Stated = usage.object()?;
    let reasoning = stated.completion_tokens_details.unwrap_or_default().reasoning_tokens;
    Usage {
        input_tokens: stated.prompt_tokens.count(),
        output_tokens: stated.completion_tokens.count(),
        cached_tokens: stated.prompt_tokens_details.unwrap_or_default().cached_tokens.count(),
        reasoning_tokens: reasoning.count().or(stated.reasoning_tokens.count()),
    }
    .unless_blank()
}

/// llama.cpp's `timings` hold a choice's counts even when usage was not asked for.
pub fn read_timings(timings: Raw) -> Option<Usage> {
    let timings: Timings = timings.object()?;
    let cached_tokens = timings.cache_n.count();
    // Builds that do not say how much was cached give no prompt size.
    let input =
        timings.prompt_n.count().zip(cached_tokens).map(|(new, old)| new.saturating_add(old));
    Usage { cached_tokens, ..Usage::of(input, timings.predicted_n.count()) }.unless_blank()
}

#[derive(Default)]
pub struct Ledger {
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
    /// Usage that came with or right after a choice's finish.
    shares: Vec<(u32, Usage)>,
    total: Option<Usage>,
    total_is_partial: bool,
    latest: Option<Usage>,
}

impl Ledger {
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
        !self.is_finished(index) && (self.keeps_running_totals || !is_placeholder)
    }

    pub fn is_finished(&self, index: u32) -> bool {
        self.finished.contains(&index)
    }

    /// Notes a choice and the usage beside it. Returns that choice's running total, if it is one.
    pub fn choice(&mut self, index: u32, usage: Option<Usage>, finishes: bool) -> Tokens {
        self.saw_several |= index > 0;
        self.latest = usage.or(self.latest);
        let output = usage.and_then(|usage| usage.output_tokens).filter(|count| *count > 0);
        if finishes && self.finished.len() < crate::dialect::LARGEST_BATCH {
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
        self.latest = Some(usage);
        let just_finished = self.awaiting_usage[1].take().or(self.awaiting_usage[0]);
        match just_finished.filter(|_| choices <= 1 && !self.keeps_running_totals) {
            Some(index) => self.add_share(index, usage),
            None => {
                // llama.cpp's non-streamed reply has every choice, but the usage of only one.
                self.total_is_partial = choices > 1 && self.counts_per_choice;
                self.total = Some(usage);
            }
        }
    }

    fn add_share(&mut self, index: u32, usage: Usage) {
        // Bounds the list, whatever the server repeats.
        if self.shares.len() < self.expected().max(self.finished.len()) {
            self.shares.push((index, usage));
        }
    }

    /// Output that arrives after a count makes that count out of date.
    pub fn uncounted_output(&mut self) {
        for usage in [&mut self.latest, &mut self.total].into_iter().flatten() {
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
        let usage = if !self.has_several() {
            self.latest
        } else if self.counts_per_choice || self.keeps_running_totals || self.shares.len() > 1 {
            for (index, share) in self.shares.iter().filter(|_| !self.indexes_repeat) {
                if let Some(tokens) = share.output_tokens {
                    facts.tell(Fact::SequenceTokens { index: *index, tokens });
                }
            }
            let sum = self.sum_of_shares();
            partial |= self.total.is_none() && sum.is_some() && self.shares.len() < self.expected();
            let one_prompt = self.latest.filter(|_| self.prompts == 1);
            self.total.or(sum).or(one_prompt.map(|usage| Usage::of(usage.input_tokens, None)))
        } else {
            self.total.or(self.shares.first().map(|(_, usage)| *usage))
        };
        if let Some(usage) = usage {
            facts.tell(Fact::Usage(usage));
        }
        if partial {
            facts.tell(Fact::UsageIsPartial);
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
        Usage {
            input_tokens: sum(prompts.values().map(|usage| usage.input_tokens)),
            cached_tokens: sum(prompts.values().map(|usage| usage.cached_tokens)),
            output_tokens: sum(choices().map(|usage| usage.output_tokens)),
            reasoning_tokens: sum(choices().map(|usage| usage.reasoning_tokens)),
        }
        .unless_blank()
    }
}
