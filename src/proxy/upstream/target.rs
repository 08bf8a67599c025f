//! One upstream address, and how to talk to it.

use std::sync::Arc;

use anyhow::Result;

use crate::config::{Config, HostHeader, Http2Connections, Reuse, UpstreamUrl};
use crate::net::tls::{ClientTls, HTTP1, HTTP2};
use crate::net::{Connection, dial};
use crate::proxy::failure::Failure;
use crate::proxy::headers::Host;

pub struct Target {
    pub url: UpstreamUrl,
    rewrites_host: bool,
    pub reuses_http1: bool,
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
    pub fn new(url: &UpstreamUrl, config: &Arc<Config>) -> Result<Self> {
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
            config: Arc::clone(config),
            tls: tls.map(|tls| {
                [&[HTTP1][..], &[HTTP2], &[HTTP2, HTTP1]].map(|offer| tls.offering(offer))
            }),
        })
    }

    pub fn shares_http2(&self) -> bool {
        self.config.forwarding.http2_connections == Http2Connections::Shared
    }

    pub fn host(&self) -> Host<'_> {
        Host { url: &self.url, is_rewritten: self.rewrites_host }
    }

    pub async fn dial(&self, offer: Offer) -> Result<Connection, Failure> {
        let tls = self.tls.as_ref().map(|by_offer| &by_offer[offer as usize]);
        match tokio::time::timeout(self.config.timeouts.connect.0, dial(&self.url, tls)).await {
            Ok(dialled) => dialled.map_err(|error| Failure::of_dial(&error)),
            Err(_) => Err(Failure::CONNECT_TIMED_OUT.reported(&self.url)),
        }
    }
}
