//! What goes on inside the model server, worked out from the wire. It does no I/O and reads no clock.
//!
//! A batching engine works in steps, and gives each running stream a chunk in each. So:
//!
//! 1. `sorter` tells engines apart, by which streams get their chunks together.
//! 2. `rounds` cuts each engine's time at those moments.
//! 3. `costs` says how long a round should take to decode. It is fitted as traffic flows, by `fit`.
//! 4. What a round takes beyond that is prefill, which `prefill` shares out among the waiting prompts. Each
//!    prompt's expected work comes from its size, less what `cache` has seen before.
//! 5. `accountant` books each round into the `account` of every request that was in the engine. `queue` says
//!    why some were not let in.
//! 6. `statement` writes an account into its request's record, and `cache` adds what became of its prefix.
//!
//! The [`Explainer`] drives all that, a little behind the present, since a round is understood by what follows
//! it. Times are milliseconds on the pipeline's clock, and sizes are bytes of text, since tokens are not always
//! stated.
//!
//! `scheduler` is the other direction: from costs and requests to steps, for `simulate` and `plan`.

mod account;
mod accountant;
mod block_cache;
pub mod cache;
mod costs;
mod events;
mod explainer;
mod fit;
mod group;
mod line;
mod prefill;
mod queue;
mod rounds;
pub mod scheduler;
mod sorter;
mod statement;

pub use account::Account;
pub use events::{Asked, BYTES_PER_TOKEN, Chunk, Ended, Event, Fate, Prompt, Ticket};
pub use explainer::Explainer;
pub use statement::{Statement, stated_parts};
