//! TensorRT-LLM's gRPC service, `trtllm.TrtllmService`. It takes and gives token ids.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request};
use super::fault::Fault;
use super::protobuf::Message;
use super::usage_tally::UsageTally;
use super::vocabulary::{Content, Fact, Facts, Tokens};
use crate::framing::Parsed;
use record::{Unmeasured, Usage};

pub static TRTLLM: Dialect =
    Dialect::grpc("trtllm_grpc", |_| Box::new(Generate { tally: UsageTally::per_choice(1, 1) }));

struct Generate {
    tally: UsageTally,
}

impl Generate {
    fn chunk(&mut self, chunk: Message, facts: &mut dyn Facts) -> Parsed {
        let index = chunk.uint32(2)?;
        let tokens = Tokens::New(chunk.count(1));
        let usage = Usage { cached_tokens: chunk.stated(5)?, ..Usage::of(chunk.stated(3)?, None) };
        self.tally.choice(index, Some(usage), false);
        facts.tell(Fact::Output { index, content: Content::Ids, tokens });
        Ok(())
    }

    /// Its ids repeat those of all the chunks.
    fn complete(&mut self, complete: Message, facts: &mut dyn Facts) -> Parsed {
        let index = complete.uint32(2)?;
        let output = complete.stated(6)?.unwrap_or(complete.count(1));
        let usage = Usage::of(complete.stated(5)?, Some(output));
        let usage = Usage { cached_tokens: complete.stated(7)?, ..usage };
        self.tally.choice(index, Some(usage), true);
        self.tally.finish(index, complete.str(3)?, facts);
        Ok(())
    }
}

impl Decoder for Generate {
    fn request(&mut self, request: Request) -> Asks {
        let request = request.message()?;
        let sampling = request.message(3)?;
        let stream = request.uint(6)? != 0;
        let beams = sampling.uint32(1)?;
        let sequences = sampling.stated(2)?.unwrap_or(beams).max(1);
        self.tally = UsageTally::per_choice(1, sequences);
        Ok(vec![Ask {
            id: request.name(1)?,
            stream,
            sequences,
            max_tokens: request.stated(5)?,
            input_ids: Some(request.message(2)?.count(2)).filter(|count| *count > 0),
            bytes: request.size(),
            // Streamed beams are revised as they grow.
            unmeasured: (stream && beams > 1).then_some(Unmeasured::AmbiguousSequence),
            ..Ask::default()
        }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let response = Message::new(event)?;
        if let Some(chunk) = response.optional(2)? {
            self.chunk(chunk, facts)?;
        } else if let Some(complete) = response.optional(3)? {
            self.complete(complete, facts)?;
        } else if let Some(error) = response.optional(4)? {
            // Newer servers use the call's status instead.
            let fault = error.uint32(3).map_or(Fault::Server, Fault::of_code);
            self.tally.close(Fact::Failed(fault), facts);
        } else {
            facts.tell(Fact::Foreign);
        }
        Ok(())
    }

    fn end(&mut self, _complete: bool, facts: &mut dyn Facts) {
        self.tally.settle(facts);
    }
}
