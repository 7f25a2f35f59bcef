//! What one broker process knows that its host does not, and the only way by which policy and keys reach it.

use sealbus_crypto::Entropy;
use sealbus_crypto::bundle::BundleVerifier;
use sealbus_crypto::certificate::CertificateKey;
use sealbus_crypto::exchange::Mailbox;
use sealbus_model::Time;

use crate::wire;
use crate::wire::attest::{AttestationClaim, BrokerKeys, Configuration, Platform, Provisioning, SealedBundle};
use crate::wire::enrol::Identity;
use crate::wire::snapshot::Snapshot;

/// The secrets of one broker process, and its check on the provisioning bundles that reach it through its host.
pub struct Enclave {
    /// The home's identity, but with new keys that are never stored.
    identity: Identity,
    platform: Platform,
    /// The first key for bundles that the process was given. If the host made that up, no real authority will certify
    /// this process.
    authority: Option<BundleVerifier>,
    /// When the newest bundle was issued.
    signed_time: Time,
}

impl Enclave {
    pub fn new(stored: Identity, platform: Platform, entropy: &mut dyn Entropy) -> Self {
        let identity = Identity {
            certificate_key: CertificateKey::generate(entropy),
            mailbox: Mailbox::generate(entropy),
            ..stored
        };
        Self { identity, platform, authority: None, signed_time: Time::MIN }
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// When the newest bundle was issued. The present is no earlier than this, whatever the host's clock says.
    pub fn signed_time(&self) -> Time {
        self.signed_time
    }

    /// The claim to bind into evidence, in answer to the authority's challenge. `None` until there is a challenge, and
    /// a key for bundles.
    pub fn claim(&self, provisioning: &Provisioning) -> Option<AttestationClaim> {
        let Identity { id, certificate_key, mailbox, .. } = &self.identity;
        Some(AttestationClaim {
            nonce: provisioning.challenge.as_ref()?.nonce,
            keys: BrokerKeys { certified: certificate_key.public(), mailbox: mailbox.address().clone() },
            informed_at: self.signed_time,
            configuration: Configuration {
                node: *id,
                platform: self.platform,
                authority: self.authority.clone()?,
                lacks_sandbox: false,
            },
        })
    }

    /// Returns the bundle inside a snapshot that came by way of the host, or else a snapshot that allows nothing.
    // Inline, so that its large decoder is compiled in the caller's crate, which is optimised less than this one.
    #[inline]
    pub fn admit(&mut self, outer: &Snapshot, now: Time) -> Snapshot {
        let provisioning = outer.config.provisioning.as_deref();
        self.authority = self.authority.take().or(provisioning.map(|provisioning| provisioning.authority.clone()));
        let bundle = provisioning.and_then(|provisioning| self.open(provisioning.bundle.as_ref().ok()?, now));
        let mut snapshot = bundle.unwrap_or_else(|| outer.without_rights());
        snapshot.config.provisioning = outer.config.provisioning.clone();
        snapshot
    }

    /// Verifies and decrypts a bundle. An older one is never taken after a newer one, so the host cannot bring back a
    /// revoked member.
    #[inline]
    fn open(&mut self, sealed: &SealedBundle, now: Time) -> Option<Snapshot> {
        self.authority.as_ref()?.verify(&wire::encode(&sealed.wrapped), &sealed.signature).ok()?;
        let padded = self.identity.mailbox.open(&sealed.wrapped, self.identity.id.as_bytes()).ok()?;
        let (length, rest) = padded.split_first_chunk()?;
        let bundle: Snapshot = wire::decode(rest.get(..u32::from_be_bytes(*length) as usize)?).ok()?;
        let is_attested = now.max(bundle.issued_at) < bundle.config.broker_assignment.as_ref()?.attested_until;
        (bundle.issued_at >= self.signed_time && is_attested).then(|| self.signed_time = bundle.issued_at)?;
        Some(bundle)
    }
}
