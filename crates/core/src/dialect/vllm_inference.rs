//! The gRPC service `vllm.Inference`, which vLLM's Rust frontend serves.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request};
use super::prompt::Prompt;
use super::protobuf::Message;
use super::usage_tally::UsageTally;
use super::vocabulary::{Content, Fact, Facts, Tokens};
use crate::framing::Parsed;
use record::Usage;

pub static INFERENCE: Dialect = Dialect::grpc("vllm_inference_grpc", |path| {
    let stream = !path.ends_with("/Generate");
    Box::new(Generate { stream, input_tokens: None, tally: UsageTally::per_choice(1, 1) })
});

struct Generate {
    stream: bool,
    /// Only the first reply states it.
    input_tokens: Option<u32>,
    tally: UsageTally,
}

impl Decoder for Generate {
    fn request(&mut self, request: Request) -> Asks {
        let request = request.message()?;
        let (sampling, stopping) = (request.message(6)?, request.message(8)?);
        let sequences = sampling.uint32(1)?.max(1);
        self.tally = UsageTally::per_choice(1, sequences);
        Ok(vec![Ask {
            id: request.name(1)?,
            // An adapter goes by its own name, as it does over HTTP.
            model: request.name(15)?.or(request.name(2)?),
            stream: self.stream,
            sequences,
            max_tokens: stopping.stated(1)?,
            longest_stop: stopping.longest(4),
            input_ids: Some(request.message(4)?.count(1)).filter(|count| *count > 0),
            prompt: Prompt::of_text(request.bytes(3)?),
            bytes: request.size(),
            ..Ask::default()
        }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let response = Message::new(event)?;
        if let Some(input) = response.message(1)?.stated(1)? {
            self.input_tokens = Some(input);
            facts.tell(Fact::Usage(Usage::of(Some(input), None)));
        }
        let Some(output) = response.optional(2)? else {
            facts.tell(Fact::Foreign);
            return Ok(());
        };
        let index = output.uint32(1)?;
        let tokens = Tokens::New(output.stated(3)?.unwrap_or(output.count(4)));
        facts.tell(Fact::Output { index, content: Content::Ids, tokens });
        let finish = output.message(8)?;
        let reason = match finish.uint(2)? {
            0 => return Ok(()),
            1 => "length",
            2 => "stop",
            3 => "abort",
            _ => "other",
        };
        let usage = Usage::of(self.input_tokens, finish.stated(1)?);
        self.tally.choice(index, Some(Usage { cached_tokens: finish.stated(9)?, ..usage }), true);
        self.tally.finish(index, reason, facts);
        Ok(())
    }

    fn end(&mut self, _complete: bool, facts: &mut dyn Facts) {
        self.tally.settle(facts);
    }
}
