//! What an engine is told of the requests that are not known to be its own, and when those may have slowed its steps.

use super::events::{Followed, Requests, Ticket};
use super::steps::{Step, View};
use super::streams::{Job, JobKind};
use super::tuning::LONGEST_WAIT_MS;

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
        let all = self
            .unplaced
            .iter()
            .map(|(ticket, is_only_here)| (*ticket, &*requests[*ticket], *is_only_here));
        all.filter(|(_, request, _)| request.is_unplaced())
    }
}

/// The steps that may have held a prompt which we cannot place. Their excess must not be called a pause, be blamed on
/// another prompt, or be learnt as decoding.
#[derive(Default)]
pub struct BlindSpots {
    /// The latest arrival among the requests that stream nothing, and that another engine could have had too.
    latest_stray: Option<f64>,
    /// The same for all whose output is not streamed, or is held back. With a stream interval no single step shows, so
    /// nor does their prefill.
    latest_unseen: Option<f64>,
    unread: Option<UnreadPrompts>,
    /// When a prompt without a first token was last placed in steps that were too short to have read it.
    pub latest_guess: Option<f64>,
}

/// The requests that we could not read. Prompts are read in order, so theirs are done once a later request has output.
#[derive(Clone, Copy)]
struct UnreadPrompts {
    arrived_by: f64,
    prefilled_by: f64,
}

impl BlindSpots {
    pub fn update<Tag>(&mut self, around: &Surroundings, requests: &Requests<Tag>, jobs: &[Job]) {
        for (_, request, is_only_here) in around.unplaced(requests) {
            let arrival = (!request.asked.streams).then(|| request.waits_since());
            let latest =
                if is_only_here { &mut self.latest_unseen } else { &mut self.latest_stray };
            *latest = arrival.into_iter().chain(*latest).reduce(f64::max);
        }
        let held_back = jobs.iter().filter(|it| it.kind == JobKind::Unseen).map(|it| it.asked);
        self.latest_unseen = held_back.chain(self.latest_unseen).reduce(f64::max);
        self.unread = around.unread_until.map(|arrived_by| {
            let known = self.unread.filter(|it| it.arrived_by == arrived_by);
            let later =
                jobs.iter().filter(|it| it.kind != JobKind::Again && it.asked >= arrived_by);
            let outputs = later.map(|job| job.output).chain(known.map(|it| it.prefilled_by));
            UnreadPrompts { arrived_by, prefilled_by: outputs.fold(f64::MAX, f64::min) }
        });
    }

    /// The prompt may be one that streams nothing and was taken for another engine's, or one that we never saw.
    pub fn cover(&self, step: &Step) -> bool {
        let unseen = self.latest_unseen.filter(|_| step.view == View::InTurns);
        self.latest_stray.iter().chain(&unseen).any(|at| step.from < at + LONGEST_WAIT_MS)
            || self.has_unread(step)
    }

    /// Whether nothing that we failed to place could explain a step's excess.
    pub fn allow_pause(&self, step: &Step) -> bool {
        !self.cover(step) && self.latest_guess.is_none_or(|at| step.from >= at + LONGEST_WAIT_MS)
    }

    pub fn has_unread(&self, step: &Step) -> bool {
        self.unread.is_some_and(|unread| step.from < unread.prefilled_by)
    }
}
