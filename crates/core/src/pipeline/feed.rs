//! The queue from one forwarding thread to the pipeline.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::event::{Chunks, Description, Event, Key, Opening, Progress};
use super::origin::Origin;
use base::gauge::{Entered, Gauge};
use base::lock;
use base::time::Stamp;

/// About a second of a saturated thread. Past this, chunks and delays are dropped; past twice this,
/// new requests too. The few other events of a request that has opened always fit.
const MOST_QUEUED: usize = 1 << 18;

/// What the feeds of one pipeline count together.
#[derive(Default)]
pub struct Intake {
    pub started: AtomicU64,
    pub dropped_events: AtomicU64,
    pub dropped_requests: AtomicU64,
    in_flight: Gauge,
}

/// The lock is held for one push, or by the driver for one swap.
#[derive(Default)]
#[repr(align(128))]
pub struct Feed {
    events: Mutex<Vec<Event>>,
    intake: Arc<Intake>,
}

impl Feed {
    pub fn new(intake: &Arc<Intake>) -> Arc<Self> {
        Arc::new(Self { events: Mutex::default(), intake: Arc::clone(intake) })
    }

    /// Returns false if there was no room for it.
    #[inline]
    pub fn offer(&self, event: Event) -> bool {
        self.push_if_room(&mut lock(&self.events), event)
    }

    #[inline]
    fn offer_chunks(&self, key: Key, chunks: Chunks) -> bool {
        let mut events = lock(&self.events);
        if let Some(Event::Request(latest, Progress::Chunks(earlier))) = events.last_mut()
            && *latest == key
            && earlier.absorb(&chunks)
        {
            return true;
        }
        self.push_if_room(&mut events, Event::Request(key, Progress::Chunks(chunks)))
    }

    #[inline]
    fn push_if_room(&self, events: &mut Vec<Event>, event: Event) -> bool {
        let fits = events.len() < MOST_QUEUED;
        if fits {
            events.push(event);
            // The next push would otherwise wait for cold memory, with a token's write behind it.
            if let Some(place) = events.spare_capacity_mut().get(1) {
                base::prefetch(place);
            }
        } else {
            self.intake.dropped_events.fetch_add(1, Relaxed);
        }
        fits
    }

    pub fn send(&self, key: Key, progress: Progress) {
        lock(&self.events).push(Event::Request(key, progress));
    }

    /// Swaps what has gathered for `empty`, whose memory is used again.
    pub fn take(&self, empty: Vec<Event>) -> Vec<Event> {
        std::mem::replace(&mut lock(&self.events), empty)
    }

    pub fn open(
        self: &Arc<Self>,
        origin: &Arc<Origin>,
        description: Description,
        start: Stamp,
    ) -> Reporter {
        let key = self.intake.started.fetch_add(1, Relaxed);
        let in_flight = self.intake.in_flight.enter();
        let others_in_flight = in_flight.others as u64;
        let has_room = lock(&self.events).len() < 2 * MOST_QUEUED;
        let reporter = Reporter {
            feed: has_room.then(|| Arc::clone(self)),
            key,
            is_followed: true,
            _in_flight: in_flight,
        };
        if !has_room {
            self.intake.dropped_requests.fetch_add(1, Relaxed);
        }
        let opening = Opening { origin: Arc::clone(origin), description, start, others_in_flight };
        reporter.tell(Progress::Started(Box::new(opening)));
        reporter
    }
}

/// One request's end of a feed.
pub struct Reporter {
    /// `None` once all is told, or if there was no room for the request.
    feed: Option<Arc<Feed>>,
    key: Key,
    is_followed: bool,
    _in_flight: Entered,
}

impl Reporter {
    pub fn tell(&self, progress: Progress) {
        if let Some(feed) = &self.feed {
            feed.send(self.key, progress);
        }
    }

    /// A chunk that is dropped would look like a stall.
    #[inline]
    pub fn tell_chunks(&mut self, chunks: Chunks) {
        if self.feed.as_ref().is_some_and(|feed| !feed.offer_chunks(self.key, chunks)) {
            self.tell_unfollowed();
        }
    }

    pub fn tell_unfollowed(&mut self) {
        if std::mem::take(&mut self.is_followed) {
            self.tell(Progress::Unfollowed);
        }
    }

    pub fn finish(mut self, last: Progress) {
        self.tell(last);
        self.feed = None;
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.tell(Progress::Vanished);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_feed_counts_what_it_drops_and_still_takes_a_requests_end() {
        let feed = Arc::new(Feed::default());
        let dialect = crate::dialect::by_name("ppl").unwrap();
        let description =
            Description { dialect, model: None, stream: true, request_bytes: 0, max_tokens: None };
        let mut reporter = feed.open(&Arc::default(), description, Stamp::default());
        for nanos in 0..MOST_QUEUED as u64 + 9 {
            reporter.tell_chunks(Chunks {
                arrival: Stamp::from_nanos(nanos).into(),
                ..Chunks::default()
            });
        }
        drop(reporter);
        assert_eq!(feed.intake.dropped_events.load(Relaxed), 10);
        assert!(matches!(
            feed.take(Vec::new())[MOST_QUEUED..],
            [Event::Request(0, Progress::Unfollowed), Event::Request(0, Progress::Vanished)]
        ));
    }
}
