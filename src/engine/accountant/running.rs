//! Books a round to the requests that are decoding, and gives their long gaps a cause.

use super::reading::Reading;
use super::{Engine, Requests, Setting};
use crate::engine::account::{Culprits, Stall};
use crate::engine::events::{Fate, Followed, Gap, Prompt, Ticket};
use crate::engine::queue::Holding;
use crate::record::{Cause, Ledger, Part};

/// A gap of so many usual rounds is a stall.
const STALL_ROUNDS: f64 = 4.0;
/// A stream that has no chunk in so many rounds is left out of them. Fewer may be one character of several tokens.
const MISSED_ROUNDS: u64 = 5;

pub struct Runner<Tag> {
    pub ticket: Ticket,
    pub context: f64,
    pub holding: Holding,
    since: f64,
    /// What has happened since its last chunk, if anything has.
    silence: Option<Box<Silence<Tag>>>,
}

struct Silence<Tag> {
    from: f64,
    prefill_ms: f64,
    pause_ms: f64,
    culprits: Culprits<(Ticket, Tag)>,
    missed: Ledger,
    /// The prefill of its own context, after it was put aside.
    again_ms: f64,
}

impl<Tag: Clone + PartialEq> Runner<Tag> {
    pub fn new(ticket: Ticket, context: f64, since: f64, holding: Holding) -> Self {
        Self { ticket, context, holding, since, silence: None }
    }

    /// Whether it is left out of a round. `latest` is the engine's count of rounds.
    #[inline]
    pub fn misses(&self, request: &Followed<Tag>, round: u64, latest: u64) -> bool {
        let open = [
            request.last_round,
            if request.streams && request.last_chunk.is_some() { latest + 1 } else { 0 },
        ];
        let [from, to] =
            request.gaps.iter().map(|gap| gap.rounds).find(|[_, to]| round <= *to).unwrap_or(open);
        from < round && round < to && to - from >= MISSED_ROUNDS
    }

    /// When it has output again, if it is left out of the rounds around `now`.
    /// On an engine that `preempts`, one missed round is enough.
    pub fn returns_at(&self, request: &Followed<Tag>, now: f64, preempts: bool) -> Option<f64> {
        let gap = request.gaps.front().filter(|gap| gap.from < now && gap.chunk.tokens > 0)?;
        (was_put_aside(gap, 1.0) || (preempts && gap.rounds[1] > gap.rounds[0] + 1))
            .then_some(gap.to)
    }

    /// What has to be worked on again once it has been put aside. Some of that may still be cached.
    pub fn as_prompt(&self) -> Prompt {
        Prompt { size: self.context, ..Prompt::default() }
    }

    /// The gap that the round lies in, if it may be a stall.
    fn silence(
        &mut self,
        request: &Followed<Tag>,
        round: &Reading,
    ) -> Option<(&mut Silence<Tag>, f64)> {
        let open = request.last_chunk.filter(|_| request.streams).map(|last| [last, f64::MAX]);
        let [from, to] = request.gaps.front().map(|gap| [gap.from, gap.to]).or(open)?;
        let share = (to.min(round.to) - from.max(round.from)) / (round.to - round.from);
        self.silence.take_if(|silence| silence.from != from);
        let new = || Silence {
            from,
            prefill_ms: 0.0,
            pause_ms: 0.0,
            culprits: Culprits::default(),
            missed: Ledger::default(),
            again_ms: 0.0,
        };
        (share > 0.0).then(|| (&mut **self.silence.get_or_insert_with(|| Box::new(new())), share))
    }

    /// Settles its oldest gap. Returns whether it was put aside in that, and whom its stall is blamed on.
    fn end_gap(
        &mut self,
        request: &mut Followed<Tag>,
        round_ms: f64,
        tokens_per_chunk: f64,
        is_sorted: bool,
    ) -> (bool, Option<(Ticket, Tag, f64)>) {
        let Some(gap) = request.gaps.pop_front() else { return (false, None) };
        let silence = self.silence.take_if(|it| it.from == gap.from);
        let length = gap.to - gap.from;
        let account = &mut request.account;
        let missed = silence.as_ref().map_or_else(Ledger::default, |it| it.missed);
        let is_aside = was_put_aside(&gap, tokens_per_chunk);
        if is_aside {
            let all = account.missed.get_or_insert_default();
            all.ledger.add(&missed);
            all.rounds += (gap.rounds[1] - gap.rounds[0]) as f64;
        } else {
            account.ledger.add(&missed);
        }
        // If the chunk that ended it was read late, the engine may have sent it long before.
        let gap = Gap { to: gap.to - f64::from(gap.chunk.doubt_ms).min(length), ..gap };
        let length = gap.to - gap.from;
        if length < STALL_ROUNDS * round_ms {
            return (is_aside, None);
        }
        let (cause, by) = match silence.filter(|_| is_sorted) {
            Some(it) if (it.missed.total() + it.again_ms) * 2.0 > length => (Cause::Alone, None),
            Some(it) if it.prefill_ms * 2.0 > length => {
                (Cause::Prefill, it.culprits.0.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)))
            }
            Some(it) if it.pause_ms * 2.0 > length => (Cause::Pause, None),
            _ => (Cause::Unknown, None),
        };
        account.add_stall(Stall {
            from: gap.from,
            to: gap.to,
            cause,
            by: by.as_ref().map(|((_, tag), _)| tag.clone()),
        });
        (is_aside, by.map(|((ticket, tag), _)| (ticket, tag, length)))
    }
}

/// A stream whose output was only held back comes back with all of it.
fn was_put_aside(gap: &Gap, tokens_per_chunk: f64) -> bool {
    let rounds = gap.rounds[1].saturating_sub(gap.rounds[0]);
    let is_bulky = gap.chunk.is_structured
        || 3.0 * f64::from(gap.chunk.tokens) > rounds as f64 * tokens_per_chunk;
    rounds >= MISSED_ROUNDS && !is_bulky
}

/// When a request stops taking part in rounds.
fn leaves_at<Tag>(request: &Followed<Tag>) -> f64 {
    match request.ended {
        Some((at, ended)) if ended.fate == Fate::Served && request.streams => {
            request.last_chunk.unwrap_or(at)
        }
        _ => request.ended_at(),
    }
}

impl<Tag: Clone + PartialEq> Engine<Tag> {
    /// `kept_out` requests wait for what these hold.
    pub(super) fn book_running(
        &mut self,
        round: &Reading,
        setting: Setting,
        requests: &mut Requests<Tag>,
        caused: &mut [f64],
        kept_out: f64,
    ) {
        let (length, [fixed, per_byte, per_sequence]) = (round.to - round.from, round.split);
        let (left_part, left_ms) = round.leftover;
        let decoding = (length - round.prefill_ms - left_ms).max(0.0);
        let usual = round.round_ms * round.laps;
        let growth = round.laps * self.tokens_per_chunk * self.costs.bytes_per_token;
        let others = (round.batch.sequences - 1.0).max(0.0);
        let named: Vec<_> = round
            .shares
            .iter()
            .map(|it| it.is_named.then(|| (it.ticket, requests[it.ticket].tag.clone())))
            .collect();
        let holding = std::mem::replace(&mut self.holding_charged, self.gate.holding);
        for position in 0..self.runners.len() {
            let runner = &mut self.runners[position];
            let request = &mut requests[runner.ticket];
            let (from, until) = (runner.since.max(round.from), leaves_at(request));
            let is_ours = request.engine == Some(setting.id) || setting.is_only;
            let share = match until < round.to - round.step_ms / 3.0 || from > round.from {
                _ if !is_ours => 0.0,
                true => ((until.min(round.to) - from) / length).max(0.0),
                false => 1.0,
            };
            let misses = runner.misses(request, round.number, self.rounds.count);
            let own_context = per_byte * runner.context;
            let others_decode =
                (usual - (fixed + own_context) * round.laps).clamp(0.0, decoding) * share;
            let own_decode = decoding * share - others_decode;
            let own_again = round
                .shares
                .iter()
                .find(|it| it.ticket == runner.ticket && it.is_named)
                .map_or(0.0, |it| it.ms);

            if !misses {
                let work = (own_context + per_sequence) * round.laps * share;
                let held = self.gate.holding.since([holding, runner.holding], runner.context);
                runner.context += growth;
                request.account.decode_work_ms += work;
                request.account.delay_caused_ms += work * others + held * kept_out * share;
                request.account.rounds += round.laps * share;
            }
            let is_eventful = misses || round.prefill_ms + left_ms > 0.0;
            let mut silence = if is_eventful { runner.silence(request, round) } else { None };
            let is_unshown =
                request.streams && request.first_chunk.is_none_or(|(at, _)| at > self.booked_until);
            let account = &mut request.account;
            let ledger = match &mut silence {
                Some((silence, _)) if misses => &mut silence.missed,
                _ => &mut account.ledger,
            };
            ledger[Part::OthersDecode] += others_decode;
            *if is_unshown { &mut account.unshown_ms } else { &mut ledger[Part::OwnDecode] } +=
                own_decode;
            account.unsorted_ms += if setting.is_sorted { 0.0 } else { length * share };
            if is_eventful {
                ledger[Part::OthersPrefill] += (round.prefill_ms - own_again) * share;
                ledger[Part::PutAside] += own_again * share;
                ledger[left_part] += left_ms * share;
                account.prefill_work_ms += own_again;
                for ((culprit, ms), caused) in
                    named.iter().zip(round.shares.iter().map(|it| it.ms)).zip(&mut *caused)
                {
                    let Some(culprit) = culprit.as_ref().filter(|(_, tag)| *tag != request.tag)
                    else {
                        continue;
                    };
                    account.culprits.charge(&culprit.1, ms * share);
                    *caused += ms * share;
                    if let Some((silence, share)) = &mut silence {
                        silence.culprits.charge(culprit, ms * *share);
                        silence.prefill_ms += ms * *share;
                    }
                }
                if let Some((silence, share)) = silence {
                    silence.pause_ms +=
                        if left_part == Part::Pause { left_ms * share } else { 0.0 };
                    silence.again_ms += if misses { 0.0 } else { own_again * share };
                }
            }
            if request.gaps.front().is_some_and(|gap| gap.to <= round.closes) {
                self.end_gaps(position, round.closes, round.round_ms, setting, requests);
            }
        }
    }

    fn end_gaps(
        &mut self,
        position: usize,
        until: f64,
        round_ms: f64,
        setting: Setting,
        requests: &mut Requests<Tag>,
    ) {
        let runner = &mut self.runners[position];
        while requests[runner.ticket].gaps.front().is_some_and(|gap| gap.to <= until) {
            let (is_aside, blamed) = runner.end_gap(
                &mut requests[runner.ticket],
                round_ms,
                self.tokens_per_chunk,
                setting.is_sorted,
            );
            if is_aside {
                self.gate.note_preemption();
            }
            if let Some((ticket, tag, ms)) = blamed
                && let Some(culprit) = requests.get_mut(ticket).filter(|it| it.tag == tag)
            {
                culprit.account.stalled_others_ms += ms;
            }
        }
    }

    /// Drops those who are another engine's, or have left by `until`.
    pub(super) fn release_runners(
        &mut self,
        setting: Setting,
        requests: &mut Requests<Tag>,
        until: f64,
    ) {
        for position in (0..self.runners.len()).rev() {
            let request = &requests[self.runners[position].ticket];
            let is_ours = request.engine.is_none_or(|engine| engine == setting.id);
            if is_ours && leaves_at(request) > until {
                continue;
            }
            if is_ours {
                self.end_gaps(position, f64::MAX, self.round_ms, setting, requests);
            }
            let runner = self.runners.swap_remove(position);
            let request = &mut requests[runner.ticket];
            for waiter in &mut self.waiters {
                waiter.charge_holder(&runner, &request.tag, self.gate.holding);
            }
            request.listings -= 1;
            self.has_made_room = true;
            if is_ours && (setting.is_only || request.engine.is_some()) {
                request.engine = Some(setting.id);
                // The token that ends a reply is often not shown.
                let tail = request.ended_at() - leaves_at(request);
                request.account.ledger[Part::OwnDecode] += tail.min(2.0 * self.round_ms);
            }
            if !request.streams {
                self.unseen_until = self.unseen_until.max(request.ended_at());
            }
        }
    }
}
