//! What goes on inside the model server, worked out from the wire. It does no I/O and reads no clock.
//!
//! > a stream's gap = speed × (steps in it × decode(sequences, context) + the prefill that was done during it)
//!
//! 1. `sorter` tells engines apart, by which streams get their chunks together.
//! 2. `steps` cuts each engine's time at those moments. The time in which each running stream gets one chunk is a
//!    *round*. Usually that is one step of the engine, and with a stream interval it is several.
//! 3. `curves` says how long a step should take. It is fitted as traffic flows, to the rows that `learning` gathers.
//! 4. What a step takes beyond its decoding is its excess, which `window` works out for the latest steps. A first
//!    token ends a prompt's prefill, so `placing` works backwards from each one and gives that prompt the excess
//!    before it.
//! 5. `booking` then *books* each step: it adds the step's decoding, prefill and pauses to the engine's `timeline` of running totals,
//!    and `queue` says why a waiting prompt was not let into it.
//! 6. A request's ledger is the difference of those totals over its life, which `settling` takes
//!    and adds to its `account`.
//! 7. `statement` writes that into the record, and `cache` adds what became of the request's prefix.
//!
//! The [`Explainer`] drives all that, with one `accountant` for each engine. It runs a little behind the present,
//! since a step is understood by what follows it. Times are milliseconds on the pipeline's clock. Servers state
//! tokens late or never, so inside this module a token is [`BYTES_PER_TOKEN`] bytes of text. `tuning` has the
//! numbers that were chosen by experiment.

mod account;
mod accountant;
mod booking;
pub mod cache;
mod curves;
mod events;
mod explainer;
mod fit;
mod learning;
mod placing;
mod queue;
mod settling;
mod sorter;
mod statement;
mod steps;
mod timeline;
mod tuning;
mod window;

pub(crate) use account::Account;
pub(crate) use events::Ticket;
pub use events::{Asked, BYTES_PER_TOKEN, Chunk, Ended, Event, Fate, Prompt};
pub use explainer::{EngineState, Explainer};
pub use statement::Statement;
pub(crate) use statement::stated_parts;
