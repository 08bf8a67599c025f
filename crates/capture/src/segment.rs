//! What a capture gives: TCP segments, and notice of its own faults.

use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TcpOptionElement, TransportSlice};

use crate::ports::Ports;
use base::time::{Moment, Stamp};

pub enum Captured {
    Segment(Segment),
    /// The kernel had no room for so many packets, at some time before this instant.
    Dropped(Stamp, u64),
    /// A file's stamps begin here, or have jumped back, so that no time can be measured across this moment.
    ClockSet(Moment),
}

impl Captured {
    pub fn at(&self) -> Stamp {
        match self {
            Self::Segment(segment) => segment.at,
            Self::Dropped(at, _) | Self::ClockSet(Moment { now: at, .. }) => *at,
        }
    }

    /// About the memory that it takes.
    pub(crate) fn size(&self) -> usize {
        size_of::<Self>() + if let Self::Segment(it) = self { it.payload.len() } else { 0 }
    }
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub at: Stamp,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The sequence number of its first byte of payload, which for a SYN is one more than its header says.
    pub seq: u32,
    pub ack: Option<u32>,
    /// As in the header, before the window scale is applied.
    pub window: u16,
    pub window_scale: Option<u8>,
    /// It says that some bytes arrived twice (D-SACK, RFC 2883), so their first copy was not lost.
    pub reports_duplicate: bool,
    pub syn: bool,
    pub fin: bool,
    pub rst: bool,
    pub payload: Vec<u8>,
    /// The bytes at its end that the capture's snapshot length cut off.
    pub cut: u32,
}

impl Segment {
    /// `None` unless it is TCP to or from one of the `ports`. The capture left out `uncaptured` bytes of the packet.
    pub(crate) fn of(
        packet: &LaxSlicedPacket,
        uncaptured: usize,
        at: Stamp,
        ports: &Ports,
    ) -> Option<Self> {
        let Some(TransportSlice::Tcp(tcp)) = &packet.transport else { return None };
        if !ports.contains(tcp.source_port()) && !ports.contains(tcp.destination_port()) {
            return None;
        }
        let (from, to): (IpAddr, IpAddr) = match packet.net.as_ref()? {
            LaxNetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            _ => return None,
        };
        let scale = |option| match option {
            // RFC 7323 allows no more.
            Ok(TcpOptionElement::WindowScale(scale)) => Some(scale.min(14)),
            _ => None,
        };
        let is_duplicate = |option| {
            matches!(option, Ok(TcpOptionElement::SelectiveAcknowledgement((_, end), _))
                if distance(end, tcp.acknowledgment_number()) >= 0)
        };
        // What was cut off a frame may be only its padding or checksum. Offloaded segments can have no stated length.
        let ip = packet.ip_payload()?;
        let is_cut = ip.incomplete || ip.len_source == etherparse::LenSource::Slice;
        Some(Self {
            at,
            from: (from, tcp.source_port()).into(),
            to: (to, tcp.destination_port()).into(),
            seq: tcp.sequence_number().wrapping_add(tcp.syn().into()),
            ack: tcp.ack().then(|| tcp.acknowledgment_number()),
            window: tcp.window_size(),
            window_scale: tcp.syn().then(|| tcp.options_iterator().find_map(scale)).flatten(),
            reports_duplicate: tcp.options_iterator().any(is_duplicate),
            syn: tcp.syn(),
            fin: tcp.fin(),
            rst: tcp.rst(),
            payload: tcp.payload().to_vec(),
            cut: if is_cut { uncaptured.min(1 << 20) as u32 } else { 0 },
        })
    }

    /// The bytes of payload that it had on the wire.
    pub(crate) fn length(&self) -> u32 {
        self.payload.len() as u32 + self.cut
    }

    pub(crate) fn end(&self) -> u32 {
        self.seq.wrapping_add(self.length())
    }
}

/// How far sequence number `to` lies after `from`. They wrap around.
pub(crate) fn distance(from: u32, to: u32) -> i64 {
    to.wrapping_sub(from).cast_signed().into()
}
