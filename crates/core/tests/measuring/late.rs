//! Arrivals that are windows. Times are in milliseconds.

use base::time::Arrival;
use record::Figure;
use serde_json::json;

use crate::rig::*;

const TOKEN: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"a\"}}]}\n\n";

fn stream(arrivals: &[(f64, f64)]) -> Found {
    let mut rig = Setup::default().post(CHAT, STREAM);
    rig.observer.reply_head(http::StatusCode::OK, &Default::default(), at(0));
    for (earliest, latest) in arrivals {
        rig.observer
            .reply_data(TOKEN.as_bytes(), Arrival { earliest: at(*earliest), latest: at(*latest) });
    }
    rig.observer.reply_data(b"data: [DONE]\n\n", at(1000));
    rig.so_far()
}

#[test]
fn a_late_read_in_the_middle_costs_the_longest_gap_and_no_sample() {
    let found =
        stream(&[(100.0, 100.0), (100.0, 130.0), (100.0, 130.0), (130.0, 130.0), (140.0, 140.0)]);
    found.assert(json!({"ttft_ms": 100, "sequences": [{
        "tpot_ms": 10, "max_gap_ms": null, "bounds_ms": {"max_gap": [10, 30]}, "withheld": {"max_gap": "late_read"},
    }]}));
    assert_eq!(found.gaps, [10.0; 4]);
    assert_eq!(found.token_gaps, [(10.0, 1), (10.0, 2), (10.0, 1)]);
    assert_eq!(found.doubtful_token_gaps, 3);
    assert_eq!(found.record().sequences[0].sample(Figure::MaxGap), Some(10.0));
}

#[test]
fn a_late_first_token_is_withheld_and_widens_the_pace() {
    let found =
        stream(&[(90.0, 120.0), (90.0, 120.0), (120.0, 120.0), (130.0, 130.0), (140.0, 140.0)]);
    found.assert(json!({"ttft_ms": null, "unmeasured": null, "sequences": [{
        "tpot_ms": null, "bounds_ms": {"ttft": [90, 120], "tpot": [5, 12.5]},
        "withheld": {"ttft": "late_read", "tpot": "late_read"},
    }]}));
    assert_eq!(found.first_tokens, [105.0]);
}

#[test]
fn a_window_within_the_tolerance_costs_nothing() {
    let found = stream(&[(99.8, 100.0), (109.8, 110.0), (120.0, 120.0)]);
    found.assert(json!({"ttft_ms": 100, "sequences": [{"tpot_ms": 10, "max_gap_ms": 10}]}));
}

#[test]
fn a_stream_that_was_read_all_at_once_says_why_it_has_no_pace() {
    stream(&[(0.0, 80.0), (0.0, 80.0), (80.0, 80.0)]).assert(
        json!({"sequences": [{"bounds_ms": {"tpot": [0, 40]}, "withheld": {"tpot": "late_read"}}]}),
    );
}

#[test]
fn a_stall_is_not_spread_over_the_tokens_that_were_read_with_its_end() {
    let steady = [(100.0, 100.0), (110.0, 110.0), (120.0, 120.0)];
    // Nagle's algorithm can widen a window to all the time since the last arrival.
    for earliest in [820.0, 120.0] {
        let merged = [(earliest, 900.0), (earliest, 900.0), (earliest, 900.0), (900.0, 900.0)];
        assert_eq!(
            stream(&[&steady[..], &merged].concat()).gaps,
            [10.0, 10.0, 750.0, 10.0, 10.0, 10.0]
        );
    }
}

#[test]
fn events_that_are_written_together_stay_together_in_a_late_read() {
    let merged = [(110.0, 130.0), (110.0, 130.0), (110.0, 130.0), (130.0, 130.0)];
    let pairs = [(100.0, 100.0), (100.0, 100.0), (110.0, 110.0), (110.0, 110.0)];
    let found = stream(&[pairs, merged].concat());
    assert_eq!(found.gaps, [0.0, 10.0, 0.0, 10.0, 10.0, 0.0, 0.0]);
    assert_eq!(found.token_gaps, [(5.0, 2); 3]);
}

#[test]
fn an_opening_event_does_not_end_the_wait_for_the_first_token() {
    let mut rig = post(CHAT, STREAM);
    rig.events(&[(1, delta(r#"{"role":"assistant","content":""}"#))]);
    assert!(rig.observer.awaits_first_token());
    assert!(!rig.bytes(200, TOKEN).observer.awaits_first_token());
}
