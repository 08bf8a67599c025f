//! A prompt on its way to the tokenizer.

use serde_json::Value;

use crate::framing::Held;

const TEXT_MEMBERS: [&str; 7] =
    ["content", "text", "thinking", "tool_calls", "function", "arguments", "output"];

#[derive(Debug)]
pub enum Prompt {
    /// An object of the request's prompt members, still unparsed.
    Json(Held),
    Texts(Vec<Vec<u8>>),
}

impl Prompt {
    /// Whether a member inside a prompt can hold its text.
    pub fn reads_member(name: &[u8]) -> bool {
        TEXT_MEMBERS.iter().any(|member| member.as_bytes() == name)
    }

    pub(super) fn of_text(text: &[u8]) -> Option<Self> {
        (!text.is_empty()).then(|| Self::Texts(vec![text.into()]))
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Json(json) => json.len(),
            Self::Texts(texts) => texts.iter().map(Vec::len).sum(),
        }
    }

    /// What the user wrote, without roles or a chat template. `None` if there is no text.
    pub fn texts(&self) -> Option<Vec<String>> {
        let mut texts = Vec::new();
        match self {
            Self::Json(json) => {
                let members: Value = serde_json::from_str(&super::json::utf8(json)).ok()?;
                members.as_object()?.values().for_each(|value| collect(value, &mut texts));
            }
            Self::Texts(plain) => {
                texts.extend(plain.iter().map(|text| String::from_utf8_lossy(text).into_owned()));
            }
        }
        Some(texts).filter(|texts| !texts.is_empty())
    }
}

/// Recursion is bounded by serde_json's own nesting limit.
fn collect(value: &Value, texts: &mut Vec<String>) {
    match value {
        Value::String(text) => texts.push(text.clone()),
        Value::Array(items) => items.iter().for_each(|item| collect(item, texts)),
        Value::Object(members) => {
            for member in TEXT_MEMBERS.iter().filter_map(|name| members.get(*name)) {
                collect(member, texts);
            }
        }
        _ => {}
    }
}
