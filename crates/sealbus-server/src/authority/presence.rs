//! What is known of nodes' processes. A server has that of its own in memory, and stores it for everyone else.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_authority::{Presence, SessionId, State};
use sealbus_model::{NodeId, RunId, Time};
use sealbus_net::system_time;

use super::handle::Authority;
use super::own_presence::OwnPresence;
use crate::ServerError;
use crate::store::StoreError;

impl Authority {
    /// The processes that are connected, and those that were publishing when they were last heard from.
    pub async fn presence(&self) -> Result<Vec<Presence>, ServerError> {
        self.presence_of(None).await
    }

    /// The same, of these nodes only.
    pub async fn presence_of(&self, nodes: Option<&BTreeSet<NodeId>>) -> Result<Vec<Presence>, ServerError> {
        let is_serving = self.is_serving().await?;
        let known = self.sessions(nodes).await?.into_iter();
        let all: Vec<Presence> =
            known.map(|(_, one)| Presence { is_connected: one.is_connected && is_serving, ..one }).collect();
        let (state, leases) = (self.state().await?, newest_leases(&all));
        Ok(all.into_iter().filter(|one| one.is_connected || may_be_cut_off(one, &leases, &state)).collect())
    }

    /// Begins to keep this server's presence in memory. With SQLite, the sessions of an earlier server are taken over
    /// as disconnected.
    pub(super) async fn begin_own_presence(&self) -> Result<(), StoreError> {
        let own = OwnPresence::default();
        if self.shared.is_none() {
            let mut earlier = self.store.presence().await?;
            earlier.iter_mut().for_each(|(_, one)| one.is_connected = false);
            earlier.iter().for_each(|(session, one)| own.put(*session, one));
            let kept = |(session, one): (SessionId, Presence)| (session, one.is_worth_keeping().then_some(one));
            self.store.put_presence(earlier.into_iter().map(kept).collect()).await?;
        }
        self.own_presence.get_or_init(|| own);
        self.end_disconnected_runs().await
    }

    /// Marks every run as out of touch, except those whose publishers are connected to a live server.
    pub(super) async fn end_disconnected_runs(&self) -> Result<(), StoreError> {
        let all = self.sessions(None).await?;
        let connected = all.iter().filter(|(_, one)| one.is_connected);
        let runs: BTreeSet<_> = connected.flat_map(|(_, one)| &one.report.publishing).map(|run| run.run).collect();
        self.change_infallible(|draft| draft.end_disconnected_runs(&runs)).await.map(drop)
    }

    /// Deletes the presence of disconnected processes that can no longer be publishing.
    pub(super) async fn prune_presence(&self) -> Result<(), StoreError> {
        let (sessions, all): (Vec<_>, Vec<_>) = self.sessions(None).await?.into_iter().unzip();
        let (state, leases) = (self.state().await?, newest_leases(&all));
        let is_departed = |(_, one): &(_, &Presence)| !one.is_connected && !may_be_cut_off(one, &leases, &state);
        let departed: Vec<(SessionId, &Presence)> = sessions.into_iter().zip(&all).filter(is_departed).collect();
        if let Some(own) = self.own_presence.get() {
            departed.iter().for_each(|(session, one)| own.remove(one.node, *session));
        }
        self.store.put_presence(departed.into_iter().map(|(session, _)| (session, None)).collect()).await
    }

    async fn sessions(&self, nodes: Option<&BTreeSet<NodeId>>) -> Result<Vec<(SessionId, Presence)>, StoreError> {
        let own = self.own_presence.get();
        let mut all = match (own, &self.shared) {
            (None, _) => self.store.presence().await?,
            (Some(_), Some(shared)) => shared.presence_elsewhere().await?,
            (Some(_), None) => Vec::new(),
        };
        all.retain(|(_, one)| nodes.is_none_or(|nodes| nodes.contains(&one.node)));
        all.extend(own.into_iter().flat_map(|own| own.of(nodes)));
        Ok(all)
    }
}

/// For each run, the latest time at which a process that reports it was given a lease.
fn newest_leases(all: &[Presence]) -> BTreeMap<RunId, Time> {
    let mut each: Vec<_> =
        all.iter().flat_map(|one| one.report.publishing.iter().map(|run| (run.run, one.leased_at))).collect();
    each.sort_unstable();
    each.into_iter().collect()
}

/// Whether a disconnected process has a run that may still be going on its lease.
fn may_be_cut_off(gone: &Presence, newest_leases: &BTreeMap<RunId, Time>, state: &State) -> bool {
    gone.report.publishing.iter().any(|run| {
        let is_leased =
            state.stream(run.stream).is_some_and(|stream| stream.leases_end(gone.leased_at) > system_time());
        let is_back = newest_leases.get(&run.run).is_some_and(|newest| *newest > gone.leased_at);
        !run.stage.is_finished() && is_leased && !is_back && !state.is_finished(run.stream, gone.signer_id(), run.run)
    })
}
