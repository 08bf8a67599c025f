//! What a report's opening sentences rest on, beside its summary: who spent what and when, and what went wrong.

use std::collections::BTreeMap;

use super::breakdown::{Breakdown, Mishaps};
use super::brief::Brief;
use super::distribution::Distribution;
use super::fleet::Fleet;
use super::periods::{Periods, best_run};
use super::speed::Speeds;
use super::spending::{ByTenant, Spending};
use record::{Miss, Outcome, QueueFor, Record};

const MOST_KINDS: usize = 256;

/// The requests that started in one period.
pub type Period = ByTenant<12>;
pub type Tenants = ByTenant<100>;

#[derive(Default)]
pub struct Backdrop {
    pub tenants: Tenants,
    pub periods: Periods<Period>,
    pub speeds: Speeds,
    pub fleet: Fleet,
    pub models: Breakdown,
    pub instances: Breakdown,
    pub failures: Mishaps,
    pub refusals: Mishaps,
    pub abandoned: Mishaps,
    pub costliest_misses: BTreeMap<Miss, MissedTurn>,
    /// How often each error came, in words.
    errors: BTreeMap<(Outcome, String), u64>,
    /// How often each place in a prompt was named in a miss.
    changes: BTreeMap<(Miss, String), u64>,
    /// How many requests were put aside for some time.
    pub put_aside: u64,
    /// The time for which prompts stalled streams, and the same weighted by each prompt's new tokens.
    stalling_ms: f64,
    stalling_token_ms: f64,
    /// The most prompt tokens that a step usually read, by the latest record that says.
    pub step_tokens: Option<f64>,
    /// Whether other GPUs read the prompt of the latest request that queued behind prompts.
    pub prefill_elsewhere: bool,
    /// The prompt tokens of the requests that queued for a slot.
    queued_prompts: Distribution,
}

pub struct MissedTurn {
    pub lost_ms: f64,
    pub request: Brief,
    pub session: Option<String>,
}

/// A stretch of the log that holds most of its lost time.
pub struct Trouble {
    /// Milliseconds since 1970.
    pub span: std::ops::Range<f64>,
    pub tenants: Tenants,
}

fn count<K: Ord>(counts: &mut BTreeMap<K, u64>, key: K) {
    if counts.len() < MOST_KINDS || counts.contains_key(&key) {
        *counts.entry(key).or_default() += 1;
    }
}

impl Backdrop {
    pub fn add(&mut self, record: &Record) {
        let tenant = record.tenant();
        let spending = Spending::of(record);
        self.periods.at(record.start.0).add(tenant.clone(), spending.clone());
        self.models.add(record.model.as_deref(), record, &spending);
        self.instances.add(record.instance.as_deref(), record, &spending);
        for (reason, misses) in &spending.cache_misses {
            if self.costliest_misses.get(reason).is_none_or(|known| misses.lost_ms > known.lost_ms)
            {
                let (request, session) = (Brief::of(record), record.session.clone());
                self.costliest_misses
                    .insert(*reason, MissedTurn { lost_ms: misses.lost_ms, request, session });
            }
        }
        let mishaps = [
            (record.outcome.is_failure(), &mut self.failures),
            (record.outcome == Outcome::Rejected, &mut self.refusals),
            (record.is_abandoned_wait(), &mut self.abandoned),
        ];
        mishaps.into_iter().filter(|(applies, _)| *applies).for_each(|(_, it)| it.add(record));
        self.tenants.add(tenant, spending);
        self.speeds.add(record);
        self.fleet.add(record);
        self.put_aside +=
            u64::from(record.time_ms.is_some_and(|ledger| ledger[record::Part::PutAside] > 0.0));
        if let Some(words) = record.error_in_words() {
            count(&mut self.errors, (record.outcome, words));
        }
        if let Some(place) = record.cache.as_ref().and_then(|it| it.miss.zip(it.changed_at.clone()))
        {
            count(&mut self.changes, place);
        }
        let curves = record.engine_costs.as_ref().and_then(|costs| costs.curves.as_ref());
        let step_tokens = curves.and_then(|it| it.prefill.as_ref()?.step_tokens_seen);
        self.step_tokens = step_tokens.or(self.step_tokens);
        match (record.queue_for, &record.engine_costs) {
            (Some(QueueFor::Slots), _) => {
                self.queued_prompts.add(record.prompt_tokens().map(|tokens| tokens as f64))
            }
            (Some(QueueFor::Prefill), Some(costs)) => {
                self.prefill_elsewhere = costs.prefill_elsewhere
            }
            _ => {}
        }
        if let Some((ms, tokens)) = record.stalled_others_ms.zip(record.prompt_tokens()) {
            self.stalling_ms += ms;
            self.stalling_token_ms += ms * tokens.saturating_sub(record.cached_tokens()) as f64;
        }
    }

    /// How many tokens the engine had to read of a typical prompt that stalled streams. `None` if most of the `stalled_ms`
    /// were the work of requests that are not in the report, as when it is about one tenant.
    pub fn stalling_prompt_tokens(&self, stalled_ms: f64) -> Option<u64> {
        (self.stalling_ms > stalled_ms / 2.0)
            .then(|| (self.stalling_token_ms / self.stalling_ms) as u64)
    }

    /// A full KV cache holds a fixed number of such requests, and so looks just like a limit on the slots.
    pub fn queued_prompts_are_alike(&self) -> bool {
        self.queued_prompts.percentiles().is_some_and(|it| it.p95 < 1.25 * it.p50)
    }

    pub fn commonest_error(&self, is_meant: impl Fn(Outcome) -> bool) -> Option<&str> {
        let meant = self.errors.iter().filter(|((outcome, _), _)| is_meant(*outcome));
        meant.max_by_key(|(_, count)| **count).map(|((_, words), _)| &**words)
    }

    pub fn commonest_change(&self, reason: Miss) -> Option<&str> {
        let meant = self.changes.iter().filter(|((miss, _), _)| *miss == reason);
        meant.max_by_key(|(_, count)| **count).map(|((_, place), _)| &**place)
    }

    /// When the trouble was: the run of periods in which requests lost most time, counting only what they lost beyond twice
    /// the usual. `None` if no run stands out.
    pub fn trouble(&self) -> Option<Trouble> {
        let periods: Vec<_> = self
            .periods
            .each()
            .filter_map(|(at, period)| Some((at, period?, period?.total())))
            .collect();
        let mut each: Vec<_> =
            periods.iter().map(|(.., it)| it.lost_ms() / it.requests as f64).collect();
        each.sort_by(f64::total_cmp);
        let [lost, requests] = periods.iter().fold([0.0; 2], |[lost, count], (.., it)| {
            [lost + it.lost_ms(), count + it.requests as f64]
        });
        // If requests usually lose nothing, a quiet period must still count against a run, or it would span the whole log.
        let allowed = (2.0 * each.get(each.len() / 4)?).max(0.5 * lost / requests);
        let (excess, run) =
            best_run(periods.iter().map(|(.., it)| it.lost_ms() - allowed * it.requests as f64));
        let within = &periods[run];
        let mut tenants = Tenants::default();
        within
            .iter()
            .flat_map(|(_, period, _)| period.0.clone())
            .for_each(|(name, it)| tenants.add(name, it));
        let span = within.first()?.0 as f64..(within.last()?.0 + self.periods.length_ms()) as f64;
        (excess > 0.25 * lost && 4 * within.len() <= 3 * periods.len())
            .then_some(Trouble { span, tenants })
    }
}
