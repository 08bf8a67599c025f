//! The causes of stalls, beside the steps that vLLM logged while it ran a real model on a CPU.

use std::collections::BTreeMap;

use record::Cause;
use serde::Deserialize;
use serde_json::json;

use crate::playing::{Exchange, play};
use crate::rig::{DONE, content};
use crate::traces::{read, words};

#[derive(Deserialize)]
struct RealRun {
    requests: Vec<RealRequest>,
    steps: Vec<RealStep>,
    pauses: Vec<[f64; 2]>,
}

#[derive(Deserialize)]
struct RealRequest {
    id: String,
    input_tokens: usize,
    start_ms: f64,
    chunks_ms: Vec<f64>,
    end_ms: f64,
    scheduled_ms: Option<f64>,
    #[serde(default)]
    preempted_ms: Vec<f64>,
}

#[derive(Deserialize)]
struct RealStep {
    from_ms: f64,
    to_ms: f64,
    #[serde(default)]
    prefill: BTreeMap<String, f64>,
}

impl RealRun {
    /// `None` for a gap that is the machine's noise.
    fn truth(&self, request: &RealRequest, from: f64, to: f64) -> Option<(Cause, Option<&str>)> {
        let within = |[start, end]: &[f64; 2]| (end.min(to) - start.max(from)).max(0.0);
        let overlap = |step: &RealStep| within(&[step.from_ms, step.to_ms]);
        let mut shares = BTreeMap::<&str, f64>::new();
        for step in self.steps.iter().filter(|step| overlap(step) > 0.0) {
            for (id, tokens) in &step.prefill {
                *shares.entry(id).or_default() +=
                    overlap(step) * tokens / step.prefill.values().sum::<f64>();
            }
        }
        if request.preempted_ms.iter().any(|ms| (from - 1.0..to).contains(ms)) {
            Some((Cause::Alone, None))
        } else if self.pauses.iter().map(within).sum::<f64>() * 2.0 >= to - from {
            Some((Cause::Pause, None))
        } else {
            let culprit = shares.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(id, _)| *id);
            (shares.values().sum::<f64>() * 2.0 >= to - from).then_some((Cause::Prefill, culprit))
        }
    }

    /// The percent of stalled time with the right cause, of prefill stalls with the right culprit, of requests with
    /// the right queue wait, and of paused time that is called so.
    fn score(&self) -> [f64; 4] {
        let bare = self.steps.iter().filter(|step| step.prefill.is_empty());
        let mut bare: Vec<_> = bare.map(|step| step.to_ms - step.from_ms).collect();
        bare.sort_by(f64::total_cmp);
        let exchange = |(seed, it): (u64, &RealRequest)| {
            let text = words(seed, it.input_tokens);
            let mut exchange = Exchange::new(
                &it.id,
                it.start_ms,
                json!({"stream": true, "messages": [{"role": "user", "content": text}]}),
            );
            it.chunks_ms.iter().for_each(|ms| exchange.event(*ms, content(" a")));
            exchange.event(it.end_ms, DONE);
            exchange
        };
        let (step, records) = (
            bare[bare.len() / 2],
            play(&(0..).zip(&self.requests).map(exchange).collect::<Vec<_>>()),
        );
        let mut tallies = [[0.0, 1e-9]; 4];
        let mut note = |which: usize, is_right: bool, weight: f64| {
            tallies[which][usize::from(is_right)] += weight
        };
        for request in &self.requests {
            let record = &records[&request.id];
            for gap in request.chunks_ms.windows(2).filter(|gap| gap[1] - gap[0] >= 6.0 * step) {
                let Some((cause, culprit)) = self.truth(request, gap[0], gap[1]) else { continue };
                let middle = gap[0].midpoint(gap[1]) - request.start_ms;
                let ours = record
                    .stalls
                    .iter()
                    .find(|stall| (stall.at_ms..stall.at_ms + stall.ms).contains(&middle));
                let is_right = ours.is_some_and(|stall| stall.cause == cause);
                note(0, is_right, gap[1] - gap[0]);
                match cause {
                    Cause::Prefill => note(
                        1,
                        ours.and_then(|stall| stall.by.as_deref()) == culprit,
                        gap[1] - gap[0],
                    ),
                    Cause::Pause => note(3, is_right, gap[1] - gap[0]),
                    _ => {}
                }
            }
            if let Some((first, scheduled)) = request.chunks_ms.first().zip(request.scheduled_ms) {
                let slack = ((first - request.start_ms) / 5.0).max(2.0 * step);
                let ours = record.ttft_parts.and_then(|parts| parts.queue_ms);
                note(
                    2,
                    ours.is_some_and(|ours| (request.start_ms + ours - scheduled).abs() <= slack),
                    1.0,
                );
            }
        }
        tallies.map(|[wrong, right]| 100.0 * right / (right + wrong))
    }
}

#[test]
fn a_real_model_is_explained_as_its_scheduler_tells_it() {
    let scores = ["vllm-long-prompts.json.gz", "vllm-small-cache.json.gz"]
        .map(|name| read::<RealRun>(name).score());
    println!("a real model: {scores:.1?}");
    assert!(scores.as_flattened().iter().all(|score| *score >= 90.0));
}
