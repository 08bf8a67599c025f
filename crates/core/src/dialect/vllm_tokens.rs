//! vLLM's `/inference/v1/generate`, which takes token ids and gives token ids.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope};
use super::fault::Fault;
use super::json::{self, Document, List, Raw, members};
use super::operation::Operation;
use super::usage_tally::UsageTally;
use super::vocabulary::{Content, Fact, Facts, Tokens};
use crate::dialect::usage::read_usage;
use crate::framing::{Keep, Parsed};

pub static TOKENS: Dialect = Dialect {
    name: "vllm_tokens",
    operation: Operation::TextCompletion,
    format: RequestFormat::Json(|name| match name {
        b"model" | b"stream" | b"sampling_params" | b"request_id" => Keep::All,
        b"token_ids" => Keep::Aside,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Generate { tally: UsageTally::new(1, 1) }),
};

members! {
    struct Frame<'a> {
        request_id: Raw<'a>,
        choices: Option<List<Choice<'a>>>,
        usage: Raw<'a>,
        object: Raw<'a>,
        error: Raw<'a>,
    }
}

members! {
    struct Choice<'a> { index: Raw<'a>, token_ids: Raw<'a>, finish_reason: Raw<'a> }
}

struct Generate {
    tally: UsageTally,
}

impl Decoder for Generate {
    fn request(&mut self, request: Request) -> Asks {
        let mut request = request.json()?;
        let ask = Ask::plain(&mut request, false)?;
        let document = Document::read(request.kept);
        let setting = |name| document.root().member(name);
        let sequences = setting("sampling_params").member("n").count().unwrap_or(1).max(1);
        self.tally = UsageTally::new(1, sequences);
        Ok(vec![Ask { id: setting("request_id").string(), sequences, ..ask }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if json::is_done(event) {
            self.tally.close(Fact::End, facts);
            return Ok(());
        }
        let document = Document::read(event);
        let frame: Frame = document.parse()?;
        facts.tell_id(frame.request_id.word());
        if frame.error.is_set() || frame.object.word() == Some("error") {
            self.tally.close(Fact::Failed(Fault::of_error(document.root())), facts);
            return Ok(());
        }
        let Some(List(choices)) = frame.choices else {
            facts.tell(Fact::Foreign);
            return Ok(());
        };
        let mut usage = read_usage(frame.usage);
        self.tally.start_event(false);
        for choice in &choices {
            let index = choice.index.count().unwrap_or(0);
            let reason = choice.finish_reason.word();
            self.tally.choice(index, usage.take_if(|_| choices.len() == 1), reason.is_some());
            let tokens = Tokens::listed(choice.token_ids);
            facts.tell(Fact::Output { index, content: Content::Ids, tokens });
            if let Some(reason) = reason {
                self.tally.finish(index, reason, facts);
            }
        }
        if let Some(usage) = usage {
            self.tally.unattached(usage, choices.len());
        }
        Ok(())
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.event(body, facts)?;
        self.event(b"[DONE]", facts)
    }

    fn end(&mut self, _complete: bool, facts: &mut dyn Facts) {
        self.tally.settle(facts);
    }
}
