//! Explains the wait for a first token where other GPUs read the prompts.
//!
//! Their steps cannot be seen. But they too work in order, so a prompt had them from its arrival or from the end of the
//! prefill before its own, whichever was later. Until then it queued for them. Afterwards it may queue a second time, for
//! room on the decoding engine, whose books explain that wait as they do any other.

use super::books::Books;
use super::curves::Row;
use super::events::Followed;
use super::knowledge::{Knowledge, work_of};
use super::streams::Job;
use super::timeline::{Culprit, PrefillLog, Total, Totals};
use super::tuning::*;
use record::{Ledger, Part, PromptWork, QueueFor};

#[derive(Default)]
pub struct Elsewhere<Tag> {
    pub prefills: PrefillLog<Tag>,
    /// When the latest prefill ended.
    free_at: f64,
    /// The prompts whose cost has yet to be learnt.
    row: Row,
}

/// A request's time from its arrival until its prefill `ended`.
pub struct Wait {
    pub job: Job,
    pub ended: f64,
    /// The prompts that had arrived by then, and still wait.
    pub others: Vec<Job>,
    /// What the decoding engine did meanwhile, and what its steps take.
    pub decoder: Totals,
    pub step_ms: f64,
}

impl<Tag: Clone + PartialEq> Elsewhere<Tag> {
    /// When a prompt was ready for the decoding engine. That is `at` its first token, unless its prefill should have
    /// ended well before, and the engine has since been mostly at a limit, or paused.
    pub fn ready_at(&self, job: Job, at: f64, books: &Books<Tag>, known: &Knowledge) -> f64 {
        let modelled = modelled_ms(job, known);
        let due = job.asked.max(self.free_at).min(at) + modelled;
        let is_late = at - due > 2.0 * PROMPT_ERROR * modelled + ROOM_STEPS * books.step_ms;
        let since = books.timeline.between(due, at);
        let full_ms = since[Total::OutOfSlots] + since[Total::OutOfMemory];
        if is_late && 2.0 * full_ms + since[Total::Pause] >= since.plain_ms() { due } else { at }
    }

    /// Learns what a prompt costs. Prompts that overlap may be batched or overtake each other, so only their sum is known,
    /// and they share a row.
    fn learn(&mut self, Wait { job, ended, others, .. }: &Wait, known: &mut Knowledge) {
        let (tokens, shared) = (job.prompt.tokens(), job.prompt.shared_tokens());
        let served = (ended - job.asked.max(self.free_at)).max(0.0);
        let mut work = PromptWork { prompts: 1.0, ..PromptWork::default() };
        work.add((tokens - shared).max(1.0), shared);
        self.row.add_prefill(work, 0.0);
        (self.row.ms, self.row.prefill_ms) = (self.row.ms + served, self.row.ms + served);
        known.waits.check(tokens, served, false);
        if job.prompt.has_more || others.is_empty() || self.row.prompts() >= ROW_STEPS {
            let row = std::mem::take(&mut self.row);
            if !job.prompt.has_more && row.ms > 0.0 {
                known.waits.learn(row);
            }
        }
    }

    /// Learns from a wait, and settles it if prompts are surely read elsewhere.
    pub fn note(&mut self, wait: &Wait, request: &mut Followed<Tag>, known: &mut Knowledge) {
        let was_kept_out = request.account.was_kept_out();
        if !was_kept_out {
            self.learn(wait, known);
        }
        if known.reads_prompts_elsewhere() {
            self.settle(wait, request, known);
        }
        // The modelled cost includes the hand-over to the decoding engine, during which the prefill GPUs are already free.
        // For prompts that were kept out, the hand-overs would add up to a queue that is not there.
        let handover = if was_kept_out { PLANNED_STEPS * wait.step_ms } else { 0.0 };
        self.free_at = self.free_at.max(wait.ended - handover);
    }

    fn settle(&mut self, wait: &Wait, request: &mut Followed<Tag>, known: &Knowledge) {
        let &Wait { job, ended, ref others, decoder, step_ms } = wait;
        let (most, account) =
            (work_of(&known.waits, job.prompt, 0.0, step_ms).most, &mut request.account);
        // A quick first token can be taken for part of a step that ended before its request came.
        let waited = (ended - job.asked).max(0.0);
        let least = modelled_ms(job, known);
        let served = (ended - self.free_at).max(least).min(waited);
        // If it overtook prompts, those had a part of that time. Any beyond what it can have cost has no known cause.
        let overtaken = others.iter().filter(|it| it.asked < job.asked);
        let theirs =
            overtaken.map(|it| modelled_ms(*it, known)).sum::<f64>().min(served - least).max(0.0);
        let (own, queued) = ((served - theirs).min(most), waited - served + theirs);

        if !account.was_kept_out() {
            (account.ledger, account.unshown_ms) = (Ledger::default(), 0.0);
            (account.culprits, account.queued_for) = (Vec::new(), None);
        }
        for (culprit, ms) in self.prefills.between(job.asked, ended) {
            account.charge(&culprit.tag, ms);
        }
        // A large engine whose slots are all taken lets prompts in as steadily as busy prefill GPUs send them.
        let may_be_slots = others.len() as f64 > SEVERAL
            && 2.0 * decoder[Total::OutOfSlots] > decoder.plain_ms() - PLANNED_STEPS * step_ms;
        if queued > account.ledger[Part::Queue] && !may_be_slots {
            account.queued_for = Some(QueueFor::Prefill);
        }
        account.ledger[Part::OwnPrefill] += own;
        account.ledger[Part::Queue] += queued;
        (account.prefill_steps_ms, account.prefill_range) = (Some(own), None);
        account.prefill_work_ms = 0.0;
        // Its record may be written before the others have had their first tokens, so it is charged for them now.
        account.delay_caused_ms = others.iter().map(|it| (ended - it.asked).min(own)).sum();
        self.prefills.push(Culprit::of(job.ticket, request), ended - own, ended, own);
    }
}

/// What the prefill GPUs should take for a prompt. Zero until that has been learnt.
fn modelled_ms(Job { prompt, .. }: Job, known: &Knowledge) -> f64 {
    let model = known.waits.model.as_ref();
    model.and_then(|it| it.prompt_ms(prompt.tokens(), prompt.shared_tokens(), 0.0)).unwrap_or(0.0)
}
