//! Access control for clients: TLS and the users file. Both are reloaded while the gateway runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use sealbus_crypto::{Digest, digest};
use tokio_rustls::TlsAcceptor;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::users::Users;
use crate::error::GatewayError;

/// The paths of the files that control access to a gateway.
#[derive(Clone, Default)]
pub struct AccessFiles {
    /// The users file, or `None` to let anyone connect.
    pub users: Option<PathBuf>,
    /// The certificate chain and its key, in PEM, or `None` for plain TCP.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The certificates under which clients' own are accepted, in PEM, or `None` to ask for none.
    pub client_ca: Option<PathBuf>,
}

/// The users and the TLS configuration that are in force. Each is `None` if it has no file.
pub(super) struct AccessControl {
    pub(super) users: Option<Arc<Users>>,
    pub(super) tls: Option<TlsAcceptor>,
}

impl AccessFiles {
    pub(super) fn load_users(&self) -> Result<Option<Arc<Users>>, GatewayError> {
        let load = |path: &PathBuf| {
            let text = fs::read_to_string(path).map_err(|error| bad(path, error))?;
            Users::parse(&text).map(Arc::new).map_err(|cause| bad(path, cause))
        };
        self.users.as_ref().map(load).transpose()
    }

    pub(super) fn load_tls(&self) -> Result<Option<TlsAcceptor>, GatewayError> {
        let Some((chain_path, key_path)) = &self.tls else { return Ok(None) };
        let (chain, provider) = (certificates(chain_path)?, Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let verifier = match &self.client_ca {
            Some(path) => {
                let mut roots = RootCertStore::empty();
                certificates(path)?
                    .into_iter()
                    .try_for_each(|root| roots.add(root))
                    .map_err(|error| bad(path, error))?;
                // The users file says who must have one.
                let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                builder.allow_unauthenticated().build().map_err(|error| bad(path, error))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let key = fs::read(key_path).map_err(|error| bad(key_path, error))?;
        let key =
            PrivateKeyDer::from_pem_slice(&key).map_err(|_| bad(key_path, "it holds no unencrypted key in PEM"))?;
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key))
            .map_err(|error| bad(key_path, format_args!("it does not go with {}: {error}", chain_path.display())))?;
        Ok(Some(Arc::new(config).into()))
    }

    /// The hash of each file, or `None` for one that cannot be read. Comparing them detects a change.
    pub(super) fn file_hashes(&self) -> Vec<Option<Digest>> {
        let paths =
            self.users.iter().chain(&self.client_ca).chain(self.tls.iter().flat_map(|(chain, key)| [chain, key]));
        paths.map(|path| fs::read(path).ok().map(|bytes| digest(&[&bytes]))).collect()
    }
}

/// The common name of a certificate's subject.
pub(super) fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    Some(Certificate::from_der(certificate).ok()?.tbs_certificate().subject().common_name().ok()??.into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, GatewayError> {
    let all: Vec<_> =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(|error| bad(path, error))?;
    if all.is_empty() { Err(bad(path, "it holds no certificate in PEM")) } else { Ok(all) }
}

fn bad(path: &Path, cause: impl ToString) -> GatewayError {
    GatewayError::BadFile { path: path.into(), cause: cause.to_string() }
}
