//! The `report` command: it reads request logs, and prints or writes what `findings` makes of them.

mod command;
pub mod compare;
mod incident;
mod presentation;
mod selection;
mod session;
mod story;
mod summariser;

pub use command::{Options, run};
pub use presentation::{Counts, Presentation};
pub use selection::{Condition, Filters, Selection};
pub use summariser::Summariser;
