//! Says what a round consisted of: decoding, whose prefill, and what is left.

use super::waiting::Waiter;
use super::{Engine, LONGEST_WAIT_MS, Requests, Setting};
use crate::engine::costs::Batch;
use crate::engine::events::{Followed, Ticket};
use crate::engine::fit::median;
use crate::engine::rounds::Round;
use crate::record::Part;

/// A round is read once so many follow it, or it is this old.
pub const LOOKAHEAD: usize = 6;
pub const LOOKAHEAD_MS: f64 = 500.0;
/// A round is slow if it takes this much more than its decoding, as a share of that. Half will do if a prompt is due.
pub const SLOW: f64 = 0.2;
/// Nothing but a round of at least so many usual ones is called a pause.
pub const PAUSE: f64 = 3.0;

/// One prompt's part of a round.
pub struct Share {
    pub ticket: Ticket,
    pub ms: f64,
    /// When its work in the round ended.
    pub until: f64,
    /// Its first output came then.
    pub completes: bool,
    /// The wire shows that it was in this round.
    pub is_firm: bool,
    /// It is known to be on this engine.
    pub is_named: bool,
}

pub struct Reading {
    pub number: u64,
    pub from: f64,
    pub to: f64,
    /// Chunks up to this instant came of this round.
    pub closes: f64,
    pub batch: Batch,
    /// What a round and a step of this batch take to decode.
    pub round_ms: f64,
    pub step_ms: f64,
    pub laps: f64,
    /// Of `round_ms`: the fixed part, and what each byte of context and each further sequence add.
    pub split: [f64; 3],
    pub shares: Vec<Share>,
    /// The sum of the shares that may be named.
    pub prefill_ms: f64,
    /// What neither decoding nor those explain.
    pub leftover: (Part, f64),
    pub is_slow: bool,
    pub is_next_slow: bool,
    /// It shows the cost of decoding and nothing else.
    pub is_plain: bool,
}

/// The slow rounds that follow one without a break.
pub struct Run {
    /// The end of each, and the sum of their excess up to it.
    pub rounds: Vec<(f64, f64)>,
    /// It reaches the latest round.
    pub is_open: bool,
}

impl Run {
    /// The excess of the rounds up to `until` in which most of their work was done.
    pub fn full_step(&self, until: f64) -> f64 {
        let sums =
            || self.rounds.iter().take_while(|(closes, _)| *closes <= until).map(|(_, sum)| *sum);
        let each = || {
            sums().zip([0.0].into_iter().chain(sums())).map(|(sum, before)| (sum - before).max(0.0))
        };
        each().map(|ms| ms * ms).sum::<f64>() / each().sum::<f64>().max(1e-9)
    }

    /// The round that holds an instant.
    pub fn at(&self, instant: f64) -> Option<(f64, f64)> {
        self.rounds.iter().copied().find(|(closes, _)| instant <= *closes)
    }
}

impl<Tag: Clone + PartialEq> Engine<Tag> {
    /// `None` if the oldest round has to wait for more.
    pub(super) fn read(
        &mut self,
        setting: Setting,
        requests: &mut Requests<Tag>,
    ) -> Option<Reading> {
        let first = *self.rounds.closed.front()?;
        let age = setting.now - first.to;
        let is_idle = self.streams == 0;
        let may_wait = !setting.is_final && age < LONGEST_WAIT_MS;
        let enough_ms = if self.costs.round(Batch::default()).is_some() {
            LOOKAHEAD_MS
        } else {
            LONGEST_WAIT_MS
        };
        if may_wait && !is_idle && age < enough_ms && self.rounds.closed.len() <= LOOKAHEAD {
            return None;
        }
        let (batch, witnesses) = self.batch_in(&first, requests);
        let round_ms = self.decoding_time(batch, requests);
        let step_ms = round_ms / self.steps_per_round(setting.takes_turns);
        let mut round = self.absorb_catching_up(round_ms);
        let closes = self.closing_time(0, step_ms);
        let unplaced = |it: &Waiter<Tag>| {
            let request = &requests[it.ticket];
            request.engine.is_none()
                && request.ended.is_none()
                && first_output(request, step_ms).is_some_and(|at| at <= closes)
        };
        if may_wait && !setting.is_only && self.waiters.iter().any(unplaced) {
            return None;
        }
        if witnesses == 0 {
            round.from =
                self.waiters.first().map_or(round.from, |it| it.asked).clamp(round.from, round.to);
        }
        let laps = round.laps.min((round.length() / round_ms).round()).max(1.0);
        let decoding = match round.is_partial && setting.takes_turns {
            _ if witnesses == 0 => step_ms,
            // How many steps it had is not known.
            true if round.length() > round_ms => round_ms / 2.0,
            _ => laps * round_ms,
        };
        let mut excess = round.length() - decoding;
        self.doubt_openings(&round, closes, excess, step_ms, requests);
        let output_of = |it: &Waiter<Tag>| {
            first_output(&requests[it.ticket], step_ms).filter(|at| *at <= closes)
        };
        if witnesses == 0
            && let Some(last) = self.waiters.iter().filter_map(output_of).reduce(f64::max)
        {
            excess -= (round.to - last).max(0.0);
        }
        let due = self.due_prompt(&round, batch, step_ms, setting, requests);
        let slow = if due.is_some() { SLOW / 2.0 } else { SLOW };
        let (excess, is_slow) = (excess.max(0.0), excess > slow * round_ms);

        let has_begun = self.waiters.iter().any(|it| it.has_begun);
        let run = if is_slow || has_begun {
            self.run_after(round_ms, step_ms, slow)
        } else {
            Run { rounds: Vec::new(), is_open: false }
        };
        let is_pending = |it: &Waiter<Tag>, requests: &Requests<Tag>| {
            let request = &requests[it.ticket];
            it.asked < round.to
                && request.streams
                && request.ended.is_none()
                && first_output(request, step_ms).is_none()
        };
        let later_outputs = || {
            self.waiters
                .iter()
                .filter_map(|it| first_output(&requests[it.ticket], step_ms))
                .filter(|at| *at > closes)
        };
        let may_end = run.is_open
            && (self.waiters.iter().any(|it| is_pending(it, requests))
                || later_outputs().next().is_some());
        if may_wait && may_end && later_outputs().all(|at| run.at(at).is_none()) {
            return None;
        }
        let mut reading = Reading {
            number: round.number,
            from: round.from,
            to: round.to,
            split: self.costs.split(batch, round_ms),
            shares: Vec::new(),
            prefill_ms: 0.0,
            leftover: (Part::Unknown, 0.0),
            is_next_slow: self
                .rounds
                .closed
                .get(1)
                .is_some_and(|next| next.length() > (1.0 + slow) * round_ms),
            is_plain: false,
            closes,
            batch,
            round_ms,
            step_ms,
            laps,
            is_slow,
        };
        reading.shares = self.shares(&reading, excess, &run, setting, requests);
        if let Some(due) = due.map(|position| &self.waiters[position]) {
            let is_worked = match due.has_begun {
                false if is_slow && reading.is_next_slow => {
                    let output = first_output(&requests[due.ticket], step_ms);
                    self.begins_small_steps(output, round_ms).or((!may_wait).then_some(true))?
                }
                has_begun => has_begun,
            };
            if is_worked {
                reading.add_small_step(due.ticket, excess, setting.is_sorted);
            }
        }
        let is_hidden = |it: &Waiter<Tag>| it.asked < round.to && !requests[it.ticket].streams;
        if witnesses == 0 && (self.unseen_until > round.from || self.waiters.iter().any(is_hidden))
        {
            reading.shares.iter_mut().for_each(|share| share.is_named = false);
        }
        for share in reading
            .shares
            .iter_mut()
            .filter(|it| !it.is_named && it.ms > 0.8 * excess && it.ms > PAUSE * round_ms)
        {
            let request = &mut requests[share.ticket];
            if witnesses > 0 && setting.is_sorted && request.engine.is_none() {
                share.is_named = *request.suspected_on.get_or_insert(setting.id) == setting.id;
            }
        }
        let sum =
            |shares: &mut dyn Iterator<Item = &Share>| shares.map(|share| share.ms).sum::<f64>();
        reading.prefill_ms = sum(&mut reading.shares.iter().filter(|share| share.is_named));
        let claimed = sum(&mut reading.shares.iter());
        let left = excess - reading.prefill_ms;

        let after = self.rounds.closed.iter().skip(1).take(5).map(Round::length);
        let is_stop =
            excess - claimed > (PAUSE - 1.0) * median(after.collect()).unwrap_or(0.0).max(round_ms);
        // A prompt whose first output is held back looks just like a pause.
        let could_be = |it: &Waiter<Tag>| {
            is_pending(it, requests)
                && self.costs.work(requests[it.ticket].prompt, round_ms).most > left
        };
        let is_suspect = is_stop && self.waiters.iter().take(4).any(could_be);
        if is_suspect && may_wait {
            return None;
        }
        if left > round_ms || claimed > reading.prefill_ms {
            let is_pause =
                is_stop && witnesses >= 2 && !is_suspect && !round.is_late && !round.is_partial;
            reading.leftover = (if is_pause { Part::Pause } else { Part::Unknown }, left);
        }
        let is_whole = witnesses > 0 && !round.is_partial && !round.is_late && laps == 1.0;
        let has_prefill =
            claimed > 0.1 * round_ms || reading.shares.iter().any(|share| share.completes);
        // A long prompt may be taking small steps that jitter has hidden from us.
        let is_long = |it: &Waiter<Tag>| {
            it.asked < round.from
                && self.costs.work(requests[it.ticket].prompt, round_ms).expected > round_ms
        };
        let is_doubtful =
            run.rounds.len() > 2 * LOOKAHEAD && self.waiters.iter().take(2).any(is_long);
        reading.is_plain =
            is_whole && due.is_none() && !is_doubtful && !has_prefill && left <= round_ms;
        self.lesson.is_spoilt |= has_prefill && (round.is_late || reading.leftover.1 > 0.0);
        if let Some(position) = due {
            self.waiters[position].rounds_due += 1;
        }
        Some(reading)
    }

    /// What the round decoded, and how many streams showed it.
    pub(super) fn batch_in(&self, round: &Round, requests: &Requests<Tag>) -> (Batch, usize) {
        let mut batch = Batch::default();
        let mut witnesses = 0;
        for runner in &self.runners {
            let request = &requests[runner.ticket];
            if !runner.misses(request, round.number, self.rounds.count) {
                batch.sequences += 1.0;
                batch.context += runner.context;
                witnesses += usize::from(request.first_chunk.is_some_and(|(at, _)| at < round.to));
            }
        }
        (batch, witnesses)
    }

    /// What the oldest round should take to decode. The rounds after it overrule the model if they agree.
    fn decoding_time(&mut self, batch: Batch, requests: &Requests<Tag>) -> f64 {
        let whole =
            || self.rounds.closed.iter().filter(|round| !round.is_partial).map(Round::length);
        let Some(modelled) = self.costs.round(batch) else {
            let mut lengths: Vec<_> = whole().take(16).collect();
            lengths.sort_by(f64::total_cmp);
            // One round by itself does not show that such a length is usual.
            let most = if lengths.len() > 1 { f64::MAX } else { 1000.0 };
            return lengths
                .get(lengths.len().saturating_sub(1) / 4)
                .map_or(1.0, |length| length.min(most));
        };
        let is_off = |length: f64| !(0.6 * modelled..1.5 * modelled).contains(&length);
        if whole().take(LOOKAHEAD).take_while(|length| is_off(*length)).count() < LOOKAHEAD {
            return modelled;
        }
        let usual = median(whole().take(LOOKAHEAD).collect()).unwrap_or(modelled);
        let until = self.rounds.closed[LOOKAHEAD - 1].to;
        let waiting =
            self.waiters.iter().filter(|it| it.asked < until).map(|it| requests[it.ticket].prompt);
        let returning = self.runners.iter().filter(|it| {
            it.misses(&requests[it.ticket], self.rounds.closed[0].number, self.rounds.count)
        });
        let prompts = waiting.chain(returning.map(|it| it.as_prompt()));
        let could_cost: f64 =
            prompts.map(|prompt| self.costs.work(prompt, modelled).most - modelled).sum();
        if could_cost > (usual - modelled).max(0.0) * (LOOKAHEAD - 2) as f64 && usual > modelled {
            return modelled;
        }
        self.costs.jump_to(batch, usual);
        usual
    }

    /// Short rounds after a long one were made during it, and only sent later. They become part of it.
    fn absorb_catching_up(&mut self, round_ms: f64) -> Round {
        let closed = &mut self.rounds.closed;
        while let Some(&next) = closed.get(1)
            && next.length() < round_ms / 2.0
            && !closed[0].is_partial
            && next.to - closed[0].from > (closed[0].laps + 0.6) * round_ms
            && let Some(first) = closed.pop_front()
        {
            let is_late = first.is_late || next.is_late;
            closed[0] = Round {
                from: first.from,
                laps: first.laps + next.laps,
                is_late,
                is_partial: false,
                ..next
            };
        }
        closed[0]
    }

    pub(super) fn closing_time(&self, position: usize, step_ms: f64) -> f64 {
        let next =
            self.rounds.closed.get(position + 1).map_or(f64::MAX, |next| next.to - step_ms / 3.0);
        let round = &self.rounds.closed[position];
        (round.burst_end + step_ms / 3.0).min(next).max(round.to)
    }

    pub(super) fn run_after(&self, round_ms: f64, step_ms: f64, slow: f64) -> Run {
        let mut rounds = Vec::new();
        let mut sum = 0.0;
        let mut latest = [round_ms * slow; 4];
        for (position, round) in self.rounds.closed.iter().enumerate().skip(1) {
            let excess = round.length() - round_ms;
            sum += excess;
            rounds.push((self.closing_time(position, step_ms), sum));
            // One short round may be jitter.
            latest = [latest[1], latest[2], latest[3], excess.min(1.5 * round_ms)];
            if latest.iter().sum::<f64>() < 2.0 * slow * round_ms {
                return Run { rounds, is_open: false };
            }
        }
        Run { rounds, is_open: true }
    }
}

/// A first chunk with many tokens, or a tool call, was held back for some rounds after the prefill.
pub fn is_held_back<Tag>(request: &Followed<Tag>) -> bool {
    request.first_chunk.is_some_and(|(_, chunk)| chunk.is_structured || chunk.tokens > 16)
}

/// Whether it is known to have had no output. One that gave up had none, though its prefill may have begun.
pub fn is_seen_waiting<Tag>(request: &Followed<Tag>, step_ms: f64) -> bool {
    (request.streams && request.first_chunk.is_none()) || first_output(request, step_ms).is_some()
}

/// Whether the end of its prefill has shown on the wire, or may yet.
pub fn shows_its_prefill<Tag>(request: &Followed<Tag>, step_ms: f64) -> bool {
    let may_yet = request.streams && request.ended.is_none() && request.first_chunk.is_none();
    may_yet || first_output(request, step_ms).is_some()
}

/// When its prefill ended. An opening event that came at once is the frontend's, and not the engine's.
pub fn first_output<Tag>(request: &Followed<Tag>, step_ms: f64) -> Option<f64> {
    let opened = request.opened.filter(|opened| opened - request.asked_at() >= 0.9 * step_ms);
    opened.or(request.first_chunk.filter(|_| !is_held_back(request)).map(|(at, _)| at))
}
