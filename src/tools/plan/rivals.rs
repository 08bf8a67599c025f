//! Other engines that could have written the log. Every range allows for them, and a note says which flag would settle it.

use itertools::Itertools;

use super::engine::SimulatedEngine;
use findings::text::thousands;
use tokenclock_core::scheduler::{Limits, Order};

/// The settings on the command line. Each may state what the engine had, or ask what if it had that.
#[derive(Clone, Copy)]
pub struct Given {
    pub slots: Option<u32>,
    pub batch_tokens: Option<u32>,
    pub kv_tokens: Option<u64>,
    pub order: Option<Order>,
}

impl Given {
    pub fn over(self, limits: Limits) -> Limits {
        Limits {
            slots: self.slots.unwrap_or(limits.slots),
            batch_tokens: self.batch_tokens.unwrap_or(limits.batch_tokens),
            kv_tokens: self.kv_tokens.or(limits.kv_tokens),
            order: self.order.unwrap_or(limits.order),
            ..limits
        }
    }
}

#[derive(Clone, Default)]
pub struct Rivals {
    /// If no limit on the slots was reached: the engine with the fewest that the log allows.
    pub fewest_slots: Option<SimulatedEngine>,
    /// The engine that queues for memory and not for slots, or the reverse. If all prompts have one size, the two look alike.
    pub other_room: Option<SimulatedEngine>,
    /// Of the other budgets that fit, the smallest and the largest.
    pub budgets: Vec<SimulatedEngine>,
    pub other_order: Option<SimulatedEngine>,
    /// The engines of which the given settings would be a what-if.
    pub changed_by_flags: Vec<SimulatedEngine>,
}

impl Rivals {
    pub fn all(&self) -> impl Iterator<Item = &SimulatedEngine> {
        let single = [&self.fewest_slots, &self.other_room, &self.other_order];
        single.into_iter().flatten().chain(&self.budgets).chain(&self.changed_by_flags)
    }

    /// Drops the rivals that the `given` settings rule out. `best` are the limits that fit the log best.
    pub fn settle(&mut self, given: Given, best: Limits) {
        self.fewest_slots.take_if(|_| given.slots.is_some());
        let is_room_given = given.kv_tokens.is_some()
            || (given.slots == Some(best.slots) && best.kv_tokens.is_none());
        self.other_room.take_if(|_| given.slots.is_some() && is_room_given);
        self.other_order.take_if(|_| given.order.is_some());
        if let Some(tokens) = given.batch_tokens {
            let budgets = std::mem::take(&mut self.budgets);
            self.changed_by_flags
                .extend(budgets.into_iter().filter(|_| tokens != best.batch_tokens));
        }
    }

    pub fn notes(&self, best: Limits) -> impl Iterator<Item = String> {
        let slots = self.fewest_slots.as_ref().map(|fewest| {
            format!("The log shows no limit on the slots, so {} are assumed, and the ranges allow for as few as {}. Give their number with --slots.", best.slots, fewest.limits.slots)
        });
        let room = self.other_room.as_ref().and_then(|other| {
            let (slots, tokens) = (best.slots.min(other.limits.slots), best.kv_tokens.or(other.limits.kv_tokens)?);
            Some(format!("The log fits a limit of {slots} slots as well as a KV cache of {} tokens, and the ranges allow for both. Give the engine's with --slots and --kv-tokens.", thousands(tokens)))
        });
        let budgets =
            self.budgets.iter().map(|it| it.limits).chain([best]).map(|it| it.batch_tokens);
        let budgets = budgets.minmax().into_option().filter(|(least, most)| least < most).map(|ends| {
            let [least, most] = [ends.0, ends.1].map(|it| thousands(it.into()));
            format!("The log fits token budgets from {least} to {most}, and the ranges allow for those. Give the engine's with --batch-tokens.")
        });
        let order = self.other_order.as_ref().map(|_| {
            "The log fits both vLLM's and SGLang's order of work, and the ranges allow for both. Give the engine's with --order.".into()
        });
        let changes = self.changed_by_flags.first().map(|_| {
            "The log fits more than one token budget or order of work, and the ranges allow for a change from each of those to the given one.".into()
        });
        [slots, room, budgets, order, changes].into_iter().flatten()
    }
}
