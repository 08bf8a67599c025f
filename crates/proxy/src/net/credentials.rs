//! Whom a client of ours trusts and who it is, read once for whichever library makes the connection.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// A certificate chain and its key, which are known to belong together.
pub struct Identity {
    pub key: Arc<SingleCertAndKey>,
    chain: Vec<CertificateDer<'static>>,
    /// Two of the libraries take nothing else.
    pem: [Vec<u8>; 2],
}

impl Identity {
    pub fn load(cert_file: Option<&Path>, key_file: Option<&Path>) -> Result<Option<Self>> {
        ensure!(cert_file.is_some() == key_file.is_some(), "a certificate and its key go together");
        let Some((cert_file, key_file)) = cert_file.zip(key_file) else { return Ok(None) };
        let [cert_name, key_name] = [cert_file.display(), key_file.display()];
        let chain = certificates(cert_file)?;
        let key = PrivateKeyDer::from_pem_file(key_file)
            .with_context(|| format!("cannot read a PEM key from {key_name}"))?;
        let key = CertifiedKey::from_der(chain.clone(), key, &provider())
            .with_context(|| format!("{key_name} is not the key of {cert_name}"))?;
        let pem = [std::fs::read(cert_file)?, std::fs::read(key_file)?];
        Ok(Some(Self { key: Arc::new(key.into()), chain, pem }))
    }
}

pub struct Credentials {
    roots: Vec<CertificateDer<'static>>,
    identity: Option<Identity>,
}

impl Credentials {
    /// Without a file, the system's roots are trusted.
    pub fn load(ca_file: Option<&Path>, identity: Option<Identity>) -> Result<Self> {
        let system = || Ok(rustls_native_certs::load_native_certs().certs);
        Ok(Self { roots: ca_file.map_or_else(system, certificates)?, identity })
    }

    fn root_store(&self) -> Result<RootCertStore> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(self.roots.iter().cloned());
        ensure!(!store.is_empty(), "found no root certificate to trust; set a ca_file");
        Ok(store)
    }

    pub fn for_rustls(self) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(self.root_store()?);
        Ok(match self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.key),
            None => builder.with_no_client_auth(),
        })
    }

    pub fn for_ureq(self) -> Result<ureq::tls::TlsConfig> {
        use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
        let convert = |ders: &[CertificateDer]| -> Vec<_> {
            ders.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
        };
        let client = |Identity { chain, pem: [_, key], .. }| {
            PrivateKey::from_pem(&key).map(|key| ClientCert::new_with_certs(&convert(&chain), key))
        };
        Ok(TlsConfig::builder()
            .root_certs(RootCerts::Specific(Arc::new(convert(&self.roots))))
            .client_cert(self.identity.map(client).transpose()?)
            .unversioned_rustls_crypto_provider(provider())
            .build())
    }

    pub fn for_tonic(self) -> Result<tonic::transport::ClientTlsConfig> {
        let config =
            tonic::transport::ClientTlsConfig::new().trust_anchors(self.root_store()?.roots);
        Ok(match self.identity.map(|identity| identity.pem) {
            Some([chain, key]) => config.identity(tonic::transport::Identity::from_pem(chain, key)),
            None => config,
        })
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read the certificates in {}", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}
