//! Explains one engine. It *books* each step once enough of what follows it is known, and then settles the requests
//! that were waiting for that step.

use super::books::Books;
use super::division::Division;
use super::elsewhere::{Elsewhere, Wait};
use super::events::{Followed, Requests, Ticket};
use super::knowledge::Knowledge;
use super::learning::Learner;
use super::placing::TimedStep;
use super::saturation::Saturation;
use super::steps::{Step, View};
use super::streams::{Job, JobKind, Span, Streams};
use super::surroundings::{BlindSpots, Surroundings};
use super::timeline::Total;
use super::tuning::*;
use super::unseen::Search;
use super::window::{Entry, Window};
use record::{EngineCosts, QueueFor};

/// More unbooked steps than this are booked, whatever may still come.
const MOST_STEPS: usize = 1024;
/// How often a record carries the engine's curves.
const CURVES_EVERY_MS: f64 = 10_000.0;

pub struct Accountant<Tag> {
    pub name: String,
    pub known: Knowledge,
    pub streams: Streams,
    pub books: Books<Tag>,
    blind_spots: BlindSpots,
    elsewhere: Elsewhere<Tag>,
    learner: Learner,
    saturation: Saturation,
    /// When a record last carried the curves.
    curves_sent: f64,
}

impl<Tag: Clone + Default + PartialEq> Accountant<Tag> {
    pub fn new(id: usize, name: String, known: Knowledge, since: f64) -> Self {
        let (streams, books) = (Streams::new(id, since), Books::starting_at(since));
        let (blind_spots, elsewhere, learner, saturation) = Default::default();
        Self {
            name,
            known,
            streams,
            books,
            blind_spots,
            elsewhere,
            learner,
            saturation,
            curves_sent: f64::MIN,
        }
    }

    /// A request that ran here has ended, or its chunks are no longer this engine's.
    pub fn leave(&mut self, ticket: Ticket, request: &mut Followed<Tag>, at: f64) {
        self.streams.leave(ticket, request, at);
        if let Some(tokens) = request.ending.and_then(|ended| ended.input_tokens) {
            self.known.note_stated_tokens(request.asked.prompt, tokens);
        }
    }

    /// Settles a request that gave up before its prefill was seen to begin.
    pub fn settle_abandoned(&mut self, request: &mut Followed<Tag>, at: f64) {
        let (asked, waiting) = (request.waits_since(), self.streams.steps.load.waiting);
        self.books.settle_wait(request, asked..at, None, waiting, &mut self.known.limits);
        self.books.charge_prompts(request, asked, at);
        request.engine = Some(self.streams.engine);
    }

    pub fn forget_before(&mut self, instant: f64) {
        self.books.forget_before(instant);
        self.elsewhere.prefills.forget_before(instant);
    }

    pub fn costs(&self, with_curves: bool) -> Option<EngineCosts> {
        self.known.costs(self.streams.steps.steps_per_round(), with_curves)
    }

    /// The curves would double a record's size, so few carry them.
    pub fn costs_for_record(&mut self, ended: f64) -> Option<EngineCosts> {
        let has_curves = ended - self.curves_sent >= CURVES_EVERY_MS;
        let costs = self.costs(has_curves)?;
        self.curves_sent = if has_curves { ended } else { self.curves_sent };
        Some(costs)
    }

    /// Near one when more traffic would mostly queue. Time in which nothing ran counts as zero.
    pub fn saturation(&self, now: f64) -> Option<f64> {
        let steps = &self.streams.steps;
        let is_idle = steps.load.batch.sequences + steps.load.waiting < 0.5;
        let idle_ms = if is_idle { (now - steps.cut_at).max(0.0) } else { 0.0 };
        self.known.curves.has_enough_rows().then(|| self.saturation.after_idle(idle_ms))
    }

    pub fn advance(&mut self, around: &Surroundings, requests: &mut Requests<Tag>) {
        self.blind_spots.update(around, requests, &self.streams.jobs);
        if self.streams.steps.settled_interval().is_some_and(|it| self.known.note_interval(it)) {
            self.streams.steps.count_tokens_anew();
        }
        let is_idle = self.streams.steps.load.streams < 0.5;
        self.streams.steps.cut(if is_idle { around.wanted_until } else { around.overdue_until });
        let steps = &self.streams.steps.ended;
        let forced = steps.partition_point(|step| step.from < around.overdue_until);
        let forced = forced.max(if steps.len() > MOST_STEPS { MOST_STEPS / 2 } else { 0 });
        // The latest step may still get first tokens, and a step is judged by those that follow it.
        let is_old = |step: &Step| {
            around.now - step.to > if is_idle { self.books.step_ms } else { LOOKAHEAD_MS }
        };
        let ripe = steps.partition_point(is_old).max(steps.len().saturating_sub(NEARBY_STEPS));
        if ripe.max(forced) > 0 {
            self.book_steps(ripe, forced, around, requests);
        }
        // A first token can come so late after its step that the step has been booked.
        let booked = self.books.timeline.booked_until();
        while let Some(job) = self.streams.jobs.iter().find(|job| job.output <= booked) {
            self.end_prefill(*job, None, around, requests);
        }
        self.settle_spans(around, requests);
    }

    fn book_steps(
        &mut self,
        ripe: usize,
        forced: usize,
        around: &Surroundings,
        requests: &mut Requests<Tag>,
    ) {
        let Self { known, streams, .. } = &*self;
        let first = around
            .unplaced(requests)
            .find(|(_, request, is_only_here)| *is_only_here || request.awaits_output());
        let unplaced_since = first.map_or(f64::MAX, |(_, request, _)| request.waits_since());
        let (is_forced, is_idle) = (forced > 0, streams.steps.load.streams < 0.5);
        let timed_steps = self.learner.plain_steps.timed_steps(
            streams,
            &known.curves,
            unplaced_since,
            is_forced || is_idle,
        );
        let Some(timed_steps) = &timed_steps else { return };
        let search = Search { timed_steps, known, streams, around, is_forced };
        let Some(window) = Window::new(&search, &self.blind_spots, requests, ripe, forced) else {
            return;
        };
        for (number, timed) in timed_steps[..window.bookable].iter().enumerate() {
            if !self.book(&window.entry(number, timed), number < forced, around, requests) {
                break;
            }
        }
    }

    /// Returns false if the step has to wait, since a prompt that has shown nothing yet may account for it.
    fn book(
        &mut self,
        entry: &Entry,
        must: bool,
        around: &Surroundings,
        requests: &mut Requests<Tag>,
    ) -> bool {
        let timed @ &TimedStep { step, step_ms, .. } = entry.timed;
        // With a stream interval this may be several steps, so a request can leave in it and make room for its prompts.
        let departure = self.streams.last_departure_before(step.to - step_ms / 2.0);
        self.books.last_departure = departure.or(self.books.last_departure);
        let goes_on =
            entry.portions.iter().any(|it| entry.window.jobs[it.claim].has_begun(requests));
        let mut division = Division::new(entry, goes_on, &self.known, &self.blind_spots);
        let left = division.left;
        // A prompt whose first token has come may have been given too little, as before a long one has been timed.
        let ending = entry.window.jobs[entry.ends.start..].iter().take(entry.ends.len() + 1);
        let ending =
            ending.filter(|job| job.kind != JobKind::Again).map(|job| &*requests[job.ticket]);
        let unplaced = around.unplaced(requests).map(|(_, request, _)| request);
        let in_line = ending.enumerate().chain(unplaced.enumerate());
        for (place, request) in in_line.take_while(|_| left > PAUSE_STEPS * step_ms) {
            if self.can_account_for(request, timed, left, place == 0) {
                if !must && request.awaits_output() {
                    return false;
                }
                division.is_pause = false;
            }
        }
        self.streams.steps.ended.pop_front();
        division.check_queue(entry, &mut self.known, &self.blind_spots);
        self.books.add_step(
            timed,
            &division,
            division.totals(timed, &self.known, around.is_sorted),
        );
        let work = self.books.add_prompts(entry, &division, &self.known, requests);
        self.saturation.note(timed, &division, &self.known);
        self.learner.learn(entry, &division, work, &self.streams.steps, &mut self.known, requests);
        let ended = entry.window.jobs[entry.ends.clone()].iter();
        for job in ended.filter(|job| job.kind != JobKind::Unfinished) {
            self.end_prefill(*job, Some(timed), around, requests);
        }
        self.settle_spans(around, requests);
        true
    }

    /// Whether a request whose prefill has not been booked can account for so many `ms` of a step.
    fn can_account_for(
        &self,
        request: &Followed<Tag>,
        timed: &TimedStep,
        ms: f64,
        is_first: bool,
    ) -> bool {
        let (asked, work) =
            (request.waits_since(), self.known.work_in(timed, request.asked.prompt));
        // A prompt that the engine has been passing over is let in only when another request leaves.
        let wait = self.books.timeline.between(asked, timed.step.from);
        // A step with unknown time may have been this prompt's own.
        let passed_over = wait.plain_ms() - wait[Total::Unknown];
        let is_due = !request.asked.streams
            || (is_first && self.books.follows_departure(PLANNED_STEPS))
            || passed_over <= ROOM_STEPS * timed.step_ms + TOKENIZING * work.miss.min(ms);
        let is_open = request.ended_at.is_none_or(|ended| ended > timed.step.from);
        is_open && is_due && timed.may_have_read(asked) && work.most > ms
    }

    /// The latest step that was booked has ended a prefill. `timed` is that step, unless the first token came too late.
    fn end_prefill(
        &mut self,
        job: Job,
        timed: Option<&TimedStep>,
        around: &Surroundings,
        requests: &mut Requests<Tag>,
    ) {
        let (at, request) = (self.books.timeline.booked_until(), &mut requests[job.ticket]);
        // Only a first chunk or a resumed stream lists a job, so this may remove none.
        let is_listed = |it: &mut Job| it.ticket == job.ticket && it.asked == job.asked;
        request.unsettled -= self.streams.jobs.extract_if(.., is_listed).count() as u32;
        if job.kind == JobKind::Again {
            return;
        }
        if job.was_not_found(request.prefill.work_ms, self.books.step_ms, &self.known) {
            self.blind_spots.expect_prefill(at);
            // A stream interval hides many a prefill, so a failed search then says little.
            request.is_assumed = !request.asked.streams && !self.streams.steps.takes_turns();
        }
        let (waiting, step_ms) = (self.streams.steps.load.waiting, self.books.step_ms);
        let ready = match job.kind == JobKind::Seen && self.known.reads_prompts_elsewhere() {
            true => self.elsewhere.ready_at(job, at, &self.books, &self.known),
            false => job.asked,
        };
        let since_ready = Job { asked: ready, ..job };
        self.books.settle_prefill(since_ready, request, at, timed, waiting, &mut self.known);
        self.books.charge_prompts(request, ready, at);
        if job.kind == JobKind::Seen {
            let (cost_ms, was_kept_out) =
                (request.account.prefill_work_ms, request.account.was_kept_out());
            let ended = if was_kept_out { ready } else { at };
            let decoder = self.books.timeline.between(job.asked, ended);
            if self.known.is_elsewhere.holds() {
                let waiting = around.unplaced(requests).filter(|(_, it, _)| it.awaits_output());
                let waiting = waiting.map(|(ticket, request, _)| Job::unseen(ticket, request));
                let others = waiting.chain(self.streams.jobs.iter().copied());
                let others = others.filter(|it| it.asked < ended).collect();
                let wait = Wait { job, ended, others, decoder, step_ms };
                self.elsewhere.note(&wait, &mut requests[job.ticket], &mut self.known);
            }
            if around.is_sorted && timed.is_some_and(|timed| timed.step.view != View::Blind) {
                self.known.note_where_read(job.prompt, cost_ms, decoder, was_kept_out, step_ms);
            }
        }
        let request = &mut requests[job.ticket];
        request.prefilled_at = Some(at);
        let is_here = *request.engine.get_or_insert(self.streams.engine) == self.streams.engine;
        if let Some(ended) = request.ended_at.filter(|_| is_here && request.first_chunk.is_none()) {
            self.leave(job.ticket, request, ended);
        }
    }

    fn settle_spans(&mut self, around: &Surroundings, requests: &mut Requests<Tag>) {
        let booked = self.books.timeline.booked_until();
        while let Some((end, ticket, span)) =
            self.streams.spans.pop_front_if(|(end, ..)| *end <= booked)
        {
            requests[ticket].unsettled -= 1;
            match span {
                Span::Run { from } => self.books.settle_run(&mut requests[ticket], from, end),
                Span::SequenceEnded => self.books.last_departure = Some(end),
                Span::Gap(gap) => {
                    if self.books.settle_gap(ticket, gap, end, around.is_sorted, requests) {
                        self.known.limits.has_preempted = true;
                        self.known.limits.note_reached(QueueFor::Memory);
                    }
                }
            }
        }
    }
}
