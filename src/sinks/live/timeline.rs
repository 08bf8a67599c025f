//! The live page's lanes: the requests that have ended since it last asked, and those that are open.

use std::sync::Arc;

use serde::Serialize;

use super::recent::Recent;
use crate::pipeline::OpenRequest;
use crate::record::{Lane, PartsSource, TtftParts, millis, unix_millis};

const MOST_OPEN_LANES: usize = 2000;

#[derive(Serialize)]
pub struct Timeline {
    /// What to ask with next time.
    pub seen: u64,
    pub ended: Vec<Arc<Lane>>,
    open: Vec<Lane>,
}

impl Timeline {
    pub fn after(seen: u64, recent: &Recent, mut open: Vec<OpenRequest>) -> Self {
        open.sort_unstable_by_key(OpenRequest::urgency);
        let open = open.iter().take(MOST_OPEN_LANES).map(lane).collect();
        Self { seen: recent.count, ended: recent.after(seen), open }
    }
}

fn lane(request: &OpenRequest) -> Lane {
    let first_token_ms = request.first_chunk.map(|at| millis(at.since(request.start)));
    let parts = |[queue, prefill]: [f64; 2]| TtftParts {
        proxy_ms: None,
        queue_ms: Some(queue),
        prefill_ms: Some(prefill),
        other_ms: None,
        source: PartsSource::Inferred,
    };
    Lane {
        id: Some(request.id.clone()),
        model: request.description.model.clone(),
        labels: request.origin.labels.clone(),
        start: unix_millis(request.start.wall_time()),
        duration_ms: millis(request.age),
        stream: request.description.stream,
        parts: request.queue_and_prefill_ms.map(parts),
        stalls: request.stalls.clone(),
        stalled_others_ms: request.stalled_others_ms,
        request_bytes: Some(request.description.request_bytes as u64),
        first_token_ms,
        ..Lane::default()
    }
}
