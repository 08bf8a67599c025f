//! Other engines that could have written the log. Every range allows for them, and a note says which flag would settle it.

use itertools::Itertools;

use super::engine::SimulatedEngine;
use findings::text::thousands;
use tokenclock_core::scheduler::Limits;

#[derive(Clone, Default)]
pub struct Rivals {
    /// If no limit on the slots was reached: the engine with the fewest that the log allows.
    pub fewest_slots: Option<SimulatedEngine>,
    /// The engine that queues for memory and not for slots, or the reverse. If all prompts have one size, the two look alike.
    pub other_room: Option<SimulatedEngine>,
    /// Of the other budgets that fit, the smallest and the largest.
    pub budgets: Vec<SimulatedEngine>,
    pub other_order: Option<SimulatedEngine>,
}

impl Rivals {
    pub fn all(&self) -> impl Iterator<Item = &SimulatedEngine> {
        let single = [&self.fewest_slots, &self.other_room, &self.other_order];
        single.into_iter().flatten().chain(&self.budgets)
    }

    /// `best` are the limits that fit the log best.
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
        [slots, room, budgets, order].into_iter().flatten()
    }
}
