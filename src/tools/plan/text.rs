//! An answer in sentences and tables, for the terminal and the page.

use serde_json::{Value, json};

use super::answer::{Advice, Answer, Estimate, Headroom, Knob, Limit, Prediction};
use super::forecast::MOST_LOAD;
use super::inference::Source;
use findings::tables::{Table, joined};
use findings::text::{percent, printable, span, thousands, wrapped};

fn ranged(Estimate { value, low, high }: Estimate, show: fn(f64) -> String) -> String {
    let range = format!("{} to {}", show(low), show(high));
    value.map_or_else(
        || format!("anywhere from {range}"),
        |value| format!("{} ({range})", show(value)),
    )
}

fn times(Headroom { load, low, high, .. }: Headroom) -> String {
    ranged(Estimate { value: load, low, high }, |load| format!("{load:.2}"))
}

impl Answer {
    pub fn text(&self) -> String {
        let paragraphs =
            |sentences: Vec<String>| sentences.iter().map(|it| wrapped(it)).collect::<String>();
        let (opening, closing) = (paragraphs(self.opening()), paragraphs(self.closing()));
        format!(
            "{opening}\n{}{closing}\nTo prove it, replay the log at a deployment of that size and with those settings:\n  {}",
            joined(&self.tables()),
            self.proof
        )
    }

    pub fn page(&self, load: f64) -> Value {
        let curve: Vec<_> = self
            .curve
            .iter()
            .map(|(load, predicted)| json!({"load": load, "predicted": predicted}))
            .collect();
        json!({
            "title": format!("Plan for {}", printable(&self.model)), "opening": self.opening(), "closing": self.closing(), "proof": self.proof,
            "tables": self.tables(), "curve": curve, "load": load, "headroom": self.headroom.and_then(|it| it.load),
        })
    }

    fn opening(&self) -> Vec<String> {
        let mut sentences = Vec::new();
        sentences.extend(
            (!self.question.is_empty()).then(|| format!("With {}:", self.question.join(", "))),
        );
        let targets = (!self.targets.is_empty())
            .then(|| format!(" The targets are {}.", self.targets.join(" ")));
        sentences.insert(
            0,
            format!(
                "The recorded traffic is {} requests.{}",
                thousands(self.requests),
                targets.unwrap_or_default()
            ),
        );
        sentences.extend(self.slow_replica.iter().map(|words| {
            format!("{words} The predictions take every replica to be as fast as the others.")
        }));
        let better_routing = self.fleet.as_ref().and_then(|fleet| fleet.better_routing.as_ref());
        sentences.extend(better_routing.map(|it| {
            format!(
                "Change the routing first. With {} routing, {}",
                it.routing.name(),
                self.compared(&it.predicted)
            )
        }));
        let Some((headroom, goal)) = self.headroom.zip(self.goal.map(percent)) else {
            sentences.push("For headroom and advice, give a target: --slo-ttft, --slo-tpot, --slo-max-gap or --slo-duration.".into());
            return sentences;
        };
        let assumed = self.assumed_slots.map(|slots| {
            format!("the queue for slots, if there are only the {slots} that are assumed")
        });
        let limit = headroom.limit.map(|limit| match limit {
            Limit::Slots => assumed.as_deref().unwrap_or("the queue for slots"),
            Limit::Memory => "the room in the KV cache",
            Limit::Prefill => "the time that prompts take to read",
            Limit::PrefillStalls => "long prompts that stall the streams",
            Limit::Pace => "the pace of decoding",
        });
        sentences.push(match (headroom.load, limit) {
            (Some(0.0), Some(limit)) => format!("At no load do {goal} of requests meet the targets, because of {limit}."),
            (None, Some(limit)) => format!("The load up to which {goal} of requests meet the targets is {} times the recorded traffic. The limit is {limit}.", times(headroom)),
            (_, Some(limit)) => format!("{goal} of requests meet the targets up to {} times the recorded traffic. The limit is {limit}.", times(headroom)),
            (_, None) => format!("{goal} of requests still meet the targets at {} times the recorded traffic, the most that is tried.", MOST_LOAD),
        });
        let is_replica = |advice: &Advice| advice.setting == Knob::Replicas;
        if headroom.limit.is_some()
            && better_routing.is_none()
            && self.advice.iter().all(is_replica)
        {
            sentences.push(
                if self.advice.is_empty() {
                    "None of the changes that were tried helps: other slots, budgets and caches, and more replicas."
                } else {
                    "Nothing but another replica helps."
                }
                .into(),
            );
        }
        sentences.extend(
            (1..)
                .zip(&self.advice)
                .map(|(number, advice)| format!("{number}. {}", self.advice_in_words(advice))),
        );
        sentences
    }

    /// The end of a sentence about a change, which sets what it would give beside the present prediction.
    fn compared(&self, changed: &Prediction) -> String {
        let ttft = |it: &Prediction| it.ttft_ms.map_or("?".into(), |it| ranged(it.mean, span));
        let met = changed
            .met
            .map(|met| format!(" Then {} of requests meet the targets.", ranged(met, percent)));
        format!(
            "the mean TTFT goes from {} to {}{}.{}",
            ttft(&self.predicted),
            ttft(changed),
            if changed.queue_grows { ", and the queue grows without end" } else { "" },
            met.unwrap_or_default()
        )
    }

    fn advice_in_words(&self, advice: &Advice) -> String {
        let Advice { from, to, vllm, sglang, price, .. } = advice;
        let name = match advice.setting {
            Knob::Slots => "the slots",
            Knob::BatchTokens => "the token budget",
            Knob::KvTokens => "the KV cache's tokens",
            Knob::Replicas => "the replicas",
        };
        let met = advice.predicted.met.zip(self.predicted.met).map(|(after, before)| {
            format!(
                " At this load {} then meet the targets, where {} do now.",
                ranged(after, percent),
                before.value.map_or_else(|| ranged(before, percent), percent)
            )
        });
        let before =
            self.headroom.filter(|it| it.high + advice.headroom.high > 0.0).and_then(|it| it.load);
        let headroom = before.map(|load| {
            format!(" The headroom goes from {load:.2} to {}.", times(advice.headroom))
        });
        format!(
            "{} {name} from {} to {}.{}{} The price: {price}. vLLM: {vllm}. SGLang: {sglang}.",
            if to > from { "Raise" } else { "Lower" },
            thousands(*from),
            thousands(*to),
            headroom.unwrap_or_default(),
            met.unwrap_or_default(),
        )
    }

    fn closing(&self) -> Vec<String> {
        let [ttft, tail, tpot, gap] = [
            self.check.ttft_mean,
            self.check.ttft_p99,
            self.check.tpot_mean,
            self.check.max_gap_mean,
        ]
        .map(|error| format!("{:+}%", (error * 100.0).round() + 0.0));
        let check = format!(
            "Predicting the log itself, on {} of its {} requests, the error was {ttft} in mean TTFT, {tail} in p99 TTFT, {tpot} in mean TPOT and {gap} in the longest gaps.",
            thousands(self.sampled as u64),
            thousands(self.requests)
        );
        let headrooms =
            || self.headroom.into_iter().chain(self.advice.iter().map(|it| it.headroom));
        let unknown = headrooms().any(|it| it.load.is_none()).then(|| {
            "A headroom that needs steps or prompts far larger than those in the log is given only as a range.".into()
        });
        let loss = self
            .fleet
            .as_ref()
            .map(|it| format!("If one replica fails, {}", self.compared(&it.one_replica_lost)));
        loss.into_iter().chain([check]).chain(unknown).chain(self.notes.iter().cloned()).collect()
    }

    fn tables(&self) -> [Table; 2] {
        let Prediction { ttft_ms, tpot_ms, max_gap_ms, duration_ms, met, .. } = self.predicted;
        let figures = [
            ("TTFT", ttft_ms),
            ("TPOT", tpot_ms),
            ("Longest gap", max_gap_ms),
            ("Duration", duration_ms),
        ];
        let rows = figures.into_iter().filter_map(|(name, found)| {
            Some(
                [name.into()]
                    .into_iter()
                    .chain([found?.mean, found?.p50, found?.p99].map(|it| ranged(it, span)))
                    .collect(),
            )
        });
        let note = met
            .map(|met| format!("{} of requests meet the targets.", ranged(met, percent)))
            .unwrap_or_default();
        let predicted = Table {
            note,
            ..Table::new(
                "predicted",
                "Predicted",
                &["Predicted", "mean", "p50", "p99"],
                1,
                rows.collect(),
            )
        };
        let it = &self.settings;
        let row = |name: &str, value: String, source: Source| {
            vec![name.into(), source.name().into(), value]
        };
        let rows = vec![
            row("--replicas", it.replicas.value.to_string(), it.replicas.source),
            row("--slots", it.slots.value.to_string(), it.slots.source),
            row("--batch-tokens", it.batch_tokens.value.to_string(), it.batch_tokens.source),
            row(
                "--kv-tokens",
                it.kv_tokens.value.map_or("enough".into(), |tokens| tokens.to_string()),
                it.kv_tokens.source,
            ),
            row("--order", it.order.value.name().into(), it.order.source),
        ];
        [
            predicted,
            Table::new(
                "settings",
                "The engine's settings in the log",
                &["In the log", "source", "value"],
                2,
                rows,
            ),
        ]
    }
}
