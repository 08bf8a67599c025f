//! One request and its reply. A single task owns both directions and the observer, so they share no
//! lock, and each piece is paired with its own arrival.

mod delays;
mod download;
mod head;
mod own_request;
mod responder;
mod run;
mod state;
mod upload;

pub use own_request::originate;
pub use responder::{ReplyBody, Responder};
pub use run::run;
pub use state::{Conclusion, Incoming};
