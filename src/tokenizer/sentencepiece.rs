//! Counts the pieces of a SentencePiece model.
//!
//! The `sentencepiece-rs` crate validates the model and normalises text. Its own search takes
//! quadratic time for BPE and scans the vocabulary for unigram, so the search is done here.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use anyhow::{Result, ensure};
use prost::Message;
use sentencepiece_rs::SentencePieceProcessor;

const UNIGRAM: i32 = 1;
const BPE: i32 = 2;
const NORMAL: i32 = 1;
const USER_DEFINED: i32 = 4;
/// How much worse than the rarest piece an unknown character scores.
const UNKNOWN_PENALTY: f32 = 10.0;

#[derive(Message)]
struct ModelFile {
    #[prost(message, repeated, tag = 1)]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = 2)]
    trainer: Option<Trainer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = 1)]
    text: String,
    #[prost(float, tag = 2)]
    score: f32,
    #[prost(int32, optional, tag = 3, default = 1)]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = 3, default = 1)]
    algorithm: Option<i32>,
    #[prost(bool, tag = 35)]
    byte_fallback: bool,
}

pub struct SentencePiece {
    normalizer: SentencePieceProcessor,
    /// Each piece's score, or `None` for one that the user defined, which always stands alone.
    pieces: HashMap<String, Option<f32>>,
    longest_piece: usize,
    has_user_pieces: bool,
    unknown_score: f32,
    is_bpe: bool,
    byte_fallback: bool,
}

impl SentencePiece {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (normalizer, file) =
            (SentencePieceProcessor::from_serialized_model(bytes)?, ModelFile::decode(bytes)?);
        let trainer = file.trainer.unwrap_or_default();
        ensure!(
            matches!(trainer.algorithm(), UNIGRAM | BPE),
            "only unigram and BPE models are supported"
        );
        let in_text =
            file.pieces.iter().filter(|piece| matches!(piece.kind(), NORMAL | USER_DEFINED));
        let pieces: HashMap<_, _> = in_text
            .map(|piece| (piece.text.clone(), (piece.kind() == NORMAL).then_some(piece.score)))
            .collect();
        Ok(Self {
            normalizer,
            longest_piece: pieces.keys().map(String::len).max().unwrap_or(0),
            has_user_pieces: pieces.values().any(Option::is_none),
            unknown_score: pieces.values().flatten().copied().fold(0.0, f32::min) - UNKNOWN_PENALTY,
            is_bpe: trainer.algorithm() == BPE,
            byte_fallback: trainer.byte_fallback,
            pieces,
        })
    }

    pub fn count(&self, text: &str) -> Option<usize> {
        let text = self.normalizer.normalize(text).ok()?;
        let pieces =
            if self.is_bpe { self.merge_pairs(&text) } else { self.likeliest_split(&text) };
        let mut follows_unknown = false;
        let tokens = |piece: &str| {
            let is_unknown = !self.pieces.contains_key(piece);
            match (is_unknown, std::mem::replace(&mut follows_unknown, is_unknown)) {
                (true, _) if self.byte_fallback => piece.len(),
                // A run of unknown characters is one token.
                (true, true) => 0,
                _ => 1,
            }
        };
        Some(pieces.into_iter().map(tokens).sum())
    }

    /// The pieces that `text` starts with, shortest first, by length and score.
    fn prefixes(&self, text: &str) -> impl Iterator<Item = (usize, Option<f32>)> {
        (1..=self.longest_piece.min(text.len()))
            .filter_map(|end| Some((end, *self.pieces.get(text.get(..end)?)?)))
    }

    /// The Viterbi path, from the end of the text to its start.
    fn likeliest_split<'a>(&self, text: &'a str) -> Vec<&'a str> {
        // For each offset, the best score of a path that ends there, and its last piece's start.
        let mut best: Vec<Option<(f32, usize)>> = vec![None; text.len() + 1];
        for (start, letter) in text.char_indices() {
            let so_far = best[start].map_or(0.0, |(score, _)| score);
            let is_known = self.pieces.contains_key(&text[start..][..letter.len_utf8()]);
            let unknown = (!is_known).then_some((letter.len_utf8(), Some(self.unknown_score)));
            for (length, score) in self.prefixes(&text[start..]).chain(unknown) {
                // Real scores are log probabilities, so a user's piece beats any split of it.
                let score = so_far + score.unwrap_or(0.0);
                if best[start + length].is_none_or(|(other, _)| score > other) {
                    best[start + length] = Some((score, start));
                }
            }
        }
        let mut end = text.len();
        let previous =
            || best[end].map(|(_, start)| &text[start..std::mem::replace(&mut end, start)]);
        std::iter::from_fn(previous).collect()
    }

    /// Merges the best-scoring neighbours, leftmost first, until no pair is a piece.
    fn merge_pairs<'a>(&self, text: &'a str) -> Vec<&'a str> {
        // For each offset that starts a symbol, where its left neighbour starts and where it ends.
        let mut symbols: Vec<Option<(usize, usize)>> = vec![None; text.len() + 1];
        let (mut previous, mut start) = (usize::MAX, 0);
        while let Some(letter) = text[start..].chars().next() {
            let longest_of_users =
                || self.prefixes(&text[start..]).filter(|(_, score)| score.is_none()).last();
            let whole = self.has_user_pieces.then(longest_of_users).flatten();
            let end = start + whole.map_or(letter.len_utf8(), |(length, _)| length);
            symbols[start] = Some((previous, end));
            (previous, start) = (start, end);
        }
        let candidate = |symbols: &[Option<(usize, usize)>], left: usize| {
            let (_, right) = (*symbols.get(left)?)?;
            let (_, end) = symbols[right]?;
            let is_users =
                |part: &str| self.has_user_pieces && self.pieces.get(part) == Some(&None);
            let score = (*self.pieces.get(&text[left..end])?)?;
            (!is_users(&text[left..right]) && !is_users(&text[right..end])).then_some((
                orderable(score),
                Reverse(left),
                end,
            ))
        };
        let mut agenda: BinaryHeap<_> =
            (0..text.len()).filter_map(|left| candidate(&symbols, left)).collect();
        while let Some((_, Reverse(left), end)) = agenda.pop() {
            // An earlier merge may have changed either half.
            if let Some((before, right)) = symbols[left]
                && symbols[right].take_if(|(_, right_end)| *right_end == end).is_some()
            {
                symbols[left] = Some((before, end));
                symbols[end] = symbols[end].map(|(_, next_end)| (left, next_end));
                agenda.extend(
                    [before, left].into_iter().filter_map(|start| candidate(&symbols, start)),
                );
            }
        }
        symbols
            .iter()
            .enumerate()
            .filter_map(|(start, symbol)| Some(&text[start..(*symbol)?.1]))
            .collect()
    }
}

/// An integer that sorts as the score does.
fn orderable(score: f32) -> i32 {
    let bits = score.to_bits().cast_signed();
    if bits < 0 { bits ^ i32::MAX } else { bits }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(algorithm: i32, pieces: &[(&str, f32, i32)]) -> SentencePiece {
        let letters = [
            ("<unk>", 0.0, 2),
            ("▁", -9.0, NORMAL),
            ("a", -9.0, NORMAL),
            ("b", -9.0, NORMAL),
            ("c", -9.0, NORMAL),
        ];
        let piece = |(text, score, kind): &(&str, f32, i32)| Piece {
            text: (*text).into(),
            score: *score,
            kind: Some(*kind),
        };
        let trainer = Some(Trainer { algorithm: Some(algorithm), byte_fallback: false });
        let file = ModelFile { pieces: letters.iter().chain(pieces).map(piece).collect(), trainer };
        SentencePiece::parse(&file.encode_to_vec()).unwrap()
    }

    #[test]
    fn bpe_follows_its_merges_where_unigram_finds_the_best_path() {
        let pieces = [
            ("bc", -1.0, NORMAL),
            ("ab", -2.0, NORMAL),
            ("▁ab", -3.0, NORMAL),
            ("<x>", 0.0, USER_DEFINED),
        ];
        let (bpe, unigram) = (model(BPE, &pieces), model(UNIGRAM, &pieces));
        for (text, by_bpe, by_unigram) in
            [("abc", 3, 2), ("ab ab", 2, 2), ("ab<x>é字a", 4, 4), ("", 0, 0)]
        {
            assert_eq!(
                (bpe.count(text), unigram.count(text)),
                (Some(by_bpe), Some(by_unigram)),
                "{text}"
            );
        }
    }
}
