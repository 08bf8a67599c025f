//! A running decoder for compressed bodies. It reads a copy: the compressed bytes pass untouched.

use std::io::Write;

use flate2::write::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};

use super::Parsed;
use crate::record::Unmeasured;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Identity,
    Gzip,
    Deflate,
    Other,
}

impl Encoding {
    /// Reads the value of `content-encoding` or `grpc-encoding`.
    pub fn named(name: &[u8]) -> Self {
        match name.trim_ascii().to_ascii_lowercase().as_slice() {
            b"" | b"identity" => Self::Identity,
            b"gzip" | b"x-gzip" => Self::Gzip,
            b"deflate" => Self::Deflate,
            _ => Self::Other,
        }
    }
}

/// The most that the bytes of one read may expand to. Parsing more would hold up other streams.
pub const LARGEST_BURST: usize = 2 << 20;

pub struct Inflater {
    encoding: Encoding,
    /// Made at the first byte, which tells zlib from raw deflate.
    decoder: Option<Box<dyn Decompressor>>,
    /// Plain bytes that may still be produced.
    allowance: usize,
}

impl Inflater {
    /// Returns `None` where there is nothing to decode.
    pub fn new(encoding: Encoding, limit: usize) -> Result<Option<Self>, Unmeasured> {
        match encoding {
            Encoding::Identity => Ok(None),
            Encoding::Other => Err(Unmeasured::UnsupportedEncoding),
            _ => Ok(Some(Self { encoding, decoder: None, allowance: limit })),
        }
    }

    pub fn push(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&[u8]) -> Parsed) -> Parsed {
        let Some(first) = bytes.first() else { return Ok(()) };
        let decoder = self.decoder.get_or_insert_with(|| decoder_for(self.encoding, *first));
        let mut burst = LARGEST_BURST;
        while !bytes.is_empty() {
            // One write fills at most the decoder's own buffer, so a bomb is met in small steps.
            let written = decoder.write(bytes).and_then(|used| decoder.flush().map(|()| used));
            let plain = decoder.output();
            let within = plain.len().min(self.allowance).min(burst);
            emit(&plain[..within])?;
            if within < plain.len() {
                return Err(Unmeasured::EventTooLarge);
            }
            self.allowance -= within;
            burst -= within;
            match written {
                Ok(used) if used > 0 || !plain.is_empty() => bytes = &bytes[used..],
                _ => return Err(Unmeasured::MalformedReply),
            }
            plain.clear();
        }
        Ok(())
    }
}

fn decoder_for(encoding: Encoding, first_byte: u8) -> Box<dyn Decompressor> {
    // `deflate` should mean zlib, but some servers leave out the wrapper.
    let has_zlib_header = first_byte & 0x8F == 0x08;
    match encoding {
        Encoding::Deflate if has_zlib_header => Box::new(ZlibDecoder::new(Vec::new())),
        Encoding::Deflate => Box::new(DeflateDecoder::new(Vec::new())),
        _ => Box::new(MultiGzDecoder::new(Vec::new())),
    }
}

trait Decompressor: Write + Send {
    fn output(&mut self) -> &mut Vec<u8>;
}

impl Decompressor for MultiGzDecoder<Vec<u8>> {
    fn output(&mut self) -> &mut Vec<u8> {
        self.get_mut()
    }
}

impl Decompressor for ZlibDecoder<Vec<u8>> {
    fn output(&mut self) -> &mut Vec<u8> {
        self.get_mut()
    }
}

impl Decompressor for DeflateDecoder<Vec<u8>> {
    fn output(&mut self) -> &mut Vec<u8> {
        self.get_mut()
    }
}
