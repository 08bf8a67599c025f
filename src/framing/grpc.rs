//! gRPC's length-prefixed messages.

use std::sync::Arc;

use super::{Encoding, Inflater, Parsed};
use crate::budget::{Budget, Held};
use crate::unmeasured::Unmeasured;

const PREFIX: usize = 5;

pub struct GrpcMessages {
    encoding: Encoding,
    limit: usize,
    prefix: [u8; PREFIX],
    prefix_filled: usize,
    /// Bytes of the current message that have not arrived.
    missing: usize,
    /// Present inside a compressed message. No state carries over to the next one.
    inflater: Option<Inflater>,
    message: Held,
}

impl GrpcMessages {
    pub fn new(encoding: Encoding, limit: usize, budget: &Arc<Budget>) -> Self {
        let message = Held::new(limit, budget);
        let prefix = [0; PREFIX];
        Self { encoding, limit, prefix, prefix_filled: 0, missing: 0, inflater: None, message }
    }

    pub fn push(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&[u8]) -> Parsed) -> Parsed {
        while !bytes.is_empty() {
            if self.prefix_filled < PREFIX {
                let (part, rest) = bytes.split_at(bytes.len().min(PREFIX - self.prefix_filled));
                self.prefix[self.prefix_filled..][..part.len()].copy_from_slice(part);
                self.prefix_filled += part.len();
                bytes = rest;
                if self.prefix_filled < PREFIX {
                    break;
                }
                self.start_message()?;
            }
            let (part, rest) = bytes.split_at(bytes.len().min(self.missing));
            self.missing -= part.len();
            bytes = rest;
            let arrived_whole =
                self.missing == 0 && self.message.is_empty() && self.inflater.is_none();
            match &mut self.inflater {
                Some(inflater) => inflater.push(part, |plain| self.message.extend(plain))?,
                None if arrived_whole => {}
                None => self.message.extend(part)?,
            }
            if self.missing == 0 {
                emit(if arrived_whole { part } else { &self.message })?;
                self.message.clear();
                self.prefix_filled = 0;
                self.inflater = None;
            }
        }
        Ok(())
    }

    fn start_message(&mut self) -> Parsed {
        let [flag, length @ ..] = self.prefix;
        self.inflater = match flag {
            0 => None,
            1 => Some(Inflater::new(self.encoding, self.limit)?.ok_or(Unmeasured::MalformedReply)?),
            _ => return Err(Unmeasured::MalformedReply),
        };
        self.missing = u32::from_be_bytes(length) as usize;
        self.message.admit(self.missing)
    }
}
