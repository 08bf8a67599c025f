//! OpenAI's Responses API. Its output items are parts of one sequence.

use super::json::{self, Raw, members};
use super::vocabulary::{Pieces, finished};
use super::{Asks, Decoder, Dialect, Fact, Facts, Kind, Request, Scope, Tokens, Usage, Wire};
use crate::framing::{Keep, Parsed};

pub static RESPONSES: Dialect = Dialect {
    name: "openai_responses",
    operation: "chat",
    wire: Wire::Json(|name| match name {
        b"model" | b"stream" => Keep::All,
        b"input" | b"instructions" => Keep::Aside,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Responses),
};

members! {
    struct Event<'a> {
        r#type: Raw<'a>,
        delta: Raw<'a>,
        logprobs: Raw<'a>,
        item: Raw<'a>,
        response: Raw<'a>,
        error: Raw<'a>,
    }
}

members! {
    struct Response<'a> {
        id: Raw<'a>,
        status: Raw<'a>,
        incomplete_details: Option<Details<'a>>,
        output: Raw<'a>,
        usage: Option<Stated<'a>>,
        error: Raw<'a>,
    }
}

members! {
    struct Item<'a> {
        name: Raw<'a>,
        arguments: Raw<'a>,
        content: Raw<'a>,
        text: Raw<'a>,
    }
}

members! {
    struct Stated<'a> {
        input_tokens: Raw<'a>,
        output_tokens: Raw<'a>,
        input_tokens_details: Option<Details<'a>>,
        output_tokens_details: Option<Details<'a>>,
    }
}

members! {
    struct Details<'a> { reason: Raw<'a>, cached_tokens: Raw<'a>, reasoning_tokens: Raw<'a> }
}

struct Responses;

impl Decoder for Responses {
    fn request(&mut self, request: Request) -> Asks {
        Ok(vec![json::plain_ask(&mut request.json()?, false)?])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if json::is_done(event) {
            facts.tell(Fact::End);
            return Ok(());
        }
        let text = json::utf8(event);
        let event: Event = json::parse(&text)?;
        let kind = event.r#type.word().unwrap_or_default();
        let response = || event.response.object::<Response>().unwrap_or_default();
        match kind.strip_prefix("response.") {
            _ if kind == "error" || event.error.is_set() => facts.tell(Fact::Failed),
            Some("created") => {
                response().id.tell_id(facts);
                facts.tell(Fact::Sequence { index: 0 });
            }
            Some(status @ ("completed" | "incomplete" | "failed")) => response().end(status, facts),
            Some("output_item.added") => {
                // A tool's name is generated output, as it is in a chat stream.
                let mut pieces = Pieces::new(facts, 0);
                pieces.text(Kind::Answer, event.item.object::<Item>().and_then(|i| i.name.text()));
                pieces.emit(Tokens::Unstated);
            }
            Some(name) => read_delta(name, &event, facts),
            None => facts.tell(Fact::Foreign),
        }
        Ok(())
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        let text = json::utf8(body);
        let response: Response = json::parse(&text)?;
        let mut pieces = Pieces::new(facts, 0);
        for item in items(response.output) {
            pieces.text(Kind::Answer, item.name.text());
            pieces.text(Kind::Answer, item.arguments.text());
            items(item.content).for_each(|part| pieces.text(Kind::Answer, part.text.text()));
        }
        match response.status.word() {
            Some(status) => response.end(status, facts),
            None if response.error.is_set() => facts.tell(Fact::Failed),
            None => return Err(crate::unmeasured::Unmeasured::MalformedReply),
        }
        Ok(())
    }
}

fn items(list: Raw<'_>) -> impl Iterator<Item = Item<'_>> {
    list.items().into_iter().filter_map(Raw::object)
}

fn read_delta(name: &str, event: &Event, facts: &mut dyn Facts) {
    let mut pieces = Pieces::new(facts, 0);
    match name.strip_suffix(".delta") {
        Some("reasoning_text" | "reasoning") => pieces.text(Kind::Reasoning, event.delta.text()),
        Some("reasoning_summary_text") => pieces.text(Kind::ReasoningSummary, event.delta.text()),
        Some("audio" | "audio.transcript") if event.delta.is_set() => pieces.opaque(Kind::Answer),
        Some(
            "output_text"
            | "refusal"
            | "function_call_arguments"
            | "custom_tool_call_input"
            | "mcp_call_arguments"
            | "code_interpreter_call_code"
            | "shell_call_command",
        ) => pieces.text(Kind::Answer, event.delta.text()),
        // `*.done` events repeat the text, and the others are progress or a tool's own output.
        _ => return,
    }
    pieces.emit(event.logprobs.one_per_token());
}

impl Response<'_> {
    fn end(self, status: &str, facts: &mut dyn Facts) {
        self.id.tell_id(facts);
        if let Some(stated) = self.usage {
            let usage = Usage {
                cached_tokens: stated.input_tokens_details.and_then(|d| d.cached_tokens.count()),
                reasoning_tokens: stated
                    .output_tokens_details
                    .and_then(|d| d.reasoning_tokens.count()),
                ..Usage::of(stated.input_tokens.count(), stated.output_tokens.count())
            };
            facts.tell(Fact::Usage(usage.unless_blank().unwrap_or_default()));
        }
        if status == "failed" || self.error.is_set() {
            return facts.tell(Fact::Failed);
        }
        let reason = self.incomplete_details.and_then(|details| details.reason.word());
        facts.tell(finished(0, reason.unwrap_or(status)));
        facts.tell(Fact::End);
    }
}
