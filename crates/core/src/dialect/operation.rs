//! What a request asks a model to do.

use base::named_enum;

named_enum! {
    /// The values of `gen_ai.operation.name`. OpenTelemetry names the first three.
    pub enum Operation {
        Chat = "chat",
        TextCompletion = "text_completion",
        Embeddings = "embeddings",
        Rerank = "rerank",
        Score = "score",
        Classify = "classify",
        Pooling = "pooling",
        Transcription = "transcription",
        Speech = "speech",
    }
}

impl Operation {
    /// Whether it continues a text prompt, and so can be replayed with a made-up one.
    pub fn continues_text(self) -> bool {
        matches!(self, Self::Chat | Self::TextCompletion)
    }

    /// Whether the chunks of its streams are steps of the engine, as those of audio are not.
    pub fn streams_tokens(self) -> bool {
        self.continues_text() || self == Self::Transcription
    }

    pub fn has_output(self) -> bool {
        self.streams_tokens() || self == Self::Speech
    }
}
