//! SageMaker's `/invocations`, behind which an engine serves all its APIs. The body tells which.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope};
use super::json::{Document, Members};
use super::operation::Operation;
use super::vocabulary::Facts;
use super::{openai, pooling, tgi};
use crate::framing::{Keep, Parsed};

/// A record has this name only if its request could not be read.
pub static INVOCATIONS: Dialect = Dialect {
    name: "invocations",
    operation: Operation::TextCompletion,
    format: RequestFormat::Json(member),
    scope: Scope::Body,
    decoder: |_| Box::new(Invocation(None)),
};

/// The first of these members that a request has decides.
static TOLD_BY: &[(&str, &Dialect)] = &[
    ("messages", &openai::CHAT),
    ("prompt", &openai::COMPLETIONS),
    ("input", &openai::EMBEDDINGS),
    ("query", &pooling::RERANK),
    ("queries", &pooling::SCORE),
    ("text_1", &pooling::SCORE),
    ("data_1", &pooling::SCORE),
    ("inputs", &tgi::TGI),
];

fn member(name: &[u8]) -> Keep {
    match (openai::member(name), name) {
        (_, b"query" | b"queries" | b"text_1" | b"data_1") => Keep::Outline,
        (Keep::Nothing, b"inputs" | b"parameters") => tgi::member(name),
        (keep, _) => keep,
    }
}

struct Invocation(Option<Box<dyn Decoder>>);

impl Decoder for Invocation {
    fn request(&mut self, request: Request) -> Asks {
        let request = request.json()?;
        let document = Document::read(request.kept);
        let members: Members = document.parse()?;
        let Some((_, dialect)) = TOLD_BY.iter().find(|(name, _)| members.get(name).is_present())
        else {
            return Ok(Vec::new());
        };
        let asks = self.0.insert((dialect.decoder)("")).request(Request::Json(request))?;
        Ok(asks.into_iter().map(|ask| Ask { dialect: Some(dialect), ..ask }).collect())
    }

    fn headers(&mut self, headers: &http::HeaderMap, facts: &mut dyn Facts) {
        if let Some(decoder) = &mut self.0 {
            decoder.headers(headers, facts);
        }
    }

    fn prefetch(&self) {
        self.0.iter().for_each(|decoder| decoder.prefetch());
    }

    fn is_opaque(&self, media_type: &[u8]) -> bool {
        self.0.as_ref().is_some_and(|decoder| decoder.is_opaque(media_type))
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.0.as_mut().map_or(Ok(()), |decoder| decoder.event(event, facts))
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.0.as_mut().map_or(Ok(()), |decoder| decoder.whole(body, facts))
    }

    fn end(&mut self, complete: bool, facts: &mut dyn Facts) {
        if let Some(decoder) = &mut self.0 {
            decoder.end(complete, facts);
        }
    }
}
