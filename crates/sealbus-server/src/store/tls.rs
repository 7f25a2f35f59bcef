//! Checking PostgreSQL's certificate as libpq does, which accepts more than a web client would.

use std::io;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use sealbus_proto::wire::carrier::Credentials;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;

/// The usual checks, with libpq's three exceptions: a self-signed certificate that is itself in `sslrootcert`, a common
/// name where there is no other, and `verify-ca`.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    roots: Vec<CertificateDer<'static>>,
    takes_any_name: bool,
}

/// Makes the TLS configuration for a store. It may block, to read the machine's root certificates.
pub(super) fn config(credentials: &Credentials, takes_any_name: bool) -> io::Result<ClientConfig> {
    let roots = Arc::new(sealbus_carrier::tls::roots(credentials)?);
    let mut config = sealbus_carrier::tls::config(credentials)?;
    let usual = WebPkiServerVerifier::builder_with_provider(roots, config.crypto_provider().clone()).build();
    let roots =
        credentials.ca.iter().flat_map(|pem| CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()).collect();
    let verifier = Verifier { usual: usual.map_err(io::Error::other)?, roots, takes_any_name };
    config.dangerous().set_certificate_verifier(Arc::new(verifier));
    // PostgreSQL 17 requires this where TLS comes first.
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok(config)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // Each of these errors comes only after the dates have been checked, and those of names after the chain too.
        match self.usual.verify_server_cert(leaf, chain, name, ocsp, now) {
            Err(Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => {}
            Err(Error::InvalidCertificate(CertificateError::Other(cause)))
                if cause.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
            {
                if !self.roots.contains(leaf) {
                    return Err(Error::General("its certificate is self-signed; name that file as sslrootcert".into()));
                }
            }
            outcome => return outcome,
        }
        if !self.takes_any_name && !sole_common_name(leaf).is_some_and(|own| own.eq_ignore_ascii_case(&name.to_str())) {
            rustls::client::verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

/// A certificate's common name, unless it has alternative names.
fn sole_common_name(leaf: &CertificateDer<'_>) -> Option<String> {
    let certificate = Certificate::from_der(leaf).ok()?;
    let content = certificate.tbs_certificate();
    content.get_extension::<SubjectAltName>().ok()?.is_none().then_some(())?;
    Some(content.subject().common_name().ok()??.into())
}
