//! Books an engine's steps once enough of what follows them is known: how much of each was decoding, whose prefill,
//! a pause, or unknown.

use std::ops::Range;

use super::accountant::{Accountant, JobKind, Span, UnreadPrompts};
use super::events::{BYTES_PER_TOKEN, Followed, Prompt, Requests, Ticket};
use super::placing::{Portion, Slot};
use super::steps::{Step, View};
use super::timeline::{Culprit, Total, Totals};
use super::tuning::*;
use super::window::{Surroundings, Window};
use record::{Batch, PromptWork, QueueFor};

/// More unbooked steps than this are booked, whatever may still come.
const MOST_STEPS: usize = 1024;

/// One step of a window, with the prompts that were read in it.
struct Entry<'a> {
    window: &'a Window,
    slot: &'a Slot,
    portions: &'a [Portion],
    /// The claims whose prefill it ended.
    ends: Range<usize>,
    /// For each claim of the window.
    work: &'a [PromptTime],
}

/// What a prompt added to the steps that were booked before this window, and to all of its steps.
#[derive(Clone, Copy)]
struct PromptTime {
    earlier_ms: f64,
    all_ms: f64,
}

impl<Tag: Clone + PartialEq> Accountant<Tag> {
    pub fn advance(&mut self, around: &Surroundings, requests: &mut Requests<Tag>) {
        let strays =
            around.unplaced(requests).filter(|(_, it, is_ours)| !is_ours && !it.asked.streams);
        self.latest_stray =
            strays.map(|(_, it, _)| it.waits_since()).fold(self.latest_stray, f64::max);
        self.unread = around.unread_until.map(|arrived_by| {
            let known = self.unread.filter(|it| it.arrived_by == arrived_by);
            let later = self
                .jobs
                .iter()
                .filter(|job| job.kind != JobKind::Again && job.asked >= arrived_by);
            let prefilled_by = later
                .map(|job| job.output)
                .fold(known.map_or(f64::MAX, |it| it.prefilled_by), f64::min);
            UnreadPrompts { arrived_by, prefilled_by }
        });
        let is_idle = self.steps.load.streams < 0.5;
        self.steps.cut(if is_idle { around.wanted_until } else { around.overdue_until });
        let steps = &self.steps.ended;
        let forced = steps.partition_point(|step| step.from < around.overdue_until);
        let forced = forced.max(if steps.len() > MOST_STEPS { MOST_STEPS / 2 } else { 0 });
        // The latest step may still get first tokens, and a step is judged by those that follow it.
        let is_old =
            |step: &Step| around.now - step.to > if is_idle { self.step_ms } else { LOOKAHEAD_MS };
        let ripe = steps.partition_point(is_old).max(steps.len().saturating_sub(NEARBY_STEPS));
        if ripe.max(forced) > 0 {
            self.book_steps(ripe, forced, around, requests);
        }
        // A first token can come so late after its step that the step has been booked.
        let booked = self.timeline.booked_until();
        for job in self.jobs.extract_if(.., |job| job.output <= booked).collect::<Vec<_>>() {
            self.end_prefill(job, booked, None, around, requests);
        }
        self.settle_spans(around, requests);
    }

    /// Books the first `ripe` steps as far as they are decided, and the first `forced` ones in any case.
    fn book_steps(
        &mut self,
        ripe: usize,
        forced: usize,
        around: &Surroundings,
        requests: &mut Requests<Tag>,
    ) {
        let Some(window) = &self.window(forced > 0, around, requests) else { return };
        let count = ripe.min(window.decided).max(forced);
        let portions = if count > 0 { window.portions(&self.known.curves) } else { return };
        let earlier = window.jobs.iter().map(|job| requests[job.ticket].prefill.work_ms);
        let mut work: Vec<_> =
            earlier.map(|earlier_ms| PromptTime { earlier_ms, all_ms: earlier_ms }).collect();
        portions.iter().for_each(|portion| work[portion.claim].all_ms += portion.ms);
        for (number, slot) in window.slots[..count].iter().enumerate() {
            let pieces_before =
                |step: usize| portions.partition_point(|portion| portion.step < step);
            let claims_before =
                |step: usize| window.claims.partition_point(|it| it.last_step < step);
            let portions = &portions[pieces_before(number)..pieces_before(number + 1)];
            let ends = claims_before(number)..claims_before(number + 1);
            if !self.book(
                &Entry { window, slot, portions, ends, work: &work },
                number < forced,
                around,
                requests,
            ) {
                break;
            }
        }
    }

    /// Returns false if the step has to wait, since a prompt that has shown nothing yet may account for it.
    fn book(
        &mut self,
        entry: &Entry,
        must: bool,
        around: &Surroundings,
        requests: &mut Requests<Tag>,
    ) -> bool {
        let Entry { window, slot, portions, ref ends, .. } = *entry;
        let Slot { step, step_ms, round_ms, .. } = *slot;
        let leaves = |(_, _, span): &(f64, Ticket, Span)| matches!(span, Span::Run { .. });
        if self.spans.iter().take_while(|(end, ..)| *end <= step.from + step_ms / 2.0).any(leaves) {
            self.steps_since_departure = 0.0;
        }
        let prefill: f64 = portions.iter().map(|portion| portion.ms).sum();
        let has_prompts = !portions.is_empty() || !ends.is_empty();
        let (mut left_as, left) = self.left_over(slot, prefill, has_prompts);
        let unplaced = around.unplaced(requests).take_while(|_| left > PAUSE_STEPS * step_ms);
        let has_room = |place: usize| place == 0 && self.steps_since_departure <= PLANNED_STEPS;
        let suspects = unplaced
            .enumerate()
            .filter(|(place, (_, it, _))| self.may_have_read(it, slot, left, has_room(*place)));
        for (_, (_, suspect, _)) in suspects {
            if !must && suspect.awaits_output() {
                return false;
            }
            left_as = Total::Unknown;
        }
        self.steps.ended.pop_front();
        (self.round_ms, self.step_ms) = (round_ms, step_ms);
        let is_whole_round = step.rounds > 0.0
            || self.steps.ended.front().is_some_and(|next| next.is_whole != step.is_whole);
        self.round_so_far =
            if is_whole_round { 0.0 } else { self.round_so_far + step.length() - prefill - left };

        // The prompts were read at the end of the time, in as many steps as they needed.
        let prompt_steps =
            if has_prompts { (prefill + step_ms).min(step.length() - left) } else { 0.0 };
        let (plain, prompts_from) = (step.length() - left - prompt_steps, step.to - prompt_steps);
        // A prompt that we could not read may have filled this step, which keeps others out as a lack of room does.
        let is_crowded_out = self.may_have_unread(&step) && slot.excess - prefill > SLOW * step_ms;
        let (overdue, limits) = (self.overdue(entry, plain, prompts_from), &mut self.known.limits);
        limits.note(step.load, step.length());
        // Room that has just come free takes a step or two to fill, which says nothing about the limit.
        let is_telling = self.steps_since_departure > PLANNED_STEPS;
        let lacking = overdue
            .filter(|_| !is_crowded_out)
            .and_then(|tokens| limits.lacking(step.load.batch, tokens, is_telling));
        let is_kept_out = lacking.is_some() && limits.are_believed(step.load.waiting);
        let may_hide_prompt =
            (overdue.is_some() && !is_kept_out && !self.known.is_elsewhere.holds())
                || self.may_have_strays(&step);
        let mut before = self.decoding(slot, plain, lacking);
        let mut reading = self.decoding(slot, (prompt_steps - prefill).max(0.0), None);
        (before[left_as], reading[Total::Prefill], reading[Total::PromptSteps]) =
            (left, prefill, prompt_steps);
        if !around.is_sorted {
            (before[Total::Unsorted], reading[Total::Unsorted]) = (plain + left, prompt_steps);
        }
        if has_prompts && prompts_from > step.from + 1e-6 {
            self.timeline.push(prompts_from, std::mem::take(&mut before));
        }
        self.timeline.push(step.to, before.plus(reading, 1.0));
        self.steps_since_departure += plain / step_ms;
        self.note_saturation(slot, prefill, is_kept_out);

        let work = self.book_prompts(entry, prompts_from, requests);
        let is_half_read = window
            .jobs
            .get(ends.end)
            .is_some_and(|job| requests[job.ticket].prefill.began.is_some());
        self.learn(slot, work, prefill, left, is_half_read, may_hide_prompt);
        for job in window.jobs[ends.clone()].iter().filter(|job| job.kind != JobKind::Unfinished) {
            self.end_prefill(*job, step.to, Some(slot), around, requests);
        }
        self.settle_spans(around, requests);
        true
    }

    /// Whether a request whose prefill has not been found can account for so many `ms` of a step.
    fn may_have_read(&self, request: &Followed<Tag>, slot: &Slot, ms: f64, has_room: bool) -> bool {
        let (asked, work) = (request.waits_since(), self.work_in(slot, request.asked.prompt));
        // A prompt that the engine has been passing over is let in only when another request leaves and it `has_room`.
        let wait = self.timeline.between(asked, slot.step.from);
        let passed_over = wait[Total::Decoding] + wait[Total::Prefill] - wait[Total::PromptSteps];
        let is_due = match request.asked.streams {
            true => {
                has_room
                    || passed_over <= ROOM_STEPS * slot.step_ms + TOKENIZING * work.miss.min(ms)
            }
            false => request.first_in_line_at.max(asked) > slot.step.from - LONGEST_WAIT_MS,
        };
        let is_open = request.ended_at.is_none_or(|ended| ended > slot.step.from);
        is_open && is_due && slot.began_after(asked) && work.most > ms
    }

    /// The tokens of the first prompt in line, if it should have been let into the last step of so much `plain` time,
    /// which ends at `until`.
    fn overdue(&self, entry: &Entry, plain: f64, until: f64) -> Option<f64> {
        let Slot { step, step_ms, .. } = *entry.slot;
        let next =
            entry.window.jobs[entry.ends.end..].iter().find(|job| job.kind != JobKind::Unseen);
        let is_overdue = |(asked, prompt): &(f64, Prompt)| {
            let needed = PLANNED_STEPS * step_ms
                + TOKENIZING * self.work_in(entry.slot, *prompt).miss.min(LONGEST_WAIT_MS);
            *asked < until - plain.min(step_ms) - needed
        };
        let waiting =
            next.map(|job| (job.asked, job.prompt)).into_iter().chain(entry.window.first_waiting);
        let (_, prompt) = waiting
            .filter(|_| plain > step_ms / 2.0 && step.view != View::Blind)
            .find(is_overdue)?;
        Some(prompt.size / BYTES_PER_TOKEN)
    }

    /// Gives each prompt its portion of a step, whose prompts were read `from` this instant. Returns all their work.
    fn book_prompts(
        &mut self,
        entry: &Entry,
        from: f64,
        requests: &mut Requests<Tag>,
    ) -> PromptWork {
        let step = entry.slot.step;
        let others = (step.load.waiting - 1.0).max(0.0) + step.load.batch.sequences;
        let portions =
            entry.portions.iter().map(|portion| (portion.claim, portion.ms, portion.share));
        let mut work = PromptWork { prompts: entry.ends.len() as f64, ..PromptWork::default() };
        let mut read_before = 0.0;
        for (claim, ms, share) in portions.chain(entry.ends.clone().map(|claim| (claim, 0.0, 0.0)))
        {
            let (job, PromptTime { earlier_ms, all_ms }) =
                (entry.window.jobs[claim], entry.work[claim]);
            let request = &mut requests[job.ticket];
            if request.prefill.began.is_none() {
                let queued =
                    read_before * share_ahead(entry.slot, job.asked, work.tokens, read_before);
                request.prefill.began = Some((from + queued).max(job.asked));
            }
            request.prefill.follows_departure |= self.steps_since_departure <= ROOM_STEPS;
            let [tokens, shared] = [job.prompt.size - job.prompt.shared, job.prompt.shared]
                .map(|it| it / BYTES_PER_TOKEN);
            let [share, done] = if all_ms > 0.0 {
                [share * (1.0 - earlier_ms / all_ms), request.prefill.work_ms / all_ms]
            } else {
                [1.0, 0.0]
            };
            if share > 0.0 {
                work.add((share * tokens).max(1.0), shared + done * tokens);
            }
            read_before += ms;
            request.prefill.work_ms += ms;
            request.account.delay_caused_ms += ms * others;
            if ms > 0.0 {
                self.prefills.push(Culprit::of(job.ticket, request), from, step.to, ms);
            }
            self.vet_prompt(entry.slot, job, all_ms);
        }
        work
    }

    /// What neither decoding nor prefill explains. Less than a round is taken for jitter.
    fn left_over(&self, slot: &Slot, prefill: f64, has_prompts: bool) -> (Total, f64) {
        let Slot { step, step_ms, round_ms, excess } = *slot;
        let (left, least) = match step.view {
            View::Blind => {
                return (
                    Total::Unknown,
                    if has_prompts { excess - prefill } else { step.length() },
                );
            }
            View::InStep => (excess - prefill, round_ms),
            // No step nearby says how long this one should have taken, and the curve has seen no such batch.
            View::InTurns if self.known.curves.is_beyond(step.load.batch.sequences / 2.0) => {
                (0.0, 0.0)
            }
            View::InTurns => {
                let over =
                    self.round_so_far + step.length() - prefill - round_ms * step.rounds.max(1.0);
                (over.min(excess - prefill), round_ms.min(round_ms / 4.0 + STALL_ROUNDS * step_ms))
            }
        };
        let is_pause = left > PAUSE_STEPS * round_ms
            && step.load.streams > 1.5
            && !step.is_late
            && !self.may_have_strays(&step)
            && step.rounds < STALL_ROUNDS;
        (
            if is_pause { Total::Pause } else { Total::Unknown },
            if left > least { left } else { 0.0 },
        )
    }

    /// Divides `ms` of decoding among the sequences, as the curves would.
    fn decoding(&self, slot: &Slot, ms: f64, lacking: Option<QueueFor>) -> Totals {
        let (load, mut totals) = (slot.step.load, Totals::default());
        let Batch { sequences, context } = load.batch;
        (totals[Total::Decoding], totals[Total::Alone], totals[Total::Rounds]) =
            (ms, ms, ms / slot.round_ms);
        if let Some(model) = &self.known.curves.model {
            let mut rounds = ms / model.decode_ms(load.batch).max(1e-3);
            // If a batch beyond any so far is slower than modelled, its size is the reason.
            if self.known.curves.is_beyond(sequences) {
                rounds = rounds.min(ms / slot.round_ms);
            }
            totals[Total::Alone] = rounds * model.decode.at(1.0);
            totals[Total::PerToken] = rounds * model.context_token_ns / 1e6;
            let shared = ms - totals[Total::Alone] - totals[Total::PerToken] * context;
            totals[Total::PerSequence] = shared.max(0.0) / sequences.max(1.0);
        }
        match lacking {
            Some(QueueFor::Slots) => {
                (totals[Total::OutOfSlots], totals[Total::HeldPerSequence]) =
                    (ms, ms / sequences.max(1.0))
            }
            Some(_) => {
                (totals[Total::OutOfMemory], totals[Total::HeldPerToken]) =
                    (ms, ms / context.max(1.0))
            }
            None => {}
        }
        let running = (sequences - 1.0).max(0.0);
        let waiting = if self.known.limits.are_believed(load.waiting) { load.waiting } else { 0.0 };
        totals[Total::HarmPerSequence] =
            totals[Total::PerSequence] * running + totals[Total::HeldPerSequence] * waiting;
        totals[Total::HarmPerToken] =
            totals[Total::PerToken] * running + totals[Total::HeldPerToken] * waiting;
        totals
    }
}

/// While SGLang reads prompts no stream gets a chunk, so what looks like one step may be several. A prompt that was `asked`
/// at this time had others ahead of it in that step, which had so many `tokens` and took `ms`. This returns the share of
/// their time that it spent in the queue, before its own first step began.
fn share_ahead(slot: &Slot, asked: f64, tokens: f64, ms: f64) -> f64 {
    let full_steps = if slot.step.is_one_step() { 0.0 } else { (tokens / USUAL_BUDGET).floor() };
    // A step is planned before it begins, so one must have ended since the prompt came.
    let came_late = !slot.began_after(asked) || slot.step.view == View::InTurns;
    let beyond_last_step = if came_late { 1.0 - SHARED_STEPS * slot.step_ms / ms } else { 0.0 };
    (full_steps * USUAL_BUDGET / tokens.max(1.0)).max(beyond_last_step)
}
