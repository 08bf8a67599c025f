//! Speech from text, as raw audio or in events. Its first audio stands for a first token.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope, segment_after};
use super::fault::Fault;
use super::json::{self, Document, Raw, members};
use super::operation::Operation;
use super::vocabulary::{Fact, Facts};
use crate::dialect::usage::read_usage;
use crate::framing::{Keep, Parsed};
use record::Usage;

pub static SPEECH: Dialect = Dialect {
    name: "openai_speech",
    operation: Operation::Speech,
    format: RequestFormat::Json(|name| match name {
        b"model" | b"stream" | b"stream_format" => Keep::All,
        b"input" => Keep::Aside,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |path| {
        let deployment = segment_after(path, "deployments");
        Box::new(Speech { deployment, opening: Some(Vec::new()) })
    },
};

/// Whatever follows this many bytes is taken for audio.
const LONGEST_HEADER: usize = 4096;

members! {
    struct Event<'a> { r#type: Raw<'a>, audio: Raw<'a>, usage: Raw<'a>, error: Raw<'a> }
}

struct Speech {
    deployment: Option<String>,
    /// The bytes so far, while they may be only a header. Servers send one before any audio exists.
    opening: Option<Vec<u8>>,
}

/// Whether these bytes are a WAV header, or the start of one, and nothing more.
fn is_only_wav_header(bytes: &[u8]) -> bool {
    if !bytes.iter().zip(b"RIFF").all(|(found, wanted)| found == wanted) {
        return false;
    }
    // Each part has a name, a length, and that many bytes padded to an even number.
    let mut rest = bytes.get(12..).unwrap_or_default();
    while let Some(([name @ .., a, b, c, d], after)) = rest.split_first_chunk::<8>() {
        if name == b"data" {
            return after.is_empty() && bytes.len() < LONGEST_HEADER;
        }
        let length = u32::from_le_bytes([*a, *b, *c, *d]) as usize;
        rest = after.get(length.saturating_add(length % 2)..).unwrap_or_default();
    }
    bytes.len() < LONGEST_HEADER
}

impl Decoder for Speech {
    fn request(&mut self, request: Request) -> Asks {
        let mut request = request.json()?;
        let ask = Ask::plain(&mut request, false)?;
        let names_format = Document::read(request.kept).root().member("stream_format").is_set();
        let model = ask.model.or(self.deployment.take());
        Ok(vec![Ask { model, stream: ask.stream || names_format, ..ask }])
    }

    fn headers(&mut self, headers: &http::HeaderMap, facts: &mut dyn Facts) {
        // A server that knows the length has made all of the audio already.
        facts.tell(Fact::IsStream(!headers.contains_key(http::header::CONTENT_LENGTH)));
        let count = |name| headers.get(name)?.to_str().ok()?.parse().ok();
        let output = count("x-vllm-omni-output-tokens");
        facts.tell(Fact::Usage(Usage::of(count("x-vllm-omni-input-tokens"), output)));
    }

    fn is_opaque(&self, media_type: &[u8]) -> bool {
        !media_type.starts_with(b"text/")
    }

    fn opaque(&mut self, bytes: &[u8], facts: &mut dyn Facts) {
        if let Some(opening) = &mut self.opening {
            opening.extend(bytes.iter().take(LONGEST_HEADER));
            if is_only_wav_header(opening) {
                return;
            }
        }
        self.opening = None;
        facts.tell(Fact::Audio);
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if json::is_done(event) {
            facts.tell(Fact::End);
            return Ok(());
        }
        let document = Document::read(event);
        let event: Event = document.parse()?;
        if let Some(usage) = read_usage(event.usage) {
            facts.tell(Fact::Usage(usage));
        }
        match (event.r#type.word().unwrap_or_default(), event.audio.text()) {
            (name, _) if event.error.is_set() || name.ends_with("error") => {
                facts.tell(Fact::Failed(Fault::of_error(document.root())));
            }
            ("speech.audio.done", _) => facts.tell(Fact::End),
            (_, Some(audio)) if audio.is_empty() => {}
            (_, Some(audio)) => {
                match self.opening.as_ref().map(|_| BASE64_STANDARD.decode(audio.bytes())) {
                    Some(Ok(bytes)) => self.opaque(&bytes, facts),
                    _ => facts.tell(Fact::Audio),
                }
            }
            (_, None) => facts.tell(Fact::Foreign),
        }
        Ok(())
    }
}
