//! Settles each part of a request's life against its engine's timeline: its wait, its prefill, its decoding, and its
//! long gaps.

use super::account::{PrefillRange, Stall};
use super::accountant::{Accountant, Gap, Job, JobKind, Span, load_of};
use super::curves::Row;
use super::events::{BYTES_PER_TOKEN, Followed, Requests, Ticket};
use super::placing::Slot;
use super::steps::View;
use super::timeline::{Culprit, Total, Totals};
use super::tuning::*;
use super::window::{Surroundings, work_of};
use record::{ByCause, Cause, Ledger, Part, PromptWork, QueueFor};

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

impl<Tag: Clone + PartialEq> Accountant<Tag> {
    /// The step that ended a prefill, `at` this instant, has been booked.
    pub fn end_prefill(
        &mut self,
        job: Job,
        at: f64,
        slot: Option<&Slot>,
        around: &Surroundings,
        requests: &mut Requests<Tag>,
    ) {
        let request = &mut requests[job.ticket];
        let listed =
            self.jobs.iter().position(|it| it.ticket == job.ticket && it.asked == job.asked);
        // A job that came too late for its step is no longer listed, and one that streams nothing never was.
        request.unsettled -= u32::from(
            listed.map(|position| self.jobs.remove(position)).is_some() || slot.is_none(),
        );
        if job.kind == JobKind::Again {
            return;
        }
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
        let sequences = slot.map_or(0.0, |slot| slot.step.load.batch.sequences);
        let work = work_of(&self.known.curves, job.prompt, sequences, self.step_ms);
        let is_modelled = self.known.curves.knows_prefill();
        let is_timed =
            job.kind == JobKind::Seen && !job.prompt.has_more && steps[Total::Unknown] == 0.0;
        if job.kind == JobKind::Seen && !job.prompt.has_more {
            let paused = self.timeline.between(began - self.step_ms, at)[Total::Pause] > 0.0;
            self.known.curves.check(job.prompt.size / BYTES_PER_TOKEN, prefill.work_ms, paused);
        }
        let beside =
            slot.map_or(0.0, |slot| slot.excess - prefill.work_ms).max(ledger[Part::OthersPrefill]);
        let doubt = LIKE_NEXT_STEP * work.hit + PROMPT_ERROR * beside + self.step_ms;
        account.met_full_cache =
            slot.is_some_and(|slot| self.known.limits.is_short_of_memory(slot.step.load.batch));
        account.prefill_range = (is_modelled && is_timed && work.miss < work.most)
            .then_some(PrefillRange { hit: work.hit, miss: work.miss, doubt });
        let was_seen_by_streams =
            job.kind == JobKind::Seen && slot.is_some_and(|slot| slot.step.view != View::Blind);
        let unexplained = self.settle_wait(
            request,
            began,
            prefill.work_ms,
            (job.kind == JobKind::Seen).then_some(prefill.follows_departure),
        );
        if was_seen_by_streams && around.is_sorted {
            self.known
                .is_elsewhere
                .note(unexplained > MOST_OVER_MODEL * prefill.work_ms.min(work.miss));
        }
        if job.kind == JobKind::Seen
            && request.account.queued_for.is_none_or(|it| it == QueueFor::Prefill)
        {
            self.settle_prefill_elsewhere(job, at, around, requests);
        }
        let request = &mut requests[job.ticket];
        self.last_first_token = at;
        self.charge_prompts(request, job.asked, at);
        request.prefilled_at = Some(at);
        self.holders.enter(
            request.tag.clone(),
            request.serial,
            load_of(request).batch,
            self.timeline.at(at),
        );
        let is_here = *request.engine.get_or_insert(self.id) == self.id;
        if let Some(ended) = request.ended_at.filter(|_| is_here && request.first_chunk.is_none()) {
            self.leave(job.ticket, request, ended);
        }
    }

    /// Books the time until its prefill began, or until it gave up. Returns the part that nothing explains.
    pub fn settle_wait(
        &mut self,
        request: &mut Followed<Tag>,
        until: f64,
        work_ms: f64,
        follows_departure: Option<bool>,
    ) -> f64 {
        let readings = [request.waits_since(), until].map(|at| self.timeline.at(at));
        let (wait, account) = (readings[1].plus(readings[0], -1.0), &mut request.account);
        let behind_prompts = wait[Total::PromptSteps];
        let plain = wait[Total::Decoding] + wait[Total::Prefill] - behind_prompts;
        let overdue = (plain - PLANNED_STEPS * self.step_ms).max(0.0);
        let tokenizing = overdue.min(TOKENIZING * work_ms);
        let kept_out = overdue - tokenizing;
        let (slots, memory) = (wait[Total::OutOfSlots], wait[Total::OutOfMemory]);
        let was_at_limit = kept_out > 0.0 && slots + memory > kept_out / 2.0;
        let limits = &mut self.known.limits;
        if let Some(follows_departure) = follows_departure.filter(|_| kept_out > self.step_ms) {
            limits.follow_departures.note(follows_departure && was_at_limit);
        }
        let is_for_room = was_at_limit && limits.are_believed(self.steps.load.waiting);
        let unexplained = if is_for_room { 0.0 } else { kept_out };
        account.ledger[Part::Queue] += behind_prompts + plain - unexplained + wait[Total::Pause];
        // Whatever the engine was doing in the time that is unknown, this request had no room in it.
        account.ledger[Part::Queue] += if is_for_room { wait[Total::Unknown] } else { 0.0 };
        account.unshown_ms += unexplained;
        account.unsorted_ms += wait[Total::Unsorted];
        // An engine that had steps to spare was not held up by its prompts, however much of the time those took.
        if is_for_room && kept_out > SPARE_STEPS * behind_prompts {
            account.queued_for =
                Some(if memory > slots { QueueFor::Memory } else { QueueFor::Slots });
            limits.reached = account.queued_for;
            for (holder, ms) in self.holders.shares(readings[0], readings[1]) {
                account.charge(holder, ms);
            }
        } else if 2.0 * (behind_prompts + tokenizing) > account.ledger[Part::Queue] + unexplained {
            account.queued_for = Some(QueueFor::Prefill);
        }
        unexplained
    }

    /// Where other GPUs read the prompts, their steps cannot be seen. But they too work in order, so a prompt had them
    /// from its arrival or the first token before its own, whichever was later. The rest of its wait was a queue.
    fn settle_prefill_elsewhere(
        &mut self,
        job: Job,
        at: f64,
        around: &Surroundings,
        requests: &mut Requests<Tag>,
    ) {
        if !self.known.is_elsewhere.holds() {
            return;
        }
        let served = at - job.asked.max(self.last_first_token).min(at);
        let [tokens, shared] =
            [job.prompt.size, job.prompt.shared].map(|bytes| bytes / BYTES_PER_TOKEN);
        let work = work_of(&self.known.waits, job.prompt, 0.0, self.step_ms);
        let (mut row, mut prompt) =
            (Row::default(), PromptWork { prompts: 1.0, ..PromptWork::default() });
        prompt.add((tokens - shared).max(1.0), shared);
        row.add_prefill(prompt, 0.0);
        (row.ms, row.prefill_ms) = (served, served);
        if served > 0.0 && !job.prompt.has_more {
            self.known.waits.check(tokens, served, false);
            self.known.waits.learn(row);
        }
        if !self.known.reads_prompts_elsewhere() {
            return;
        }
        let is_modelled = self.known.waits.knows_prefill();
        let own = served.max(if is_modelled { work.hit } else { 0.0 }).min(at - job.asked);
        // Its record may be written before those behind it have had their first tokens.
        let waiting = around
            .unplaced(requests)
            .filter(|(_, it, _)| it.awaits_output())
            .map(|(_, it, _)| it.waits_since());
        let behind: Vec<_> = waiting.chain(self.jobs.iter().map(|it| it.asked)).collect();
        let account = &mut requests[job.ticket].account;
        (account.ledger, account.unshown_ms, account.prefill_range) =
            (Ledger::default(), 0.0, None);
        (account.ledger[Part::OwnPrefill], account.ledger[Part::Queue]) =
            (own, at - job.asked - own);
        (account.prefill_steps_ms, account.queued_for) = (Some(own), Some(QueueFor::Prefill));
        for (culprit, ms) in self.prefills_elsewhere.between(job.asked, at) {
            account.charge(&culprit.tag, ms);
        }
        account.delay_caused_ms +=
            behind.iter().map(|asked| (at - asked).clamp(0.0, own)).sum::<f64>();
        self.prefills_elsewhere.push(
            Culprit::of(job.ticket, &requests[job.ticket]),
            at - own,
            at,
            own,
        );
    }

    pub fn charge_prompts(&self, request: &mut Followed<Tag>, from: f64, to: f64) {
        for (culprit, ms) in
            self.prefills.between(from, to).filter(|(it, _)| it.serial != request.serial)
        {
            request.account.charge(&culprit.tag, ms);
        }
    }

    pub fn settle_spans(&mut self, around: &Surroundings, requests: &mut Requests<Tag>) {
        let booked = self.timeline.booked_until();
        while let Some((end, ticket, span)) = self.spans.pop_front_if(|(end, ..)| *end <= booked) {
            requests[ticket].unsettled -= 1;
            match span {
                Span::Run { from } => self.settle_run(&mut requests[ticket], from, end),
                Span::Gap(gap) => self.settle_gap(ticket, gap, end, around.is_sorted, requests),
            }
        }
    }

    fn settle_run(&mut self, request: &mut Followed<Tag>, from: Option<f64>, to: f64) {
        self.steps_since_departure = 0.0;
        self.holders.leave(request.serial, to, self.timeline.at(to));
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
        Self::add_work(request, totals, 1.0);
        self.charge_prompts(request, from, to);
    }

    fn add_work(request: &mut Followed<Tag>, totals: Totals, times: f64) {
        let (context, times) =
            (request.context() - request.tokens / 2.0, times * request.sequences());
        let account = &mut request.account;
        account.decode_work_ms +=
            times * (totals[Total::PerSequence] + context * totals[Total::PerToken]);
        account.delay_caused_ms +=
            times * (totals[Total::HarmPerSequence] + context * totals[Total::HarmPerToken]);
        account.rounds += times.signum() * totals[Total::Rounds];
    }

    fn settle_gap(
        &mut self,
        ticket: Ticket,
        gap: Gap,
        end: f64,
        is_sorted: bool,
        requests: &mut Requests<Tag>,
    ) {
        let request = &mut requests[ticket];
        let to = (end - gap.doubt_ms).max(gap.from);
        let totals = self.timeline.between(gap.from, to);
        let mut lost = ByCause {
            prefill: totals[Total::Prefill],
            pause: totals[Total::Pause],
            alone: 0.0,
            unknown: totals[Total::Unknown],
        };
        if gap.misses_rounds {
            let again = std::mem::take(&mut request.prefill);
            // Streams that stop and go on together, with no second prefill, were more likely on another rank.
            let is_understood =
                !gap.is_shared || gap.is_made_up || again.work_ms > self.step_ms / 2.0;
            let back = again
                .began
                .filter(|_| again.work_ms > 0.0)
                .unwrap_or(end - self.round_ms)
                .max(gap.from);
            let missed = self.timeline.between(gap.from, back);
            // It was put aside only while others flowed. What it did once the engine was idle is unknown.
            let idle_ms = missed[Total::Unknown];
            let ms = (back.min(to) - gap.from - idle_ms + again.work_ms).clamp(0.0, to - gap.from);
            lost = ByCause {
                prefill: (self.timeline.between(back, to)[Total::Prefill] - again.work_ms).max(0.0),
                unknown: idle_ms.min(to - gap.from - ms),
                ..ByCause::default()
            };
            *lost.of(if is_understood { Cause::Alone } else { Cause::Unknown }) += ms;
            if !gap.is_made_up {
                Self::add_work(request, missed, -1.0);
                let (ledger, account) =
                    (ledger_of(missed, request.context()), &mut request.account);
                account.ledger.add(&ledger.map(|ms| -ms));
                account.ledger[Part::OthersPrefill] -= again.work_ms;
                account.ledger[Part::PutAside] += again.work_ms;
                account.prefill_work_ms += again.work_ms;
                account.missed_gaps += 1;
                if is_understood {
                    let all = account.missed.get_or_insert_default();
                    all.ledger.add(&ledger);
                    (all.ms, all.rounds) = (
                        all.ms + back - gap.from - idle_ms,
                        all.rounds + (gap.rounds[1] - gap.rounds[0]) as f64,
                    );
                    // Output that is only held back is not followed by a second prefill.
                    if again.work_ms > 0.0 {
                        self.known.limits.note_preemption();
                    }
                }
            }
        }
        if to - gap.from < STALL_ROUNDS * self.round_ms {
            return;
        }
        let (cause, ms) = lost
            .each()
            .into_iter()
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .unwrap_or((Cause::Unknown, 0.0));
        let cause = if is_sorted && 2.0 * ms > to - gap.from { cause } else { Cause::Unknown };
        let serial = request.serial;
        let prompts = self
            .prefills
            .between(gap.from, to)
            .filter(|(it, _)| cause == Cause::Prefill && it.serial != serial);
        let by = prompts.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(culprit, _)| culprit);
        request.account.add_stall(
            Stall {
                from: gap.from,
                to,
                lost_ms: lost.total(),
                cause,
                by: by.map(|it| it.tag.clone()),
            },
            lost,
        );
        if let Some(culprit) =
            by.and_then(|by| requests.get_mut(by.ticket).filter(|it| it.serial == by.serial))
        {
            culprit.account.stalled_others_ms += lost.prefill;
        }
    }
}
