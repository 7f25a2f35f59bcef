//! Choosing the nodes that hold a recovery copy, and keeping theirs up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use sealbus_model::Time;
use sealbus_proto::wire::management::FromAuthority;

use super::outbox::DispatchOutput;
use super::presence::{Presence, SessionId};
use crate::identity::tables::Node;
use crate::recovery::seal_recovery_copy;
use crate::state::State;

const MAX_HOLDERS: usize = 5;
/// The largest copy that a member is sent. A member may be a small device on a narrow link.
const MAX_BYTES_AT_MEMBER: usize = 256 << 10;
const MAX_BYTES_AT_SERVER: usize = 16 << 20;
/// The pause between one copy and the next, so that a large domain spends at most 1 MB a second on each holder.
const PAUSE_PER_BYTE: Duration = Duration::from_micros(1);
/// The pause after a change that takes nothing away and makes no key, such as a run that has ended.
const NON_URGENT_PAUSE: Duration = Duration::from_secs(60);

/// The sessions that hold a recovery copy, and the newest copy.
#[derive(Debug, Default)]
pub(super) struct CopyHolders {
    newest: Option<SealedCopy>,
    /// The revision that each holder was last sent.
    holders: BTreeMap<SessionId, u64>,
}

/// A sealed recovery copy, with its revision and size.
#[derive(Debug)]
struct SealedCopy {
    revision: u64,
    sealed: Bytes,
    made_at: Time,
}

impl CopyHolders {
    /// Makes a new copy if one is due, and sends it to the chosen holders that lack it. Relays and brokers come first,
    /// and then those that already hold one.
    pub(super) fn poll<'a>(
        &mut self,
        state: &State,
        connected: impl Iterator<Item = (SessionId, &'a Presence)>,
        now: Time,
        outbox: &mut DispatchOutput,
    ) {
        let is_stale = |old: &SealedCopy| {
            let is_urgent = old.revision < state.urgent_revision();
            let pause = if is_urgent { PAUSE_PER_BYTE * old.sealed.len() as u32 } else { NON_URGENT_PAUSE };
            old.revision != state.revision() && now.distance(old.made_at) >= pause
        };
        let candidates: Vec<(SessionId, &Node)> =
            connected.filter_map(|(id, presence)| Some((id, candidate(state, presence)?))).collect();
        if !candidates.is_empty() && self.newest.as_ref().is_none_or(is_stale) {
            let sealed = seal_recovery_copy(state, now);
            self.newest = Some(SealedCopy { revision: state.revision(), sealed, made_at: now });
        }
        let Some(newest) = &self.newest else { return };
        let is_up_to_date =
            self.holders.len() == MAX_HOLDERS && self.holders.values().all(|held| *held == newest.revision);
        if is_up_to_date {
            return;
        }
        let rank = |(id, node): (SessionId, &Node)| {
            let is_server = node.kind.is_server();
            let fits = newest.sealed.len() <= if is_server { MAX_BYTES_AT_SERVER } else { MAX_BYTES_AT_MEMBER };
            fits.then_some((!is_server, !self.holders.contains_key(&id), id, node.id))
        };
        let (ranked, mut nodes): (BTreeSet<_>, _) =
            (candidates.into_iter().filter_map(rank).collect(), BTreeSet::new());
        let earlier = std::mem::take(&mut self.holders);
        for (.., id, _) in ranked.into_iter().filter(|(.., node)| nodes.insert(*node)).take(MAX_HOLDERS) {
            self.holders.insert(id, newest.revision);
            if earlier.get(&id) != Some(&newest.revision) {
                outbox.messages.push((
                    id,
                    FromAuthority::Keep {
                        epoch: state.backups.epoch(),
                        recovery_copy: newest.sealed.clone(),
                        is_appended: false,
                    },
                ));
            }
        }
    }

    pub(super) fn close(&mut self, id: SessionId) {
        self.holders.remove(&id);
    }
}

/// The process's node, if it is likely to stay and could hold a copy.
fn candidate<'a>(state: &'a State, Presence { node, report, .. }: &Presence) -> Option<&'a Node> {
    let stays = report.links.is_some() || !report.publishing.is_empty() || !report.subscribing.is_empty();
    // The homes of `admin` and the built-in relay would be lost with the authority's.
    state.node(*node).filter(|node| stays && node.revoked_at.is_none() && !node.is_admin() && !node.is_built_in_relay())
}
