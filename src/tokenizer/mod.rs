//! Counts the tokens that a server does not state.

mod hub;
mod queues;
mod sentencepiece;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

pub use queues::{Counting, TokenizerQueues};

use self::sentencepiece::SentencePiece;

/// Tokenizing takes about a hundred times a text's size in memory, so longer ones are not counted.
const LONGEST_TEXT: usize = 4 << 20;
/// What a model folder or repository may call its tokenizer, best first.
const FILE_NAMES: [&str; 4] =
    ["tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"];

pub enum Tokenizer {
    HuggingFace(Box<tokenizers::Tokenizer>),
    SentencePiece(Box<SentencePiece>),
}

impl Tokenizer {
    /// Takes a `tokenizer.json`, a SentencePiece model, a model folder or a Hugging Face name.
    pub fn load(source: &str) -> Result<Self> {
        let load = || Self::parse(&read(source)?);
        load().with_context(|| format!("cannot load the tokenizer {source}"))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let json = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
        if bytes.starts_with(b"version https://git-lfs") {
            bail!("it is a Git LFS pointer; fetch the real file with `git lfs pull`");
        }
        // A SentencePiece model starts with a line feed too, but never with a brace after it.
        if !json.trim_ascii_start().starts_with(b"{") {
            let model = SentencePiece::parse(bytes).map_err(|error| {
                anyhow!("it is neither JSON nor a SentencePiece model ({error})")
            })?;
            return Ok(Self::SentencePiece(Box::new(model)));
        }
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json)
            .map_err(|error| anyhow!("it is not a tokenizer.json ({error})"))?;
        // Some files ask for these, and either would falsify a count.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(Self::HuggingFace(Box::new(tokenizer)))
    }

    /// The text's own tokens, with no start or end token added.
    pub fn count(&self, text: &str) -> Option<u64> {
        let count = match self {
            _ if text.len() > LONGEST_TEXT => return None,
            Self::HuggingFace(tokenizer) => tokenizer.encode_fast(text, false).ok()?.len(),
            Self::SentencePiece(model) => model.count(text)?,
        };
        Some(count as u64)
    }
}

fn read(source: &str) -> Result<Vec<u8>> {
    let path = Path::new(source);
    if path.is_dir() {
        let file = find_in(path)
            .with_context(|| format!("the folder has none of {}", FILE_NAMES.join(", ")))?;
        Ok(std::fs::read(file)?)
    } else if !path.exists() && hub::is_name(source) {
        hub::fetch(source).context("there is no such file, and it was tried as a Hugging Face name")
    } else {
        Ok(std::fs::read(path)?)
    }
}

fn find_in(folder: &Path) -> Option<PathBuf> {
    FILE_NAMES.iter().map(|name| folder.join(name)).find(|file| file.is_file())
}
