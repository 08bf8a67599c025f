//! What ends a request.

use crate::dialect::Fault;
use record::{Outcome, Unmeasured};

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
    /// The upstream itself said that the request failed.
    Reported(Fault, &'static str),
    /// The upstream took the request, and generates nothing in this exchange.
    Acknowledged,
    /// We stopped waiting for an end that may never be sent.
    Evicted,
    /// We do not look for its replies, and so never learn how it ends.
    Unfollowed(Unmeasured),
}

impl Ending {
    /// The outcome of an exchange whose body is not read.
    pub fn outcome(self) -> Outcome {
        match self {
            Self::Failed(outcome, _) => outcome,
            Self::Reported(Fault::Client, _) => Outcome::Rejected,
            Self::Reported(Fault::Load, _) => Outcome::Overloaded,
            Self::Reported(Fault::Server, _) => Outcome::UpstreamError,
            Self::ClientLeft => Outcome::Cancelled,
            Self::Marked | Self::BodyEnded | Self::Acknowledged | Self::Evicted => Outcome::Ok,
            Self::Unfollowed(_) => Outcome::Unknown,
        }
    }
}
