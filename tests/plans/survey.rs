//! Asks `plan` random questions about simulated engines, and runs each engine to get the true answer.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::simulation::Simulation;
use crate::{answer, log_of};

/// The tokens of every prompt and reply in a benchmark.
const SIZES: [[f64; 2]; 3] = [[300.0, 200.0], [1024.0, 128.0], [4000.0, 100.0]];

/// The engine of the log, the same engine with one change, and the flag that asks about that change.
fn question(engine: Simulation) -> (Simulation, Simulation, String) {
    let mut random = StdRng::seed_from_u64(engine.seed);
    let with_sizes = |sizes: Option<[f64; 2]>| {
        let rate = engine.rate * if sizes == Some(SIZES[2]) { 0.45 } else { 1.0 };
        Simulation { sizes, rate, seconds: 150.0, ..engine }
    };
    let logged = with_sizes(SIZES.get(random.random_range(0..2 * SIZES.len())).copied());
    let (mut asked, mut flag) = (logged, String::new());
    match random.random_range(0..5) {
        0 => asked.rate *= 1.5,
        1 => asked.rate *= 0.4,
        2 => asked = with_sizes(SIZES.choose(&mut random).copied()),
        3 => {
            asked.limits.batch_tokens = *[512, 1024, 8192].choose(&mut random).unwrap();
            flag = format!("--batch-tokens {}", asked.limits.batch_tokens);
        }
        _ => {
            asked.limits.slots = if logged.limits.slots == 12 { 64 } else { 16 };
            flag = format!("--slots {}", asked.limits.slots);
        }
    }
    (logged, Simulation { seed: !engine.seed, ..asked }, flag)
}

/// `SEEDS=0..300 cargo test --profile quick --test plans random_questions -- --ignored --nocapture`
#[test]
#[ignore = "a survey for those who change the method; docs/plan.md has its results"]
fn random_questions() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..100".into());
    let (first, last) = seeds.split_once("..").unwrap();
    let mut tallies = BTreeMap::<&str, [u32; 2]>::new();
    let engines = (first.parse().unwrap()..last.parse().unwrap()).map(Simulation::random);
    for (engine, name) in engines.filter(|(it, _)| it.ranks == 1) {
        let mut note = |what, holds: bool| {
            let [held, all] = tallies.entry(what).or_default();
            (*held, *all) = (*held + u32::from(holds), *all + 1);
            if !holds {
                println!("{name}: not {what}");
            }
        };
        let (logged, asked, flag) = question(engine);
        let [log, run] = [logged, asked].map(|it| log_of(&it.run()));
        let found = answer(&log, &format!("--traffic {} {flag}", run.file.path().display()));
        note("answered", found.is_ok());
        let Ok(found) = found else { continue };
        for (place, truth) in ["ttft_ms/mean", "ttft_ms/p99", "tpot_ms/mean"].iter().zip(run.truth)
        {
            let end = |end| found.pointer(&format!("/predicted/{place}/{end}")).unwrap().as_f64();
            note("inside the range", (end("low")..=end("high")).contains(&Some(truth)));
        }
        let limits = logged.limits;
        for (what, key, truth) in [
            ("the right order", "order", json!(limits.order.name())),
            ("the right budget", "batch_tokens", json!(limits.batch_tokens)),
        ] {
            if found["settings"][key]["source"] == "inferred" {
                note(what, found["settings"][key]["value"] == truth);
            }
        }
    }
    println!("{tallies:?}");
    let [inside, all] = tallies["inside the range"];
    assert!(10 * inside >= 9 * all);
}
