//! The live page's data.

mod overview;
mod present;
mod recent;
mod timeline;

pub use overview::{History, Overview};
pub use present::{NOTABLE_SILENCE, Present, RequestsNow, silence_in_words};
pub use recent::Recent;
pub use timeline::Timeline;
