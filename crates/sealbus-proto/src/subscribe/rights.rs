//! What a subscriber's snapshot lets it read, arranged for looking up.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_crypto::batch::{BatchHeader, BatchKind, Chunk};
use sealbus_model::{Domain, NodeId, RunId, StreamId, Time, View, ViewId};

use super::position::Access;
use crate::relay::PIN_GRACE;
use crate::wire::snapshot::{Checks, HeldKey, Hold, ListedRun, Pin, RunEnd, Signer, Snapshot, StreamFacts, Tenure};

pub(super) struct Rights {
    pub(super) stream: StreamFacts,
    pub(super) tenure: Tenure,
    pub(super) issued_at: Time,
    pub(super) granted_since: u64,
    pub(super) signers: BTreeMap<NodeId, KnownSigner>,
    pub(super) runs: Vec<ListedRun>,
    /// In a broker, which reads the full view for one who holds others.
    pub(super) window: Option<Access>,
    holds: Vec<Hold>,
    keys: BTreeMap<(ViewId, u32), HeldKey>,
}

pub(super) struct KnownSigner {
    pub(super) label: Arc<str>,
    pub(super) signer: Signer,
    /// On a carrier with no log nobody can say where a run stood, so its pins hold only their times.
    is_unwitnessed: bool,
}

impl Rights {
    pub(super) fn new(snapshot: &Snapshot, stream: StreamId, home: &Domain) -> Option<Self> {
        let access = snapshot.stream(stream)?;
        let read = access.read.as_ref()?;
        let is_unwitnessed = access.via.as_ref().is_some_and(|via| !via.has_log);
        let known = |signer: &Signer| KnownSigner {
            label: signer.name.seen_from(home).into(),
            signer: signer.clone(),
            is_unwitnessed,
        };
        Some(Self {
            stream: access.stream.clone(),
            tenure: Tenure::new(snapshot, &access.stream, read.until),
            issued_at: access.stream.known_at(snapshot.issued_at),
            granted_since: read.granted_since,
            signers: read.signers.iter().map(|signer| (signer.id, known(signer))).collect(),
            runs: read.runs.clone(),
            window: None,
            holds: read.holds.clone(),
            keys: read.keys.iter().map(|key| ((key.view, key.version), key.clone())).collect(),
        })
    }

    pub(super) fn confine(&mut self, window: Access) {
        (self.window, self.granted_since, self.holds) = (Some(window), window.granted_since, vec![window.full_hold()]);
    }

    /// The one view to read under `policy`. Holds overlap only where history was granted later; a run then stays in
    /// the hold that it is being read in, since sequence numbers mean nothing across views.
    pub(super) fn hold_at(&self, policy: u64, reading: Option<Hold>) -> Option<Hold> {
        let covering = self.holds.iter().filter(|hold| hold.covers(policy));
        covering.min_by_key(|hold| (!reading.is_some_and(|reading| reading.is(hold)), hold.view)).copied()
    }

    pub(super) fn first_policy(&self) -> u64 {
        self.holds.iter().map(|hold| hold.from).min().unwrap_or(0)
    }

    pub(super) fn key(&self, view: ViewId, version: u32) -> Option<&HeldKey> {
        self.keys.get(&(view, version))
    }

    pub(super) fn newest_key(&self, view: ViewId) -> Option<&HeldKey> {
        self.keys.range((view, 0)..=(view, u32::MAX)).next_back().map(|(_, key)| key)
    }
}

impl KnownSigner {
    /// The grants under which this chunk may have been published. An event must satisfy one of them.
    pub(super) fn grants_for(&self, batch: &BatchHeader, chunk: &Chunk, arrived_at: Time) -> Vec<&View> {
        let covers = |pin: &Pin| {
            (self.is_unwitnessed && arrived_at <= pin.at + PIN_GRACE)
                || pin.ends.iter().any(|end| end.run == batch.run && is_within(end, batch, chunk))
        };
        let former = self.signer.former.iter().filter(|right| right.pin.as_ref().is_some_and(covers));
        let all = self.signer.current.iter().chain(former.map(|right| &right.checks));
        all.filter_map(|checks: &Checks| checks.iter().find(|(view, _)| *view == chunk.header().view))
            .map(|(_, check)| check)
            .collect()
    }

    /// Whether the authority has yet to learn where a right that this publisher lost came to an end.
    pub(super) fn awaits_ends(&self) -> bool {
        self.signer.former.iter().any(|right| right.pin.is_none())
    }

    /// When it was revoked, on a stream where that pins no end.
    pub(super) fn unwitnessed_end(&self) -> Option<Time> {
        let last = self.signer.former.last().filter(|_| self.is_unwitnessed && self.signer.current.is_none());
        Some(last?.pin.as_ref()?.at)
    }

    /// Where revocation ended this run, if it did, and when that was recorded.
    pub(super) fn pinned_end(&self, run: RunId) -> Option<(&RunEnd, Time)> {
        let pins = self.signer.former.iter().filter(|right| right.was_revoked).filter_map(|right| right.pin.as_ref());
        pins.rev().find_map(|pin| Some((pin.ends.iter().find(|end| end.run == run)?, pin.at)))
    }
}

fn is_within(end: &RunEnd, batch: &BatchHeader, chunk: &Chunk) -> bool {
    let header = chunk.header();
    let view_allows = end.views.iter().find(|view| view.view == header.view).is_some_and(|view| {
        // An end that came early would close a rewritten run before anything had exposed it.
        let is_before = header.end() < view.next && batch.kind != BatchKind::End;
        is_before || (header.end() == view.next && chunk.link() == view.link)
    });
    batch.number <= end.last_batch && batch.policy <= end.policy && view_allows
}
