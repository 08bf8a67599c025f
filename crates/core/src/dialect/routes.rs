//! Which paths carry generations, and in which dialect.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use http::Method;

use super::decoder::{Dialect, RequestFormat};
use super::{
    anthropic, invocations, llamacpp, ollama, opea, openai, pooling, ppl, responses, sglang,
    sglang_runtime, sglang_service, smg, speech, tgi, tgis, transcription, triton, trtllm,
    vllm_inference, vllm_tokens,
};

/// Each matches at the end of a path, so under any prefix. `*` is one segment. The first wins.
static ROUTES: &[(&str, &Dialect)] = &[
    ("/chat/completions", &openai::CHAT),
    ("/chat/completions/batch", &openai::CHAT_BATCH),
    ("/completions", &openai::COMPLETIONS),
    ("/api/embeddings", &ollama::EMBED),
    ("/api/embed", &ollama::EMBED),
    ("/embeddings", &openai::EMBEDDINGS),
    ("/responses", &responses::RESPONSES),
    ("/v1/messages", &anthropic::MESSAGES),
    ("/api/chat", &ollama::CHAT),
    ("/api/generate", &ollama::GENERATE),
    ("/completion", &llamacpp::COMPLETION),
    ("/v2/models/*/generate", &triton::GENERATE),
    ("/v2/models/*/generate_stream", &triton::GENERATE),
    ("/v2/models/*/versions/*/generate", &triton::GENERATE),
    ("/v2/models/*/versions/*/generate_stream", &triton::GENERATE),
    ("/inference/v1/generate", &vllm_tokens::TOKENS),
    ("/generate", &tgi::TGI),
    ("/generate_stream", &tgi::TGI),
    ("/invocations", &invocations::INVOCATIONS),
    ("/rerank", &pooling::RERANK),
    ("/reranking", &pooling::RERANK),
    ("/score", &pooling::SCORE),
    ("/classify", &pooling::CLASSIFY),
    ("/pooling", &pooling::POOLING),
    ("/audio/transcriptions", &transcription::TRANSCRIPTION),
    ("/audio/translations", &transcription::TRANSCRIPTION),
    ("/audio/speech", &speech::SPEECH),
    ("/v1/chatqna", &opea::OPEA),
    ("/v1/codegen", &opea::OPEA),
    ("/v1/codetrans", &opea::OPEA),
    ("/v1/docsum", &opea::OPEA),
    ("/v1/faqgen", &opea::OPEA),
    ("/v1/translation", &opea::OPEA),
    ("/v1/searchqna", &opea::OPEA),
    ("/v1/audioqna", &opea::OPEA),
    ("/v1/visualqna", &opea::OPEA),
    ("/v1/videoqna", &opea::OPEA),
    ("/v1/multimodalqna", &opea::OPEA),
    ("/v1/graphrag", &opea::OPEA),
    ("/v1/hybridrag", &opea::OPEA),
    ("/ppl.llm.proto.LLMService/Generation", &ppl::PPL),
    ("/inference.GRPCInferenceService/ModelStreamInfer", &triton::STREAM_INFER),
    ("/inference.GRPCInferenceService/ModelInfer", &triton::INFER),
    ("/vllm.grpc.engine.VllmEngine/Generate", &smg::VLLM),
    ("/sglang.grpc.scheduler.SglangScheduler/Generate", &smg::SGLANG),
    ("/vllm.Inference/Generate", &vllm_inference::INFERENCE),
    ("/vllm.Inference/GenerateStream", &vllm_inference::INFERENCE),
    ("/sglang.api.v1.SglangService/Generate", &sglang_service::SERVICE),
    ("/sglang.runtime.v1.SglangService/Generate", &sglang_runtime::GENERATE),
    ("/sglang.runtime.v1.SglangService/TextGenerate", &sglang_runtime::GENERATE),
    ("/sglang.runtime.v1.SglangService/Complete", &sglang_runtime::COMPLETE),
    ("/sglang.runtime.v1.SglangService/ChatComplete", &sglang_runtime::CHAT),
    ("/trtllm.TrtllmService/Generate", &trtllm::TRTLLM),
    ("/fmaas.GenerationService/GenerateStream", &tgis::TGIS),
    ("/fmaas.GenerationService/Generate", &tgis::TGIS),
];

fn dialects() -> impl Iterator<Item = &'static Dialect> {
    // SGLang has no route of its own: TGI's decoder hands its requests over.
    ROUTES.iter().map(|(_, dialect)| *dialect).chain([&sglang::SGLANG])
}

pub fn by_name(name: &str) -> Option<&'static Dialect> {
    dialects().find(|dialect| dialect.name == name)
}

pub fn names() -> Vec<&'static str> {
    let mut names: Vec<_> = dialects().map(|dialect| dialect.name).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// The built-in routes, after those that the operator configured.
#[derive(Debug, Default)]
pub struct Routes {
    /// No dialect means that the path is not measured.
    configured: Vec<(String, Option<&'static Dialect>)>,
}

impl Routes {
    /// The name that takes a path out of measuring.
    pub const NONE: &str = "none";

    pub fn new(table: &BTreeMap<String, String>) -> Result<Self> {
        let mut configured = Vec::new();
        for (path, name) in table {
            ensure!(path.starts_with('/'), "routes: the path {path:?} must start with a slash");
            ensure!(
                name == Self::NONE || by_name(name).is_some(),
                "routes: {name:?} is not a protocol; choose from {}, or {}",
                names().join(", "),
                Self::NONE,
            );
            configured.push((path.clone(), by_name(name)));
        }
        configured.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
        Ok(Self { configured })
    }

    /// Whether the operator has said that the path is not to be measured.
    pub fn leaves_out(&self, path: &str) -> bool {
        self.configured
            .iter()
            .find(|(pattern, _)| ends_with(path, pattern))
            .is_some_and(|(_, dialect)| dialect.is_none())
    }

    pub fn find(&self, method: &Method, path: &str, is_grpc: bool) -> Option<&'static Dialect> {
        let configured = self.configured.iter().map(|(pattern, dialect)| (&**pattern, *dialect));
        let built_in = ROUTES.iter().map(|(pattern, dialect)| (*pattern, Some(*dialect)));
        // TGI also generates at the root, which must not match under a prefix.
        let root = (path == "/").then_some(("/", Some(&tgi::TGI)));
        let mut routes = configured.chain(built_in).chain(root);
        let dialect = routes.find(|(pattern, _)| ends_with(path, pattern))?.1?;
        let is_sglang_put = method == Method::PUT && path.ends_with("/generate");
        let fits = matches!(dialect.format, RequestFormat::Grpc) == is_grpc;
        (fits && (method == Method::POST || is_sglang_put)).then_some(dialect)
    }
}

fn ends_with(path: &str, pattern: &str) -> bool {
    let mut segments = path.rsplit('/').filter(|segment| !segment.is_empty());
    let mut wanted = pattern.rsplit('/').filter(|segment| !segment.is_empty()).peekable();
    if wanted.peek().is_none() {
        return segments.next().is_none();
    }
    wanted.all(|wanted| segments.next().is_some_and(|found| wanted == "*" || wanted == found))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protocol(routes: &Routes, method: Method, path: &str) -> Option<&'static str> {
        routes.find(&method, path, false).map(|dialect| dialect.name)
    }

    #[test]
    fn routes_match_under_any_prefix() {
        for (path, expected) in [
            ("/v1/chat/completions", "openai_chat"),
            ("/team-a/openai/deployments/gpt/chat/completions/", "openai_chat"),
            ("/x/v1/completions", "openai_completions"),
            ("/ollama/api/generate", "ollama_generate"),
            ("/v2/models/m/versions/1/generate", "triton_generate"),
            ("/llm/generate", "tgi"),
            ("/", "tgi"),
        ] {
            assert_eq!(protocol(&Routes::default(), Method::POST, path), Some(expected), "{path}");
        }
    }

    #[test]
    fn other_traffic_has_no_dialect() {
        for (method, path) in [
            (Method::GET, "/v1/chat/completions"),
            (Method::OPTIONS, "/v1/chat/completions"),
            (Method::POST, "/v1/messages/count_tokens"),
            (Method::POST, "/v1/threads/t1/messages"),
            (Method::POST, "/v1/responses/r1/cancel"),
            (Method::POST, "/v1/autocompletions"),
            (Method::POST, "/api/pull"),
            (Method::POST, "/ppl.llm.proto.LLMService/Generation"),
        ] {
            assert_eq!(protocol(&Routes::default(), method, path), None, "{path}");
        }
    }

    #[test]
    fn a_route_to_no_protocol_is_refused_with_the_choices() {
        let error = Routes::new(&[("/ask".into(), "gemini".into())].into()).unwrap_err();
        assert!(error.to_string().contains("is not a protocol; choose from anthropic"), "{error}");
    }

    #[test]
    fn configured_routes_come_first() {
        let table = [("/ask", "sglang"), ("/slow/v1/completions", Routes::NONE)];
        let routes =
            Routes::new(&table.map(|(path, name)| (path.into(), name.into())).into()).unwrap();
        assert_eq!(protocol(&routes, Method::POST, "/a/ask"), Some("sglang"));
        assert_eq!(protocol(&routes, Method::POST, "/slow/v1/completions"), None);
        assert_eq!(protocol(&routes, Method::POST, "/v1/completions"), Some("openai_completions"));
    }
}
