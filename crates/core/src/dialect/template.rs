//! Most events of a stream are the one before with another token. Comparing costs a tenth of reading, so those are
//! compared with a template, and only the others are read.

use std::ops::Range;

use super::json::{Document, Pattern, Text};
use super::output::Pieces;
use super::vocabulary::{Content, Fact, Facts, Sort, TextSize, Tokens, Wants};
use crate::framing::Parsed;
use record::Unmeasured;

/// For a decoder that does not care what an output's text says, and whose state no longer changes once it has read
/// two events that differ in nothing else that it uses.
pub(super) trait Templated {
    fn template(&mut self) -> &mut Option<Template>;

    fn read_in_full(&mut self, event: &Document, facts: &mut dyn Facts) -> Parsed;

    /// Tells the same facts as `read_in_full`.
    #[inline]
    fn read_or_repeat(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let fitted = self.template().as_ref().and_then(|it| Some((it, it.text_of(event)?)));
        let is_second = fitted.is_some();
        if let Some((template, text)) = fitted.filter(|(it, _)| it.is_confirmed) {
            let Template { index, sort, tokens, .. } = *template;
            let mut pieces = Pieces::new(facts, index);
            pieces.text(sort, Some(text));
            pieces.emit(tokens);
            return Ok(());
        }
        let document = Document::read(event);
        let mut witness = Witness { facts, seen: Seen::Nothing };
        let parsed = self.read_in_full(&document, &mut witness);
        *self.template() = match witness.seen {
            Seen::Output { text, index, sort, tokens } if parsed.is_ok() => {
                Pattern::of(&document, text).map(|pattern| Template {
                    pattern,
                    index,
                    sort,
                    tokens,
                    is_confirmed: is_second,
                })
            }
            _ => None,
        };
        parsed
    }
}

/// An event that told nothing but one piece of text.
pub(super) struct Template {
    pattern: Pattern,
    index: u32,
    sort: Sort,
    tokens: Tokens,
    /// The event before it was like it.
    is_confirmed: bool,
}

impl Template {
    pub fn prefetch(template: &Option<Self>) {
        if let Some(template) = template {
            template.pattern.prefetch();
        }
    }

    #[inline]
    fn text_of<'a>(&self, event: &'a [u8]) -> Option<Text<'a>> {
        self.pattern.fit(event).map(Text::Json).filter(|text| !text.is_empty())
    }
}

/// What an event has told so far. A text is known by its place in memory.
enum Seen {
    Nothing,
    Text(Range<usize>, usize),
    Output { text: Range<usize>, index: u32, sort: Sort, tokens: Tokens },
    More,
}

/// Passes facts on, and notes whether they are those of a template.
struct Witness<'f> {
    facts: &'f mut dyn Facts,
    seen: Seen,
}

impl Facts for Witness<'_> {
    fn about(&mut self, key: &[u8], fact: Fact) {
        self.seen = match (std::mem::replace(&mut self.seen, Seen::More), fact) {
            (Seen::Nothing, Fact::Text { text: text @ Text::Json(quoted), .. }) => {
                let start = quoted.as_ptr().addr();
                Seen::Text(start..start + quoted.len(), text.as_sent().len())
            }
            // A running total never repeats.
            (_, Fact::Output { tokens: Tokens::Total(_), .. }) => Seen::More,
            (
                Seen::Text(place, length),
                Fact::Output {
                    index,
                    content: Content::Shown(sort, TextSize { bytes, .. }),
                    tokens,
                },
            ) if bytes as usize == length => Seen::Output { text: place, index, sort, tokens },
            _ => Seen::More,
        };
        if !matches!(fact, Fact::Text { .. }) || self.facts.wants().text {
            self.facts.about(key, fact);
        }
    }

    fn missed(&mut self, reason: Unmeasured) {
        self.seen = Seen::More;
        self.facts.missed(reason);
    }

    fn wants(&self) -> Wants {
        Wants { text: true, ..self.facts.wants() }
    }
}

#[cfg(test)]
mod tests;
