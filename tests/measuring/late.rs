//! Arrivals that are windows. Times are in milliseconds.

use serde_json::json;
use tokenclock::base::clock::Arrival;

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
    rig.found.lock().unwrap().clone()
}

#[test]
fn a_late_read_in_the_middle_costs_the_gaps_and_not_the_ends() {
    let found =
        stream(&[(100.0, 100.0), (100.0, 130.0), (100.0, 130.0), (130.0, 130.0), (140.0, 140.0)]);
    found.assert(json!({"ttft_ms": 100, "sequences": [{
        "tpot_ms": 10, "max_gap_ms": null, "bounds_ms": {"max_gap": [10, 30]}, "withheld": {"max_gap": "late_read"},
    }]}));
    assert_eq!((&found.gaps, &found.token_gaps), (&vec![10.0], &vec![(10.0, 1)]));
}

#[test]
fn a_late_first_token_is_withheld_and_widens_the_pace() {
    let found =
        stream(&[(90.0, 120.0), (90.0, 120.0), (120.0, 120.0), (130.0, 130.0), (140.0, 140.0)]);
    found.assert(json!({"ttft_ms": null, "unmeasured": null, "sequences": [{
        "tpot_ms": null, "bounds_ms": {"ttft": [90, 120], "tpot": [5, 12.5]},
        "withheld": {"ttft": "late_read", "tpot": "late_read"},
    }]}));
    assert!(found.first_tokens.is_empty());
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
