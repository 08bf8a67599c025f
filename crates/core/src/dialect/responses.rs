//! OpenAI's Responses API. Its output items are parts of one sequence.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope, is_output_limit};
use super::fault::{Fault, is_failure};
use super::json::{self, Document, Members, Raw, members};
use super::operation::Operation;
use super::output::{Pieces, sort_of_type};
use super::template::{Template, Templated};
use super::vocabulary::{Fact, Facts, Sort, Tokens};
use crate::dialect::usage::read_usage;
use crate::framing::{Keep, Parsed};
use record::Unmeasured;

pub static RESPONSES: Dialect = Dialect {
    name: "openai_responses",
    operation: Operation::Chat,
    format: RequestFormat::Json(|name| match name {
        b"model" | b"stream" => Keep::All,
        b"input" | b"instructions" => Keep::Aside,
        name if is_output_limit(name) => Keep::All,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Responses::default()),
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
        incomplete_details: Option<Members<'a>>,
        output: Raw<'a>,
        usage: Raw<'a>,
        error: Raw<'a>,
    }
}

/// The members in which an event that ends a part repeats all of it.
const WHOLE_PARTS: [&str; 6] = ["text", "refusal", "arguments", "input", "code", "transcript"];

#[derive(Default)]
pub(super) struct Responses {
    /// By `Sort`. Closing events repeat the output, and count only if no delta has carried any.
    has_streamed: [bool; 3],
    template: Option<Template>,
}

impl Responses {
    /// `name` is the event's type without its prefix.
    fn read_progress(&mut self, name: &str, event: &Event, whole: Raw, facts: &mut dyn Facts) {
        let (part, step) = name.rsplit_once('.').unwrap_or(("", name));
        if part == "output_item" {
            return Self::read_item(step, &event.item.object().unwrap_or_default(), facts);
        }
        let Some(sort) = sort_of_type(part) else { return };
        let mut pieces = Pieces::new(facts, 0);
        match step {
            "delta" if part.starts_with("audio") && event.delta.is_set() => pieces.opaque(sort),
            "delta" => pieces.value(event.delta, sort),
            "done" if !self.has_streamed[sort as usize] => {
                let members: Members = whole.object().unwrap_or_default();
                WHOLE_PARTS.iter().for_each(|name| pieces.text(sort, members.get(name).text()));
                return pieces.emit(Tokens::Unstated);
            }
            _ if step.starts_with("partial_") => pieces.opaque(sort),
            _ => return,
        }
        self.has_streamed[sort as usize] |= pieces.has_output();
        pieces.emit(Tokens::listed(event.logprobs));
    }

    fn read_item(step: &str, item: &Members, facts: &mut dyn Facts) {
        match (step, item.get("type").word().map_or(Some(Sort::Structured), sort_of_type)) {
            ("added", Some(Sort::Reasoning)) => facts.tell(Fact::Reasons { index: 0 }),
            ("added", Some(Sort::Text)) => facts.tell(Fact::Sequence { index: 0 }),
            ("added", Some(Sort::Structured)) => {
                // A tool's name is generated output, as it is in a chat stream.
                let mut pieces = Pieces::new(facts, 0);
                pieces.text(Sort::Structured, item.get("name").text());
                pieces.emit(Tokens::Unstated);
            }
            _ => {}
        }
    }
}

impl Decoder for Responses {
    fn request(&mut self, request: Request) -> Asks {
        Ok(vec![Ask::plain(&mut request.json()?, false)?])
    }

    fn prefetch(&self) {
        Template::prefetch(&self.template);
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if json::is_done(event) {
            facts.tell(Fact::End);
            return Ok(());
        }
        self.read_or_repeat(event, facts)
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        let document = Document::read(body);
        let response: Response = document.parse()?;
        match response.status.word() {
            // With `background`, the work is done later, and its result is fetched.
            Some("queued" | "in_progress") => facts.tell(Fact::Acknowledged),
            Some(status) => {
                Pieces::new(facts, 0).value(response.output, Sort::Text);
                response.end(status, facts);
            }
            None if response.error.is_set() => {
                facts.tell(Fact::Failed(Fault::of_error(document.root())))
            }
            None => return Err(Unmeasured::MalformedReply),
        }
        Ok(())
    }
}

impl Templated for Responses {
    fn template(&mut self) -> &mut Option<Template> {
        &mut self.template
    }

    fn read_in_full(&mut self, document: &Document, facts: &mut dyn Facts) -> Parsed {
        let event: Event = document.parse()?;
        let kind = event.r#type.word().unwrap_or_default();
        let response = || event.response.object::<Response>().unwrap_or_default();
        match kind.strip_prefix("response.") {
            _ if kind == "error" || event.error.is_set() => {
                facts.tell(Fact::Failed(Fault::of_error(document.root())));
            }
            Some("created") => {
                facts.tell_id(response().id.word());
                facts.tell(Fact::Sequence { index: 0 });
            }
            Some(status @ ("completed" | "incomplete" | "failed" | "cancelled" | "done")) => {
                response().end(status, facts);
            }
            Some(name) => self.read_progress(name, &event, document.root(), facts),
            None => facts.tell(Fact::Foreign),
        }
        Ok(())
    }
}

impl Response<'_> {
    /// `announced` is the status that the event's type gives, with which its own may disagree.
    fn end(self, announced: &str, facts: &mut dyn Facts) {
        facts.tell_id(self.id.word());
        facts.tell(Fact::Usage(read_usage(self.usage).unwrap_or_default()));
        let status = self.status.word().unwrap_or(announced);
        if self.error.is_set() || is_failure(announced) || is_failure(status) {
            return facts.tell(Fact::Failed(Fault::of_error(self.error)));
        }
        let reason = self.incomplete_details.and_then(|details| details.get("reason").word());
        Pieces::new(facts, 0).emit(Tokens::Unstated);
        facts.tell(Fact::finished(0, reason.unwrap_or(status)));
        facts.tell(Fact::End);
    }
}
