//! The thread that watches all workers' streams together, and completes their records.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::exporter::{Exporter, increment};
use super::feed::Message;
use super::store::labels::Claim;
use super::store::open_requests::OpenRequest;
use crate::base::clock::Stamp;
use crate::base::threads::{breathe, lock};
use crate::explain::{Event, Explainer, Finding, Key, Stalled};
use crate::record::Record;

const TICK: Duration = Duration::from_millis(80);
/// Events are taken in the order of their stamps, once every worker has had this long to send its own.
const LAG: Duration = Duration::from_millis(40);
/// Requests that are over, and may yet be named as culprits.
const MOST_RETIRED: usize = 1024;
const RETIREMENT: Duration = Duration::from_secs(30);

enum Stage {
    Open,
    /// Its record waits for the explainer.
    Closed(Option<Box<Record>>),
    /// The explainer waits for its record, which a tokenizer has.
    Explained,
    Retired,
}

#[derive(Default)]
struct Explaining {
    explainer: Explainer,
    requests: HashMap<Key, (Arc<OpenRequest>, Stage)>,
    retired: VecDeque<(Stamp, Key)>,
    events: Vec<(Key, Event)>,
}

/// Runs until the exporter is gone.
pub fn run(exporter: &Weak<Exporter>, feeds: &[Receiver<Message>]) {
    let (mut state, mut last_tick) = (Explaining::default(), Stamp::now());
    let mut has_skipped = false;
    loop {
        std::thread::sleep(TICK);
        let Some(exporter) = exporter.upgrade() else { return };
        let now = Stamp::now();
        // After a freeze of the whole process, the workers have yet to catch up.
        has_skipped =
            !has_skipped && now.since(std::mem::replace(&mut last_tick, now)) > TICK + LAG;
        if has_skipped {
            continue;
        }
        last_tick = now;
        let mut flushes = Vec::new();
        for (receiver, feed) in feeds.iter().zip(&exporter.feeds) {
            let messages = receiver.try_iter().take(1 << 19);
            feed.note_taken(
                messages.map(|message| state.receive(message, &exporter, &mut flushes)).count(),
            );
        }
        let until = if flushes.is_empty() { now - LAG } else { now + Duration::from_secs(1) };
        if catch_unwind(AssertUnwindSafe(|| state.advance(until, &exporter))).is_err() {
            state.start_over(&exporter);
        }
        state.forget_retired(now, RETIREMENT.min(exporter.config.labels.expire_after.0));
        crate::base::memory::tidy_thread();
    }
}

impl Explaining {
    fn receive(
        &mut self,
        message: Message,
        exporter: &Exporter,
        flushes: &mut Vec<std::sync::mpsc::Sender<()>>,
    ) {
        match message {
            Message::Opened(request) => {
                _ = self.requests.insert(request.key, (request, Stage::Open))
            }
            Message::Event(key, event) => self.events.push((key, event)),
            Message::Closed(key, record) => self.move_on(key, Stage::Closed(record), exporter),
            Message::Flush(done) => flushes.push(done),
        }
    }

    fn advance(&mut self, until: Stamp, exporter: &Exporter) {
        self.events.sort_by_key(|(_, event)| event.at());
        let due = self.events.partition_point(|(_, event)| event.at() <= until);
        for (count, (key, event)) in self.events.drain(..due).enumerate() {
            self.explainer.handle(key, event);
            if count % 256 == 0 {
                breathe();
            }
        }
        self.events.shrink_to(2 * due);
        for (key, finding) in self.explainer.advance(until).collect::<Vec<_>>() {
            breathe();
            match (finding, self.requests.get(&key)) {
                (Finding::Done, _) => self.move_on(key, Stage::Explained, exporter),
                (Finding::Scheduled(at), Some((request, _))) => {
                    lock(&request.account).scheduled = Some(at)
                }
                (Finding::Stalled(gap), Some((victim, _))) => self.charge(victim, gap, exporter),
                (_, None) => {}
            }
        }
    }

    /// After a panic, the requests so far go unexplained, and keep their records.
    fn start_over(&mut self, exporter: &Exporter) {
        (self.explainer, self.events) = Default::default();
        for key in self.requests.keys().copied().collect::<Vec<_>>() {
            if matches!(self.requests[&key].1, Stage::Open | Stage::Closed(_)) {
                increment(&exporter.unexplained);
                self.move_on(key, Stage::Explained, exporter);
            }
        }
    }

    fn charge(&self, victim: &OpenRequest, gap: Stalled, exporter: &Exporter) {
        let (time, shard) = (gap.to.since(gap.from), exporter.background_shard());
        let culprit = gap.by.and_then(|key| self.requests.get(&key)).map(|(culprit, _)| culprit);
        lock(&victim.account)
            .add(gap, || culprit.map(|culprit| exporter.id_of(culprit).to_owned()));
        exporter
            .set_of(victim, Claim::Served)
            .update(shard, |series| series.stalled[gap.cause as usize] += time);
        if let Some(culprit) = culprit {
            if let Some((span, culprit)) = victim.span.get().zip(culprit.span.get()) {
                span.link_to(culprit);
            }
            lock(&culprit.account).stalled_others += time;
            exporter
                .set_of(culprit, Claim::Served)
                .update(shard, |series| series.stalled_others += time);
        }
    }

    /// A request is published once it is both closed and explained, in either order.
    fn move_on(&mut self, key: Key, next: Stage, exporter: &Exporter) {
        let Some((request, stage)) = self.requests.get_mut(&key) else { return };
        let record = match (std::mem::replace(stage, Stage::Retired), next) {
            (Stage::Open, next) => return *stage = next,
            (Stage::Closed(record), _) | (_, Stage::Closed(record)) => record,
            _ => return,
        };
        if let Some(mut record) = record {
            lock(&request.account).write_into(&mut record);
            exporter.complete(request, *record);
        }
        self.retired.push_back((Stamp::now(), key));
    }

    fn forget_retired(&mut self, now: Stamp, kept_for: Duration) {
        while let Some(&(since, key)) = self.retired.front()
            && (self.retired.len() > MOST_RETIRED || now.since(since) > kept_for)
        {
            self.retired.pop_front();
            self.requests.remove(&key);
        }
    }
}
