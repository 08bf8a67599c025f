//! Divides one step's time: how much of it was decoding, prefill, a pause or unknown, and whether a prompt was kept out.

use super::knowledge::Knowledge;
use super::placing::TimedStep;
use super::steps::View;
use super::streams::JobKind;
use super::surroundings::BlindSpots;
use super::timeline::{Total, Totals};
use super::tuning::*;
use super::window::Entry;
use record::{Batch, QueueFor};

/// What looks like one step may be several. Its time is laid out in this order: decoding without prompts (`plain`), time
/// that nothing explains (`left`), and then the steps that read prompts. All are milliseconds.
#[derive(Default)]
pub struct Division {
    pub plain: f64,
    /// What neither decoding nor prefill explains, and whether there is evidence that the whole engine stood still.
    pub left: f64,
    pub is_pause: bool,
    pub prompt_steps: f64,
    /// The part of `prompt_steps` that was not decoding.
    pub prefill: f64,
    /// The limit that the engine was at while a prompt was overdue, and whether that is believed to have kept it out.
    lacking: Option<QueueFor>,
    pub keeps_out: bool,
    /// A prompt that has not been placed may have been read in it.
    pub may_hide_prompt: bool,
}

impl Division {
    /// `goes_on` says that one of its prompts was begun in an earlier step.
    pub fn new(entry: &Entry, goes_on: bool, known: &Knowledge, blind_spots: &BlindSpots) -> Self {
        let TimedStep { step, round_ms, step_ms, .. } = *entry.timed;
        let prefill = entry.portions.iter().map(|portion| portion.ms).sum();
        let has_prompts = !entry.portions.is_empty() || !entry.ends.is_empty();
        let left = left_over(entry.timed, prefill, has_prompts, known);
        let prompt_steps = match has_prompts {
            // Once a prefill has begun, each step reads a part of it.
            true if goes_on => step.length() - left,
            true => (prefill + step_ms).min(step.length() - left),
            false => 0.0,
        };
        let is_pause = left > PAUSE_STEPS * round_ms
            && step.view != View::Blind
            && step.load.streams > 1.5
            && !step.is_late
            && !blind_spots.cover(&step)
            && step.rounds < STALL_ROUNDS;
        let plain = step.length() - left - prompt_steps;
        Self { plain, left, is_pause, prompt_steps, prefill, ..Self::default() }
    }

    /// Looks for a prompt that should have been let into the plain time, and for the limit that kept it out.
    pub fn check_queue(&mut self, entry: &Entry, known: &mut Knowledge, blind_spots: &BlindSpots) {
        let TimedStep { step, step_ms, excess, .. } = *entry.timed;
        let last_chance = step.to - self.prompt_steps - self.plain.min(step_ms);
        let next =
            entry.window.jobs[entry.ends.end..].iter().find(|job| job.kind != JobKind::Unseen);
        let waiting =
            next.map(|job| (job.asked, job.prompt)).into_iter().chain(entry.window.first_waiting);
        let overdue = waiting
            .filter(|_| self.plain > step_ms / 2.0 && step.view != View::Blind)
            .find(|(asked, prompt)| {
                asked + known.tokenizing_ms(*prompt, step_ms) + PLANNED_STEPS * step_ms
                    < last_chance
            });
        // A prompt that we could not read may have filled this step, which keeps others out as a lack of room does.
        let is_crowded_out =
            blind_spots.has_unread(&step) && excess - self.prefill > SLOW * step_ms;
        let tokens = overdue.filter(|_| !is_crowded_out).map(|(_, prompt)| prompt.tokens());
        known.limits.note(step.load, step.length());
        self.lacking = tokens.and_then(|tokens| known.limits.lacking(step.load.batch, tokens));
        self.keeps_out = self.lacking.is_some() && known.limits.are_believed(step.load.waiting);
        self.may_hide_prompt =
            (overdue.is_some() && !self.keeps_out && !known.is_elsewhere.holds())
                || blind_spots.cover(&step);
    }

    /// What the time before the prompts' steps adds to the engine's totals, and what those steps add.
    pub fn totals(&self, timed: &TimedStep, known: &Knowledge, is_sorted: bool) -> [Totals; 2] {
        let mut before = decoding(timed, self.plain, self.lacking, known);
        before[if self.is_pause { Total::Pause } else { Total::Unknown }] = self.left;
        let mut reading = decoding(timed, (self.prompt_steps - self.prefill).max(0.0), None, known);
        (reading[Total::Prefill], reading[Total::PromptSteps]) = (self.prefill, self.prompt_steps);
        if !is_sorted {
            (before[Total::Unsorted], reading[Total::Unsorted]) =
                (self.plain + self.left, self.prompt_steps);
        }
        [before, reading]
    }
}

/// What neither decoding nor prefill explains. Less than a round is taken for jitter.
fn left_over(timed: &TimedStep, prefill: f64, has_prompts: bool, known: &Knowledge) -> f64 {
    let (step, left) = (timed.step, timed.least_excess() - prefill);
    match step.view {
        View::Blind if has_prompts => timed.excess - prefill,
        View::Blind => step.length(),
        // No step nearby says how long this one should have taken, and the curve has seen no such batch.
        View::InTurns if known.curves.is_beyond(step.load.batch.sequences / 2.0) => 0.0,
        _ if left > timed.round_ms => left,
        _ => 0.0,
    }
}

/// Divides `ms` of decoding among the sequences, as the curves would.
fn decoding(timed: &TimedStep, ms: f64, lacking: Option<QueueFor>, known: &Knowledge) -> Totals {
    use Total::*;
    let (load, mut totals) = (timed.step.load, Totals::default());
    let Batch { sequences, context } = load.batch;
    (totals[Decoding], totals[Alone], totals[Rounds]) = (ms, ms, ms / timed.round_ms);
    if let Some(model) = &known.curves.model {
        let mut rounds = ms / model.decode_ms(load.batch).max(1e-3);
        // If a batch beyond any so far is slower than modelled, its size is the reason.
        if known.curves.is_beyond(sequences) {
            rounds = rounds.min(totals[Rounds]);
        }
        totals[Alone] = rounds * model.decode.at(1.0);
        totals[PerToken] = rounds * model.context_token_ns / 1e6;
        // Each sequence loses this much to the size of the batch, and so costs the others as much in turn.
        totals[HarmPerSequence] = (ms - totals[Alone] - totals[PerToken] * context).max(0.0);
        totals[PerSequence] = totals[HarmPerSequence] / sequences.max(1.0);
        totals[HarmPerToken] = totals[PerToken] * (sequences - 1.0).max(0.0);
    }
    if let Some(lacking) = lacking {
        let (out_of, harm, held) = match lacking {
            QueueFor::Slots => (OutOfSlots, HarmPerSequence, sequences),
            _ => (OutOfMemory, HarmPerToken, context),
        };
        let waiting = if known.limits.are_believed(load.waiting) { load.waiting } else { 0.0 };
        totals[out_of] = ms;
        totals[harm] += ms * waiting / held.max(1.0);
    }
    totals
}
