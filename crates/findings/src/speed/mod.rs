//! How fast and how full the engines were, apart from each other.

mod slow;

use std::collections::BTreeMap;

use serde::Serialize;

pub use self::slow::SlowEngine;
use super::text::{change, percent, printable};
use record::{Batch, CostModel, EngineCosts, Record, unix_millis};

const MOST_ENGINES: usize = 512;
const MOST_SAMPLES: usize = 128;
/// On a real model, the costs of one engine move by about half of this from run to run.
const NOTABLE: f64 = 1.15;
/// A share. Speeds that differ by less are called the same.
const SAME_SPEED: f64 = 0.05;
/// The costs of so many records are needed to compare an engine with another.
const TELLING_SAMPLES: usize = 20;

/// What some requests ask of any engine.
#[derive(Clone, Copy, Default)]
struct Work {
    requests: f64,
    /// Their prompts' tokens that were not cached.
    prompt_tokens: f64,
    /// The sum, over those tokens, of how many come before each. The cost of attention goes by that.
    attention: f64,
    steps: f64,
    /// The sum, over their decoding steps, of the tokens that each had to read.
    context: f64,
}

impl Work {
    fn add(&mut self, record: &Record) {
        let whole = record.prompt_tokens().unwrap_or(0) as f64;
        let cached = (record.cached_tokens() as f64).min(whole);
        let steps = record.total_output_tokens().unwrap_or(0) as f64;
        self.requests += 1.0;
        self.prompt_tokens += whole - cached;
        self.attention += (whole - cached) * (whole + cached) / 2.0;
        self.steps += steps;
        self.context += steps * (whole + steps / 2.0);
    }

    fn prefill_ms(self, costs: &CostModel) -> Option<f64> {
        let new = self.prompt_tokens / self.requests;
        let cached = (self.attention / self.prompt_tokens.max(1.0) - new / 2.0).max(0.0);
        Some(self.requests * costs.prompt_ms(cached + new, cached, 0.0)?)
    }

    /// In batches of so many `sequences`.
    fn decode_ms(self, costs: &CostModel, sequences: f64) -> f64 {
        let steps = self.steps.max(1.0);
        steps / sequences
            * costs.decode_ms(Batch { sequences, context: sequences * self.context / steps })
    }

    /// What it adds to the engine's steps, beyond their fixed cost.
    fn added_ms(self, costs: &EngineCosts) -> f64 {
        self.prefill_ms(&costs.model()).unwrap_or(0.0)
            + self.steps * costs.sequence_us / 1e3
            + self.context * costs.context_token_ns / 1e6
    }

    /// What its prefill and its decoding take with each of two sets of costs. They are compared at a batch size that both have
    /// seen, or else between their ranges, since a curve is only a guess far from those.
    fn times(self, earlier: &EngineCosts, later: &EngineCosts) -> [Times; 2] {
        let [earlier, later] = [earlier, later].map(EngineCosts::model);
        let ([low, high], [other_low, other_high]) = (earlier.sequences_seen, later.sequences_seen);
        let sequences = (low.max(other_low) * high.min(other_high)).sqrt().max(1.0);
        let (before, after) =
            self.prefill_ms(&earlier).zip(self.prefill_ms(&later)).unwrap_or_default();
        [(before, earlier), (after, later)].map(|(prefill_ms, costs)| Times {
            prefill_ms,
            decode_ms: self.decode_ms(&costs, sequences),
        })
    }

    /// How many times as long it takes with the `later` costs.
    fn ratio(self, earlier: &EngineCosts, later: &EngineCosts) -> f64 {
        let [before, after] = self.times(earlier, later).map(|it| it.prefill_ms + it.decode_ms);
        after / before.max(1e-9)
    }
}

struct Times {
    prefill_ms: f64,
    decode_ms: f64,
}

#[derive(Default)]
struct Engine {
    busy_ms: f64,
    /// Over the records that state one.
    saturation_sum: f64,
    saturations: f64,
    /// The costs in its records, each with its time. To bound them, only one of every `2 ^ thinnings` is kept.
    samples: Vec<(f64, EngineCosts)>,
    seen: u64,
    thinnings: u32,
    latest_curves: Option<(f64, EngineCosts)>,
}

impl Engine {
    fn all_costs(&self) -> impl Iterator<Item = &EngineCosts> {
        self.samples.iter().chain(&self.latest_curves).map(|(_, costs)| costs)
    }
}

#[derive(Default)]
struct Model {
    work: Work,
    /// By instance and name.
    engines: BTreeMap<(String, String), Engine>,
}

impl Model {
    fn costs(&self) -> Option<EngineCosts> {
        typical_costs(self.engines.values().flat_map(Engine::all_costs))
    }
}

/// The curves that rest on the most traffic, at the median speed. In a log without curves, the median of each
/// cost. Samples that know no prompts count only if none do.
pub fn typical_costs<'a>(samples: impl Iterator<Item = &'a EngineCosts>) -> Option<EngineCosts> {
    let mut samples: Vec<_> = samples.collect();
    if samples.iter().any(|costs| costs.prompt_token_us.is_some()) {
        samples.retain(|costs| costs.prompt_token_us.is_some());
    }
    let median = |cost: fn(&EngineCosts) -> Option<f64>| {
        let mut values: Vec<_> = samples.iter().filter_map(|it| cost(it)).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied()
    };
    let (speed, prefill_speed) = (median(|it| it.speed), median(|it| it.prefill_speed));
    let rows = |costs: &EngineCosts| costs.curves.as_ref().map(|curves| curves.rows);
    if let Some(best) = samples.iter().max_by_key(|it| rows(it)).filter(|it| it.curves.is_some()) {
        let change = |usual: Option<f64>, then: Option<f64>| Some(usual? / then?.max(1e-3));
        let decode = change(speed, best.speed).unwrap_or(1.0);
        let prefill = change(prefill_speed, best.prefill_speed).unwrap_or(decode);
        let model = best.model().scaled(decode, prefill, 1.0);
        let (stated, prefill_elsewhere) = (model.stated(), best.prefill_elsewhere);
        let curves = Some(model.into());
        return Some(EngineCosts { speed, prefill_speed, prefill_elsewhere, curves, ..stated });
    }
    Some(EngineCosts {
        step_ms: median(|it| Some(it.step_ms))?,
        context_token_ns: median(|it| Some(it.context_token_ns))?,
        sequence_us: median(|it| Some(it.sequence_us))?,
        prompt_token_us: median(|it| it.prompt_token_us),
        attention_ns: median(|it| it.attention_ns),
        prompt_step_ms: median(|it| it.prompt_step_ms),
        prefill_elsewhere: samples.last()?.prefill_elsewhere,
        curves: None,
        speed,
        prefill_speed,
    })
}

/// Two runs of one model. Each is a share, where 0.4 is 40% more.
#[derive(Serialize)]
pub struct SpeedChange {
    /// In the time that the same work takes.
    pub engine_time: f64,
    /// In that of its prefill alone, if both runs show what a prompt costs, and in that of its decoding.
    pub prefill_time: Option<f64>,
    pub decode_time: f64,
    /// The instance that slowed down most, and by how much, if that is notably more than the model's engines as a whole.
    pub slower_replica: Option<(String, f64)>,
    /// In the work that arrives each second, at the same speed.
    pub traffic: Option<f64>,
    /// In the requests that arrive each second. Short ones can fill the slots and add little work.
    pub requests: Option<f64>,
}

impl SpeedChange {
    pub fn in_words(&self, model: &str) -> String {
        let engine = match self.engine_time {
            share if share.abs() < SAME_SPEED => {
                format!("is as fast on the same work, to within {}", percent(SAME_SPEED))
            }
            share => format!("takes {} on the same work", change(share, "longer", "less time")),
        };
        // Each of the two is uncertain by itself, so they must differ by twice as much as one whole from another.
        let decode = 1.0 + self.decode_time;
        let parts = self.prefill_time.map(|share| 1.0 + share).and_then(|prefill| {
            ((prefill / decode).ln().abs() > 2.0 * NOTABLE.ln()).then(|| {
                format!(
                    " Its prefill takes {}, and its decoding {}.",
                    longer(prefill),
                    longer(decode)
                )
            })
        });
        let amount = |share: f64, same: &str, less: &str| {
            if share.abs() < 0.005 { same.into() } else { change(share, "more", less) }
        };
        let traffic = self.traffic.zip(self.requests).map(|(work, requests)| {
            let work = amount(work, "as much", "less");
            let requests = amount(requests, "as many", "fewer");
            format!(" The traffic brings {work} work each second, in {requests} requests.")
        });
        let subject = match &self.slower_replica {
            Some((instance, share)) => format!(
                "The replica {} takes {} on the same work. Each other engine",
                printable(instance),
                change(*share, "longer", "less time")
            ),
            None => "The engine".into(),
        };
        let [parts, traffic] = [parts, traffic].map(Option::unwrap_or_default);
        format!("{subject} of {} {engine}.{parts}{traffic}", printable(model))
    }
}

fn longer(ratio: f64) -> String {
    match ratio - 1.0 {
        share if share.abs() < SAME_SPEED => "about as long".into(),
        share => change(share, "longer", "less time"),
    }
}

#[derive(Default)]
pub struct Speeds {
    models: BTreeMap<String, Model>,
    engines: usize,
}

impl Speeds {
    pub fn add(&mut self, record: &Record) {
        let Some((name, family)) = record.engine.as_ref().zip(record.engine_family()) else {
            return;
        };
        let key = (record.instance.clone().unwrap_or_default(), name.clone());
        if self.models.get(family).is_none_or(|model| !model.engines.contains_key(&key)) {
            if self.engines == MOST_ENGINES {
                return;
            }
            self.engines += 1;
        }
        let model = self.models.entry(family.into()).or_default();
        model.work.add(record);
        let engine = model.engines.entry(key).or_default();
        engine.busy_ms += record.engine_ms.map_or(0.0, |work| work.total());
        if let Some(saturation) = record.engine_saturation {
            engine.saturation_sum += saturation;
            engine.saturations += 1.0;
        }
        let Some(costs) = record.engine_costs.as_ref().filter(|it| it.step_ms > 0.0) else {
            return;
        };
        let at = unix_millis(record.ended());
        if costs.curves.is_some()
            && engine.latest_curves.as_ref().is_none_or(|(then, _)| *then <= at)
        {
            engine.latest_curves = Some((at, costs.clone()));
        }
        if engine.seen.trailing_zeros() >= engine.thinnings {
            engine.samples.push((at, EngineCosts { curves: None, ..*costs }));
        }
        engine.seen += 1;
        if engine.samples.len() > MOST_SAMPLES {
            engine.thinnings += 1;
            engine.samples = engine.samples.iter().step_by(2).cloned().collect();
        }
    }

    pub fn costs(&self) -> BTreeMap<String, EngineCosts> {
        self.models
            .iter()
            .filter_map(|(name, model)| Some((name.clone(), model.costs()?)))
            .collect()
    }

    /// The share of its time that the fullest engine spent on work beyond its steps' fixed cost.
    pub fn fullness(&self, seconds: f64) -> Option<f64> {
        let engines = self.models.values().flat_map(|model| model.engines.values());
        let busiest = engines
            .filter(|engine| engine.seen > 0)
            .map(|engine| engine.busy_ms)
            .reduce(f64::max)?;
        (seconds >= 1.0).then(|| (busiest / 1e3 / seconds).min(1.0))
    }

    /// The mean saturation that the requests of the fullest engine met.
    pub fn saturation(&self) -> Option<f64> {
        let engines = self.models.values().flat_map(|model| model.engines.values());
        let means =
            engines.filter(|it| it.saturations > 0.0).map(|it| it.saturation_sum / it.saturations);
        means.reduce(f64::max).map(|share| (share * 1e3).round() / 1e3)
    }

    /// By model. `seconds` are those over which each run's requests arrived.
    pub fn changes(
        &self,
        later: &Self,
        seconds: [Option<f64>; 2],
    ) -> BTreeMap<String, SpeedChange> {
        let change = |(name, base): (&String, &Model)| {
            let other = later.models.get(name)?;
            let costs = base.costs()?;
            let growth = |amount: &dyn Fn(&Model) -> f64| {
                let [before, after] = [amount(base) / seconds[0]?, amount(other) / seconds[1]?];
                (before > 0.0 && after > 0.0).then(|| after / before - 1.0)
            };
            let later_costs = other.costs()?;
            let whole = base.work.ratio(&costs, &later_costs);
            let [before, after] = base.work.times(&costs, &later_costs);
            let each = base.engines.iter().filter_map(|(key, engine)| {
                let later = other
                    .engines
                    .get(key)
                    .filter(|it| it.samples.len().min(engine.samples.len()) >= TELLING_SAMPLES)?;
                Some((
                    key.0.clone(),
                    base.work.ratio(
                        &typical_costs(engine.all_costs())?,
                        &typical_costs(later.all_costs())?,
                    ) - 1.0,
                ))
            });
            let change = SpeedChange {
                engine_time: whole - 1.0,
                prefill_time: (before.prefill_ms > 0.0)
                    .then(|| after.prefill_ms / before.prefill_ms - 1.0),
                decode_time: after.decode_ms / before.decode_ms.max(1e-9) - 1.0,
                slower_replica: each
                    .max_by(|a, b| a.1.total_cmp(&b.1))
                    .filter(|(_, share)| 1.0 + share > NOTABLE * whole),
                traffic: growth(&|model| model.work.added_ms(&costs)),
                requests: growth(&|model| model.work.requests),
            };
            Some((name.clone(), change))
        };
        self.models.iter().filter_map(change).collect()
    }
}
