//! Transcription and translation of audio, in OpenAI's events or in vLLM's chat-like chunks.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope, segment_after};
use super::fault::Fault;
use super::json::{self, Document, List, Raw, members};
use super::operation::Operation;
use super::output::Pieces;
use super::vocabulary::{Fact, Facts, Sort, Tokens};
use crate::dialect::usage::read_usage;
use crate::framing::Parsed;
use record::{Usage, clip};

pub static TRANSCRIPTION: Dialect = Dialect {
    name: "openai_transcription",
    operation: Operation::Transcription,
    format: RequestFormat::Form(&["model", "stream", "max_completion_tokens"]),
    scope: Scope::Exchange,
    decoder: |path| {
        let deployment = segment_after(path, "deployments");
        Box::new(Transcription { deployment, ..Transcription::default() })
    },
};

members! {
    struct Event<'a> {
        id: Raw<'a>,
        r#type: Raw<'a>,
        object: Raw<'a>,
        delta: Raw<'a>,
        text: Raw<'a>,
        choices: Option<List<Choice<'a>>>,
        usage: Raw<'a>,
        error: Raw<'a>,
    }
}

members! {
    struct Choice<'a> { delta: Option<Delta<'a>>, finish_reason: Raw<'a> }
}

members! {
    struct Delta<'a> { content: Raw<'a> }
}

#[derive(Default)]
struct Transcription {
    deployment: Option<String>,
    stream: bool,
    /// Deltas have carried text, so later segments only repeat it.
    has_deltas: bool,
    /// Long audio is cut into pieces that each finish, so this counts only if nothing follows it.
    finish_reason: Option<String>,
}

impl Transcription {
    fn chunk(&mut self, choice: &Choice, usage: Option<Usage>, facts: &mut dyn Facts) {
        let mut pieces = Pieces::new(facts, 0);
        pieces.text(Sort::Text, choice.delta.as_ref().and_then(|delta| delta.content.text()));
        let running = usage.and_then(|usage| usage.output_tokens);
        pieces.emit(running.map_or(Tokens::Unstated, Tokens::Total));
        self.finish_reason = choice.finish_reason.word().map(clip);
        if let Some(failure @ Fact::Failed(_)) =
            choice.finish_reason.word().map(|reason| Fact::finished(0, reason))
        {
            facts.tell(failure);
        }
    }

    fn finish(&mut self, facts: &mut dyn Facts) {
        if let Some(reason) = self.finish_reason.take() {
            facts.tell(Fact::finished(0, &reason));
        }
    }
}

fn tell_text(text: Raw, facts: &mut dyn Facts) {
    let mut pieces = Pieces::new(facts, 0);
    pieces.text(Sort::Text, text.text());
    pieces.emit(Tokens::Unstated);
}

/// Tells what any event may hold, and returns its usage.
fn read_common(event: &Event, whole: Raw, facts: &mut dyn Facts) -> Option<Usage> {
    facts.tell_id(event.id.word().filter(|_| !event.r#type.is_set()));
    if event.error.is_set() || [event.r#type, event.object].map(Raw::word).contains(&Some("error"))
    {
        facts.tell(Fact::Failed(Fault::of_error(whole)));
    }
    read_usage(event.usage).inspect(|usage| facts.tell(Fact::Usage(*usage)))
}

impl Decoder for Transcription {
    fn request(&mut self, request: Request) -> Asks {
        let form = request.form()?;
        let stream = form.field("stream").unwrap_or_default().to_ascii_lowercase();
        // Python's servers take all of these for true.
        self.stream = ["true", "1", "yes", "on"].contains(&stream.as_str());
        Ok(vec![Ask {
            model: form.field("model").map(str::to_owned).or(self.deployment.take()),
            stream: self.stream,
            max_tokens: form.field("max_completion_tokens").and_then(|limit| limit.parse().ok()),
            bytes: form.length,
            ..Ask::default()
        }])
    }

    /// Plain text and subtitles. A page is what a login screen answers in a model's place.
    fn is_opaque(&self, media_type: &[u8]) -> bool {
        !self.stream && media_type != b"text/html"
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if json::is_done(event) {
            self.finish(facts);
            facts.tell(Fact::End);
            return Ok(());
        }
        let document = Document::read(event);
        let event: Event = document.parse()?;
        let usage = read_common(&event, document.root(), facts);
        match (event.r#type.word(), &event.choices) {
            (Some("transcript.text.delta"), _) => {
                self.has_deltas = true;
                tell_text(event.delta, facts);
            }
            (Some("transcript.text.segment"), _) if !self.has_deltas => {
                tell_text(event.text, facts)
            }
            (Some("transcript.text.done"), _) => {
                facts.tell(Fact::finished(0, ""));
                facts.tell(Fact::End);
            }
            (_, Some(List(choices))) => {
                choices.iter().take(1).for_each(|choice| self.chunk(choice, usage, facts));
            }
            _ => facts.tell(Fact::Foreign),
        }
        Ok(())
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        let document = Document::read(body);
        let reply: Event = document.parse()?;
        read_common(&reply, document.root(), facts);
        if reply.text.is_present() {
            tell_text(reply.text, facts);
        } else {
            facts.tell(Fact::Foreign);
        }
        facts.tell(Fact::End);
        Ok(())
    }

    fn end(&mut self, complete: bool, facts: &mut dyn Facts) {
        if complete {
            self.finish(facts);
        }
    }
}
