//! Bounds the label values that clients choose, and the label sets that they form.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::series::{SeriesSet, SetLabels};
use base::config::{Config, LabelSettings};
use base::time::Stamp;
use tokenclock_core::dialect::Dialect;
use tokenclock_core::pipeline::UNKNOWN_MODEL;

/// Stands for every value that has no slot.
pub const OTHER: &str = "other";

/// How good a claim a request gives its label values on a slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    /// The upstream refused it, so it takes no slot.
    Refused,
    /// It failed before anything showed that its names are real. These get half of the slots at
    /// most, so that mistyped names during an outage cannot crowd out real ones.
    Unproven,
    Served,
}

/// The values that one label currently has.
#[derive(Default)]
struct Slots {
    limit: usize,
    pinned: Vec<String>,
    /// The values of existing sets, apart from the fixed ones. Each takes a slot.
    used: HashSet<String>,
}

impl Slots {
    fn is_fixed(&self, value: &str) -> bool {
        matches!(value, OTHER | UNKNOWN_MODEL | "")
            || self.pinned.iter().any(|pinned| pinned == value)
    }

    fn has(&self, value: &str) -> bool {
        self.is_fixed(value) || self.used.contains(value)
    }

    fn take(&mut self, value: &str) {
        if !self.has(value) {
            self.used.insert(value.to_owned());
        }
    }

    fn free(&self, claim: Claim) -> usize {
        let limit = match claim {
            Claim::Refused => 0,
            Claim::Unproven => self.limit / 2,
            Claim::Served => self.limit,
        };
        limit.saturating_sub(self.used.len())
    }
}

pub struct LabelSets {
    limits: LabelSettings,
    /// The model's, then each header's.
    slots: Vec<Slots>,
    sets: BTreeMap<SetLabels, Arc<SeriesSet>>,
}

impl LabelSets {
    pub fn new(config: &Config) -> Self {
        let limits = config.labels.clone();
        let limits_of_slots = [limits.max_models]
            .into_iter()
            .chain(limits.headers.iter().map(|_| limits.max_header_values));
        let slots = limits_of_slots.map(|limit| Slots { limit, ..Slots::default() }).collect();
        let mut sets = Self { limits, slots, sets: BTreeMap::new() };
        sets.pin(config);
        sets
    }

    /// The values that the configuration names need no slot.
    pub fn pin(&mut self, config: &Config) {
        let named = config.slo.iter().filter_map(|slo| slo.model.as_ref()).chain(&config.model);
        let models = config.labels.models.iter().chain(named).cloned().collect();
        let in_slos =
            |label| config.slo.iter().filter_map(|slo| slo.labels.get(label).cloned()).collect();
        let pinned = [models].into_iter().chain(self.limits.headers.keys().map(in_slos));
        for (slots, pinned) in self.slots.iter_mut().zip(pinned) {
            slots.pinned = pinned;
        }
        self.recount();
    }

    /// Frees the slots that no set needs any more.
    fn recount(&mut self) {
        for (position, slots) in self.slots.iter_mut().enumerate() {
            slots.used.clear();
            for value in self.sets.keys().filter_map(|labels| labels.values.get(position)) {
                slots.take(value);
            }
        }
    }

    /// `wanted` is the model, then the value of each configured header.
    pub fn resolve(
        &mut self,
        dialect: &Dialect,
        wanted: &[&str],
        claim: Claim,
        now: Stamp,
    ) -> Arc<SeriesSet> {
        let granted = self.slots.iter().zip(wanted).map(|(slots, value)| {
            let fits = slots.free(claim) > 0 && value.len() <= self.limits.max_length;
            (if fits || slots.has(value) { value } else { OTHER }).to_owned()
        });
        let mut labels = SetLabels {
            protocol: dialect.name,
            operation: dialect.operation,
            values: granted.collect(),
        };
        if !self.sets.contains_key(&labels) && self.sets.len() >= self.limits.max_sets {
            // What is left is bounded by the configuration: protocols times fixed models.
            for (position, value) in labels.values.iter_mut().enumerate() {
                if position > 0 || !self.slots[0].is_fixed(value) {
                    OTHER.clone_into(value);
                }
            }
        }
        let set = self.sets.entry(labels).or_insert_with_key(|labels| {
            for (slots, value) in self.slots.iter_mut().zip(&labels.values) {
                slots.take(value);
            }
            Arc::new(SeriesSet::new(labels.clone()))
        });
        set.touch(now);
        Arc::clone(set)
    }

    /// Removes the sets that have been idle too long, which frees their values' slots. Returns
    /// whether there were any.
    pub fn expire(&mut self, now: Stamp) -> bool {
        let is_due = |labels: &SetLabels, set: &mut Arc<SeriesSet>| {
            let mut values = self.slots.iter().zip(&labels.values);
            // An open request holds a reference.
            Arc::strong_count(set) == 1
                && now.since(set.last_used()) > self.limits.expire_after.0
                && !values.all(|(slots, value)| slots.is_fixed(value))
        };
        let has_expired = self.sets.extract_if(.., is_due).count() > 0;
        if has_expired {
            self.recount();
        }
        has_expired
    }

    pub fn all(&self) -> Vec<Arc<SeriesSet>> {
        self.sets.values().cloned().collect()
    }

    /// The models that have a label, and how many more may show while their first request waits.
    pub fn models(&self) -> (Vec<String>, usize) {
        let in_sets = self.sets.keys().map(|labels| labels.model().to_owned());
        let models = in_sets.chain(self.slots[0].pinned.iter().cloned()).chain([OTHER.into()]);
        (models.collect(), self.slots[0].free(Claim::Unproven))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn model(sets: &mut LabelSets, name: &str, claim: Claim, minute: u64) -> String {
        let now = Stamp::default() + Duration::from_secs(minute * 60);
        let chat = tokenclock_core::dialect::by_name("openai_chat").unwrap();
        sets.resolve(chat, &[name], claim, now).labels.model().to_owned()
    }

    #[test]
    fn a_million_names_leave_real_models_their_labels() {
        let mut config = Config::default();
        config.labels.models = vec!["listed".into()];
        let mut sets = LabelSets::new(&config);
        model(&mut sets, "busy", Claim::Served, 0);
        for junk in 0..1_000_000 {
            model(&mut sets, &junk.to_string(), Claim::Served, 0);
        }
        assert_eq!((sets.all().len(), sets.slots[0].used.len()), (101, 100));
        assert_eq!(model(&mut sets, "listed", Claim::Refused, 0), "listed");
        assert_eq!(model(&mut sets, "late", Claim::Served, 0), OTHER);
        assert_eq!(model(&mut sets, "busy", Claim::Served, 50), "busy");

        sets.expire(Stamp::default() + Duration::from_secs(61 * 60));
        assert_eq!(sets.all().len(), 3);
        assert_eq!(model(&mut sets, "late", Claim::Served, 61), "late");
    }

    #[test]
    fn names_that_never_worked_cannot_take_every_slot() {
        let mut sets = LabelSets::new(&Config::default());
        assert_eq!(model(&mut sets, "typo", Claim::Refused, 0), OTHER);
        assert_eq!(model(&mut sets, &"x".repeat(129), Claim::Served, 0), OTHER);
        (0..1000).for_each(|junk| _ = model(&mut sets, &junk.to_string(), Claim::Unproven, 0));
        assert_eq!(model(&mut sets, "real", Claim::Served, 0), "real");
        assert_eq!(model(&mut sets, "real", Claim::Refused, 0), "real");
    }

    #[test]
    fn combinations_are_bounded_and_an_open_request_keeps_its_set() {
        let mut config = Config::default();
        config.labels.headers.insert("tenant".into(), "x-tenant".into());
        config.labels.max_sets = 10;
        let mut sets = LabelSets::new(&config);
        let chat = tokenclock_core::dialect::by_name("openai_chat").unwrap();
        let open = sets.resolve(chat, &["m", "t"], Claim::Served, Stamp::default());
        for n in 0..400 {
            let (model, tenant) = ((n % 20).to_string(), (n / 20).to_string());
            sets.resolve(chat, &[&model, &tenant], Claim::Served, Stamp::default());
        }
        assert_eq!(sets.all().len(), 11);
        sets.expire(Stamp::default() + Duration::from_secs(7200));
        let left: Vec<_> = sets.all().iter().map(|set| set.labels.values.join("/")).collect();
        assert_eq!(left, [open.labels.values.join("/"), "other/other".into()]);
    }
}
