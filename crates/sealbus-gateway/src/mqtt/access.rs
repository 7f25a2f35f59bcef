//! Access control for clients: TLS and the users file. Both are reloaded while the gateway runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sealbus_crypto::{Digest, digest};
use tokio_rustls::TlsAcceptor;

use super::users::Users;
use crate::error::GatewayError;

/// The paths of the files that control access to a gateway.
#[derive(Clone, Default)]
pub struct AccessFiles {
    /// The users file, or `None` to let anyone connect.
    pub users: Option<PathBuf>,
    /// The certificate chain and its key, in PEM, or `None` for plain TCP.
    pub tls: Option<(PathBuf, PathBuf)>,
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
        let chain: Vec<_> = CertificateDer::pem_file_iter(chain_path)
            .and_then(Iterator::collect)
            .map_err(|error| bad(chain_path, error))?;
        if chain.is_empty() {
            return Err(bad(chain_path, "it holds no certificate in PEM"));
        }
        let key = fs::read(key_path).map_err(|error| bad(key_path, error))?;
        let key =
            PrivateKeyDer::from_pem_slice(&key).map_err(|_| bad(key_path, "it holds no unencrypted key in PEM"))?;
        let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| bad(key_path, format_args!("it does not go with {}: {error}", chain_path.display())))?;
        Ok(Some(Arc::new(config).into()))
    }

    /// The hash of each file, or `None` for one that cannot be read. Comparing them detects a change.
    pub(super) fn file_hashes(&self) -> Vec<Option<Digest>> {
        let paths = self.users.iter().chain(self.tls.iter().flat_map(|(chain, key)| [chain, key]));
        paths.map(|path| fs::read(path).ok().map(|bytes| digest(&[&bytes]))).collect()
    }
}

fn bad(path: &Path, cause: impl ToString) -> GatewayError {
    GatewayError::BadFile { path: path.into(), cause: cause.to_string() }
}
