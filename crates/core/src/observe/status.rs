//! What statuses and deadlines say about how a request ended.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

use crate::dialect::Fault;
use crate::meter::Ending;
use record::Outcome;

/// The ending that an HTTP status amounts to, unless a generation may follow.
pub fn of_http(status: StatusCode) -> Option<Ending> {
    match status.as_u16() {
        101 | 202 | 204 => Some(Ending::Acknowledged),
        300..400 => Some(Ending::Failed(Outcome::Rejected, "the upstream redirected the request")),
        600.. => Some(reported(Fault::Server)),
        other => Fault::of_http_status(other.into()).map(reported),
    }
}

pub fn of_grpc(status: Option<u32>) -> Ending {
    match status.map(Fault::of_grpc_status) {
        Some(None) => Ending::BodyEnded,
        Some(Some(fault)) => reported(fault),
        None => Ending::Failed(Outcome::Truncated, "the call ended without a gRPC status"),
    }
}

fn reported(fault: Fault) -> Ending {
    let cause = match fault {
        Fault::Client => "the upstream refused the request",
        Fault::Load => "the upstream is overloaded",
        Fault::Server => "the upstream failed",
    };
    Ending::Reported(fault, cause)
}

/// How long after its start a gRPC call has surely been given up by its client. A server that
/// notices first ends it with an error, or resets it.
pub fn grpc_patience(headers: &HeaderMap) -> Option<Duration> {
    let timeout = headers.get("grpc-timeout")?.to_str().ok()?;
    let (amount, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let timeout = unit.checked_mul(amount.parse().ok()?)?;
    // Servers' timers are coarse, and can fire a little early.
    Some(timeout - (timeout / 20).min(Duration::from_millis(20)))
}
