//! Writes a request's account into its record, together with what the server stated.

use super::events::Followed;
use super::tuning::STALL_ROUNDS;
use record::{
    ByCause, Cause, Delay, EngineCosts, EngineWork, Ledger, Outcome, Part, PartsSource, Record,
    TtftParts, Unexplained, to_the_microsecond,
};

const LISTED_CULPRITS: usize = 5;

/// All that is known of a request once it has left its engine.
pub struct Statement<Tag> {
    pub request: Followed<Tag>,
    pub engine: Option<String>,
    pub costs: Option<EngineCosts>,
    pub saturation: Option<f64>,
    pub unexplained: Option<Unexplained>,
    pub round_ms: f64,
    pub step_ms: f64,
    pub tokens_per_chunk: f64,
    pub bytes_per_token: f64,
}

impl<Tag> Statement<Tag> {
    /// The culprits that a record names, those who cost it most first.
    pub fn culprits(&self) -> Vec<&(Tag, f64)> {
        let is_notable =
            |(_, ms): &&(Tag, f64)| self.engine.is_some() && *ms >= self.step_ms.max(1.0);
        let mut culprits: Vec<_> =
            self.request.account.culprits.iter().filter(is_notable).collect();
        culprits.sort_by(|a, b| b.1.total_cmp(&a.1));
        culprits.truncate(LISTED_CULPRITS);
        culprits
    }

    /// `start` is the request's, on the explainer's clock.
    pub fn write_into(&self, record: &mut Record, start: f64, id_of: impl Fn(&Tag) -> String) {
        let (request, account) = (&self.request, &self.request.account);
        let is_explained = self.engine.is_some();
        let rounded = |ms: f64| to_the_microsecond(ms.max(0.0));
        (record.engine, record.engine_costs) = (self.engine.clone(), self.costs.clone());
        (record.engine_saturation, record.unexplained) = (self.saturation, self.unexplained);
        // The whole delay rests on a step's mean batch, and its stalls on the streams that were really there.
        let caused = account.delay_caused_ms.max(account.stalled_others_ms);
        record.delay_caused_ms = is_explained.then(|| rounded(caused));
        let decode = self
            .costs
            .as_ref()
            .map(|_| rounded(account.decode_work_ms * self.share_decoded(record)));
        record.engine_ms = is_explained
            .then_some(EngineWork { prefill: rounded(account.prefill_work_ms), decode });

        record.stalls = account.stalls_since(start, &id_of);
        record.stalled_others_ms =
            Some(if is_explained { rounded(account.stalled_others_ms) } else { 0.0 });
        let mut stalled = account.stalled_ms;
        if !is_explained {
            record
                .stalls
                .iter_mut()
                .for_each(|stall| (stall.cause, stall.by) = (Cause::Unknown, None));
            stalled = ByCause { unknown: stalled.total(), ..ByCause::default() };
        }
        let was_watched = (request.asked.streams && request.engine.is_some())
            || request.chunks == 0 && !record.has_output();
        record.stalled_ms = (was_watched || !record.stalls.is_empty()).then(|| stalled.rounded());

        let Some(duration) = record.duration_ms else {
            record.ttft_parts = stated_parts(record);
            record.delayed_by = self.delays(account.ledger, id_of);
            return;
        };
        let mut ledger = if is_explained {
            self.booked(record).map(|ms| ms.max(0.0))
        } else {
            Ledger::default()
        };
        let never_sent = (record.outcome == Outcome::Unreachable).then_some(duration);
        let sent = record.upstream_wait_ms.or(never_sent).unwrap_or(0.0).min(duration);
        ledger[Part::Upload] =
            request.asked_at.map_or(0.0, |asked| (asked - start).clamp(0.0, duration));
        let held = (sent - ledger[Part::Upload]).max(0.0);
        ledger.shift(held, &[Part::Queue], Part::Unknown);
        ledger[Part::Proxy] = held;
        balance(&mut ledger, duration);
        record.queue_for = account
            .queued_for
            .filter(|_| is_explained && ledger[Part::Queue] >= STALL_ROUNDS * self.step_ms);

        let inferred = ledger;
        believe_the_server(&mut ledger, record);
        balance(&mut ledger, duration);
        (record.time_ms, record.delayed_by) = (Some(ledger), self.delays(ledger, id_of));
        if let Some(stalled) = &mut record.stalled_ms {
            stalled.prefill = stalled.prefill.min(ledger[Part::OthersPrefill]);
            stalled.pause = stalled.pause.min(ledger[Part::Pause]);
            stalled.unknown = stalled.unknown.min(ledger[Part::Unknown]);
        }
        let taken = inferred[Part::OwnPrefill] - ledger[Part::OwnPrefill];
        let prefill = account.prefill_steps_ms.filter(|_| is_explained).map(|ms| ms - taken);
        let is_told = prefill.is_some() || (is_explained && !record.has_output());
        record.ttft_parts = parts(
            record,
            is_told.then_some(ledger[Part::Queue]),
            prefill.or(is_told.then_some(0.0)),
        );
    }

    /// Its culprits are scaled down to what the `ledger` says that it lost. They can exceed that, since prompts that other
    /// GPUs read side by side are each charged in full.
    fn delays(&self, ledger: Ledger, id_of: impl Fn(&Tag) -> String) -> Vec<Delay> {
        let lost = ledger[Part::Queue] + ledger[Part::OthersPrefill] + ledger[Part::PutAside];
        let charged: f64 = self.request.account.culprits.iter().map(|(_, ms)| ms).sum();
        let share = (lost / charged).clamp(0.0, 1.0);
        let delay = |(tag, ms): &(Tag, f64)| Delay {
            request_id: id_of(tag),
            ms: to_the_microsecond(ms * share),
        };
        self.culprits().into_iter().map(delay).filter(|delay| delay.ms > 0.0).collect()
    }

    /// Of the rounds that a request without chunks was taken to decode in, the share that its tokens bear out.
    fn share_decoded(&self, record: &Record) -> f64 {
        let tokens = record.total_output_tokens().filter(|_| !self.request.asked.streams);
        let rounds = self.request.account.rounds.max(1.0) * self.request.sequences();
        tokens
            .map_or(1.0, |tokens| ((tokens as f64 / self.tokens_per_chunk + 2.0) / rounds).min(1.0))
    }

    /// The account, with what only the count of its tokens can settle.
    fn booked(&self, record: &Record) -> Ledger {
        let (request, account) = (&self.request, &self.request.account);
        let mut ledger = account.ledger;
        for part in [Part::OwnDecode, Part::OthersDecode] {
            ledger[part] *= self.share_decoded(record);
        }
        let stated = record.usage.and_then(|usage| usage.output_tokens).map_or(0.0, f64::from);
        let tokens = (stated / request.sequences()).max(request.tokens);
        let mut unseen_rounds =
            (tokens / self.tokens_per_chunk - f64::from(request.chunks)).max(0.0);
        // A few tokens of markup come before any answer.
        let explained = account.unshown_ms.min((unseen_rounds + 5.0) * self.round_ms);
        if request.first_chunk.is_some() && (request.opened_at.is_some() || unseen_rounds >= 2.0) {
            ledger[Part::OwnDecode] += explained;
            unseen_rounds -= explained / self.round_ms.max(1e-3);
        }
        // Tokens that were billed and never shown were made in the rounds that it seemed to miss.
        match &account.missed {
            Some(missed)
                if unseen_rounds > 0.6 * missed.rounds + 0.1 * f64::from(request.chunks) =>
            {
                ledger.add(&missed.ledger)
            }
            Some(missed) => ledger[Part::PutAside] += missed.ms,
            None => {}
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
