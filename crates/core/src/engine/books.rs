//! What an engine did in the steps that have been booked, and what each part of a request's life comes to in them: its
//! wait, its prefill, its decoding, and its long gaps.

use std::ops::Range;

use super::account::{PrefillRange, Stall};
use super::curves::Curves;
use super::division::Division;
use super::events::{Followed, Requests, Ticket};
use super::knowledge::{Knowledge, work_of};
use super::placing::TimedStep;
use super::queue::{Holders, Limits};
use super::steps::View;
use super::streams::{Gap, Job, JobKind, load_of};
use super::timeline::{Culprit, PrefillLog, Timeline, Total, Totals};
use super::tuning::*;
use super::window::Entry;
use record::{ByCause, Cause, Ledger, Part, PromptWork, QueueFor};

pub struct Books<Tag> {
    pub timeline: Timeline,
    prefills: PrefillLog<Tag>,
    holders: Holders<Tag>,
    /// What the latest round and step took to decode.
    pub round_ms: f64,
    pub step_ms: f64,
    /// When a request last left, which made room for another.
    pub last_departure: Option<f64>,
}

impl<Tag: Clone + Default + PartialEq> Books<Tag> {
    pub fn starting_at(since: f64) -> Self {
        let (timeline, (prefills, holders)) = (Timeline::starting_at(since), Default::default());
        Self { timeline, prefills, holders, round_ms: 0.0, step_ms: 0.0, last_departure: None }
    }

    pub fn forget_before(&mut self, instant: f64) {
        self.timeline.forget_before(instant);
        self.prefills.forget_before(instant);
        self.holders.forget_before(instant);
    }

    pub fn add_step(
        &mut self,
        timed: &TimedStep,
        division: &Division,
        [mut before, reading]: [Totals; 2],
    ) {
        let prompts_from = timed.step.to - division.prompt_steps;
        if division.prompt_steps > 0.0 && prompts_from > timed.step.from + 1e-6 {
            self.timeline.push(prompts_from, std::mem::take(&mut before));
        }
        self.timeline.push(timed.step.to, before.plus(reading, 1.0));
        (self.round_ms, self.step_ms) = (timed.round_ms, timed.step_ms);
    }

    /// Whether the engine has made at most so many `steps` without prompts since a request left.
    pub fn follows_departure(&self, steps: f64) -> bool {
        let since = |at| self.timeline.between(at, self.timeline.booked_until());
        self.last_departure.is_some_and(|at| since(at).plain_ms() <= steps * self.step_ms)
    }

    /// Gives each prompt its portion of a step. Returns all their work.
    pub fn add_prompts(
        &mut self,
        entry: &Entry,
        division: &Division,
        known: &Knowledge,
        requests: &mut Requests<Tag>,
    ) -> PromptWork {
        let step = entry.timed.step;
        let from = step.to - division.prompt_steps;
        let is_timed = step.view == View::InStep && !division.may_hide_prompt;
        let others = (step.load.waiting - 1.0).max(0.0) + step.load.batch.sequences;
        let portions = entry.portions.iter().map(|portion| (portion.claim, portion.ms));
        let mut work = PromptWork { prompts: entry.ends.len() as f64, ..PromptWork::default() };
        let mut read_before = 0.0;
        for (number, ms) in portions.chain(entry.ends.clone().map(|number| (number, 0.0))) {
            let (job, whole_ms) = (entry.window.jobs[number], entry.window.whole_ms[number]);
            let request = &mut requests[job.ticket];
            let queued =
                read_before * share_ahead(entry.timed, job.asked, work.tokens, read_before);
            request.prefill.began.get_or_insert((from + queued).max(job.asked));
            request.prefill.follows_departure |= self.follows_departure(ROOM_STEPS);
            request.prefill.exceeds_model |= entry.window.claims[number].exceeds_model && is_timed;
            // A prompt's new tokens are divided among its steps as its time is.
            let shared = if known.caching.is_off { 0.0 } else { job.prompt.shared_tokens() };
            let tokens_in = |ms: f64| (job.prompt.tokens() - shared) * ms / whole_ms;
            if ms > 0.0 {
                work.add(tokens_in(ms).max(1.0), shared + tokens_in(request.prefill.work_ms));
                self.prefills.push(Culprit::of(job.ticket, request), from, step.to, ms);
            } else if whole_ms == 0.0 {
                work.add((job.prompt.tokens() - shared).max(1.0), shared);
            }
            read_before += ms;
            request.prefill.work_ms += ms;
            request.account.delay_caused_ms += ms * others;
        }
        work
    }

    /// Settles a request up to `at`, the end of the last booked step, which ended its prefill. `timed` is that step, unless
    /// the first token came after it had been booked.
    pub fn settle_prefill(
        &mut self,
        job: Job,
        request: &mut Followed<Tag>,
        at: f64,
        timed: Option<&TimedStep>,
        waiting: f64,
        known: &mut Knowledge,
    ) {
        let prefill = std::mem::take(&mut request.prefill);
        let began = prefill.began.unwrap_or(at).clamp(job.asked.min(at), at);
        let steps = self.timeline.between(began, at);
        let mut ledger = ledger_of(steps, request.context());
        ledger.shift(prefill.work_ms, &[Part::OthersPrefill], Part::OwnPrefill);
        ledger.shift(f64::MAX, &[Part::OwnDecode], Part::OwnPrefill);
        let account = &mut request.account;
        account.ledger.add(&ledger);
        account.unsorted_ms += steps[Total::Unsorted];
        (account.prefill_work_ms, account.prefill_steps_ms) = (prefill.work_ms, Some(at - began));

        let batch = timed.map(|timed| timed.step.load.batch).unwrap_or_default();
        let work = work_of(&known.curves, job.prompt, batch.sequences, self.step_ms);
        account.met_full_cache = known.limits.is_short_of_memory(batch);
        if !job.prompt.has_more && !job.was_not_found(prefill.work_ms, self.step_ms, known) {
            let paused = self.timeline.between(began - self.step_ms, at)[Total::Pause] > 0.0;
            known.curves.check(
                job.prompt.tokens(),
                prefill.work_ms,
                prefill.exceeds_model || paused,
            );
        }
        if !job.prompt.has_more && job.kind == JobKind::Seen {
            let beside = timed
                .map_or(0.0, |timed| timed.excess - prefill.work_ms)
                .max(ledger[Part::OthersPrefill]);
            let doubt = LIKE_NEXT_STEP * work.hit + PROMPT_ERROR * beside + self.step_ms;
            let is_timed = known.curves.knows_prefill()
                && steps[Total::Unknown] == 0.0
                && work.miss < work.most;
            account.prefill_range =
                is_timed.then_some(PrefillRange { hit: work.hit, miss: work.miss, doubt });
        }
        let is_clear = job.kind == JobKind::Seen && prefill.work_ms > self.step_ms;
        if is_clear && known.caching.note(job.prompt, prefill.work_ms) {
            known.curves = Curves::default();
        }
        let follows_departure = (job.kind == JobKind::Seen).then_some(prefill.follows_departure);
        self.settle_wait(request, job.asked..began, follows_departure, waiting, &mut known.limits);
        self.holders.enter(request.tag.clone(), request.serial, load_of(request).batch, at);
    }

    /// Settles the time until its prefill began, or until it gave up. So many requests are `waiting` by now.
    pub fn settle_wait(
        &self,
        request: &mut Followed<Tag>,
        Range { start: from, end: until }: Range<f64>,
        follows_departure: Option<bool>,
        waiting: f64,
        limits: &mut Limits,
    ) {
        let (wait, account) = (self.timeline.between(from, until), &mut request.account);
        let behind_prompts = wait[Total::PromptSteps];
        let plain = wait.plain_ms();
        let overdue = (plain - PLANNED_STEPS * self.step_ms).max(0.0);
        let tokenizing = overdue.min(TOKENIZING * account.prefill_work_ms);
        let kept_out = overdue - tokenizing;
        let (slots, memory) = (wait[Total::OutOfSlots], wait[Total::OutOfMemory]);
        let was_at_limit = kept_out > 0.0 && slots + memory > kept_out / 2.0;
        if let Some(follows_departure) = follows_departure.filter(|_| kept_out > self.step_ms) {
            limits.follow_departures.note(follows_departure && was_at_limit);
        }
        let is_for_room = was_at_limit && limits.are_believed(waiting);
        let unexplained = if is_for_room { 0.0 } else { kept_out };
        account.ledger[Part::Queue] += behind_prompts + plain - unexplained + wait[Total::Pause];
        // Whatever the engine was doing in the time that is unknown, this request had no room in it.
        account.ledger[Part::Queue] += if is_for_room { wait[Total::Unknown] } else { 0.0 };
        account.unshown_ms += unexplained;
        account.unsorted_ms += wait[Total::Unsorted];
        let whole = account.ledger[Part::Queue] + unexplained;
        // An engine that had steps to spare was not held up by its prompts, however much of the time those took.
        if is_for_room && kept_out > SPARE_STEPS * behind_prompts {
            let lacking = if memory > slots { QueueFor::Memory } else { QueueFor::Slots };
            account.queued_for = Some(lacking);
            limits.note_reached(lacking);
            for (holder, share) in self.holders.shares(from..until, lacking) {
                account.charge(holder, share * (slots + memory));
            }
        } else if 2.0 * (behind_prompts + tokenizing) > whole {
            account.queued_for = Some(QueueFor::Prefill);
        }
        if 2.0 * wait[Total::Pause] > whole {
            account.queued_for = Some(QueueFor::Pause);
        }
    }

    pub fn charge_prompts(&self, request: &mut Followed<Tag>, from: f64, to: f64) {
        for (culprit, ms) in
            self.prefills.between(from, to).filter(|(it, _)| it.serial != request.serial)
        {
            request.account.charge(&culprit.tag, ms);
        }
    }

    pub fn settle_run(&mut self, request: &mut Followed<Tag>, from: Option<f64>, to: f64) {
        self.last_departure = Some(to);
        self.holders.leave(request.serial, to);
        let Some(from) = from.or(request.prefilled_at) else { return };
        let context = request.context() - request.tokens / 2.0;
        let totals = self.timeline.between(from, to);
        let mut ledger = ledger_of(totals, context);
        // Decoding before its first chunk was its own only if it turns out to have had hidden tokens.
        let shown = request.first_chunk.unwrap_or(to).min(to);
        let unshown = ledger_of(self.timeline.between(from, shown), context)[Part::OwnDecode];
        let account = &mut request.account;
        if request.asked.streams && unshown > self.step_ms {
            ledger[Part::OwnDecode] -= unshown;
            account.unshown_ms += unshown;
        }
        // The token that ends a reply is often not shown.
        ledger[Part::OwnDecode] +=
            request.ended_at.map_or(0.0, |ended| (ended - to).clamp(0.0, 2.0 * self.round_ms));
        account.ledger.add(&ledger);
        account.unsorted_ms += totals[Total::Unsorted];
        add_work(request, totals, 1.0);
        self.charge_prompts(request, from, to);
    }

    /// Settles a stream's long gap, which ended at `end`. Returns whether it showed that the engine preempts.
    pub fn settle_gap(
        &self,
        ticket: Ticket,
        gap: Gap,
        end: f64,
        is_sorted: bool,
        requests: &mut Requests<Tag>,
    ) -> bool {
        let request = &mut requests[ticket];
        let to = (end - gap.doubt_ms).max(gap.from);
        let (lost, was_preempted) = if gap.misses_rounds {
            self.settle_absence(request, gap, to, end)
        } else {
            let totals = self.timeline.between(gap.from, to);
            let [prefill, pause, unknown] =
                [Total::Prefill, Total::Pause, Total::Unknown].map(|it| totals[it]);
            (ByCause { prefill, pause, unknown, alone: 0.0 }, false)
        };
        if to - gap.from < STALL_ROUNDS * self.round_ms {
            return was_preempted;
        }
        let main = lost.each().into_iter().find(|(_, ms)| is_sorted && 2.0 * ms > to - gap.from);
        let cause = main.map_or(Cause::Unknown, |(cause, _)| cause);
        let prompts = self.prefills.between(gap.from, to);
        let others =
            prompts.filter(|(it, _)| cause == Cause::Prefill && it.serial != request.serial);
        let others: Vec<_> = others.collect();
        let by = others.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(it, _)| it.tag.clone());
        request
            .account
            .add_stall(Stall { from: gap.from, to, lost_ms: lost.total(), cause, by }, lost);
        // The stall names the prompt that had most of it, but each is charged only its own share.
        let all_ms: f64 = others.iter().map(|(_, ms)| ms).sum();
        for (by, ms) in others {
            if let Some(culprit) = requests.get_mut(by.ticket).filter(|it| it.serial == by.serial) {
                culprit.account.stalled_others_ms += lost.prefill * ms / all_ms;
            }
        }
        was_preempted
    }

    /// A gap in which the engine went on without this stream. Returns what the gap lost, and whether the stream's context
    /// was read a second time. That shows preemption, since it does not happen to output that was only held back.
    fn settle_absence(
        &self,
        request: &mut Followed<Tag>,
        gap: Gap,
        to: f64,
        end: f64,
    ) -> (ByCause, bool) {
        let again = std::mem::take(&mut request.prefill);
        // Streams that stop and go on together were more likely on another rank than preempted.
        let is_understood = !gap.is_shared || gap.was_held_back;
        let back = again
            .began
            .filter(|_| again.work_ms > 0.0)
            .unwrap_or(end - self.round_ms)
            .max(gap.from);
        let missed = self.timeline.between(gap.from, back);
        // It was put aside only while others flowed. What it did once the engine was idle is unknown.
        let idle_ms = missed[Total::Unknown];
        let ms = (back.min(to) - gap.from - idle_ms + again.work_ms).clamp(0.0, to - gap.from);
        let prefill = (self.timeline.between(back, to)[Total::Prefill] - again.work_ms).max(0.0);
        let mut lost =
            ByCause { prefill, unknown: idle_ms.min(to - gap.from - ms), ..ByCause::default() };
        *lost.of(if is_understood { Cause::Alone } else { Cause::Unknown }) += ms;
        if gap.was_held_back {
            return (lost, false);
        }
        // Its run is settled as if it had been in every step, so the steps that it missed are taken off here.
        add_work(request, missed, -1.0);
        let (ledger, account) = (ledger_of(missed, request.context()), &mut request.account);
        account.ledger.add(&ledger.map(|ms| -ms));
        account.ledger[Part::OthersPrefill] -= again.work_ms;
        account.ledger[Part::PutAside] += again.work_ms;
        account.prefill_work_ms += again.work_ms;
        account.missed_gaps += 1;
        if is_understood {
            let all = account.missed.get_or_insert_default();
            all.ledger.add(&ledger);
            all.ms += back - gap.from - idle_ms;
            all.rounds += (gap.rounds[1] - gap.rounds[0]) as f64;
        }
        (lost, is_understood && again.work_ms > 0.0)
    }
}

/// The parts of a time in which a request with so many tokens of `context` was in its engine's batch.
fn ledger_of(totals: Totals, context: f64) -> Ledger {
    let mut ledger = Ledger::default();
    ledger[Part::OwnDecode] =
        (totals[Total::Alone] + totals[Total::PerToken] * context).min(totals[Total::Decoding]);
    ledger[Part::OthersDecode] = totals[Total::Decoding] - ledger[Part::OwnDecode];
    ledger[Part::OthersPrefill] = totals[Total::Prefill];
    ledger[Part::Pause] = totals[Total::Pause];
    ledger
}

/// Adds what a request cost its engine and the others in so much decoding, or takes it off if `times` is -1.
fn add_work<Tag>(request: &mut Followed<Tag>, totals: Totals, times: f64) {
    let (context, times) = (request.context() - request.tokens / 2.0, times * request.sequences());
    let account = &mut request.account;
    account.decode_work_ms +=
        times * (totals[Total::PerSequence] + context * totals[Total::PerToken]);
    account.delay_caused_ms +=
        times * (totals[Total::HarmPerSequence] + context * totals[Total::HarmPerToken]);
    account.rounds += times.signum() * totals[Total::Rounds];
}

/// While SGLang reads prompts no stream gets a chunk, so what looks like one step may be several. A prompt that was `asked`
/// at this time had others ahead of it in that step, which had so many `tokens` and took `ms`. This returns the share of
/// their time that it spent in the queue, before its own first step began.
fn share_ahead(timed: &TimedStep, asked: f64, tokens: f64, ms: f64) -> f64 {
    let full_steps = if timed.step.is_one_step() { 0.0 } else { (tokens / USUAL_BUDGET).floor() };
    // A step is planned before it begins, so one must have ended since the prompt came.
    let came_late = !timed.began_after(asked) || timed.step.view == View::InTurns;
    let beyond_last_step = if came_late { 1.0 - SHARED_STEPS * timed.step_ms / ms } else { 0.0 };
    (full_steps * USUAL_BUDGET / tokens.max(1.0)).max(beyond_last_step)
}
