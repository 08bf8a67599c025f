//! Counts the pieces of a SentencePiece model.
//!
//! The `sentencepiece-rs` crate validates the model and normalises text. Its own search takes
//! quadratic time, so the model is rebuilt as one of the `tokenizers` crate's.

use anyhow::{Result, anyhow, bail};
use prost::Message;
use sentencepiece_rs::SentencePieceProcessor;
use tokenizers::models::bpe::{BPE as Bpe, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::{AddedToken, Tokenizer};

const UNIGRAM: i32 = 1;
const BPE: i32 = 2;
const NORMAL: i32 = 1;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;
/// No text has this, as a piece's own name would be taken for the piece.
const UNKNOWN: &str = "\u{10ffff}?";

#[derive(Message)]
struct ModelFile {
    #[prost(message, repeated, tag = 1)]
    pieces: Vec<VocabularyEntry>,
    #[prost(message, optional, tag = 2)]
    trainer: Option<Trainer>,
}

#[derive(Message)]
struct VocabularyEntry {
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
    splitter: Tokenizer,
}

impl SentencePiece {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let normalizer = SentencePieceProcessor::from_serialized_model(bytes)?;
        let ModelFile { pieces, trainer } = ModelFile::decode(bytes)?;
        let trainer = trainer.unwrap_or_default();
        let of_kind = |kind| pieces.iter().filter(move |piece| piece.kind() == kind);
        let scored = of_kind(NORMAL).map(|piece| (piece.text.clone(), f64::from(piece.score)));
        let lowest = of_kind(NORMAL).map(|piece| f64::from(piece.score)).fold(0.0, f64::min);
        let fallbacks = [UNKNOWN].into_iter().chain(of_kind(BYTE).map(|piece| &*piece.text));
        let scored: Vec<_> =
            fallbacks.map(|text| (text.to_owned(), lowest)).chain(scored).collect();
        let splitter = match trainer.algorithm() {
            UNIGRAM => Unigram::from(scored, Some(0), trainer.byte_fallback).map(Tokenizer::new),
            BPE => by_merges(scored, trainer.byte_fallback).map(Tokenizer::new),
            _ => bail!("only unigram and BPE models are supported"),
        };
        let mut splitter = splitter.map_err(|error| anyhow!(error))?;
        // A piece that the user defined always stands alone.
        let own = of_kind(USER_DEFINED).map(|piece| AddedToken::from(&*piece.text, false));
        splitter.add_tokens(own).map_err(|error| anyhow!(error))?;
        Ok(Self { normalizer, splitter })
    }

    pub fn count(&self, text: &str) -> Option<usize> {
        let text = self.normalizer.normalize(text).ok()?;
        Some(self.splitter.encode_fast(text, false).ok()?.len())
    }
}

/// SentencePiece merges any two neighbours that make a piece, the best-scoring piece first.
fn by_merges(mut scored: Vec<(String, f64)>, byte_fallback: bool) -> tokenizers::Result<Bpe> {
    scored.sort_by(|a, b| b.1.total_cmp(&a.1));
    let vocabulary: Vocab = scored.iter().map(|(text, _)| text.clone()).zip(0..).collect();
    let merges = scored
        .iter()
        .flat_map(|(text, _)| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)))
        .filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right))
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .collect();
    let model = Bpe::builder().vocab_and_merges(vocabulary, merges).cache_capacity(0);
    model.unk_token(UNKNOWN.into()).fuse_unk(true).byte_fallback(byte_fallback).build()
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
        let piece = |(text, score, kind): &(&str, f32, i32)| VocabularyEntry {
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
