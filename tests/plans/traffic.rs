//! Whether `plan` keeps the shape of the traffic when it changes the load or the engines: loops, bursts, peaks, clients that
//! give up, and routing.

use serde_json::Value;
use tokenclock_core::scheduler::Limits;

use crate::simulation::{BASE, LIMITS, Simulation};
use crate::{ask, log, log_of};

/// An engine whose slots are its limit, at about 6.5 requests a second at a pace of one.
const EIGHT_SLOTS: Simulation = Simulation {
    limits: Limits { slots: 8, ..LIMITS },
    sizes: Some([500.0, 150.0]),
    seconds: 300.0,
    ..BASE
};

fn mean_ttft(answer: &Value) -> f64 {
    answer["predicted"]["ttft_ms"]["mean"]["value"].as_f64().unwrap()
}

/// With more slots the clients get their replies sooner, and so send more than the log had.
#[test]
fn a_closed_loop_follows_the_engines_speed() {
    let run = |clients, slots| {
        let (limits, sizes) = (Limits { slots, ..LIMITS }, Some([1500.0, 150.0]));
        log_of(&Simulation { clients: Some(clients), limits, sizes, rate: 15.0, ..BASE }.run())
    };
    let log = run(32, 16);
    for (flags, truth) in [("--slots 32", run(32, 32)), ("--slots 64 --load 1.5", run(48, 64))] {
        let answer = ask(&log, flags);
        let tpot = answer["predicted"]["tpot_ms"]["mean"]["value"].as_f64().unwrap();
        assert!((tpot / truth.truth[2] - 1.0).abs() < 0.1, "{flags}: {tpot}, {:?}", truth.truth);
        assert!(answer["notes"].to_string().contains("closed loop"));
    }
    let overloaded = ask(&log, "--load 4");
    assert_eq!(overloaded["predicted"]["queue_grows"], false);
}

/// Copies of a client that sent its long prompts at the same moments would stand in each other's way.
#[test]
fn more_clients_of_a_closed_loop_do_not_move_in_lockstep() {
    let run = |clients| {
        log_of(&Simulation { clients: Some(clients), rate: 25.0, seconds: 150.0, ..BASE }.run())
    };
    let (answer, truth) = (ask(&run(8), "--slots 256 --load 3"), run(24).truth[0]);
    let ttft = answer["predicted"]["ttft_ms"]["mean"]["value"].as_f64().unwrap();
    assert!((ttft / truth - 1.0).abs() < 0.15, "{ttft} and truly {truth}");
}

#[test]
fn an_open_loop_that_keeps_a_steady_number_open_is_no_closed_loop() {
    let paced = |rate| {
        let sizes = Some([1500.0, 150.0]);
        log_of(&Simulation { is_evenly_paced: true, sizes, rate, ..BASE }.run())
    };
    for log in [3.0, 3.5, 4.0, 4.5, 5.0].map(paced).into_iter().chain([log("few-slots")]) {
        assert!(!ask(&log, "")["notes"].to_string().contains("closed loop"));
    }
}

#[test]
fn the_queue_of_one_burst_does_not_grow_without_end() {
    let sizes = Some([500.0, 150.0]);
    let log = log_of(&Simulation { sizes, rate: 3000.0, seconds: 0.2, ..BASE }.run());
    let answer = ask(&log, "--slo-ttft 2s");
    assert_eq!(answer["predicted"]["queue_grows"], false);
    let replicas = answer["advice"].as_array().unwrap().last().unwrap()["to"].as_u64().unwrap();
    let half = ask(&log, &format!("--slo-ttft 2s --replicas {}", replicas / 2));
    assert!(half["predicted"]["met"]["value"].as_f64() < Some(0.99), "{replicas}");
}

#[test]
fn an_overload_grows_with_the_load_and_does_not_jump() {
    let log = log("few-slots");
    let [less, more] = ["--load 1.99", "--load 2"]
        .map(|flags| ask(&log, flags)["predicted"]["ttft_ms"]["mean"]["value"].as_f64().unwrap());
    assert!((1.0..1.05).contains(&(more / less)), "{less} and {more}");
}

/// Twice the average rate would fit the slots. Twice the peak's does not.
#[test]
fn added_users_share_the_logs_peak() {
    let run = |rate| log_of(&Simulation { rate, peak: 4.0, seconds: 600.0, ..EIGHT_SLOTS }.run());
    let (answer, truth) = (ask(&run(1.2), "--slots 8 --load 2"), run(2.4).truth[0]);
    let ttft = mean_ttft(&answer);
    assert!(truth > 5000.0 && (0.6..1.6).contains(&(ttft / truth)), "{ttft} and truly {truth}");
}

/// Those who stayed are just what the engine can serve, so alone they would make it look almost sufficient.
#[test]
fn requests_that_gave_up_in_the_queue_are_part_of_the_load() {
    let headroom = |rate, patience_ms| {
        let log = log_of(&Simulation { rate, patience_ms, ..EIGHT_SLOTS }.run());
        let answer = ask(&log, "--slots 8 --slo-ttft 2s --goal 90%");
        (rate * answer["headroom"]["load"].as_f64().unwrap(), answer["notes"].to_string())
    };
    let ((capacity, notes), (truth, _)) = (headroom(10.0, 4000.0), headroom(5.0, f64::MAX));
    assert!((capacity / truth - 1.0).abs() < 0.12, "{capacity} and truly {truth}");
    assert!(notes.contains("were cancelled before any output"), "{notes}");
}

#[test]
fn a_router_is_simulated_together_with_its_engines() {
    let one = Simulation { rate: 3.0, sizes: None, seconds: 600.0, ..EIGHT_SLOTS };
    let log = log_of(&one.run());
    let ttft =
        |routing| mean_ttft(&ask(&log, &format!("--slots 8 --load 4 --replicas 4 {routing}")));
    let [scaled, in_turn, least] =
        ["", "--routing round-robin", "--routing least-loaded"].map(ttft);
    let fleet = Simulation { rate: 12.0, ranks: 4, is_round_robin: true, ..one };
    let truth = log_of(&fleet.run()).truth[0];
    assert!((in_turn / truth - 1.0).abs() < 0.3, "{in_turn} and truly {truth}");
    assert!(least < 0.9 * in_turn && in_turn < 0.9 * scaled, "{least}, {in_turn} and {scaled}");
}

#[test]
fn the_queue_of_one_replica_grows_although_most_requests_go_to_others() {
    let logs = [9.0, 5.0, 5.0, 5.0].map(|rate| log_of(&Simulation { rate, ..EIGHT_SLOTS }.run()));
    for (number, log) in logs.iter().enumerate() {
        let text = std::fs::read_to_string(&log.file).unwrap();
        let text = text.replace(r#""instance":null"#, &format!(r#""instance":"pod-{number}""#));
        let ids = format!(r#""request_id":"{number}-"#);
        std::fs::write(&log.file, text.replace(r#""request_id":""#, &ids)).unwrap();
    }
    let grows = |logs: &[crate::Log]| {
        let others: Vec<_> = logs[1..].iter().map(|it| it.file.path().to_str().unwrap()).collect();
        ask(&logs[0], &others.join(" "))["predicted"]["queue_grows"] == true
    };
    assert_eq!([grows(&logs), grows(&logs[1..])], [true, false]);
}

#[test]
fn more_slots_are_priced_at_the_headroom_that_they_promise() {
    let log = log_of(&Simulation { rate: 5.0, ..EIGHT_SLOTS }.run());
    let first = &ask(&log, "--slots 8 --slo-ttft 2s")["advice"][0];
    let price: String = first["price"].as_str().unwrap().split("must hold").nth(1).unwrap().into();
    let tokens = price.split_whitespace().next().unwrap().replace(',', "");
    let flags = format!("--slots {} --kv-tokens {tokens} --slo-ttft 2s", first["to"]);
    let [promised, got] =
        [first, &ask(&log, &flags)].map(|it| it["headroom"]["load"].as_f64().unwrap());
    assert!(promised > 1.5 && got > 0.95 * promised, "{got} of {promised}");
}

#[test]
fn an_assumed_cache_is_sized_for_the_headroom_too() {
    let log = log_of(&Simulation { rate: 6.0, sizes: Some([1000.0, 200.0]), ..BASE }.run());
    let flags = "--slots 256 --slo-ttft 1s --slo-tpot 60ms";
    let answer = ask(&log, flags);
    let notes = answer["notes"].to_string();
    let [now, promised] = ["must hold ", "at this load and "].map(|before| {
        let tokens = notes.split(before).nth(1).unwrap().split(' ').next().unwrap();
        let sized = ask(&log, &format!("{flags} --kv-tokens {}", tokens.replace(',', "")));
        let [got, whole] = [&sized, &answer].map(|it| it["headroom"]["load"].as_f64().unwrap());
        got / whole
    });
    assert!(now < 0.9 && promised > 0.97, "{now} and {promised}");
}
