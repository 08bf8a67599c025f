//! Whether the engine as a whole has hung: it has owed output to some stream, and given none to any,
//! for longer than a stream may be silent. `/flowing` and the live page both go by this one rule.

use std::time::Duration;

use super::event::End;
use super::request::{Phase, Request};
use base::config::HangThresholds;
use base::time::Stamp;
use record::Outcome;

/// Clients that give up and ask again leave no longer a pause than this.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// For how long the engine has owed output, and given none to any request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EngineSilence {
    pub open_streams: usize,
    pub length: Duration,
    pub is_hang: bool,
}

/// What the requests that are over have shown of the engine.
#[derive(Default)]
pub struct SignsOfLife {
    last_output: Stamp,
    /// The end of this process's own latest freeze.
    pub watched_since: Stamp,
    /// The span over which one stream after another has given up.
    unanswered_from: Stamp,
    unanswered_until: Stamp,
}

impl SignsOfLife {
    pub fn note_end<Notes>(&mut self, request: &Request<Notes>, end: &End) {
        let output = if end.outcome == Outcome::Ok { Some(end.at) } else { request.last_chunk };
        self.last_output = self.last_output.max(output.unwrap_or_default());
        if request.description.stream
            && matches!(end.outcome, Outcome::Cancelled | Outcome::Timeout)
        {
            if request.start > self.unanswered_until + RETRY_PAUSE {
                self.unanswered_from = request.start;
            }
            self.unanswered_until = self.unanswered_until.max(end.at);
        }
    }

    pub fn silence<Notes>(
        &self,
        streams: &[&Request<Notes>],
        thresholds: &HangThresholds,
        now: Stamp,
    ) -> Option<EngineSilence> {
        let latest_sign = |stream: &&Request<Notes>| {
            if stream.is_followed { stream.last_chunk } else { Some(now) }
        };
        let last_output = streams
            .iter()
            .filter_map(latest_sign)
            .fold(self.last_output.max(self.watched_since), Stamp::max);
        let owed_for = |stream: &&Request<Notes>| {
            let is_retry = stream.phase() == Phase::Waiting
                && stream.start <= self.unanswered_until + RETRY_PAUSE;
            let owed_since =
                if is_retry { stream.start.min(self.unanswered_from) } else { stream.start };
            now.since(owed_since.max(last_output))
        };
        Some(EngineSilence {
            open_streams: streams.len(),
            length: streams.iter().map(owed_for).max()?,
            is_hang: streams.iter().any(|it| it.phase().is_hang(owed_for(it), thresholds)),
        })
    }
}
