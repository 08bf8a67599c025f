//! WEKA's traces of coding agents. Each JSON object is one session, in which subagents nest.

use std::io::BufRead;
use std::iter::once;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::json::objects;
use super::prompts::{hash, numbered};
use super::rows::{Row, Rows, after_epoch, traced};

/// Several times the published trace, and about half a gigabyte.
const MOST_ROWS: usize = 400_000;

#[derive(Deserialize)]
struct Session {
    id: String,
    block_size: u32,
    hash_id_scope: Option<String>,
    requests: Vec<Entry>,
}

/// A request, or a subagent with requests of its own. Times are seconds.
#[derive(Deserialize)]
struct Entry {
    t: f64,
    #[serde(rename = "in")]
    input: Option<u32>,
    #[serde(rename = "out")]
    output: Option<u32>,
    #[serde(default)]
    hash_ids: Vec<u64>,
    api_time: Option<f64>,
    think_time: Option<f64>,
    requests: Option<Vec<Entry>>,
}

pub fn rows(input: impl BufRead + 'static) -> Rows {
    let sessions = objects(input, |session: Session| {
        ensure!(
            (1..=1 << 16).contains(&session.block_size),
            "{} is not a block's size",
            session.block_size
        );
        let mut rows = Vec::new();
        session.add(&session.requests, &session.id, 0.0, &mut rows).map(|()| rows)
    });
    // Every session's times begin at zero, so no row can be given before all have been read.
    let mut rows = Vec::new();
    for session in sessions {
        match session {
            Ok(more) if rows.len() + more.len() <= MOST_ROWS => rows.extend(more),
            Ok(_) => {
                return Box::new(once(Err(anyhow!(
                    "it has over {MOST_ROWS} requests; give fewer sessions"
                ))));
            }
            Err(fault) => return Box::new(once(Err(fault))),
        }
    }
    rows.sort_by_key(|row| row.record.start.0);
    Box::new(rows.into_iter().map(Ok))
}

impl Session {
    fn add(&self, entries: &[Entry], name: &str, spawned: f64, rows: &mut Vec<Row>) -> Result<()> {
        let scope =
            if self.hash_id_scope.as_deref() == Some("global") { 0 } else { hash(&self.id) };
        // A subagent's times count from its own start, or else from the session's.
        let zero =
            if entries.first().is_some_and(|first| first.t < spawned) { spawned } else { 0.0 };
        for (position, entry) in entries.iter().enumerate() {
            if let Some(inner) = &entry.requests {
                self.add(inner, &format!("{name}/{position}"), zero + entry.t, rows)?;
                continue;
            }
            let (input, output) = entry
                .input
                .zip(entry.output)
                .with_context(|| format!("request {} lacks `in` or `out`", position + 1))?;
            let mut row = traced(
                after_epoch(zero + entry.t).context("a `t` is not a time")?,
                input,
                output.max(1),
            )?;
            row.blocks = numbered(scope, entry.hash_ids.iter().copied(), self.block_size.into());
            row.pause = entry
                .think_time
                .and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds.min(1e9)).ok());
            row.record.duration_ms = entry
                .api_time
                .filter(|seconds| (0.0..1e7).contains(seconds))
                .map(|seconds| seconds * 1e3);
            // Its `type` says how the recording proxy was answered. A replay streams, or it could judge no first token.
            row.record.session = Some(name.into());
            rows.push(row);
        }
        Ok(())
    }
}
