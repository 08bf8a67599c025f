//! One instance's view of a request that several saw. Only `report` and `plan` make these, when they join records.

use serde::{Deserialize, Serialize};

base::named_enum! {
    /// In the order in which a request passes them.
    pub enum Role {
        /// It stands before a router or a gateway.
        Front = "front",
        /// The request failed there, and was sent on to another replica.
        FailedTry = "failed_try",
        Prefill = "prefill",
        Engine = "engine",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hop {
    pub role: Role,
    pub instance: Option<String>,
    pub duration_ms: f64,
    pub ttft_ms: Option<f64>,
}
