//! Text Generation Inference's own API. Every streamed frame holds exactly one token.

use super::decoder::{Ask, Asks, Decoder, Dialect, Repeats, Request, RequestFormat, Scope};
use super::fault::Fault;
use super::json::{Document, Raw, members};
use super::operation::Operation;
use super::output::Pieces;
use super::sglang::{SGLANG, Sglang};
use super::timing;
use super::vocabulary::{Fact, Facts, Sort, Tokens};
use crate::framing::{Keep, Parsed};
use record::{ServerTiming, Usage};

/// `/generate` is also SGLang's route, and `/` is anyone's, so the body decides.
pub static TGI: Dialect = Dialect {
    name: "tgi",
    operation: Operation::TextCompletion,
    format: RequestFormat::Json(member),
    scope: Scope::Body,
    decoder: |path| Box::new(Tgi { streams: path.ends_with("_stream"), sglang: None }),
};

pub fn member(name: &[u8]) -> Keep {
    match name {
        b"parameters" => Keep::All,
        b"inputs" => Keep::Aside,
        other => super::sglang::member(other),
    }
}

members! {
    struct Settings<'a> {
        inputs: Raw<'a>,
        text: Raw<'a>,
        input_ids: Raw<'a>,
        input_embeds: Raw<'a>,
        parameters: Option<Parameters<'a>>,
    }
}

members! {
    struct Parameters<'a> { best_of: Raw<'a>, return_full_text: Raw<'a> }
}

members! {
    /// Its `index` counts tokens and is no choice, so it is not read.
    struct Frame<'a> {
        token: Option<Token<'a>>,
        generated_text: Raw<'a>,
        details: Option<Details<'a>>,
        error: Raw<'a>,
    }
}

members! {
    struct Token<'a> { text: Raw<'a>, special: Raw<'a> }
}

members! {
    struct Details<'a> { finish_reason: Raw<'a>, generated_tokens: Raw<'a>, input_length: Raw<'a> }
}

struct Tgi {
    streams: bool,
    sglang: Option<Sglang>,
}

impl Decoder for Tgi {
    fn request(&mut self, request: Request) -> Asks {
        let mut request = request.json()?;
        let document = Document::read(request.kept);
        let settings: Settings = document.parse()?;
        if settings.inputs.is_set() {
            let parameters = settings.parameters.unwrap_or_default();
            let repeats_prompt = parameters.return_full_text.is_set();
            let ask = Ask::plain(&mut request, false)?;
            let stream = ask.stream || self.streams;
            Ok(vec![Ask {
                stream,
                hidden_candidates: parameters.best_of.count() > Some(1),
                repeats: if repeats_prompt && !stream { Repeats::Text } else { Repeats::Nothing },
                ..ask
            }])
        } else if [settings.text, settings.input_ids, settings.input_embeds]
            .into_iter()
            .any(Raw::is_set)
        {
            let asks = self.sglang.insert(Sglang::default()).request(Request::Json(request))?;
            Ok(asks.into_iter().map(|ask| Ask { dialect: Some(&SGLANG), ..ask }).collect())
        } else {
            Ok(Vec::new())
        }
    }

    /// Non-streamed replies state their counts in headers.
    fn headers(&mut self, headers: &http::HeaderMap, facts: &mut dyn Facts) {
        let count = |name| headers.get(name)?.to_str().ok()?.parse().ok();
        let generated = count("x-generated-tokens");
        facts.tell(Fact::Usage(Usage::of(count("x-prompt-tokens"), generated)));
        // Its inference time includes the prefill, which it does not state apart.
        let ms = |name| timing::millis(headers.get(name)?.to_str().ok()?, 1.0);
        let (queue_ms, decode_ms) = (ms("x-queue-time"), ms("x-inference-time"));
        timing::tell(ServerTiming { queue_ms, decode_ms, ..ServerTiming::default() }, facts);
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        match &mut self.sglang {
            Some(sglang) => sglang.event(event, facts),
            None => {
                let document = Document::read(event);
                document.parse::<Frame>()?.read(document.root(), facts);
                Ok(())
            }
        }
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        if let Some(sglang) = &mut self.sglang {
            return sglang.whole(body, facts);
        }
        // `POST /` wraps the reply in an array.
        let document = Document::read(body);
        document
            .parse_each::<Frame>()?
            .into_iter()
            .for_each(|frame| frame.read(document.root(), facts));
        Ok(())
    }

    fn end(&mut self, complete: bool, facts: &mut dyn Facts) {
        if let Some(sglang) = &mut self.sglang {
            sglang.end(complete, facts);
        }
    }
}

impl Frame<'_> {
    /// `whole` is the event that holds the frame.
    fn read(self, whole: Raw, facts: &mut dyn Facts) {
        if self.error.is_set() {
            return facts.tell(Fact::Failed(Fault::of_error(whole)));
        }
        let mut pieces = Pieces::new(facts, 0);
        match self.token {
            Some(token) => {
                pieces.text(Sort::Text, token.text.text().filter(|_| !token.special.is_set()));
                pieces.emit(Tokens::New(1));
            }
            None if self.generated_text.is_present() => {
                pieces.text(Sort::Text, self.generated_text.text());
            }
            None => return facts.tell(Fact::Foreign),
        }
        if self.generated_text.is_present() {
            let details = self.details.unwrap_or_default();
            let generated = details.generated_tokens.count();
            facts.tell(Fact::Usage(Usage::of(details.input_length.count(), generated)));
            if let Some(tokens) = generated {
                facts.tell(Fact::SequenceTokens { index: 0, tokens });
            }
            facts.tell(Fact::finished(0, details.finish_reason.word().unwrap_or_default()));
            facts.tell(Fact::End);
        }
    }
}
