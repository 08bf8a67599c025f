//! SGLang's `/generate`. Text may be cumulative, so only the running total shows what is new.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope};
use super::fault::Fault;
use super::json::{self, Document, Members, Raw, Text, members};
use super::operation::Operation;
use super::timing;
use super::usage_tally::UsageTally;
use super::vocabulary::{Content, Fact, Facts, Tokens};
use crate::framing::{Keep, Parsed};
use record::{ServerTiming, Usage};

pub static SGLANG: Dialect = Dialect {
    name: "sglang",
    operation: Operation::TextCompletion,
    format: RequestFormat::Json(member),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Sglang::default()),
};

pub fn member(name: &[u8]) -> Keep {
    match name {
        b"model" | b"stream" | b"sampling_params" => Keep::All,
        b"text" | b"input_ids" => Keep::Aside,
        b"input_embeds" => Keep::Outline,
        _ => Keep::Nothing,
    }
}

members! {
    struct Frame<'a> { index: Raw<'a>, text: Raw<'a>, meta_info: Option<Members<'a>>, error: Raw<'a> }
}

pub struct Sglang {
    tally: UsageTally,
}

impl Default for Sglang {
    fn default() -> Self {
        Self { tally: UsageTally::per_choice(1, 1) }
    }
}

impl Sglang {
    /// `position` is the frame's place in a non-streamed batch, whose frames have no index.
    fn read(&mut self, frame: Frame, position: u32, facts: &mut dyn Facts) {
        if frame.error.is_set() {
            return self.tally.close(Fact::Failed(Fault::of_error(frame.error)), facts);
        }
        let Some(meta) = frame.meta_info else { return facts.tell(Fact::Foreign) };
        if meta.get("dp_rank").is_present() {
            facts.tell(Fact::Worker(meta.get("dp_rank").json()));
        }
        let index = frame.index.count().unwrap_or(position);
        self.read_output(index, frame.text.text(), &meta, facts);
    }

    /// Reads a sequence's text and `meta_info`, which the gRPC service also carries.
    pub fn read_output(
        &mut self,
        index: u32,
        text: Option<Text>,
        meta: &Members,
        facts: &mut dyn Facts,
    ) {
        facts.tell_id(meta.get("id").word());
        let count = |name| meta.get(name).count();
        let finish = meta.get("finish_reason");
        let usage = Usage {
            cached_tokens: count("cached_tokens"),
            reasoning_tokens: count("reasoning_tokens"),
            ..Usage::of(count("prompt_tokens"), count("completion_tokens"))
        };
        let queue_ms = timing::millis(meta.get("queue_time").json(), 1e-3);
        timing::tell(ServerTiming { queue_ms, ..ServerTiming::default() }, facts);
        self.tally.choice(index, Some(usage), finish.is_set());
        let reason = finish.member("type").word().or(finish.word());
        let finished = finish.is_set().then(|| {
            match Fact::finished(index, reason.unwrap_or_default()) {
                // An abort says why with a status.
                Fact::Failed(_) => Fact::Failed(Fault::of_error(finish)),
                fact => fact,
            }
        });
        // SGLang runs a request that it refuses for one dummy token, and sends that with the refusal.
        if !matches!(finished, Some(Fact::Failed(Fault::Client))) {
            if let Some(text) = text {
                facts.tell(Fact::Snapshot { index, text });
            }
            let tokens = usage.output_tokens.map_or(Tokens::Unstated, Tokens::Total);
            facts.tell(Fact::Output { index, content: Content::counted(text), tokens });
        }
        match finished {
            Some(failure @ Fact::Failed(_)) => self.tally.close(failure, facts),
            Some(fact) => facts.tell(fact),
            None => {}
        }
    }
}

impl Decoder for Sglang {
    fn request(&mut self, request: Request) -> Asks {
        let mut request = request.json()?;
        let mut ask = Ask::plain(&mut request, false)?;
        let document = Document::read(request.kept);
        let setting = |name| document.root().member(name);
        // A batch may have one set of parameters for each prompt, all with the same `n`.
        let sampling = setting("sampling_params").items().first().copied().unwrap_or_default();
        let per_prompt = sampling.member("n").count().unwrap_or(1).max(1);
        let outline = |name| setting("input_embeds").member(name).count();
        // A prompt is a list of vectors, one for each token, and a batch is a list of those.
        let embedded = outline("items").filter(|_| outline("depth") > Some(2));
        let prompts = embedded.unwrap_or(request.shape.items).max(1);
        ask.sequences = per_prompt.saturating_mul(prompts);
        self.tally = UsageTally::per_choice(prompts, per_prompt);
        Ok(vec![ask])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if json::is_done(event) {
            self.tally.close(Fact::End, facts);
        } else {
            self.read(Document::read(event).parse()?, 0, facts);
        }
        Ok(())
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        let document = Document::read(body);
        for (position, frame) in (0..).zip(document.parse_each()?) {
            self.read(frame, position, facts);
        }
        self.tally.close(Fact::End, facts);
        Ok(())
    }

    fn end(&mut self, _complete: bool, facts: &mut dyn Facts) {
        self.tally.settle(facts);
    }
}
