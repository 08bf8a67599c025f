//! How a request ended.

use crate::named_enum;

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
        Unknown = "unknown",
    }
}

impl Outcome {
    /// Whether it failed through no fault of the client.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Ok | Self::Cancelled | Self::Rejected | Self::Unknown)
    }

    /// Whether it is known not to have succeeded, through anyone's fault.
    pub fn is_error(self) -> bool {
        !matches!(self, Self::Ok | Self::Unknown)
    }
}
