//! The requests that the load generator and the demo send.

use bytes::{BufMut, Bytes};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, TE};
use http::{HeaderValue, Method, Request, Uri, Version};
use prost::Message;
use serde_json::{Map, Value, json};

use crate::tools::ppl;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Protocol {
    /// ppl.llm.serving's gRPC service
    Ppl,
    /// OpenAI chat completions
    #[value(alias = "openai_chat")]
    Chat,
    /// OpenAI's legacy completions
    #[value(alias = "openai_completions")]
    Completions,
}

impl Protocol {
    /// Where requests go, given the path of the target's URL: empty, a base URL's, or a whole route.
    pub fn path(self, given: &str) -> String {
        let base = given.trim_end_matches("/completions").trim_end_matches("/chat");
        let base = if base.is_empty() { "/v1" } else { base };
        match self {
            Self::Ppl => "/ppl.llm.proto.LLMService/Generation".into(),
            Self::Chat => format!("{base}/chat/completions"),
            Self::Completions => format!("{base}/completions"),
        }
    }
}

/// A greedy generation.
pub struct Generation<'a> {
    pub id: u64,
    pub model: Option<&'a str>,
    pub system: Option<&'a str>,
    pub prompt: &'a str,
    pub limit: u32,
    pub sequences: u32,
    pub stream: bool,
    pub early_stopping: bool,
    /// Members that replace ours, or with null remove them.
    pub extra: Option<&'a Map<String, Value>>,
}

impl Generation<'_> {
    pub fn request(&self, protocol: Protocol, path: Uri) -> Request<Bytes> {
        let (body, content_type) = match protocol {
            Protocol::Ppl => (self.ppl(), "application/grpc"),
            _ => (self.openai(protocol), "application/json"),
        };
        let length = body.len();
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, path);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        if protocol == Protocol::Ppl {
            *request.version_mut() = Version::HTTP_2;
            request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        } else {
            request.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
        request
    }

    /// For protocols that have no roles.
    fn text(&self) -> String {
        self.system.into_iter().chain([self.prompt]).collect::<Vec<_>>().join("\n\n")
    }

    fn openai(&self, protocol: Protocol) -> Bytes {
        let mut body = json!({"max_tokens": self.limit, "temperature": 0, "stream": self.stream});
        match protocol {
            Protocol::Chat => {
                let system = self.system.map(|text| json!({"role": "system", "content": text}));
                let user = json!({"role": "user", "content": self.prompt});
                body["messages"] = system.into_iter().chain([user]).collect();
            }
            _ => body["prompt"] = self.text().into(),
        }
        if let Some(model) = self.model {
            body["model"] = model.into();
        }
        if self.stream {
            body["stream_options"] = json!({"include_usage": true});
        }
        if self.sequences > 1 {
            // vLLM refuses several choices with a temperature of zero. This is greedy too.
            (body["n"], body["temperature"], body["top_p"]) =
                (self.sequences.into(), 1.into(), 1e-6.into());
        }
        if !self.early_stopping {
            body["ignore_eos"] = true.into();
        }
        if let Some((body, extra)) = body.as_object_mut().zip(self.extra) {
            body.extend(extra.clone());
            body.retain(|_, value| !value.is_null());
        }
        body.to_string().into()
    }

    fn ppl(&self) -> Bytes {
        let request = ppl::Request {
            id: self.id,
            prompt: self.text(),
            tokens: None,
            choosing_parameters: Some(ppl::NextTokenChooserParameters {
                do_sample: false,
                temperature: 1.0,
                repetition_penalty: 1.0,
                ..Default::default()
            }),
            stopping_parameters: Some(ppl::StoppingCriteriaParameters {
                max_new_tokens: self.limit,
                stop_tokens: None,
                ignore_eos_token: !self.early_stopping,
            }),
        };
        let message = ppl::BatchedRequest { req: vec![request] }.encode_to_vec();
        let mut framed = vec![0];
        framed.put_u32(message.len().try_into().unwrap_or(u32::MAX));
        framed.extend(message);
        framed.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GENERATION: Generation = Generation {
        id: 7,
        model: Some("m"),
        system: None,
        extra: None,
        prompt: "Hi",
        limit: 9,
        sequences: 1,
        stream: true,
        early_stopping: false,
    };

    #[test]
    fn a_ppl_request_is_one_greedy_generation() {
        let batch = ppl::BatchedRequest::decode(&GENERATION.ppl()[5..]).unwrap();
        let [request] = &*batch.req else { panic!("{batch:?}") };
        let choosing = request.choosing_parameters.unwrap();
        let stopping = request.stopping_parameters.as_ref().unwrap();
        assert_eq!((request.id, &*request.prompt), (7, "Hi"));
        assert_eq!(
            (choosing.do_sample, choosing.temperature, choosing.repetition_penalty),
            (false, 1.0, 1.0)
        );
        assert_eq!((stopping.max_new_tokens, stopping.ignore_eos_token), (9, true));
    }

    #[test]
    fn end_of_sequence_is_ignored_unless_stopping_early() {
        let ignores = |early_stopping| {
            let body = Generation { early_stopping, ..GENERATION }.openai(Protocol::Chat);
            serde_json::from_slice::<serde_json::Value>(&body).unwrap()["ignore_eos"] == true
        };
        assert_eq!((ignores(false), ignores(true)), (true, false));
    }

    #[test]
    fn a_target_may_be_a_server_a_base_url_or_a_route() {
        for given in ["", "/v1", "/v1/chat/completions", "/v1/completions"] {
            assert_eq!(Protocol::Chat.path(given), "/v1/chat/completions");
        }
        assert_eq!(Protocol::Completions.path("/openai/v1"), "/openai/v1/completions");
    }
}
