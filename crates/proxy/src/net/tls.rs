//! TLS for the listener and the upstream. It runs above the stamped socket, so stamps are kept.

use std::io::{self, BufRead, Write};

use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, ServerConfig};

use super::credentials::{Credentials, Identity, provider};
use base::config::{ListenerTls, UpstreamTls};

pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

pub fn for_listener(files: &ListenerTls) -> Result<Option<Arc<ServerConfig>>> {
    let identity = Identity::load(files.cert_file.as_deref(), files.key_file.as_deref())?;
    let Some(identity) = identity else { return Ok(None) };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(identity.key);
    config.alpn_protocols = vec![HTTP2.into(), HTTP1.into()];
    Ok(Some(Arc::new(config)))
}

#[derive(Clone)]
pub struct ClientTls {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
}

impl ClientTls {
    pub fn new(files: &UpstreamTls, host: &str) -> Result<Self> {
        let identity = Identity::load(files.cert_file.as_deref(), files.key_file.as_deref())?;
        let config = Credentials::load(files.ca_file.as_deref(), identity)?.for_rustls()?;
        let name = files.server_name.as_deref().unwrap_or(host).to_owned();
        let name = name.try_into().context("the upstream's name cannot be used for TLS")?;
        Ok(Self { config: Arc::new(config), name })
    }

    pub fn offering(&self, protocols: &[&[u8]]) -> Self {
        let mut config = ClientConfig::clone(&self.config);
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        Self { config: Arc::new(config), name: self.name.clone() }
    }

    pub(super) fn session(&self) -> io::Result<ClientConnection> {
        ClientConnection::new(Arc::clone(&self.config), self.name.clone()).map_err(io::Error::other)
    }
}

/// One connection's TLS. It is fed a read at a time, so that its bytes keep that read's stamp.
pub(super) struct Session(rustls::Connection);

impl Session {
    pub fn new(mut tls: rustls::Connection) -> Self {
        // The outbox bounds what it is given.
        tls.set_buffer_limit(None);
        Self(tls)
    }

    pub fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    pub fn chose_http2(&self) -> bool {
        self.0.alpn_protocol() == Some(HTTP2)
    }

    pub fn failure(&mut self) -> Option<io::Error> {
        self.0.process_new_packets().err().map(io::Error::other)
    }

    /// Returns how the session has ended, if it has.
    pub fn decrypt(
        &mut self,
        mut received: &[u8],
        plain: &mut Vec<u8>,
    ) -> Option<Result<(), io::ErrorKind>> {
        while !received.is_empty() {
            let is_sound =
                self.0.read_tls(&mut received).is_ok() && self.0.process_new_packets().is_ok();
            let mut reader = self.0.reader();
            while let Ok(bytes) = reader.fill_buf() {
                let count = bytes.len();
                if count == 0 {
                    return Some(Ok(()));
                }
                plain.extend_from_slice(bytes);
                reader.consume(count);
            }
            if !is_sound {
                return Some(Err(io::ErrorKind::InvalidData));
            }
        }
        None
    }

    pub fn owes_bytes(&self) -> bool {
        self.0.wants_write()
    }

    /// Takes all of `plain`, and writes once.
    pub fn send(&mut self, plain: Vec<u8>, socket: &mut impl Write) -> io::Result<usize> {
        self.0.writer().write_all(&plain)?;
        self.0.write_tls(socket)
    }

    pub fn close(&mut self) {
        self.0.send_close_notify();
    }
}
