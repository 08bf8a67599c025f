//! `watch` cannot read a request that began before it did, or whose packets it lost. The engine works on it all the same.

use record::{Part, Record};
use tokenclock_core::engine::{Asked, Chunk, Ended, Event, Explainer, Fate, Prompt};

use crate::staging::steps;

/// Of three streams that all stood still for 0.8 s, from the second second on.
fn records(unread_until: Option<f64>) -> Vec<Record> {
    let (steps, mut explainer) = (steps(&[(2000.0, 800.0)]), Explainer::<usize>::default());
    explainer.tell_unread(0.0, 0, unread_until);
    for number in 0..3 {
        let ticket = explainer.open(number);
        let prompt = Prompt { size: 40.0, ..Prompt::default() };
        let asked = Asked { model: "m".into(), prompt, sequences: 1, streams: true };
        explainer.tell(ticket, 0.0, Event::Asked(asked.into()));
        for at in &steps {
            explainer.tell(ticket, *at, Event::Chunk(Chunk { tokens: 1, ..Chunk::default() }));
        }
        let ended = Ended { fate: Fate::Served, input_tokens: None };
        explainer.tell(ticket, steps[steps.len() - 1], Event::Ended(ended));
    }
    let statements =
        (1..150).flat_map(|tick| explainer.advance(f64::from(tick) * 80.0, false, || ()));
    let record = |statement: tokenclock_core::engine::Statement<usize>| {
        let mut record = Record { duration_ms: steps.last().copied(), ..Record::default() };
        statement.write_into(&mut record, 0.0, usize::to_string);
        record
    };
    statements.map(record).collect()
}

#[test]
fn a_stall_after_a_request_that_could_not_be_read_is_no_pause() {
    for (unread_until, expected) in [(None, Part::Pause), (Some(1990.0), Part::Unknown)] {
        let lost: Vec<_> =
            records(unread_until).iter().map(|it| it.time_ms.unwrap()[expected]).collect();
        assert_eq!(lost, [800.0; 3], "{expected:?}");
    }
}
