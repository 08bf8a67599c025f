//! Looks at an engine's unbooked steps together: how long each should have taken, and which prompts were read in them.

use std::ops::Range;

use super::accountant::{Accountant, Job, JobKind};
use super::curves::Curves;
use super::events::{BYTES_PER_TOKEN, Followed, Prompt, Requests, Ticket};
use super::fit::median;
use super::placing::{Claim, Portion, Slot, Work, find_unseen, place};
use super::steps::{Step, View};
use super::tuning::*;
use record::Batch;

/// What an engine is told of the requests and engines around it.
pub struct Surroundings {
    /// All events up to this instant are known.
    pub now: f64,
    /// Records wait for the steps up to the first instant, and can wait no longer for those up to the second.
    pub wanted_until: f64,
    pub overdue_until: f64,
    /// The first requests that may be on this engine, and whether no other engine could have each.
    pub unplaced: Vec<(Ticket, bool)>,
    pub is_sorted: bool,
    /// Requests that we could not read may have arrived up to this instant.
    pub unread_until: Option<f64>,
}

impl Surroundings {
    /// Those of `unplaced` whose prefill has not been found since.
    pub fn unplaced<'a, Tag>(
        &self,
        requests: &'a Requests<Tag>,
    ) -> impl Iterator<Item = (Ticket, &'a Followed<Tag>, bool)> {
        let all =
            self.unplaced.iter().map(|(ticket, is_ours)| (*ticket, &*requests[*ticket], *is_ours));
        all.filter(|(_, request, _)| request.is_unplaced())
    }
}

/// What a prompt should cost, beside so many `sequences` whose step takes `step_ms`.
pub fn work_of(curves: &Curves, prompt: Prompt, sequences: f64, step_ms: f64) -> Work {
    let [tokens, shared] = [prompt.size, prompt.shared].map(|bytes| bytes / BYTES_PER_TOKEN);
    let modelled = |cached| curves.model.as_ref()?.prompt_ms(tokens, cached, sequences);
    let cost = |cached| modelled(cached).unwrap_or(step_ms * (tokens - cached) / TOKENS_PER_STEP);
    let miss = cost(0.0).max(1e-3);
    let hit = cost(shared).clamp(1e-3, miss);
    // On a CPU, a prompt's token can cost as much as a step.
    let most = if prompt.has_more { 1e9 } else { (tokens + PAUSE_STEPS) * step_ms };
    match curves.knows_prefill() {
        false => Work { hit, miss, most },
        true if prompt.has_more || tokens > MOST_OVER_MODEL * curves.largest_prompt => {
            Work { hit, miss: most, most }
        }
        true => Work { hit, miss, most: MOST_OVER_MODEL * miss + PAUSE_STEPS * step_ms },
    }
}

/// The unbooked steps, and the prompts that were read in them.
pub struct Window {
    pub slots: Vec<Slot>,
    /// How many of those no prompt that has yet to show itself can claim.
    pub decided: usize,
    /// A claim for each job.
    pub jobs: Vec<Job>,
    pub claims: Vec<Claim>,
    /// The first prompt in line that has had no output: when it came.
    pub first_waiting: Option<(f64, Prompt)>,
}

impl Window {
    pub fn portions(&self, curves: &Curves) -> Vec<Portion> {
        place(&self.slots, &self.claims, curves.knows_prefill())
    }
}

fn step_of(slots: &[Slot], instant: f64) -> usize {
    slots.partition_point(|slot| slot.step.to < instant)
}

/// Where the prefill of a request lay that no first token shows.
enum Search {
    EndsAt(f64),
    /// It may yet turn out to have been read, from this instant on.
    OpenFrom(f64),
    /// It is still waiting for room, and so are those behind it.
    InQueue,
    NotHere,
}

impl<Tag: Clone + PartialEq> Accountant<Tag> {
    /// `None` if nothing says yet how long a step takes. If it `is_forced`, a record can wait no longer.
    pub fn window(
        &self,
        is_forced: bool,
        around: &Surroundings,
        requests: &Requests<Tag>,
    ) -> Option<Window> {
        let first_waiting = around.unplaced(requests).find(|(_, it, _)| it.awaits_output());
        let first_waiting = first_waiting.map(|(_, it, _)| (it.waits_since(), it.asked.prompt));
        let awaited = first_waiting.map_or(f64::MAX, |(asked, _)| asked);
        let unseen = around.unplaced(requests).find(|(_, _, is_ours)| *is_ours);
        let may_be_read = unseen.map_or(awaited, |(_, it, _)| awaited.min(it.waits_since()));
        let slots = self.slots(may_be_read, is_forced || self.steps.load.streams < 0.5)?;
        let (jobs, undecided) = self.jobs_in(&slots, is_forced, around, requests);
        // A prompt that has yet to give output may still claim the slow steps back to the last normal ones.
        let is_normal = |slots: &[Slot]| {
            slots.iter().all(|slot| slot.step.view == View::InStep && !slot.is_slow())
        };
        let unclaimable = slots.windows(HOLE_STEPS).rposition(is_normal).map_or(0, |step| step + 1);
        let before = |instant: f64| slots.partition_point(|slot| slot.step.to <= instant);
        let later =
            self.jobs.iter().filter(|job| job.output > self.steps.cut_at).map(|job| job.asked);
        let decided = before(undecided).min(unclaimable.max(before(later.fold(awaited, f64::min))));
        let claims = jobs.iter().map(|job| self.claim(job, &slots, requests)).collect();
        Some(Window { slots, decided, jobs, claims, first_waiting })
    }

    /// The decode curve, corrected by the steps nearby that read no prompt. That covers what no curve has, such as a
    /// change of speed that is not yet believed. `None` if nothing says yet how long a step takes.
    fn slots(&self, awaited: f64, must: bool) -> Option<Vec<Slot>> {
        let (model, steps) = (self.known.curves.model.as_ref(), &self.steps.ended);
        let shape = |batch: Batch| model.map_or(1.0, |model| model.decode_ms(batch).max(1e-3));
        let is_round = |step: &Step| step.is_whole && step.is_one_step() && !step.is_late;
        let mut jobs: Vec<_> = self.jobs.iter().collect();
        jobs.sort_by(|a, b| a.output.total_cmp(&b.output));
        let (mut asked, mut ahead, mut levels) = (awaited, Vec::new(), Vec::new());
        for step in steps.iter().rev() {
            let nearest = &ahead[ahead.len().saturating_sub(NEARBY_STEPS)..];
            levels
                .push(median(nearest.iter().copied()).filter(|_| 2 * nearest.len() > NEARBY_STEPS));
            while let Some(job) = jobs.pop_if(|job| job.output > step.from) {
                asked = asked.min(job.asked);
            }
            if is_round(step) && asked >= step.to {
                ahead.push(step.length() / shape(step.load.batch));
            }
        }
        let behind = median(self.plain_steps.iter().map(|(batch, ms)| ms / shape(*batch)));
        // A front end that catches up sends a few rounds in quick succession, and a long prefill may follow those.
        let least = if self.known.curves.is_telling() { 1.0 / SPEED_CHANGE } else { 0.0 };
        let behind = behind.map(|level| level.max(least));
        // At first, a short round is the best guess. One round alone does not show that a long one is usual.
        let guess = || {
            let rounds = || {
                steps
                    .iter()
                    .filter(|step| step.rounds > 0.0)
                    .map(|step| step.length() / step.rounds)
            };
            let usual = median(rounds()).unwrap_or(0.0);
            let short = median(rounds().filter(|ms| *ms <= usual)).unwrap_or(1.0);
            (must || steps.len() > 4 * NEARBY_STEPS).then_some(if rounds().count() > 1 {
                short
            } else {
                short.min(1000.0)
            })
        };
        let slot = |(step, ahead): (&Step, Option<f64>)| {
            let near = behind
                .into_iter()
                .chain(ahead)
                .reduce(f64::max)
                .filter(|_| step.view != View::InTurns);
            let round_ms = shape(step.load.batch) * near.or(model.map(|_| 1.0)).or_else(guess)?;
            let step_ms = round_ms / self.steps.steps_per_round();
            let decoding = match step.view {
                View::InStep => round_ms * step.rounds,
                View::InTurns | View::Blind => step_ms,
            };
            Some(Slot {
                step: *step,
                step_ms,
                round_ms,
                excess: (step.length() - decoding).max(0.0),
            })
        };
        steps.iter().zip(levels.into_iter().rev()).map(slot).collect()
    }

    /// The prefills that ended in these steps, in order. With them, the instant from which a request that streams
    /// nothing may yet turn out to have been read.
    fn jobs_in(
        &self,
        slots: &[Slot],
        is_forced: bool,
        around: &Surroundings,
        requests: &Requests<Tag>,
    ) -> (Vec<Job>, f64) {
        let latest = &slots[slots.len() - 1];
        let ended = self.jobs.iter().filter(|job| job.output <= latest.step.to);
        let (mut unseen, mut jobs): (Vec<Job>, Vec<Job>) =
            ended.partition(|job| job.kind == JobKind::Unseen);
        let mut unclaimed: Vec<_> = slots.iter().map(|slot| slot.excess).collect();
        for job in &jobs {
            unclaimed[step_of(slots, job.output)] -= self.work_in(latest, job.prompt).hit;
        }
        let mut next_in_line = None;
        for (ticket, request, is_ours) in around.unplaced(requests) {
            let (asked, prompt) = (request.waits_since(), request.asked.prompt);
            let job = Job { ticket, asked, prompt, output: f64::MAX, kind: JobKind::Unseen };
            // Most servers send a role just before the first chunk, which the sorter may still hold.
            let has_opened =
                self.opening(request).is_some_and(|opened| opened + latest.step_ms < around.now);
            if !request.awaits_output() || (is_ours && has_opened) {
                unseen.extend(next_in_line.is_none().then_some(job));
            } else if asked >= self.admitted_until {
                next_in_line.get_or_insert(Job {
                    output: latest.step.to,
                    kind: JobKind::Unfinished,
                    ..job
                });
            }
        }
        let mut undecided = f64::MAX;
        for job in unseen {
            let is_ours = job.output < f64::MAX || around.unplaced.contains(&(job.ticket, true));
            let may_wait = !is_forced && job.output == f64::MAX;
            match self.search(
                (job, &requests[job.ticket]),
                &jobs,
                slots,
                &mut unclaimed,
                is_ours,
                may_wait,
            ) {
                Search::EndsAt(output) => jobs.push(Job { output, ..job }),
                Search::OpenFrom(due) => undecided = undecided.min(due),
                Search::InQueue => break,
                Search::NotHere => {}
            }
        }
        jobs.extend(
            next_in_line.filter(|job| is_forced && latest.is_slow() && job.asked < latest.step.to),
        );
        jobs.sort_by(|a, b| {
            step_of(slots, a.output)
                .cmp(&step_of(slots, b.output))
                .then(a.asked.total_cmp(&b.asked))
        });
        (jobs, undecided)
    }

    /// Prompts are read in the order of their arrival, so the first tokens that were `seen` bracket this one's prefill.
    fn search(
        &self,
        (job, request): (Job, &Followed<Tag>),
        seen: &[Job],
        slots: &[Slot],
        unclaimed: &mut [f64],
        is_ours: bool,
        may_wait: bool,
    ) -> Search {
        let latest = &slots[slots.len() - 1];
        let (work, opening) = (self.work_in(latest, job.prompt), self.opening(request));
        let outputs = |asked: Range<f64>| {
            seen.iter().filter(move |it| asked.contains(&it.asked)).map(|it| it.output)
        };
        let due =
            outputs(f64::MIN..job.asked).fold(job.asked.max(request.first_in_line_at), f64::max);
        let due = due.max(opening.unwrap_or(0.0) - work.miss.min(LONGEST_WAIT_MS));
        // While a long prompt is being tokenized, shorter ones that came after it can reach the engine first.
        let later = job.asked + TOKENIZING * work.hit..f64::MAX;
        let passed = outputs(later).filter(|output| *output >= due).fold(job.output, f64::min);
        let patience = (NEARBY_STEPS as f64 * latest.step_ms + work.hit).min(LONGEST_WAIT_MS / 2.0);
        // An engine that is at its limit lets a prompt in only when a request leaves, however long that takes.
        let lacks_room = self.known.limits.share_in_use(latest.step.load.batch) > NEAR_PEAK;
        let is_open_ended = if request.asked.streams { opening.is_none() } else { lacks_room };
        let until = if is_open_ended { f64::MAX } else { due + patience };
        let until = until.min(passed).min(request.ended_at.unwrap_or(f64::MAX));
        let first =
            slots.partition_point(|slot| !slot.began_after(job.asked)).max(step_of(slots, due));
        // If it may be on another engine, it needs a closer fit.
        let share = if is_ours { LIKE_NEXT_STEP } else { 2.0 * LIKE_NEXT_STEP };
        let least =
            if self.known.curves.knows_prefill() || !is_ours { share * work.hit } else { 0.0 };
        let within = first..(step_of(slots, until) + 1).min(slots.len());
        let found = find_unseen(slots, unclaimed, within, least, work)
            .filter(|_| until > slots[0].step.from);
        if lacks_room && found.is_none() && until == f64::MAX {
            return Search::InQueue;
        }
        if may_wait && found.map_or(until > latest.step.to, |last| last + 1 == slots.len()) {
            return Search::OpenFrom(due);
        }
        // A prompt that is small or cached leaves no trace, and was read as soon as it was due.
        let gave_up =
            request.asked.streams && request.first_chunk.is_none() && request.ended_at.is_some();
        let last = found.or((is_ours && !gave_up).then_some(first.min(step_of(slots, until))));
        last.and_then(|last| slots.get(last))
            .map_or(Search::NotHere, |slot| Search::EndsAt(slot.step.to.min(passed)))
    }

    /// Whether this step may have held a prompt that we cannot place: one that streams nothing and was taken for another
    /// engine's, or one that we never saw.
    pub fn may_have_strays(&self, step: &Step) -> bool {
        step.from < self.latest_stray + LONGEST_WAIT_MS || self.may_have_unread(step)
    }

    pub fn may_have_unread(&self, step: &Step) -> bool {
        self.unread.is_some_and(|unread| step.from < unread.prefilled_by)
    }

    pub fn work_in(&self, slot: &Slot, prompt: Prompt) -> Work {
        work_of(&self.known.curves, prompt, slot.step.load.batch.sequences, slot.step_ms)
    }

    fn claim(&self, job: &Job, slots: &[Slot], requests: &Requests<Tag>) -> Claim {
        let last_step = step_of(slots, job.output);
        let Work { hit, miss, most } = self.work_in(&slots[last_step], job.prompt);
        let step = slots[last_step].step;
        // Where no stream timed the steps, a wait may be anything, and only the model says how much was this prompt.
        let most = match step.view {
            View::InStep if self.may_have_strays(&step) => {
                most.min(miss * (1.0 + LIKE_NEXT_STEP) + slots[last_step].step_ms)
            }
            View::InStep if !self.known.reads_prompts_elsewhere() => most,
            View::Blind if job.kind == JobKind::Unseen => 0.0,
            View::Blind if self.may_have_unread(&step) && !self.known.curves.knows_prefill() => 0.0,
            View::Blind if step.load.batch.sequences < 0.5 && !self.may_have_unread(&step) => most,
            View::Blind if self.known.curves.model.is_none() => 0.0,
            _ => most.min(miss * (1.0 + PROMPT_ERROR / 2.0)),
        };
        let [hit, miss] = if job.kind == JobKind::Unfinished { [0.0, most] } else { [hit, miss] };
        let booked = requests[job.ticket].prefill.work_ms;
        let rest = |ms: f64| (ms - booked).max(ms * PROMPT_ERROR).max(1e-3);
        Claim {
            asked: job.asked,
            age: job.prompt.age,
            last_step,
            work: Work { hit: rest(hit), miss: rest(miss), most: (most - booked).max(0.0) },
        }
    }
}
