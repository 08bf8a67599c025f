//! Why some of a request's figures are missing. Its traffic flows all the same.

use base::named_enum;

named_enum! {
    pub enum Unmeasured {
        Backpressure = "backpressure",
        MalformedRequest = "malformed_request",
        MalformedReply = "malformed_reply",
        UnsupportedEncoding = "unsupported_encoding",
        UnsupportedFormat = "unsupported_format",
        RequestTooLarge = "request_too_large",
        EventTooLarge = "event_too_large",
        NestingTooDeep = "nesting_too_deep",
        TooManySequences = "too_many_sequences",
        MemoryBudget = "memory_budget",
        Backlog = "backlog",
        NoFinalMessage = "no_final_message",
        AmbiguousId = "ambiguous_id",
        AmbiguousSequence = "ambiguous_sequence",
        EchoedPrompt = "echoed_prompt",
        InternalError = "internal_error",
        // These six occur only in `watch`.
        LostPackets = "lost_packets",
        CutPackets = "cut_packets",
        MissedStart = "missed_start",
        MissedEnd = "missed_end",
        Tls = "tls",
        Http2 = "http2",
        // Only in `import`.
        NotRecorded = "not_recorded",
    }
}

impl Unmeasured {
    /// Parsers serve both directions and word their faults for a reply.
    pub fn in_request(self) -> Self {
        match self {
            Self::MalformedReply => Self::MalformedRequest,
            Self::EventTooLarge => Self::RequestTooLarge,
            other => other,
        }
    }
}
