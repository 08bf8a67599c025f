//! A failure of ours or of the upstream, described once and then told in the client's protocol.

use std::fmt::Display;

use bytes::Bytes;
use h2::Reason;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode, response};
use nix::errno::Errno;

use crate::net::DialError;
use crate::runtime::diagnostics::warn_rarely;
use crate::tap::End;
use base::Outcome;

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub outcome: Outcome,
    pub status: StatusCode,
    /// In our own fixed words.
    pub cause: &'static str,
    /// The code with which the upstream reset the stream. An HTTP/2 client gets the same.
    pub reset: Option<Reason>,
}

impl Failure {
    pub const TOO_MANY_CONNECTIONS: Self =
        Self::refusal("the proxy is at its limit of connections");
    pub const TOO_MANY_STREAMS: Self = Self::refusal("the proxy is at its limit of streams");
    pub const CONNECT: Self = Self::new(
        Outcome::ProxyError,
        StatusCode::METHOD_NOT_ALLOWED,
        "the proxy opens no tunnels",
    );
    pub const CONNECT_TIMED_OUT: Self = Self::unreachable("connecting to the upstream timed out");
    pub const NO_HTTP2: Self = Self::unreachable("the upstream did not answer in HTTP/2");
    pub const NO_REPLY: Self =
        Self::truncated("the upstream closed the connection without a reply");
    pub const INVALID_REPLY: Self =
        Self::truncated("the upstream's reply is not valid HTTP, or its head is too large");

    const fn new(outcome: Outcome, status: StatusCode, cause: &'static str) -> Self {
        Self { outcome, status, cause, reset: None }
    }

    const fn refusal(cause: &'static str) -> Self {
        Self::new(Outcome::ProxyError, StatusCode::SERVICE_UNAVAILABLE, cause)
    }

    const fn unreachable(cause: &'static str) -> Self {
        Self::new(Outcome::Unreachable, StatusCode::BAD_GATEWAY, cause)
    }

    const fn truncated(cause: &'static str) -> Self {
        Self::new(Outcome::Truncated, StatusCode::BAD_GATEWAY, cause)
    }

    pub const fn timeout(cause: &'static str) -> Self {
        Self::new(Outcome::Timeout, StatusCode::GATEWAY_TIMEOUT, cause)
    }

    pub fn broken(reset: Option<Reason>) -> Self {
        let cause = match reset {
            Some(_) => "the upstream reset the stream",
            None => "the connection to the upstream broke",
        };
        let failure = Self { reset, ..Self::truncated(cause) };
        match reset {
            // It took no part of the request, which is how an HTTP/2 server sheds load.
            Some(Reason::REFUSED_STREAM) => Self { outcome: Outcome::Overloaded, ..failure },
            _ => failure,
        }
    }

    pub fn of_dial(error: &DialError) -> Self {
        let failure = match error {
            DialError::Resolve(_) => Self::unreachable("the upstream's name could not be resolved"),
            DialError::Tls(_) => Self::unreachable("the TLS handshake with the upstream failed"),
            _ if error.is_refusal() => Self::unreachable("the upstream refused the connection"),
            DialError::Connect(error) => match error.raw_os_error().map(Errno::from_raw) {
                Some(Errno::EMFILE | Errno::ENFILE) => {
                    Self::refusal("the proxy is out of file descriptors")
                }
                _ => Self::unreachable("no connection to the upstream could be made"),
            },
        };
        failure.reported(error)
    }

    /// Tells the operator, with a detail that must not come from traffic.
    pub fn reported(self, detail: &dyn Display) -> Self {
        warn_rarely(self.cause, detail);
        self
    }

    /// Whether a client that spoke to the upstream directly would have lost its connection, or given it up.
    pub fn ends_connection(self) -> bool {
        self.reset.is_none() && self.outcome != Outcome::ProxyError
    }

    pub fn ending(self) -> End {
        End::Failed(self.outcome, self.cause)
    }

    /// DEADLINE_EXCEEDED or UNAVAILABLE.
    pub fn grpc_status(self) -> u32 {
        if self.outcome == Outcome::Timeout { 4 } else { 14 }
    }

    pub fn grpc_trailers(self) -> HeaderMap {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", self.grpc_status().into());
        if let Ok(message) = HeaderValue::try_from(format!("tokenclock: {}", self.cause)) {
            trailers.insert("grpc-message", message);
        }
        trailers
    }

    /// A trailers-only gRPC reply, or a JSON error in the shape that OpenAI clients show.
    pub fn reply(self, is_grpc: bool) -> (response::Parts, Bytes) {
        let (mut head, ()) = Response::new(()).into_parts();
        if is_grpc {
            head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            head.headers.extend(self.grpc_trailers());
            return (head, Bytes::new());
        }
        let message = format!("tokenclock: {}", self.cause);
        let error = serde_json::json!({"message": message, "type": self.outcome, "code": self.status.as_u16()});
        let body = format!("{}\n", serde_json::json!({"error": error}));
        head.status = self.status;
        head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        (head, body.into())
    }
}
