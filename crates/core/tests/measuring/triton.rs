//! Triton over gRPC, where one long-lived stream carries many requests.

use record::Outcome;
use serde_json::json;
use tokenclock_core::meter::Ending;

use crate::rig::*;
use crate::script::Script;
use crate::wire::{Proto, proto};

const STREAM_INFER: &str = "/inference.GRPCInferenceService/ModelStreamInfer";
const REQUEST: u64 = 7;
const RESPONSE: u64 = 6;

type Tensor = (&'static str, &'static str, Vec<u8>);

fn texts(name: &'static str, texts: &[&str]) -> Tensor {
    let element = |text: &&str| [&(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    (name, "BYTES", texts.iter().flat_map(element).collect())
}

fn ints(name: &'static str, values: &[u32]) -> Tensor {
    (name, "INT32", values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn on(name: &'static str) -> Tensor {
    (name, "BOOL", vec![1])
}

fn message(raw_field: u64, id: &str, tensors: &[Tensor]) -> Proto {
    tensors.iter().fold(proto().bytes(1, "llm").bytes(3, id), |message, (name, datatype, raw)| {
        message.bytes(5, proto().bytes(1, name).bytes(2, datatype)).bytes(raw_field, raw)
    })
}

fn flagged(message: Proto, name: &str, value: bool) -> Proto {
    message.bytes(4, proto().bytes(1, name).bytes(2, proto().int(1, value.into())))
}

fn request(id: &str) -> Proto {
    message(REQUEST, id, &[texts("text_input", &["Hi"]), on("stream")])
}

fn reply(id: &str, tensors: &[Tensor], is_final: bool) -> Proto {
    proto().bytes(2, flagged(message(RESPONSE, id, tensors), "triton_final_response", is_final))
}

fn token(id: &str, is_final: bool) -> Proto {
    reply(id, &[texts("text_output", &["a"])], is_final)
}

#[test]
fn each_request_runs_from_its_own_message_to_its_own_final_one() {
    let mut rig = Setup::default().call(STREAM_INFER);
    rig.ask(1000, request("a"))
        .ask(1050, request("b"))
        .reply(1100, token("a", false))
        .reply(1110, token("b", false));
    rig.reply(1120, token("a", true)).reply(1130, reply("b", &[], true));
    rig.ask(2000, request("a"))
        .reply(2010, proto().bytes(1, "too long").bytes(2, proto().bytes(3, "a")));
    let expected = json!([
        {"request_id": "a", "model": "llm", "outcome": "ok", "duration_ms": 120, "sequences": [{"ttft_ms": 100, "tpot_ms": 20}]},
        {"request_id": "b", "outcome": "ok", "duration_ms": 80, "sequences": [{"ttft_ms": 60, "chunks": 1}]},
        {"request_id": "a", "outcome": "upstream_error", "duration_ms": 10},
    ]);
    rig.so_far().assert_all(expected.clone());
    // Nothing was left behind for the stream's own end to record.
    rig.stop(9000, Ending::ClientLeft).assert_all(expected);
}

#[test]
fn a_request_without_a_final_message_is_evicted_and_never_fails() {
    let evicted = json!({"outcome": "ok", "unmeasured": "no_final_message", "duration_ms": null, "ttft_ms": 100});
    let started = || {
        let mut rig = Setup::default().call(STREAM_INFER);
        rig.ask(0, request("a")).reply(100, token("a", false)).reply(110, token("a", false));
        rig
    };
    let mut rig = started();
    rig.observer.evict(at(60_000));
    assert!(rig.so_far().records.is_empty() && rig.so_far().excused);
    rig.observer.evict(at(60_200));
    assert_eq!(rig.so_far().assert(evicted.clone()).gaps, [10.0]);

    let broke = Ending::Failed(Outcome::Truncated, "broke");
    for ending in [Ending::BodyEnded, Ending::ClientLeft, broke] {
        started().stop(5000, ending).assert(evicted.clone());
    }
    // It was plainly still running.
    started().stop(115, broke).assert(json!({"outcome": "truncated"}));

    let reused = started().ask(1000, request("a")).reply(1040, token("a", true)).end();
    reused.assert_all(json!([evicted, {"ttft_ms": 40, "unmeasured": null}]));
}

#[test]
fn a_promised_final_message_is_waited_for() {
    let mut rig = Setup::default().call(STREAM_INFER);
    rig.ask(0, flagged(request("a"), "triton_enable_empty_final_response", true))
        .reply(100, token("a", false));
    rig.observer.evict(at(900_000));
    assert!(!rig.so_far().excused);
    rig.stop(900_000, Ending::ClientLeft).assert(json!({"outcome": "cancelled"}));
}

#[test]
fn overlapping_requests_with_one_id_give_no_false_sample() {
    let mut rig = Setup::default().call(STREAM_INFER);
    rig.ask(0, request(""))
        .reply(100, token("", false))
        .ask(105, request(""))
        .reply(110, token("", true));
    let found =
        rig.reply(300, token("", true)).ask(400, request("")).reply(450, token("", true)).end();
    found.assert_all(json!([{"unmeasured": "ambiguous_id"}, {"unmeasured": "ambiguous_id"}, {"unmeasured": null}]));
    assert_eq!(found.first_tokens, [100.0, 50.0]);
}

#[test]
fn open_requests_on_one_stream_are_bounded() {
    let mut setup = Setup::default();
    setup.config.limits.batch = 10;
    let mut rig = setup.call(STREAM_INFER);
    for n in 0..100 {
        rig.ask(n * 1000, request(&n.to_string()))
            .reply(n * 1000 + 5, token(&n.to_string(), false));
        assert!(n as usize - rig.so_far().records.len() < 10);
    }
    assert_eq!(rig.end().first_tokens, [5.0; 100]);
}

#[test]
fn the_vllm_backend_lists_its_sequences_by_position() {
    let two = || {
        message(
            REQUEST,
            "a",
            &[
                texts("text_input", &["Hi"]),
                on("stream"),
                texts("sampling_parameters", &[r#"{"n":2}"#]),
            ],
        )
    };
    let both = |reasons: &[&str], is_final| {
        let tensors = [
            texts("text_output", &["a", ""]),
            ints("num_output_tokens", &[2, 1]),
            ints("num_input_tokens", &[6]),
            texts("finish_reason", reasons),
        ];
        reply("a", &tensors, is_final)
    };
    let mut rig = Setup::default().call(STREAM_INFER);
    rig.ask(0, two())
        .reply(100, both(&["None", "None"], false))
        .reply(120, both(&["length", "stop"], true));
    rig.end().assert(json!({"input_tokens": 6, "sequences": [
        {"output_tokens": 4, "tpot_ms": 10, "finish_reason": "length"}, {"output_tokens": 2, "token_source": "server"},
    ]}));
    let one_of_two =
        Setup::default().call(STREAM_INFER).ask(0, two()).reply(100, token("a", true)).end();
    one_of_two.assert(json!({"unmeasured": "ambiguous_sequence", "ttft_ms": null}));
}

#[test]
fn tensorrt_llm_takes_and_gives_token_ids() {
    let inputs = [
        ints("input_ids", &[1, 2, 3]),
        ints("input_lengths", &[3]),
        ints("request_output_len", &[8]),
        ints("num_return_sequences", &[2]),
    ];
    // A request may also use typed lists.
    let streaming =
        proto().bytes(1, "streaming").bytes(2, "BOOL").bytes(5, proto().packed(1, &[1]));
    let ids = |index, is_final| {
        reply(
            "a",
            &[
                ints("output_ids", &[5, 6]),
                ints("sequence_length", &[2]),
                ints("sequence_index", &[index]),
            ],
            is_final,
        )
    };
    let mut rig = Setup::default().call(STREAM_INFER);
    rig.ask(0, message(REQUEST, "a", &inputs).bytes(5, streaming))
        .reply(100, ids(1, false))
        .reply(110, ids(0, false));
    rig.reply(120, ids(1, true)).end().assert(json!({"input_tokens": 3, "sequences": [{"output_tokens": 2}, {"output_tokens": 4, "tpot_ms": 10}]}));
}

#[test]
fn model_infer_is_measured_only_for_generations() {
    let infer = |inputs: &[Tensor]| {
        let mut rig = Setup::with_tokenizer().call("/inference.GRPCInferenceService/ModelInfer");
        rig.ask(0, message(REQUEST, "a", inputs))
            .reply(500, message(RESPONSE, "a", &[texts("text_output", &["a b"])]))
            .end()
    };
    let found = infer(&[texts("text_input", &["Hi"]), on("exclude_input_in_output")]);
    found.assert(json!({"stream": false, "duration_ms": 500, "sequences": [{"output_tokens": 2}]}));
    let encoder = infer(&[ints("input_ids", &[1])]);
    assert_eq!((encoder.records.len(), encoder.other_traffic), (0, vec![Outcome::Ok]));
}

#[test]
fn an_oversized_message_costs_only_the_requests_that_were_open() {
    let mut setup = Setup::default();
    setup.config.limits.event = base::config::Size::kib(1);
    let mut rig = setup.call(STREAM_INFER);
    rig.ask(0, request("a"))
        .reply(10, reply("a", &[texts("text_output", &[&"x".repeat(2000)])], false));
    rig.reply(20, token("a", true)).ask(100, request("b")).reply(130, token("b", true));
    rig.end().assert_all(
        json!([{"unmeasured": "event_too_large"}, {"unmeasured": null, "ttft_ms": 30}]),
    );
}

/// Dynamo uses typed lists, and flags no reply as final.
fn dynamo_token(id: &str, reason: &str) -> Proto {
    let tensor =
        |name, text| proto().bytes(1, name).bytes(2, "BYTES").bytes(5, proto().bytes(8, text));
    let outputs =
        proto().bytes(5, tensor("text_output", "a")).bytes(5, tensor("finish_reason", reason));
    proto().bytes(2, outputs.bytes(3, id))
}

#[test]
fn dynamos_request_ends_with_its_finish_reason() {
    let begun = || {
        let call = Script::call(STREAM_INFER, request("a"));
        call.reply(100, dynamo_token("a", "")).reply(110, dynamo_token("a", ""))
    };
    begun().reply(120, dynamo_token("a", "length")).run().assert(json!({
        "outcome": "ok", "unmeasured": null, "duration_ms": 120, "sequences": [{"tpot_ms": 10}],
    }));
    begun().run().assert(json!({"outcome": "truncated"}));
    Script::call(STREAM_INFER, request("a")).run().assert(json!({"outcome": "truncated"}));
}

#[test]
fn an_error_without_an_id_is_the_oldest_requests() {
    Script::call(STREAM_INFER, request("z"))
        .ask(0, request("a"))
        .reply(10, proto().bytes(1, "no worker"))
        .reply(50, dynamo_token("a", "stop"))
        .run()
        .assert_all(json!([
            {"request_id": "z", "outcome": "upstream_error"}, {"request_id": "a", "outcome": "ok"},
        ]));
}

#[test]
fn an_unreadable_request_hides_no_later_one() {
    let huge = message(REQUEST, "", &[texts("text_input", &[&"x".repeat(2000)])]);
    for (first, reason) in [(huge, "request_too_large"), (Proto(vec![0xff]), "malformed_request")] {
        let begun = || {
            let mut script = Script::call(STREAM_INFER, first.clone());
            script.setup.config.limits.request_body = base::config::Size::kib(1);
            script
        };
        let named = begun().ask(10, request("b")).reply(40, token("b", true)).run();
        named.assert_all(json!([
            {"outcome": "unknown", "unmeasured": reason}, {"ttft_ms": 30, "unmeasured": null},
        ]));
        // Its reply must not be taken for the first token of the next that has no id.
        let nameless = begun().ask(10, request("")).reply(11, token("", true)).run();
        assert!(nameless.first_tokens.is_empty());
    }
}

#[test]
fn a_request_past_the_limit_is_not_called_ok() {
    let mut script = Script::call(STREAM_INFER, request("a")).ask(0, request("b"));
    script.setup.config.limits.batch = 1;
    script.reply(50, token("a", true)).run().assert_all(json!([
        {"request_id": "b", "outcome": "unknown", "unmeasured": "too_many_sequences"},
        {"request_id": "a", "outcome": "ok"},
    ]));
}
