//! Listeners, connections, TLS and arrival stamps. Knows nothing of LLMs.

mod connection;
mod dial;
mod stamped;
pub mod tls;
mod wire;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

pub use connection::Connection;
pub use dial::{DialError, dial};
pub use stamped::{Stamped, clock_name};
pub use wire::Wire;

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

/// Binds a non-blocking listener. Accepted sockets inherit its options, so a request that
/// waits in the accept queue is stamped too.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    stamped::prepare(&socket, true);
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Accepts the next connection. Errors are waited out, so that running out of descriptors neither
/// ends the process nor spins it.
pub async fn accept(listener: &tokio::net::TcpListener) -> tokio::net::TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                crate::base::diagnostics::warn_rarely("cannot accept connections", &error);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

/// Grows the descriptor table now. Once there are several threads, each doubling of it stops the
/// thread that opens a socket for some ten milliseconds.
pub fn reserve_descriptors(count: usize) {
    _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), count.try_into().unwrap_or(i32::MAX));
}

/// Raises the soft limit on open files as far as it goes, and returns it.
pub fn raise_descriptor_limit() -> io::Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // macOS reports no hard limit, yet refuses more than 10,240.
    let mut wishes = [hard.min(1 << 20), 10_240].into_iter().filter(|wish| *wish > soft);
    Ok(wishes.find(|wish| setrlimit(Resource::RLIMIT_NOFILE, *wish, hard).is_ok()).unwrap_or(soft))
}
