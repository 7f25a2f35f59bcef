//! Turning cells, regions and credentials into the labels that capsules and keys are made for.

use sealbus_crypto::{Digest, Entropy, Secret, digest};
use sealbus_model::mesh::{Cell, Credential, Label, Region, Schema};
use sealbus_model::{StreamId, View};

use crate::wire;
use crate::wire::mesh::{Epoch, KeyTerm, Signed, Ticket};

/// The largest encoding of a publisher's grants.
pub const MAX_ADVERTISEMENT_BYTES: usize = 4000;
/// An advertisement is padded to a multiple of this, so that the usual ones all look alike.
const ADVERTISEMENT_BLOCK: usize = 256;
const SALT_BYTES: usize = 32;

/// The maker of one stream's labels.
#[derive(Debug, Clone)]
pub struct Labelling {
    pub schema: Schema,
    /// The hash of the stream and the schema. Every label begins with it.
    hash: Digest,
}

impl Labelling {
    pub fn new(stream: StreamId, schema: &Schema) -> Self {
        Self {
            schema: schema.clone(),
            hash: digest(&[b"sealbus/v1/mesh/schema", stream.as_bytes(), &wire::encode(schema)]),
        }
    }

    /// The labels of a capsule for this cell, one for each slot. The term has the first slot.
    pub fn labels(&self, term: KeyTerm, cell: &Cell) -> Vec<Vec<u8>> {
        [self.term(term)].into_iter().chain(self.schema.labels(cell).iter().map(|value| self.label(&[value]))).collect()
    }

    /// The clauses of a key for this region. A capsule opens if it has one label of each clause.
    pub fn clauses(&self, term: KeyTerm, region: &Region) -> Vec<Vec<Label>> {
        let shifted = |label: Label| Label { slot: label.slot + 1, value: self.label(&[&label.value]) };
        let rest = self.schema.clauses(region).into_iter().map(|clause| clause.into_iter().map(shifted).collect());
        [vec![Label { slot: 0, value: self.term(term) }]].into_iter().chain(rest).collect()
    }

    /// The label of a credential's node in its tree. `None` gives a label for which no key is ever made.
    pub fn node(&self, epoch: Epoch, credential: Option<&Credential>) -> Vec<u8> {
        let node = credential.map_or_else(Vec::new, |credential| [&[credential.tree], &credential.path[..]].concat());
        self.label(&[&epoch.generation.to_be_bytes(), &epoch.number.to_be_bytes(), &node])
    }

    /// The node of each routing tag.
    pub fn route(&self, epoch: Epoch, cell: &Cell) -> Vec<Vec<u8>> {
        self.schema.route_of(cell).iter().map(|node| self.node(epoch, node.as_ref())).collect()
    }

    /// The labels of a credential's ancestors. There is an entry for every level of its tree, so that a token does not
    /// show how fine the credential is.
    pub fn ancestors(&self, epoch: Epoch, credential: &Credential) -> Vec<Option<Vec<u8>>> {
        let at = |level| Some(self.node(epoch, Some(&credential.ancestor(level)?)));
        (0..=self.schema.levels(credential.tree)).map(at).collect()
    }

    fn term(&self, KeyTerm { epoch, view, key_version }: KeyTerm) -> Vec<u8> {
        let (generation, number) = (epoch.generation.to_be_bytes(), epoch.number.to_be_bytes());
        self.label(&[&generation, &number, &view.0.to_be_bytes(), &key_version.to_be_bytes()])
    }

    fn label(&self, parts: &[&[u8]]) -> Vec<u8> {
        [&self.hash.0[..], &parts.concat()].concat()
    }
}

/// Encodes a publisher's grants as its advertisement: a salt, the length of the grants, the grants, and padding.
pub fn advertise(allowed: &View, entropy: &mut dyn Entropy) -> Vec<u8> {
    let grants = wire::encode(allowed);
    let mut out = [&Secret::generate(entropy).expose()[..], &(grants.len() as u16).to_be_bytes(), &grants].concat();
    out.resize(out.len().next_multiple_of(ADVERTISEMENT_BLOCK), 0);
    out
}

/// Decodes the grants in an advertisement.
pub(super) fn advertised(advertisement: &[u8]) -> Option<View> {
    let (length, rest) = advertisement.get(SALT_BYTES..)?.split_first_chunk()?;
    wire::decode(rest.get(..u16::from_be_bytes(*length).into())?).ok()
}

/// The hash by which a ticket commits to an advertisement.
pub fn commitment(advertisement: &[u8]) -> Digest {
    digest(&[b"sealbus/v1/mesh/advertisement", advertisement])
}

/// The hash that ties a capsule and its tags to one publisher's ticket.
pub fn context(ticket: &Signed<Ticket>) -> Digest {
    digest(&[b"sealbus/v1/mesh/context", &wire::encode(ticket)])
}
