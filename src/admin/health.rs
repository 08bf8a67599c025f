//! The routes that probes and lifecycle hooks call.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::{StatusCode, request};

use super::reply::{Reply, text};
use super::state::{Admin, in_background};

use base::config::Period;
use base::gauge::Entered;
use proxy::Stage;

pub async fn readiness(admin: Arc<Admin>) -> Result<Reply> {
    if *admin.stage.borrow() >= Stage::Leaving {
        return Ok(text(StatusCode::SERVICE_UNAVAILABLE, "draining"));
    }
    Ok(match admin.check_upstreams().await {
        Ok(()) => text(StatusCode::OK, "ok"),
        Err(cause) => text(StatusCode::SERVICE_UNAVAILABLE, &cause),
    })
}

pub async fn flowing(admin: Arc<Admin>) -> Result<Reply> {
    let silence = in_background(move || admin.telemetry.engine_silence()).await?;
    Ok(match silence.filter(|silence| silence.is_hang) {
        None => text(StatusCode::OK, "ok"),
        Some(hang) => text(
            StatusCode::SERVICE_UNAVAILABLE,
            &format!("no open stream is flowing: {}", hang.open_streams),
        ),
    })
}

/// Answers once nothing is in flight. `delay` first covers the time in which a load balancer still
/// sends new requests.
pub async fn drained(admin: Arc<Admin>, head: request::Parts) -> Result<Reply> {
    let Some((delay, closes)) = parameters(head.uri.query().unwrap_or_default()) else {
        return Ok(text(StatusCode::BAD_REQUEST, "the parameters are as in ?delay=10s&close=true"));
    };
    let Some(in_force) = admin.telemetry.source.proxy() else {
        return Ok(text(
            StatusCode::NOT_FOUND,
            "watch carries no traffic, so it has nothing to drain",
        ));
    };
    let _shedding = closes.then(|| Shedding::begin(&admin));
    tokio::time::sleep(delay.0).await;
    if closes {
        change_stage(&admin, Stage::Shedding, Stage::Emptying);
    }
    // A client that still has its connection would send its next request to an engine that is gone.
    let load = &in_force.get().load;
    while load.work.get() > 0 || (closes && load.kept_alive.get() > 0) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(text(StatusCode::OK, "nothing is in flight"))
}

fn parameters(query: &str) -> Option<(Period, bool)> {
    let mut delay = Period::secs(0);
    let mut closes = false;
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=')? {
            ("delay", value) => delay = value.parse().ok()?,
            ("close", value) => closes = value.parse().ok()?,
            _ => return None,
        }
    }
    Some((delay, closes))
}

/// Lasts until the last such call has ended or hung up.
struct Shedding<'a> {
    admin: &'a Admin,
    _counted: Entered,
}

impl<'a> Shedding<'a> {
    fn begin(admin: &'a Admin) -> Self {
        change_stage(admin, Stage::Serving, Stage::Shedding);
        Self { admin, _counted: admin.closers.enter() }
    }
}

impl Drop for Shedding<'_> {
    fn drop(&mut self) {
        if self.admin.closers.get() == 1 {
            for stage in [Stage::Shedding, Stage::Emptying] {
                change_stage(self.admin, stage, Stage::Serving);
            }
        }
    }
}

fn change_stage(admin: &Admin, from: Stage, to: Stage) {
    admin.stage.send_modify(|stage| *stage = if *stage == from { to } else { *stage });
}
