//! Durations, sizes and addresses, as people write them.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

/// Reads a type through `FromStr` and writes it through `Display`. A bare number is read as text,
/// so that its error can say what is missing.
macro_rules! as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = match serde_json::Value::deserialize(deserializer)? {
                    serde_json::Value::String(text) => text,
                    other => other.to_string(),
                };
                text.trim().parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(super) use as_text;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period(pub Duration);

impl Period {
    /// Longer than any use, and short enough to add to any instant.
    const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

    pub const fn secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub const fn millis(milliseconds: u64) -> Self {
        Self(Duration::from_millis(milliseconds))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(span) if span <= Self::LONGEST => Ok(Self(span)),
            Ok(_) => Err(format!("{text:?} is longer than ten years")),
            Err(_) => Err(format!(
                "{text:?} is not a duration; write a number and a unit, such as \"250ms\", \"30s\" or \"5m\""
            )),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Size(pub usize);

impl Size {
    pub const fn kib(kibibytes: usize) -> Self {
        Self(kibibytes * 1024)
    }

    pub const fn bytes(self) -> usize {
        self.0
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| size.0.try_into().ok());
        bytes.map(Self).ok_or_else(|| {
            format!("{text:?} is not a size; write bytes, or a number and a unit such as \"64KiB\"")
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        let exact =
            units.into_iter().find(|(bits, _)| self.0 > 0 && self.0.trailing_zeros() >= *bits);
        let (bits, unit) = exact.unwrap_or((0, "B"));
        write!(formatter, "{}{unit}", self.0 >> bits)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ListenAddress(pub SocketAddr);

impl ListenAddress {
    pub const fn loopback(port: u16) -> Self {
        Self(SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), port))
    }
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let spelled_out = match text.rsplit_once(':') {
            None => format!("127.0.0.1:{text}"),
            Some(("localhost", port)) => format!("127.0.0.1:{port}"),
            Some(("", port)) => format!("[::]:{port}"),
            Some(_) => text.to_owned(),
        };
        spelled_out.parse().map(Self).map_err(|_| {
            format!("{text:?} is not an address to listen on; write IP:PORT, such as \"127.0.0.1:8080\" or \"[::]:8080\"")
        })
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

as_text!(Period);
as_text!(Size);
as_text!(ListenAddress);
