//! The live page's data.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::StatusCode;
use serde::Serialize;
use tokio::sync::Semaphore;

use super::reply::{Reply, reply};
use super::state::{Admin, in_background};
use crate::proxy::Stage;
use crate::sinks::live::Overview;

const UPSTREAM_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize)]
struct Live {
    #[serde(flatten)]
    overview: Overview,
    listen: String,
    is_tls: bool,
    draining: bool,
    upstream_problem: Option<String>,
}

pub async fn overview(admin: Arc<Admin>, turns: Arc<Semaphore>) -> Result<Reply> {
    let checked =
        tokio::time::timeout(UPSTREAM_PATIENCE, Arc::clone(&admin).check_upstreams()).await;
    let upstream_problem =
        checked.unwrap_or_else(|_| Err("it did not answer in time".into())).err();
    in_turn(turns, move || Live {
        overview: admin.telemetry.overview(),
        listen: admin.listen.to_string(),
        is_tls: admin.in_force.get().config.tls.cert_file.is_some(),
        draining: *admin.stage.borrow() != Stage::Serving,
        upstream_problem,
    })
    .await
}

pub async fn timeline(admin: Arc<Admin>, turns: Arc<Semaphore>, uri: http::Uri) -> Result<Reply> {
    let seen = uri.query().and_then(|query| query.strip_prefix("seen=")?.parse().ok());
    in_turn(turns, move || admin.telemetry.timeline(seen.unwrap_or(0))).await
}

async fn in_turn<T: Serialize>(
    turns: Arc<Semaphore>,
    build: impl FnOnce() -> T + Send + 'static,
) -> Result<Reply> {
    let turn = turns.acquire_owned().await?;
    let json = in_background(move || {
        let _turn = turn;
        serde_json::to_vec(&build())
    });
    Ok(reply(StatusCode::OK, "application/json", json.await??))
}
