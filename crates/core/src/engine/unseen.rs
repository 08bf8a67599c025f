//! Finds the prefill that no first token shows: that of a request which is not streamed, whose output is held back, or
//! whose client gave up. Prompts are read in the order of their arrival, so the first tokens of others bracket it.

use std::ops::Range;

use super::events::{Followed, Requests};
use super::knowledge::Knowledge;
use super::placing::{TimedStep, Work, step_of};
use super::streams::{Job, JobKind, Streams};
use super::surroundings::Surroundings;
use super::tuning::*;

enum Finding {
    EndsAt(f64),
    /// It may yet turn out to have been read, from this instant on.
    OpenFrom(f64),
    /// It is still waiting for room, and so are those behind it.
    InQueue,
    NotHere,
}

/// A search of some steps, of which there is at least one.
pub struct Search<'a> {
    pub timed_steps: &'a [TimedStep],
    pub known: &'a Knowledge,
    pub streams: &'a Streams,
    pub around: &'a Surroundings,
    /// A record can wait no longer.
    pub is_forced: bool,
}

impl Search<'_> {
    /// The prefills that ended in these steps, seen or not, in order. With them, the instant from which one more may yet
    /// turn out to have been read.
    pub fn jobs<Tag>(&self, requests: &Requests<Tag>) -> (Vec<Job>, f64) {
        let Self { timed_steps, known, streams, around, is_forced } = *self;
        let latest = &timed_steps[timed_steps.len() - 1];
        let ended = streams.jobs.iter().filter(|job| job.output <= latest.step.to);
        let (mut unseen, mut jobs): (Vec<Job>, Vec<Job>) =
            ended.partition(|job| job.kind == JobKind::Unseen);
        let mut unclaimed: Vec<_> = timed_steps.iter().map(|timed| timed.excess).collect();
        for job in &jobs {
            let steps =
                step_of(timed_steps, job.asked.min(job.output))..=step_of(timed_steps, job.output);
            take_backwards(&mut unclaimed[steps], known.work_in(latest, job.prompt).hit);
        }
        let (mut next_in_line, mut is_behind_stream) = (None, false);
        for (ticket, request, is_only_here) in around.unplaced(requests) {
            let job = Job::unseen(ticket, request);
            // Most servers send a role just before the first chunk, which the sorter may still hold.
            let has_opened =
                streams.opening(request).is_some_and(|at| at + latest.step_ms < around.now);
            if !request.awaits_output() || (is_only_here && has_opened) {
                unseen.extend((!is_behind_stream).then_some(job));
            } else if !streams.has_passed(request, known) {
                is_behind_stream |= is_only_here;
                // One that another engine could have is suspected only once it has waited as long as such a prefill takes.
                if is_only_here || around.now - job.asked > LONGEST_WAIT_MS / 2.0 {
                    next_in_line.get_or_insert(Job {
                        output: latest.step.to,
                        kind: JobKind::Unfinished,
                        ..job
                    });
                }
            }
        }
        let (mut undecided, mut is_queued) = (f64::MAX, false);
        for job in unseen {
            if is_queued && job.output == f64::MAX && requests[job.ticket].ended_at.is_none() {
                continue;
            }
            match self.find(job, &requests[job.ticket], &jobs, &mut unclaimed) {
                Finding::EndsAt(output) => jobs.push(Job { output, ..job }),
                Finding::OpenFrom(due) => undecided = undecided.min(due),
                Finding::InQueue => is_queued = true,
                Finding::NotHere => {}
            }
        }
        jobs.extend(
            next_in_line.filter(|it| is_forced && latest.is_slow() && it.asked < it.output),
        );
        let last_step = |job: &Job| step_of(timed_steps, job.output);
        jobs.sort_by(|a, b| last_step(a).cmp(&last_step(b)).then(a.asked.total_cmp(&b.asked)));
        (jobs, undecided)
    }

    /// `unclaimed` is each step's excess, less the work of the `others` that were read in it. This prompt's is taken from it.
    fn find<Tag>(
        &self,
        job: Job,
        request: &Followed<Tag>,
        others: &[Job],
        unclaimed: &mut [f64],
    ) -> Finding {
        let Self { timed_steps, known, .. } = *self;
        let (latest, has_output) = (&timed_steps[timed_steps.len() - 1], job.output < f64::MAX);
        let is_only_here = has_output || self.around.unplaced.contains(&(job.ticket, true));
        let (work, opening) = (known.work_in(latest, job.prompt), self.streams.opening(request));
        let outputs = |asked: Range<f64>| {
            others.iter().filter(move |it| asked.contains(&it.asked)).map(|it| it.output)
        };
        let due =
            outputs(f64::MIN..job.asked).fold(job.asked.max(request.first_in_line_at), f64::max);
        let due = due.max(opening.unwrap_or(0.0) - work.miss.min(LONGEST_WAIT_MS));
        // While a long prompt is being tokenized, shorter ones that came after it can reach the engine first. Such a
        // prompt's output ends the search only if it comes late enough for this one to have been read before it.
        let tokenized = job.asked + known.tokenizing_ms(job.prompt, latest.step_ms);
        let close = outputs(job.asked..tokenized).filter(|output| *output >= due + work.hit);
        let later = outputs(tokenized..f64::MAX).filter(|output| *output >= due);
        let passed = close.chain(later).fold(job.output, f64::min);
        // An engine that is at its limit lets a prompt in only when a request leaves, however long that takes.
        let load = latest.step.load;
        let lacks_room = load.waiting > 0.5 && known.limits.share_in_use(load.batch) > NEAR_PEAK;
        let is_open_ended = if request.asked.streams { opening.is_none() } else { lacks_room };
        let patience = (NEARBY_STEPS as f64 * latest.step_ms + work.hit).min(LONGEST_WAIT_MS / 2.0);
        let until = if is_open_ended { passed } else { passed.min(due + patience) };
        let until = until.min(request.ended_at.unwrap_or(f64::MAX));

        let first = timed_steps
            .partition_point(|timed| !timed.began_after(job.asked))
            .max(step_of(timed_steps, due));
        let within = first..(step_of(timed_steps, until) + 1).min(timed_steps.len());
        // If it may be on another engine, it needs a closer fit.
        let strictness = if is_only_here { f64::from(known.curves.knows_prefill()) } else { 2.0 };
        let least = strictness * LIKE_NEXT_STEP * work.hit;
        let fits = |excess: f64, may_grow: bool| match is_only_here {
            true => may_grow || excess >= least,
            false => (least..work.most).contains(&excess),
        };
        let found = slow_run(timed_steps, unclaimed, within, fits, work)
            .filter(|_| until > timed_steps[0].step.from);
        let may_go_on = found.map_or(until > latest.step.to, |last| last + 1 == timed_steps.len());
        if lacks_room && found.is_none() && until == f64::MAX {
            return Finding::InQueue;
        } else if may_go_on && !self.is_forced && !has_output {
            return Finding::OpenFrom(due);
        }
        // A prompt that is small or cached leaves no trace, and was read as soon as it was due.
        let gave_up =
            request.asked.streams && request.first_chunk.is_none() && request.ended_at.is_some();
        let last =
            found.or((is_only_here && !gave_up).then_some(first.min(step_of(timed_steps, until))));
        let timed = last.and_then(|last| timed_steps.get(last));
        timed.map_or(Finding::NotHere, |timed| Finding::EndsAt(timed.step.to.min(passed)))
    }
}

/// Takes a prefill of so many `ms` out of the excess of the steps up to its end.
fn take_backwards(unclaimed: &mut [f64], mut ms: f64) {
    for excess in unclaimed.iter_mut().rev() {
        let taken = ms.min(*excess);
        (*excess, ms) = (*excess - taken, ms - taken);
        if ms <= 0.0 {
            return;
        }
    }
}

/// The last step of a prefill, in the first run of slow steps that begins `within` these and whose excess `fits`.
/// The second argument of `fits` says that the run reaches the latest step, and so may yet grow.
fn slow_run(
    timed_steps: &[TimedStep],
    unclaimed: &mut [f64],
    within: Range<usize>,
    fits: impl Fn(f64, bool) -> bool,
    work: Work,
) -> Option<usize> {
    let is_slow = |step: usize| timed_steps.get(step).is_some_and(TimedStep::is_surely_slow);
    let begins_run = |step: &usize| is_slow(*step) && (*step == within.start || !is_slow(step - 1));
    for first in within.clone().filter(begins_run) {
        let last = (first..).take_while(|step| is_slow(*step)).last()?;
        let excess: f64 = unclaimed[first..=last].iter().sum();
        if excess > timed_steps[first].step_ms / 2.0 && fits(excess, last + 1 == timed_steps.len())
        {
            // A run that is too long for this prompt goes on with those behind it.
            let is_done = |step: &usize| unclaimed[first..=*step].iter().sum::<f64>() >= work.miss;
            let last =
                (first..last).find(|step| excess > work.most && is_done(step)).unwrap_or(last);
            take_backwards(&mut unclaimed[first..=last], work.hit);
            return Some(last);
        }
    }
    None
}
