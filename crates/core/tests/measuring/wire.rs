//! Writes protobuf fields and gRPC frames by hand, from field numbers alone.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::encoding::encode_varint;

use crate::rig::{Rig, at};

#[derive(Clone, Default)]
pub struct Proto(pub Vec<u8>);

pub fn proto() -> Proto {
    Proto::default()
}

impl Proto {
    /// Zero is left out, as proto3 leaves it out.
    pub fn int(mut self, field: u64, value: u64) -> Self {
        if value > 0 {
            encode_varint(field << 3, &mut self.0);
            encode_varint(value, &mut self.0);
        }
        self
    }

    pub fn float(mut self, field: u64, value: f32) -> Self {
        encode_varint(field << 3 | 5, &mut self.0);
        self.0.extend(value.to_le_bytes());
        self
    }

    pub fn bytes(mut self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        encode_varint(field << 3 | 2, &mut self.0);
        encode_varint(bytes.as_ref().len() as u64, &mut self.0);
        self.0.extend(bytes.as_ref());
        self
    }

    pub fn packed(self, field: u64, values: &[u64]) -> Self {
        let mut packed = Vec::new();
        values.iter().for_each(|value| encode_varint(*value, &mut packed));
        self.bytes(field, packed)
    }

    pub fn framed(&self) -> Vec<u8> {
        frame(0, &self.0)
    }
}

impl AsRef<[u8]> for Proto {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn frame(flag: u8, message: &[u8]) -> Vec<u8> {
    [&[flag][..], &u32::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

pub fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

impl Rig {
    pub fn ask(&mut self, ms: u32, message: Proto) -> &mut Self {
        self.observer.request_data(&message.framed(), at(ms));
        self
    }

    pub fn reply(&mut self, ms: u32, message: Proto) -> &mut Self {
        self.bytes(ms, message.framed())
    }
}
