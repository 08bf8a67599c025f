//! Triton's `ModelInfer` and `ModelStreamInfer`.

use super::tensors::{self, List, Tensors};
use crate::dialect::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope};
use crate::dialect::fault::Fault;
use crate::dialect::json::{self, Text};
use crate::dialect::operation::Operation;
use crate::dialect::prompt::Prompt;
use crate::dialect::protobuf::Message;
use crate::dialect::vocabulary::{Fact, Facts};
use crate::framing::Parsed;
use record::Unmeasured;

pub static INFER: Dialect = Dialect {
    name: "triton_grpc",
    operation: Operation::TextCompletion,
    format: RequestFormat::Grpc,
    scope: Scope::Body,
    decoder: |_| Box::new(Infer { two_way: false, expects_empty_finals: false }),
};

pub static STREAM_INFER: Dialect = Dialect {
    scope: Scope::Message,
    decoder: |_| Box::new(Infer { two_way: true, expects_empty_finals: false }),
    ..INFER
};

/// More tensors, or elements of a setting, than any model has. Bounds the work per message.
const MOST_ELEMENTS: usize = 4096;

struct Infer {
    two_way: bool,
    /// A request on this stream has asked for a last reply that may hold nothing else.
    expects_empty_finals: bool,
}

impl Decoder for Infer {
    fn request(&mut self, request: Request) -> Asks {
        let request = request.message()?;
        let inputs = TensorList::new(request, 7)?;
        let texts = inputs.texts("text_input");
        // Encoders take `input_ids` too, but only a generation says how much to generate.
        let by_ids = inputs.find("input_ids").is_some() && inputs.flag("request_output_len");
        let is_other = inputs.flag("stop") || inputs.find("embedding_request").is_some();
        if is_other || (texts.is_empty() && !by_ids) {
            return Ok(Vec::new());
        }
        let ask = tensors::ask(&inputs, u32::try_from(texts.len()).unwrap_or(u32::MAX), by_ids);
        let texts: Vec<_> = texts.iter().map(|text| text.bytes().into_owned()).collect();
        // That backend always flags its last reply.
        let is_vllm_backend = inputs.find("sampling_parameters").is_some();
        let wants_final = flag(request, "triton_enable_empty_final_response")? == Some(true);
        self.expects_empty_finals |= wants_final;
        Ok(vec![Ask {
            key: if self.two_way { request.bytes(3)?.into() } else { Box::default() },
            id: request.name(3)?,
            model: request.name(1)?,
            stream: ask.stream && self.two_way,
            prompt: (!texts.is_empty()).then_some(Prompt::Texts(texts)),
            bytes: request.size(),
            end_is_marked: !self.two_way || is_vllm_backend || wants_final,
            ..ask
        }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let message = Message::new(event)?;
        if !self.two_way {
            let is_known = tensors::read(&TensorList::new(message, 6)?, b"", facts);
            facts.tell(if is_known { Fact::End } else { Fact::Foreign });
            return Ok(());
        }
        let response = message.message(2)?;
        let key = response.bytes(3)?;
        let error = message.bytes(1)?;
        if !error.is_empty() {
            facts.about(key, Fact::Failed(Fault::of_triton_message(&json::utf8(error))));
            return Ok(());
        }
        let outputs = TensorList::new(response, 6)?;
        let states_finishes = outputs.find("finish_reason").is_some();
        if states_finishes {
            facts.about(key, Fact::EndIsMarked);
        }
        let is_known = tensors::read(&outputs, key, facts);
        if !is_known && !outputs.0.is_empty() {
            facts.about(key, Fact::Foreign);
        }
        match flag(response, "triton_final_response")? {
            Some(true) => {
                if is_known {
                    // An answer that is empty and final is finished, though it names no reason.
                    facts.about(key, Fact::finished(0, ""));
                }
                facts.about(key, Fact::End);
            }
            Some(false) if self.expects_empty_finals => {}
            // Dynamo speaks this protocol too, and flags nothing.
            _ if states_finishes => facts.about(key, Fact::EndIfFinished),
            _ => {}
        }
        Ok(())
    }
}

/// Reads a boolean from the `parameters` map of a request or response.
fn flag(message: Message, name: &str) -> Result<Option<bool>, Unmeasured> {
    for entry in message.messages(4) {
        let entry = entry?;
        if entry.bytes(1)? == name.as_bytes() {
            return Ok(Some(entry.message(2)?.uint(1)? != 0));
        }
    }
    Ok(None)
}

struct Tensor<'a> {
    name: &'a [u8],
    datatype: &'a [u8],
    /// The data is either raw, or in typed lists.
    raw: Option<&'a [u8]>,
    contents: Message<'a>,
}

struct TensorList<'a>(smallvec::SmallVec<[Tensor<'a>; 6]>);

impl<'a> TensorList<'a> {
    fn new(message: Message<'a>, raw_field: u64) -> Result<Self, Unmeasured> {
        let mut raws = message.each(raw_field);
        let tensors = message.messages(5).take(MOST_ELEMENTS).map(|tensor| {
            let tensor = tensor?;
            let raw = raws.next().transpose()?;
            let (name, datatype) = (tensor.bytes(1)?, tensor.bytes(2)?);
            Ok(Tensor { name, datatype, raw, contents: tensor.message(5)? })
        });
        tensors.collect::<Result<_, _>>().map(Self)
    }

    fn find(&self, name: &str) -> Option<&Tensor<'a>> {
        self.0.iter().find(|tensor| tensor.name == name.as_bytes())
    }
}

impl Tensors for TensorList<'_> {
    fn numbers(&self, name: &str) -> List<u32> {
        let Some(tensor) = self.find(name) else { return List::new() };
        let (width, typed_list) = match tensor.datatype {
            b"BOOL" => (1, 1),
            b"INT32" => (4, 2),
            b"INT64" => (8, 3),
            b"UINT32" => (4, 4),
            b"UINT64" => (8, 5),
            _ => return List::new(),
        };
        let little_endian =
            |bytes: &[u8]| bytes.iter().rev().fold(0, |sum: u64, byte| sum << 8 | u64::from(*byte));
        // A negative number is no count.
        let count = |value: u64| i32::try_from(value).map_or(0, i32::cast_unsigned);
        match tensor.raw {
            Some(raw) => {
                raw.chunks_exact(width).take(MOST_ELEMENTS).map(little_endian).map(count).collect()
            }
            // Only requests use typed lists, and only for settings with one element.
            None => tensor.contents.first(typed_list).map(count).into_iter().collect(),
        }
    }

    fn texts(&self, name: &str) -> List<Text<'_>> {
        let Some(tensor) = self.find(name).filter(|tensor| tensor.datatype == b"BYTES") else {
            return List::new();
        };
        let Some(mut raw) = tensor.raw else {
            return tensor
                .contents
                .each(8)
                .flatten()
                .take(MOST_ELEMENTS)
                .map(Text::Plain)
                .collect();
        };
        let next = || {
            let (length, rest) = raw.split_first_chunk()?;
            raw = rest;
            raw.split_off(..u32::from_le_bytes(*length) as usize)
        };
        std::iter::from_fn(next).take(MOST_ELEMENTS).map(Text::Plain).collect()
    }
}
