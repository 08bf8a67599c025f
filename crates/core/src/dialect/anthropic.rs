//! Anthropic Messages. Content blocks are parts of one sequence.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope, is_output_limit};
use super::fault::Fault;
use super::json::{self, Document, Members, Raw, members};
use super::operation::Operation;
use super::output::{Pieces, sort_of_type};
use super::template::{Template, Templated};
use super::usage::Stated;
use super::vocabulary::{Fact, Facts, Sort, Tokens};
use crate::dialect::usage::unless_blank;
use crate::framing::{Keep, Parsed};
use record::Usage;

pub static MESSAGES: Dialect = Dialect {
    name: "anthropic_messages",
    operation: Operation::Chat,
    format: RequestFormat::Json(|name| match name {
        b"model" | b"stream" | b"stop_sequences" => Keep::All,
        b"messages" | b"system" => Keep::Aside,
        name if is_output_limit(name) => Keep::All,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Messages::default()),
};

members! {
    /// An event, or a whole message.
    struct Event<'a> {
        r#type: Raw<'a>,
        id: Raw<'a>,
        message: Raw<'a>,
        content: Raw<'a>,
        content_block: Option<Members<'a>>,
        delta: Option<Members<'a>>,
        stop_reason: Raw<'a>,
        usage: Raw<'a>,
        error: Raw<'a>,
    }
}

members! {
    /// A usage object, or one of the passes that it lists.
    struct Pass<'a> {
        r#type: Raw<'a>,
        model: Raw<'a>,
        input_tokens: Raw<'a>,
        cache_read_input_tokens: Raw<'a>,
        cache_creation_input_tokens: Raw<'a>,
        output_tokens: Raw<'a>,
        iterations: Raw<'a>,
    }
}

/// The three parts of a prompt's size: uncached, read from the cache, and written to it.
type Input = [Option<u32>; 3];

impl Pass<'_> {
    fn input(&self) -> Input {
        [self.input_tokens, self.cache_read_input_tokens, self.cache_creation_input_tokens]
            .map(Raw::count)
    }

    /// The totals leave out such passes as a compaction. An advisor's are another model's tokens.
    fn is_extra(&self) -> bool {
        !self.r#type.word().unwrap_or("message").ends_with("message") && !self.model.is_present()
    }
}

fn sum(counts: impl IntoIterator<Item = Option<u32>>) -> Option<u32> {
    counts.into_iter().flatten().reduce(u32::saturating_add)
}

#[derive(Default)]
pub(super) struct Messages {
    input: Input,
    /// Once a closing delta has come, whether any had a reason. vLLM gives none when it aborts.
    has_reason: Option<bool>,
    template: Option<Template>,
}

impl Messages {
    fn read_usage(&mut self, usage: Raw) -> Usage {
        let stated: Pass = usage.object().unwrap_or_default();
        // A zero is a filler, unless its tokens have moved to another part.
        let any_grew =
            stated.input().iter().zip(self.input).any(|(new, old)| *new > old.or(Some(0)));
        for (kept, new) in self.input.iter_mut().zip(stated.input()) {
            *kept = new.filter(|count| *count > 0 || any_grew).or(*kept).or(new);
        }
        let passes = stated.iterations.items().into_iter().filter_map(Raw::object::<Pass>);
        let extras: Vec<_> = passes.filter(Pass::is_extra).collect();
        let inputs = || extras.iter().map(Pass::input).chain([self.input]);
        let extra_output = sum(extras.iter().map(|pass| pass.output_tokens.count()));
        let usage = Usage {
            input_tokens: sum(inputs().flatten()),
            output_tokens: sum([stated.output_tokens.count(), extra_output]),
            cached_tokens: sum(inputs().map(|[_, cache_read, _]| cache_read)),
            reasoning_tokens: Stated::read(usage).and_then(|stated| stated.usage.reasoning_tokens),
            unlabelled_reasoning: extra_output,
        };
        unless_blank(usage).unwrap_or_default()
    }

    fn finish(&mut self, usage: Raw, reason: Raw, facts: &mut dyn Facts) {
        facts.tell(Fact::Usage(self.read_usage(usage)));
        self.has_reason = self.has_reason.max(Some(reason.is_set()));
        if let Some(reason) = reason.word() {
            facts.tell(Fact::finished(0, reason));
        }
    }
}

impl Decoder for Messages {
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
}

impl Templated for Messages {
    fn template(&mut self) -> &mut Option<Template> {
        &mut self.template
    }

    fn read_in_full(&mut self, document: &Document, facts: &mut dyn Facts) -> Parsed {
        let event: Event = document.parse()?;
        match event.r#type.word().unwrap_or_default() {
            "message_start" => {
                let message: Event = event.message.object().unwrap_or_default();
                facts.tell_id(message.id.word());
                facts.tell(Fact::Sequence { index: 0 });
                // Its output count is a placeholder, which a cancelled request must not keep.
                let usage = Usage { output_tokens: None, ..self.read_usage(message.usage) };
                facts.tell(Fact::Usage(usage));
            }
            "content_block_start" => {
                let block = event.content_block.unwrap_or_default();
                if block.get("type").word().and_then(sort_of_type) == Some(Sort::Reasoning) {
                    facts.tell(Fact::Reasons { index: 0 });
                }
                read_block(&block, facts);
            }
            "content_block_delta" => read_block(&event.delta.unwrap_or_default(), facts),
            "message_delta" => {
                Pieces::new(facts, 0).emit(Tokens::Unstated);
                self.finish(event.usage, event.delta.unwrap_or_default().get("stop_reason"), facts);
            }
            "message" => {
                facts.tell_id(event.id.word());
                let mut pieces = Pieces::new(facts, 0);
                pieces.value(event.content, Sort::Text);
                pieces.emit(Tokens::Unstated);
                self.finish(event.usage, event.stop_reason, facts);
            }
            "message_stop" if self.has_reason == Some(false) => {
                facts.tell(Fact::Failed(Fault::Server))
            }
            "message_stop" => facts.tell(Fact::End),
            "content_block_stop" | "ping" => {}
            kind if kind == "error" || event.error.is_set() => {
                facts.tell(Fact::Failed(Fault::of_error(document.root())))
            }
            _ => facts.tell(Fact::Foreign),
        }
        Ok(())
    }
}

fn read_block(block: &Members, facts: &mut dyn Facts) {
    let mut pieces = Pieces::new(facts, 0);
    pieces.members(block);
    pieces.emit(Tokens::Unstated);
}
