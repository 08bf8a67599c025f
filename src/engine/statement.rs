//! Writes a request's account into its record, together with what the server stated.

use super::events::Followed;
use crate::record::{
    ByCause, Cause, Delay, EngineCosts, EngineWork, Ledger, Part, PartsSource, QueueFor, Record,
    Stall, TtftParts, Unexplained, to_the_microsecond,
};

const LISTED_CULPRITS: usize = 5;
/// A shorter queue than so many rounds has no reason worth naming.
const NOTABLE_ROUNDS: f64 = 4.0;

/// All that is known of a request once it has left its engine.
pub struct Statement<Tag> {
    pub request: Followed<Tag>,
    pub engine: Option<String>,
    pub costs: Option<EngineCosts>,
    pub unexplained: Option<Unexplained>,
    pub round_ms: f64,
    pub tokens_per_chunk: f64,
    pub bytes_per_token: f64,
}

impl<Tag> Statement<Tag> {
    /// The culprits that a record names, those who cost it most first.
    pub fn culprits(&self) -> Vec<&(Tag, f64)> {
        let is_notable =
            |(_, ms): &&(Tag, f64)| self.engine.is_some() && *ms >= self.round_ms.max(1.0);
        let mut culprits: Vec<_> =
            self.request.account.culprits.0.iter().filter(is_notable).collect();
        culprits.sort_by(|a, b| b.1.total_cmp(&a.1));
        culprits.truncate(LISTED_CULPRITS);
        culprits
    }

    /// `start` is the request's, on the explainer's clock.
    pub fn write_into(&self, record: &mut Record, start: f64, id_of: impl Fn(&Tag) -> String) {
        let (request, account) = (&self.request, &self.request.account);
        let is_explained = self.engine.is_some();
        record.engine.clone_from(&self.engine);
        (record.engine_costs, record.unexplained) = (self.costs, self.unexplained);
        record.delayed_by = self
            .culprits()
            .into_iter()
            .map(|(tag, ms)| Delay { request_id: id_of(tag), ms: to_the_microsecond(*ms) })
            .collect();
        record.delay_caused_ms = is_explained.then(|| to_the_microsecond(account.delay_caused_ms));
        let decode = self
            .costs
            .map(|_| to_the_microsecond(account.decode_work_ms * self.share_decoded(record)));
        let work = EngineWork { prefill: to_the_microsecond(account.prefill_work_ms), decode };
        record.engine_ms = is_explained.then_some(work);

        record.stalls = account.stalls_since(start, &id_of);
        let was_watched = (request.streams && request.engine.is_some())
            || request.chunks == 0 && !record.has_output();
        record.stalled_ms =
            (was_watched || !record.stalls.is_empty()).then(|| account.stalled_ms.rounded());
        record.stalled_others_ms =
            Some(if is_explained { to_the_microsecond(account.stalled_others_ms) } else { 0.0 });
        if !is_explained {
            record
                .stalls
                .iter_mut()
                .for_each(|stall| *stall = Stall { cause: Cause::Unknown, by: None, ..*stall });
            record.stalled_ms =
                record.stalled_ms.map(|it| ByCause { unknown: it.total(), ..ByCause::default() });
        }

        let Some(duration) = record.duration_ms else {
            record.ttft_parts = stated_parts(record);
            return;
        };
        let mut ledger = if is_explained { self.booked(record) } else { Ledger::default() };
        let sent = record.upstream_wait_ms.unwrap_or(0.0).min(duration);
        ledger[Part::Upload] =
            request.asked.map_or(0.0, |asked| (asked - start).clamp(0.0, duration));
        let held = (sent - ledger[Part::Upload]).max(0.0);
        ledger.shift(held, &[Part::Queue], Part::Unknown);
        ledger[Part::Proxy] = held;
        balance(&mut ledger, duration);
        let reasons = QueueFor::ALL.into_iter().zip(account.queued_for);
        let (reason, ms) =
            reasons.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((QueueFor::Prefill, 0.0));
        let is_notable = is_explained && ledger[Part::Queue] >= NOTABLE_ROUNDS * self.round_ms;
        record.queue_for = (is_notable && 2.0 * ms > ledger[Part::Queue]).then_some(reason);

        let inferred = ledger;
        believe_the_server(&mut ledger, record);
        balance(&mut ledger, duration);
        record.time_ms = Some(ledger);
        // Culprits are charged round by round, and the ledger has since been fitted to the duration.
        let charged: f64 = record.delayed_by.iter().map(|delay| delay.ms).sum();
        let share = ((duration - 0.005).max(0.0) / charged).min(1.0);
        record
            .delayed_by
            .iter_mut()
            .for_each(|delay| delay.ms = to_the_microsecond(delay.ms * share));

        let taken = inferred[Part::OwnPrefill] - ledger[Part::OwnPrefill];
        let prefill = account.prefill_steps_ms.filter(|_| is_explained).map(|ms| ms - taken);
        let is_told = prefill.is_some() || (is_explained && !record.has_output());
        record.ttft_parts = parts(
            record,
            is_told.then_some(ledger[Part::Queue]),
            prefill.or(is_told.then_some(0.0)),
        );
    }

    /// Of the rounds that a request without chunks was taken to decode in, the share that its tokens bear out.
    fn share_decoded(&self, record: &Record) -> f64 {
        let tokens = record.total_output_tokens().filter(|_| !self.request.streams);
        let rounds = self.request.account.rounds.max(1.0);
        tokens
            .map_or(1.0, |tokens| ((tokens as f64 / self.tokens_per_chunk + 2.0) / rounds).min(1.0))
    }

    /// The account, with what only the count of its tokens can settle.
    fn booked(&self, record: &Record) -> Ledger {
        let (request, account) = (&self.request, &self.request.account);
        let mut ledger = account.ledger;
        let share = self.share_decoded(record);
        for part in [Part::OwnDecode, Part::OthersDecode] {
            ledger[part] *= share;
        }
        let stated = record.usage.and_then(|usage| usage.output_tokens).map_or(0.0, f64::from);
        let one_by_one = f64::from(request.chunks) * self.tokens_per_chunk;
        let mut unseen_rounds =
            (stated.max(request.tokens) - one_by_one).max(0.0) / self.tokens_per_chunk;
        if request.streams {
            // A few tokens of markup come before any answer.
            let explained = account.unshown_ms.min((unseen_rounds + 5.0) * self.round_ms);
            let is_borne_out =
                request.opened.is_some() || unseen_rounds >= 2.0 || explained < self.round_ms;
            ledger[Part::OwnDecode] +=
                if is_borne_out && request.first_chunk.is_some() { explained } else { 0.0 };
            unseen_rounds -= explained / self.round_ms.max(1e-3);
        }
        // Tokens that were billed and never shown were made in the rounds that it seemed to miss.
        let missed = account.missed.as_deref().cloned().unwrap_or_default();
        if unseen_rounds > 0.6 * missed.rounds + 0.1 * f64::from(request.chunks) {
            ledger.add(&missed.ledger);
        } else {
            ledger[Part::PutAside] += missed.ledger.total();
        }
        ledger
    }
}

/// Makes it add up, to the microsecond. What is missing is unknown. A surplus comes of the jitter of rounds' ends.
fn balance(ledger: &mut Ledger, duration: f64) {
    ledger[Part::Unknown] = 0.0;
    let mut order = Part::ALL;
    order.sort_by_key(|part| !matches!(part, Part::OwnDecode | Part::OwnPrefill));
    *ledger = ledger.rounded();
    ledger.shift(ledger.total() - duration, &order[..order.len() - 1], Part::Unknown);
    ledger[Part::Unknown] = 0.0;
    *ledger = ledger.rounded();
    ledger[Part::Unknown] = to_the_microsecond(duration - ledger.total()).max(0.0);
}

/// A time that the server states is the least that its part can be, since its clock starts later than ours.
fn believe_the_server(ledger: &mut Ledger, record: &Record) {
    use Part::*;
    let stated = record.server_timing.unwrap_or_default();
    if let Some(prefill) = stated.prefill_ms {
        // It is the whole of the steps that worked on the prompt, so its own part is no more.
        ledger.shift(ledger[OwnPrefill] - prefill * 1.1, &[OwnPrefill], Unknown);
    }
    // Ollama's load holds its wait for a free slot too, and the wire has shown that.
    let load = stated.load_ms.unwrap_or(0.0);
    ledger.shift(load, &[Unknown, OwnPrefill], Load);
    if record.queue_for.is_none() {
        ledger.shift(load - ledger[Load], &[Queue], Load);
    }
    ledger.shift(stated.queue_ms.unwrap_or(0.0) - ledger[Queue], &[Unknown, OwnPrefill], Queue);
}

/// The split of the wait for a first token, from nothing but what the server states.
pub fn stated_parts(record: &Record) -> Option<TtftParts> {
    parts(record, None, None)
}

fn parts(record: &Record, queue: Option<f64>, prefill: Option<f64>) -> Option<TtftParts> {
    let wait = record.first_wait_ms()?;
    let proxy = record.upstream_wait_ms.map_or(wait, |sent| sent.min(wait));
    let stated = record.server_timing.unwrap_or_default();
    let is_stated = stated
        .queue_ms
        .is_some_and(|stated| queue.is_none_or(|inferred| inferred <= stated + 0.001));
    let queue = if is_stated { stated.queue_ms } else { queue }
        .map(|ms| to_the_microsecond(ms.min(wait - proxy)));
    let left = wait - proxy - queue.unwrap_or(0.0);
    let prefill = stated.prefill_ms.or(prefill).map(|ms| to_the_microsecond(ms.min(left).max(0.0)));
    Some(TtftParts {
        proxy_ms: Some(proxy),
        queue_ms: queue,
        prefill_ms: prefill,
        other_ms: Some(to_the_microsecond(left - prefill.unwrap_or(0.0)).max(0.0)),
        source: if is_stated { PartsSource::Server } else { PartsSource::Inferred },
    })
}
