//! Choosing the nodes that hold a recovery copy, and keeping theirs up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_crypto::backup::SealedBackup;
use sealbus_model::Time;
use sealbus_proto::wire::management::FromAuthority;

use super::outbox::DispatchOutput;
use super::presence::{Presence, SessionId};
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
    sealed: SealedBackup,
    bytes: usize,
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
            let pause = if is_urgent { PAUSE_PER_BYTE * old.bytes as u32 } else { NON_URGENT_PAUSE };
            old.revision != state.revision() && now.distance(old.made_at) >= pause
        };
        if self.newest.as_ref().is_none_or(is_stale) {
            let edition = |(sealed, bytes)| SealedCopy { revision: state.revision(), sealed, bytes, made_at: now };
            self.newest = seal_recovery_copy(state, now).map(edition);
        }
        let Some(newest) = &self.newest else { return };
        let is_up_to_date =
            self.holders.len() == MAX_HOLDERS && self.holders.values().all(|held| *held == newest.revision);
        if is_up_to_date {
            return;
        }
        let rank = |(id, presence): (SessionId, &Presence)| {
            let node = state.node(presence.node).filter(|node| node.revoked_at.is_none())?;
            let (report, is_server) = (&presence.report, node.kind.is_server());
            let stays = report.links.is_some() || !report.publishing.is_empty() || !report.subscribing.is_empty();
            let fits = newest.bytes <= if is_server { MAX_BYTES_AT_SERVER } else { MAX_BYTES_AT_MEMBER };
            // The homes of `admin` and the built-in relay would be lost with the authority's.
            let is_apart = !node.is_admin() && !node.is_built_in_relay();
            (stays && fits && is_apart).then_some((!is_server, !self.holders.contains_key(&id), id, node.id))
        };
        let (ranked, mut nodes): (BTreeSet<_>, _) = (connected.filter_map(rank).collect(), BTreeSet::new());
        let earlier = std::mem::take(&mut self.holders);
        for (.., id, _) in ranked.into_iter().filter(|(.., node)| nodes.insert(*node)).take(MAX_HOLDERS) {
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
