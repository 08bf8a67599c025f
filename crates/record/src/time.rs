//! An instant on the wall clock, which is stored as RFC 3339 in UTC.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::civil;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time(pub SystemTime);

impl Default for Time {
    fn default() -> Self {
        Self(UNIX_EPOCH)
    }
}

impl Time {
    /// As it is stored, so that a record reads back equal.
    pub fn to_the_microsecond(time: SystemTime) -> Self {
        let nanos = time.duration_since(UNIX_EPOCH).map_or(0, |since| since.subsec_nanos());
        Self(time - Duration::from_nanos(u64::from(nanos % 1000)))
    }

    /// Takes any ISO 8601 form. Without a zone it is UTC.
    pub fn parse(text: &str) -> Option<Self> {
        let (date, time, offset) = Self::pieces(text)?;
        offset.to_timestamp(date.to_datetime(time)).ok()?.try_into().ok().map(Self)
    }

    pub fn pieces(text: &str) -> Option<(civil::Date, civil::Time, Offset)> {
        let pieces = Pieces::parse(text.trim_end_matches("UTC").trim_end()).ok()?;
        let offset = pieces.to_numeric_offset().unwrap_or(Offset::UTC);
        Some((pieces.date(), pieces.time().unwrap_or_default(), offset))
    }
}

pub fn unix_millis(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / 1e3
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_rfc3339_micros(self.0.max(UNIX_EPOCH)).fmt(out)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?)
            .ok_or_else(|| de::Error::custom("its start or end is not a time"))
    }
}
