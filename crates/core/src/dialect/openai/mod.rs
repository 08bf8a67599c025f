//! OpenAI chat completions, legacy completions and embeddings, as many servers speak them.

mod choice;
mod echo;
mod indexes;

use self::choice::Choice;
use self::echo::Echo;
use self::indexes::{Act, Indexes};

use super::decoder::{
    Ask, Asks, Decoder, Dialect, Repeats, Request, RequestFormat, Scope, is_output_limit,
    segment_after,
};
use super::fault::Fault;
use super::json::{self, Document, List, Raw, Text, members};
use super::operation::Operation;
use super::output::Pieces;
use super::template::{Template, Templated};
use super::usage_tally::UsageTally;

use super::vocabulary::{Fact, Facts, Sort, Tokens};
use crate::dialect::usage::{read_input_usage, read_timings, read_usage};
use crate::framing::{Keep, Parsed};
use record::Usage;

pub static CHAT: Dialect = Dialect {
    name: "openai_chat",
    operation: Operation::Chat,
    format: RequestFormat::Json(member),
    scope: Scope::Exchange,
    decoder: |path| Box::new(OpenAi::new(Api::Chat, path)),
};

/// vLLM's several conversations in one request.
pub static CHAT_BATCH: Dialect = Dialect {
    name: "openai_chat_batch",
    decoder: |path| Box::new(OpenAi::new(Api::ChatBatch, path)),
    ..CHAT
};

pub static COMPLETIONS: Dialect = Dialect {
    name: "openai_completions",
    operation: Operation::TextCompletion,
    decoder: |path| Box::new(OpenAi::new(Api::Completions, path)),
    ..CHAT
};

pub static EMBEDDINGS: Dialect = Dialect {
    name: "openai_embeddings",
    operation: Operation::Embeddings,
    decoder: |path| Box::new(OpenAi::new(Api::Embeddings, path)),
    ..CHAT
};

pub fn member(name: &[u8]) -> Keep {
    match name {
        b"model" | b"stream" | b"n" | b"n_cmpl" | b"best_of" | b"echo" | b"stop" => Keep::All,
        b"messages" | b"prompt" | b"input" => Keep::Aside,
        name if is_output_limit(name) => Keep::All,
        _ => Keep::Nothing,
    }
}

members! {
    struct Event<'a> {
        id: Raw<'a>,
        object: Raw<'a>,
        choices: Option<List<Choice<'a>>>,
        usage: Raw<'a>,
        timings: Raw<'a>,
        prompt_progress: Raw<'a>,
        metrics: Raw<'a>,
        nvext: Raw<'a>,
        x_groq: Raw<'a>,
        error: Raw<'a>,
    }
}

impl<'a> Event<'a> {
    fn choices(&self) -> &[Choice<'a>] {
        self.choices.as_ref().map_or(&[], |list| &list.0)
    }

    /// Some servers keep a stream open during a prefill with empty chunks, which all have one fixed id.
    fn may_be_keep_alive(&self) -> bool {
        let is_empty = |choice: &Choice| !choice.has_output() && !choice.finishes();
        self.choices().iter().all(is_empty) && !self.usage.is_set() && !self.error.is_set()
    }

    /// llama.cpp's progress frames can carry the timings of the slot's previous request.
    fn timings(&self) -> Raw<'a> {
        if self.prompt_progress.is_present() { Raw::default() } else { self.timings }
    }

    /// `whole` is the event itself.
    fn failure(&self, whole: Raw) -> Option<Fault> {
        if self.error.is_set() || self.object.word() == Some("error") {
            return Some(Fault::of_error(whole));
        }
        let groq = self.x_groq.member("error");
        let mut errors = self.choices().iter().map(|choice| choice.error).chain([groq]);
        errors.find(|error| error.is_set()).map(Fault::of_error)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Chat,
    ChatBatch,
    Completions,
    Embeddings,
}

pub(super) struct OpenAi {
    api: Api,
    /// Azure names the model in the path.
    deployment: Option<Box<str>>,
    tally: UsageTally,
    indexes: Indexes,
    echo: Option<Box<Echo>>,
    template: Option<Template>,
    /// A finish reason has said that the server gave up. SGLang still sends the usage after that.
    aborted: Option<Fault>,
}

impl OpenAi {
    pub(super) fn new(api: Api, path: &str) -> Self {
        let deployment = segment_after(path, "deployments").map(String::into_boxed_str);
        Self {
            api,
            deployment,
            tally: UsageTally::new(1, 1),
            indexes: Indexes::Undecided(None),
            echo: None,
            template: None,
            aborted: None,
        }
    }

    fn read(&mut self, document: &Document, streamed: bool, facts: &mut dyn Facts) -> Parsed {
        let mut event: Event = document.parse()?;
        if let Some(List(choices)) = event.choices.as_mut().filter(|_| !streamed) {
            choices.iter_mut().for_each(Choice::prefer_message);
        }
        facts.tell_id(event.id.word().filter(|_| !streamed || !event.may_be_keep_alive()));
        for stated in [event.metrics, event.timings(), event.nvext] {
            if stated.is_present() {
                super::timing::read(stated, facts);
            }
        }
        let choices = event.choices();
        if choices.len() > 1 || !streamed {
            self.indexes = Indexes::NameSequences;
        }
        let failure = event.failure(document.root());
        let mut stated = self.stated_usage(&event);
        self.tally.start_event(event.timings().is_present());
        for (position, choice) in choices.iter().enumerate() {
            let index = self.sequence_of(choice, position, facts);
            let is_only = streamed && choices.len() == 1;
            // Usage beside one unfinished choice is about that choice. Any other is the tally's to place.
            let own_usage = stated
                .take_if(|usage| is_only && self.is_own_usage(*usage, choice, index))
                .or_else(|| read_usage(choice.usage).filter(|_| !event.usage.is_set()));
            let running = self.tally.choice(index, own_usage, choice.finishes());
            self.read_output(choice, index, running, facts);
            match choice.finish_reason.word().map(|reason| Fact::finished(index, reason)) {
                Some(Fact::Failed(fault)) => _ = self.aborted.get_or_insert(fault),
                Some(fact) => facts.tell(fact),
                None => {}
            }
        }
        if let Some(usage) = stated {
            self.tally.unattached(usage, choices.len());
        } else if event.choices.is_none() && failure.is_none() && self.api != Api::Embeddings {
            facts.tell(Fact::Foreign);
        }
        if let Some(fault) = failure.or(self.aborted.filter(|_| event.usage.is_set())) {
            self.tally.close(Fact::Failed(fault), facts);
        }
        Ok(())
    }

    fn stated_usage(&self, event: &Event) -> Option<Usage> {
        if self.api == Api::Embeddings {
            return read_input_usage(event.usage);
        }
        read_usage(event.usage)
            .or_else(|| read_usage(event.x_groq.member("usage")))
            .or_else(|| read_timings(event.timings()))
    }

    fn is_own_usage(&self, usage: Usage, choice: &Choice, index: u32) -> bool {
        let is_placeholder = choice.is_placeholder();
        // Gateways to Anthropic put its placeholder count on the opening event.
        let is_opener = is_placeholder && choice.has_role() && usage.output_tokens > Some(0);
        self.tally.is_about(index, is_placeholder) && !is_opener
    }

    fn sequence_of(&mut self, choice: &Choice, position: usize, facts: &mut dyn Facts) -> u32 {
        let act = match self.indexes {
            Indexes::NameSequences => Act::Nothing,
            _ if choice.finishes() => Act::Finishes,
            _ if choice.has_output() => Act::Outputs,
            _ if choice.has_role() => Act::Opens,
            _ => Act::Nothing,
        };
        self.indexes.sequence(choice.index(position), act).unwrap_or_else(|| {
            facts.tell(Fact::Tangled);
            0
        })
    }

    fn read_output(&mut self, choice: &Choice, index: u32, running: Tokens, facts: &mut dyn Facts) {
        let mut pieces = Pieces::new(facts, index);
        let listed = match self.echo.as_mut().and_then(|echo| echo.strip(index, choice.text())) {
            Some(after_prompt) => {
                pieces.text(Sort::Text, Some(Text::Plain(&after_prompt)));
                // Beside an echo, ids and logprobs cover the prompt too.
                Tokens::Unstated
            }
            None => {
                choice.gather(&mut pieces);
                choice.listed_tokens()
            }
        };
        if pieces.has_output() && running == Tokens::Unstated && !choice.finishes() {
            self.tally.uncounted_output();
        }
        pieces.emit(if running == Tokens::Unstated { listed } else { running });
    }
}

impl Decoder for OpenAi {
    fn request(&mut self, request: Request) -> Asks {
        let mut request = request.json()?;
        let mut ask = Ask::plain(&mut request, false)?;
        ask.model = ask.model.or(self.deployment.take().map(String::from));
        let document = Document::read(request.kept);
        let setting = |name| document.root().member(name);
        let per_prompt = setting("n").count().or(setting("n_cmpl").count()).unwrap_or(1).max(1);
        // An array of token ids has no items, and so is one prompt.
        let takes_several = matches!(self.api, Api::Completions | Api::ChatBatch);
        let prompts = if takes_several { request.shape.items.max(1) } else { 1 };
        ask.sequences = per_prompt.saturating_mul(prompts);
        ask.hidden_candidates = setting("best_of").count() > Some(per_prompt);
        self.tally = UsageTally::new(prompts, per_prompt);
        if ask.sequences > 1 {
            self.indexes = Indexes::NameSequences;
        }
        if self.api == Api::Embeddings {
            (ask.stream, ask.sequences) = (false, 0);
        } else if setting("echo").is_set() && !ask.stream {
            ask.repeats = Repeats::TextAndTokens;
        } else if setting("echo").is_set() {
            match Echo::new(ask.prompt.as_ref(), self.api == Api::Chat, per_prompt) {
                Ok(echo) => self.echo = Some(Box::new(echo)),
                Err(reason) => ask.unmeasured = Some(reason),
            }
        }
        Ok(vec![ask])
    }

    fn prefetch(&self) {
        Template::prefetch(&self.template);
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if json::is_done(event) {
            self.template = None;
            self.tally.close(self.aborted.map_or(Fact::End, Fact::Failed), facts);
            Ok(())
        } else if self.echo.is_some() {
            // Only its text tells an echo from output.
            self.read_in_full(&Document::read(event), facts)
        } else {
            self.read_or_repeat(event, facts)
        }
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.read(&Document::read(body), false, facts)?;
        self.event(b"[DONE]", facts)
    }

    fn end(&mut self, _complete: bool, facts: &mut dyn Facts) {
        self.tally.settle(facts);
        self.aborted.into_iter().for_each(|fault| facts.tell(Fact::Failed(fault)));
    }
}

impl Templated for OpenAi {
    fn template(&mut self) -> &mut Option<Template> {
        &mut self.template
    }

    fn read_in_full(&mut self, event: &Document, facts: &mut dyn Facts) -> Parsed {
        self.read(event, true, facts)
    }
}
