//! Choosing the nodes that keep a keepsake, and keeping theirs up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::backup::Sealed;
use sealbus_model::Time;

use super::dispatch::{Outbox, Presence, SessionId};
use super::state::State;
use sealbus_proto::wire::management::FromAuthority;

const HOLDERS: usize = 5;
/// A member may be a small device on a narrow link.
const MAX_BYTES_AT_MEMBER: usize = 256 << 10;
const MAX_BYTES_AT_SERVER: usize = 16 << 20;
/// Between one keepsake and the next, so that a large domain spends at most 1 MB a second on each keeper.
const PAUSE_PER_BYTE: Duration = Duration::from_micros(1);
/// For news that takes nothing away and makes no key, such as a run that has ended.
const LEISURELY_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Holders {
    newest: Option<Edition>,
    /// The revision that each was last sent.
    holders: BTreeMap<SessionId, u64>,
}

#[derive(Debug)]
struct Edition {
    revision: u64,
    sealed: Sealed,
    bytes: usize,
    made_at: Time,
}

impl Holders {
    pub(super) fn poll<'a>(
        &mut self,
        state: &State,
        connected: impl Iterator<Item = (SessionId, &'a Presence)>,
        now: Time,
        outbox: &mut Outbox,
    ) {
        let is_stale = |old: &Edition| {
            let is_urgent = old.revision < state.urgent_revision;
            let pause = if is_urgent { PAUSE_PER_BYTE * old.bytes as u32 } else { LEISURELY_PAUSE };
            old.revision != state.revision && now.distance(old.made_at) >= pause
        };
        if self.newest.as_ref().is_none_or(is_stale) {
            let edition = |(sealed, bytes)| Edition { revision: state.revision, sealed, bytes, made_at: now };
            self.newest = state.recovery_copy(now).map(edition);
        }
        let Some(newest) = &self.newest else { return };
        let is_up_to_date = self.holders.len() == HOLDERS && self.holders.values().all(|held| *held == newest.revision);
        if is_up_to_date {
            return;
        }
        let rank = |(id, presence): (SessionId, &Presence)| {
            let node = state.node(presence.node).filter(|node| node.revoked_at.is_none())?;
            let (report, is_server) = (&presence.report, node.kind.is_server());
            let stays = report.links.is_some() || !report.publishing.is_empty() || !report.subscribing.is_empty();
            let fits = newest.bytes <= if is_server { MAX_BYTES_AT_SERVER } else { MAX_BYTES_AT_MEMBER };
            // The residents' homes would be lost with the authority's.
            let is_apart = !node.is_admin() && !node.is_built_in_relay();
            (stays && fits && is_apart).then_some((!is_server, !self.holders.contains_key(&id), id, node.id))
        };
        let (ranked, mut nodes): (BTreeSet<_>, _) = (connected.filter_map(rank).collect(), BTreeSet::new());
        let earlier = std::mem::take(&mut self.holders);
        for (.., id, _) in ranked.into_iter().filter(|(.., node)| nodes.insert(*node)).take(HOLDERS) {
            self.holders.insert(id, newest.revision);
            if earlier.get(&id) != Some(&newest.revision) {
                outbox.messages.push((
                    id,
                    FromAuthority::Keep {
                        incarnation: state.backups.incarnation(),
                        recovery_copy: newest.sealed.clone(),
                    },
                ));
            }
        }
    }

    pub(super) fn close(&mut self, id: SessionId) {
        self.holders.remove(&id);
    }
}
