//! Follows every request, and decides when enough is known to explain each of its long gaps.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;

use smallvec::SmallVec;

use super::blame::{PrefillRate, Run};
use super::events::{Event, Finding, Key, Stalled};
use super::pace::{LEAST_STEP, Pace};
use super::steps::{Prompt, Step, Steps, Verdict};
use crate::base::clock::{Arrival, Stamp};
use crate::record::Cause;

/// A gap is a stall, and a step is slow, beyond this many typical gaps.
const STALL_FACTOR: u32 = 4;
const SLOW_FACTOR: u32 = 2;
/// A request that has ended waits this long for what would explain it, since its record is due.
const PATIENCE: Duration = Duration::from_millis(500);
/// Past either of these, verdicts are given on what is known.
const MOST_OPEN_STEPS: usize = 128;
const MOST_OPEN_GAPS: usize = 65_536;
/// What a stream has made is prefilled again with its prompt, if it is put aside.
const BYTES_PER_TOKEN: u32 = 5;
/// Only the head of the queue can be in prefill.
const HEAD_OF_QUEUE: usize = 4;

struct Request {
    asked: Stamp,
    bytes: u32,
    phase: Phase,
    /// Its gaps and prompts that have no verdict yet.
    open_questions: u32,
}

#[derive(Clone, Copy)]
enum Phase {
    Waiting,
    Streaming(Stream),
    /// Not streamed, unreadable, or over.
    Unseen,
}

#[derive(Clone, Copy)]
struct Stream {
    last: Arrival,
    /// How many steps had decoded by then.
    steps: u64,
    /// Gaps in which others flowed, less those in which they did not.
    lag: i32,
    /// It has had no chunk in some steps although it ran, as with characters of several tokens.
    skips_steps: bool,
}

struct Gap {
    victim: Key,
    from: Stamp,
    to: Stamp,
    /// Where the steps are not needed to tell.
    cause: Option<Cause>,
}

#[derive(Default)]
pub struct Explainer {
    requests: HashMap<Key, Request>,
    /// With their sizes.
    waiting: BTreeMap<(Stamp, Key), u32>,
    streaming: usize,
    /// The latest request whose prefill does not show, and its size.
    unseen: Option<(Stamp, u32)>,
    /// Requests that gave up during a slow step, which may have been their own.
    departed: SmallVec<[Prompt; 1]>,
    /// The latest span in which we read too late to see what the engine did.
    blind: Arrival,
    pace: Pace,
    rate: PrefillRate,
    steps: Steps,
    gaps: VecDeque<Gap>,
    ended: VecDeque<(Stamp, Key)>,
    findings: Vec<(Key, Finding)>,
}

impl Explainer {
    /// Events should come in the order of their instants.
    pub fn handle(&mut self, key: Key, event: Event) {
        match event {
            Event::Asked { at, bytes, streams } => {
                let phase = if streams { Phase::Waiting } else { Phase::Unseen };
                self.requests.insert(key, Request { asked: at, bytes, phase, open_questions: 0 });
                if streams {
                    self.waiting.insert((at, key), bytes);
                } else {
                    self.note_unseen(at, bytes);
                }
            }
            Event::Chunk(arrival) => self.chunk(key, arrival),
            Event::LostSight { at } => {
                if let Some((Phase::Waiting, prompt)) = self.withdraw(key) {
                    self.note_unseen(at, prompt.bytes);
                }
            }
            Event::Ended { at, is_cut } => {
                match self.withdraw(key) {
                    Some((Phase::Streaming(stream), _)) if is_cut => {
                        _ = self.long_gap(key, stream, at.into())
                    }
                    Some((Phase::Waiting, prompt)) => self.gave_up(prompt, at),
                    _ => {}
                }
                self.ended.push_back((at, key));
            }
        }
    }

    fn typical(&self) -> Duration {
        self.pace.typical().unwrap_or(LEAST_STEP * 2)
    }

    fn is_slow(&self, span: Duration, factor: u32) -> bool {
        self.pace.typical().is_some_and(|typical| span > typical * factor)
    }

    fn note_unseen(&mut self, at: Stamp, bytes: u32) {
        let recent =
            self.unseen.filter(|(earlier, _)| at.since(*earlier) < self.typical() * STALL_FACTOR);
        self.unseen = Some((at, recent.map_or(bytes, |(_, earlier)| earlier.max(bytes))));
    }

    /// Stops counting a request as waiting or streaming, and returns which it was.
    fn withdraw(&mut self, key: Key) -> Option<(Phase, Prompt)> {
        let request = self.requests.get_mut(&key)?;
        let phase = std::mem::replace(&mut request.phase, Phase::Unseen);
        match phase {
            Phase::Waiting => _ = self.waiting.remove(&(request.asked, key)),
            Phase::Streaming(_) => self.streaming -= 1,
            Phase::Unseen => {}
        }
        Some((
            phase,
            Prompt {
                key,
                asked: request.asked,
                bytes: request.bytes,
                is_repeat: false,
                scheduled: None,
            },
        ))
    }

    fn gave_up(&mut self, prompt: Prompt, at: Stamp) {
        let was_next =
            self.waiting.first_key_value().is_none_or(|((asked, _), _)| *asked >= prompt.asked);
        let is_engine_slow = self.steps.open.last().is_some_and(|step| step.is_slow)
            || self.is_slow(at.since(self.steps.last_end), SLOW_FACTOR);
        if was_next && is_engine_slow && self.streaming > 0 && self.departed.len() < HEAD_OF_QUEUE {
            self.ask_about(prompt.key);
            self.departed.push(prompt);
        } else if !was_next || self.streaming > 0 {
            self.findings.push((prompt.key, Finding::Scheduled(at)));
        }
    }

    fn ask_about(&mut self, key: Key) {
        if let Some(request) = self.requests.get_mut(&key) {
            request.open_questions += 1;
        }
    }

    fn answer_about(requests: &mut HashMap<Key, Request>, key: Key) -> bool {
        requests.get_mut(&key).map(|request| request.open_questions -= 1).is_some()
    }

    fn chunk(&mut self, key: Key, arrival: Arrival) {
        if Duration::from(arrival.width()) > self.typical() {
            let overlaps = arrival.earliest <= self.blind.latest;
            let earliest =
                if overlaps { arrival.earliest.min(self.blind.earliest) } else { arrival.earliest };
            self.blind = Arrival { earliest, latest: arrival.latest.max(self.blind.latest) };
        }
        let Some(&Request { phase, bytes, .. }) = self.requests.get(&key) else { return };
        let mut skips_steps = false;
        let lag = match phase {
            Phase::Unseen => return,
            Phase::Waiting => {
                if let Some((_, prompt)) = self.withdraw(key) {
                    self.complete(prompt, arrival.latest);
                }
                self.streaming += 1;
                0
            }
            Phase::Streaming(stream) => {
                self.decode(stream.last, arrival);
                let was_alone = self.long_gap(key, stream, arrival);
                skips_steps =
                    !was_alone && (stream.skips_steps || self.steps.decoded - stream.steps > 2);
                if was_alone && stream.lag < 3 {
                    let asked = stream.last.latest;
                    self.complete(
                        Prompt { key, asked, bytes, is_repeat: true, scheduled: None },
                        arrival.latest,
                    );
                }
                (stream.lag + if was_alone { 1 } else { -1 }).clamp(0, 8)
            }
        };
        if let Some(request) = self.requests.get_mut(&key) {
            request.bytes = request.bytes.saturating_add(BYTES_PER_TOKEN);
            request.phase = Phase::Streaming(Stream {
                last: arrival,
                steps: self.steps.decoded,
                lag,
                skips_steps,
            });
        }
    }

    /// Notes the gap if it is a stall. Returns whether others flowed meanwhile.
    fn long_gap(&mut self, victim: Key, stream: Stream, until: Arrival) -> bool {
        let (from, to) = (stream.last.latest, until.latest);
        if !self.is_slow(to.since(from), STALL_FACTOR) {
            return false;
        }
        let is_blind = Duration::from(until.width()) * 2 > to.since(from)
            || self.blind.latest.min(to).since(self.blind.earliest.max(from)) * 2 > to.since(from);
        let longest_step =
            || self.steps.slow_within(from, to).map(|(_, part)| part).max().unwrap_or_default();
        // The count includes the step that ends the gap.
        let others_flowed = match self.steps.decoded - stream.steps {
            0..3 => false,
            3..6 if stream.skips_steps => longest_step() * 2 < to.since(from),
            _ => true,
        };
        let cause =
            if is_blind { Some(Cause::Unknown) } else { others_flowed.then_some(Cause::Alone) };
        // A stream that is always slower than the rest has a pace of its own, and is not stalled.
        if !(others_flowed && stream.lag >= 3) {
            self.ask_about(victim);
            self.gaps.push_back(Gap { victim, from, to, cause });
        }
        cause == Some(Cause::Alone)
    }

    /// The first stream to get a token after the latest step marks the end of the next.
    fn decode(&mut self, previous: Arrival, arrival: Arrival) {
        let (at, gap) = (arrival.latest, arrival.latest.since(previous.latest));
        if (Duration::from(arrival.width()) + Duration::from(previous.width())) * 4 <= gap {
            self.pace.note(gap, at);
        }
        if previous.latest >= self.steps.last_decoded
            && gap > self.typical() / 4
            && at >= self.steps.last_end
        {
            self.steps.decoded += 1;
            self.steps.last_decoded = at;
            self.step_ending(at, self.steps.last_end).has_decoded = true;
        }
    }

    fn complete(&mut self, prompt: Prompt, at: Stamp) {
        let first_in_line = self
            .waiting
            .first_key_value()
            .map_or(prompt.asked, |((asked, _), _)| prompt.asked.min(*asked));
        let idle_until = if self.streaming == 0 { first_in_line } else { Stamp::default() };
        self.ask_about(prompt.key);
        self.step_ending(at, idle_until).prompts.push(prompt);
    }

    /// The latest step if `at` belongs to its end, and otherwise a new one.
    fn step_ending(&mut self, at: Stamp, not_before: Stamp) -> &mut Step {
        let is_same = |step: &Step| at.since(step.end) <= self.typical() / 2;
        if !self.steps.open.last().is_some_and(is_same) {
            let start = self.steps.last_end.max(not_before);
            let lately = start - self.typical() * STALL_FACTOR;
            let first_in_line = self.waiting.first_key_value();
            let newcomer = first_in_line.filter(|((asked, _), _)| (lately..=start).contains(asked));
            let unseen = self.unseen.filter(|(asked, _)| *asked >= lately).map(|(_, bytes)| bytes);
            self.steps.push(Step {
                is_slow: self.is_slow(at.since(start), SLOW_FACTOR) || self.streaming == 0,
                has_decoded: false,
                witnesses: self.streaming,
                unseen_bytes: unseen,
                newcomer_bytes: newcomer.map(|(_, bytes)| *bytes),
                prompts: std::mem::take(&mut self.departed),
                verdict: Verdict::UNKNOWN,
                end: at.max(start),
                start,
            });
        }
        let last = self.steps.open.len() - 1;
        &mut self.steps.open[last]
    }

    /// All events up to `now` have been handled. Returns what is newly known.
    pub fn advance(&mut self, now: Stamp) -> std::vec::Drain<'_, (Key, Finding)> {
        self.blame_steps(now);
        let is_overdue = |ended: Stamp| now.since(ended) >= PATIENCE;
        let must_tell: HashSet<_> =
            self.ended.iter().filter(|(at, _)| is_overdue(*at)).map(|(_, key)| *key).collect();
        let is_crowded = self.gaps.len() > MOST_OPEN_GAPS;
        for gap in std::mem::take(&mut self.gaps) {
            if gap.to <= self.steps.settled_until + self.typical()
                || is_crowded
                || must_tell.contains(&gap.victim)
            {
                self.judge(gap);
            } else {
                self.gaps.push_back(gap);
            }
        }
        let prompts = self.steps.open.iter().flat_map(|step| &step.prompts);
        for prompt in prompts.filter(|prompt| must_tell.contains(&prompt.key) && !prompt.is_repeat)
        {
            self.findings.extend(prompt.scheduled.map(|at| (prompt.key, Finding::Scheduled(at))));
        }
        self.ended.retain(|(at, key)| {
            let is_done = is_overdue(*at)
                || self.requests.get(key).is_none_or(|request| request.open_questions == 0);
            if is_done {
                self.requests.remove(key);
                self.findings.push((*key, Finding::Done));
            }
            !is_done
        });
        self.findings.drain(..)
    }

    /// Blames each run of slow steps, and settles those that are over.
    fn blame_steps(&mut self, now: Stamp) {
        let typical = self.typical();
        let prompt = |(&(asked, key), &bytes)| Prompt {
            key,
            asked,
            bytes,
            is_repeat: false,
            scheduled: None,
        };
        let waiting: Vec<_> = self.waiting.iter().take(HEAD_OF_QUEUE).map(prompt).collect();
        let is_idle = self.streaming == 0 && waiting.is_empty();
        let mut settled = 0;
        // A run ends with the first step that is not slow, which may complete its last prompt.
        for steps in self.steps.open.split_inclusive_mut(|step| !step.is_slow) {
            let is_over = steps
                .last()
                .is_some_and(|last| (!last.is_slow || is_idle) && now.since(last.end) > typical);
            Run { steps, waiting: if is_over { &[] } else { &waiting }, typical, rate: &self.rate }
                .blame();
            let last_completion =
                || steps.iter().rposition(|step| !step.prompts.is_empty()).filter(|at| *at > 0);
            let count = match steps.len() {
                length if is_over => length,
                length if length > MOST_OPEN_STEPS => last_completion().unwrap_or(length / 2),
                _ => 0,
            };
            steps[..count].iter().for_each(|step| self.rate.note(step, typical));
            settled += count;
            if !is_over {
                break;
            }
        }
        self.steps.settle(settled, |prompt| {
            if Self::answer_about(&mut self.requests, prompt.key) && !prompt.is_repeat {
                self.findings
                    .extend(prompt.scheduled.map(|at| (prompt.key, Finding::Scheduled(at))));
            }
        });
    }

    fn judge(&mut self, Gap { victim, from, to, cause }: Gap) {
        let verdict = cause
            .map_or_else(|| self.verdict_of_steps(from, to), |cause| Verdict { cause, by: None });
        Self::answer_about(&mut self.requests, victim);
        self.findings.push((
            victim,
            Finding::Stalled(Stalled { from, to, cause: verdict.cause, by: verdict.by }),
        ));
    }

    /// The cause that covers most of a gap, and of that the culprit who does.
    fn verdict_of_steps(&self, from: Stamp, to: Stamp) -> Verdict {
        let mut parts: SmallVec<[(Verdict, Duration); 2]> = SmallVec::new();
        // A stream that was cut off in a silence which has still not ended.
        let is_hang = self.streaming > 0 && self.waiting.is_empty() && self.departed.is_empty();
        let silence =
            Verdict { cause: if is_hang { Cause::Pause } else { Cause::Unknown }, by: None };
        for (verdict, part) in self
            .steps
            .slow_within(from, to)
            .chain([(silence, to.since(self.steps.last_end.max(from)))])
        {
            match parts.iter_mut().find(|(known, _)| *known == verdict) {
                Some((_, sum)) => *sum += part,
                None => parts.push((verdict, part)),
            }
        }
        let covered = |cause| {
            parts
                .iter()
                .filter(|(verdict, _)| verdict.cause == cause)
                .map(|(_, part)| *part)
                .sum::<Duration>()
        };
        let largest = parts
            .iter()
            .filter(|(verdict, _)| covered(verdict.cause) * 2 >= to.since(from))
            .max_by_key(|(_, part)| *part);
        largest.map_or(Verdict::UNKNOWN, |(verdict, _)| *verdict)
    }
}
