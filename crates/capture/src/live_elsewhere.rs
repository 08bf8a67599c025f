//! Packet sockets are Linux's. Other systems can pipe tcpdump to `watch`.

use anyhow::{Result, bail};

use crate::ports::Ports;
use crate::segment::Captured;
use base::time::Stamp;

pub enum LiveCapture {}

impl LiveCapture {
    pub fn open(_: &Ports, _: Option<&str>, _: usize) -> Result<Self> {
        bail!(
            "watching an interface needs Linux; pipe `tcpdump -U -w - port PORT` to `--file -` instead"
        )
    }

    pub fn take(&mut self, _: Stamp) -> Result<Vec<Captured>> {
        match *self {}
    }
}
