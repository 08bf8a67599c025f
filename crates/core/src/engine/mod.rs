//! What goes on inside the model server, worked out from the wire. It does no I/O and reads no clock.
//!
//! > a stream's gap = speed × (steps in it × decode(sequences, context) + the prefill that was done during it)
//!
//! 1. `sorter` tells engines apart, by which streams get their chunks together.
//! 2. `streams` takes each engine's chunks, and `steps` cuts its time at them. The time in which each running stream
//!    gets one chunk is a *round*. Usually that is one step of the engine, and with a stream interval it is several.
//! 3. `curves` and `levels` say how long a step should have taken to decode. What it took beyond that is its *excess*.
//! 4. A first token ends a prompt's prefill, so `placing` works backwards from each one and gives that prompt the excess
//!    before it. `unseen` finds the prefill that no first token shows, and `window` runs those two over all unbooked steps.
//! 5. `division` divides each step into decoding, prefill, a pause and unknown time, and `queue` says why a waiting
//!    prompt was not let into it. The step is then *booked*: added to the running totals in the engine's `books`.
//! 6. `learning` gathers booked steps into the rows that the curves are fitted to, and `caching` says which tokens count.
//!    `drift` notices when those rows show that the engine has changed.
//! 7. A request's ledger is the difference of the totals over its life, which `books` adds to its `account`. Where other
//!    GPUs read the prompts, `elsewhere` explains the wait for the first token instead.
//! 8. `statement` writes the account into the record, and `cache` adds what became of the request's prefix.
//!
//! The [`Explainer`] drives all that, with one `accountant` for each engine. It runs a little behind the present,
//! since a step is understood by what follows it. Times are milliseconds on the pipeline's clock. Servers state
//! tokens late or never, so inside this module a token is [`BYTES_PER_TOKEN`] bytes of text. `tuning` has the
//! numbers that were chosen by experiment.

mod account;
mod accountant;
mod books;
pub mod cache;
mod caching;
mod curves;
mod division;
mod drift;
mod elsewhere;
mod events;
mod explainer;
mod fit;
mod knowledge;
mod learning;
mod levels;
mod placing;
mod queue;
mod saturation;
mod sorter;
mod statement;
mod steps;
mod streams;
mod surroundings;
mod timeline;
mod tuning;
mod unseen;
mod window;

pub(crate) use account::Account;
pub(crate) use events::Ticket;
pub use events::{Asked, BYTES_PER_TOKEN, Chunk, Ended, Event, Fate, Prompt};
pub use explainer::{EngineState, Explainer};
pub use statement::Statement;
pub(crate) use statement::stated_parts;
