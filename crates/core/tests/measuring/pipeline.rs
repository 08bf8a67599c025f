//! The pipeline by itself, told the time.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use base::time::Stamp;
use record::Outcome;
use tokenclock_core::meter::{Ending, Meter, Tolerance};
use tokenclock_core::pipeline::{
    Chunks, Description, End, Event, Identity, Key, Opening, Phase, Pipeline, Progress,
};

use crate::rig::Found;

fn at(seconds: u64) -> Stamp {
    Stamp::default() + Duration::from_secs(seconds)
}

fn description(stream: bool) -> Description {
    let dialect = tokenclock_core::dialect::by_name("openai_chat").unwrap();
    Description { dialect, model: None, stream, request_bytes: 0, max_tokens: None }
}

fn ending(at: Stamp, ending: Ending) -> [Progress; 2] {
    let outcome = ending.outcome();
    let end = End {
        at,
        outcome,
        is_generation: true,
        sent: None,
        status: None,
        grpc_status: None,
        usage: None,
    };
    let measurement =
        Meter::new(at.into(), 1, Tolerance::default()).finish(ending, at.into(), true);
    [Progress::Ended(Box::new(end)), Progress::Measured(Box::new(measurement))]
}

struct Table(Pipeline<Found>);

impl Table {
    fn new() -> Self {
        Self(Pipeline::new(Arc::default(), Identity::default(), Found::default()))
    }

    fn tell(&mut self, key: Key, progress: Progress) {
        self.0.handle(Event::Request(key, progress));
    }

    fn open(&mut self, key: Key, seconds: u64, stream: bool) {
        let (origin, description) = (Arc::default(), description(stream));
        let opening = Opening { origin, description, start: at(seconds), others_in_flight: 0 };
        self.tell(key, Progress::Started(Box::new(opening)));
    }

    fn chunk(&mut self, key: Key, seconds: u64) {
        self.tell(
            key,
            Progress::Chunks(Chunks { arrival: at(seconds).into(), ..Chunks::default() }),
        );
    }

    fn end(&mut self, key: Key, seconds: u64, how: Ending) {
        ending(at(seconds), how).into_iter().for_each(|progress| self.tell(key, progress));
    }

    fn at(&mut self, seconds: u64) -> &mut Pipeline<Found> {
        self.0.set_time(at(seconds), UNIX_EPOCH + Duration::from_secs(seconds));
        &mut self.0
    }

    fn hung_streams(&mut self, seconds: u64) -> usize {
        self.at(seconds).engine_silence().filter(|it| it.is_hang).map_or(0, |it| it.open_streams)
    }

    fn states(&mut self, times: [u64; 2]) -> [(Phase, bool); 2] {
        times.map(|now| {
            self.at(now).open_requests().pop().map(|it| (it.state.phase, it.state.is_hung)).unwrap()
        })
    }
}

#[test]
fn each_phase_has_its_own_threshold() {
    let mut table = Table::new();
    table.open(0, 0, false);
    assert_eq!(table.states([599, 601]), [(Phase::Unary, false), (Phase::Unary, true)]);
    table.tell(0, Progress::IsStream(true));
    assert_eq!(table.states([59, 61]), [(Phase::Waiting, false), (Phase::Waiting, true)]);
    table.chunk(0, 100);
    assert_eq!(table.states([114, 116]), [(Phase::Streaming, false), (Phase::Streaming, true)]);
    table.tell(0, Progress::Unfollowed);
    assert_eq!(table.states([116, 9999]), [(Phase::Streaming, false); 2]);
    table.end(0, 9999, Ending::Marked);
    assert!(table.0.open_requests().is_empty());
}

#[test]
fn a_hang_shows_while_requests_keep_coming_or_give_up() {
    let mut table = Table::new();
    for (key, start) in [(0, 100), (1, 130)] {
        table.open(key, start, true);
        assert_eq!(table.hung_streams(start + 25), 0);
        table.end(key, start + 25, Ending::ClientLeft);
    }
    table.open(2, 158, true);
    assert_eq!([159, 161].map(|now| table.hung_streams(now)), [0, 1]);
    table.chunk(2, 162);
    table.open(3, 175, true);
    assert_eq!([176, 178].map(|now| table.hung_streams(now)), [0, 2]);
    table.open(4, 178, true);
    table.end(4, 179, Ending::Marked);
    assert_eq!(table.hung_streams(180), 0);
}

#[test]
fn streams_that_hang_while_others_succeed_are_no_silence_of_the_engine() {
    let mut table = Table::new();
    for key in [0, 1] {
        table.open(key, 0, true);
        table.chunk(key, 1);
    }
    table.open(2, 98, true);
    table.end(2, 99, Ending::Marked);
    let silence = table.at(100).engine_silence().unwrap();
    assert_eq!((silence.length.as_secs(), silence.is_hang), (1, false));
    let in_flight = table.0.in_flight();
    assert_eq!((in_flight.open, in_flight.hung), ([0, 2, 0], [0, 2, 0]));
}

#[test]
fn our_own_freeze_is_no_hang() {
    let mut table = Table::new();
    table.open(0, 0, true);
    table.chunk(0, 1);
    table.at(100).note_own_freeze();
    assert_eq!(table.states([101, 116]), [(Phase::Streaming, false), (Phase::Streaming, true)]);
    assert_eq!([101, 116].map(|now| table.hung_streams(now)), [0, 1]);
}

#[test]
fn an_explainer_that_falls_far_behind_is_abandoned_and_no_record_is_lost() {
    let mut table = Table::new();
    table.open(0, 0, true);
    (0..300_000).for_each(|_| table.tell(0, Progress::OutputOpened(at(0))));
    table.end(0, 1, Ending::Marked);
    assert_eq!(table.0.sink.records.len(), 0);
    assert_eq!((table.at(2).sink.records.len(), table.0.unexplained), (1, 1));
}

#[test]
fn requests_keep_their_records_when_explaining_fails() {
    let mut table = Table::new();
    table.open(0, 0, true);
    table.open(1, 0, true);
    table.end(0, 1, Ending::ClientLeft);
    table.0.abandon_explanations();
    table.end(1, 2, Ending::ClientLeft);
    let found: Vec<_> = table.0.sink.records.iter().map(|it| (it.outcome, it.stalled_ms)).collect();
    assert_eq!((found, table.0.unexplained), (vec![(Outcome::Cancelled, None); 2], 2));
}
