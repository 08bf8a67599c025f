//! The live page's lanes: the requests that have ended since it last asked, and those that are open.

use std::sync::Arc;

use serde::Serialize;

use super::recent::Recent;
use base::time::Moment;
use findings::{Lane, Open};
use record::{Record, Time, millis};
use tokenclock_core::pipeline::OpenRequest;

const MOST_OPEN_LANES: usize = 2000;

#[derive(Serialize)]
pub struct Timeline {
    /// What to ask with next time.
    pub seen: u64,
    pub ended: Vec<Lane>,
    open: Vec<Lane>,
}

impl Timeline {
    pub fn after(seen: u64, recent: &Recent) -> Self {
        let ended = recent.after(seen).into_iter().map(Lane::ended);
        Self { seen: recent.count, ended: ended.collect(), open: Vec::new() }
    }

    pub fn with_open(self, mut open: Vec<OpenRequest>, moment: Moment) -> Self {
        open.sort_unstable_by_key(OpenRequest::urgency);
        let lane = |request: &OpenRequest| Lane {
            record: Arc::new(so_far(request, moment)),
            open: Some(Open {
                silent_ms: millis(request.state.silence),
                is_hung: request.state.is_hung,
            }),
        };
        Self { open: open.iter().take(MOST_OPEN_LANES).map(lane).collect(), ..self }
    }
}

pub fn so_far(request: &OpenRequest, moment: Moment) -> Record {
    Record {
        request_id: Some(request.id.clone()),
        model: request.description.model.clone(),
        labels: request.origin.labels.clone(),
        start: Time(moment.wall_time(request.start)),
        duration_ms: Some(millis(request.state.age)),
        stream: request.description.stream,
        ttft_ms: request.first_chunk.map(|at| millis(at.since(request.start))),
        ttft_parts: request.ttft_parts,
        stalls: request.stalls.clone(),
        stalled_others_ms: Some(request.stalled_others_ms),
        request_bytes: Some(request.description.request_bytes as u64),
        ..Record::default()
    }
}
