//! The simulator's OpenAI chat and completions routes.

use std::convert::Infallible;
use std::hash::BuildHasher;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::Incoming;
use rustc_hash::FxBuildHasher;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::body::Body;

use super::engine::{Emitted, Engine, Fault, Plan, ToolWish, Wish};
use tokenclock_core::scheduler::Block;

pub const LARGEST_BODY: usize = 64 << 20;
const BLOCK_TOKENS: usize = 64;
const MOST_CHOICES: u32 = 128;
const MOST_TOKENS: u32 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    model: Option<String>,
    stream: Option<bool>,
    stream_options: Value,
    n: Option<u32>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    messages: Vec<Value>,
    prompt: Value,
    ignore_eos: Value,
    tools: Value,
    tool_choice: Value,
}

impl Asked {
    fn tool_wish(&self) -> ToolWish {
        match &self.tool_choice {
            _ if self.tools.get(0).is_none() || self.tool_choice == "none" => ToolWish::Never,
            choice if choice == "required" || choice.is_object() => ToolWish::Always,
            _ => ToolWish::Maybe,
        }
    }
}

pub async fn answer(engine: &Engine, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let is_chat = match head.uri.path() {
        "/v1/chat/completions" => true,
        "/v1/completions" => false,
        "/health" => return whole(StatusCode::OK, &json!({"status": "ok"})),
        "/v1/models" => {
            return whole(
                StatusCode::OK,
                &json!({"object": "list", "data": [{"id": "simulated", "object": "model"}]}),
            );
        }
        _ => return error(StatusCode::NOT_FOUND, "no such route"),
    };
    let body = Limited::new(body, LARGEST_BODY).collect().await.map(|body| body.to_bytes());
    let asked: Asked = match serde_json::from_slice(&body.unwrap_or_default()) {
        Ok(asked) => asked,
        Err(cause) => return error(StatusCode::BAD_REQUEST, &format!("invalid request: {cause}")),
    };
    let choices = asked.n.unwrap_or(1);
    let limit = asked.max_completion_tokens.or(asked.max_tokens);
    if !(1..=MOST_CHOICES).contains(&choices) || !(1..=MOST_TOKENS).contains(&limit.unwrap_or(1)) {
        return error(StatusCode::BAD_REQUEST, "n or max_tokens is out of range");
    }
    // One token for each word.
    let texts = asked.messages.iter().map(|message| &message["content"]).chain([&asked.prompt]);
    let words: Vec<_> = texts.filter_map(Value::as_str).flat_map(str::split_whitespace).collect();
    let input = words.len();
    let wish = Wish {
        prompt_tokens: input as u64,
        blocks: words.chunks_exact(BLOCK_TOKENS).scan(0, next_block).collect(),
        limit,
        ignores_eos: asked.ignore_eos == true,
        tool: asked.tool_wish(),
    };
    let model = asked.model.unwrap_or_else(|| "simulated".into());
    let plan = engine.plan(&head.headers, wish);
    if plan.fault == Some(Fault::Refuse) {
        return error(StatusCode::INTERNAL_SERVER_ERROR, "simulated failure");
    }
    let reply = Reply { is_chat, model, plan, choices, input };
    if asked.stream == Some(true) {
        let has_usage = asked.stream_options["include_usage"] == true;
        let keeps_count = has_usage && asked.stream_options["continuous_usage_stats"] == true;
        reply.streamed(engine, has_usage, keeps_count)
    } else {
        reply.unary(engine).await
    }
}

fn next_block(key: &mut u64, words: &[&str]) -> Option<Block> {
    *key = FxBuildHasher.hash_one((*key, words));
    Some(Block { key: *key, tokens: BLOCK_TOKENS as u32 })
}

pub struct Reply {
    pub is_chat: bool,
    model: String,
    pub plan: Plan,
    choices: u32,
    input: usize,
}

impl Reply {
    fn steps(
        &self,
        engine: &Engine,
    ) -> impl stream::Stream<Item = (u32, Emitted)> + Send + Unpin + use<> {
        let choice =
            |index| engine.generate(&self.plan, index).map(move |step| (index, step)).boxed();
        stream::select_all((0..self.choices).map(choice))
    }

    fn object(&self, is_chunk: bool, choices: Vec<Value>, output: Option<u32>) -> Value {
        let object = match (self.is_chat, is_chunk) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let usage = output.map(|output| {
            let output = output as usize;
            json!({"prompt_tokens": self.input, "completion_tokens": output, "total_tokens": self.input + output})
        });
        let id = format!("sim-{}", self.plan.number);
        json!({"id": id, "object": object, "created": 0, "model": self.model, "choices": choices, "usage": usage})
    }

    fn billed(&self) -> u32 {
        self.plan.tokens.saturating_mul(self.choices)
    }

    /// Like vLLM, it opens each chat choice with a role frame, and ends a failure with `[DONE]`.
    fn streamed(self, engine: &Engine, has_usage: bool, keeps_count: bool) -> Response<Body> {
        let event = |data: Value| format!("data: {data}\n\n");
        let role = |index| event(self.object(true, vec![self.opening(index)], None));
        let opening: Vec<_> = (0..self.choices).filter(|_| self.is_chat).map(role).collect();
        let has_usage = has_usage && self.plan.fault != Some(Fault::Fail);
        let usage = has_usage.then(|| event(self.object(true, Vec::new(), Some(self.billed()))));
        let closing = usage.into_iter().chain(["data: [DONE]\n\n".to_owned()]);
        let tokens = self.steps(engine).filter_map(move |(index, step)| {
            let data = match step {
                Emitted::Token { position, text, is_last } => {
                    self.text(position, text).map(|text| {
                        let choice = self.chunk(index, position, &text, is_last);
                        self.object(true, vec![choice], keeps_count.then_some(position + 1))
                    })
                }
                Emitted::Failed => {
                    Some(json!({"error": {"message": "simulated failure", "code": 500}}))
                }
            };
            std::future::ready(data.map(event))
        });
        let events = stream::iter(opening).chain(tokens).chain(stream::iter(closing));
        let frames = events.map(|event| Ok::<_, Infallible>(Frame::data(Bytes::from(event))));
        respond(StatusCode::OK, "text/event-stream", Body::new(StreamBody::new(frames)))
    }

    async fn unary(self, engine: &Engine) -> Response<Body> {
        let mut texts = vec![String::new(); self.choices as usize];
        let mut steps = self.steps(engine);
        while let Some((index, step)) = steps.next().await {
            match step {
                Emitted::Token { position, text, .. } => {
                    texts[index as usize].extend(self.text(position, text))
                }
                Emitted::Failed => {
                    return error(StatusCode::INTERNAL_SERVER_ERROR, "simulated failure");
                }
            }
        }
        let choices = (0..).zip(&texts).map(|(index, text)| self.whole(index, text));
        whole(StatusCode::OK, &self.object(false, choices.collect(), Some(self.billed())))
    }
}

fn error(status: StatusCode, message: &str) -> Response<Body> {
    whole(status, &json!({"error": {"message": message, "code": status.as_u16()}}))
}

fn whole(status: StatusCode, json: &Value) -> Response<Body> {
    respond(status, "application/json", Body::new(Full::new(Bytes::from(json.to_string()))))
}

fn respond(status: StatusCode, content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
