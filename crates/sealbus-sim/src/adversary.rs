//! A relay that lies to its subscribers.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealbus_crypto::SigningKeys;
use sealbus_crypto::batch::{Batch, BatchHeader, Chunk, ChunkHeader, Payload};
use sealbus_crypto::stack::Modules;
use sealbus_model::Event;
use sealbus_proto::wire::data::RelayFrame;
use sealbus_proto::wire::snapshot::HeldKey;

use crate::network::{ConnectionId, Environment};

/// What a test has a hostile relay make of each batch.
pub type Edit = Box<dyn FnMut(&Batch) -> Option<Bytes>>;

/// A way in which a hostile relay tampers with the batches that it sends to subscribers.
pub enum Attack {
    /// Flips one bit of a batch.
    Alter,
    /// Sends an earlier batch again.
    Replay,
    /// Holds a batch back until after the next.
    Reorder,
    /// Leaves a batch out.
    Drop,
    /// Replaces a batch's chunks by their hashes, which keeps its signature good.
    PruneChunks,
    /// Keeps the chunks' headers and withholds their ciphertext. The signature stays good.
    StripCiphertext,
    /// From some batch on, sends no more.
    WithholdTail,
    /// Sends no batch at all.
    WithholdAll,
    /// Replaces a batch's events by its own.
    Forge(Forger),
    /// Sends what this makes of each batch, if anything.
    Edit(Edit),
}

/// An attacker that holds view keys and a signing key, and makes batches with them.
pub struct Forger {
    pub(crate) keys: Vec<HeldKey>,
    pub signing: SigningKeys,
}

impl Forger {
    /// The content of every forged event.
    pub const CONTENT: &str = r#"{"forged":true,"site":"south"}"#;

    /// Makes a batch with these headers and the forger's own events. Returns `None` if it lacks the view key.
    pub fn forge(&self, header: BatchHeader, chunk: ChunkHeader) -> Option<Bytes> {
        let held = self.keys.iter().find(|key| (key.view, key.version) == (chunk.view, chunk.key_version))?;
        let mut signers =
            Modules::default().authenticators(&held.stack).ok()?.signers(&self.signing, header.stream).ok()?;
        signers.tag_for(held.reader_key.as_ref().map(|key| key.for_publisher(header.signer)).iter());
        if chunk.count == 0 {
            return Batch::sign(header, vec![Chunk::mark(chunk)], &signers).ok();
        }
        let mut payload = Payload::default();
        (0..chunk.count).for_each(|_| payload.push(&Event::json(Self::CONTENT).expect("valid JSON")));
        let chunk = Chunk::seal(
            &header,
            chunk,
            payload,
            &mut held
                .key
                .as_ref()?
                .for_publisher(header.signer)
                .for_run(header.run, &Modules::default().transforms(&held.stack).ok()?),
        );
        Batch::sign(header, vec![chunk], &signers).ok()
    }
}

/// The hostile part of a relay: its attack, and what it has done to each connection.
pub(crate) struct Adversary {
    attack: Attack,
    /// How many batches it has tampered with.
    pub(crate) tampered_batches: usize,
    victims: BTreeMap<ConnectionId, Victim>,
}

/// What a hostile relay remembers of one subscriber's connection.
#[derive(Default)]
struct Victim {
    sent: Vec<Bytes>,
    held_back: Option<Bytes>,
    /// Whether every further batch is withheld.
    is_starved: bool,
}

impl Adversary {
    pub(crate) fn new(attack: Attack) -> Self {
        Self { attack, tampered_batches: 0, victims: BTreeMap::new() }
    }

    /// Returns the frames to send in place of `frame`. Most attacks hit one batch in twelve.
    pub(crate) fn tamper(
        &mut self,
        connection: ConnectionId,
        frame: RelayFrame,
        env: &mut Environment,
    ) -> Vec<RelayFrame> {
        let RelayFrame::Batch { resume, end, batch: real } = frame else { return vec![frame] };
        let victim = self.victims.entry(connection).or_default();
        let is_attacked = victim.is_starved || matches!(self.attack, Attack::WithholdAll) || env.rng.u8(..12) == 0;
        let overdue = victim.held_back.take();
        victim.sent.push(real.clone());
        // A relay further up may have spoilt it already.
        let Ok(decoded) = Batch::decode(real.clone()) else {
            return vec![RelayFrame::Batch { resume, end, batch: real }];
        };
        let batches = match &mut self.attack {
            Attack::Edit(edit) => Vec::from_iter(edit(&decoded)),
            _ if !is_attacked => vec![real.clone()],
            Attack::Alter => {
                let mut bytes = real.to_vec();
                bytes[env.rng.usize(..real.len())] ^= 1 << env.rng.u8(..8);
                vec![bytes.into()]
            }
            Attack::Replay => vec![real.clone(), victim.sent[env.rng.usize(..victim.sent.len())].clone()],
            Attack::Reorder => {
                victim.held_back = Some(real.clone());
                Vec::new()
            }
            Attack::Drop => Vec::new(),
            Attack::PruneChunks => vec![decoded.pruned(|chunk| chunk.view.0 % 2 == decoded.header().number as u32 % 2)],
            Attack::StripCiphertext => vec![decoded.outline()],
            Attack::WithholdTail | Attack::WithholdAll => {
                victim.is_starved = true;
                Vec::new()
            }
            Attack::Forge(forger) => {
                let chunk = decoded.chunks().map(Chunk::header).find(|chunk| chunk.count > 0);
                vec![chunk.and_then(|chunk| forger.forge(*decoded.header(), *chunk)).unwrap_or(real.clone())]
            }
        };
        self.tampered_batches += usize::from(batches != [real]);
        batches.into_iter().chain(overdue).map(|batch| RelayFrame::Batch { resume, end, batch }).collect()
    }
}
