//! A sequence's text, kept so that the tokenizer can count it whole.

use std::sync::Arc;

use crate::framing::Held;
use base::budget::Budget;

/// After this many snapshots that each extend the last, the stream is surely cumulative.
const PROOF: usize = 16;

pub struct Transcript {
    text: Held,
    /// While every snapshot has extended the one before, `text` is the latest and these are the
    /// lengths of the first few. They restore the pieces if those turn out to be deltas.
    prefixes: Option<Vec<usize>>,
}

/// Each write returns `None` if the text outgrew its limit or the budget.
impl Transcript {
    pub fn new(limit: usize, budget: &Arc<Budget>) -> Self {
        Self { text: Held::new(limit, budget), prefixes: Some(Vec::new()) }
    }

    pub fn append(&mut self, piece: &[u8]) -> Option<()> {
        self.text.extend(piece).ok()
    }

    pub fn snapshot(&mut self, piece: &[u8]) -> Option<()> {
        let Some(prefixes) = &mut self.prefixes else { return self.append(piece) };
        if piece.is_empty() {
            return Some(());
        }
        if let Some(new) = piece.strip_prefix(&*self.text) {
            if prefixes.len() < PROOF {
                prefixes.push(piece.len());
            }
            return self.append(new);
        }
        let latest = self.text.take();
        // A cumulative text can also shrink, when a stop word is trimmed from its end.
        if prefixes.len() < PROOF && !(prefixes.len() > 1 && latest.starts_with(piece)) {
            for length in self.prefixes.take()? {
                self.append(latest.get(..length)?)?;
            }
        } else {
            prefixes.retain(|length| *length <= piece.len());
        }
        self.append(piece)
    }

    pub fn text(&self) -> &[u8] {
        &self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole(snapshots: &[&str]) -> String {
        let mut transcript = Transcript::new(100, &Budget::new(0));
        snapshots.iter().for_each(|piece| transcript.snapshot(piece.as_bytes()).unwrap());
        String::from_utf8(transcript.text().to_vec()).unwrap()
    }

    #[test]
    fn cumulative_and_delta_snapshots_give_the_same_text() {
        assert_eq!(whole(&["a", "a b", "a b", "a b c"]), "a b c");
        assert_eq!(whole(&["a", " b", "", " c"]), "a b c");
        assert_eq!(whole(&["a", "ab", " c"]), "aab c");
        assert_eq!(whole(&["a", "a b", "a b STOP", "a b"]), "a b");
    }
}
