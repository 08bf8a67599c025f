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

/// The records of a culprit and its victims lie near each other, so this many before a request's are enough.
const MOST_RECENT: usize = 20_000;
const MOST_CULPRITS: usize = 1000;
const MOST_VICTIMS: usize = 10;
/// Clients may send one id again, as they do when they retry.
const MOST_NAMESAKES: usize = 5;

#[derive(Default, Serialize)]
pub struct Story {
    #[serde(skip)]
    recent: VecDeque<Record>,
    /// The id by which other records name it. That differs from the one that was asked for, if that was its reply's.
    #[serde(skip)]
    request_id: String,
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
        let mut story = Self { request_id: id.into(), ..Self::default() };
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
        self.count_if_victim(&record);
        let is_blamed =
            self.requests.iter().flat_map(blamed).any(|id| record.request_id.as_ref() == Some(id));
        if is_blamed && self.culprits.len() < MOST_CULPRITS {
            self.culprits.push(Brief::of(&record));
        }
        let is_named = |name: &Option<String>| name.as_deref() == Some(id);
        if (is_named(&record.request_id) || is_named(&record.response_id))
            && self.requests.len() < MOST_NAMESAKES
        {
            let recent = std::mem::take(&mut self.recent);
            if let Some(own) =
                record.request_id.as_ref().filter(|own| *own != id && self.requests.is_empty())
            {
                self.request_id = own.clone();
                recent.iter().for_each(|earlier| self.count_if_victim(earlier));
            }
            let is_blamed =
                |it: &&Record| blamed(&record).any(|id| it.request_id.as_ref() == Some(id));
            self.culprits.extend(
                recent.iter().rev().filter(is_blamed).take(MOST_CULPRITS / 10).map(Brief::of),
            );
            self.recent = recent;
            self.requests.push(record.clone());
        }
        self.recent.push_back(record);
        self.recent.drain(..self.recent.len().saturating_sub(MOST_RECENT));
    }

    fn count_if_victim(&mut self, record: &Record) {
        let id = &self.request_id;
        let stalls = || record.stalls.iter().filter(|stall| stall.by.as_ref() == Some(id));
        let stalled_ms = stalls().fold(0.0, |sum, stall| sum + stall.ms);
        // A stall may hold several prompts, so it counts only if the record does not give this one's share.
        let share = record.delayed_by.iter().find(|delay| delay.request_id == *id);
        let delayed_ms =
            share.map_or_else(|| stalls().map(|it| it.lost_ms.unwrap_or(it.ms)).sum(), |it| it.ms);
        if delayed_ms > 0.0 {
            self.victim_count += 1;
            let victim = || Victim { request: Brief::of(record), stalled_ms, delayed_ms };
            ranking::offer(&mut self.victims, MOST_VICTIMS, |it| it.delayed_ms, delayed_ms, victim);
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
