//! gRPC's length-prefixed messages.

use std::sync::Arc;

use super::held::Held;
use super::inflate::LARGEST_BURST;
use super::{Encoding, Inflater, Parsed};
use base::budget::Budget;
use record::Unmeasured;

const PREFIX: usize = 5;

pub struct GrpcMessages {
    encoding: Encoding,
    limit: usize,
    prefix: [u8; PREFIX],
    prefix_filled: usize,
    /// Bytes of the current message that have not arrived.
    missing: usize,
    /// Present inside a compressed message. No state carries over to the next one.
    inflater: Option<Box<Inflater>>,
    message: Held,
    /// The current message cannot be read. Its length is known, so the next one can.
    is_skipping: bool,
}

impl GrpcMessages {
    pub fn new(encoding: Encoding, limit: usize, budget: &Arc<Budget>) -> Self {
        let prefix = [0; PREFIX];
        let message = Held::new(limit, budget);
        Self {
            encoding,
            limit,
            prefix,
            prefix_filled: 0,
            missing: 0,
            inflater: None,
            message,
            is_skipping: false,
        }
    }

    /// The bytes that wait for the end of their message.
    pub fn pending(&self) -> usize {
        self.message.len()
    }

    pub fn may_be_compressed(&self) -> bool {
        self.encoding != Encoding::Identity
    }

    /// Emits each message, or the reason why it is skipped.
    pub fn push(
        &mut self,
        mut bytes: &[u8],
        mut emit: impl FnMut(Result<&[u8], Unmeasured>) -> Parsed,
    ) -> Parsed {
        let mut burst = LARGEST_BURST;
        while !bytes.is_empty() {
            let mut readable = Ok(());
            if self.prefix_filled < PREFIX {
                let (part, rest) = bytes.split_at(bytes.len().min(PREFIX - self.prefix_filled));
                self.prefix[self.prefix_filled..][..part.len()].copy_from_slice(part);
                self.prefix_filled += part.len();
                bytes = rest;
                if self.prefix_filled < PREFIX {
                    break;
                }
                let [flag @ (0 | 1), length @ ..] = self.prefix else {
                    return Err(Unmeasured::MalformedReply);
                };
                readable = self.start_message(flag == 1, u32::from_be_bytes(length) as usize);
            }
            let (part, rest) = bytes.split_at(bytes.len().min(self.missing));
            self.missing -= part.len();
            bytes = rest;
            let arrived_whole =
                self.missing == 0 && self.message.is_empty() && self.inflater.is_none();
            if !arrived_whole && !self.is_skipping {
                readable = readable.and_then(|()| self.collect(part, &mut burst));
            }
            match readable {
                Err(reason) => {
                    self.is_skipping = true;
                    emit(Err(reason))?;
                }
                Ok(()) if self.missing > 0 || self.is_skipping => {}
                Ok(()) => emit(Ok(if arrived_whole { part } else { &self.message }))?,
            }
            if self.missing == 0 {
                self.message.clear();
                (self.prefix_filled, self.inflater, self.is_skipping) = (0, None, false);
            }
        }
        Ok(())
    }

    fn start_message(&mut self, is_compressed: bool, length: usize) -> Parsed {
        self.missing = length;
        if is_compressed {
            self.inflater = Some(
                Inflater::new(self.encoding, self.limit, self.message.budget())?
                    .ok_or(Unmeasured::MalformedReply)?,
            );
        }
        self.message.admit(length)
    }

    fn collect(&mut self, part: &[u8], burst: &mut usize) -> Parsed {
        let Some(inflater) = &mut self.inflater else { return self.message.extend(part) };
        let keep = |plain: &[u8]| {
            *burst = burst.checked_sub(plain.len()).ok_or(Unmeasured::EventTooLarge)?;
            self.message.extend(plain)
        };
        if self.missing == 0 { inflater.decode(part, keep) } else { inflater.push(part, keep) }
    }
}
