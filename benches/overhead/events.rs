//! What the HTTP upstream streams. Events have the shape and size of real servers'.

use crate::support::raw::{DONE, SSE_HEAD, chunk};

/// Tokens differ in length, so that no two neighbouring events are the same.
pub const WORDS: [&str; 4] = [" the", " river", ",", " \\\"keeps"];

#[derive(Clone, Copy, PartialEq)]
pub enum Events {
    Chat,
    RunningUsage,
    /// A member that no dialect knows differs each time.
    ChangingField,
    Logprobs,
    Anthropic,
    Responses,
    Ollama,
}

fn chat(delta: &str, logprobs: &str, finish_reason: &str, more: &str) -> String {
    format!(
        "data: {{\"id\":\"chatcmpl-8f2c1e0b7a9d4c35b6e1f0a2d3c4b5a6\",\"object\":\"chat.completion.chunk\",\"created\":1798194346,\
         \"model\":\"meta-llama/Llama-3.1-8B\",\"choices\":[{{\"index\":0,\"delta\":{delta},\"logprobs\":{logprobs},\"finish_reason\":{finish_reason}}}]{more}}}\n\n"
    )
}

fn typed(kind: &str, members: &str) -> String {
    format!("event: {kind}\ndata: {{\"type\":\"{kind}\"{members}}}\n\n")
}

fn ollama(micros: usize, text: &str, end: &str) -> String {
    format!(
        "{{\"model\":\"llama3.1:8b\",\"created_at\":\"2026-01-02T03:04:05.{micros:06}Z\",\"message\":{{\"role\":\"assistant\",\"content\":\"{text}\"}},{end}}}\n"
    )
}

impl Events {
    pub fn path(self) -> &'static str {
        match self {
            Self::Anthropic => "/v1/messages",
            Self::Responses => "/v1/responses",
            Self::Ollama => "/api/chat",
            _ => "/v1/chat/completions",
        }
    }

    pub fn head(self) -> String {
        let media = if self == Self::Ollama { "application/x-ndjson" } else { "text/event-stream" };
        SSE_HEAD.replace("text/event-stream", media)
    }

    /// What comes before the first token.
    pub fn opening(self) -> String {
        let event = match self {
            Self::Ollama => return String::new(),
            Self::Anthropic => {
                typed("message_start", r#","message":{"id":"msg_1","usage":{"input_tokens":400}}"#)
            }
            Self::Responses => {
                typed("response.created", r#","response":{"id":"resp_1","status":"in_progress"}"#)
            }
            _ => chat(r#"{"role":"assistant","content":""}"#, "null", "null", ""),
        };
        chunk(&event)
    }

    pub fn closing(self) -> String {
        let events = match self {
            Self::Ollama => vec![ollama(0, "", r#""done":true,"done_reason":"length""#)],
            Self::Anthropic => vec![
                typed("message_delta", r#","delta":{"stop_reason":"max_tokens"}"#),
                typed("message_stop", ""),
            ],
            Self::Responses => vec![typed(
                "response.completed",
                r#","response":{"id":"resp_1","status":"completed"}"#,
            )],
            _ => vec![chat("{}", "null", "\"length\"", ""), DONE.into()],
        };
        events.iter().map(|event| chunk(event)).collect()
    }

    pub fn token(self, position: usize, padding: usize) -> String {
        let (word, count) = (WORDS[position % WORDS.len()], position + 1);
        let text = format!("{word}{}~", "x".repeat(padding));
        let delta = format!(r#"{{"content":"{text}"}}"#);
        match self {
            Self::Chat => chat(&delta, "null", "null", ""),
            Self::RunningUsage => {
                let total = 400 + count;
                let usage = format!(
                    r#","usage":{{"prompt_tokens":400,"total_tokens":{total},"completion_tokens":{count}}}"#
                );
                chat(&delta, "null", "null", &usage)
            }
            Self::ChangingField => {
                chat(&delta, "null", "null", &format!(r#","elapsed":{count}.5"#))
            }
            Self::Logprobs => {
                let (logprob, bytes) = (-1.0 / count as f64, word.as_bytes());
                let logprobs = format!(
                    r#"{{"content":[{{"token":"{word}","logprob":{logprob},"bytes":{bytes:?},"top_logprobs":[]}}]}}"#
                );
                chat(&delta, &logprobs, "null", "")
            }
            Self::Anthropic => typed(
                "content_block_delta",
                &format!(r#","index":0,"delta":{{"type":"text_delta","text":"{text}"}}"#),
            ),
            Self::Responses => typed(
                "response.output_text.delta",
                &format!(
                    r#","sequence_number":{count},"item_id":"msg_8f2c1e0b7a9d4c35","output_index":0,"content_index":0,"delta":"{text}","logprobs":[]"#
                ),
            ),
            Self::Ollama => ollama(count, &text, r#""done":false"#),
        }
    }
}
