//! One session, turn by turn.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{Filters, Selection};
use crate::tools::log;
use findings::tables::Table;
use findings::text::{counted, printable, span, thousands, wrapped};
use findings::{Brief, story};
use record::Record;

const MOST_TURNS: usize = 5000;

#[derive(Serialize)]
pub struct Session {
    session: String,
    turns: Vec<Record>,
    /// Turns past the most that are kept.
    left_out: u64,
}

impl Session {
    pub fn find(id: &str, files: &[PathBuf], filters: &Filters) -> Result<Self> {
        let mut selection = Selection::new(filters);
        let (mut turns, mut left_out, mut has_hops) = (Vec::new(), 0, false);
        log::read(files, |record| {
            has_hops |= !record.hops.is_empty();
            if selection.admits(&record) && record.session.as_deref() == Some(id) {
                if turns.len() < MOST_TURNS { turns.push(record) } else { left_out += 1 }
            }
        })?;
        let hint = if has_hops {
            "; a request that several instances logged has the session of the first"
        } else {
            ""
        };
        ensure!(!turns.is_empty(), "no record has the session {id:?}{hint}");
        turns.sort_by_key(|record| record.start.0);
        Ok(Self { session: id.into(), turns, left_out })
    }

    pub fn tell(&self) -> String {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        let row = |record: &Record| {
            let request = Brief::of(record);
            let cache = record.cache.as_ref();
            let names = [
                record.instance.as_deref(),
                record.engine.as_deref(),
                cache.and_then(|it| Some(it.miss?.name())),
            ];
            let tokens = [
                record.prompt_tokens(),
                cache.and_then(|it| it.reusable_tokens).map(u64::from),
                cache.and_then(|it| Some(it.cached_tokens?.into())),
            ];
            let times = [
                cache.and_then(|it| it.idle_ms),
                record.first_wait_ms(),
                cache.and_then(|it| it.lost_ms),
            ];
            let cells = names
                .map(|name| name.map(printable))
                .into_iter()
                .chain(tokens.map(|count| count.map(thousands)))
                .chain(times.map(|ms| ms.map(span)));
            [request.name(), request.started()].into_iter().chain(cells.map(or_dash)).collect()
        };
        let headings = [
            "Request",
            "start",
            "instance",
            "engine",
            "miss",
            "prompt",
            "reusable",
            "cached",
            "idle",
            "TTFT",
            "extra prefill",
        ];
        let table = Table::new("turns", "", &headings, 5, self.turns.iter().map(row).collect());
        let miss = |record: &Record| {
            Some(wrapped(&format!("{}: {}", Brief::of(record).name(), story::miss(record)?)))
        };
        let misses: Vec<_> = self.turns.iter().filter_map(miss).collect();
        let more = if self.left_out > 0 {
            format!(" {} more are left out; choose with --since.", self.left_out)
        } else {
            String::new()
        };
        let name = printable(&self.session);
        let turns = counted(self.turns.len() as u64, "turn");
        format!(
            "Session {name} has {turns}, of which {} missed the prefix cache.{more}\n\n{}\n\n{}",
            misses.len(),
            table.text(),
            misses.concat()
        )
    }
}
