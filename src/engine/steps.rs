//! The engine's steps, as they show on the wire.

use std::collections::VecDeque;
use std::time::Duration;

use smallvec::SmallVec;

use super::events::Key;
use crate::base::clock::Stamp;
use crate::record::Cause;

/// Settled steps that a gap may still reach back to.
const KEPT_SLOW_STEPS: usize = 256;

/// A prompt that the engine has worked on, or that waits for it to.
#[derive(Clone, Copy)]
pub struct Prompt {
    pub key: Key,
    pub asked: Stamp,
    pub bytes: u32,
    /// A stream that was put aside is prefilled again when it resumes.
    pub is_repeat: bool,
    pub scheduled: Option<Stamp>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Verdict {
    pub cause: Cause,
    pub by: Option<Key>,
}

impl Verdict {
    pub const UNKNOWN: Self = Self { cause: Cause::Unknown, by: None };
}

pub struct Step {
    pub start: Stamp,
    pub end: Stamp,
    pub is_slow: bool,
    /// Running streams got tokens at its end. Otherwise it was prefill alone, perhaps of many steps.
    pub has_decoded: bool,
    /// How many streams were running.
    pub witnesses: usize,
    /// The size of a request that came just before it, and whose prefill would not show.
    pub unseen_bytes: Option<u32>,
    /// Likewise of a waiting stream. Its first token may be held back, as a tool call's is.
    pub newcomer_bytes: Option<u32>,
    /// The prompts that it completed.
    pub prompts: SmallVec<[Prompt; 1]>,
    pub verdict: Verdict,
}

impl Step {
    pub fn length(&self) -> Duration {
        self.end.since(self.start)
    }
}

#[derive(Default)]
pub struct Steps {
    /// Those whose verdicts may still change, oldest first.
    pub open: Vec<Step>,
    settled: VecDeque<Step>,
    pub settled_until: Stamp,
    pub last_end: Stamp,
    /// How many have decoded, and when the latest of them ended.
    pub decoded: u64,
    pub last_decoded: Stamp,
}

impl Steps {
    pub fn push(&mut self, step: Step) {
        self.last_end = step.end;
        self.open.push(step);
    }

    /// Makes the oldest `count` open steps final, and lends their prompts.
    pub fn settle(&mut self, count: usize, mut each: impl FnMut(&Prompt)) {
        for step in self.open.drain(..count) {
            step.prompts.iter().for_each(&mut each);
            self.settled_until = step.end;
            if step.is_slow {
                self.settled.push_back(step);
            }
        }
        self.settled.drain(..self.settled.len().saturating_sub(KEPT_SLOW_STEPS));
    }

    /// The slow steps in a span, each with how much of the span it covers.
    pub fn slow_within(&self, from: Stamp, to: Stamp) -> impl Iterator<Item = (Verdict, Duration)> {
        let newest_first = self.open.iter().rev().chain(self.settled.iter().rev());
        let within = newest_first
            .take_while(move |step| step.end > from)
            .filter(move |step| step.is_slow && step.start < to);
        within.map(move |step| (step.verdict, step.end.min(to).since(step.start.max(from))))
    }
}
