//! Rerank, score, classify and pooling: one request and one reply, with input but no output tokens.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope};
use super::fault::Fault;
use super::json::{Document, Raw, members};
use super::operation::Operation;
use super::vocabulary::{Fact, Facts};
use crate::dialect::usage::read_input_usage;
use crate::framing::{Keep, Parsed};
use record::Usage;

/// The text is not counted, because a model reads a query again with each document.
pub static RERANK: Dialect = Dialect {
    name: "rerank",
    operation: Operation::Rerank,
    format: RequestFormat::Json(|name| if name == b"model" { Keep::All } else { Keep::Nothing }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Pooling),
};

pub static SCORE: Dialect = Dialect { name: "score", operation: Operation::Score, ..RERANK };

pub static CLASSIFY: Dialect =
    Dialect { name: "classify", operation: Operation::Classify, ..RERANK };

pub static POOLING: Dialect = Dialect { name: "pooling", operation: Operation::Pooling, ..RERANK };

members! {
    /// A whole reply, or one result of a reply that is a bare array.
    struct Reply<'a> {
        id: Raw<'a>,
        object: Raw<'a>,
        error: Raw<'a>,
        usage: Raw<'a>,
        meta: Raw<'a>,
        meta_info: Raw<'a>,
    }
}

impl Reply<'_> {
    fn usage(&self) -> Option<Usage> {
        let cohere = self.meta.member("tokens");
        [self.usage, cohere, self.meta_info].into_iter().find_map(read_input_usage)
    }

    fn tell(&self, facts: &mut dyn Facts) {
        facts.tell_id(self.id.word());
        if let Some(usage) = self.usage() {
            facts.tell(Fact::Usage(usage));
        }
    }
}

struct Pooling;

impl Decoder for Pooling {
    fn request(&mut self, request: Request) -> Asks {
        let ask = Ask::plain(&mut request.json()?, false)?;
        Ok(vec![Ask { stream: false, sequences: 0, ..ask }])
    }

    fn headers(&mut self, headers: &http::HeaderMap, facts: &mut dyn Facts) {
        let header = |name| headers.get(name)?.to_str().ok();
        let by_tei = header("x-compute-tokens").and_then(|count| count.parse().ok());
        facts.tell(Fact::Usage(Usage::of(by_tei, None)));
        // When vLLM sends tensors as bytes, the rest of its reply goes here.
        let metadata = Document::read(header("metadata").unwrap_or_default().as_bytes());
        if let Ok(reply) = metadata.parse::<Reply>() {
            reply.tell(facts);
        }
    }

    fn is_opaque(&self, media_type: &[u8]) -> bool {
        !media_type.starts_with(b"text/")
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let document = Document::read(event);
        if event.starts_with(b"[") {
            let results: Vec<Reply> = document.parse_each().unwrap_or_default();
            let counts = results.iter().map(|result| result.usage()?.input_tokens);
            let sum = counts.reduce(|sum, count| Some(sum?.saturating_add(count?)));
            facts.tell(Fact::Usage(Usage::of(sum.flatten(), None)));
            return Ok(());
        }
        let reply: Reply = document.parse()?;
        reply.tell(facts);
        if reply.error.is_set() || reply.object.word() == Some("error") {
            facts.tell(Fact::Failed(Fault::of_error(document.root())));
        }
        Ok(())
    }
}
