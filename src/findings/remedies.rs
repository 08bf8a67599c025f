//! What to try for each cause. Each names its section of `docs/runbook.md`.

use crate::record::{Miss, Part, QueueFor};

pub const FAILURES: &str = "Read the engine's log for the time of the failures. (Runbook: Errors)";
pub const REFUSALS: &str = "Check the key, the model's name and the length of the prompts that clients send. (Runbook: Errors)";
pub const SLOWER_ENGINE: &str = "Look for what changed on that replica: its image or flags, a throttled GPU, or a neighbour on its CPUs. Restart it, or move it. (Runbook: A slower engine)";

pub fn for_miss(reason: Miss) -> &'static str {
    match reason {
        Miss::PrefixChanged => {
            "Have that client keep the start of its prompts the same, and put what varies, such as the time, at the end. (Runbook: Cache misses)"
        }
        Miss::Evicted => {
            "Give the KV cache more room: raise --gpu-memory-utilization in vLLM or --mem-fraction-static in SGLang, or add a replica. (Runbook: Cache misses)"
        }
        Miss::OtherEngine => "Route each session to one replica and rank. (Runbook: Cache misses)",
    }
}

/// A tenant is `heavy` if its requests are few for the delay that they cause.
pub fn for_tenant(name: &str, is_heavy: bool) -> String {
    let limit =
        if is_heavy { "the size and rate of the prompts" } else { "the concurrent requests" };
    format!(
        "Limit {limit} of {name} at your gateway, or give it a replica of its own. (Runbook: A noisy tenant)"
    )
}

pub fn for_large_tenant(name: &str) -> String {
    format!(
        "If that is more than {name} usually sends, limit its concurrent requests at your gateway. (Runbook: A noisy tenant)"
    )
}

pub fn for_wait(part: Part, queue_for: Option<QueueFor>) -> &'static str {
    match (part, queue_for) {
        (Part::Queue, Some(QueueFor::Slots)) => {
            "Allow more requests at once: raise --max-num-seqs in vLLM, --max-running-requests in SGLang or --parallel in llama.cpp. (Runbook: A queue for slots)"
        }
        (Part::Queue, Some(QueueFor::Memory)) | (Part::PutAside, _) => {
            "Give the KV cache more room: raise --gpu-memory-utilization in vLLM or --mem-fraction-static in SGLang. (Runbook: A full KV cache)"
        }
        (Part::Queue, _) => {
            "Reading prompts keeps the engine busy. Add a replica, or see whether a larger budget for each step would help with `tokenclock plan`. (Runbook: A queue behind prompts)"
        }
        (Part::OthersPrefill, _) => {
            "Smaller steps smooth the streams, and delay first tokens: lower --max-num-batched-tokens in vLLM, --chunked-prefill-size in SGLang or --batch-size in llama.cpp. `tokenclock plan --slo-max-gap 300ms` predicts by how much. (Runbook: Long prompts stall streams)"
        }
        (Part::OthersDecode, _) => {
            "Many long streams share each step. Add a replica, or lower --max-num-seqs in vLLM or --max-running-requests in SGLang. (Runbook: Slow streams)"
        }
        (Part::Load, _) => {
            "Keep the model in memory: raise OLLAMA_KEEP_ALIVE and OLLAMA_MAX_LOADED_MODELS. (Runbook: Time outside the engine)"
        }
        (Part::Upload, _) => {
            "Requests reach tokenclock slowly. Check the clients' network. (Runbook: Time outside the engine)"
        }
        (Part::Proxy, _) => {
            "Check how long it takes to connect to the engine, and tokenclock's CPU. (Runbook: Time outside the engine)"
        }
        _ => {
            "The whole engine stood still. Read its log for that time. (Runbook: The engine pauses or hangs)"
        }
    }
}
