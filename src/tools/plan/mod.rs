//! `plan`: what an engine would do with other traffic or other settings, from its log alone.
//!
//! 1. `sample` keeps a bounded part of the log, as each engine's own traffic.
//! 2. `twin` runs such traffic through the scheduler, with the log's costs, in virtual time.
//! 3. `inference` finds the settings with which the twin does what the log shows.
//! 4. `forecast` asks the twin about something else, and gives each figure a range.
//! 5. `advice` tries changes, and keeps those that help.

mod advice;
mod answer;
mod command;
mod forecast;
mod inference;
mod outcomes;
mod sample;
mod text;
mod twin;

pub use command::{Options, answer, run};
