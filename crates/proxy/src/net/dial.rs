//! Connects to the configured upstream. Its name is resolved anew each time, and never cached.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Mutex;

use super::connection::Connection;
use super::descriptors::{self, Scarcity};
use super::listen::prepare;
use super::tls::ClientTls;
use base::config::UpstreamUrl;

/// How long one address may stay silent before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Resolve(io::Error),
    #[error(transparent)]
    Connect(io::Error),
    #[error(transparent)]
    Tls(io::Error),
}

pub async fn dial(url: &UpstreamUrl, tls: Option<&ClientTls>) -> Result<Connection, DialError> {
    let addresses = resolve(url).await.map_err(DialError::Resolve)?;
    let stream = connect_any(addresses).await.map_err(DialError::Connect)?;
    let connection = Connection::new(stream);
    if let Some(tls) = tls {
        connection.secure(tls.session().map_err(DialError::Tls)?).await.map_err(DialError::Tls)?;
    }
    Ok(connection)
}

/// The proxy that the usual variables name for a request of our own. `HTTPS_PROXY` is not for plain
/// HTTP, and none is for this host.
pub fn proxy_for(url: &http::Uri) -> Option<ureq::Proxy> {
    let host = url.host()?.trim_matches(['[', ']']);
    let is_local = host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    let names = [format!("{}_proxy", url.scheme_str()?), "all_proxy".into()];
    let variable = |name: &str| {
        let mut values = [name, &name.to_uppercase()].map(std::env::var).into_iter().flatten();
        values.find(|value| !value.is_empty())
    };
    let is_exempt = ureq::Proxy::try_from_env().is_some_and(|proxy| proxy.is_no_proxy(url));
    let address =
        names.iter().find_map(|name| variable(name)).filter(|_| !is_local && !is_exempt)?;
    ureq::Proxy::new(&address).ok()
}

async fn resolve(url: &UpstreamUrl) -> io::Result<Vec<SocketAddr>> {
    if url.is_localhost() {
        // The sidecar's usual upstream should not cost a trip to the resolver's thread.
        let both: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        return Ok(both.map(|ip| SocketAddr::new(ip, url.port)).into());
    }
    static RESOLVER: Resolver = Resolver(Mutex::const_new(None));
    let look_up = async { Ok(tokio::net::lookup_host((url.host(), url.port)).await?.collect()) };
    RESOLVER.resolve(url, look_up).await
}

/// Lets the dials that wait at the same time share one lookup. Each lookup takes a thread, and a burst
/// of requests would otherwise start hundreds: enough to have a small container killed for memory.
struct Resolver(Mutex<Option<Lookup>>);

struct Lookup {
    url: UpstreamUrl,
    ended: Instant,
    found: Result<Vec<SocketAddr>, Arc<io::Error>>,
}

impl Resolver {
    async fn resolve(
        &self,
        url: &UpstreamUrl,
        look_up: impl Future<Output = io::Result<Vec<SocketAddr>>>,
    ) -> io::Result<Vec<SocketAddr>> {
        let began = Instant::now();
        let mut latest = self.0.lock().await;
        let lookup = match latest.take().filter(|it| it.url == *url && it.ended > began) {
            Some(shared) => shared,
            None => {
                let found = look_up.await.map_err(Arc::new);
                Lookup { url: url.clone(), ended: Instant::now(), found }
            }
        };
        latest.insert(lookup).found.clone().map_err(|error| io::Error::new(error.kind(), error))
    }
}

/// Returns the first connection that succeeds, or the first error.
async fn connect_any(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    if let [only] = *addresses {
        return connect(only).await;
    }
    let mut waiting = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut first_error = None;
    loop {
        attempts.extend(waiting.next().map(connect));
        match tokio::time::timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => _ = first_error.get_or_insert(error),
            Ok(None) => return Err(first_error.unwrap_or(io::ErrorKind::NotFound.into())),
            Err(_) => {}
        }
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if descriptors::scarcity(&socket) > Scarcity::None {
        return Err(nix::errno::Errno::EMFILE.into());
    }
    prepare(&socket, !address.ip().is_loopback());
    let stream = socket.connect(address).await?;
    // With nothing listening on a local port, TCP can connect a socket to itself.
    if stream.local_addr()? == address {
        _ = socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO));
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

impl DialError {
    /// Nothing listens at the address.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn a_burst_shares_one_lookup_and_a_later_dial_makes_its_own() {
        let (resolver, lookups) = (Resolver(Mutex::new(None)), Cell::new(0));
        let url: UpstreamUrl = "http://engine:8000".parse().unwrap();
        let dial = || {
            resolver.resolve(&url, async {
                lookups.set(lookups.get() + 1);
                tokio::task::yield_now().await;
                Ok(vec![SocketAddr::from(([10, 0, 0, lookups.get()], 8000))])
            })
        };
        let burst = futures_util::future::join_all((0..20).map(|_| dial())).await;
        assert!(burst.into_iter().all(|it| it.unwrap()[0].to_string() == "10.0.0.1:8000"));
        assert_eq!(dial().await.unwrap()[0].to_string(), "10.0.0.2:8000");
    }
}
