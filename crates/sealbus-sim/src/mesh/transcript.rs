//! What each link of an overlay has shown its two ends about credentials.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_crypto::mesh::JoinToken;
use sealbus_proto::wire::mesh::{Contact, Frame, JoinVerdict, Message, VirtualPeerKeys};

use super::network::Mesh;
use super::process::{LinkEnd, ProcessId};
use super::ranges::{Credentials, LEVELS};

/// The links on which one peer has asked another for a place, by the joiner's end.
#[derive(Default)]
pub(super) struct Transcript(pub(super) BTreeMap<LinkEnd, Conversation>);

/// All that has passed on one link from a joiner to a peer that it asked.
pub(super) struct Conversation {
    pub(super) asked: ProcessId,
    pub(super) token: JoinToken,
    pub(super) verdict: Option<JoinVerdict>,
    /// Whether the joiner gave route keys when it asked to be a child. `None` if it did not ask.
    pub(super) gave_route_keys: Option<bool>,
    /// Each list of ancestors that the child was sent.
    pub(super) ancestries: Vec<Vec<Contact>>,
    /// The siblings that the child was told to consider.
    pub(super) siblings: Vec<Contact>,
    /// A bit for each substream that the child was sent events of.
    pub(super) sent: u32,
    /// A bit for each substream that had events in a round which the child was sent.
    pub(super) published: u32,
}

impl Transcript {
    /// Adds the frames that were tapped since the last call.
    pub(super) fn extend(&mut self, mesh: &mut Mesh) {
        for (from, to, frame) in mesh.tapped.replace(Vec::new()).unwrap_or_default() {
            match Frame::decode(frame).expect("a machine's own frame") {
                Frame::Message(Message::Join(token)) => {
                    let token = token.unverified().expect("the key server's own").what.token;
                    self.0.insert(from, Conversation::new(to.0, token));
                }
                Frame::Message(Message::Want(want)) => {
                    self.0.entry(from).and_modify(|one| one.gave_route_keys = Some(!want.route_keys.is_empty()));
                }
                Frame::Message(message) => self.0.get_mut(&to).into_iter().for_each(|one| one.hear(message.clone())),
                Frame::Batch(batch) => self.0.get_mut(&to).into_iter().for_each(|one| one.sent |= substreams(&batch)),
            }
        }
    }
}

impl Conversation {
    fn new(asked: ProcessId, token: JoinToken) -> Self {
        let (verdict, gave_route_keys, ancestries, siblings, sent, published) = Default::default();
        Self { asked, token, verdict, gave_route_keys, ancestries, siblings, sent, published }
    }

    fn hear(&mut self, message: Message) {
        match message {
            Message::Verdict(verdict) => self.verdict = verdict,
            Message::Ancestry(ancestry) => self.ancestries.push(ancestry),
            Message::Consider(sibling) => self.siblings.push(sibling),
            Message::Ledger(ledger) => {
                let counts = ledger.unverified().expect("a publisher's own").counts;
                counts.iter().for_each(|(substream, _)| self.published |= 1 << substream);
            }
            _ => {}
        }
    }
}

/// Finds the credential in a token, by trying join keys from the root down. `keys` are those of all the credentials.
pub(super) fn read_token(token: &JoinToken, keys: &[VirtualPeerKeys]) -> Credentials {
    let mut bit = 1;
    for level in 1..=LEVELS {
        let opens = |half: &usize| token.open(level, &keys[half - 1].join).is_some();
        let Some(half) = [2 * bit, 2 * bit + 1].into_iter().find(opens) else { break };
        bit = half;
    }
    1 << bit
}

fn substreams(batch: &Bytes) -> u32 {
    let batch = Batch::decode(batch.clone()).expect("a publisher's own");
    batch.chunks().filter(|chunk| chunk.ciphertext().is_some()).fold(0, |all, chunk| all | 1 << chunk.header().view.0)
}
