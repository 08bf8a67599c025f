//! What Linux tells about received bytes. Elsewhere, reads have no stamp.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::net::TcpStream;

use super::arrivals::Totals;
use crate::runtime::clock;
use base::time::Stamp;

static HAS_STAMPS: AtomicBool = AtomicBool::new(cfg!(target_os = "linux"));

/// `kernel` for receive timestamps, or `read` for the time of each read.
pub fn clock_name() -> &'static str {
    if has_stamps() { "kernel" } else { "read" }
}

pub fn has_stamps() -> bool {
    HAS_STAMPS.load(Relaxed)
}

#[derive(Clone, Copy)]
pub struct Received {
    pub count: usize,
    /// When the last segment arrived of those that the kernel keeps together with the last byte.
    pub stamp: Option<Stamp>,
    pub read_at: Stamp,
}

pub use platform::{delay_acknowledgements, enable_stamps, peek, receive, totals};

#[cfg(target_os = "linux")]
mod platform {
    use std::os::fd::AsRawFd;
    use std::sync::OnceLock;

    use nix::sys::socket::sockopt::ReceiveTimestampns;
    use nix::sys::socket::{ControlMessageOwned, MsgFlags, getsockopt, recvmsg, setsockopt};
    use nix::sys::time::TimeValLike;
    use nix::{getsockopt_impl, libc, sockopt_impl};

    use super::*;
    use crate::runtime::clock::from_kernel;
    use crate::runtime::diagnostics::completes;

    pub fn enable_stamps(socket: &impl AsFd) {
        // Fixes the start of our own clock, so that no stamp can lie before it.
        clock::now();
        if setsockopt(socket, ReceiveTimestampns, &true).is_err() {
            HAS_STAMPS.store(false, Relaxed);
        }
    }

    pub fn receive(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<Received> {
        receive_with(MsgFlags::empty(), stream, buffer)
    }

    /// What `receive` would return. Nothing is taken or copied.
    pub fn peek(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<Received> {
        receive_with(MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC, stream, buffer)
    }

    fn receive_with(
        flags: MsgFlags,
        stream: &TcpStream,
        buffer: &mut [u8],
    ) -> io::Result<Received> {
        #[repr(align(8))]
        struct Control([u8; 64]);

        let mut control = Control([0; 64]);
        let mut slices = [io::IoSliceMut::new(buffer)];
        // At an end of file, gVisor leaves both this buffer and its length as they were. So it starts
        // as a well-formed message without content.
        control.0[..size_of::<usize>()].copy_from_slice(&size_of::<libc::cmsghdr>().to_ne_bytes());
        let message = recvmsg::<()>(stream.as_raw_fd(), &mut slices, Some(&mut control.0), flags)?;
        let read_at = clock::now();
        let stamp = match message.cmsgs().ok().and_then(|mut controls| controls.next()) {
            Some(ControlMessageOwned::ScmTimestampns(time)) => {
                Some(from_kernel(time.num_nanoseconds(), read_at))
            }
            _ => None,
        };
        // Some sandboxes accept the option and never stamp, so the metric follows what reads bring.
        if message.bytes > 0 && HAS_STAMPS.load(Relaxed) != stamp.is_some() {
            HAS_STAMPS.store(stamp.is_some(), Relaxed);
        }
        Ok(Received { count: message.bytes, stamp, read_at })
    }

    /// The start of `struct tcp_info`, which has been this long since Linux 4.6.
    #[derive(Clone, Copy, Debug)]
    #[repr(C)]
    pub struct Counters {
        state: u8,
        _earlier: [u8; 127],
        bytes_received: u64,
        _between: [u32; 4],
        data_segments_in: u32,
        _data_segments_out: u32,
    }

    const ESTABLISHED: u8 = 1;

    sockopt_impl!(TcpInfo, GetOnly, libc::IPPROTO_TCP, libc::TCP_INFO, Counters);

    pub fn totals(stream: &TcpStream) -> Option<Totals> {
        static IS_WHOLE: OnceLock<bool> = OnceLock::new();
        // nix panics if the kernel's answer is shorter, and has no other way to tell.
        let is_whole = || completes(|| _ = getsockopt(stream, TcpInfo));
        IS_WHOLE.get_or_init(is_whole).then_some(())?;
        // A sandbox can answer with zeros.
        let counters = getsockopt(stream, TcpInfo).ok().filter(|it| it.data_segments_in > 0)?;
        Some(Totals {
            segments: counters.data_segments_in,
            bytes: counters.bytes_received,
            is_closed: counters.state != ESTABLISHED,
        })
    }

    /// Turning this off sends any acknowledgement that is owed.
    pub fn delay_acknowledgements(socket: &impl AsFd, delays: bool) {
        _ = socket2::SockRef::from(socket).set_tcp_quickack(!delays);
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use super::*;

    pub fn enable_stamps(_: &impl AsFd) {}

    pub fn receive(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<Received> {
        let count = io::Read::read(&mut &*socket2::SockRef::from(stream), buffer)?;
        let read_at = clock::now();
        Ok(Received { count, stamp: None, read_at })
    }

    pub fn peek(_: &TcpStream, _: &mut [u8]) -> io::Result<Received> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn totals(_: &TcpStream) -> Option<Totals> {
        None
    }

    pub fn delay_acknowledgements(_: &impl AsFd, _: bool) {}
}
