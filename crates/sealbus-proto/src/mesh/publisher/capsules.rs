//! Making capsules. It takes pairings, so a driver does it away from its links.

use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::mesh::{Capsule, Parameters, Tags};
use sealbus_crypto::{Digest, Entropy, PublisherKey};
use sealbus_model::mesh::Cell;

use crate::mesh::labelling::Labelling;
use crate::mesh::labelling::context;
use crate::wire::mesh::{KeyTerm, Signed, Ticket};

/// A publisher's own ticket, with what it needs to make capsules under it.
pub(super) struct HeldTicket {
    pub(super) signed: Signed<Ticket>,
    pub(super) ticket: Ticket,
    pub(super) context: Digest,
    advertisement: Bytes,
    parameters: Arc<Parameters>,
}

/// A job that makes the capsule and routing tags for one cell in one term.
pub struct CapsuleJob {
    pub(super) labelling: Arc<Labelling>,
    pub(super) held_ticket: Arc<HeldTicket>,
    pub(super) term: KeyTerm,
    pub(super) cell: Cell,
}

/// A new capsule, with its tags and the key inside it. It serves one substream, and its key is never stored, so no
/// nonce can repeat.
pub struct SealedCapsule {
    pub(super) job: CapsuleJob,
    pub(super) capsule: Capsule,
    pub(super) tags: Tags,
    pub(super) key: PublisherKey,
}

impl HeldTicket {
    pub(super) fn new(signed: Signed<Ticket>, advertisement: Bytes, parameters: Arc<Parameters>) -> Option<Self> {
        Some(Self { ticket: signed.unverified()?, context: context(&signed), signed, advertisement, parameters })
    }
}

impl CapsuleJob {
    pub fn run(self, entropy: &mut dyn Entropy) -> SealedCapsule {
        let HeldTicket { context, advertisement, parameters, .. } = &*self.held_ticket;
        let content = [&self.labelling.schema.encode_cell(&self.cell)[..], advertisement].concat();
        let (capsule, key) =
            Capsule::seal(parameters, context, &self.labelling.labels(self.term, &self.cell), &content, entropy);
        let tags = Tags::seal(parameters, context, &self.labelling.route(self.term.epoch, &self.cell), entropy);
        SealedCapsule { job: self, capsule, tags, key }
    }
}
