//! Finds one request in a log, with the requests that delayed it and those that it delayed.

use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{Filters, Selection};
use crate::tools::log;
use base::ranking;
use findings::Brief;
use findings::story::{self, Phrase};
use findings::text::{printable, span};
use record::Record;

/// A culprit's record lies near its victim's, so this many before it are enough.
const MOST_SUSPECTS: usize = 20_000;
const MOST_CULPRITS: usize = 1000;
const MOST_VICTIMS: usize = 10;
/// Clients may send one id again, as they do when they retry.
const MOST_NAMESAKES: usize = 5;

#[derive(Default, Serialize)]
pub struct Story {
    #[serde(skip)]
    suspects: VecDeque<Brief>,
    requests: Vec<Record>,
    culprits: Vec<Brief>,
    /// Those that it cost most.
    victims: Vec<Victim>,
    victim_count: u64,
}

#[derive(Serialize)]
struct Victim {
    #[serde(flatten)]
    request: Brief,
    stalled_ms: f64,
    /// Its stalls are part of this.
    delayed_ms: f64,
}

/// The requests that a record names as its culprits.
fn blamed(record: &Record) -> impl Iterator<Item = &String> {
    record
        .stalls
        .iter()
        .filter_map(|stall| stall.by.as_ref())
        .chain(record.delayed_by.iter().map(|delay| &delay.request_id))
}

impl Story {
    pub fn find(id: &str, files: &[PathBuf], filters: &Filters) -> Result<Self> {
        let mut story = Self::default();
        let mut selection = Selection::new(filters);
        log::read(files, |record| {
            // The filters choose among requests of one name. Its culprits and victims may be anyone's.
            if selection.admits(&record) || record.request_id.as_deref() != Some(id) {
                story.add(id, record);
            }
        })?;
        ensure!(!story.requests.is_empty(), "no record has the request id {id:?}");
        Ok(story)
    }

    fn add(&mut self, id: &str, record: Record) {
        let is_named = |name: &Option<String>| name.as_deref() == Some(id);
        let stalled_ms = record
            .stalls
            .iter()
            .filter(|stall| is_named(&stall.by))
            .fold(0.0, |sum, stall| sum + stall.ms);
        let delayed_ms = record
            .delayed_by
            .iter()
            .filter(|delay| delay.request_id == id)
            .fold(stalled_ms, |most, delay| delay.ms.max(most));
        if delayed_ms > 0.0 {
            self.victim_count += 1;
            let victim = || Victim { request: Brief::of(&record), stalled_ms, delayed_ms };
            ranking::offer(&mut self.victims, MOST_VICTIMS, |it| it.delayed_ms, delayed_ms, victim);
        }
        let is_blamed =
            self.requests.iter().flat_map(blamed).any(|id| record.request_id.as_ref() == Some(id));
        if is_blamed && self.culprits.len() < MOST_CULPRITS {
            self.culprits.push(Brief::of(&record));
        } else if record.stalled_others_ms > Some(0.0) || record.delay_caused_ms > Some(0.0) {
            self.suspects.push_back(Brief::of(&record));
            self.suspects.drain(..self.suspects.len().saturating_sub(MOST_SUSPECTS));
        }
        if (is_named(&record.request_id) || is_named(&record.response_id))
            && self.requests.len() < MOST_NAMESAKES
        {
            let is_blamed = |suspect: &&Brief| {
                blamed(&record).any(|id| suspect.request_id.as_ref() == Some(id))
            };
            self.culprits.extend(
                self.suspects.iter().rev().filter(is_blamed).take(MOST_CULPRITS / 10).cloned(),
            );
            self.requests.push(record);
        }
    }

    pub fn tell(&self) -> String {
        let mut lines = Vec::new();
        for record in &self.requests {
            let mut introduced = Vec::new();
            let mut words = |piece| match piece {
                Phrase::Text(text) => text,
                Phrase::Request { request } if introduced.contains(&request) => printable(&request),
                Phrase::Request { request } => {
                    introduced.push(request.clone());
                    self.introduce(&request, record)
                }
            };
            lines.extend(
                story::tell(record, None)
                    .into_iter()
                    .map(|sentence| sentence.into_iter().map(&mut words).collect()),
            );
            lines.push(String::new());
        }
        if self.victim_count > 0 {
            lines.push(format!("It is a main cause of delay for {} of the requests in this log. It cost these most:", self.victim_count));
            lines.extend(self.victims.iter().map(|victim| {
                format!("  {}: {}", victim.request.introduction(), span(victim.delayed_ms))
            }));
        }
        lines.join("\n")
    }

    /// Of the requests with this id, the culprit is the last that began before the victim ended.
    fn introduce(&self, id: &str, victim: &Record) -> String {
        let end = Some(record::Time(victim.ended()).to_string());
        let namesakes = self
            .culprits
            .iter()
            .filter(|it| it.request_id.as_deref() == Some(id) && it.start <= end);
        namesakes
            .max_by_key(|it| &it.start)
            .map_or_else(|| format!("{} (not in this log)", printable(id)), Brief::introduction)
    }
}
