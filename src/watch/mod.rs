//! The `watch` command: it measures a server from copies of its packets.
//!
//! `feeding` takes packets from an interface, a file or a pipe, and gives them to a `session`. That has the `capture` crate
//! follow their exchanges, and steps the same pipeline that `serve` runs. `obstacle` says why nothing can be measured,
//! and `summary` writes the closing report.

mod command;
mod feeding;
mod obstacle;
mod session;
mod summary;

pub use command::{Options, run};
pub use summary::Summary;
