//! The flags of `bench`. Those of `client_qps_measure` keep its spelling as an alias.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use http::{HeaderName, HeaderValue};
use serde_json::{Map, Value};

use super::Protocol;
use crate::tools::flags::{goal, share};
use crate::tools::report::{Filters, Presentation};
use crate::tools::traffic::{DEFAULT_TOKENS, Unit};
use base::config::Period;
use findings::tables::Table;
use findings::text::{moment, printable};
use record::unix_millis;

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
    /// The variable that holds the API key [default: OPENAI_API_KEY, for https and loopback only]
    #[arg(long, alias = "api_key_env", value_name = "NAME")]
    pub api_key_env: Option<String>,
    /// A tokenizer.json, SentencePiece model, model folder or Hugging Face name
    #[arg(long, value_name = "FILE|DIR|HUB_NAME")]
    pub tokenizer: Option<String>,
    /// A ShareGPT, Alpaca or MT-Bench file: a row's first answer sets the output limit
    #[arg(long, value_name = "FILE")]
    pub dataset: Option<PathBuf>,
    /// A request log or a public trace, whose arrivals, lengths and sessions are sent again
    #[arg(long, value_name = "FILE", conflicts_with_all = ["dataset", "request_rate", "burstiness", "length_spread", "prefix_len", "n"])]
    pub replay: Option<PathBuf>,
    /// The unit of a replayed trace's timestamps, where its rows do not show it
    #[arg(long, requires = "replay", value_name = "UNIT")]
    pub timestamps: Option<Unit>,
    #[command(flatten)]
    pub filters: Filters,
    /// How many times faster a replay's requests arrive. Several make a sweep
    #[arg(long, default_value = "1", value_delimiter = ',', value_parser = positive, requires = "replay", value_name = "X")]
    pub speed: Vec<f64>,
    /// The header that carries a replayed label [default: x-LABEL]
    #[arg(long, value_parser = label_header, requires = "replay", value_name = "LABEL=HEADER")]
    pub label_header: Vec<(String, HeaderName)>,
    /// Searches for the highest rate, or a replay's speed, that meets the --slo-* targets
    #[arg(long)]
    pub find_capacity: bool,
    /// The share of requests that must meet the targets
    #[arg(long, default_value = "99%", value_parser = goal, requires = "find_capacity", value_name = "SHARE")]
    pub goal: f64,
    /// For how long each level sends [default: all its requests, or 30s in a search]
    #[arg(long, value_name = "DURATION")]
    pub duration: Option<Period>,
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
    /// Made-up lengths vary evenly by this share either way
    #[arg(long, default_value = "0", value_parser = share, conflicts_with = "dataset", value_name = "SHARE")]
    pub length_spread: f64,
    /// Tokens of one shared text, put before every prompt
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub prefix_len: usize,
    /// Arrivals per second, or `inf` to send everything at once. Several make a sweep
    #[arg(long, alias = "request_rate", default_value = "inf", value_delimiter = ',', value_parser = rate, value_name = "RATE")]
    pub request_rate: Vec<f64>,
    /// The shape of the gaps between arrivals: 1 is Poisson, and less is burstier
    #[arg(long, default_value = "1", value_parser = positive, value_name = "SHAPE")]
    pub burstiness: f64,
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
    /// Seeds the arrivals and the made-up prompts [default: the same arrivals, and new prompts]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Sequences for each request (OpenAI only)
    #[arg(long, default_value = "1")]
    pub n: NonZeroU32,
    /// A header for every request. May be repeated
    #[arg(long, value_parser = header, value_name = "NAME: VALUE")]
    pub header: Vec<(HeaderName, HeaderValue)>,
    /// A JSON object whose members go into every request. Null removes one
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text), value_name = "JSON")]
    pub extra_body: Option<Map<String, Value>>,
    /// Also writes one self-contained page: the run, or latency and goodput against load
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Writes one JSON line for each measured request, replacing the file. `-` is standard output
    #[arg(long, alias = "request_log", value_name = "FILE")]
    pub request_log: Option<PathBuf>,
    #[command(flatten)]
    pub presentation: Presentation,
}

impl Options {
    /// Rates, or a replay's speeds.
    pub fn loads(&self) -> &[f64] {
        if self.replay.is_some() { &self.speed } else { &self.request_rate }
    }

    pub fn has_levels(&self) -> bool {
        self.find_capacity || self.loads().len() > 1
    }

    /// What a reader of the run's page needs to know of it. The target is left out, since its URL may hold a password.
    pub fn in_words(&self) -> Table {
        let file = self.replay.as_ref().or(self.dataset.as_ref()).and_then(|path| path.file_name());
        let made_up = format!(
            "{} input and {} output tokens, ±{}%",
            self.input_len,
            self.output_len.map_or(DEFAULT_TOKENS, u32::from),
            in_percent(self.length_spread)
        );
        let facts = [
            ("Ended", Some(moment(unix_millis(std::time::SystemTime::now())))),
            ("Model", self.model.as_deref().map(printable)),
            ("Lengths", Some(file.map_or(made_up, |name| format!("those of {}", name.display())))),
            (
                "Targets",
                Some(self.presentation.target_flags().join(" ")).filter(|flags| !flags.is_empty()),
            ),
            (
                "Goal",
                self.presentation
                    .targets()
                    .map(|_| format!("{}% of requests", in_percent(self.goal))),
            ),
            (
                "Most in flight",
                Some(self.concurrency.map_or("no limit".into(), |most| most.to_string())),
            ),
        ];
        let rows =
            facts.into_iter().filter_map(|(name, value)| Some(vec![name.into(), value?])).collect();
        Table { id: "test", title: "The test".into(), rows, names: 2, ..Table::default() }
    }

    /// What clap cannot say.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.replay.is_some() || self.filters.as_flags().is_empty(),
            "--where, --since and --until choose from a --replay"
        );
        let is_unscheduled = self.loads().iter().any(|load| load.is_infinite());
        ensure!(
            !self.find_capacity || self.presentation.targets().is_some(),
            "--find-capacity needs a target: --slo-ttft, --slo-tpot, --slo-max-gap or --slo-duration"
        );
        ensure!(
            !self.find_capacity || self.loads().len() == 1,
            "--find-capacity starts from one rate or speed"
        );
        ensure!(
            !is_unscheduled || self.loads().len() == 1,
            "every rate of a sweep must be a number"
        );
        ensure!(
            self.duration.is_none_or(|duration| !duration.0.is_zero()),
            "--duration must be above zero"
        );
        ensure!(
            self.duration.is_none()
                || !is_unscheduled
                || self.find_capacity
                || self.concurrency.is_some(),
            "--duration needs --request-rate or --concurrency, or it would send without any limit"
        );
        ensure!(
            !self.has_levels()
                || self
                    .replay
                    .as_ref()
                    .is_none_or(|path| path.is_file() || !path.exists() && path != "-"),
            "a replay at several speeds reads its input again for each, so that must be a file"
        );
        Ok(())
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (1e-3..=1e6).contains(number))
        .ok_or("write a number from 0.001 to 1000000")
}

/// Without the noise of binary fractions, in which 0.07 would be 7.000000000000001%.
fn in_percent(share: f64) -> f64 {
    (share * 1e8).round() / 1e6
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parse =
        |(name, value): (&str, &str)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?));
    text.split_once(':')
        .and_then(parse)
        .or_else(|| parse(text.split_once('=')?))
        .ok_or("write `Name: value`")
}

fn label_header(text: &str) -> Result<(String, HeaderName), &'static str> {
    let parse = |(label, header): (&str, &str)| Some((label.into(), header.parse().ok()?));
    text.split_once('=')
        .and_then(parse)
        .ok_or("write a label and a header, such as tenant=x-tenant-id")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| *rate >= 1e-6).ok_or("write a positive number or `inf`")
}
