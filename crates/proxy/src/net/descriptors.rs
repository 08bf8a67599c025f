//! The process's file descriptors, of which traffic must leave some to the admin listener.

use std::io;
use std::os::fd::AsRawFd;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// For the admin listener, the log and telling clients that they are refused.
pub const RESERVED: u64 = 160;

/// How far a descriptor's number reaches into the reserve. The kernel hands out the lowest that is
/// free, so the number tells how many are left without any counting.
#[derive(PartialEq, PartialOrd)]
pub enum Scarcity {
    None,
    /// It is in the reserve, and may only be used to tell a client that it is refused.
    Short,
    Spent,
}

pub fn scarcity(socket: &impl AsRawFd) -> Scarcity {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    let reserve = RESERVED.min(limit / 4);
    match limit.saturating_sub(socket.as_raw_fd().unsigned_abs().into()) {
        left if left > reserve => Scarcity::None,
        left if left > reserve * 2 / 3 => Scarcity::Short,
        _ => Scarcity::Spent,
    }
}

/// Grows the descriptor table now. Once there are several threads, each doubling of it stops the
/// thread that opens a socket for some ten milliseconds.
pub fn grow_table(count: usize) {
    _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), count.try_into().unwrap_or(i32::MAX));
}

/// Raises the soft limit on open files as far as it goes, and returns it.
pub fn raise_limit() -> io::Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // macOS reports no hard limit, yet refuses more than 10,240.
    let mut wishes = [hard.min(1 << 20), 10_240].into_iter().filter(|wish| *wish > soft);
    Ok(wishes.find(|wish| setrlimit(Resource::RLIMIT_NOFILE, *wish, hard).is_ok()).unwrap_or(soft))
}
