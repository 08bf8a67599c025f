//! Books a round to the requests that have had no output yet: they queue, or their prompt is worked on.

use std::cell::LazyCell;

use super::reading::{Reading, Share, is_held_back, is_seen_waiting};
use super::running::Runner;
use super::{Engine, Requests, Setting};
use crate::engine::account::{Account, Culprits};
use crate::engine::events::{Fate, Followed, Prompt, Ticket};
use crate::engine::queue::Holding;
use crate::record::{Part, QueueFor};

/// An engine may have planned its next step already, so a prompt can wait so many rounds with nothing in its way.
const PLANNED_ROUNDS: u32 = 2;
/// The longest that a prompt whose first output cannot be seen is still expected in rounds that are not slow.
const LONGEST_PATIENCE_MS: f64 = 2000.0;

/// The last step of a long prompt takes about so many bare steps, at the usual budgets.
const LAST_STEP: f64 = 6.0;

pub struct Waiter<Tag> {
    pub ticket: Ticket,
    pub asked: f64,
    /// The prefill that is taken to have been its own.
    pub given: f64,
    pub last_share: f64,
    pub has_begun: bool,
    /// The rounds in which it was the first that the engine could have worked on.
    pub rounds_due: u32,
    /// It becomes the request's if this turns out to be the request's engine. A burst of requests waits for
    /// seconds before its first round is booked, so it is made only then.
    account: LazyCell<Box<Account<Tag>>>,
    rounds: u32,
    refusal: Option<Box<Refusal<Tag>>>,
    is_doubtful: bool,
}

/// The time in which the engine could have taken a request and did not.
struct Refusal<Tag> {
    ms: f64,
    by_likely_reason: [f64; QueueFor::ALL.len()],
    /// Who held what it waited for, and since when that is counted.
    holders: Culprits<Tag>,
    since: Holding,
}

impl<Tag: Clone + PartialEq> Waiter<Tag> {
    pub fn new(ticket: Ticket, asked: f64) -> Self {
        Self {
            ticket,
            asked,
            given: 0.0,
            last_share: 0.0,
            has_begun: false,
            rounds_due: 0,
            account: LazyCell::new(Box::default),
            rounds: 0,
            refusal: None,
            is_doubtful: false,
        }
    }

    pub fn charge_holder(&mut self, holder: &Runner<Tag>, tag: &Tag, now: Holding) {
        if let Some(refusal) = &mut self.refusal {
            let held = now.since([refusal.since, holder.holding], holder.context);
            refusal.holders.charge(tag, held);
        }
    }

    fn refused_ms(&self) -> f64 {
        self.refusal.as_ref().map_or(0.0, |refusal| refusal.ms)
    }

    /// Books `ms` in which it was not let in.
    fn refuse(&mut self, ms: f64, reason: Option<QueueFor>, since: Holding) {
        let refusal = self.refusal.get_or_insert_with(|| {
            let (by_likely_reason, holders) = Default::default();
            Box::new(Refusal { ms: 0.0, by_likely_reason, holders, since })
        });
        refusal.ms += ms;
        if let Some(reason) = reason {
            refusal.by_likely_reason[reason as usize] += ms;
        }
    }

    /// Settles the time for which it was not let in. Unless it `is_for_room`, only `ordinary_ms` of that is a queue.
    fn end_refusal(&mut self, is_for_room: bool, ordinary_ms: f64) {
        let Some(refusal) = self.refusal.take() else { return };
        let account = &mut self.account;
        let queued = if is_for_room { refusal.ms } else { refusal.ms.min(ordinary_ms) };
        account.ledger[Part::Queue] += queued;
        account.unshown_ms += refusal.ms - queued;
        if is_for_room {
            let by_reason = account.queued_for.iter_mut().zip(refusal.by_likely_reason);
            by_reason.for_each(|(sum, ms)| *sum += ms);
            account.culprits.add(&refusal.holders);
        }
    }

    /// Books `ms` before its prompt was first worked on, in which it was not kept out.
    fn wait(&mut self, ms: f64, round: &Reading) {
        // What is unexplained may have been its own prefill.
        let lost = if round.leftover.0 == Part::Unknown { round.leftover.1.min(ms) } else { 0.0 };
        self.account.ledger[Part::Queue] += ms - lost;
        if round.prefill_ms > 0.0 {
            self.account.queued_for[QueueFor::Prefill as usize] += ms - lost;
        }
    }

    /// Books a round that worked on its prompt.
    fn work(&mut self, own: Option<&Share>, round: &Reading) {
        let (from, until) = (self.asked.max(round.from), own.map_or(round.to, |own| own.until));
        let near = round.step_ms / 3.0;
        let others = |range: std::ops::Range<f64>| -> f64 {
            let is_other =
                |it: &&Share| it.is_named && it.ticket != self.ticket && range.contains(&it.until);
            round.shares.iter().filter(is_other).map(|it| it.ms).sum()
        };
        let earlier = others(f64::MIN..until - near);
        let beside = others(until - near..until + near);
        let later = others(until + near..f64::MAX);
        let own_ms = own.filter(|own| own.is_named).map_or(0.0, |own| own.ms);
        // If it came during the round, that was several steps, and it shared only the last.
        let shared = if self.asked > round.from + round.round_ms {
            beside.min(LAST_STEP * round.step_ms)
        } else {
            beside
        };
        let begin =
            if self.has_begun { from } else { (until - own_ms - shared - round.step_ms).max(from) };
        self.wait(begin - from, round);

        let [fixed, ..] = round.split;
        let mut left = (until - begin).max(0.0);
        *self.account.prefill_steps_ms.get_or_insert(0.0) += left;
        let ledger = &mut self.account.ledger;
        let [earlier, leftover] =
            [earlier, round.leftover.1].map(|ms| if self.has_begun { ms } else { 0.0 });
        for (part, ms) in [
            (Part::OwnPrefill, own_ms),
            (Part::OthersPrefill, beside + earlier),
            (round.leftover.0, leftover),
        ] {
            ledger[part] += ms.min(left);
            left -= ms.min(left);
        }
        // Alone, its steps would still have had their fixed cost.
        let others_decode =
            left.min(round.round_ms * round.laps) * (1.0 - fixed / round.round_ms).max(0.0);
        ledger[Part::OthersDecode] += others_decode;
        ledger[Part::OwnPrefill] += left - others_decode;
        let after = (round.to - until.max(from)).max(0.0);
        ledger[Part::OthersPrefill] += later.min(after);
        self.account.unshown_ms += after - later.min(after);
        self.account.prefill_work_ms += own_ms;
        self.is_doubtful |= round.leftover.1 > 0.0;
        self.has_begun = true;
    }

    /// What it has gathered goes to the request, beside what the request has been charged as a culprit.
    fn hand_over(mut self, request: &mut Followed<Tag>) {
        let Account { delay_caused_ms, stalled_others_ms, .. } = request.account;
        request.account =
            Account { delay_caused_ms, stalled_others_ms, ..std::mem::take(&mut self.account) };
    }
}

impl<Tag: Clone + PartialEq> Engine<Tag> {
    /// Returns those whose prefill is over, and how many were kept out for want of room. Each share's cost to its
    /// victims is added to `caused`.
    pub(super) fn book_waiting(
        &mut self,
        round: &Reading,
        setting: Setting,
        requests: &mut Requests<Tag>,
        caused: &mut [f64],
    ) -> (Vec<Runner<Tag>>, f64) {
        let share_of =
            |it: &Waiter<Tag>| round.shares.iter().find(|share| share.ticket == it.ticket);
        let shared: f64 = round.shares.iter().map(|share| share.ms).sum();
        let expected =
            |it: &Waiter<Tag>| self.costs.work(requests[it.ticket].prompt, round.round_ms).expected;
        let is_worked = |it: &Waiter<Tag>| {
            let least = |share: &Share| {
                if share.is_firm {
                    0.0
                } else {
                    (0.15 * expected(it)).min((shared / 2.0).max(round.round_ms))
                }
            };
            let is_real = |share: &Share| {
                share.completes || it.given + share.ms > least(share).max(0.1 * round.round_ms)
            };
            it.has_begun || share_of(it).is_some_and(is_real)
        };
        let present = self.waiters.partition_point(|it| it.asked < round.closes);
        let worked: Vec<_> = self.waiters[..present].iter().map(is_worked).collect();
        let each = || self.waiters.iter().zip(&worked);
        let completes = |it: &Waiter<Tag>| share_of(it).is_some_and(|share| share.completes);
        let is_seen = |it: &Waiter<Tag>| is_seen_waiting(&requests[it.ticket], round.step_ms);
        let is_budget_spent = each()
            .any(|(it, worked)| *worked && !completes(it) && (is_seen(it) || round.is_next_slow));
        let is_kept_out = |(it, worked): &(&Waiter<Tag>, &bool)| {
            !**worked && it.rounds >= PLANNED_ROUNDS && is_seen(it)
        };
        let head =
            each().find(is_kept_out).filter(|_| !is_budget_spent && round.batch.sequences > 0.0);
        let kept_out = each().filter(is_kept_out).count();
        let holding = self.gate.holding;
        let head = head.map(|(it, _)| (it.asked, requests[it.ticket].prompt.size));
        let held_ms = round.to - round.from - round.prefill_ms - round.leftover.1;
        let refusal = head.map(|(_, size)| self.gate.refuses(round.batch, size, held_ms));
        let overtaken_before = each()
            .filter(|(it, _)| completes(it) && setting.is_only)
            .map(|(it, _)| it.asked)
            .fold(0.0, f64::max);
        self.has_made_room |= is_budget_spent;

        let mut done = Vec::new();
        for (position, is_worked) in worked.into_iter().enumerate() {
            let waiter = &mut self.waiters[position];
            let request = &requests[waiter.ticket];
            let own = share_of(waiter);
            let from = waiter.asked.max(round.from);
            let is_seen = is_seen_waiting(request, round.step_ms);
            let ms = (request.ended_at().min(round.to) - from).max(0.0);
            let work = || self.costs.work(request.prompt, round.round_ms).expected;
            if is_worked {
                if !waiter.has_begun && waiter.refused_ms() > 0.0 {
                    // The frontend takes its time over a long prompt, too.
                    let ordinary_ms = 3.0 * round.round_ms + 0.15 * work();
                    let is_for_room =
                        waiter.refused_ms() > ordinary_ms && is_seen && self.gate.admits();
                    for holder in self.runners.iter().filter(|_| is_for_room) {
                        waiter.charge_holder(
                            holder,
                            &requests[holder.ticket].tag,
                            self.gate.holding,
                        );
                    }
                    waiter.end_refusal(is_for_room, ordinary_ms);
                }
                waiter.work(own, round);
            } else if !is_seen && round.prefill_ms == 0.0 && waiter.rounds >= PLANNED_ROUNDS {
                waiter.account.unshown_ms += ms;
            } else if let Some(reason) =
                refusal.filter(|_| is_seen && waiter.rounds >= PLANNED_ROUNDS)
            {
                waiter.refuse(ms, reason, holding);
            } else {
                waiter.wait(ms, round);
            }
            // It may be on another engine, where these do not delay it.
            let weight = if setting.is_only || request.engine.is_some() { 1.0 } else { 0.5 };
            for (share, caused) in round
                .shares
                .iter()
                .zip(&mut *caused)
                .filter(|(it, _)| it.is_named && it.ticket != waiter.ticket)
            {
                let felt = share.ms.min(share.ms * ms / (round.to - round.from).max(1e-3));
                waiter.account.culprits.charge(&requests[share.ticket].tag, felt);
                *caused += felt * weight;
            }
            waiter.account.unsorted_ms += if setting.is_sorted { 0.0 } else { ms };
            waiter.last_share = own.map_or(0.0, |own| own.ms);
            waiter.given += waiter.last_share;
            waiter.rounds += 1;

            let is_over = || {
                let patience = (5.0 * round.round_ms + work()).min(LONGEST_PATIENCE_MS);
                let is_overdue = round.to - waiter.asked > patience
                    && head.is_none_or(|(asked, _)| asked > waiter.asked);
                let enough = if self.costs.knows_prefill() {
                    0.5 * work()
                } else {
                    (0.5 * work()).min(2.0 * round.round_ms)
                };
                let has_shown = request.first_chunk.is_some_and(|(at, _)| at <= round.closes);
                has_shown
                    || waiter.asked < overtaken_before
                    || (!round.is_next_slow && (waiter.given > enough || is_overdue))
            };
            if own.is_some_and(|own| own.completes)
                || (!is_seen && request.fate() != Some(Fate::Refused) && is_over())
            {
                done.push((position, is_seen));
            }
        }
        let admitted = self.admit(&done, round, setting, requests);
        (
            admitted,
            if refusal.flatten().is_some() && self.gate.is_believed(kept_out) {
                kept_out as f64
            } else {
                0.0
            },
        )
    }

    /// Makes runners of the waiters at these positions, and learns from the prefills that were seen to end.
    fn admit(
        &mut self,
        done: &[(usize, bool)],
        round: &Reading,
        setting: Setting,
        requests: &mut Requests<Tag>,
    ) -> Vec<Runner<Tag>> {
        let is_runners = |share: &Share| self.runners.iter().any(|it| it.ticket == share.ticket);
        self.lesson.is_spoilt |=
            round.shares.iter().any(|share| !share.is_named || is_runners(share));
        let mut admitted = Vec::new();
        for &(position, is_seen) in done.iter().rev() {
            let mut waiter = self.waiters.remove(position);
            let request = &mut requests[waiter.ticket];
            let prompt = request.best_prompt(self.costs.bytes_per_token);
            self.lesson.is_spoilt |=
                (!is_seen && waiter.given > 0.0) || prompt.has_more || is_held_back(request);
            self.lesson.prompts.extend(is_seen.then_some(prompt));
            if is_seen && !waiter.is_doubtful && !prompt.has_more && self.costs.knows_prefill() {
                let range = [prompt, Prompt { shared: 0.0, ..prompt }];
                let [hit, miss] = range.map(|it| self.costs.work(it, round.round_ms).expected);
                let beside = waiter.account.ledger[Part::OthersPrefill];
                waiter.account.prefill_range_ms = Some(
                    [hit, miss, 0.35 * hit + 0.15 * beside + round.round_ms].map(|ms| ms as f32),
                );
            }
            waiter.end_refusal(false, 0.0);
            admitted.push(Runner::new(waiter.ticket, prompt.size, round.to, self.gate.holding));
            if setting.is_only || request.engine == Some(setting.id) {
                waiter.hand_over(request);
            }
        }
        let has_begun = self.waiters.iter().any(|it| it.has_begun);
        if has_begun || !admitted.is_empty() {
            let mut ends: Vec<_> =
                round.shares.iter().map(|share| (share.until / round.step_ms) as i64).collect();
            ends.dedup();
            self.lesson.steps += ends.len().max(1) as f64;
            self.lesson.ms += round.prefill_ms;
        }
        // Under a load that never lets up there is no such moment, and one prompt in so many hardly matters.
        if !has_begun || self.lesson.prompts.len() > 64 {
            let lesson = std::mem::take(&mut self.lesson);
            if !lesson.is_spoilt && !lesson.prompts.is_empty() {
                self.costs.learn_prefill(
                    round.to,
                    &lesson.prompts,
                    lesson.steps,
                    lesson.ms,
                    round.round_ms,
                );
            }
        }
        admitted
    }

    /// Drops those who are another engine's, or ended by `until` without any output.
    pub(super) fn release_waiters(
        &mut self,
        setting: Setting,
        requests: &mut Requests<Tag>,
        until: f64,
    ) {
        let is_gone = |it: &Waiter<Tag>, requests: &Requests<Tag>| {
            let request = &requests[it.ticket];
            let is_refused = request.fate() == Some(Fate::Refused);
            request.ended_at() <= until
                || is_refused
                || request.engine.is_some_and(|engine| engine != setting.id)
        };
        let count = self.waiters.len();
        let gone: Vec<_> = self.waiters.extract_if(.., |it| is_gone(it, requests)).collect();
        for mut waiter in gone {
            let is_for_room = self.gate.is_believed(count);
            for holder in &self.runners {
                waiter.charge_holder(holder, &requests[holder.ticket].tag, self.gate.holding);
            }
            waiter.end_refusal(is_for_room, 3.0 * self.round_ms);
            self.lesson.is_spoilt |= waiter.has_begun;
            let request = &mut requests[waiter.ticket];
            request.listings -= 1;
            if request.engine.is_none_or(|engine| engine == setting.id)
                && request.fate() != Some(Fate::Refused)
            {
                if !request.streams {
                    self.unseen_until = self.unseen_until.max(request.ended_at());
                }
                if (setting.is_only || request.engine.is_some()) && waiter.rounds > 0 {
                    request.engine = Some(setting.id);
                    waiter.hand_over(request);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `end_refusal` is called when a prefill begins, and again if the request is cut during it.
    #[test]
    fn a_refusal_is_booked_once() {
        let mut waiter = Waiter::<u8>::new(0, 0.0);
        waiter.refuse(300.0, Some(QueueFor::Prefill), Holding::default());
        waiter.end_refusal(true, 0.0);
        waiter.end_refusal(true, 0.0);
        assert_eq!(waiter.account.ledger[Part::Queue], 300.0);
        assert_eq!(waiter.account.queued_for[QueueFor::Prefill as usize], 300.0);
    }
}
