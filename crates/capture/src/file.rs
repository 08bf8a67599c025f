//! Reads pcap and pcapng, from a file or a pipe.

use std::io::Read;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use etherparse::{EtherType, LaxSlicedPacket};
use pcap_parser::{Block, Linktype, PcapError, PcapHeader, nom};

use crate::ports::Ports;
use crate::segment::{Captured, Segment};
use base::time::{Moment, Stamp};

const READ_BYTES: usize = 256 << 10;
/// tcpdump's largest packet is 256 KiB, and Linux's largest offloaded segment twice that.
const LONGEST_BLOCK: usize = 4 << 20;
const MOST_INTERFACES: usize = 65_536;
const PCAPNG_MAGIC: [u8; 4] = [0x0A, 0x0D, 0x0D, 0x0A];
/// A pcapng block has at least its type, and its length twice.
const SHORTEST_BLOCK: u32 = 12;
const NANOS: u64 = 1_000_000_000;
/// A day and more of silence is shortened to a day, so that stamps cannot overflow.
const LONGEST_SILENCE: u64 = 86_400 * NANOS;
/// The year 2200. A later stamp is damage.
const LATEST_WALL_NANOS: u64 = 7_258_118_400 * NANOS;

/// What a file held, beside the segments of the watched ports.
#[derive(Default)]
pub struct FileSummary {
    pub packets: u64,
    /// Packets that were cut off inside their headers.
    pub headless: u64,
    /// It ends in the middle of a packet, as when its writer was killed.
    pub is_cut_short: bool,
}

impl FileSummary {
    /// A packet may lie this far behind an earlier one in the file. Further back, the clock is taken to have been set.
    pub const DISORDER: Duration = Duration::from_millis(500);
}

/// Gives `take` a batch after each read, and stops once that returns false.
pub fn read_file(
    mut input: impl Read,
    ports: &Ports,
    mut take: impl FnMut(Vec<Captured>) -> bool,
) -> Result<FileSummary> {
    let packets =
        Packets { ports, batch: Vec::new(), summary: FileSummary::default(), latest: None };
    let mut parser = Parser { format: None, packets };
    let (mut unparsed, mut block) = (Vec::new(), vec![0; READ_BYTES]);
    loop {
        let count = input.read(&mut block)?;
        unparsed.extend_from_slice(&block[..count]);
        let mut rest = &unparsed[..];
        let parsed = loop {
            match parser.block(rest) {
                Ok(Some(after)) => rest = after,
                other => break other.map(drop),
            }
        };
        let left = rest.len();
        let is_wanted = take(std::mem::take(&mut parser.packets.batch));
        let summary = &mut parser.packets.summary;
        parsed?;
        ensure!(left < LONGEST_BLOCK, "it is damaged after {} packets", summary.packets);
        if count == 0 || !is_wanted {
            ensure!(parser.format.is_some(), "it is empty, or too short to be a capture");
            summary.is_cut_short = left > 0 && is_wanted;
            return Ok(parser.packets.summary);
        }
        unparsed.drain(..unparsed.len() - left);
    }
}

enum Format {
    Pcap(PcapHeader),
    Pcapng { is_big_endian: bool, interfaces: Vec<Interface> },
}

struct Interface {
    link: Linktype,
    ticks_per_second: u128,
    offset_seconds: i64,
}

struct Parser<'a> {
    format: Option<Format>,
    packets: Packets<'a>,
}

/// `None` if more bytes are needed.
fn whole<T>(parsed: Result<T, nom::Err<PcapError<&[u8]>>>, otherwise: &str) -> Result<Option<T>> {
    match parsed {
        Ok(parsed) => Ok(Some(parsed)),
        Err(nom::Err::Incomplete(_)) => Ok(None),
        Err(_) => bail!("{otherwise}"),
    }
}

/// pcap-parser overflows on such a block for some types. It does check a section's header, whose byte order is its own.
fn has_impossible_length(block: &[u8], is_big_endian: bool) -> bool {
    let read = if is_big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
    matches!(block.as_chunks().0, [kind, length, ..] if *kind != PCAPNG_MAGIC && read(*length) < SHORTEST_BLOCK)
}

impl Parser<'_> {
    /// Takes the header, packet or other block that `bytes` begin with, and returns what follows it.
    fn block<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<&'a [u8]>> {
        match &mut self.format {
            None if bytes.starts_with(&PCAPNG_MAGIC) => {
                self.format = Some(Format::Pcapng { is_big_endian: false, interfaces: Vec::new() });
                Ok(Some(bytes))
            }
            None if bytes.len() < PCAPNG_MAGIC.len() => Ok(None),
            None => {
                let problem = "it is neither pcap nor pcapng; tcpdump writes pcap only with -w";
                let parsed = whole(pcap_parser::parse_pcap_header(bytes), problem)?;
                let Some((rest, header)) = parsed else { return Ok(None) };
                self.format = Some(Format::Pcap(header));
                Ok(Some(rest))
            }
            Some(Format::Pcap(header)) => {
                let parsed = match header {
                    _ if header.is_modified_format() => {
                        pcap_parser::parse_pcap_frame_modified(bytes)
                    }
                    _ if header.is_bigendian() => pcap_parser::parse_pcap_frame_be(bytes),
                    _ => pcap_parser::parse_pcap_frame(bytes),
                };
                let Some((rest, frame)) = whole(parsed, "it is damaged")? else { return Ok(None) };
                let unit = if header.is_nanosecond_precision() { 1 } else { 1000 };
                let nanos = u64::from(frame.ts_sec) * NANOS + u64::from(frame.ts_usec) * unit;
                self.packets.add(header.network, frame.data, frame.origlen, nanos)?;
                Ok(Some(rest))
            }
            Some(Format::Pcapng { is_big_endian, interfaces }) => {
                ensure!(!has_impossible_length(bytes, *is_big_endian), "it is damaged");
                let parsed = match is_big_endian {
                    true => pcap_parser::parse_block_be(bytes),
                    false => pcap_parser::parse_block_le(bytes),
                };
                let Some((rest, block)) = whole(parsed, "it is damaged")? else { return Ok(None) };
                match block {
                    Block::SectionHeader(section) => {
                        *is_big_endian = section.big_endian();
                        interfaces.clear();
                    }
                    Block::InterfaceDescription(it) if interfaces.len() < MOST_INTERFACES => {
                        let base: u128 = if it.if_tsresol & 0x80 == 0 { 10 } else { 2 };
                        interfaces.push(Interface {
                            link: it.linktype,
                            ticks_per_second: base.saturating_pow((it.if_tsresol & 0x7F).into()),
                            offset_seconds: it.if_tsoffset,
                        });
                    }
                    Block::EnhancedPacket(packet) => {
                        let interface = interfaces
                            .get(packet.if_id as usize)
                            .context("a packet names an interface that is not described")?;
                        let ticks = u128::from(packet.ts_high) << 32 | u128::from(packet.ts_low);
                        let nanos = ticks * u128::from(NANOS) / interface.ticks_per_second;
                        let nanos = u64::try_from(nanos).unwrap_or(u64::MAX).saturating_add_signed(
                            interface.offset_seconds.saturating_mul(NANOS.cast_signed()),
                        );
                        let frame = packet.data.get(..packet.caplen as usize).unwrap_or_default();
                        self.packets.add(interface.link, frame, packet.origlen, nanos)?;
                    }
                    Block::SimplePacket(_) => bail!("its packets have no timestamps"),
                    _ => {}
                }
                Ok(Some(rest))
            }
        }
    }
}

struct Packets<'a> {
    ports: &'a Ports,
    batch: Vec<Captured>,
    summary: FileSummary,
    /// The latest packet's time since 1970, and the stamp that it was given.
    latest: Option<(u64, Stamp)>,
}

impl Packets<'_> {
    fn add(&mut self, link: Linktype, frame: &[u8], length: u32, wall_nanos: u64) -> Result<()> {
        ensure!(wall_nanos < LATEST_WALL_NANOS, "a packet's timestamp is damaged");
        let (at, uncaptured) =
            (self.stamp(wall_nanos), (length as usize).saturating_sub(frame.len()));
        let packet = unwrap_link(link, frame)?;
        let is_whole = packet.as_ref().is_some_and(|it| it.stop_err.is_none());
        self.summary.packets += 1;
        self.summary.headless += u64::from(uncaptured > 0 && !is_whole);
        let segment = packet.and_then(|packet| Segment::of(&packet, uncaptured, at, self.ports));
        self.batch.extend(segment.map(Captured::Segment));
        Ok(())
    }

    fn stamp(&mut self, wall_nanos: u64) -> Stamp {
        let (latest_nanos, latest) = self.latest.unwrap_or((u64::MAX, Stamp::default()));
        let behind = Duration::from_nanos(latest_nanos.saturating_sub(wall_nanos));
        let ahead = wall_nanos.saturating_sub(latest_nanos);
        if !behind.is_zero() && behind <= FileSummary::DISORDER {
            return latest - behind;
        }
        let mut now = latest + Duration::from_nanos(ahead.min(LONGEST_SILENCE));
        if !behind.is_zero() || ahead > LONGEST_SILENCE {
            // This leaves room for packets that follow it in the file and came before it.
            let set_at = now + FileSummary::DISORDER;
            now = set_at + FileSummary::DISORDER;
            let wall = UNIX_EPOCH + Duration::from_nanos(wall_nanos) - FileSummary::DISORDER;
            self.batch.push(Captured::ClockSet(Moment { now: set_at, wall }));
        }
        self.latest = Some((wall_nanos, now));
        now
    }
}

/// `None` if the frame is too short.
fn unwrap_link(link: Linktype, frame: &[u8]) -> Result<Option<LaxSlicedPacket<'_>>> {
    // The headers that `tcpdump -i any` writes, by where their EtherType lies and where they end.
    let cooked = |protocol: usize, length: usize| {
        let ether_type = EtherType(u16::from_be_bytes(*frame.get(protocol..)?.first_chunk()?));
        Some(LaxSlicedPacket::from_ether_type(ether_type, frame.get(length..)?))
    };
    let ip_after = |length: usize| LaxSlicedPacket::from_ip(frame.get(length..)?).ok();
    // The upper bits of a pcap's link type say whether frames end in a checksum.
    Ok(match Linktype(link.0 & 0xFFFF) {
        Linktype::ETHERNET => LaxSlicedPacket::from_ethernet(frame).ok(),
        Linktype::LINUX_SLL => cooked(14, 16),
        Linktype::LINUX_SLL2 => cooked(0, 20),
        Linktype::NULL | Linktype::LOOP => ip_after(4),
        Linktype::RAW | Linktype::IPV4 | Linktype::IPV6 => ip_after(0),
        Linktype(other) => bail!(
            "its link type is {other}, and only Ethernet, loopback, raw IP and `tcpdump -i any` are read"
        ),
    })
}
