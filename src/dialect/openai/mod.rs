//! OpenAI chat completions, legacy completions and embeddings, as many servers speak them.

mod delta;
mod echo;
mod template;
mod usage;

pub(super) use delta::arguments;
pub(super) use usage::{Ledger, read_timings};

use self::delta::Choice;
use self::echo::Echo;
use self::template::{Frame, Hole, Template};
use super::json::{self, List, Raw, members};
use super::vocabulary::{Pieces, finished};
use super::{Asks, Decoder, Dialect, Fact, Facts, Repeats, Request, Scope, Tokens, Usage, Wire};
use crate::framing::{Keep, Parsed};

pub static CHAT: Dialect = Dialect {
    name: "openai_chat",
    operation: "chat",
    wire: Wire::Json(member),
    scope: Scope::Exchange,
    decoder: |path| Box::new(OpenAi::new(Api::Chat, path)),
};

pub static COMPLETIONS: Dialect = Dialect {
    name: "openai_completions",
    operation: "text_completion",
    decoder: |path| Box::new(OpenAi::new(Api::Completions, path)),
    ..CHAT
};

pub static EMBEDDINGS: Dialect = Dialect {
    name: "openai_embeddings",
    operation: "embeddings",
    decoder: |path| Box::new(OpenAi::new(Api::Embeddings, path)),
    ..CHAT
};

fn member(name: &[u8]) -> Keep {
    match name {
        b"model" | b"stream" | b"n" | b"best_of" | b"echo" => Keep::All,
        b"messages" | b"prompt" | b"input" => Keep::Aside,
        _ => Keep::Nothing,
    }
}

members! {
    struct Settings<'a> { n: Raw<'a>, best_of: Raw<'a>, echo: Raw<'a> }
}

members! {
    struct Event<'a> {
        id: Raw<'a>,
        object: Raw<'a>,
        choices: Option<List<Choice<'a>>>,
        usage: Raw<'a>,
        timings: Raw<'a>,
        prompt_progress: Raw<'a>,
        x_groq: Raw<'a>,
        error: Raw<'a>,
        created: Raw<'a>,
        obfuscation: Raw<'a>,
    }
}

members! {
    struct Groq<'a> { usage: Raw<'a>, error: Raw<'a> }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Chat,
    Completions,
    Embeddings,
}

pub(super) struct OpenAi {
    api: Api,
    /// Azure names the model in the path.
    deployment: Option<String>,
    ledger: Ledger,
    echo: Option<Box<Echo>>,
    template: Template,
}

impl OpenAi {
    pub(super) fn new(api: Api, path: &str) -> Self {
        let deployment = super::routes::segment_after(path, "deployments");
        Self {
            api,
            deployment,
            ledger: Ledger::new(1, 1),
            echo: None,
            template: Template::default(),
        }
    }

    fn read(&mut self, event: &[u8], streamed: bool, facts: &mut dyn Facts) -> Parsed {
        let text = json::utf8(event);
        let mut event: Event = json::parse(&text)?;
        if let Some(List(choices)) = event.choices.as_mut().filter(|_| !streamed) {
            choices.iter_mut().for_each(Choice::prefer_message);
        }
        let groq: Groq = event.x_groq.object().unwrap_or_default();
        event.id.tell_id(facts);
        // llama.cpp's progress frames can carry the timings of the slot's previous request.
        let timings =
            if event.prompt_progress.is_present() { Raw::default() } else { event.timings };
        let mut stated = usage::read(event.usage)
            .or_else(|| usage::read(groq.usage))
            .or_else(|| usage::read_timings(timings));
        if let Some(usage) = stated.as_mut().filter(|_| self.api == Api::Embeddings) {
            usage.output_tokens = None;
        }
        let choices = event.choices.as_ref().map_or(&[][..], |list| &list.0);
        let mut failed =
            event.error.is_set() || groq.error.is_set() || event.object.word() == Some("error");
        let is_bare = streamed
            && self.api != Api::Embeddings
            && choices.len() == 1
            && !failed
            && self.echo.is_none()
            && !event.timings.is_present()
            && !event.x_groq.is_present();
        self.ledger.start_event(timings.is_present());
        // Usage beside one unfinished choice is about that choice. Any other is the ledger's to place.
        let own_usage = match choices {
            [only]
                if streamed
                    && stated.is_some()
                    && self.ledger.is_about(only.index(0), only.is_placeholder()) =>
            {
                stated.take()
            }
            _ => None,
        };
        for (position, choice) in choices.iter().enumerate() {
            let index = choice.index(position);
            let reason = choice.finish_reason.word();
            let running = self.ledger.choice(index, own_usage, reason.is_some());
            let has_output = self.read_output(choice, index, running, facts);
            if has_output
                && is_bare
                && stated.is_none()
                && let Some((kind, quoted)) = choice.only_text()
            {
                self.learn(&text, &event, choice, quoted, Frame { index, kind, usage: own_usage });
            }
            match reason.map(|reason| finished(index, reason)) {
                Some(Fact::Failed) => failed = true,
                Some(fact) => facts.tell(fact),
                None => {}
            }
        }
        if let Some(usage) = stated {
            self.ledger.unattached(usage, choices.len());
        } else if event.choices.is_none() && !failed && self.api != Api::Embeddings {
            facts.tell(Fact::Foreign);
        }
        if failed {
            self.ledger.settle(facts);
            facts.tell(Fact::Failed);
        }
        Ok(())
    }

    /// Remembers an event whose one choice holds the text `quoted` and nothing else.
    fn learn(&mut self, text: &str, event: &Event, choice: &Choice, quoted: &str, frame: Frame) {
        // A hole costs a little for each event, so there is none for what is not expected to change.
        let index = if self.ledger.has_several() { choice.index } else { Raw::default() };
        let [output, total] = frame.usage.map(|_| usage::growing(event.usage)).unwrap_or_default();
        let mut values = [
            (quoted, Hole::Text),
            (index.json(), Hole::Index),
            (output.json(), Hole::OutputTokens),
            (total.json(), Hole::UnreadNumber),
            (event.created.json(), Hole::UnreadNumber),
            (event.obfuscation.json(), Hole::UnreadString),
        ];
        self.template.learn(text, &mut values, frame);
    }

    /// Does what `read` would, if the event repeats the one that was learnt.
    fn read_repeat(&mut self, event: &[u8], facts: &mut dyn Facts) -> Option<()> {
        let (Frame { index, kind, usage }, text) = self.template.read(event)?;
        let usage = usage.and_then(Usage::unless_blank);
        if usage.is_some() && !self.ledger.is_about(index, false) {
            return None;
        }
        self.ledger.start_event(false);
        let running = self.ledger.choice(index, usage, false);
        let mut pieces = Pieces::new(facts, index);
        pieces.text(kind, Some(text));
        pieces.emit(running);
        if running == Tokens::Unstated {
            self.ledger.uncounted_output();
        }
        Some(())
    }

    /// Returns whether the choice held visible output.
    fn read_output(
        &mut self,
        choice: &Choice,
        index: u32,
        running: Tokens,
        facts: &mut dyn Facts,
    ) -> bool {
        let mut pieces = Pieces::new(facts, index);
        let after_prompt = self.echo.as_mut().and_then(|echo| echo.strip(index, choice.text()));
        let tokens = match &after_prompt {
            Some(rest) => {
                pieces.text(super::Kind::Answer, Some(super::Text::Plain(rest)));
                // Beside an echo, ids and logprobs cover the prompt too.
                running
            }
            None => {
                choice.gather(&mut pieces);
                if running == Tokens::Unstated { choice.listed_tokens() } else { running }
            }
        };
        let has_output = pieces.emit(tokens);
        if has_output && running == Tokens::Unstated && !choice.finish_reason.is_set() {
            self.ledger.uncounted_output();
        }
        has_output
    }
}

impl Decoder for OpenAi {
    fn request(&mut self, request: Request) -> Asks {
        let mut request = request.json()?;
        let mut ask = json::plain_ask(&mut request, false)?;
        ask.model = ask.model.or(self.deployment.take());
        let text = json::utf8(request.kept);
        let settings: Settings = json::parse(&text)?;
        let per_prompt = settings.n.count().unwrap_or(1).max(1);
        // An array of token ids has no items, and so is one prompt.
        let prompts = if self.api == Api::Completions { request.shape.items.max(1) } else { 1 };
        ask.sequences = per_prompt.saturating_mul(prompts);
        ask.hidden_candidates = settings.best_of.count() > Some(per_prompt);
        self.ledger = Ledger::new(prompts, per_prompt);
        if self.api == Api::Embeddings {
            (ask.stream, ask.sequences) = (false, 0);
        } else if settings.echo.is_set() && !ask.stream {
            ask.repeats = Repeats::TextAndTokens;
        } else if settings.echo.is_set() {
            match Echo::new(ask.prompt.as_ref(), self.api, per_prompt) {
                Ok(echo) => self.echo = Some(Box::new(echo)),
                Err(reason) => ask.unmeasured = Some(reason),
            }
        }
        Ok(vec![ask])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if self.read_repeat(event, facts).is_some() {
            return Ok(());
        }
        if !json::is_done(event) {
            return self.read(event, true, facts);
        }
        self.ledger.settle(facts);
        facts.tell(Fact::End);
        Ok(())
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.read(body, false, facts)?;
        self.event(b"[DONE]", facts)
    }

    fn end(&mut self, _complete: bool, facts: &mut dyn Facts) {
        self.ledger.settle(facts);
    }
}
