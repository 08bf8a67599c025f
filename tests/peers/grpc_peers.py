"""grpcio clients and servers exchange messages through the proxy.

Triton's, vLLM's, SGLang's and TensorRT-LLM's messages are encoded by their published packages, not by our schemas.
"""

from __future__ import annotations

import importlib
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc
from harness import ROOT, Json, Sidecar, check, free_address, tokenclock
from smg_grpc_proto import sglang_scheduler_pb2 as sglang
from smg_grpc_proto import trtllm_service_pb2 as trtllm
from smg_grpc_proto import vllm_engine_pb2 as vllm
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.grpc import service_pb2 as triton

GAP = 0.02
Handler = Callable[[bytes, grpc.ServicerContext], Iterator[Any]]


def compile_ppl() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto", f"--python_out={folder}", "ppl_llm.proto"],
            check=True,
        )
        sys.path.insert(0, folder)
        return importlib.import_module("ppl_llm_pb2")


ppl = compile_ppl()


def ppl_server(request: bytes, context: grpc.ServicerContext) -> Iterator[Any]:
    context.set_trailing_metadata([("x-blob-bin", b"\0\xff")])
    for step in range(9):
        time.sleep(GAP)
        for asked in ppl.BatchedRequest.FromString(request).req:
            limit = asked.stopping_parameters.max_new_tokens
            if step < max(limit, 1):
                status = ppl.FAILED if limit == 0 else ppl.FINISHED if step == limit - 1 else ppl.PROCESSING
                yield ppl.BatchedResponse(
                    rsp=[ppl.Response(id=asked.id, status=status, generated="a" * 200 if limit else "")]
                )


def vllm_server(_request: bytes, _context: grpc.ServicerContext) -> Iterator[Any]:
    for ids in ([1], [300, 70000], [2]):
        time.sleep(GAP)
        for index in (1, 0):
            yield vllm.GenerateResponse(
                chunk={"token_ids": ids, "prompt_tokens": 6, "completion_tokens": len(ids), "index": index}
            )
    for index in (1, 0):
        yield vllm.GenerateResponse(
            complete={
                "output_ids": [2],
                "finish_reason": "stop",
                "prompt_tokens": 6,
                "completion_tokens": 1,
                "index": index,
            }
        )


def sglang_server(_request: bytes, _context: grpc.ServicerContext) -> Iterator[Any]:
    for total in (2, 4):
        time.sleep(GAP)
        for index in (1, 0):
            yield sglang.GenerateResponse(
                request_id="s", chunk={"token_ids": [5, 6], "completion_tokens": total, "index": index}
            )
    for index in (1, 0):
        counts = {"prompt_tokens": 6, "completion_tokens": 4, "reasoning_tokens": 1}
        yield sglang.GenerateResponse(
            request_id="s", complete={"output_ids": [5, 6], "finish_reason": "stop", "index": index} | counts
        )


def trtllm_server(_request: bytes, _context: grpc.ServicerContext) -> Iterator[Any]:
    for total in (2, 4):
        time.sleep(GAP)
        for index in (1, 0):
            chunk = {"token_ids": [5, 70000], "completion_tokens": total, "sequence_index": index}
            yield trtllm.GenerateResponse(request_id="t", chunk=chunk)
    for index in (1, 0):
        complete = {"output_token_ids": [5, 70000] * 2, "finish_reason": "length", "sequence_index": index}
        yield trtllm.GenerateResponse(request_id="t", complete=complete | {"prompt_tokens": 6, "completion_tokens": 4})


def dynamo_replies(request: Any) -> Iterator[Any]:
    """Typed lists, no final flag, and an error that names no request."""
    if request.id == "lost":
        yield triton.ModelStreamInferResponse(error_message="no worker")
        return
    for reason in (b"", b"", b"length"):
        time.sleep(GAP)
        outputs = [
            {"name": name, "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [value]}}
            for name, value in (("text_output", b"Hi"), ("finish_reason", reason))
        ]
        yield triton.ModelStreamInferResponse(infer_response={"id": request.id, "outputs": outputs})


def triton_reply(request: Any, is_final: bool) -> Any:
    outputs = [
        {"name": "text_output", "datatype": "BYTES", "shape": [1]},
        {"name": "num_output_tokens", "datatype": "UINT32", "shape": [1]},
    ]
    raw = [struct.pack("<I2s", 2, b"Hi"), struct.pack("<I", 2)]
    flags = {"triton_final_response": {"bool_param": is_final}}
    return triton.ModelInferResponse(
        model_name=request.model_name, id=request.id, outputs=outputs, raw_output_contents=raw, parameters=flags
    )


def triton_stream(requests: Iterator[bytes], _context: grpc.ServicerContext) -> Iterator[Any]:
    for request in map(triton.ModelInferRequest.FromString, requests):
        if request.model_name == "dynamo":
            yield from dynamo_replies(request)
            continue
        if request.id == "bad":
            yield triton.ModelStreamInferResponse(error_message="refused", infer_response={"id": request.id})
            continue
        for step in range(3):
            time.sleep(GAP)
            yield triton.ModelStreamInferResponse(infer_response=triton_reply(request, step == 2))


def start_server(address: str, compression: grpc.Compression) -> grpc.Server:
    def encode(message: Any) -> bytes:
        return bytes(message.SerializeToString())

    def streaming(handler: Handler) -> grpc.RpcMethodHandler:
        return grpc.unary_stream_rpc_method_handler(handler, response_serializer=encode)

    def infer(request: bytes, _context: grpc.ServicerContext) -> bytes:
        return encode(triton_reply(triton.ModelInferRequest.FromString(request), True))

    def join(requests: Iterator[bytes], _context: grpc.ServicerContext) -> bytes:
        return b"".join(requests)

    services = {
        "ppl.llm.proto.LLMService": {"Generation": streaming(ppl_server)},
        "vllm.grpc.engine.VllmEngine": {"Generate": streaming(vllm_server)},
        "sglang.grpc.scheduler.SglangScheduler": {"Generate": streaming(sglang_server)},
        "trtllm.TrtllmService": {"Generate": streaming(trtllm_server)},
        "inference.GRPCInferenceService": {
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(triton_stream, response_serializer=encode),
            "ModelInfer": grpc.unary_unary_rpc_method_handler(infer),
        },
        "other.Service": {"Join": grpc.stream_unary_rpc_method_handler(join)},
    }
    server = grpc.server(
        ThreadPoolExecutor(4),
        [grpc.method_handlers_generic_handler(*item) for item in services.items()],
        compression=compression,
    )
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    reflection.enable_server_reflection([health.SERVICE_NAME], server)
    server.add_insecure_port(address)
    server.start()
    return server


def everything_seen(address: str, compression: grpc.Compression) -> list[object]:
    """Makes every kind of call, and returns all that the client saw."""
    limits = {0: 3, 7: 5, 9: 0}
    batch = [
        {"id": number, "prompt": "Hi " * 99, "stopping_parameters": {"max_new_tokens": limit}}
        for number, limit in limits.items()
    ]
    two: Json = {"sampling_params": {"n": 2}, "stream": True}
    seen: list[object] = []
    with grpc.insecure_channel(address, compression=compression) as channel:
        for path, request in [
            ("/ppl.llm.proto.LLMService/Generation", ppl.BatchedRequest(req=batch)),
            ("/vllm.grpc.engine.VllmEngine/Generate", vllm.GenerateRequest(request_id="v", text="Hi", **two)),
            (
                "/sglang.grpc.scheduler.SglangScheduler/Generate",
                sglang.GenerateRequest(request_id="s", tokenized={"input_ids": [1]}, **two),
            ),
            (
                "/trtllm.TrtllmService/Generate",
                trtllm.GenerateRequest(request_id="t", sampling_config={"num_return_sequences": 2}, streaming=True),
            ),
        ]:
            call = channel.unary_stream(path)(request.SerializeToString())
            seen += [list(call), call.initial_metadata(), call.trailing_metadata(), call.code()]
        seen.append(channel.stream_unary("/other.Service/Join")(iter([b"a", b"b"])))
        missing = channel.unary_unary("/other.Service/Missing").future(b"")
        seen += [missing.code(), missing.details()]
        seen.append(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()))
        listing = reflection_pb2.ServerReflectionRequest(list_services="")
        seen.append(list(reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([listing]))))
    return seen + triton_seen(address)


def triton_seen(address: str) -> list[object]:
    inputs = [InferInput("text_input", [1], "BYTES"), InferInput("stream", [1], "BOOL")]
    inputs[0].set_data_from_numpy(numpy.array([b"Hi"], dtype=object))
    inputs[1].set_data_from_numpy(numpy.array([True]))
    seen: list[object] = []
    with InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: seen.append(str(error) if error else result.get_response()))
        for name in ("a", "bad", "b"):
            client.async_stream_infer("llm", inputs, request_id=name, enable_empty_final_response=True)
        for name in ("lost", "d"):
            client.async_stream_infer("dynamo", inputs, request_id=name)
        client.stop_stream()
        seen.append(client.infer("llm", inputs[:1], request_id="unary").get_response())
    return seen


def check_records(sidecar: Sidecar) -> None:
    expected = {
        ("ppl", "0"): ("ok", [3]),
        ("ppl", "7"): ("ok", [5]),
        ("ppl", "9"): ("upstream_error", []),
        ("vllm_grpc", "v"): ("ok", [4, 4]),
        ("sglang_grpc", "s"): ("ok", [4, 4]),
        ("trtllm_grpc", "t"): ("ok", [4, 4]),
        ("triton_grpc", "lost"): ("upstream_error", []),
        ("triton_grpc", "d"): ("ok", [3]),
        ("triton_grpc", "a"): ("ok", [6]),
        ("triton_grpc", "bad"): ("upstream_error", []),
        ("triton_grpc", "b"): ("ok", [6]),
        ("triton_grpc", "unary"): ("ok", [2]),
    }
    for record in sidecar.take(len(expected)):
        key, sequences = (record["protocol"], record["request_id"]), record["sequences"]
        found = (record["outcome"], [sequence["output_tokens"] for sequence in sequences])
        # On a busy machine a TTFT may be withheld, and its bounds still hold.
        timed = all(sequence["bounds_ms"]["ttft"][1] >= GAP * 1e3 for sequence in sequences if key[1] != "unary")
        check(
            found == expected.pop(key) and timed and record["unmeasured"] is None, f"{key} has its own record: {found}"
        )


def main() -> None:
    for compression in (grpc.Compression.NoCompression, grpc.Compression.Gzip, grpc.Compression.Deflate):
        upstream = free_address()
        server = start_server(upstream, compression)
        with tokenclock("serve", "--upstream", upstream) as sidecar:
            direct = everything_seen(upstream, compression)
            check(
                everything_seen(sidecar.address, compression) == direct,
                f"the client sees no difference ({compression.name})",
            )
            check_records(sidecar)
        server.stop(0)


if __name__ == "__main__":
    main()
