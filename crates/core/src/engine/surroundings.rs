//! What an engine is told of the requests that are not known to be its own, and when those may have slowed its steps.

use super::events::{Followed, Requests, Ticket};
use super::steps::Step;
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
    /// Until this instant, the engine may be reading a prompt that will show no first token, and that has not been found.
    unfound_until: f64,
    unread: Option<UnreadPrompts>,
}

/// The requests that we could not read. Prompts are read in order, so theirs are done once a later request has output.
#[derive(Clone, Copy)]
struct UnreadPrompts {
    arrived_by: f64,
    prefilled_by: f64,
}

impl BlindSpots {
    pub fn update<Tag>(&mut self, around: &Surroundings, requests: &Requests<Tag>, jobs: &[Job]) {
        // A request that can only be on this engine is searched for by `unseen`, and opens a blind spot if that fails.
        for (_, request, is_only_here) in around.unplaced(requests) {
            if !is_only_here && !request.asked.streams {
                self.expect_prefill(request.waits_since());
            }
        }
        self.unread = around.unread_until.map(|arrived_by| {
            let known = self.unread.filter(|it| it.arrived_by == arrived_by);
            let later =
                jobs.iter().filter(|it| it.kind != JobKind::Again && it.asked >= arrived_by);
            let outputs = later.map(|job| job.output).chain(known.map(|it| it.prefilled_by));
            UnreadPrompts { arrived_by, prefilled_by: outputs.fold(f64::MAX, f64::min) }
        });
    }

    /// A prefill that will not be placed may begin soon after this instant.
    pub fn expect_prefill(&mut self, at: f64) {
        self.unfound_until = self.unfound_until.max(at + LONGEST_WAIT_MS);
    }

    /// Whether this step may hold a prefill that we could not place.
    pub fn cover(&self, step: &Step) -> bool {
        step.from < self.unfound_until || self.has_unread(step)
    }

    pub fn has_unread(&self, step: &Step) -> bool {
        self.unread.is_some_and(|unread| step.from < unread.prefilled_by)
    }
}
