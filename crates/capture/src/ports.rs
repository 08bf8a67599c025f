//! The servers' ports, as `--port` gives them.

use std::fmt;
use std::str::FromStr;

/// One port, or a range such as `8001-8007`.
#[derive(Clone, Copy)]
pub struct PortRange {
    pub(crate) first: u16,
    pub(crate) last: u16,
}

impl FromStr for PortRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err("give a port from 1 to 65535, or a rising range such as 8001-8007"),
        }
    }
}

#[derive(Clone)]
pub struct Ports(pub Vec<PortRange>);

impl Ports {
    pub fn contains(&self, port: u16) -> bool {
        self.0.iter().any(|range| (range.first..=range.last).contains(&port))
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let text = |&PortRange { first, last }: &PortRange| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        };
        let list = self.0.iter().map(text).collect::<Vec<_>>().join(", ");
        write!(formatter, "port{} {list}", if list.contains([',', '-']) { "s" } else { "" })
    }
}
