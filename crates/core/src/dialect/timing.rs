//! What engines state about their own time.

use super::json::{Members, Raw, members};
use super::vocabulary::{Fact, Facts};
use record::ServerTiming;

members! {
    /// vLLM's `metrics`, llama.cpp's `timings` and Dynamo's `nvext.timing`, whose names do not clash.
    struct Stated<'a> {
        queue_time_ms: Raw<'a>,
        time_to_first_token_ms: Raw<'a>,
        generation_time_ms: Raw<'a>,
        prompt_ms: Raw<'a>,
        predicted_ms: Raw<'a>,
        prefill_wait_time_ms: Raw<'a>,
        prefill_time_ms: Raw<'a>,
        ttft_ms: Raw<'a>,
        total_time_ms: Raw<'a>,
        timing: Raw<'a>,
        worker_id: Raw<'a>,
    }
}

/// A time in some unit, of which `per_ms` make a millisecond.
pub fn millis(stated: &str, per_ms: f64) -> Option<f64> {
    let ms = stated.trim().parse::<f64>().ok()? / per_ms;
    (0.0..1e12).contains(&ms).then(|| (ms * 1e3).round() / 1e3)
}

pub fn tell(timing: ServerTiming, facts: &mut dyn Facts) {
    if timing != ServerTiming::default() {
        facts.tell(Fact::Timing(timing));
    }
}

pub fn read(object: Raw, facts: &mut dyn Facts) {
    let Some(outer) = object.object::<Stated>() else { return };
    let worker = outer.worker_id.object::<Members>().unwrap_or_default();
    if let [id, rank] = ["decode_worker_id", "decode_dp_rank"].map(|name| worker.get(name).json())
        && !id.is_empty()
    {
        facts.tell(Fact::Worker(format!("{id}@{rank}").trim_end_matches('@')));
    }
    let stated = outer.timing.object().unwrap_or(outer);
    let ms = |value: Raw| millis(value.json(), 1.0);
    let after_first_token =
        || millis(&(ms(stated.total_time_ms)? - ms(stated.ttft_ms)?).to_string(), 1.0);
    let timing = ServerTiming {
        queue_ms: ms(stated.queue_time_ms).or(ms(stated.prefill_wait_time_ms)),
        // vLLM's time to the first token starts when the request is scheduled.
        prefill_ms: ms(stated.time_to_first_token_ms)
            .or(ms(stated.prompt_ms))
            .or(ms(stated.prefill_time_ms)),
        decode_ms: ms(stated.generation_time_ms)
            .or(ms(stated.predicted_ms))
            .or_else(after_first_token),
        load_ms: None,
    };
    tell(timing, facts);
}
