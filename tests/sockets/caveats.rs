//! What `report` says when a figure is unknown, partial or easily misread.

use serde_json::json;

use crate::findings::{record, report};

#[test]
fn unknown_time_outside_the_worst_stretch_is_mentioned() {
    let unknown = json!({"time_ms": {"own_decode": 500, "unknown": 500}});
    let queued = json!({"duration_ms": 9000, "queue_for": "slots", "time_ms": {"queue": 8000, "own_decode": 1000}});
    let spike = (0..20).map(|number| record(150 + number % 3, queued.clone()));
    let said = report((0..140).map(|second| record(second, unknown.clone())).chain(spike), "");
    assert!(
        said.contains("The worst was")
            && said.contains("22% of the requests' time has no known cause"),
        "{said}"
    );
}

#[test]
fn a_tenant_whose_time_is_unknown_is_not_said_to_have_lost_none() {
    let known = json!({"labels": {"tenant": "acme"}, "delay_caused_ms": 0});
    let unknown =
        json!({"labels": {"tenant": "globex"}, "engine": null, "time_ms": {"unknown": 1000}});
    let said = report([record(0, known), record(1, unknown)], "");
    assert!(
        said.contains("acme - 1 0.0 ms 0.0 ms") && said.contains("globex unknown 1 - -"),
        "{said}"
    );
}

#[test]
fn requests_that_were_never_served_are_not_compared_with_being_alone() {
    let said = |outcome: &str, part: &str, ms: f64| {
        let keys =
            json!({"outcome": outcome, "sequences": [], "duration_ms": ms, "time_ms": {part: ms}});
        report((0..60).map(|second| record(second, keys.clone())), "")
    };
    let refused = said("unreachable", "proxy", 1.1);
    assert!(!refused.contains("each lost") && !refused.contains("tokenclock's CPU"), "{refused}");
    let gave_up = said("cancelled", "queue", 5000.0);
    assert!(gave_up.contains("did little but wait. On average each lost 5.0 s"), "{gave_up}");
}

#[test]
fn a_reason_for_unknown_time_is_given_only_if_it_holds_much_of_that() {
    let said = |ms: u32| {
        let partly = json!({"time_ms": {"own_decode": 500, "unknown": 500}});
        let wholly =
            json!({"unexplained": "no_steps", "duration_ms": ms, "time_ms": {"unknown": ms}});
        let all = (0..20).map(|second| record(second, partly.clone()));
        report(all.chain([record(20, wholly)]), "")
    };
    assert!(said(20_000).contains("no known cause. For 1 request"), "{}", said(20_000));
    assert!(!said(1).contains("no known cause. For"), "{}", said(1));
}

#[test]
fn the_reason_that_holds_the_most_unknown_time_is_the_one_given() {
    let said = |reasons: [&str; 2]| {
        let unknown = |number: usize, ms: u32| {
            let keys = json!({"unexplained": reasons[number], "duration_ms": ms, "time_ms": {"unknown": ms}});
            record(number as _, keys)
        };
        report([unknown(0, 4000), unknown(1, 6000)], "")
    };
    let (alone, unsorted) = (said(["out_of_step", "no_steps"]), said(["no_steps", "out_of_step"]));
    assert!(alone.contains("For 1 request, no stream ran beside it"), "{alone}");
    assert!(unsorted.contains("For 1 request, its model's streams do not move"), "{unsorted}");
}

#[test]
fn a_stall_of_several_gaps_says_how_long_those_were() {
    let said = |longest_gap: u32| {
        let stall = json!({"at_ms": 100, "ms": 800, "cause": "pause"});
        let keys = json!({"stalls": [stall], "sequences": [{"index": 0, "chunks": 9, "max_gap_ms": longest_gap}]});
        report([record(0, keys)], "--request r0")
    };
    assert!(
        said(200).contains("stalled for 800 ms, in gaps of up to 200 ms, while"),
        "{}",
        said(200)
    );
    assert!(said(800).contains("stalled for 800 ms while"), "{}", said(800));
}

#[test]
fn a_filter_gives_no_total_or_share_that_needs_the_requests_that_it_left_out() {
    let log = (0..60).map(|second| {
        let (tenant, caused) = if second == 0 { ("batchco", 60_000) } else { (["acme", "globex"][second as usize % 2], 1000) };
        record(second, json!({
            "labels": {"tenant": tenant}, "duration_ms": 3000, "time_ms": {"others_prefill": 2000, "own_decode": 1000},
            "input_tokens": 3000, "stalled_ms": {"prefill": 1900, "pause": 0, "alone": 0, "unknown": 0},
            "stalled_others_ms": caused, "delay_caused_ms": caused, "delayed_by": [{"request_id": "r0", "ms": 500}],
        }))
    });
    let [whole, part] = ["", "--where tenant!=batchco"].map(|flags| report(log.clone(), flags));
    for phrase in ["new tokens", "of all delay", "cost others 60.0 s in all"] {
        assert!(whole.contains(phrase) && !part.contains(phrase), "{phrase}: {whole}\n{part}");
    }
    assert!(part.contains("cost others 29.5 s or more"), "{part}");
}

#[test]
fn a_sum_of_input_tokens_says_which_requests_it_lacks() {
    let log = [json!({"input_token_source": "server"}), json!({"input_tokens": null})];
    let said =
        |flags| report((0..).zip(log.clone()).map(|(second, keys)| record(second, keys)), flags);
    assert!(said("").contains("(without the prompts of 1 request, not counted)"), "{}", said(""));
    let compared = said("--split 03:00:01");
    assert!(compared.contains("Prompts not counted 0 1 +1"), "{compared}");
}
