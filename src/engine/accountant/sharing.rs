//! Says whose prompts the prefill of a round was spent on.

use super::reading::{Reading, Run, Share, first_output, shows_its_prefill};
use super::waiting::Waiter;
use super::{Engine, Requests, Setting};
use crate::engine::events::{Fate, Prompt};
use crate::engine::prefill::{Claim, Footing, share_out};
use crate::engine::rounds::Round;

impl<Tag: Clone + PartialEq> Engine<Tag> {
    /// An opening event is the engine's first output only if it ends a step, and the prompt's work can be seen before it.
    pub(super) fn doubt_openings(
        &self,
        round: &Round,
        closes: f64,
        excess: f64,
        step_ms: f64,
        requests: &mut Requests<Tag>,
    ) {
        for waiter in &self.waiters {
            let request = &mut requests[waiter.ticket];
            if let Some(opened) = request.opened.filter(|opened| *opened <= closes) {
                let expected = self.costs.work(request.prompt, step_ms).expected;
                let seen = waiter.given + excess.min(opened - round.from);
                let ends_step = opened >= round.to - step_ms / 3.0 || excess > step_ms / 2.0;
                let share = if self.costs.knows_prefill() { 0.4 } else { 0.1 };
                request.opened =
                    Some(opened).filter(|_| ends_step && seen + step_ms > share * expected);
            }
        }
    }

    pub(super) fn shares(
        &self,
        round: &Reading,
        excess: f64,
        run: &Run,
        setting: Setting,
        requests: &Requests<Tag>,
    ) -> Vec<Share> {
        let output_of = |it: &Waiter<Tag>| first_output(&requests[it.ticket], round.step_ms);
        let prompt_of =
            |it: &Waiter<Tag>| requests[it.ticket].best_prompt(self.costs.bytes_per_token);
        let work = |prompt: Prompt| self.costs.work(prompt, round.round_ms);
        let next_round = self
            .waiters
            .iter()
            .filter_map(output_of)
            .filter(|at| *at > round.closes)
            .reduce(f64::min)
            .and_then(|at| run.at(at));
        let in_next = |it: &&Waiter<Tag>| {
            next_round.is_some()
                && output_of(it).filter(|at| *at > round.closes).and_then(|at| run.at(at))
                    == next_round
        };
        let head = self.waiters.iter().position(|it| in_next(&it));
        let last_completing =
            self.waiters.iter().rposition(|it| output_of(it).is_some_and(|at| at <= round.closes));
        let mut is_budget_spent = false;
        let (mut shares, mut claims) = (Vec::new(), Vec::new());
        let mut claim = |ticket, output: Option<f64>, claim: Claim| {
            let until =
                output.filter(|at| *at < round.to - round.step_ms / 3.0).unwrap_or(round.to);
            let is_named = setting.is_sorted
                && (setting.is_only
                    || requests[ticket].engine.or(requests[ticket].suspected_on)
                        == Some(setting.id));
            shares.push(Share {
                ticket,
                ms: 0.0,
                until,
                completes: output.is_some(),
                is_firm: claim.footing == Footing::Firm,
                is_named,
            });
            claims.push(claim);
        };
        // A stream that was put aside has its context worked on again, ahead of any new prompt.
        for runner in self.runners.iter().filter(|_| round.is_slow) {
            let is_near = |at: f64| at <= round.closes || run.at(at).is_some();
            if runner
                .returns_at(&requests[runner.ticket], round.from, self.gate.is_short_of_memory())
                .is_some_and(is_near)
            {
                let again = work(runner.as_prompt());
                claim(
                    runner.ticket,
                    None,
                    Claim {
                        footing: Footing::Possible,
                        expected: again.expected,
                        most: again.most,
                    },
                );
            }
        }
        // Prompts are taken in order, so one that is not taken keeps out all after it.
        let mut is_reached = round.is_slow;
        let mut output_before = f64::MAX;
        let mut claims_so_far = 0.0;
        for (position, waiter) in
            self.waiters.iter().enumerate().take_while(|(_, it)| it.asked < round.closes)
        {
            let request = &requests[waiter.ticket];
            let output = output_of(waiter);
            let completes = output.filter(|at| *at <= round.closes);
            let was_there = waiter.asked < round.to - round.step_ms * 0.7
                && request.ended_at() > round.from - round.round_ms;
            // Only a long prompt takes several steps. Without this, jitter would begin a short one early.
            let is_long = || {
                work(Prompt { shared: 0.0, ..request.prompt }).expected > 0.7 * round.step_ms
                    && (last_completing.is_some()
                        || setting.takes_turns
                        || self.costs.may_fill_a_step(request.prompt))
                    || request.prompt.has_more
            };
            // A step that begins a long prompt is as full as those that go on with it.
            let fills_step = || {
                last_completing.is_some()
                    || next_round.is_some_and(|(until, _)| excess > 0.35 * run.full_step(until))
            };
            let is_next = Some(position) == head
                && was_there
                && (waiter.has_begun || (round.is_slow && is_long() && fills_step()));
            let is_unseen = !shows_its_prefill(request, round.step_ms);
            let is_in_run = match output {
                Some(at) => {
                    run.at(at).is_some()
                        && (is_long() || (in_next(&waiter) && claims_so_far > 0.0))
                        && fills_step()
                }
                None => run.is_open && is_long(),
            };
            let is_possible = was_there
                && round.is_slow
                && (waiter.has_begun || (is_reached && (is_unseen || is_in_run)));
            let is_elsewhere =
                request.engine.is_none() && request.suspected_on.is_some_and(|id| id != setting.id);
            if is_elsewhere
                || request.fate() == Some(Fate::Refused)
                || !(completes.is_some() || is_next || is_possible)
            {
                is_reached &= is_unseen || !setting.is_only;
                continue;
            }
            let later = next_round.filter(|_| is_next).map(|(_, later)| {
                (
                    later,
                    self.waiters
                        .iter()
                        .filter(in_next)
                        .skip(1)
                        .map(|it| work(prompt_of(it)).expected)
                        .sum::<f64>(),
                )
            });
            let mut own = work(prompt_of(waiter));
            // One that has taken far longer than it should was not cached after all.
            if waiter.given + later.map_or(0.0, |(all, beside)| all - 1.3 * beside)
                > 2.0 * own.expected + 2.0 * round.step_ms
            {
                own = work(Prompt { shared: 0.0, ..prompt_of(waiter) });
            }
            let (mut expected, mut most) = (own.expected - waiter.given, own.most - waiter.given);
            let is_overtaken = is_unseen && setting.is_only && last_completing > Some(position);
            // It can have had only the part of the round that it was there for.
            if waiter.asked > round.from + round.round_ms {
                most = most.min(round.to - waiter.asked);
            }
            let mut footing = if completes.is_some() || is_next || is_overtaken {
                Footing::Firm
            } else if waiter.has_begun || (!is_budget_spent && (is_unseen || output.is_none())) {
                Footing::Possible
            } else {
                Footing::Unlikely
            };
            if let Some(at) = completes {
                // If it has had all that was expected and is only now done, its last piece is as likely large as small.
                expected = if expected > 0.0 {
                    expected.max(0.05 * own.expected)
                } else {
                    waiter.last_share / 2.0
                };
                most = most.max(expected + round.step_ms).min(at - waiter.asked.max(round.from));
                // It came when an earlier prompt's work was under way, and ended with that.
                if waiter.asked > round.from + round.round_ms
                    && (at - output_before).abs() < round.step_ms / 3.0
                {
                    footing = Footing::Possible;
                    expected *= f64::from(u8::from(self.costs.knows_prefill()));
                }
                output_before = at;
            } else if let Some((later, beside)) = later {
                let is_modelled = self.costs.knows_prefill();
                let before: f64 = claims_so_far + expected + beside;
                // Until the costs are known, only what all these took together says what a byte takes.
                let scale = if is_modelled {
                    1.0
                } else {
                    (excess + later.max(0.0)).max(1e-3) / before.max(1e-3)
                };
                let later = (later - beside * scale).max(0.0);
                (expected, most) = (expected - later / scale, most - later);
                if waiter.has_begun {
                    expected = expected.max(waiter.last_share / 2.0);
                } else if waiter.asked > round.from + round.step_ms && expected < 0.3 * own.expected
                {
                    // It came during the round, and what follows is enough to account for it.
                    footing = Footing::Unlikely;
                }
            }
            claims_so_far += expected.max(0.0);
            is_budget_spent |= is_next && footing == Footing::Firm;
            is_reached &= is_unseen || output.is_some() || !setting.is_only;
            claim(
                waiter.ticket,
                completes,
                Claim { footing, expected: expected.min(most).max(0.0), most: most.max(0.0) },
            );
        }
        for (share, ms) in
            shares.iter_mut().zip(share_out(excess, &claims, self.costs.knows_prefill()))
        {
            share.ms = ms;
        }
        shares
    }
}
