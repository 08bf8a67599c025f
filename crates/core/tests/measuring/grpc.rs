//! ppl, `VllmEngine`, `SglangScheduler` and TGIS.

use serde_json::json;
use tokenclock_core::meter::Ending;

use crate::rig::*;
use crate::wire::{Proto, proto};

pub const PPL: &str = "/ppl.llm.proto.LLMService/Generation";
const VLLM: &str = "/vllm.grpc.engine.VllmEngine/Generate";
const SGLANG: &str = "/sglang.grpc.scheduler.SglangScheduler/Generate";
const FINISHED: u64 = 1;
const FAILED: u64 = 2;

pub fn batch(ids: &[u64]) -> Proto {
    ids.iter().fold(proto(), |batch, id| batch.bytes(1, proto().int(1, *id).bytes(2, "Hi")))
}

fn bare(id: u64, status: u64, text: &str) -> Proto {
    proto().int(1, status).int(2, id).bytes(3, text)
}

pub fn response(id: u64, status: u64, text: &str) -> Proto {
    proto().bytes(1, bare(id, status, text).bytes(5, proto().int(3, 1)))
}

fn call(path: &str, request: Proto) -> Rig {
    let mut rig = Setup::with_tokenizer().call(path);
    rig.ask(0, request);
    rig
}

#[test]
fn each_request_of_a_ppl_batch_has_its_own_record() {
    let mut rig = call(PPL, batch(&[0, 7, 9, 11]));
    rig.bytes(100, b"\0\0\0\0\x08\x0a\x06\x10\x07\x1a\x02Hi").reply(105, response(0, 0, "a"));
    rig.reply(110, response(9, FAILED, ""))
        .reply(120, response(7, 0, ""))
        .reply(140, response(7, FINISHED, "!"));
    assert_eq!(rig.so_far().records.len(), 2, "each is recorded at its own end");
    rig.reply(155, response(0, FINISHED, " b")).end().assert_all(json!([
        {"request_id": "9", "outcome": "upstream_error", "duration_ms": 110, "sequences": []},
        {"request_id": "7", "outcome": "ok", "duration_ms": 140, "sequences": [
            {"ttft_ms": 100, "tpot_ms": 20, "output_tokens": 3, "token_source": "server", "finish_reason": "eos_token"},
        ]},
        {"request_id": "0", "outcome": "ok", "sequences": [{"ttft_ms": 105, "tpot_ms": 50, "tokenizer_tokens": 2}]},
        {"request_id": "11", "outcome": "truncated", "grpc_status": 0},
    ]));
}

#[test]
fn a_prompt_of_token_ids_gives_the_input_count() {
    let request =
        proto().bytes(1, proto().int(1, 1).bytes(3, proto().packed(1, &[5, 300, 70_000])));
    let reply =
        proto().bytes(1, proto().int(1, FINISHED).int(2, 1).bytes(4, proto().packed(1, &[9])));
    call(PPL, request).reply(10, reply).end().assert(json!({"input_tokens": 3, "ttft_ms": 10}));
}

#[test]
fn older_ppl_schemas_are_measured_and_not_misread() {
    let first = proto().int(1, 4).float(2, 1.0).int(3, 16).bytes(4, "Hi");
    // This prompt happens to be a valid `Tokens` message, which is what field 3 holds today.
    let later = proto().int(1, 4).bytes(3, "\n\x02Hi");
    for (request, wraps) in [(first, false), (later.clone(), false), (later, true)] {
        let shaped = |response: Proto| if wraps { proto().bytes(1, response) } else { response };
        let mut rig = call(PPL, proto().bytes(1, request));
        let found =
            rig.reply(10, shaped(bare(4, 0, "a"))).reply(30, shaped(bare(4, FINISHED, "b"))).end();
        found.assert(json!({"outcome": "ok", "input_tokens": null, "sequences": [{"tpot_ms": 20, "finish_reason": null}]}));
    }
    call(PPL, batch(&[0]))
        .reply(10, proto())
        .end()
        .assert(json!({"unmeasured": "unsupported_format", "ttft_ms": null}));
}

#[test]
fn requests_that_share_an_id_are_counted_but_not_timed() {
    let mut rig = call(PPL, batch(&[3, 3]));
    let found = rig.reply(10, response(3, FINISHED, "a")).reply(20, response(3, FAILED, "")).end();
    found.assert_all(
        json!([{"outcome": "ok", "unmeasured": "ambiguous_id"}, {"outcome": "upstream_error"}]),
    );
    assert!(found.first_tokens.is_empty());
}

#[test]
fn grpc_statuses_become_outcomes() {
    for status in 1..=16 {
        let outcome = match status {
            3 | 5 | 6 | 7 | 9 | 11 | 12 | 16 => "rejected",
            8 => "overloaded",
            _ => "upstream_error",
        };
        call(PPL, batch(&[1]))
            .end_call(status)
            .assert(json!({"outcome": outcome, "grpc_status": status}));
    }
    let mut trailers_only = call(PPL, batch(&[1]));
    trailers_only
        .head(200, &[("grpc-status", "12")])
        .so_far()
        .assert(json!({"outcome": "rejected"}));
    let mut without_status = call(PPL, batch(&[1]));
    without_status.observer.reply_end(None, at(5));
    without_status.so_far().assert(json!({"outcome": "truncated"}));
    let cancelled = call(PPL, batch(&[1, 2])).stop(9, Ending::ClientLeft);
    cancelled.assert_all(json!([{"outcome": "cancelled"}, {"outcome": "cancelled"}]));
}

#[test]
fn vllms_complete_repeats_only_the_last_chunk() {
    let request = proto().bytes(1, "r1").bytes(3, "Hi").bytes(4, proto().int(15, 2)).int(5, 1);
    let chunk = |index, ids: &[u64]| {
        proto().bytes(1, proto().packed(1, ids).int(2, 6).int(3, ids.len() as u64).int(7, index))
    };
    let complete = |index| {
        proto().bytes(2, proto().packed(1, &[9]).bytes(2, "stop").int(3, 6).int(4, 1).int(8, index))
    };
    let mut rig = call(VLLM, request);
    rig.reply(90, chunk(0, &[]))
        .reply(100, chunk(0, &[1]))
        .reply(100, chunk(1, &[1]))
        .reply(120, chunk(0, &[300, 2]));
    let found =
        rig.reply(130, chunk(0, &[9])).reply(130, complete(0)).reply(130, complete(1)).end();
    found.assert(json!({"protocol": "vllm_grpc", "request_id": "r1", "outcome": "ok", "input_tokens": 6, "sequences": [
        {"ttft_ms": 100, "output_tokens": 4, "tpot_ms": 10, "finish_reason": "stop"}, {"output_tokens": 1},
    ]}));
    assert_eq!(found.record().total_output_tokens(), Some(5));

    let whole = proto().bytes(2, proto().packed(1, &[1, 2, 3]).bytes(2, "length").int(4, 3));
    let found = call(VLLM, proto().bytes(3, "Hi")).reply(500, whole).end();
    found.assert(json!({"stream": false, "ttft_ms": null, "sequences": [{"output_tokens": 3}]}));
}

#[test]
fn sglangs_complete_is_the_total() {
    let request = || proto().bytes(2, proto().packed(2, &[1, 2])).int(17, 1);
    // Repeated numbers may also come unpacked.
    let chunk = |total| proto().bytes(1, "r").bytes(2, proto().int(1, 5).int(1, 6).int(3, total));
    let complete = proto().bytes(3, proto().bytes(2, "stop").int(4, 4).int(5, 1).int(12, 2));
    call(SGLANG, request()).reply(100, chunk(2)).reply(120, chunk(4)).reply(120, complete).end().assert(json!({
        "protocol": "sglang_grpc", "input_tokens": 2, "sequences": [{"output_tokens": 4, "tpot_ms": 10}],
        "usage": {"output_tokens": 4, "cached_tokens": 1, "reasoning_tokens": 2},
    }));
    let error = proto().bytes(4, proto().bytes(1, "boom"));
    call(SGLANG, request()).reply(9, error).end().assert(json!({"outcome": "upstream_error"}));
}

#[test]
fn tgis_first_message_is_not_output() {
    let request = proto().bytes(1, "granite").bytes(3, proto().bytes(2, "Hi"));
    let mut rig = call("/fmaas.GenerationService/GenerateStream", request.clone());
    rig.reply(5, proto().bytes(4, "Hi").int(6, 3)).reply(100, proto().int(2, 1).bytes(4, "a"));
    let found = rig.reply(120, proto().int(2, 3).int(7, 1)).end();
    found.assert(
        json!({"model": "granite", "usage": {"input_tokens": 3, "output_tokens": 3}, "sequences": [
            {"ttft_ms": 100, "tpot_ms": 10, "tokenizer_tokens": 1, "finish_reason": "max_tokens"},
        ]}),
    );

    let one = |tokens| proto().int(2, tokens).int(6, 3).int(7, 2);
    let mut rig =
        call("/fmaas.GenerationService/Generate", request.bytes(3, proto().bytes(2, "Ho")));
    rig.reply(500, proto().bytes(1, one(4)).bytes(1, one(5))).end().assert(json!({
        "stream": false, "usage": {"input_tokens": 6, "output_tokens": 9}, "sequences": [{"output_tokens": 4}, {"output_tokens": 5}],
    }));
}
