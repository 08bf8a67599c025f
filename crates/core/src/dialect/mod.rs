//! One file per API, each saying in one shared vocabulary what a request asks for and what an
//! event holds. Dialects know nothing of time or metrics.

// What the dialects share.
mod decoder;
mod fault;
mod json;
mod operation;
mod output;
mod prompt;
mod protobuf;
mod template;
mod timing;
mod usage;
mod usage_tally;
mod vocabulary;

// The dialects, and the table that finds them.
mod anthropic;
mod invocations;
mod llamacpp;
mod ollama;
mod opea;
mod openai;
mod pooling;
mod ppl;
mod responses;
mod routes;
mod sglang;
mod sglang_runtime;
mod sglang_service;
mod smg;
mod speech;
mod tgi;
mod tgis;
mod transcription;
mod triton;
mod trtllm;
mod vllm_inference;
mod vllm_tokens;

pub use decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat};
pub(crate) use decoder::{Repeats, Scope, reply_member};
pub use fault::Fault;
pub use json::Text;
pub use operation::Operation;
pub use prompt::Prompt;
pub(crate) use routes::Routes;
pub use routes::{by_name, names};
pub(crate) use vocabulary::Wants;
pub use vocabulary::{Content, Fact, Facts, Finish, Sort, TextSize, Tokens};
