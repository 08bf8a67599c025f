//! One file per API, each saying in one shared vocabulary what a request asks for and what an
//! event holds. Dialects know nothing of time or metrics.

// What the dialects share.
mod blame;
mod decoder;
mod json;
mod ledger;
mod output;
mod prompt;
mod protobuf;
mod timing;
mod usage;
mod vocabulary;

// The dialects, and the table that finds them.
mod anthropic;
mod llamacpp;
mod ollama;
mod opea;
mod openai;
mod ppl;
mod responses;
mod routes;
mod sglang;
mod smg;
mod tgi;
mod tgis;
mod triton;

pub use blame::Blame;
pub use decoder::{
    Ask, Asks, Decoder, Dialect, Repeats, Request, RequestFormat, Scope, reply_member,
};
pub use json::Text;
pub use prompt::Prompt;
pub use routes::{Routes, by_name, names};
pub use vocabulary::{Content, Fact, Facts, Finish, Sort, TextSize, Tokens};
