//! `plan`: what an engine would do with other traffic or other settings, from its log alone.
//!
//! 1. `sample` keeps a bounded part of the log, as a `segment` of traffic for each engine or router.
//! 2. `users` multiplies that traffic, and `run` takes it through the scheduler of a simulated `engine`, with the log's
//!    costs, in virtual time.
//! 3. `inference` finds the settings with which the simulation does what the log shows, by their `misfit`. `fitted`
//!    joins those three steps, and refuses a log that the simulation cannot reproduce.
//! 4. `forecast` simulates something else, and gives each figure a range, which also covers the `rivals` that the log
//!    does not rule out. `extrapolation` supplies the costs of steps that are larger or smaller than any in the log.
//! 5. `advice` tries changes, and keeps those that help.

mod advice;
mod answer;
mod census;
mod clients;
mod command;
mod engine;
mod extrapolation;
mod fitted;
mod fleet;
mod forecast;
mod inference;
mod misfit;
mod outcomes;
mod periods;
mod rivals;
mod routing;
mod run;
mod sample;
mod segment;
mod text;
mod users;

pub use command::{Options, answer, run};
