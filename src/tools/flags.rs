//! Values on the command line that several commands take.

use std::path::Path;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use tokenclock_core::scheduler::Order;

pub fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
    let share = number.parse::<f64>().ok().map(|number| number / whole);
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or("write a share, such as 0.5 or 50%")
}

pub fn goal(text: &str) -> Result<f64, &'static str> {
    share(text)
        .ok()
        .filter(|goal| *goal > 0.0)
        .ok_or("write a share above zero, such as 0.99 or 99%")
}

/// As one word of a command that we print for the user to run.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into()
}

/// The start of a command that reads these logs again, for a page to complete. `-` is a log that was piped.
pub fn report_command<'a>(logs: impl IntoIterator<Item = &'a Path>) -> String {
    let words = logs.into_iter().map(|log| quoted(&log.to_string_lossy()));
    format!("tokenclock report {}", words.collect::<Vec<_>>().join(" "))
}

pub fn order() -> impl TypedValueParser<Value = Order> {
    let help = [
        "Running requests first; prompts fill the rest of each step",
        "Prompts first, in steps of their own",
    ];
    let values =
        Order::ALL.map(|order| PossibleValue::new(order.name()).help(help[order as usize]));
    PossibleValuesParser::new(values)
        .map(|name| if name == Order::Vllm.name() { Order::Vllm } else { Order::Sglang })
}
