//! How fast and how full the engines were, apart from each other.

use std::collections::BTreeMap;

use serde::Serialize;

use super::text::{change, moment, printable};
use crate::record::{EngineCosts, Record, unix_millis};

const MOST_ENGINES: usize = 512;
const MOST_SAMPLES: usize = 128;
/// On a real model, the costs of one engine move by about half of this from run to run.
const NOTABLE: f64 = 1.15;
/// An engine's first costs rest on little traffic, and can be off for this long.
const LEARNING_MS: f64 = 60_000.0;

/// What some requests ask of any engine.
#[derive(Clone, Copy, Default)]
struct Work {
    prompt_tokens: f64,
    /// Each prompt token, times those before it.
    attention: f64,
    steps: f64,
    /// Each step, times its context.
    context: f64,
}

impl Work {
    fn add(&mut self, record: &Record) {
        let whole = record.prompt_tokens().unwrap_or(0) as f64;
        let cached = (record.cached_tokens() as f64).min(whole);
        let steps = record.total_output_tokens().unwrap_or(0) as f64;
        self.prompt_tokens += whole - cached;
        self.attention += (whole - cached) * (whole + cached) / 2.0;
        self.steps += steps;
        self.context += steps * (whole + steps / 2.0);
    }

    /// What it adds to the engine's steps.
    fn added_ms(self, costs: &EngineCosts) -> f64 {
        (self.prompt_tokens * costs.prompt_token_us.unwrap_or(0.0) + self.steps * costs.sequence_us)
            / 1e3
            + (self.attention * costs.attention_ns.unwrap_or(0.0)
                + self.context * costs.context_token_ns)
                / 1e6
    }

    /// How many times as long it takes with the `later` costs, one request at a time.
    fn ratio(self, earlier: EngineCosts, later: EngineCosts) -> f64 {
        let are_prompts_known = earlier.prompt_token_us.and(later.prompt_token_us).is_some();
        let work = if are_prompts_known {
            self
        } else {
            Self { prompt_tokens: 0.0, attention: 0.0, ..self }
        };
        let alone = |costs: EngineCosts| {
            work.added_ms(&costs) + work.steps.max(1.0) * (costs.step_ms - costs.sequence_us / 1e3)
        };
        alone(later) / alone(earlier).max(1e-9)
    }
}

#[derive(Default)]
struct Engine {
    busy_ms: f64,
    /// Each with its time. One of every `2 ^ thinnings` is kept.
    samples: Vec<(f64, EngineCosts)>,
    seen: u64,
    thinnings: u32,
}

#[derive(Default)]
struct Model {
    work: Work,
    requests: f64,
    /// By instance and name.
    engines: BTreeMap<(String, String), Engine>,
}

impl Model {
    fn costs(&self) -> Option<EngineCosts> {
        typical_costs(
            self.engines.values().flat_map(|engine| &engine.samples).map(|(_, costs)| *costs),
        )
    }
}

/// The median of each cost, over the samples that know prompts if any do.
pub fn typical_costs(samples: impl Iterator<Item = EngineCosts>) -> Option<EngineCosts> {
    let mut samples: Vec<_> = samples.collect();
    if samples.iter().any(|costs| costs.prompt_token_us.is_some()) {
        samples.retain(|costs| costs.prompt_token_us.is_some());
    }
    let median = |cost: fn(&EngineCosts) -> Option<f64>| {
        let mut values: Vec<_> = samples.iter().filter_map(cost).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 2).copied()
    };
    Some(EngineCosts {
        step_ms: median(|it| Some(it.step_ms))?,
        context_token_ns: median(|it| Some(it.context_token_ns))?,
        sequence_us: median(|it| Some(it.sequence_us))?,
        prompt_token_us: median(|it| it.prompt_token_us),
        attention_ns: median(|it| it.attention_ns),
        prompt_step_ms: median(|it| it.prompt_step_ms),
    })
}

/// Two runs of one model. Each is a share, where 0.4 is 40% more.
#[derive(Serialize)]
pub struct SpeedChange {
    /// In the time that the same work takes.
    pub engine_time: f64,
    /// In the work that arrives each second, at the same speed.
    pub traffic: Option<f64>,
    /// In the requests that arrive each second. Short ones can fill the slots and add little work.
    pub requests: Option<f64>,
}

impl SpeedChange {
    pub fn in_words(&self, model: &str) -> String {
        let engine = match self.engine_time {
            share if share.abs() < 0.05 => "is as fast on the same work, to within 5%".into(),
            share => format!("takes {} on the same work", change(share, "longer", "less time")),
        };
        let amount = |share: f64, same: &str, less: &str| {
            if share.abs() < 0.005 { same.into() } else { change(share, "more", less) }
        };
        let traffic = self.traffic.zip(self.requests).map(|(work, requests)| {
            let work = amount(work, "as much", "less");
            let requests = amount(requests, "as many", "fewer");
            format!(" The traffic brings {work} work each second, in {requests} requests.")
        });
        format!("The engine of {} {engine}.{}", printable(model), traffic.unwrap_or_default())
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
        model.requests += 1.0;
        let engine = model.engines.entry(key).or_default();
        engine.busy_ms += record.engine_ms.map_or(0.0, |work| work.total());
        let Some(costs) = record.engine_costs.filter(|costs| costs.step_ms > 0.0) else { return };
        if engine.seen.trailing_zeros() >= engine.thinnings {
            engine.samples.push((unix_millis(record.ended()), costs));
        }
        engine.seen += 1;
        if engine.samples.len() > MOST_SAMPLES {
            engine.thinnings += 1;
            engine.samples = engine.samples.iter().copied().step_by(2).collect();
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
            let change = SpeedChange {
                engine_time: base.work.ratio(costs, other.costs()?) - 1.0,
                traffic: growth(&|model| model.work.added_ms(&costs)),
                requests: growth(&|model| model.requests),
            };
            Some((name.clone(), change))
        };
        self.models.iter().filter_map(change).collect()
    }

    /// The engine that fell furthest behind its own past, or behind its model's other engines.
    pub fn slowest(&self) -> Option<String> {
        let mut found = Vec::new();
        for model in self.models.values() {
            let known = || model.engines.iter().filter(|(_, engine)| engine.samples.len() >= 20);
            for (key @ (instance, name), engine) in known() {
                let place = if instance.is_empty() {
                    String::new()
                } else {
                    format!(" on {}", printable(instance))
                };
                let name = format!("The engine {}{place}", printable(name));
                let costs =
                    |engine: &Engine| typical_costs(engine.samples.iter().map(|(_, costs)| *costs));
                let others = typical_costs(
                    known().filter(|(other, _)| *other != key).filter_map(|(_, it)| costs(it)),
                );
                if let Some((others, own)) = others.zip(costs(engine)) {
                    let ratio = model.work.ratio(others, own);
                    found.push((
                        ratio,
                        format!(
                            "{name} takes {} than the model's others on the same work.",
                            change(ratio - 1.0, "longer", "less")
                        ),
                    ));
                }
                if let Some((ratio, [from, to])) = slow_spell(model.work, engine) {
                    let until =
                        to.map(|ms| format!(" until about {}", moment(ms))).unwrap_or_default();
                    let since =
                        from.map(|ms| format!(" from about {}", moment(ms))).unwrap_or_default();
                    found.push((ratio, format!("{name} was slower{since}{until}: the same work took {}. That is apart from any load.", change(ratio - 1.0, "longer", "less"))));
                }
            }
        }
        found
            .into_iter()
            .filter(|(ratio, _)| *ratio > NOTABLE)
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, words)| words)
    }
}

/// Its slowest eighth over its fastest, and when it was nearer the former. An end is `None` if it lies outside the log.
fn slow_spell(work: Work, engine: &Engine) -> Option<(f64, [Option<f64>; 2])> {
    let usual = typical_costs(engine.samples.iter().map(|(_, costs)| *costs))?;
    let mut speeds: Vec<_> =
        engine.samples.iter().map(|(at, costs)| (*at, work.ratio(usual, *costs))).collect();
    let settled = speeds.first()?.0 + LEARNING_MS / 4.0;
    speeds.retain(|(at, _)| *at >= settled);
    if speeds.len() < 10 {
        return None;
    }
    speeds.sort_by(|a, b| a.1.total_cmp(&b.1));
    let [fast, slow] = [speeds.len() / 8, speeds.len() * 7 / 8].map(|rank| speeds[rank].1);
    speeds.sort_by(|a, b| a.0.total_cmp(&b.0));
    let is_slow = |(_, speed): &(f64, f64)| *speed > fast.midpoint(slow);
    let [first, last] = [speeds.iter().position(is_slow)?, speeds.iter().rposition(is_slow)?];
    let is_learning = first == 0 && speeds[last].0 - speeds[0].0 < LEARNING_MS;
    (!is_learning).then_some((
        slow / fast,
        [(first > 0).then(|| speeds[first].0), (last + 1 < speeds.len()).then(|| speeds[last].0)],
    ))
}
