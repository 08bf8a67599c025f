//! The live page's data.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::StatusCode;
use serde::Serialize;

use super::reply::{Reply, reply};
use super::state::{Admin, in_turn};
use crate::sinks::live::{Overview, Present};
use crate::tools::flags;
use findings::{Finding, Topic};
use proxy::Stage;

const UPSTREAM_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize)]
struct Live {
    #[serde(flatten)]
    overview: Overview,
    #[serde(flatten)]
    present: Present,
    /// The URL that clients use, or else the ports that are watched.
    url: Option<String>,
    watching: Option<String>,
    /// The start of a command that reads the request log, if one is kept.
    command: Option<String>,
    draining: bool,
}

pub async fn overview(admin: Arc<Admin>) -> Result<Reply> {
    let checked =
        tokio::time::timeout(UPSTREAM_PATIENCE, Arc::clone(&admin).check_upstreams()).await;
    let upstream_problem =
        checked.unwrap_or_else(|_| Err("it did not answer in time".into())).err();
    json(admin, move |admin| {
        let mut present = admin.telemetry.present();
        let draining = *admin.stage.borrow() != Stage::Serving;
        let source = &admin.telemetry.source;
        let obstacle = source.watching().and_then(|it| base::lock(&it.obstacle).clone());
        let problems = [
            obstacle.map(|text| ("Nothing to measure", text)),
            upstream_problem.map(|cause| {
                ("Upstream unreachable", format!("The model server cannot take requests: {cause}."))
            }),
            draining.then(|| {
                (
                    "Draining",
                    "tokenclock is draining: it finishes open requests, and will then exit.".into(),
                )
            }),
        ];
        for (problem, text) in problems.into_iter().flatten() {
            present.problem = Some(problem);
            present.findings.insert(0, Finding::new(Topic::Health, text));
        }
        let scheme = if source.config().tls.cert_file.is_some() { "https" } else { "http" };
        Live {
            overview: admin.telemetry.overview(),
            present,
            url: admin.listen.map(|address| format!("{scheme}://{address}")),
            watching: source.watching().map(|it| it.ports.clone()),
            command: source.config().request_log.as_deref().map(report_command),
            draining,
        }
    })
    .await
}

fn report_command(log: &Path) -> String {
    let pod = std::env::var("KUBERNETES_SERVICE_HOST").and(std::env::var("HOSTNAME"));
    match (log == "-", pod) {
        (true, Ok(pod)) => {
            format!("kubectl logs {} --all-containers | tokenclock report", flags::quoted(&pod))
        }
        (true, _) => flags::report_command([log]),
        _ => flags::report_command([&*std::path::absolute(log).unwrap_or_else(|_| log.into())]),
    }
}

pub async fn timeline(admin: Arc<Admin>, uri: http::Uri) -> Result<Reply> {
    let seen = uri.query().and_then(|query| query.strip_prefix("seen=")?.parse().ok());
    json(admin, move |admin| admin.telemetry.timeline(seen.unwrap_or(0))).await
}

async fn json<T: Serialize>(
    admin: Arc<Admin>,
    build: impl FnOnce(&Admin) -> T + Send + 'static,
) -> Result<Reply> {
    let turns = Arc::clone(&admin.page_turns);
    let json = in_turn(turns, move || Ok(serde_json::to_vec(&build(&admin))?)).await?;
    Ok(reply(StatusCode::OK, "application/json", json))
}
