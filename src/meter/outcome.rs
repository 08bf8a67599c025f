//! How a request ends.

use crate::names::named_enum;
use crate::unmeasured::Unmeasured;

named_enum! {
    #[derive(Default)]
    pub enum Outcome {
        #[default]
        Ok = "ok",
        Rejected = "rejected",
        Overloaded = "overloaded",
        UpstreamError = "upstream_error",
        Truncated = "truncated",
        Cancelled = "cancelled",
        Unreachable = "unreachable",
        Timeout = "timeout",
        ProxyError = "proxy_error",
    }
}

/// The first terminal fact about a request. The meter turns it into an outcome.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The dialect's end marker arrived.
    Marked,
    /// The body ended in good order.
    BodyEnded,
    ClientLeft,
    /// With a cause in our own fixed words: a server's message can quote the prompt.
    Failed(Outcome, &'static str),
    /// We stopped waiting for an end that may never be sent.
    Evicted(Unmeasured),
}

impl Ending {
    /// The ending that an HTTP status amounts to, if it is a failure.
    pub fn of_http_status(status: u16) -> Option<Self> {
        let (outcome, cause) = match status {
            ..300 => return None,
            300..400 => (Outcome::Rejected, "the upstream redirected the request"),
            429 => (Outcome::Overloaded, "the upstream is overloaded"),
            400..500 => (Outcome::Rejected, "the upstream refused the request"),
            500.. => (Outcome::UpstreamError, "the upstream failed"),
        };
        Some(Self::Failed(outcome, cause))
    }

    pub fn of_grpc_status(status: Option<u32>) -> Self {
        let (outcome, cause) = match status {
            Some(0) => return Self::BodyEnded,
            Some(3 | 5 | 6 | 7 | 9 | 11 | 12 | 16) => {
                (Outcome::Rejected, "the upstream refused the request")
            }
            Some(8) => (Outcome::Overloaded, "the upstream is overloaded"),
            Some(_) => (Outcome::UpstreamError, "the upstream failed"),
            None => (Outcome::Truncated, "the call ended without a gRPC status"),
        };
        Self::Failed(outcome, cause)
    }

    /// The outcome of an exchange whose body is not read.
    pub fn outcome(self) -> Outcome {
        match self {
            Self::Failed(outcome, _) => outcome,
            Self::ClientLeft => Outcome::Cancelled,
            Self::Marked | Self::BodyEnded | Self::Evicted(_) => Outcome::Ok,
        }
    }
}
