//! What `plan` finds. Its JSON form is public: add keys, and change none.

use serde::Serialize;

use super::inference::Source;
use super::routing::Routing;
use base::named_enum;
use record::EngineCosts;
use tokenclock_core::scheduler::Order;

#[derive(Serialize)]
pub struct Answer {
    pub v: u32,
    pub model: String,
    pub requests: u64,
    /// Those that were simulated.
    pub sampled: usize,
    pub engine_costs: EngineCosts,
    /// Of the engine as the log shows it.
    pub settings: Settings,
    pub check: Check,
    /// A sentence on a replica that was slower than the others, and is predicted as if it were not.
    pub slow_replica: Option<String>,
    /// The what-if, in words. Empty for the log as it is.
    pub question: Vec<String>,
    pub predicted: Prediction,
    /// `None` for a single engine.
    pub fleet: Option<Fleet>,
    /// These three need targets.
    pub headroom: Option<Headroom>,
    pub advice: Vec<Advice>,
    pub goal: Option<f64>,
    pub proof: String,
    /// What was assumed, and what the log cannot tell.
    pub notes: Vec<String>,
    /// The number that the answer rests on, if neither the log nor a flag gave one.
    #[serde(skip)]
    pub assumed_slots: Option<u32>,
    /// As flags.
    #[serde(skip)]
    pub targets: Vec<String>,
    /// For the page: predictions at other multiples of the traffic.
    #[serde(skip)]
    pub curve: Vec<(f64, Prediction)>,
}

#[derive(Serialize)]
pub struct Fleet {
    pub better_routing: Option<BetterRouting>,
    pub one_replica_lost: Prediction,
}

#[derive(Serialize)]
pub struct BetterRouting {
    pub routing: Routing,
    pub predicted: Prediction,
}

#[derive(Serialize)]
pub struct Setting<T> {
    pub value: T,
    pub source: Source,
}

#[derive(Serialize)]
pub struct Settings {
    pub replicas: Setting<u32>,
    pub slots: Setting<u32>,
    pub batch_tokens: Setting<u32>,
    /// `None` if it never ran short.
    pub kv_tokens: Setting<Option<u64>>,
    pub order: Setting<Order>,
}

/// The simulation's error on the log itself, as shares: 0.1 means that it predicts a tenth more than the log shows.
#[derive(Clone, Copy, Serialize)]
pub struct Check {
    pub ttft_mean: f64,
    pub ttft_p99: f64,
    pub tpot_mean: f64,
    /// The mean of each stream's longest gap.
    pub max_gap_mean: f64,
}

#[derive(Clone, Copy, Serialize)]
pub struct Estimate {
    /// `None` where the log cannot tell more than the range.
    pub value: Option<f64>,
    pub low: f64,
    pub high: f64,
}

pub type Statistics = super::outcomes::Statistics<Estimate>;

#[derive(Clone, Serialize)]
pub struct Prediction {
    pub ttft_ms: Option<Statistics>,
    pub tpot_ms: Option<Statistics>,
    pub max_gap_ms: Option<Statistics>,
    pub duration_ms: Option<Statistics>,
    /// The share of requests that meet the targets.
    pub met: Option<Estimate>,
    /// If so, waits depend on how long the traffic lasts.
    pub queue_grows: bool,
    /// The most that running requests hold of the KV cache.
    pub kv_tokens_needed: u64,
    /// Why its values are null, and what traffic would tell them.
    pub refusal: Option<String>,
}

named_enum! {
    /// What makes the goal fail.
    pub enum Limit {
        Slots = "slots",
        Memory = "memory",
        Prefill = "prefill",
        PrefillStalls = "prefill_stalls",
        Pace = "pace",
    }
}

#[derive(Clone, Copy, Serialize)]
pub struct Headroom {
    /// The multiple of the traffic at which the goal is still met. Zero if no load meets it, and `None` where the log
    /// cannot tell more than the range.
    pub load: Option<f64>,
    pub low: f64,
    pub high: f64,
    /// `None` if the goal is met at the highest load that is tried.
    pub limit: Option<Limit>,
}

impl Headroom {
    /// The load, or else the low end of its range.
    pub fn cautious_load(self) -> f64 {
        self.load.unwrap_or(self.low)
    }
}

named_enum! {
    pub enum Knob {
        Slots = "slots",
        BatchTokens = "batch_tokens",
        KvTokens = "kv_tokens",
        Replicas = "replicas",
    }
}

#[derive(Serialize)]
pub struct Advice {
    pub setting: Knob,
    pub from: u64,
    pub to: u64,
    pub vllm: String,
    pub sglang: String,
    pub price: String,
    pub predicted: Prediction,
    pub headroom: Headroom,
}
