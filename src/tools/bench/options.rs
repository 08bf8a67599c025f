//! The flags of `bench`. Those of `client_qps_measure` keep its spelling as an alias.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use super::Protocol;
use crate::tools::report::Presentation;

#[derive(clap::Args)]
pub struct Options {
    /// HOST:PORT for ppl gRPC, or a URL for an OpenAI server
    #[arg(long, default_value = "localhost:23333")]
    pub target: String,
    /// Overrides the protocol that the target's form implies
    #[arg(long)]
    pub protocol: Option<Protocol>,
    /// The model to ask for, or for ppl to name in the log
    #[arg(long)]
    pub model: Option<String>,
    /// The variable that holds the API key, if the server needs one
    #[arg(long, alias = "api_key_env", default_value = "OPENAI_API_KEY", value_name = "NAME")]
    pub api_key_env: String,
    /// A tokenizer.json, SentencePiece model, model folder or Hugging Face name
    #[arg(long, value_name = "FILE|DIR|HUB_NAME")]
    pub tokenizer: Option<String>,
    /// A ShareGPT file: the first turn is the prompt, and the second sets the output limit
    #[arg(long, value_name = "FILE")]
    pub dataset: Option<PathBuf>,
    /// Tokens in each made-up prompt (words, without a tokenizer)
    #[arg(
        long,
        alias = "input_len",
        default_value = "128",
        conflicts_with = "dataset",
        value_name = "N"
    )]
    pub input_len: NonZeroUsize,
    /// The output limit of every request [default: the dataset's, or 128]
    #[arg(long, alias = "output_len", value_name = "N")]
    pub output_len: Option<NonZeroU32>,
    /// Poisson arrivals per second, or `inf` to send everything at once
    #[arg(long, alias = "request_rate", default_value = "inf", value_parser = rate, value_name = "RATE")]
    pub request_rate: f64,
    /// Let the model stop at its end-of-sequence token
    #[arg(long, alias = "early_stopping", num_args = 0..=1, default_value = "false", default_missing_value = "true",
        action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new(), value_name = "BOOL", hide_possible_values = true)]
    pub early_stopping: bool,
    /// The most requests in flight [default: no limit]
    #[arg(long, value_name = "N")]
    pub concurrency: Option<NonZeroU32>,
    /// Requests to measure [default: every row of the dataset, or 100]
    #[arg(long, value_name = "N")]
    pub requests: Option<NonZeroUsize>,
    /// Requests to send and finish first, unmeasured
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub warmup: usize,
    /// Seeds the arrivals and the made-up prompts
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Sequences for each request (OpenAI only)
    #[arg(long, default_value = "1")]
    pub n: NonZeroU32,
    /// Writes one JSON line for each measured request, replacing the file
    #[arg(long, alias = "request_log", value_name = "FILE")]
    pub request_log: Option<PathBuf>,
    #[command(flatten)]
    pub presentation: Presentation,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| *rate >= 1e-6).ok_or("write a positive number or `inf`")
}
