//! Looks at an engine's unbooked steps together, and says which prompts were read in each.

use std::ops::{Range, RangeInclusive};

use super::events::{Prompt, Requests};
use super::knowledge::{Knowledge, work_of};
use super::placing::{Claim, Portion, TimedStep, Work, place, step_of};
use super::steps::View;
use super::streams::{Job, JobKind};
use super::surroundings::BlindSpots;
use super::tuning::*;
use super::unseen::Search;

pub struct Window {
    /// The prefills that end in these steps, in order.
    pub jobs: Vec<Job>,
    /// For each job: what it added to the steps of earlier windows and of this one together.
    pub whole_ms: Vec<f64>,
    pub claims: Vec<Claim>,
    portions: Vec<Portion>,
    /// How many of the steps may be booked.
    pub bookable: usize,
    /// The first prompt in line that has had no output, and when it came.
    pub first_waiting: Option<(f64, Prompt)>,
}

/// One step of a window, with the prompts that were read in it.
pub struct Entry<'a> {
    pub window: &'a Window,
    pub timed: &'a TimedStep,
    pub portions: &'a [Portion],
    /// The jobs whose prefill it ended.
    pub ends: Range<usize>,
}

impl Window {
    /// The first `ripe` steps may be booked as far as no further prompt can claim them, and the first `forced` ones in
    /// any case. `None` if that leaves none.
    pub fn new<Tag>(
        search: &Search,
        blind_spots: &BlindSpots,
        requests: &Requests<Tag>,
        ripe: usize,
        forced: usize,
    ) -> Option<Self> {
        let Search { timed_steps, known, streams, around, .. } = *search;
        let first_waiting = around.unplaced(requests).find(|(_, it, _)| it.awaits_output());
        let first_waiting = first_waiting.map(|(_, it, _)| (it.waits_since(), it.asked.prompt));
        let (jobs, undecided) = search.jobs(requests);
        // A prompt that has yet to give output may still claim the slow steps back to the last normal ones.
        let is_normal = |timed: &TimedStep| timed.step.is_counted && !timed.is_slow();
        let last_normal =
            timed_steps.windows(HOLE_STEPS).rposition(|run| run.iter().all(is_normal));
        let later = streams.jobs.iter().filter(|job| job.output > streams.steps.cut_at);
        let arrivals = later.map(|job| job.asked).chain(first_waiting.map(|(asked, _)| asked));
        let before = |instant: f64| timed_steps.partition_point(|timed| timed.step.to <= instant);
        let unclaimable =
            before(arrivals.fold(f64::MAX, f64::min)).max(last_normal.map_or(0, |step| step + 1));
        let bookable =
            Some(ripe.min(before(undecided)).min(unclaimable).max(forced)).filter(|it| *it > 0)?;

        let mut whole_ms: Vec<_> =
            jobs.iter().map(|job| requests[job.ticket].prefill.work_ms).collect();
        let last_steps: Vec<_> = jobs.iter().map(|job| step_of(timed_steps, job.output)).collect();
        let claim = |((job, booked), last): ((&Job, &f64), &usize)| {
            let earlier = &last_steps[..last_steps.partition_point(|step| step < last)];
            let steps = earlier.last().copied().unwrap_or(0)..=*last;
            claim(job, *booked, steps, timed_steps, known, blind_spots)
        };
        let mut claims: Vec<_> = jobs.iter().zip(&whole_ms).zip(&last_steps).map(claim).collect();
        let portions = place(timed_steps, &mut claims, known.curves.knows_prefill());
        portions.iter().for_each(|portion| whole_ms[portion.claim] += portion.ms);
        Some(Self { jobs, whole_ms, claims, portions, bookable, first_waiting })
    }

    pub fn entry<'a>(&'a self, step: usize, timed: &'a TimedStep) -> Entry<'a> {
        let portions_before = |step: usize| self.portions.partition_point(|it| it.step < step);
        let ends_before = |step: usize| self.claims.partition_point(|it| it.last_step < step);
        let portions = &self.portions[portions_before(step)..portions_before(step + 1)];
        Entry { window: self, timed, portions, ends: ends_before(step)..ends_before(step + 1) }
    }
}

/// What a job may claim of these steps, beyond the time that has been `booked` to it already. Its `steps` are
/// those from the one that ended the prefill before it to the one that ended its own.
fn claim(
    job: &Job,
    booked: f64,
    steps: RangeInclusive<usize>,
    timed_steps: &[TimedStep],
    known: &Knowledge,
    blind_spots: &BlindSpots,
) -> Claim {
    let (first_step, last_step) = steps.into_inner();
    let TimedStep { step, step_ms, .. } = timed_steps[last_step];
    // An engine that only decodes still reads a preempted context again itself, at about the cost that the prefill GPUs have shown.
    let is_reread = job.kind == JobKind::Again && known.reads_prompts_elsewhere();
    let is_here = is_reread || !known.reads_prompts_elsewhere();
    let curves = if is_reread { &known.waits } else { &known.curves };
    let Work { hit, miss, most } = work_of(curves, job.prompt, step.load.batch.sequences, step_ms);
    // Where no stream timed the steps, a wait may be anything, and only the model says how much was this prompt.
    let modelled = miss * (1.0 + PROMPT_ERROR / 2.0);
    let most = match step.view {
        View::InStep if blind_spots.cover(&step) => {
            most.min(miss * (1.0 + LIKE_NEXT_STEP) + step_ms)
        }
        View::InStep if is_here => most,
        // Some prompt is always being read elsewhere when the engine pauses, so none may claim much of one step. What is
        // spread over many steps is allowed, since it shows that the engine reads prompts itself after all.
        View::InStep => {
            let steps = (last_step + 1).saturating_sub(step_of(timed_steps, job.asked));
            most.min(modelled).min(booked + steps as f64 * step_ms / 2.0)
        }
        View::Blind if job.kind == JobKind::Unseen => 0.0,
        View::Blind if step.load.batch.sequences < 0.5 && !blind_spots.has_unread(&step) => most,
        View::Blind if !known.curves.knows_prefill() => 0.0,
        // A prompt may exceed its modelled cost by as much as the rounds were surely slow.
        View::InTurns if is_here && !blind_spots.cover(&step) => {
            let since = &timed_steps
                [step_of(timed_steps, job.asked).max(first_step).min(last_step)..=last_step];
            let shown = booked + since.iter().map(TimedStep::least_excess).sum::<f64>();
            most.min(modelled.max(shown + step_ms))
        }
        _ => most.min(modelled),
    };
    let [hit, miss] = if job.kind == JobKind::Unfinished { [0.0, most] } else { [hit, miss] };
    let rest = |ms: f64| (ms - booked).max(ms * PROMPT_ERROR).max(1e-3);
    let work = Work { hit: rest(hit), miss: rest(miss), most: (most - booked).max(0.0) };
    Claim { asked: job.asked, age: job.prompt.age, last_step, work, exceeds_model: false }
}
