//! The load generator's end of the pipeline: it joins each record to the job that it came from.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::job::Facts;
use record::{Record, TokenSource, millis};
use tokenclock_core::meter::{Latency, Sample};
use tokenclock_core::pipeline::{Completed, Request, Sink};

/// To the thread that adds up, so that no file disturbs a timing.
pub enum Message {
    /// A request's id, and its delay behind the schedule.
    Sent(String, Facts, Option<Duration>),
    Completed(Box<Record>, Vec<Sample>),
    EndOfLevel,
}

pub struct Collector(pub mpsc::Sender<Message>);

impl Sink for Collector {
    /// Its token gaps.
    type Notes = Vec<Sample>;

    fn samples(&mut self, request: &mut Request<Vec<Sample>>, samples: &[Sample], _: u64) {
        request
            .notes
            .extend(samples.iter().filter(|sample| matches!(sample.of, Latency::TokenGap(_))));
    }

    fn completed(&mut self, request: &mut Request<Vec<Sample>>, completed: Completed) {
        _ = self
            .0
            .send(Message::Completed(completed.record.into(), std::mem::take(&mut request.notes)));
    }
}

pub struct Finished {
    pub record: Record,
    pub facts: Facts,
    pub token_gaps: Vec<Sample>,
}

/// Hands on every request that finishes before the level ends.
pub fn collect(messages: &Receiver<Message>, mut take: impl FnMut(Finished)) {
    let mut sent = BTreeMap::new();
    for message in messages {
        match message {
            Message::Sent(id, facts, delay) => _ = sent.insert(id, (facts, delay)),
            Message::Completed(mut record, token_gaps) => {
                let Some((facts, delay)) =
                    record.request_id.as_ref().and_then(|id| sent.remove(id))
                else {
                    continue;
                };
                if record.input_tokens.is_none() {
                    record.input_tokens =
                        facts.prompt_tokens.and_then(|count| count.try_into().ok());
                    record.input_token_source = record.input_tokens.map(|_| TokenSource::Tokenizer);
                }
                record.labels.clone_from(&facts.labels);
                record.schedule_delay_ms = delay.map(millis);
                take(Finished { record: *record, facts, token_gaps });
            }
            Message::EndOfLevel => return,
        }
    }
}
