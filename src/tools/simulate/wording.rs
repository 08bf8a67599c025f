//! How a simulated token shows in an OpenAI choice.

use serde_json::{Value, json};

use super::openai::Reply;

/// A tool call opens with so many tokens of markup, which are billed and never sent. Its name comes with the last of them.
const CALL_MARKUP: u32 = 12;

impl Reply {
    fn is_call(&self) -> bool {
        self.is_chat && self.plan.calls_tool
    }

    fn name_position(&self) -> u32 {
        CALL_MARKUP.min(self.plan.tokens / 2).saturating_sub(1)
    }

    pub fn opening(&self, index: u32) -> Value {
        self.choice(index, "delta", said(""), false)
    }

    /// The token's part of a text, or of a call's arguments. `None` while it is held back.
    pub fn text(&self, position: u32, word: &str) -> Option<String> {
        if !self.is_call() {
            return Some(word.into());
        }
        match position.checked_sub(self.name_position())? {
            _ if word.is_empty() => Some(String::new()),
            0 => Some(r#"{"text":""#.into()),
            _ if self.plan.ends_on_eos && position + 2 == self.plan.tokens => Some(r#""}"#.into()),
            _ => Some(word.into()),
        }
    }

    pub fn chunk(&self, index: u32, position: u32, text: &str, is_last: bool) -> Value {
        let delta = match self.is_call() {
            false => said(text),
            true if text.is_empty() => json!({}),
            true if position == self.name_position() => called(text),
            true => json!({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}),
        };
        self.choice(index, "delta", delta, is_last)
    }

    pub fn whole(&self, index: u32, text: &str) -> Value {
        self.choice(index, "message", if self.is_call() { called(text) } else { said(text) }, true)
    }

    fn choice(&self, index: u32, member: &str, output: Value, is_last: bool) -> Value {
        let reason = is_last.then_some(match (self.plan.ends_on_eos, self.is_call()) {
            (false, _) => "length",
            (true, false) => "stop",
            (true, true) => "tool_calls",
        });
        match self.is_chat {
            true => json!({"index": index, member: output, "finish_reason": reason}),
            false => json!({"index": index, "text": output["content"], "finish_reason": reason}),
        }
    }
}

fn said(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

fn called(arguments: &str) -> Value {
    let function = json!({"name": "simulated", "arguments": arguments});
    let call = json!({"index": 0, "id": "call_0", "type": "function", "function": function});
    json!({"role": "assistant", "tool_calls": [call]})
}
