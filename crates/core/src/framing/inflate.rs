//! A running decoder for compressed bodies. It reads a copy: the compressed bytes pass untouched.

use std::io::{self, Write};
use std::sync::Arc;

use flate2::write::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};

use super::Parsed;
use base::budget::{Budget, Lease};
use record::Unmeasured;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Identity,
    Gzip,
    Deflate,
    Zstd,
    Other,
}

impl Encoding {
    /// Reads the value of `content-encoding` or `grpc-encoding`.
    pub fn named(name: &[u8]) -> Self {
        match name.trim_ascii().to_ascii_lowercase().as_slice() {
            b"" | b"identity" => Self::Identity,
            b"gzip" | b"x-gzip" => Self::Gzip,
            b"deflate" => Self::Deflate,
            b"zstd" => Self::Zstd,
            _ => Self::Other,
        }
    }
}

/// The most that the bytes of one read may expand to. Parsing more would hold up other streams.
pub const LARGEST_BURST: usize = 2 << 20;

/// RFC 9659 allows a zstd body a window of 8 MiB, which the decoder fills as it goes.
const ZSTD_WINDOW_LOG: u32 = 23;
/// About what decoders keep resident: zstd's beside its window, and the others' in all.
const ZSTD_TABLES: usize = 64 * 1024;
const DEFLATE_DECODER: usize = 96 * 1024;

pub struct Inflater {
    encoding: Encoding,
    /// Made at the first byte, which tells zlib from raw deflate.
    decoder: Option<Box<dyn Decompressor>>,
    limit: usize,
    produced: usize,
    memory: Lease,
}

impl Inflater {
    /// Returns `None` where there is nothing to decode.
    pub fn new(
        encoding: Encoding,
        limit: usize,
        budget: &Arc<Budget>,
    ) -> Result<Option<Box<Self>>, Unmeasured> {
        match encoding {
            Encoding::Identity => Ok(None),
            Encoding::Other => Err(Unmeasured::UnsupportedEncoding),
            _ => Ok(Some(Box::new(Self {
                encoding,
                decoder: None,
                limit,
                produced: 0,
                memory: Lease::new(budget),
            }))),
        }
    }

    /// Decodes some of a stream, and is charged for what it keeps until more comes.
    pub fn push(&mut self, bytes: &[u8], emit: impl FnMut(&[u8]) -> Parsed) -> Parsed {
        self.decode(bytes, emit)?;
        self.charge()
    }

    /// For the last bytes, after which nothing is kept.
    pub fn decode(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&[u8]) -> Parsed) -> Parsed {
        let Some(first) = bytes.first() else { return Ok(()) };
        let decoder = match &mut self.decoder {
            Some(decoder) => decoder,
            none => {
                none.insert(decoder_for(self.encoding, *first).or(Err(Unmeasured::InternalError))?)
            }
        };
        let mut burst = LARGEST_BURST;
        while !bytes.is_empty() {
            // One write fills at most the decoder's own buffer, so a bomb is met in small steps.
            let written = decoder.write(bytes).and_then(|used| decoder.flush().map(|()| used));
            let plain = decoder.output();
            let within = plain.len().min(self.limit - self.produced).min(burst);
            emit(&plain[..within])?;
            if within < plain.len() {
                return Err(Unmeasured::EventTooLarge);
            }
            self.produced += within;
            burst -= within;
            match written {
                Ok(used) if used > 0 || !plain.is_empty() => bytes = &bytes[used..],
                _ => return Err(Unmeasured::MalformedReply),
            }
            plain.clear();
        }
        // A burst must not leave its size behind in every stream.
        decoder.output().shrink_to(1024);
        Ok(())
    }

    fn charge(&mut self) -> Parsed {
        let resident = match self.encoding {
            Encoding::Zstd => self.produced.min(1 << ZSTD_WINDOW_LOG) + ZSTD_TABLES,
            _ => DEFLATE_DECODER,
        };
        self.memory.cover(resident).then_some(()).ok_or(Unmeasured::MemoryBudget)
    }
}

fn decoder_for(encoding: Encoding, first_byte: u8) -> io::Result<Box<dyn Decompressor>> {
    // `deflate` should mean zlib, but some servers leave out the wrapper.
    let has_zlib_header = first_byte & 0x8F == 0x08;
    Ok(match encoding {
        Encoding::Zstd => {
            let mut decoder = zstd::stream::write::Decoder::new(Vec::new())?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            Box::new(decoder)
        }
        Encoding::Deflate if has_zlib_header => Box::new(ZlibDecoder::new(Vec::new())),
        Encoding::Deflate => Box::new(DeflateDecoder::new(Vec::new())),
        _ => Box::new(MultiGzDecoder::new(Vec::new())),
    })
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

impl Decompressor for zstd::stream::write::Decoder<'static, Vec<u8>> {
    fn output(&mut self) -> &mut Vec<u8> {
        self.get_mut()
    }
}
