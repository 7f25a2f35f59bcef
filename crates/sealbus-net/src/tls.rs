//! TLS for data links: version 1.3 only, hybrid post-quantum key exchange only, and certificates on both sides.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use sealbus_crypto::certificate::{Certificate, CertificateKey, node_of_server_name, server_name};
use sealbus_crypto::{Digest, digest};
use sealbus_model::NodeId;
use sealbus_proto::wire::data::ALPN;
use sealbus_proto::wire::enrol::Identity;
use sealbus_proto::wire::snapshot::{NodeConfig, Roots};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Clock;

/// The first byte of every TLS connection, and of no management link. It lets the two share a port.
pub const FIRST_BYTE: u8 = 0x16;

/// A TLS connection, on either side.
pub type Stream = tokio_rustls::TlsStream<TcpStream>;

/// The certificate that a node presents, and the roots that it trusts.
///
/// Make it from the newest snapshot, so that a renewed certificate is used at once.
#[derive(Debug)]
pub struct Credentials<'a> {
    pub key: &'a CertificateKey,
    pub certificate: &'a Certificate,
    /// The source of the trusted roots, and of the certificate's issuers.
    pub config: &'a NodeConfig,
    pub clock: &'a Arc<Clock>,
}

impl<'a> Credentials<'a> {
    /// The node's own credentials. A peer of a mesh has others.
    pub fn of_node(identity: &'a Identity, config: &'a NodeConfig, clock: &'a Arc<Clock>) -> Self {
        Self { key: identity.certificate_key_for(config.keys), certificate: &config.certificate, config, clock }
    }

    /// Makes the client's handshake, and checks that the server is `relay`.
    pub async fn connect(&self, stream: TcpStream, relay: NodeId) -> io::Result<Stream> {
        let mut config = ClientConfig::builder_with_details(provider(), self.clock.clone())
            .with_protocol_versions(&[&TLS13])
            .and_then(|builder| {
                builder
                    .with_root_certificates(self.root_store([self.config.roots_for(relay)]))
                    .with_client_auth_cert(self.chain(), self.key())
            })
            .map_err(io::Error::other)?;
        config.alpn_protocols = vec![ALPN.to_vec()];
        // A resumed session would skip the check of a certificate that may have expired since.
        config.resumption = Resumption::disabled();
        config.enable_sni = false;
        let name = ServerName::try_from(server_name(relay)).map_err(io::Error::other)?;
        let stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await?;
        check_key(self.config.refused_keys.get(&relay), stream.get_ref().1.peer_certificates())?;
        Ok(stream.into())
    }

    /// Makes the server's side, which accepts nodes of this domain and of its partners.
    pub fn acceptor(&self) -> io::Result<Acceptor> {
        let NodeConfig { roots, foreign_roots, neighbours, .. } = self.config;
        // Without hints, an unauthenticated client is not told which domains this one deals with.
        let verifier_of = |root_store: RootCertStore| {
            WebPkiClientVerifier::builder_with_provider(root_store.into(), provider())
                .clear_root_hint_subjects()
                .build()
        };
        let verifier = verifier_of(self.root_store([roots].into_iter().chain(foreign_roots.values())))
            .map_err(io::Error::other)?;
        let own = verifier_of(self.root_store([roots])).map_err(io::Error::other)?;
        let foreign = neighbours.iter().filter_map(|neighbour| {
            Some((neighbour.id, verifier_of(self.root_store([foreign_roots.get(neighbour.name.domain())?])).ok()))
        });
        let mut config = ServerConfig::builder_with_details(provider(), self.clock.clone())
            .with_protocol_versions(&[&TLS13])
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(self.chain(), self.key()))
            .map_err(io::Error::other)?;
        config.alpn_protocols = vec![ALPN.to_vec()];
        config.send_tls13_tickets = 0;
        Ok(Acceptor {
            config: config.into(),
            own,
            foreign: Arc::new(foreign.collect()),
            refused_keys: self.config.refused_keys.clone().into(),
            clock: self.clock.clone(),
        })
    }

    /// Collects the roots of these domains. A domain has two at most, and one that cannot be parsed is left out.
    fn root_store(&self, domains: impl IntoIterator<Item = &'a Roots>) -> RootCertStore {
        let trusted = domains.into_iter().flat_map(|roots| roots.trusted(self.clock.now()).iter().take(2));
        let mut root_store = RootCertStore::empty();
        root_store.add_parsable_certificates(trusted.map(|root| CertificateDer::from(root.as_ref())));
        root_store
    }

    fn chain(&self) -> Vec<CertificateDer<'static>> {
        [&self.certificate.der]
            .into_iter()
            .chain(self.config.issuers_at(self.clock.now()))
            .map(|der| der.to_vec().into())
            .collect()
    }

    fn key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.expose_pkcs8(self.certificate.algorithm).to_vec().into())
    }
}

/// The server's side of data links' handshakes.
#[derive(Debug, Clone)]
pub struct Acceptor {
    config: Arc<ServerConfig>,
    /// The verifier for nodes of this domain.
    own: Verifier,
    /// The verifier for each neighbour in another domain. `None` if that domain's root is unusable.
    foreign: Arc<BTreeMap<NodeId, Option<Verifier>>>,
    /// The keys that nodes have replaced.
    refused_keys: Arc<BTreeMap<NodeId, Vec<Digest>>>,
    clock: Arc<Clock>,
}

/// A checker of client certificates against some roots.
type Verifier = Arc<dyn ClientCertVerifier>;

impl Acceptor {
    /// Makes the handshake. Returns the connection, and the node whose certificate the client proved.
    pub async fn accept(&self, stream: TcpStream) -> io::Result<(Stream, NodeId)> {
        let stream = TlsAcceptor::from(self.config.clone()).accept(stream).await?;
        let connection = stream.get_ref().1;
        let node = connection.peer_certificates().and_then(<[_]>::first).and_then(|certificate| {
            webpki::EndEntityCert::try_from(certificate).ok()?.valid_dns_names().find_map(node_of_server_name)
        });
        let node = node.filter(|_| connection.alpn_protocol() == Some(ALPN)).ok_or(io::ErrorKind::InvalidData)?;
        if !self.foreign.is_empty() {
            self.check_issuer(node, connection.peer_certificates().unwrap_or_default())
                .ok_or(io::ErrorKind::PermissionDenied)?;
        }
        check_key(self.refused_keys.get(&node), connection.peer_certificates())?;
        Ok((stream.into(), node))
    }

    /// Checks that the root of the node's own domain issued `chain`. The handshake has shown only that some trusted
    /// root did.
    fn check_issuer(&self, node: NodeId, chain: &[CertificateDer<'_>]) -> Option<()> {
        let (verifier, (certificate, issuers)) =
            (self.foreign.get(&node).map_or(Some(&self.own), Option::as_ref)?, chain.split_first()?);
        verifier.verify_client_cert(certificate, issuers, self.clock.current_time()?).ok().map(drop)
    }
}

/// Fails if a peer's certificate is for one of the keys that it has replaced.
fn check_key(refused: Option<&Vec<Digest>>, chain: Option<&[CertificateDer<'_>]>) -> io::Result<()> {
    let Some(refused) = refused else { return Ok(()) };
    let certificate = chain.and_then(<[_]>::first).and_then(|der| webpki::EndEntityCert::try_from(der).ok());
    match certificate.map(|certificate| digest(&[&certificate.subject_public_key_info()])) {
        Some(key) if !refused.contains(&key) => Ok(()),
        _ => {
            Err(io::Error::new(io::ErrorKind::PermissionDenied, "its certificate is for a key that has been replaced"))
        }
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider { kx_groups: vec![aws_lc_rs::kx_group::X25519MLKEM768], ..aws_lc_rs::default_provider() })
}
