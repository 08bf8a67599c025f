//! TLS for the listener and the upstream. It runs above the stamped socket, so stamps are kept.

use std::io::{self, BufRead};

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

/// Is given one read at a time, so that its bytes keep that read's stamp. Returns how the session has ended, if it has.
pub(super) fn decrypt(
    tls: &mut rustls::Connection,
    mut received: &[u8],
    plain: &mut Vec<u8>,
) -> Option<Result<(), io::ErrorKind>> {
    while !received.is_empty() {
        let is_sound = tls.read_tls(&mut received).is_ok() && tls.process_new_packets().is_ok();
        let mut reader = tls.reader();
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
