//! What the live page says of now: a report on the last minute, and what the open requests add to it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::recent::{KEPT, ROWS, Recent};
use super::timeline::so_far;
use base::time::{Moment, Stamp};
use findings::link::YES;
use findings::tables::{self, Table};
use findings::text::{counted, moment, printable, span};
use findings::{Brief, Finding, Link, Report, Slow, Tally, Tile, Topic, remedies, tiles};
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
    has_all: bool,
    open: Vec<OpenRequest>,
    silence: Option<EngineSilence>,
}

#[derive(Serialize)]
pub struct Present {
    /// The worst thing that is wrong, in a word or two.
    pub problem: Option<&'static str>,
    #[serde(serialize_with = "for_page")]
    pub findings: Vec<Finding>,
    tiles: Vec<Tile>,
    tables: Vec<Table>,
    /// When the requests began to end that the findings and tiles cover, and those that the tables cover.
    minute_since_ms: f64,
    tables_since_ms: f64,
}

fn for_page<S: Serializer>(findings: &[Finding], serializer: S) -> Result<S::Ok, S::Error> {
    Finding::for_page(findings).serialize(serializer)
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
            ended: recent.latest().cloned().collect(),
            slowest: recent.slowest(moment.now),
            has_all: !recent.is_full(),
            open,
            silence,
        }
    }

    fn report(&self, within: Duration, label: Option<&str>) -> Report {
        let mut tally = Tally::default();
        tally.group(within == KEPT, label);
        let ended = self.ended.iter().filter(|(at, _)| self.moment.now.since(*at) < within);
        ended.for_each(|(_, record)| tally.add(record));
        tally.into_report(String::new())
    }

    pub fn into_present(mut self) -> Present {
        self.open.sort_unstable_by_key(OpenRequest::urgency);
        let label = self.ended.iter().rev().find_map(|(_, record)| record.labels.keys().next());
        let minute = self.report(NOW, None);
        let kept = self.report(KEPT, label.map(String::as_str));
        let all = &minute.all;
        let gave_up = all.abandoned_wait_ms.map_or(0, |waits| waits.count);
        let hung = self.open.iter().filter(|request| request.state.is_hung).count();
        let silence = self.silence.filter(|it| it.is_hang || it.length >= NOTABLE_SILENCE);
        let has_hung = silence.is_some_and(|it| it.is_hang);
        let problems = [
            (20 * all.failures() > all.requests, "Failing"),
            (2 * all.refusals() > all.requests, "Refusing"),
            (has_hung || hung > 0, "Hung"),
            (silence.is_some(), "No output"),
            (5 * gave_up > all.requests, "Users are giving up"),
        ];
        let mut findings = minute.findings.clone();
        // What has ended says nothing of an engine that has stopped since.
        let silent = Tile {
            is_bad: true,
            ..Tile::new(Tile::MAIN_CAUSE, "engine silent", "no open stream is moving")
                .linked(Link::to("open", YES))
        };
        let reach =
            self.ended.first().filter(|_| !self.has_all).map_or(Stamp::default(), |(at, _)| *at);
        let covered = |within: Duration| self.moment.now.since(reach).min(within);
        let tiles = tiles(&minute, Some(covered(NOW).as_secs_f64()), has_hung.then_some(silent));
        if has_hung {
            findings.retain(|finding| finding.topic == Topic::Errors);
        }
        // The open requests are sorted with the hung first.
        let some_hung = self.open.first().filter(|it| it.state.is_hung).map(|worst| {
            let (name, silence) = (Brief::of(&so_far(worst, self.moment)).introduction(), span(millis(worst.state.silence)));
            let text = format!("Silent for too long: {hung} of {} open requests. One is {name}, which has sent nothing for {silence}.", self.open.len());
            Finding::new(Topic::Health, text).linked(Link::to("hung", YES))
        });
        let all_silent = silence.map(|it| {
            Finding::new(Topic::Health, silence_in_words(it)).linked(Link::to("open", YES))
        });
        findings.splice(0..0, all_silent.or(some_hung));
        let since_ms = |within| unix_millis(self.moment.wall - covered(within));
        let dated = |table: Table| Table {
            title: format!("{}, since {}", table.title, moment(since_ms(KEPT))),
            ..table
        };
        let slowest: Vec<_> = self.slowest.iter().map(|record| Slow::of(record)).collect();
        let mut shown = vec![
            self.open_requests(),
            tables::slow("slowest", "Longest waits of five minutes", &slowest),
        ];
        shown.push(dated(tables::groups("by-model", "model", false, &kept.models)));
        shown.extend(
            tables::tables(&kept, false)
                .into_iter()
                .filter(|table| !["longest", "slowest"].contains(&table.id))
                .map(dated),
        );
        shown.retain(|table| !table.rows.is_empty());
        Present {
            problem: problems.into_iter().find(|(applies, _)| *applies).map(|(_, words)| words),
            tiles: if self.ended.len() + self.open.len() > 0 { tiles } else { Vec::new() },
            findings,
            tables: shown,
            minute_since_ms: since_ms(NOW),
            tables_since_ms: since_ms(KEPT),
        }
    }

    fn open_requests(&self) -> Table {
        let listed = self.open.iter().take(ROWS);
        let briefs: Vec<_> = listed.map(|it| Brief::of(&so_far(it, self.moment))).collect();
        let row = |(request, brief): (&OpenRequest, &Brief)| {
            let phase = match request.state.phase {
                _ if request.state.is_hung => "hung",
                Phase::Unary => "not streamed",
                phase => phase.name(),
            };
            let model = brief.model.as_deref().map_or("unknown".into(), printable);
            vec![
                brief.name(),
                model,
                brief.tenant(),
                phase.into(),
                span(millis(request.state.age)),
                span(millis(request.state.silence)),
            ]
        };
        let rows = self.open.iter().zip(&briefs).map(row).collect();
        let headings = ["Request", "model", "tenant", "phase", "age", "silent for"];
        let mut table = Table::new("oldest", "Open requests", &headings, 4, rows);
        table.links = briefs.iter().map(Link::request).collect();
        if let rest @ 1.. = self.open.len().saturating_sub(ROWS) {
            table.note = format!("{rest} more are on the timeline.");
        }
        table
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
