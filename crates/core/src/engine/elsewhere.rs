//! Explains the wait for a first token where other GPUs read the prompts.
//!
//! Their steps cannot be seen. But they too work in order, so a prompt had them from its arrival or from the first token
//! before its own, whichever was later. The rest of its wait was a queue.

use super::curves::Row;
use super::events::Followed;
use super::knowledge::{Knowledge, work_of};
use super::streams::Job;
use super::timeline::{Culprit, PrefillLog};
use record::{Ledger, Part, PromptWork, QueueFor};

#[derive(Default)]
pub struct Elsewhere<Tag> {
    pub prefills: PrefillLog<Tag>,
    pub last_first_token: f64,
}

impl<Tag: Clone + PartialEq> Elsewhere<Tag> {
    /// Learns from a first token that came `at` this instant. Divides the wait for it, if the prefill surely was elsewhere.
    pub fn divide_wait(
        &self,
        job: Job,
        at: f64,
        step_ms: f64,
        known: &mut Knowledge,
    ) -> Option<Ledger> {
        // A quick first token can be taken for part of a step that ended before its request came.
        let waited = (at - job.asked).max(0.0);
        let served = at - job.asked.max(self.last_first_token).min(at);
        let modelled = work_of(&known.waits, job.prompt, 0.0, step_ms).hit;
        if served > 0.0 && !job.prompt.has_more {
            let (tokens, shared) = (job.prompt.tokens(), job.prompt.shared_tokens());
            let (mut row, mut work) =
                (Row::default(), PromptWork { prompts: 1.0, ..PromptWork::default() });
            work.add((tokens - shared).max(1.0), shared);
            row.add_prefill(work, 0.0);
            (row.ms, row.prefill_ms) = (served, served);
            known.waits.check(tokens, served, false);
            known.waits.learn(row);
        }
        let least = if known.waits.knows_prefill() { modelled } else { 0.0 };
        let (mut wait, own) = (Ledger::default(), served.max(least).min(waited));
        (wait[Part::OwnPrefill], wait[Part::Queue]) = (own, waited - own);
        known.reads_prompts_elsewhere().then_some(wait)
    }

    /// Replaces what the engine's own steps made of the wait. `behind` are the arrivals of the prompts that still wait,
    /// since this record may be written before they have had their first tokens.
    pub fn settle(
        &mut self,
        job: Job,
        request: &mut Followed<Tag>,
        at: f64,
        wait: Ledger,
        behind: &[f64],
    ) {
        let (account, own) = (&mut request.account, wait[Part::OwnPrefill]);
        (account.ledger, account.unshown_ms, account.prefill_range) = (wait, 0.0, None);
        (account.prefill_steps_ms, account.queued_for) = (Some(own), Some(QueueFor::Prefill));
        account.culprits.clear();
        for (culprit, ms) in self.prefills.between(job.asked, at) {
            account.charge(&culprit.tag, ms);
        }
        account.prefill_work_ms = 0.0;
        account.delay_caused_ms =
            behind.iter().map(|asked| (at - asked).clamp(0.0, own)).sum::<f64>();
        self.prefills.push(Culprit::of(job.ticket, request), at - own, at, own);
    }
}
