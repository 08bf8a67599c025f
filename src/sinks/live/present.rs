//! What the live page says of now: a report on the last minute, and what the open requests add to it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::recent::{KEPT, ROWS, Recent};
use super::timeline::so_far;
use base::time::{Moment, Stamp};
use findings::tables::{self, Table};
use findings::text::{counted, moment, printable, span};
use findings::{Brief, Finding, Lane, Report, Slow, Tally, Tile, Topic, remedies, tiles};
use record::{Record, millis, unix_millis};
use tokenclock_core::pipeline::{EngineSilence, OpenRequest, Phase};

const NOW: Duration = Duration::from_secs(60);
/// An engine's silence is shown from this length on, before it counts as a hang.
pub const NOTABLE_SILENCE: Duration = Duration::from_secs(5);

/// What is copied while the pipeline waits. The adding up comes after.
pub struct RequestsNow {
    moment: Moment,
    ended: Vec<(Stamp, Arc<Record>)>,
    slowest: Vec<Arc<Record>>,
    open: Vec<OpenRequest>,
    silence: Option<EngineSilence>,
}

#[derive(Serialize)]
pub struct Present {
    /// The worst thing that is wrong, in a word or two.
    pub problem: Option<&'static str>,
    pub findings: Vec<Finding>,
    tiles: Vec<Tile>,
    tables: Vec<Table>,
    /// The rows of the table of longest waits, which may be older than any that the timeline sends.
    slowest: Vec<Lane>,
}

impl RequestsNow {
    pub fn new(
        recent: &Recent,
        open: Vec<OpenRequest>,
        silence: Option<EngineSilence>,
        moment: Moment,
    ) -> Self {
        Self {
            moment,
            ended: recent.after(0).cloned().collect(),
            slowest: recent.slowest(moment.now),
            open,
            silence,
        }
    }

    fn report(&self, within: Duration, label: Option<&str>) -> Result<Report> {
        let mut tally = Tally::new(None).grouped(within == KEPT, label);
        for (_, record) in self.ended.iter().filter(|(at, _)| self.moment.now.since(*at) < within) {
            tally.suspects.note(record);
            tally.add(record);
        }
        Ok(tally.into_report(String::new()))
    }

    pub fn into_present(mut self) -> Result<Present> {
        self.open.sort_unstable_by_key(OpenRequest::urgency);
        let label = self.ended.iter().rev().find_map(|(_, record)| record.labels.keys().next());
        let minute = self.report(NOW, None)?;
        let kept = self.report(KEPT, label.map(String::as_str))?;
        let all = &minute.all;
        let gave_up = all.abandoned_wait_ms.map_or(0, |waits| waits.count);
        let hung = self.open.iter().filter(|request| request.is_hung).count();
        let silence = self.silence.filter(|it| it.is_hang || it.length >= NOTABLE_SILENCE);
        let has_hung = silence.is_some_and(|it| it.is_hang);
        let problems = [
            (20 * all.failures() > all.requests, "Failing"),
            (2 * all.refusals() > all.requests, "Refusing"),
            (has_hung || hung > 0, "Stalled"),
            (silence.is_some(), "No output"),
            (5 * gave_up > all.requests, "Users are giving up"),
        ];
        let mut findings = minute.findings.clone();
        // What has ended says nothing of an engine that has stopped since.
        let silent = Tile {
            is_bad: true,
            ..Tile::new(Tile::MAIN_CAUSE, "engine silent", "no open stream is moving")
        };
        let tiles = tiles(&minute, has_hung.then_some(silent));
        if has_hung {
            findings.retain(|finding| finding.topic == Topic::Errors);
        }
        let some_hung = (hung > 0)
            .then(|| format!("Silent for too long: {hung} of {} open requests.", self.open.len()));
        if let Some(text) = silence.map(silence_in_words).or(some_hung) {
            findings.insert(0, Finding::new(Topic::Health, text));
        }
        let since = self
            .ended
            .iter()
            .find(|(at, _)| self.moment.now.since(*at) < KEPT)
            .map(|(at, _)| moment(unix_millis(self.moment.wall_time(*at))));
        let dated = |table: Table| Table {
            title: format!("{}, since {}", table.title, since.as_deref().unwrap_or("the start")),
            ..table
        };
        let slowest: Vec<_> = self.slowest.iter().map(|record| Slow::of(record)).collect();
        let mut shown = vec![
            self.open_requests(),
            tables::slow("slowest", "Longest waits of five minutes", &slowest),
        ];
        shown.push(dated(tables::groups("by-model", "model", &kept.models)));
        shown.extend(
            tables::tables(&kept, false)
                .into_iter()
                .filter(|table| !["longest", "slowest"].contains(&table.id))
                .map(dated),
        );
        shown.retain(|table| !table.rows.is_empty());
        Ok(Present {
            problem: problems.into_iter().find(|(applies, _)| *applies).map(|(_, words)| words),
            tiles: if self.ended.len() + self.open.len() > 0 { tiles } else { Vec::new() },
            findings,
            tables: shown,
            slowest: self.slowest.into_iter().map(Lane::ended).collect(),
        })
    }

    fn open_requests(&self) -> Table {
        let listed = || {
            self.open
                .iter()
                .take(ROWS)
                .map(|request| (request, Brief::of(&so_far(request, self.moment))))
        };
        let row = |(request, brief): (&OpenRequest, Brief)| {
            let phase = match request.phase {
                _ if request.is_hung => "stalled",
                Phase::Unary => "not streamed",
                phase => phase.name(),
            };
            let model = brief.model.as_deref().map_or("unknown".into(), printable);
            vec![
                brief.name(),
                model,
                brief.tenant(),
                phase.into(),
                span(millis(request.age)),
                span(millis(request.silence)),
            ]
        };
        let rest = self.open.len().saturating_sub(ROWS);
        Table {
            requests: listed().map(|(_, brief)| [brief.request_id, brief.start]).collect(),
            note: if rest > 0 {
                format!("{rest} more are on the timeline.")
            } else {
                String::new()
            },
            ..Table::new(
                "oldest",
                "Open requests",
                &["Request", "model", "tenant", "phase", "age", "silent for"],
                4,
                listed().map(row).collect(),
            )
        }
    }
}

pub fn silence_in_words(EngineSilence { open_streams, length, is_hang }: EngineSilence) -> String {
    let (streams, length) = (counted(open_streams as u64, "open stream"), span(millis(length)));
    let verdict = match is_hang {
        true => &format!("The engine has hung. (Runbook: {})", remedies::PAUSES.section),
        false => {
            "A long prompt or a model's load can take that long, so it does not count as a hang yet."
        }
    };
    format!("The engine has sent no output for {length}, with {streams}. {verdict}")
}
