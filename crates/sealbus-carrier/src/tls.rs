//! TLS to servers that are not Sealbus's own. They may lack version 1.3 and post-quantum key exchange.

use std::io;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use sealbus_net::blocking;
use sealbus_proto::wire::carrier::{CarrierAccess, Credentials};

use crate::health::failure;

/// Makes the TLS configuration for a carrier. `None` if it is reached in the clear.
pub(crate) async fn for_carrier(via: &CarrierAccess) -> io::Result<Option<Arc<ClientConfig>>> {
    if !via.carrier.url.is_tls && !via.credentials.calls_for_tls() {
        return Ok(None);
    }
    let credentials = via.credentials.clone();
    blocking(move || config(&credentials)).await.map(|config| Some(config.into()))
}

/// Makes a TLS configuration from credentials. Without a `ca` it reads the machine's own roots, which may block.
pub fn config(Credentials { ca, certificate, key, .. }: &Credentials) -> io::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match ca {
        Some(pem) => certificates(pem, "ca")?.into_iter().try_for_each(|root| roots.add(root)).map_err(failure)?,
        None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
    }
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(failure)?.with_root_certificates(roots);
    match (certificate, key) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(chain), Some(key)) => {
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| failure("the key is not PEM"))?;
            builder.with_client_auth_cert(certificates(chain, "certificate")?, key).map_err(failure)
        }
        _ => Err(failure("a certificate and a key go together")),
    }
}

fn certificates(pem: &str, what: &str) -> io::Result<Vec<CertificateDer<'static>>> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::ok).collect();
    all.filter(|all| !all.is_empty()).ok_or_else(|| failure(format!("the {what} holds no certificate in PEM")))
}
