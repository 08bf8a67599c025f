//! One upstream address, and how to talk to it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;

use crate::failure::Failure;
use crate::net::tls::{ClientTls, HTTP1, HTTP2};
use crate::net::{Connection, dial};
use base::config::{Config, HostHeader, Http2Connections, Reuse, UpstreamUrl};
use base::time::Stamp;

/// A Kubernetes Service chooses a pod for each connection, and leaves out the pods that are ending.
/// A connection that we kept for longer would carry new clients' requests to such a pod.
const LONGEST_REUSE: Duration = Duration::from_secs(1);

pub struct Target {
    pub url: UpstreamUrl,
    /// Whether the upstream's name replaces the client's `Host`.
    pub rewrites_host: bool,
    pub reuses_http1: bool,
    /// A connection that is older than this is given no further request.
    longest_reuse: Option<Duration>,
    pub outages: Option<watch::Sender<()>>,
    pub config: Arc<Config>,
    /// By `Offer`.
    tls: Option<[ClientTls; 3]>,
}

/// The HTTP versions that a new connection may turn out to speak.
#[derive(Clone, Copy, PartialEq)]
pub enum Offer {
    Http1,
    Http2,
    Either,
}

impl Target {
    /// `outages` is signalled whenever the address refuses a connection.
    pub fn new(
        url: &UpstreamUrl,
        config: &Arc<Config>,
        outages: Option<watch::Sender<()>>,
    ) -> Result<Self> {
        let tls =
            url.is_tls.then(|| ClientTls::new(&config.upstream_tls, url.host())).transpose()?;
        let forwarding = &config.forwarding;
        Ok(Self {
            url: url.clone(),
            rewrites_host: match forwarding.host_header {
                HostHeader::Auto => url.is_tls,
                setting => setting == HostHeader::Rewrite,
            },
            reuses_http1: match forwarding.reuse_connections {
                // On loopback a new connection is cheap, and cannot race the server's keep-alive.
                Reuse::Auto => url.is_tls || !url.is_loopback(),
                setting => setting == Reuse::Always,
            },
            // A TLS handshake for each request would add its round trips to every first token.
            longest_reuse: (forwarding.reuse_connections == Reuse::Auto
                && !url.is_tls
                && !url.is_loopback())
            .then_some(LONGEST_REUSE),
            outages,
            config: Arc::clone(config),
            tls: tls.map(|tls| {
                [&[HTTP1][..], &[HTTP2], &[HTTP2, HTTP1]].map(|offer| tls.offering(offer))
            }),
        })
    }

    pub fn shares_http2(&self) -> bool {
        self.config.forwarding.http2_connections == Http2Connections::Shared
    }

    pub fn may_reuse(&self, opened: Stamp, now: Stamp) -> bool {
        self.longest_reuse.is_none_or(|longest| now.since(opened) < longest)
    }

    pub async fn dial(&self, offer: Offer) -> Result<Connection, Failure> {
        let tls = self.tls.as_ref().map(|by_offer| &by_offer[offer as usize]);
        match tokio::time::timeout(self.config.timeouts.connect.0, dial(&self.url, tls)).await {
            Ok(dialled) => dialled.map_err(|error| {
                if let Some(outages) = self.outages.as_ref().filter(|_| error.is_refusal()) {
                    outages.send_replace(());
                }
                Failure::of_dial(&error)
            }),
            Err(_) => Err(Failure::CONNECT_TIMED_OUT.reported(&self.url)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_to_a_service_takes_requests_for_a_second() {
        let may_reuse = |url: &str, ms| {
            let target = Target::new(&url.parse().unwrap(), &Arc::default(), None).unwrap();
            target.may_reuse(Stamp::default(), Stamp::default() + Duration::from_millis(ms))
        };
        assert!(may_reuse("http://vllm:8000", 900) && !may_reuse("http://vllm:8000", 1100));
        assert!(may_reuse("http://127.0.0.1:8001", 60_000));
    }
}
