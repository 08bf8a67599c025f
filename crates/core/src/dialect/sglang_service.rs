//! SGLang's own gRPC service, `sglang.api.v1.SglangService`, which mirrors its `/generate`.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request};
use super::fault::Fault;
use super::json::LARGEST_BATCH;
use super::prompt::Prompt;
use super::protobuf::Message;
use super::usage_tally::UsageTally;
use super::vocabulary::{Content, Fact, Facts, Tokens};
use crate::framing::Parsed;
use record::{Unmeasured, Usage};

pub static SERVICE: Dialect = Dialect::grpc("sglang_service_grpc", |_| {
    Box::new(Generate { tally: UsageTally::per_choice(1, 1) })
});

struct Generate {
    tally: UsageTally,
}

/// The elements of a field that holds either one value, or a list with one for each prompt.
fn one_or_many(message: Message<'_>, number: u64) -> Result<Vec<&[u8]>, Unmeasured> {
    let either = message.message(number)?;
    either.each(1).chain(either.message(2)?.each(1)).take(LARGEST_BATCH).collect()
}

impl Generate {
    fn frame(&mut self, frame: Message, facts: &mut dyn Facts) -> Parsed {
        let meta = frame.message(2)?;
        let index = frame.uint32(4)?;
        facts.tell_id(Some(meta.str(1)?).filter(|id| !id.is_empty()));
        let usage = Usage {
            cached_tokens: meta.stated(13)?,
            ..Usage::of(meta.stated(2)?, meta.stated(3)?)
        };
        let finish = meta.optional(4)?;
        self.tally.choice(index, Some(usage), finish.is_some());
        let abort = finish.map(|finish| finish.optional(3)).transpose()?.flatten();
        let fault = abort.map(|abort| abort.uint32(2).map(Fault::of_code)).transpose()?;
        // As on `/generate`, a refusal comes with one dummy token.
        if fault != Some(Fault::Client) {
            // Text and ids may be cumulative, so only the running total shows what is new.
            let tokens = usage.output_tokens.map_or(Tokens::Unstated, Tokens::Total);
            facts.tell(Fact::Output { index, content: Content::Ids, tokens });
        }
        if let Some(fault) = fault {
            self.tally.close(Fact::Failed(fault), facts);
            return Ok(());
        }
        let Some(finish) = finish else { return Ok(()) };
        let reason = match (finish.optional(1)?, finish.optional(2)?) {
            (Some(_), _) => "stop",
            (_, Some(_)) => "length",
            _ => "other",
        };
        self.tally.finish(index, reason, facts);
        Ok(())
    }
}

impl Decoder for Generate {
    fn request(&mut self, request: Request) -> Asks {
        let request = request.message()?;
        let (texts, id_lists) = (one_or_many(request, 2)?, one_or_many(request, 3)?);
        let mut input_ids = 0u32;
        for ids in &id_lists {
            input_ids = input_ids.saturating_add(Message::new(ids)?.count(1));
        }
        let sampling = Message::new(one_or_many(request, 5)?.first().copied().unwrap_or(b""))?;
        let prompts = u32::try_from(texts.len().max(id_lists.len()).max(1)).unwrap_or(u32::MAX);
        let per_prompt = sampling.uint32(13)?.max(1);
        self.tally = UsageTally::per_choice(prompts, per_prompt);
        Ok(vec![Ask {
            id: request.message(1)?.name(1)?,
            stream: request.uint(4)? != 0,
            sequences: per_prompt.saturating_mul(prompts),
            max_tokens: sampling.stated(1).ok().flatten(),
            input_ids: Some(input_ids).filter(|count| *count > 0),
            prompt: (!texts.is_empty())
                .then(|| Prompt::Texts(texts.into_iter().map(Vec::from).collect())),
            bytes: request.size(),
            ..Ask::default()
        }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let item = Message::new(event)?;
        match (item.optional(1)?, item.optional(2)?) {
            // It ends one prompt of a batch, and so the request has failed.
            (_, Some(error)) => {
                let fault = Fault::of_code(error.message(1)?.uint32(2)?);
                self.tally.close(Fact::Failed(fault), facts);
            }
            (Some(frame), None) => self.frame(frame, facts)?,
            (None, None) => facts.tell(Fact::Foreign),
        }
        Ok(())
    }

    fn end(&mut self, _complete: bool, facts: &mut dyn Facts) {
        self.tally.settle(facts);
    }
}
