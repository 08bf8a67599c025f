//! What the tensors of a request and of a reply mean.

use smallvec::SmallVec;

use crate::dialect::decoder::{Ask, Repeats};
use crate::dialect::json::{Document, Text};
use crate::dialect::vocabulary::{Content, Fact, Facts, Sort, TextSize, Tokens};
use record::{Unmeasured, Usage};

pub type List<T> = SmallVec<[T; 2]>;

pub trait Tensors {
    /// The elements of an integer or boolean tensor. Empty if it is absent.
    fn numbers(&self, name: &str) -> List<u32>;

    fn texts(&self, name: &str) -> List<Text<'_>>;

    fn number(&self, name: &str) -> Option<u32> {
        self.numbers(name).first().copied()
    }

    fn flag(&self, name: &str) -> bool {
        self.number(name) > Some(0)
    }
}

/// Reads the settings of a generation. `by_ids` is true for the model that takes token ids.
pub fn ask(inputs: &dyn Tensors, prompts: u32, by_ids: bool) -> Ask {
    let stream = inputs.flag("stream") || inputs.flag("streaming");
    let sampled = inputs
        .texts("sampling_parameters")
        .first()
        .and_then(|text| Document::read(&text.bytes()).root().member("n").count());
    let beams = inputs.number("beam_width").filter(|beams| *beams > 1);
    let per_prompt = sampled.or(inputs.number("n")).or(inputs.number("num_return_sequences"));
    let per_prompt = per_prompt.or(beams).unwrap_or(1).max(1);
    // Streamed beams are revised as they grow, and two indexes cannot be folded into one.
    let is_ambiguous = (stream && beams.is_some()) || (prompts > 1 && per_prompt > 1);
    let repeats = match (stream || inputs.flag("exclude_input_in_output"), by_ids) {
        (true, _) => Repeats::Nothing,
        (false, false) => Repeats::Text,
        (false, true) => Repeats::TextAndTokens,
    };
    Ask {
        stream,
        always_framed_as_stream: true,
        sequences: per_prompt.saturating_mul(prompts.max(1)),
        input_ids: inputs.number("input_lengths"),
        repeats,
        unmeasured: is_ambiguous.then_some(Unmeasured::AmbiguousSequence),
        ..Ask::default()
    }
}

/// Reads one reply. Returns whether it held any tensor that we know.
pub fn read(outputs: &dyn Tensors, key: &[u8], facts: &mut dyn Facts) -> bool {
    let texts = outputs.texts("text_output");
    let mut counts = outputs.numbers("num_output_tokens");
    if counts.is_empty() {
        counts = outputs.numbers("sequence_length");
    }
    let reasons = outputs.texts("finish_reason");
    let listed = texts.len().max(counts.len()).max(reasons.len());
    let stated_index = outputs.number("sequence_index").max(outputs.number("batch_index"));
    if stated_index.is_none() && listed > 0 {
        facts.about(key, Fact::Unindexed { listed });
    }
    if let Some(input) = outputs.number("num_input_tokens") {
        facts.about(key, Fact::Usage(Usage::of(Some(input), None)));
    }
    for (offset, position) in (0u32..).zip(0..listed) {
        let index = stated_index.unwrap_or(0).saturating_add(offset);
        let text = texts.get(position).copied().filter(|text| !text.is_empty());
        if let Some(text) = text {
            facts.about(key, Fact::Snapshot { index, text });
        }
        let tokens = counts.get(position).map_or(Tokens::Unstated, |count| Tokens::New(*count));
        let content = match text {
            Some(text) => Content::Shown(Sort::Text, TextSize::of(text)),
            None => Content::counted(texts.get(position).copied()),
        };
        facts.about(key, Fact::Output { index, content, tokens });
        let reason = reasons.get(position).map(|reason| reason.bytes()).unwrap_or_default();
        // The vLLM backend prints Python's `None` while a sequence is unfinished.
        if let Ok(reason) = str::from_utf8(&reason)
            && !matches!(reason, "" | "None")
        {
            facts.about(key, Fact::finished(index, reason));
        }
    }
    listed > 0
}
