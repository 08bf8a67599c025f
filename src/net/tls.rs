//! TLS for the listener and the upstream. It runs above the stamped socket, so stamps are kept.

use std::io::{self, BufRead, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig};

use crate::config::{ListenerTls, UpstreamTls};

pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub fn for_listener(files: &ListenerTls) -> Result<Option<Arc<ServerConfig>>> {
    let (Some(cert), Some(key)) = (&files.cert_file, &files.key_file) else { return Ok(None) };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(cert)?, private_key(key)?)
        .with_context(|| format!("{} is not the key of {}", key.display(), cert.display()))?;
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
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &files.ca_file {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        ensure!(!roots.is_empty(), "found no root certificate to trust; set upstream_tls.ca_file");
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let config = match (&files.cert_file, &files.key_file) {
            (Some(cert), Some(key)) => {
                builder.with_client_auth_cert(certificates(cert)?, private_key(key)?).with_context(
                    || format!("{} is not the key of {}", key.display(), cert.display()),
                )?
            }
            _ => builder.with_no_client_auth(),
        };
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

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read the certificates in {}", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path)
        .with_context(|| format!("cannot read a PEM key from {}", path.display()))
}
