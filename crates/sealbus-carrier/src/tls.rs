//! TLS to servers that are not Sealbus's own. They may lack version 1.3 and post-quantum key exchange.

use std::io;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys, RootCertStore};
use sealbus_net::blocking;
use sealbus_proto::wire::carrier::{CarrierAccess, Credentials};

use crate::health::failure;

/// Makes the TLS configuration for a carrier. `None` if it is reached in the clear.
pub(crate) async fn for_carrier(via: &CarrierAccess) -> io::Result<Option<Arc<ClientConfig>>> {
    if !via.uses_tls() {
        return Ok(None);
    }
    let credentials = via.credentials.clone();
    blocking(move || config(&credentials)).await.map(|config| Some(config.into()))
}

/// Makes a TLS configuration from credentials. It may block, as [`roots`] does.
pub fn config(credentials: &Credentials) -> io::Result<ClientConfig> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let builder = builder.map_err(failure)?.with_root_certificates(roots(credentials)?);
    match (&credentials.certificate, &credentials.key) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(chain), Some(key)) => {
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
            let key = key.map_err(|_| failure("the key is not PEM, or it is encrypted"))?;
            let key = provider.key_provider.load_private_key(key).map_err(failure)?;
            let own = CertifiedKey::new(certificates(chain, "certificate")?, key);
            // Only the server needs to read the certificate. It may be of version 1, as OpenSSL 3.0 makes them.
            if own.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
                return Err(failure("the key is not that of the certificate"));
            }
            Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))))
        }
        _ => Err(failure("a certificate and a key go together")),
    }
}

/// The roots that credentials trust. Without a `ca` it reads the machine's own, which may block.
pub fn roots(credentials: &Credentials) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    match &credentials.ca {
        Some(pem) => certificates(pem, "ca")?.into_iter().try_for_each(|root| roots.add(root)).map_err(failure)?,
        None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
    }
    match roots.is_empty() {
        true => Err(failure("this machine has no root certificates; install ca-certificates, or name a CA")),
        false => Ok(roots),
    }
}

fn certificates(pem: &str, what: &str) -> io::Result<Vec<CertificateDer<'static>>> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::ok).collect();
    all.filter(|all| !all.is_empty()).ok_or_else(|| failure(format!("the {what} holds no certificate in PEM")))
}
