//! The gRPC services that vLLM, SGLang and TensorRT-LLM define themselves.

use serde_json::json;

use crate::script::Script;
use crate::wire::{Proto, proto};

const VLLM: &str = "/vllm.Inference/GenerateStream";
const SGLANG: &str = "/sglang.api.v1.SglangService/Generate";
const TRTLLM: &str = "/trtllm.TrtllmService/Generate";

fn vllm_request(sequences: u64) -> Proto {
    let request = proto().bytes(1, "r").bytes(2, "m").bytes(3, "Hi");
    request.bytes(6, proto().int(1, sequences)).bytes(8, proto().int(1, 16))
}

/// `finish` is the total and the reason.
fn vllm_output(index: u64, new: u64, finish: Option<(u64, u64)>) -> Proto {
    let mut output = proto().int(1, index).bytes(2, "a").int(3, new);
    if let Some((total, reason)) = finish {
        output = output.bytes(8, proto().int(1, total).int(2, reason).int(9, 4));
    }
    proto().bytes(2, output)
}

fn with_prompt(response: Proto) -> Proto {
    response.bytes(1, proto().int(1, 7))
}

#[test]
fn vllm_streams_counted_tokens() {
    Script::call(VLLM, vllm_request(0))
        .reply(5, with_prompt(proto()))
        .reply(100, vllm_output(0, 1, None))
        .reply(120, vllm_output(0, 2, None))
        .reply(130, vllm_output(0, 1, Some((4, 1))))
        .run()
        .assert(json!({
            "protocol": "vllm_inference_grpc", "request_id": "r", "model": "m", "max_tokens": 16,
            "outcome": "ok", "unmeasured": null,
            "usage": {"input_tokens": 7, "output_tokens": 4, "cached_tokens": 4},
            "sequences": [{"ttft_ms": 100, "tpot_ms": 10, "finish_reason": "length"}],
        }));
}

#[test]
fn vllm_sums_its_sequences_and_counts_their_prompt_once() {
    Script::call(VLLM, vllm_request(2))
        .reply(100, with_prompt(vllm_output(1, 1, None)))
        .reply(110, vllm_output(0, 1, Some((1, 2))))
        .reply(130, vllm_output(1, 1, Some((2, 1))))
        .run()
        .assert(json!({
            "outcome": "ok", "usage": {"input_tokens": 7, "output_tokens": 3},
            "sequences": [{"output_tokens": 1, "finish_reason": "stop"}, {"tpot_ms": 30}],
        }));
}

#[test]
fn vllm_answers_whole_or_aborts_or_breaks_off() {
    Script::call("/vllm.Inference/Generate", vllm_request(1).bytes(15, "adapter"))
        .reply(500, with_prompt(vllm_output(0, 9, Some((9, 2)))))
        .run()
        .assert(json!({
            "stream": false, "model": "adapter", "outcome": "ok", "duration_ms": 500, "ttft_ms": null,
            "sequences": [{"output_tokens": 9, "finish_reason": "stop"}],
        }));
    let begun =
        || Script::call(VLLM, vllm_request(1)).reply(100, with_prompt(vllm_output(0, 1, None)));
    let aborted = begun().reply(110, vllm_output(0, 0, Some((1, 3)))).run();
    aborted.assert(json!({"outcome": "upstream_error", "input_tokens": 7}));
    begun().run().assert(json!({"outcome": "truncated", "input_tokens": 7}));
}

fn one(value: impl AsRef<[u8]>) -> Proto {
    proto().bytes(1, value)
}

fn sglang_frame(index: u64, total: u64, finish: Option<Proto>) -> Proto {
    let meta = proto().bytes(1, "theirs").int(2, 5).int(3, total).int(13, 2);
    let meta = finish.into_iter().fold(meta, |meta, finish| meta.bytes(4, finish));
    one(proto().bytes(1, "a".repeat(total as usize)).bytes(2, meta).int(4, index))
}

fn sglang_stream() -> Script {
    let request = proto().bytes(1, one("r")).bytes(3, one(proto().packed(1, &[1, 300, 2])));
    Script::call(SGLANG, request.int(4, 1).bytes(5, one(proto().int(1, 8))))
}

#[test]
fn sglang_streams_running_totals() {
    sglang_stream()
        .reply(100, sglang_frame(0, 1, None))
        .reply(120, sglang_frame(0, 3, None))
        .reply(130, sglang_frame(0, 4, Some(proto().bytes(2, proto().int(1, 4)))))
        .run()
        .assert(json!({
            "protocol": "sglang_service_grpc", "request_id": "r", "response_id": "theirs",
            "outcome": "ok", "max_tokens": 8, "usage": {"input_tokens": 5, "output_tokens": 4, "cached_tokens": 2},
            "sequences": [{"ttft_ms": 100, "tpot_ms": 10, "finish_reason": "length"}],
        }));
}

#[test]
fn sglang_answers_each_prompt_of_a_batch() {
    let request = || proto().bytes(2, proto().bytes(2, one("Hi").bytes(1, "Ho")));
    let stopped = |index, total| sglang_frame(index, total, Some(one("")));
    let half = || Script::call(SGLANG, request()).reply(400, stopped(1, 3));
    half().reply(500, stopped(0, 2)).run().assert(json!({
        "stream": false, "outcome": "ok", "usage": {"input_tokens": 10, "output_tokens": 5},
        "sequences": [{"output_tokens": 2, "finish_reason": "stop"}, {"output_tokens": 3}],
    }));
    half().run().assert(json!({"outcome": "truncated", "usage_partial": true}));
}

#[test]
fn sglangs_errors_and_aborts_go_by_their_status() {
    for (status, outcome) in [(400, "rejected"), (429, "overloaded"), (0, "upstream_error")] {
        let code = || proto().bytes(1, "why").int(2, status);
        for item in
            [proto().bytes(2, one(code())), sglang_frame(0, 0, Some(proto().bytes(3, code())))]
        {
            sglang_stream().reply(9, item).run().assert(json!({"outcome": outcome}));
        }
    }
}

fn trtllm_call(sampling: Proto, streams: bool) -> Script {
    let request = proto().bytes(1, "r").bytes(2, proto().packed(2, &[1, 2, 3])).bytes(3, sampling);
    Script::call(TRTLLM, request.int(5, 8).int(6, streams.into()))
}

fn trtllm_chunk(ids: &[u64], total: u64) -> Proto {
    proto().bytes(2, proto().packed(1, ids).int(3, 3).int(4, total))
}

fn trtllm_complete(index: u64, reason: &str) -> Proto {
    let complete = proto().packed(1, &[7, 8, 9]).int(2, index).bytes(3, reason);
    proto().bytes(3, complete.int(5, 3).int(6, 3).int(7, 2))
}

#[test]
fn tensorrt_llms_last_message_repeats_its_ids_and_is_no_chunk() {
    trtllm_call(proto(), true)
        .reply(50, trtllm_chunk(&[], 0))
        .reply(100, trtllm_chunk(&[7], 1))
        .reply(120, trtllm_chunk(&[8, 9], 3))
        .reply(400, trtllm_complete(0, "length"))
        .run()
        .assert(json!({
            "protocol": "trtllm_grpc", "outcome": "ok", "max_tokens": 8,
            "usage": {"input_tokens": 3, "output_tokens": 3, "cached_tokens": 2},
            "sequences": [{"ttft_ms": 100, "tpot_ms": 10, "chunks": 2, "finish_reason": "length"}],
        }));
}

#[test]
fn tensorrt_llms_beams_are_counted_unless_they_are_streamed() {
    let beams = |streams| {
        let call = trtllm_call(proto().int(1, 2), streams);
        call.reply(500, trtllm_complete(0, "stop"))
            .reply(500, trtllm_complete(1, "stop_word"))
            .run()
    };
    beams(false).assert(json!({
        "outcome": "ok", "usage": {"input_tokens": 3, "output_tokens": 6},
        "sequences": [{"output_tokens": 3}, {"finish_reason": "stop_word"}],
    }));
    beams(true).assert(json!({"outcome": "ok", "unmeasured": "ambiguous_sequence"}));
}

#[test]
fn tensorrt_llm_fails_by_a_reason_or_by_an_error() {
    let outcome = |message| trtllm_call(proto(), true).reply(9, message).run();
    outcome(trtllm_complete(0, "error")).assert(json!({"outcome": "upstream_error"}));
    outcome(proto().bytes(4, one("why").int(3, 400))).assert(json!({"outcome": "rejected"}));
}
