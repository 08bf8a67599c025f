//! Takes copies of packets from Linux, with packet sockets. They are never written to, and no interface is made
//! promiscuous. A filter in the kernel passes only TCP of the watched ports.

use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etherparse::LaxSlicedPacket;
use nix::errno::Errno;
use nix::sys::socket::sockopt::{RcvBufForce, ReceiveTimestampns};
use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, MultiHeaders, getsockopt, recvmmsg, setsockopt,
};
use nix::sys::time::{TimeSpec, TimeValLike};
use nix::{getsockopt_impl, libc, setsockopt_impl, sockopt_impl};
use socket2::{Domain, SockFilter, Socket, Type};

use crate::ports::Ports;
use crate::segment::{Captured, Segment};
use base::time::Stamp;
use proxy::runtime::clock;

const PACKETS_PER_READ: usize = 32;
/// An offloaded segment has up to 64 KiB, and with BIG TCP a few times that. Pages that no packet reaches cost nothing.
const PACKET_BYTES: usize = 256 << 10;
const MOST_SOCKETS: usize = 128;
/// The kernel limits the size of a filter.
const MOST_RANGES: usize = 100;

/// `struct tpacket_stats`. Reading it resets it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Counts {
    _packets: u32,
    dropped: u32,
}

sockopt_impl!(Statistics, GetOnly, libc::SOL_PACKET, libc::PACKET_STATISTICS, Counts);
sockopt_impl!(Fanout, Both, libc::SOL_PACKET, libc::PACKET_FANOUT, u32);

pub struct LiveCapture {
    sockets: Vec<Socket>,
    ports: Ports,
    buffer: Vec<u8>,
}

impl LiveCapture {
    /// The kernel may keep `buffer_bytes` of packets for us, which is how long we can be short of CPU and lose nothing.
    pub fn open(ports: &Ports, interface: Option<&str>, buffer_bytes: usize) -> Result<Self> {
        // Fixes the start of our own clock, so that no stamp can lie before it.
        clock::now();
        let interface = interface.filter(|name| *name != "any").map(index_of).transpose()?;
        let filter = filter(ports, interface)?;
        let first = packet_socket(buffer_bytes)?;
        // Without CAP_NET_ADMIN, `net.core.rmem_max` caps a socket's buffer, often at a few hundred packets. Several
        // sockets then share the packets at random. If they took turns, then on loopback, where each segment and its
        // acknowledgement pass twice, one socket in four would get all the data.
        let count = buffer_bytes.div_ceil(first.recv_buffer_size()?.max(1)).min(MOST_SOCKETS);
        let mut sockets = vec![first];
        let at_random = libc::PACKET_FANOUT_RND << 16;
        let new_group = at_random | libc::PACKET_FANOUT_FLAG_UNIQUEID << 16;
        if count > 1 && setsockopt(&sockets[0], Fanout, &new_group).is_ok() {
            let group = getsockopt(&sockets[0], Fanout)? & 0xFFFF;
            for _ in 1..count {
                let socket = packet_socket(buffer_bytes)?;
                setsockopt(&socket, Fanout, &(at_random | group))?;
                sockets.push(socket);
            }
        }
        // The kernel takes a moment to start stamping packets.
        std::thread::sleep(Duration::from_millis(10));
        for socket in &sockets {
            socket.attach_filter(&filter).context("cannot attach the packet filter")?;
        }
        let buffer = vec![0; PACKETS_PER_READ * PACKET_BYTES];
        Ok(Self { sockets, ports: ports.clone(), buffer })
    }

    /// Every packet up to `until`, and perhaps some later ones.
    pub fn take(&mut self, until: Stamp) -> Result<Vec<Captured>> {
        let mut batch = Vec::new();
        let mut dropped = 0;
        let headers =
            &mut MultiHeaders::preallocate(PACKETS_PER_READ, Some(nix::cmsg_space!(TimeSpec)));
        for socket in 0..self.sockets.len() {
            let before = batch.len();
            while self.read(socket, until, headers, &mut batch)? {}
            if batch.len() > before {
                dropped += u64::from(getsockopt(&self.sockets[socket], Statistics)?.dropped);
            }
        }
        batch.extend((dropped > 0).then(|| Captured::Dropped(clock::now(), dropped)));
        Ok(batch)
    }

    /// Returns whether there may be more up to `until`.
    fn read(
        &mut self,
        socket: usize,
        until: Stamp,
        headers: &mut MultiHeaders<()>,
        batch: &mut Vec<Captured>,
    ) -> Result<bool> {
        let mut slices: Vec<_> =
            self.buffer.chunks_mut(PACKET_BYTES).map(|room| [IoSliceMut::new(room)]).collect();
        // With MSG_TRUNC, a packet that did not fit still reports its whole length.
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC;
        let descriptor = self.sockets[socket].as_raw_fd();
        let messages = match recvmmsg(descriptor, headers, &mut slices, flags, None) {
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ENETDOWN) => return Ok(false),
            other => other.context("cannot read packets")?,
        };
        let (now, mut count, mut latest) = (clock::now(), 0, Stamp::default());
        for message in messages {
            let Some(ControlMessageOwned::ScmTimestampns(time)) = message.cmsgs()?.next() else {
                bail!("this kernel does not stamp packets, so their times cannot be known");
            };
            (count, latest) = (count + 1, clock::from_kernel(time.num_nanoseconds(), now));
            let bytes = message.iovs().next().unwrap_or_default();
            let Ok(packet) = LaxSlicedPacket::from_ip(bytes) else { continue };
            let segment = Segment::of(&packet, message.bytes - bytes.len(), latest, &self.ports);
            batch.extend(segment.map(Captured::Segment));
        }
        Ok(count == PACKETS_PER_READ && latest <= until)
    }
}

/// It passes nothing yet. It gives packets from their IP header on, whatever the interface.
fn packet_socket(buffer_bytes: usize) -> Result<Socket> {
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be()).into();
    let socket = match Socket::new(Domain::PACKET, Type::DGRAM, Some(every_protocol)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => bail!(
            "watching an interface needs the capability CAP_NET_RAW. Run as root, or grant it with \
             `setcap cap_net_raw+ep` on this program. A container must run as user 0 to use an added capability"
        ),
        other => other.context("cannot open a packet socket")?,
    };
    socket.attach_filter(&[instruction(libc::BPF_RET, 0)])?;
    // Any packet that came before that filter is thrown away unread.
    while nix::sys::socket::recv(socket.as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT).is_ok() {}
    setsockopt(&socket, ReceiveTimestampns, &true)?;
    // The kernel doubles the size that it is asked for.
    let size = (buffer_bytes / 2).min(1 << 29);
    if setsockopt(&socket, RcvBufForce, &size).is_err() {
        socket.set_recv_buffer_size(size)?;
    }
    Ok(socket)
}

fn index_of(name: &str) -> Result<u32> {
    nix::net::if_::if_nametoindex(name).or_else(|_| {
        let all = nix::net::if_::if_nameindex()?;
        let names: Vec<_> = all.iter().map(|it| it.name().to_string_lossy()).collect();
        bail!("there is no interface {name:?}; there are {}", names.join(", "))
    })
}

fn instruction(code: u32, operand: u32) -> SockFilter {
    SockFilter::new(code as u16, 0, 0, operand)
}

/// Skips the first number of instructions if the comparison holds, and otherwise the second.
fn jump(comparison: u32, operand: u32, [if_true, if_false]: [u8; 2]) -> SockFilter {
    SockFilter::new((libc::BPF_JMP | comparison) as u16, if_true, if_false, operand)
}

/// A classic BPF program, much as tcpdump compiles `tcp portrange`.
fn filter(ports: &Ports, interface: Option<u32>) -> Result<Vec<SockFilter>> {
    use libc::*;
    ensure!(ports.0.len() <= MOST_RANGES, "give at most {MOST_RANGES} ports or ranges of ports");
    let about_packet =
        |field: i32| instruction(BPF_LD | BPF_ABS, (SKF_AD_OFF + field).cast_unsigned());
    let load = |size: u32, offset| instruction(BPF_LD | size | BPF_ABS, offset);
    let reject = || instruction(BPF_RET, 0);
    let require = |value: u32| [jump(BPF_JEQ, value, [1, 0]), reject()];
    let mut program = Vec::new();
    if let Some(index) = interface {
        program.push(about_packet(SKF_AD_IFINDEX));
        program.extend(require(index));
    }
    // Loopback shows each packet twice, as it leaves and as it arrives.
    program.extend([about_packet(SKF_AD_HATYPE), jump(BPF_JEQ, ARPHRD_LOOPBACK.into(), [0, 3])]);
    program.extend([
        about_packet(SKF_AD_PKTTYPE),
        jump(BPF_JEQ, PACKET_OUTGOING.into(), [0, 1]),
        reject(),
    ]);

    // Both branches leave the length of the IP header in the index register.
    let mut ipv4 = vec![load(BPF_B, 9)];
    ipv4.extend(require(IPPROTO_TCP.cast_unsigned()));
    // A later fragment has no TCP header.
    ipv4.extend([load(BPF_H, 6), jump(BPF_JSET, 0x1FFF, [0, 1]), reject()]);
    ipv4.push(instruction(BPF_LDX | BPF_B | BPF_MSH, 0));
    let mut ipv6 = Vec::from(require(ETH_P_IPV6.cast_unsigned()));
    ipv6.push(load(BPF_B, 6));
    ipv6.extend(require(IPPROTO_TCP.cast_unsigned()));
    ipv6.push(instruction(BPF_LDX | BPF_IMM, 40));
    ipv4.push(instruction(BPF_JMP | BPF_JA, ipv6.len() as u32));
    program.push(about_packet(SKF_AD_PROTOCOL));
    program.push(jump(BPF_JEQ, ETH_P_IP.cast_unsigned(), [0, ipv4.len() as u8]));
    program.extend(ipv4.into_iter().chain(ipv6));

    for port_offset in [0, 2] {
        program.push(instruction(BPF_LD | BPF_H | BPF_IND, port_offset));
        for range in &ports.0 {
            program.push(jump(BPF_JGE, range.first.into(), [0, 2]));
            program.push(jump(BPF_JGT, range.last.into(), [1, 0]));
            program.push(instruction(BPF_RET, u32::MAX));
        }
    }
    program.push(reject());
    Ok(program)
}
