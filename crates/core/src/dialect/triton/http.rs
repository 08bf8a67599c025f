//! Triton's `generate` and `generate_stream` routes, where tensors are JSON members.

use super::tensors::{self, List, Tensors};
use crate::dialect::decoder::{
    Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope, segment_after,
};
use crate::dialect::fault::Fault;
use crate::dialect::json::{Document, Raw, Text, members};
use crate::dialect::operation::Operation;
use crate::dialect::vocabulary::{Fact, Facts};
use crate::framing::{Keep, Parsed};

pub static GENERATE: Dialect = Dialect {
    name: "triton_generate",
    operation: Operation::TextCompletion,
    format: RequestFormat::Json(|name| match name {
        b"text_input" | b"input_ids" => Keep::Aside,
        b"id" | b"parameters" => Keep::All,
        name if TENSORS.iter().any(|tensor| tensor.as_bytes() == name) => Keep::All,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |path| {
        let model = segment_after(path, "models");
        Box::new(Generate { model, is_unary: path.ends_with("/generate"), saw_output: false })
    },
};

/// Lists the members that may be tensors, and looks them up by name.
macro_rules! tensors {
    ($($name:ident),+) => {
        const TENSORS: &[&str] = &[$(stringify!($name)),+];

        members! {
            struct Object<'a> { id: Raw<'a>, error: Raw<'a>, parameters: Raw<'a>, $($name: Raw<'a>),+ }
        }

        impl<'a> Object<'a> {
            fn own(&self, name: &str) -> Raw<'a> {
                match name {
                    $(stringify!($name) => self.$name,)+
                    _ => Raw::default(),
                }
            }
        }
    };
}

tensors! {
    stream, streaming, sampling_parameters, n, num_return_sequences, beam_width, input_lengths,
    exclude_input_in_output, text_output, num_input_tokens, num_output_tokens, sequence_length,
    finish_reason, sequence_index, batch_index
}

impl<'a> Object<'a> {
    /// A request may give its inputs at the top level or under `parameters`.
    fn elements(&self, name: &str) -> Vec<Raw<'a>> {
        let nested = || self.parameters.object::<Self>().map(|nested| nested.own(name));
        Some(self.own(name))
            .filter(|raw| raw.is_present())
            .or_else(nested)
            .unwrap_or_default()
            .items()
    }
}

impl Tensors for Object<'_> {
    fn numbers(&self, name: &str) -> List<u32> {
        let number = |raw: Raw| raw.count().or(raw.flag().map(u32::from));
        self.elements(name).into_iter().filter_map(number).collect()
    }

    fn texts(&self, name: &str) -> List<Text<'_>> {
        self.elements(name).into_iter().filter_map(Raw::text).collect()
    }
}

struct Generate {
    model: Option<String>,
    is_unary: bool,
    saw_output: bool,
}

impl Decoder for Generate {
    fn request(&mut self, request: Request) -> Asks {
        let mut request = request.json()?;
        let plain = Ask::plain(&mut request, false)?;
        let document = Document::read(request.kept);
        let inputs: Object = document.parse()?;
        let ask = tensors::ask(&inputs, request.shape.items, plain.input_ids.is_some());
        Ok(vec![Ask {
            id: inputs.id.string(),
            model: self.model.take(),
            stream: ask.stream && !self.is_unary,
            input_ids: ask.input_ids.or(plain.input_ids),
            prompt: plain.prompt,
            bytes: plain.bytes,
            ..ask
        }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let document = Document::read(event);
        let outputs: Object = document.parse()?;
        if outputs.error.is_set() {
            facts.tell(Fact::Failed(Fault::of_triton_message(outputs.error.json())));
        } else if tensors::read(&outputs, b"", facts) {
            self.saw_output = true;
        } else {
            facts.tell(Fact::Foreign);
        }
        Ok(())
    }

    /// There is no end marker but the end of the body.
    fn end(&mut self, complete: bool, facts: &mut dyn Facts) {
        if complete && self.saw_output {
            facts.tell(Fact::End);
        }
    }
}
