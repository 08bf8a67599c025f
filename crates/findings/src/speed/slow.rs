//! Finds the engines that fell behind their own past, or behind their model's other engines.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Engine, Model, NOTABLE, Speeds, TELLING_SAMPLES, Work, longer, typical_costs};
use crate::text::{moment, printable};
use record::EngineCosts;

/// An engine is compared with so many of its model's others.
const COMPARED_ENGINES: usize = 9;
const WARMING_UP_MS: f64 = 60_000.0;

/// How many times as long the same work took.
#[derive(Clone, Copy)]
pub struct Slowness {
    pub decode: f64,
    pub prefill: f64,
}

impl Slowness {
    fn worst(self) -> f64 {
        self.decode.max(self.prefill)
    }
}

pub struct SlowEngine {
    pub instance: String,
    pub slowness: Slowness,
    /// When it was slow, in milliseconds since 1970.
    pub within: Range<f64>,
    pub words: String,
}

impl Speeds {
    /// The slowest comes first, and an instance stands once.
    pub fn slow_engines(&self) -> Vec<SlowEngine> {
        let mut found = Vec::new();
        for model in self.models.values() {
            for ((instance, name), engine) in model.known_engines() {
                let place = (!instance.is_empty()).then(|| format!(" on {}", printable(instance)));
                let name = format!("The engine {}{}", printable(name), place.unwrap_or_default());
                let lately = behind_its_past(model.work, engine, instance, &name);
                // If it is also behind the others, that is because of this spell, whose time says more.
                let is_beyond_spell = |ratio: &f64| {
                    lately.as_ref().is_none_or(|it| *ratio >= it.slowness.worst() * NOTABLE)
                };
                let ratio = model.behind_others(engine).filter(is_beyond_spell);
                found.extend(ratio.map(|ratio| SlowEngine {
                    instance: instance.clone(),
                    slowness: Slowness { decode: ratio, prefill: ratio },
                    within: f64::MIN..f64::MAX,
                    words: format!(
                        "{name} takes {} than the model's others on the same work.",
                        longer(ratio)
                    ),
                }));
                found.extend(lately);
            }
        }
        found.sort_by(|a, b| b.slowness.worst().total_cmp(&a.slowness.worst()));
        let mut named = BTreeSet::new();
        found.retain(|it| named.insert(it.instance.clone()));
        found
    }
}

impl Model {
    fn known_engines(&self) -> impl Iterator<Item = (&(String, String), &Engine)> {
        self.engines.iter().filter(|(_, engine)| engine.samples.len() >= TELLING_SAMPLES)
    }

    /// How many times as long as the median of the others it takes on the same work, if that is notable.
    fn behind_others(&self, engine: &Engine) -> Option<f64> {
        let own = typical_costs(engine.all_costs())?;
        let others = self.known_engines().filter(|(_, other)| !std::ptr::eq(*other, engine));
        let costs =
            others.take(COMPARED_ENGINES).filter_map(|(_, it)| typical_costs(it.all_costs()));
        let mut ratios: Vec<_> = costs.map(|other| self.work.ratio(&other, &own)).collect();
        ratios.sort_by(f64::total_cmp);
        ratios.get(ratios.len().saturating_sub(1) / 2).copied().filter(|ratio| *ratio > NOTABLE)
    }
}

fn behind_its_past(work: Work, engine: &Engine, instance: &str, name: &str) -> Option<SlowEngine> {
    let usual = typical_costs(engine.samples.iter().map(|(_, costs)| costs))?;
    let sample = |(at, costs): &(f64, EngineCosts)| {
        // A log of format 1 may have no speed, and the change of its costs then stands for that.
        let decode = costs.speed.unwrap_or_else(|| work.ratio(&usual, costs));
        (*at, Slowness { decode, prefill: costs.prefill_speed.unwrap_or(decode) })
    };
    let samples: Vec<_> = engine.samples.iter().map(sample).collect();
    let spells =
        [slow_spell(samples.clone(), |it| it.prefill), slow_spell(samples, |it| it.decode)];
    let Spell { slowness, from, to } = spells
        .into_iter()
        .flatten()
        .max_by(|a, b| a.slowness.worst().total_cmp(&b.slowness.worst()))?;
    let Slowness { decode, prefill } = slowness;
    let what = match slowness.worst() > NOTABLE * decode.min(prefill) {
        true => {
            format!("the same prefill took {}, and decoding {}", longer(prefill), longer(decode))
        }
        false => format!("the same work took {}", longer(decode.midpoint(prefill))),
    };
    let [since, until] = [("from", from), ("until", to)]
        .map(|(word, at)| at.map(|ms| format!(" {word} about {}", moment(ms))).unwrap_or_default());
    Some(SlowEngine {
        instance: instance.into(),
        slowness,
        within: from.unwrap_or(f64::MIN)..to.unwrap_or(f64::MAX),
        words: format!("{name} was slower{since}{until}: {what}. That is apart from any load."),
    })
}

struct Spell {
    slowness: Slowness,
    /// An end is `None` if it lies outside the log.
    from: Option<f64>,
    to: Option<f64>,
}

/// Compares the slowest eighth of the samples with the fastest, by one `part` of the engine's work.
fn slow_spell(mut samples: Vec<(f64, Slowness)>, part: fn(Slowness) -> f64) -> Option<Spell> {
    samples.sort_by(|a, b| part(a.1).total_cmp(&part(b.1)));
    let [fast, slow] = [samples.len() / 8, samples.len() * 7 / 8].map(|rank| samples[rank].1);
    let slowness =
        Slowness { decode: slow.decode / fast.decode, prefill: slow.prefill / fast.prefill };
    samples.sort_by(|a, b| a.0.total_cmp(&b.0));
    let is_slow = |(_, it): &(f64, Slowness)| part(*it) > part(fast).midpoint(part(slow));
    let [first, last] = [samples.iter().position(is_slow)?, samples.iter().rposition(is_slow)?];
    // An engine warms up, and the first costs that are fitted rest on little traffic.
    let is_warming_up = first == 0 && samples[last].0 - samples[0].0 < WARMING_UP_MS;
    (part(slowness) > NOTABLE && !is_warming_up).then(|| Spell {
        slowness,
        from: (first > 0).then(|| samples[first].0),
        to: (last + 1 < samples.len()).then(|| samples[last].0),
    })
}
