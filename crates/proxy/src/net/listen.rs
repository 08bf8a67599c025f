//! Listening and accepting, and the options that every socket gets.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::kernel;

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

/// Binds a non-blocking listener. Accepted sockets inherit its options, so a request that
/// waits in the accept queue is stamped too.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let is_everywhere = address.is_ipv6() && address.ip().is_unspecified();
    match bind(address) {
        // This kernel has no IPv6.
        Err(error)
            if is_everywhere
                && error.raw_os_error() == Some(rustix::io::Errno::AFNOSUPPORT.raw_os_error()) =>
        {
            bind((std::net::Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        bound => bound,
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    prepare(&socket, true);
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
                crate::runtime::diagnostics::warn_rarely("cannot accept connections", &error);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

/// Sets a socket up for token streams. It still carries traffic if it refuses any of this.
pub fn prepare(socket: &impl AsFd, peer_may_vanish: bool) {
    kernel::enable_stamps(socket);
    _ = SockRef::from(socket).set_tcp_nodelay(true);
    if peer_may_vanish {
        // With no deadline on silence, only the kernel can notice that.
        let probes = TcpKeepalive::new().with_time(Duration::from_secs(60));
        _ = SockRef::from(socket).set_tcp_keepalive(&probes);
    }
}
