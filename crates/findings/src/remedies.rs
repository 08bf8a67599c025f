//! What to try, by cause and engine. The terminal, the pages and `plan` take their advice from here, and a test
//! holds `docs/runbook.md` to it. The flags are those of vLLM 0.36, SGLang 1.0, llama.cpp and Ollama.

use std::fmt;

use record::{Miss, Part, QueueFor};

pub struct Remedy {
    /// Its heading in the runbook.
    pub section: &'static str,
    advice: &'static str,
    by_engine: &'static [(&'static str, &'static str)],
}

const fn remedy(section: &'static str, advice: &'static str) -> Remedy {
    Remedy { section, advice, by_engine: &[] }
}

/// Below this, a step's budget costs prompts far more than it saves streams.
pub const LEAST_BUDGET: u64 = 128;
/// vLLM's default for `--max-num-seqs` on a large GPU.
const MOST_DEFAULT_SLOTS: u64 = 1024;
/// SGLang's default for `--max-prefill-tokens`, which also caps a step.
const SGLANG_PREFILL_TOKENS: u64 = 16_384;

// Unset, vLLM's share of the GPU is all of it, so any value makes the cache smaller.
const MORE_CACHE_IN_VLLM: &str =
    "remove --gpu-memory-utilization if it is set, or use --kv-cache-dtype fp8";
const MORE_CACHE_IN_SGLANG: &str =
    "remove --max-total-tokens if it is set, or raise --mem-fraction-static";

pub const FAILURES: Remedy =
    remedy("Errors", "Read the engine's log for the time of the failures.");
pub const REFUSALS: Remedy = remedy(
    "Errors",
    "Check the key, the model's name and the length of the prompts that clients send.",
);
pub const SLOWER_ENGINE: Remedy = remedy(
    "A slower engine",
    "Look for what changed on that replica: its image or flags, a throttled GPU, or a neighbour on its CPUs. Restart it, or move it.",
);
pub const RECOVERED_ENGINE: Remedy = remedy(
    "A slower engine",
    "It has recovered. Look for what changed on that replica at that time: its image or flags, a throttled GPU, or a neighbour on its CPUs.",
);
pub const IMBALANCE: Remedy = remedy(
    "An unbalanced router",
    "Check the router's policy and its view of the replicas' health. `tokenclock plan --routing least-loaded` predicts what balance would give.",
);
pub const BETWEEN_HOPS: Remedy = remedy(
    "Time between hops",
    "Look at what lies between those instances: the router's own queue, its CPU and its retries, or the transfer of the KV cache.",
);
pub const PAUSES: Remedy = remedy(
    "The engine pauses or hangs",
    "The whole engine stood still. Read its log for that time.",
);

const MORE_SLOTS: Remedy = Remedy {
    by_engine: &[
        ("vLLM", "raise --max-num-seqs"),
        ("SGLang", "raise --max-running-requests"),
        // Without a unified cache, the context is divided among the slots.
        ("llama.cpp", "raise --parallel, with --kv-unified"),
        ("Ollama", "raise OLLAMA_NUM_PARALLEL"),
    ],
    ..remedy("A queue for slots", "Allow more requests at once.")
};
const MORE_CACHE: Remedy = Remedy {
    by_engine: &[
        ("vLLM", MORE_CACHE_IN_VLLM),
        ("SGLang", MORE_CACHE_IN_SGLANG),
        ("llama.cpp", "raise --ctx-size"),
    ],
    ..remedy("A full KV cache", "Give the KV cache more room, or add a replica.")
};
const FEWER_EVICTIONS: Remedy = Remedy {
    by_engine: &[
        ("vLLM", MORE_CACHE_IN_VLLM),
        ("SGLang", MORE_CACHE_IN_SGLANG),
        ("llama.cpp", "raise --cache-ram"),
    ],
    ..remedy("Cache misses", "Give the KV cache more room, or offload it to CPU memory.")
};
pub const BUSY_WITH_PROMPTS: Remedy = remedy(
    "A queue behind prompts",
    "Reading prompts keeps the engine busy. Add a replica, or see whether another budget for each step would help with `tokenclock plan`.",
);
pub const MORE_PREFILL_GPUS: Remedy = remedy(
    "A queue behind prompts",
    "Prompts are read on other GPUs than those that decode, and wait for them. Add a prefill worker, and check the transfer of the KV cache.",
);
const UNKNOWN_QUEUE: Remedy = remedy(
    "A queue with no known reason",
    "The log does not show what these requests queued for. Look at the engine's own count of running requests and its use of the KV cache.",
);
pub const SMALLER_STEPS: Remedy = Remedy {
    by_engine: &[
        // It refuses to start with a budget below its slots.
        ("vLLM", "lower --max-num-batched-tokens, and keep --max-num-seqs no larger"),
        // By itself a smaller chunk makes the stall longer, since all of a prompt's chunks run before any decoding.
        ("SGLang", "add --enable-mixed-chunk, and only with that lower --chunked-prefill-size"),
        ("llama.cpp", "lower --batch-size"),
    ],
    ..remedy(
        "Long prompts stall streams",
        "Smaller steps smooth the streams, and delay first tokens. `tokenclock plan --slo-max-gap 300ms` predicts by how much.",
    )
};
const FEWER_SLOTS: Remedy = Remedy {
    by_engine: &[("vLLM", "lower --max-num-seqs"), ("SGLang", "lower --max-running-requests")],
    ..remedy(
        "Slow streams",
        "Many long streams share each step. Add a replica, or run fewer at once, which makes the others queue.",
    )
};
const MODEL_LOADS: Remedy = Remedy {
    by_engine: &[("Ollama", "raise OLLAMA_KEEP_ALIVE and OLLAMA_MAX_LOADED_MODELS")],
    ..remedy("Time outside the engine", "Keep the model in memory.")
};
const SLOW_UPLOADS: Remedy = remedy(
    "Time outside the engine",
    "Requests reach tokenclock slowly. Check the clients' network.",
);
const SLOW_CONNECTS: Remedy = remedy(
    "Time outside the engine",
    "Check how long it takes to connect to the engine, and tokenclock's CPU.",
);
const STEADY_PREFIX: Remedy = remedy(
    "Cache misses",
    "Have that client keep the start of its prompts the same, and put what varies, such as the time, at the end.",
);
const STICKY_SESSIONS: Remedy = remedy(
    "Cache misses from routing",
    "Route each session to one replica and rank. `tokenclock plan --routing sticky` predicts the gain.",
);
const NO_REWRITING: Remedy = remedy(
    "Cache misses",
    "Have that client send later instructions as user messages, and leave out reasoning that the chat template drops. More memory would not help.",
);
const UNKNOWN_MISS: Remedy = remedy(
    "Cache misses",
    "Check that prefix caching is on, and compare two turns as the server's chat template prints them. Nothing shows that more memory would help.",
);
const NOISY_TENANT: &str = "A noisy tenant";

impl fmt::Display for Remedy {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.advice)?;
        for (engine, change) in self.by_engine {
            write!(formatter, " In {engine}, {change}.")?;
        }
        write!(formatter, " (Runbook: {})", self.section)
    }
}

pub fn for_miss(reason: Miss) -> Remedy {
    match reason {
        Miss::PrefixChanged => STEADY_PREFIX,
        Miss::Evicted => FEWER_EVICTIONS,
        Miss::OtherEngine => STICKY_SESSIONS,
        Miss::Rewritten => NO_REWRITING,
        Miss::Unknown => UNKNOWN_MISS,
    }
}

/// `None` for a request's own work, and for time whose cause is unknown.
pub fn for_wait(part: Part, queue_for: Option<QueueFor>) -> Option<Remedy> {
    Some(match (part, queue_for) {
        (Part::Queue, Some(QueueFor::Slots)) => MORE_SLOTS,
        (Part::Queue, Some(QueueFor::Memory)) | (Part::PutAside, _) => MORE_CACHE,
        (Part::Queue, Some(QueueFor::Prefill)) => BUSY_WITH_PROMPTS,
        (Part::Queue, None) => UNKNOWN_QUEUE,
        (Part::OthersPrefill, _) => SMALLER_STEPS,
        (Part::OthersDecode, _) => FEWER_SLOTS,
        (Part::Load, _) => MODEL_LOADS,
        (Part::Upload, _) => SLOW_UPLOADS,
        (Part::Proxy, _) => SLOW_CONNECTS,
        (Part::Pause, _) | (Part::Queue, Some(QueueFor::Pause)) => PAUSES,
        (Part::OwnPrefill | Part::OwnDecode | Part::Unknown, _) => return None,
    })
}

pub fn slots_or_cache() -> String {
    format!(
        "These prompts are of about one size, so a full KV cache would look just like a limit on the slots. If the engine already allows more requests than it ran at once, follow \"{}\" in the runbook. If not: {MORE_SLOTS}",
        MORE_CACHE.section
    )
}

/// A tenant is `heavy` if its requests are few for the delay that they cause.
pub fn for_tenant(name: &str, is_heavy: bool) -> String {
    let limit =
        if is_heavy { "the size and rate of the prompts" } else { "the concurrent requests" };
    format!(
        "Limit {limit} of {name} at your gateway, or give it a replica of its own. (Runbook: {NOISY_TENANT})"
    )
}

pub fn for_large_tenant(name: &str) -> String {
    format!(
        "If that is more than {name} usually sends, limit its concurrent requests at your gateway. (Runbook: {NOISY_TENANT})"
    )
}

/// How to set what `plan` advises.
pub struct Flags {
    pub vllm: String,
    pub sglang: String,
}

impl Flags {
    pub fn for_slots(slots: u64) -> Self {
        Self {
            vllm: format!("--max-num-seqs {slots}"),
            sglang: format!("--max-running-requests {slots}"),
        }
    }

    /// `slots` are those that the prediction has. Unless they `are_known`, the engine may have vLLM's default.
    pub fn for_budget(from: u64, to: u64, slots: u64, are_known: bool) -> Self {
        let present = if are_known { slots } else { slots.max(MOST_DEFAULT_SLOTS) };
        let fewer_slots =
            if to < present { format!(" --max-num-seqs {}", slots.min(to)) } else { String::new() };
        let also = match to {
            _ if to < from => " --enable-mixed-chunk".into(),
            ..=SGLANG_PREFILL_TOKENS => String::new(),
            _ => format!(" --max-prefill-tokens {to}"),
        };
        Self {
            vllm: format!("--max-num-batched-tokens {to}{fewer_slots}"),
            sglang: format!("--chunked-prefill-size {to}{also}"),
        }
    }

    pub fn for_more_cache() -> Self {
        Self { vllm: MORE_CACHE_IN_VLLM.into(), sglang: MORE_CACHE_IN_SGLANG.into() }
    }

    /// More data-parallel ranks are not the same, since both engines balance those without regard to sessions.
    pub fn for_replicas(count: u64) -> Self {
        let pods = format!("{count} engines, behind a router that keeps each session on one");
        Self { vllm: pods.clone(), sglang: pods }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const RUNBOOK: &str = include_str!("../../../docs/runbook.md");

    fn section(heading: &str) -> String {
        let (_, rest) = RUNBOOK.split_once(&format!("\n## {heading}\n")).expect(heading);
        rest.split("\n## ").next().unwrap().replace('`', "").replace('\n', " ")
    }

    #[test]
    fn the_runbook_gives_each_engine_the_same_advice_and_no_other() {
        let reasons = || QueueFor::ALL.map(Some).into_iter().chain([None]);
        let waits = Part::ALL
            .into_iter()
            .flat_map(|part| reasons().filter_map(move |reason| for_wait(part, reason)));
        let all: Vec<_> = waits
            .chain(Miss::ALL.map(for_miss))
            .chain([FAILURES, REFUSALS, SLOWER_ENGINE, MORE_PREFILL_GPUS])
            .collect();
        for heading in all.iter().map(|remedy| remedy.section).chain([NOISY_TENANT]) {
            let ours = all
                .iter()
                .filter(|remedy| remedy.section == heading)
                .flat_map(|remedy| remedy.by_engine);
            let ours: BTreeSet<_> =
                ours.map(|(engine, change)| format!("{engine}: {change}")).collect();
            let text = section(heading);
            let listed = text
                .split("- In ")
                .skip(1)
                .map(|item| item.split(". ").next().unwrap().replacen(", ", ": ", 1));
            assert_eq!(listed.collect::<BTreeSet<_>>(), ours, "{heading}");
        }
    }

    #[test]
    fn a_plans_flags_can_be_applied_as_they_are() {
        let lower = Flags::for_budget(8192, 256, 1024, true);
        assert_eq!(lower.vllm, "--max-num-batched-tokens 256 --max-num-seqs 256");
        assert_eq!(lower.sglang, "--chunked-prefill-size 256 --enable-mixed-chunk");
        assert_eq!(Flags::for_budget(8192, 512, 16, true).vllm, "--max-num-batched-tokens 512");
        assert_eq!(
            Flags::for_budget(8192, 512, 256, false).vllm,
            "--max-num-batched-tokens 512 --max-num-seqs 256"
        );
        assert_eq!(Flags::for_budget(256, 2048, 256, false).sglang, "--chunked-prefill-size 2048");
    }
}
