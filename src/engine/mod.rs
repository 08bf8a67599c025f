//! Tells why requests waited, from the timing of all streams together. No I/O, and no clock.
//!
//! A batching engine moves all its streams in step. So chunks are grouped into steps (`steps`), a
//! run of slow steps is shared out among the first tokens that end it (`blame`), and each long gap
//! of a stream takes the cause of the steps that it spans (`explainer`). `docs/why-slow.md` has the
//! method and its limits.

mod account;
mod blame;
mod events;
mod explainer;
mod pace;
mod steps;

pub use account::Account;
pub use events::{Event, Finding, Key, Stalled};
pub use explainer::Explainer;
