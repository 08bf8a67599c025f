//! llama.cpp's `/completion`. Every frame has its sequence's running total.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope, is_output_limit};
use super::fault::Fault;
use super::json::{Document, Raw, members};
use super::operation::Operation;
use super::output::Pieces;
use super::usage_tally::UsageTally;
use super::vocabulary::{Fact, Facts, Sort, Tokens};
use crate::dialect::usage::read_timings;
use crate::framing::{Keep, Parsed};
use record::Usage;

pub static COMPLETION: Dialect = Dialect {
    name: "llamacpp",
    operation: Operation::TextCompletion,
    format: RequestFormat::Json(|name| match name {
        b"model" | b"stream" | b"n" | b"n_cmpl" => Keep::All,
        b"prompt" => Keep::Aside,
        name if is_output_limit(name) => Keep::All,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Completion { tally: UsageTally::per_choice(1, 1) }),
};

members! {
    struct Frame<'a> {
        index: Raw<'a>,
        content: Raw<'a>,
        stop: Raw<'a>,
        stop_type: Raw<'a>,
        tokens_predicted: Raw<'a>,
        tokens_evaluated: Raw<'a>,
        timings: Raw<'a>,
        prompt_progress: Raw<'a>,
        error: Raw<'a>,
    }
}

struct Completion {
    tally: UsageTally,
}

impl Completion {
    fn read(&mut self, frame: &Frame, facts: &mut dyn Facts) {
        if frame.error.is_set() {
            return self.tally.close(Fact::Failed(Fault::of_error(frame.error)), facts);
        }
        if frame.prompt_progress.is_present() {
            return;
        }
        if !frame.stop.is_present() {
            return facts.tell(Fact::Foreign);
        }
        super::timing::read(frame.timings, facts);
        let index = frame.index.count().unwrap_or(0);
        let stops = frame.stop.is_set();
        let usage = Usage::of(frame.tokens_evaluated.count(), frame.tokens_predicted.count())
            .or(read_timings(frame.timings).unwrap_or_default());
        let running = self.tally.choice(index, Some(usage), stops);
        let mut pieces = Pieces::new(facts, index);
        pieces.text(Sort::Text, frame.content.text());
        // The closing frame is a marker: any growth in it is a stop word that was never sent.
        pieces.emit(if stops && !frame.content.is_set() { Tokens::Unstated } else { running });
        if stops {
            facts.tell(Fact::finished(index, frame.stop_type.word().unwrap_or_default()));
        }
    }
}

impl Decoder for Completion {
    fn request(&mut self, request: Request) -> Asks {
        let mut request = request.json()?;
        let mut ask = Ask::plain(&mut request, false)?;
        let document = Document::read(request.kept);
        let setting = |name| document.root().member(name);
        let per_prompt = setting("n_cmpl").count().or(setting("n").count()).unwrap_or(1).max(1);
        // Strings mixed with token ids are pieces of one prompt.
        let is_mixed = request.shape.strings > 0 && request.shape.numbers > 0;
        let prompts = if is_mixed { 1 } else { request.shape.items.max(1) };
        ask.sequences = per_prompt.saturating_mul(prompts);
        self.tally = UsageTally::per_choice(prompts, per_prompt);
        Ok(vec![ask])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.read(&Document::read(event).parse()?, facts);
        // Several sequences end with the body, since the request's count of them may be too low.
        if self.tally.is_finished(0) && !self.tally.has_several() {
            self.tally.close(Fact::End, facts);
        }
        Ok(())
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        let document = Document::read(body);
        document.parse_each()?.iter().for_each(|frame| self.read(frame, facts));
        self.tally.close(Fact::End, facts);
        Ok(())
    }

    fn end(&mut self, _complete: bool, facts: &mut dyn Facts) {
        self.tally.settle(facts);
    }
}
