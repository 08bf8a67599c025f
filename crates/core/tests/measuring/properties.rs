//! `play` checks every record of every test with `assert_possible`. This feeds it seeded traffic that no engine would make.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use record::Figure;

use crate::playing::{Exchange, play};
use crate::possible::ROUNDING;
use crate::rig::{DONE, content, delta, usage};
use crate::staging::{background, prompt, steps};

fn random_exchange(number: u64, random: &mut StdRng) -> Exchange {
    let start = random.random_range(0.0..4000.0);
    let tokens = 1 << random.random_range(0..13);
    let mut exchange = Exchange::new(&number.to_string(), start, prompt(number, tokens));
    let (pace, is_in_step) =
        ([0.01, 3.0, 25.0, 200.0][random.random_range(0..4)], random.random_bool(0.7));
    let (mut now, mut made) = (start + random.random_range(0.1..300.0), 0);
    for _ in 0..[0, 1, 2, 5, 40][random.random_range(0..5)] {
        let words = [1, 1, 1, 4, 100][random.random_range(0..5)];
        let event = match random.random_range(0..12) {
            0 => delta(r#"{"reasoning_content":" hm"}"#),
            1 => delta(r#"{"tool_calls":[{"function":{"arguments":"{}"}}]}"#),
            2 => content(""),
            _ => content(&" a".repeat(words)),
        };
        now = if is_in_step { (now / 25.0f64).ceil() * 25.0 } else { now };
        exchange.event(now, event);
        now += if random.random_bool(0.05) { 900.0 } else { pace };
        made += words as u32;
    }
    if random.random_bool(0.15) {
        exchange.gives_up = Some(now);
        return exchange;
    }
    exchange.event(now, r#"{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#);
    if random.random_bool(0.7) {
        exchange.event(
            now,
            usage(tokens as u32, made * random.random_range(0..4) + random.random_range(0..3)),
        );
    }
    exchange.event(now, DONE);
    exchange
}

#[test]
fn no_figure_is_impossible_and_no_stall_is_longer_than_its_gaps() {
    let mut stalls = 0;
    for seed in 0..150 {
        let mut random = StdRng::seed_from_u64(seed);
        let (frozen, period) =
            [(0.0, 1e9), (30.0, 50.0), (90.0, 93.0), (1500.0, 2500.0)][seed as usize % 4];
        let freezes: Vec<_> =
            (0..400).map(|at| f64::from(at) * period).map(|at| at..at + frozen).collect();
        let mut exchanges: Vec<_> =
            (0..30).map(|number| random_exchange(number, &mut random)).collect();
        for exchange in &mut exchanges {
            exchange.freezes.clone_from(&freezes);
            // A client's leaving is noticed only once we run again.
            let thawed =
                |ms: f64| freezes.iter().find(|it| it.contains(&ms)).map_or(ms, |it| it.end);
            exchange.gives_up = exchange.gives_up.map(thawed);
        }
        let records = play(&exchanges);
        for exchange in &exchanges {
            let writes = exchange.writes.iter().map(|(ms, _)| *ms);
            let ends: Vec<_> = writes.chain(exchange.gives_up).collect();
            let (first, last) = (ends[0], ends[ends.len() - 1]);
            let record = &records[&exchange.id];
            let stalled = record.stalled_ms.map_or(0.0, |it| it.total());
            assert!(
                stalled <= last - first + ROUNDING,
                "seed {seed}: {stalled} of {}",
                last - first
            );
            stalls += record.stalls.len();
        }
    }
    assert!(stalls > 100, "only {stalls} stalls were found to check");
}

#[test]
fn our_own_freeze_is_no_stall() {
    let mut streams = background("a", &steps(&[]));
    streams.iter_mut().for_each(|stream| stream.freezes.push(2010.0..3510.0));
    for record in play(&streams).values() {
        assert_eq!(record.stalled_ms.unwrap().total(), 0.0);
        assert!((record.sequences[0].sample(Figure::MaxGap).unwrap() - 25.0).abs() < 0.1);
    }
}

#[test]
fn a_short_reply_that_was_read_at_once_has_no_bound_from_before_its_request() {
    let mut exchange = crate::staging::stream("a", 9000.0, prompt(0, 5), [9020.0, 9030.0]);
    exchange.freezes.push(9001.0..9091.0);
    assert_eq!(play(&[exchange])["a"].sequences[0].bounds_ms.tpot, Some([0.0, 30.0]));
}
