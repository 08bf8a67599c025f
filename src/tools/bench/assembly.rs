//! Puts each request's record together: its measurement, its job, and the causes of its waits.

use std::collections::BTreeMap;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::collector::{Message, request_id};
use super::job::Facts;
use crate::base::clock::Stamp;
use crate::explain::{Account, Event, Explainer, Finding, Key};
use crate::meter::{Measurement, TokenGap};
use crate::record::{Record, TokenSource, millis};
use crate::tokenizer::Tokenizer;

const TICK: Duration = Duration::from_millis(50);

pub struct Finished {
    pub record: Record,
    pub facts: Facts,
    pub token_gaps: Vec<TokenGap>,
}

#[derive(Default)]
struct Pending {
    facts: Facts,
    delay: Option<Duration>,
    account: Option<Account>,
    closed: Option<(Box<Measurement>, Vec<TokenGap>)>,
}

#[derive(Default)]
struct Assembly {
    explainer: Explainer,
    requests: BTreeMap<Key, Pending>,
    events: Vec<(Key, Event)>,
}

/// Hands on every request that finishes before the level ends.
pub fn run(
    messages: &Receiver<Message>,
    tokenizer: Option<&Tokenizer>,
    mut take: impl FnMut(Finished),
) {
    let (mut assembly, mut is_over) = (Assembly::default(), false);
    while !is_over {
        // Stamps are a little older than their messages, so the explainer keeps a tick behind.
        let until = Stamp::now();
        std::thread::sleep(TICK);
        is_over = messages.try_iter().any(|message| assembly.receive(message));
        let mut done =
            assembly.advance(if is_over { until + Duration::from_secs(60) } else { until });
        if is_over {
            done.extend(assembly.requests.keys());
        }
        let done = done.iter().filter_map(|key| assembly.requests.remove(key));
        done.filter_map(|pending| pending.finish(tokenizer)).for_each(&mut take);
    }
}

impl Assembly {
    /// Returns whether the level has ended.
    fn receive(&mut self, message: Message) -> bool {
        match message {
            Message::Sent(key, facts, delay) => {
                _ = self.requests.insert(key, Pending { facts, delay, ..Pending::default() })
            }
            Message::Opened(key, start) => {
                self.requests.entry(key).or_default().account = Some(Account::new(start))
            }
            Message::Event(key, event) => self.events.push((key, event)),
            Message::Closed(key, measurement, gaps) => {
                self.requests.entry(key).or_default().closed = Some((measurement, gaps))
            }
            Message::EndOfLevel => return true,
        }
        false
    }

    /// Returns the requests about which all is known.
    fn advance(&mut self, until: Stamp) -> Vec<Key> {
        self.events.sort_by_key(|(_, event)| event.at());
        let due = self.events.partition_point(|(_, event)| event.at() <= until);
        self.events.drain(..due).for_each(|(key, event)| self.explainer.handle(key, event));
        let mut done = Vec::new();
        for (key, finding) in self.explainer.advance(until).collect::<Vec<_>>() {
            match (finding, self.account(key)) {
                (Finding::Done, _) => done.push(key),
                (Finding::Scheduled(at), Some(account)) => account.scheduled = Some(at),
                (Finding::Stalled(gap), Some(account)) => {
                    account.add(gap, || gap.by.map(request_id));
                    if let Some(culprit) = gap.by.and_then(|key| self.account(key)) {
                        culprit.stalled_others += gap.to.since(gap.from);
                    }
                }
                (_, None) => {}
            }
        }
        done
    }

    fn account(&mut self, key: Key) -> Option<&mut Account> {
        self.requests.get_mut(&key)?.account.as_mut()
    }
}

impl Pending {
    fn finish(self, tokenizer: Option<&Tokenizer>) -> Option<Finished> {
        let (mut measurement, token_gaps) = self.closed?;
        tokenizer.inspect(|tokenizer| measurement.tokenize(|text| tokenizer.count(text)));
        let mut record = measurement.into_record();
        if record.input_tokens.is_none() {
            record.input_tokens = self.facts.prompt_tokens.and_then(|count| count.try_into().ok());
            record.input_token_source = record.input_tokens.map(|_| TokenSource::Tokenizer);
        }
        record.labels.clone_from(&self.facts.labels);
        record.schedule_delay_ms = self.delay.map(millis);
        self.account?.write_into(&mut record);
        Some(Finished { record, facts: self.facts, token_gaps })
    }
}
