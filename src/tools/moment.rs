//! Times as people write them. Without a zone, one is UTC.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use jiff::tz::Offset;
use jiff::{Timestamp, civil};

use base::config::Period;
use record::Time;

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    At(SystemTime),
    /// On the day of the log, as that is in this zone.
    TimeOfDay(civil::Time, Offset),
}

pub fn instant(text: &str) -> Option<SystemTime> {
    Time::parse(text).map(|time| time.0)
}

pub fn utc(time: SystemTime) -> String {
    Timestamp::try_from(time).map(|time| time.to_string()).unwrap_or_default()
}

impl std::fmt::Display for Moment {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::At(time) => out.write_str(&utc(*time)),
            Self::TimeOfDay(time, offset) => write!(out, "{time}{offset}"),
        }
    }
}

impl FromStr for Moment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let ago = || SystemTime::now().checked_sub(text.parse::<Period>().ok()?.0);
        let time_of_day = || {
            let (hours, _) = text.split_once(':')?;
            let (_, time, offset) = Time::pieces(&format!(
                "2000-01-01T{}{text}",
                if hours.len() == 1 { "0" } else { "" }
            ))?;
            Some(Self::TimeOfDay(time, offset))
        };
        instant(text).or_else(ago).map(Self::At).or_else(time_of_day).ok_or(
            "write a time such as 2026-01-02T03:04:05Z or 14:05, a date, or a duration ago such as 15m; without a zone it is UTC",
        )
    }
}

impl Moment {
    /// `log_start` is the start of the log's first record.
    pub fn resolve(self, log_start: SystemTime) -> SystemTime {
        const HALF_DAY: Duration = Duration::from_secs(12 * 3600);
        match self {
            Self::At(time) => time,
            Self::TimeOfDay(time, offset) => {
                let day =
                    offset.to_datetime(Timestamp::try_from(log_start).unwrap_or_default()).date();
                let same_day = offset
                    .to_timestamp(day.to_datetime(time))
                    .ok()
                    .and_then(|time| time.try_into().ok())
                    .unwrap_or(log_start);
                // In a log that runs past midnight, the small hours are the next day's.
                if same_day + HALF_DAY < log_start { same_day + 2 * HALF_DAY } else { same_day }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_writing_a_time_is_read() {
        let log_start = instant("2026-01-02T13:30:00Z").unwrap();
        for (text, expected) in [
            ("2026-01-02T08:30:00.000+05:30", "2026-01-02T03:00:00Z"),
            ("2026-01-02T03:00", "2026-01-02T03:00:00Z"),
            ("2026-01-02 03:00:00 UTC", "2026-01-02T03:00:00Z"),
            ("2026-01-02", "2026-01-02T00:00:00Z"),
            ("14:05", "2026-01-02T14:05:00Z"),
            ("9:05:30-05:00", "2026-01-02T14:05:30Z"),
            ("00:30", "2026-01-03T00:30:00Z"),
        ] {
            assert_eq!(utc(text.parse::<Moment>().unwrap().resolve(log_start)), expected, "{text}");
        }
        assert!("25:00".parse::<Moment>().is_err());
    }
}
