//! A request that is over, as a sink gets it.

use super::name::TraceLink;
use record::Record;

pub struct Completed {
    pub record: Record,
    /// False if the server only acknowledged the request.
    pub is_generation: bool,
    /// The SLOs that count it, each with whether it was met.
    pub verdicts: Vec<(String, bool)>,
    pub own: TraceLink,
    /// Some of the requests that delayed it.
    pub culprits: Vec<TraceLink>,
}
