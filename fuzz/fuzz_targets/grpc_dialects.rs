//! Two bytes choose the route and the cuts. Before each message is a byte with its direction and length.

#![no_main]

const PATHS: [&str; 11] = [
    "/ppl.llm.proto.LLMService/Generation",
    "/inference.GRPCInferenceService/ModelStreamInfer",
    "/inference.GRPCInferenceService/ModelInfer",
    "/vllm.grpc.engine.VllmEngine/Generate",
    "/sglang.grpc.scheduler.SglangScheduler/Generate",
    "/fmaas.GenerationService/GenerateStream",
    "/fmaas.GenerationService/Generate",
    "/vllm.Inference/Generate",
    "/vllm.Inference/GenerateStream",
    "/sglang.api.v1.SglangService/Generate",
    "/trtllm.TrtllmService/Generate",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [route, size, rest @ ..] = data else { return };
    let (mut rest, mut parts) = (rest, Vec::new());
    while let Some(prefix) = rest.split_off_first()
        && let Some(message) = rest.split_off(..usize::from(prefix % 128))
    {
        parts.push((*prefix >= 128, [&[0, 0, 0, 0, prefix % 128], message].concat()));
    }
    tokenclock_fuzz::exchange(
        PATHS[usize::from(*route) % PATHS.len()],
        "application/grpc",
        &parts,
        *size,
    );
});
