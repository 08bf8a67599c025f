//! Replies recorded from real servers, which each file names. The model is SmolLM2-135M-Instruct.

use std::collections::BTreeMap;

use record::{Outcome, TokenSource};
use serde::Deserialize;
use serde_json::json;
use tokenclock_core::meter::Ending;

use crate::engine_captures;
use crate::rig::{Found, Setup, at};
use crate::wire::frame;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/captures");

#[derive(Deserialize)]
pub struct Capture {
    pub request: Asked,
    status: u16,
    grpc_status: Option<u32>,
    headers: BTreeMap<String, String>,
    pub chunks: Vec<Chunk>,
}

#[derive(Deserialize)]
pub struct Asked {
    method: String,
    pub path: String,
    pub body: Option<String>,
    #[serde(default)]
    messages_hex: Vec<String>,
}

#[derive(Deserialize)]
pub struct Chunk {
    pub t_ms: f64,
    #[serde(default)]
    pub text: String,
    hex: Option<String>,
}

/// A gRPC message, with the prefix that captures leave out.
fn framed(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    frame(0, &(0..hex.len()).step_by(2).map(byte).collect::<Vec<_>>())
}

impl Capture {
    pub fn load(name: &str) -> Self {
        serde_json::from_slice(&std::fs::read(format!("{FOLDER}/{name}.json")).unwrap()).unwrap()
    }

    /// Replays both bodies, cut at each offset for which `is_cut` holds.
    pub fn replay(&self, is_cut: impl FnMut(usize) -> bool) -> Found {
        self.replay_on(Setup::with_tokenizer(), is_cut)
    }

    pub fn without_tokenizer(&self) -> Found {
        self.replay_on(Setup::default(), |_| false)
    }

    fn replay_on(&self, mut setup: Setup, mut is_cut: impl FnMut(usize) -> bool) -> Found {
        let mut pieces = |bytes: &[u8]| -> Vec<Vec<u8>> {
            let mut ends: Vec<_> = (1..bytes.len()).filter(|offset| is_cut(*offset)).collect();
            ends.push(bytes.len());
            let starts = [0].into_iter().chain(ends.iter().copied());
            starts.zip(&ends).map(|(start, end)| bytes[start..*end].to_vec()).collect()
        };
        let mut request = Vec::new();
        let mut headers: Vec<_> = self.headers.iter().map(|(k, v)| (&**k, &**v)).collect();
        if self.is_grpc() {
            setup.headers.push(("content-type", "application/grpc"));
            headers = setup.headers.clone();
            request.extend(self.request.messages_hex.iter().flat_map(|hex| framed(hex)));
        }
        request.extend(self.request.body.iter().flat_map(|body| body.bytes()));
        let mut rig = setup.open(&self.request.method, &self.request.path);
        for piece in pieces(&request) {
            rig.observer.request_data(&piece, at(0));
        }
        rig.observer.request_end();
        rig.head(self.status, &headers);
        for chunk in &self.chunks {
            let bytes = chunk.hex.as_deref().map_or_else(|| chunk.text.clone().into(), framed);
            pieces(&bytes).iter().for_each(|piece| _ = rig.bytes(chunk.t_ms, piece));
        }
        match self.grpc_status {
            // The recording client's own word for having left.
            Some(1) => rig.stop(3000, Ending::ClientLeft),
            status => rig.end_call(status.unwrap_or(0)),
        }
    }

    pub fn is_grpc(&self) -> bool {
        self.grpc_status.is_some()
    }

    pub fn whole(&self) -> Found {
        self.replay(|_| false)
    }
}

/// Name, protocol, input and output tokens as the server stated them, and each sequence's chunks
/// and first arrival. The figures were read from the files by a separate script.
type Success = (&'static str, &'static str, Option<u32>, Option<u32>, &'static [(u64, f64)]);

#[rustfmt::skip]
const SUCCESSES: &[Success] = &[
    ("llamacpp-bad-model-accepted", "openai_chat", Some(31), Some(4), &[(4, 130.02)]),
    ("llamacpp-chat-nonstream", "openai_chat", Some(35), Some(12), &[]),
    ("llamacpp-chat-stream", "openai_chat", Some(36), Some(12), &[(12, 370.06)]),
    ("llamacpp-chat-stream-logprobs", "openai_chat", Some(33), Some(5), &[(5, 221.1)]),
    ("llamacpp-chat-stream-n2", "openai_chat", Some(34), Some(12), &[(6, 196.45), (6, 196.08)]),
    ("llamacpp-chat-stream-progress", "openai_chat", Some(35), Some(5), &[(5, 201.11)]),
    ("llamacpp-chat-stream-reasoning", "openai_chat", Some(19), Some(18), &[(14, 348.98)]),
    ("llamacpp-chat-stream-tool-call", "openai_chat", Some(140), Some(29), &[(8, 1385.6)]),
    ("llamacpp-chat-stream-usage", "openai_chat", Some(37), Some(24), &[(24, 281.09)]),
    ("llamacpp-completions-nonstream", "openai_completions", Some(3), Some(10), &[]),
    ("llamacpp-completions-stream", "openai_completions", Some(4), Some(10), &[(10, 105.16)]),
    ("llamacpp-completions-stream-multibyte", "openai_completions", Some(32), Some(20), &[(10, 220.75)]),
    ("llamacpp-completions-stream-prompt-array", "openai_completions", Some(7), Some(10), &[(5, 104.35), (5, 104.35)]),
    ("llamacpp-embeddings", "openai_embeddings", Some(2), None, &[]),
    ("llamacpp-messages-nonstream", "anthropic_messages", Some(35), Some(10), &[]),
    ("llamacpp-messages-stream", "anthropic_messages", Some(35), Some(10), &[(10, 220.52)]),
    ("llamacpp-native-completion-nonstream", "llamacpp", Some(2), Some(8), &[]),
    ("llamacpp-native-completion-stream", "llamacpp", Some(2), Some(10), &[(10, 71.95)]),
    ("llamacpp-responses-nonstream", "openai_responses", Some(35), Some(10), &[]),
    ("llamacpp-responses-stream", "openai_responses", Some(35), Some(10), &[(10, 290.09)]),
    ("ollama-api-chat-nonstream", "ollama_chat", Some(14), Some(10), &[]),
    ("ollama-api-chat-stream", "ollama_chat", Some(15), Some(12), &[(12, 171.0)]),
    ("ollama-api-chat-stream-cold-load", "ollama_chat", Some(14), Some(8), &[(8, 924.78)]),
    ("ollama-api-generate-nonstream", "ollama_generate", Some(14), Some(10), &[]),
    ("ollama-api-generate-overflow-truncated", "ollama_generate", Some(256), Some(4), &[(4, 2710.94)]),
    ("ollama-api-generate-stream", "ollama_generate", Some(16), Some(24), &[(24, 158.7)]),
    ("ollama-api-generate-stream-raw-multibyte", "ollama_generate", Some(32), Some(20), &[(18, 406.1)]),
    ("ollama-chat-nonstream", "openai_chat", Some(14), Some(12), &[]),
    ("ollama-chat-stream", "openai_chat", None, None, &[(12, 165.66)]),
    ("ollama-chat-stream-logprobs", "openai_chat", Some(12), Some(5), &[(5, 163.27)]),
    ("ollama-chat-stream-n2", "openai_chat", Some(13), Some(6), &[(6, 185.48)]),
    ("ollama-chat-stream-tool-call", "openai_chat", Some(27), Some(27), &[(1, 1126.0)]),
    ("ollama-chat-stream-tools-text-held-back", "openai_chat", Some(134), Some(15), &[(1, 1178.16)]),
    ("ollama-chat-stream-usage", "openai_chat", Some(16), Some(24), &[(24, 206.15)]),
    ("ollama-completions-nonstream", "openai_completions", Some(12), Some(10), &[]),
    ("ollama-completions-stream", "openai_completions", Some(13), Some(10), &[(10, 182.32)]),
    ("ollama-embeddings", "openai_embeddings", Some(2), None, &[]),
    ("ollama-messages-nonstream", "anthropic_messages", Some(14), Some(10), &[]),
    ("ollama-messages-stream", "anthropic_messages", Some(14), Some(10), &[(10, 129.04)]),
    ("ollama-responses-nonstream", "openai_responses", Some(14), Some(10), &[]),
    ("ollama-responses-stream", "openai_responses", Some(14), Some(10), &[(10, 168.05)]),
];

const FAILURES: &[(&str, &str)] = &[
    ("llamacpp-error-context-overflow", "rejected"),
    ("llamacpp-error-malformed-json", "upstream_error"),
    ("ollama-completions-stream-prompt-array", "rejected"),
    ("ollama-error-api-context-overflow", "rejected"),
    ("ollama-error-bad-model", "rejected"),
    ("ollama-error-malformed-json", "rejected"),
];

const OTHER_TRAFFIC: &[&str] = &["llamacpp-models", "ollama-models"];

pub fn names() -> Vec<&'static str> {
    let names = SUCCESSES.iter().map(|row| row.0).chain(FAILURES.iter().map(|row| row.0));
    names.chain(OTHER_TRAFFIC.iter().copied()).chain(engine_captures::names()).collect()
}

#[test]
fn every_capture_has_its_expected_values() {
    assert_eq!(std::fs::read_dir(FOLDER).unwrap().count(), names().len());
    for (name, protocol, input, output, sequences) in SUCCESSES {
        let found = Capture::load(name).whole();
        println!("{name}");
        found.assert(json!({"protocol": protocol, "outcome": "ok", "unmeasured": null, "usage_partial": false}));
        let record = found.record();
        let usage = record.usage.unwrap_or_default();
        assert_eq!((usage.input_tokens, usage.output_tokens), (*input, *output));
        let timed: Vec<_> =
            record.sequences.iter().filter_map(|s| Some((s.chunks, s.ttft_ms?))).collect();
        assert_eq!((&*timed, record.stream), (*sequences, !sequences.is_empty()));
        if let Some(output) = output.filter(|_| record.sequences_requested == 1) {
            let sequence = &record.sequences[0];
            assert_eq!(
                (sequence.output_tokens, sequence.token_source),
                (Some(output.into()), Some(TokenSource::Server))
            );
        }
    }
    for (name, outcome) in FAILURES {
        Capture::load(name)
            .whole()
            .assert(json!({"outcome": outcome, "unmeasured": null, "sequences": []}));
    }
    for name in OTHER_TRAFFIC {
        assert_eq!(
            Capture::load(name).whole(),
            Found { other_traffic: vec![Outcome::Ok], ..Found::default() }
        );
    }
}

#[test]
fn a_cut_at_any_byte_changes_nothing() {
    // Each run cuts at every offset of one residue, so that between them they cut at all offsets.
    const STRIDE: usize = 101;
    for name in names() {
        let capture = Capture::load(name);
        let whole = capture.whole();
        assert_eq!(capture.replay(|_| true), whole, "{name}, byte by byte");
        for residue in 0..STRIDE {
            assert_eq!(
                capture.replay(|offset| offset % STRIDE == residue),
                whole,
                "{name}, {residue}"
            );
        }
    }
}

#[test]
fn llama_cpps_usage_events_belong_to_one_choice_each() {
    for (name, tokens) in
        [("llamacpp-chat-stream-n2", 6), ("llamacpp-completions-stream-prompt-array", 5)]
    {
        let sequence = json!({"output_tokens": tokens, "token_source": "server"});
        Capture::load(name).whole().assert(json!({"sequences": [sequence, sequence]}));
    }
}

#[test]
fn ollamas_total_is_not_given_to_the_one_choice_of_two_that_it_made() {
    let expected = json!({"sequences_requested": 2, "sequences": [{"token_source": "tokenizer"}]});
    Capture::load("ollama-chat-stream-n2").whole().assert(expected);
}

#[test]
fn time_per_output_token_uses_the_servers_count() {
    let capture = Capture::load("llamacpp-completions-stream-multibyte");
    let tpot = (capture.chunks[9].t_ms - capture.chunks[0].t_ms) / 19.0;
    assert!((capture.whole().record().sequences[0].tpot_ms.unwrap() - tpot).abs() < 0.001);
    Capture::load("ollama-chat-stream-tool-call")
        .whole()
        .assert(json!({"sequences": [{"tpot_ms": null}]}));
}
