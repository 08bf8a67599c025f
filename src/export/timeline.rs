//! The live page's lanes: the requests that have ended since it last asked, and those that are open.

use std::sync::Arc;

use serde::Serialize;

use super::exporter::Exporter;
use super::store::open_requests::OpenView;
use crate::base::clock::Stamp;
use crate::base::threads::lock;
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
    pub fn after(seen: u64, exporter: &Exporter, now: Stamp) -> Self {
        let mut open = exporter.open.view(&exporter.current().stall, now);
        open.sort_unstable_by_key(OpenView::urgency);
        let open = open.iter().take(MOST_OPEN_LANES).map(|view| lane(view, exporter)).collect();
        let recent = lock(&exporter.recent);
        Self { seen: recent.count, ended: recent.after(seen), open }
    }
}

fn lane(view: &OpenView, exporter: &Exporter) -> Lane {
    let request = &view.request;
    let account = lock(&request.account);
    let first_token_ms = request.first_chunk().map(|at| millis(at.since(request.start)));
    let queue_ms = account.scheduled.map(|at| millis(at.since(request.start)));
    let parts = |(queue, first): (f64, f64)| TtftParts {
        proxy_ms: None,
        queue_ms: Some(queue.min(first)),
        prefill_ms: Some((first - queue).max(0.0)),
        source: PartsSource::Inferred,
    };
    Lane {
        id: Some(exporter.id_so_far(request)),
        model: view.identity.model.as_deref().map(str::to_owned),
        labels: request.labels.clone(),
        start: unix_millis(request.start.wall_time()),
        duration_ms: millis(view.age),
        stream: view.identity.stream,
        parts: queue_ms.zip(first_token_ms).map(parts),
        stalls: account.stalls(),
        stalled_others_ms: millis(account.stalled_others),
        request_bytes: Some(view.identity.request_bytes as u64),
        first_token_ms,
        ..Lane::default()
    }
}
