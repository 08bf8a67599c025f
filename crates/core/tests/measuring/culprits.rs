//! What culprits are said to have caused must agree with what their victims are said to have lost.

use record::{Part, Record};

use crate::ledgers::records_of;
use crate::playing::play;
use crate::scoring::totals;
use crate::simulation::{BASE, Simulation};
use crate::staging::{STEP, after, background, beside, prompt, steps, stream};
use crate::traces::{Gpu, Trace, read};

#[test]
fn the_delay_that_all_requests_caused_is_the_time_that_all_lost() {
    let recorded = ["h100-experts-light", "h100-experts", "h100-few-slots", "h100-small-cache"]
        .into_iter()
        .chain([
            "h100-interval",
            "paced-agents",
            "paced-unstreamed",
            "paced-sglang-chunks",
            "paced-two-ranks",
            "paced-small-cache",
        ])
        .map(|name| (name, read::<Trace>(format!("{name}.json.gz"))));
    // With two or three streams at a time, an error of one stream is a large share.
    let light = Simulation { gpu: Gpu::Experts, rate: 0.5, seconds: 300.0, ..BASE }.run();
    for (name, trace) in recorded.chain([("light", light)]) {
        let records = records_of(&trace, true);
        let sum = |of: fn(&Record) -> Option<f64>| records.values().filter_map(of).sum::<f64>();
        let all = totals(records.values());
        let lost = all[Part::Queue] + all[Part::OthersPrefill] + all[Part::OthersDecode];
        let caused = sum(|it| it.delay_caused_ms) / lost;
        let stalled = sum(|it| it.stalled_others_ms) / sum(|it| Some(it.stalled_ms?.prefill));
        // The step that a request waits for on arrival is a queue with no culprit.
        assert!((0.92..1.01).contains(&caused), "{name}: {caused}");
        assert!((0.99..1.001).contains(&stalled), "{name}: {stalled}");
    }
}

#[test]
fn prompts_that_share_a_stall_share_its_cost() {
    let steps = steps(&[(2000.0, 600.0)]);
    let both = [("long", 8000), ("short", 4000)].map(|(id, tokens)| {
        stream(id, 1990.0, prompt(tokens, tokens as usize), after(&steps, 2600.0, 9))
    });
    let records = beside(&steps, both);
    assert_eq!(records["a0"].stalls[0].by.as_deref(), Some("long"));
    let [long, short] = ["long", "short"].map(|id| records[id].stalled_others_ms.unwrap());
    // Three streams each lost 600 ms.
    assert!((long + short - 1800.0).abs() < 5.0, "{long} and {short}");
    assert!((long / short - 2.0).abs() < 0.1, "{long} and {short}");
}

/// Two GPUs read the prompts, so neither of a pair waits for the other. At the end the decoding engine is idle.
#[test]
fn a_prompt_that_was_read_elsewhere_is_charged_no_wait_and_no_work_that_never_were() {
    let steps: Vec<_> = (1..2000).map(|step| f64::from(step) * STEP).collect();
    let mut exchanges = background("a", &steps[..1600]);
    for number in 0..30u32 {
        let start = 1000.0 + f64::from(number / 2) * 3000.0 + f64::from(number % 2) * 200.0;
        let tokens = 4000 + 1000 * (number / 2 % 5) as usize;
        let chunks = after(&steps, start + 0.1 * tokens as f64, 20);
        exchanges.push(stream(&format!("b{number}"), start, prompt(number.into(), tokens), chunks));
    }
    // `play` checks that no record names culprits for more time than it lost.
    let records = play(&exchanges);
    assert!(records["b25"].engine_costs.as_ref().unwrap().prefill_elsewhere);
    assert_eq!(records["b28"].engine_ms.unwrap().prefill, 0.0);
}
