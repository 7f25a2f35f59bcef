//! The links that this authority dials: to its parent, and to each peer whose invite it joined with.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sealbus_authority::{Partner, State};
use sealbus_crypto::Digest;
use sealbus_model::NodeId;
use sealbus_net::{OwnedTask, system_time};
use sealbus_node::Agent;
use sealbus_proto::wire::management::ToAuthority;
use tokio::sync::watch;
use tokio::time::Instant;

use super::handle::Authority;
use crate::ServerError;

/// How long a federation update goes unconfirmed before it is sent again.
const RESEND_AFTER: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a peer that cannot be reached is still dialled, to tell it that the peering has ended.
const END_NOTICE_LIMIT: Duration = Duration::from_secs(30 * 86_400);
/// Rounds of federation updates that a join exchanges, which is enough for a few modules.
const FIRST_ROUNDS: usize = 4;

/// The tasks that dial partners, one for each link.
pub(super) struct Uplinks {
    authority: Arc<Authority>,
    /// Wakes the tasks when the domain has changed.
    revisions: watch::Sender<()>,
    tasks: BTreeMap<NodeId, OwnedTask>,
}

impl Uplinks {
    pub(super) fn new(authority: Arc<Authority>) -> Self {
        Self { authority, revisions: watch::Sender::new(()), tasks: BTreeMap::new() }
    }

    /// Starts and stops tasks to match `state`, and wakes them. Call it with each new revision.
    pub(super) fn update(&mut self, state: &State) {
        let is_dialled = |partner: &&Partner| {
            partner.is_uplink && partner.ended_at.is_none_or(|at| system_time() < at + END_NOTICE_LIMIT)
        };
        let mut links: Vec<NodeId> = state.all_partners().filter(is_dialled).map(|partner| partner.link).collect();
        // A link's pad is in the home that joined with it, and in no other server's.
        links.retain(|link| Authority::uplink_home(&self.authority.home, *link).path().exists());
        self.tasks.retain(|link, _| links.contains(link));
        for link in links {
            let (authority, mut revisions) = (self.authority.clone(), self.revisions.subscribe());
            self.tasks.entry(link).or_insert_with(|| {
                OwnedTask::spawn(async move {
                    while let Err(error) = authority.keep_uplink(link, &mut revisions).await {
                        tracing::error!("a link to another authority failed: {error}");
                        tokio::time::sleep(30 * RETRY_PAUSE).await;
                    }
                })
            });
        }
        self.revisions.send_replace(());
    }
}

impl Authority {
    /// Exchanges the first federation updates with a partner, so that either side can name the other's relays before a
    /// server has run here.
    pub async fn exchange_first_updates(&self, link: NodeId) -> Result<(), ServerError> {
        let agent = Agent::start(Self::uplink_home(&self.home, link)).await?;
        for _ in 0..FIRST_ROUNDS {
            agent.check_link()?;
            let confirmed = self.import_update(&agent).await?;
            if self.send_update(&agent, &|hash| confirmed != Some(hash)).await?.is_none() {
                break;
            }
            agent.refresh().await?;
        }
        Ok(())
    }

    /// Exchanges federation updates until the other side has ended the partnership, or has heard that this side has.
    async fn keep_uplink(&self, link: NodeId, revisions: &mut watch::Receiver<()>) -> Result<(), ServerError> {
        let agent = Agent::start(Self::uplink_home(&self.home, link)).await?;
        let (mut snapshots, mut confirmed, mut sent) = (agent.watch(), None, None::<(Digest, Instant)>);
        // The snapshot in the home says nothing of whether the partner is there now.
        let mut has_new_snapshot = agent.check_link().is_ok() || agent.snapshot().config.revoked;
        loop {
            if std::mem::take(&mut has_new_snapshot) {
                let is_over = agent.snapshot().config.revoked;
                confirmed = self.import_update(&agent).await?;
                if is_over {
                    return Ok(());
                }
            }
            sent.take_if(|(hash, at)| {
                confirmed == Some(*hash) || at.elapsed() >= RESEND_AFTER || agent.check_link().is_err()
            });
            if agent.check_link().is_ok() {
                let is_due = |hash| sent.map(|(sent, _)| sent).or(confirmed) != Some(hash);
                sent = self.send_update(&agent, &is_due).await?.map(|hash| (hash, Instant::now())).or(sent);
            }
            tokio::select! {
                _ = snapshots.changed() => has_new_snapshot = true,
                _ = revisions.changed() => {}
                () = tokio::time::sleep(RETRY_PAUSE), if sent.is_some() => {}
            }
        }
    }

    /// Imports the partner's latest federation update. Returns the hash of the last one that it has had from this side.
    async fn import_update(&self, agent: &Agent) -> Result<Option<Digest>, ServerError> {
        let (snapshot, link) = (agent.snapshot(), agent.identity().id);
        let Some(federation) = &snapshot.config.federation else { return Ok(None) };
        self.change_infallible(|draft| _ = draft.import_update(link, Some(&federation.federation_update))).await?;
        Ok(federation.heard)
    }

    /// Sends the present federation update if `is_due` holds of its hash, and in that case returns the hash.
    async fn send_update(
        &self,
        agent: &Agent,
        is_due: &(dyn Fn(Digest) -> bool + Sync),
    ) -> Result<Option<Digest>, ServerError> {
        let state = self.state().await?;
        let partner = state.partner_on(agent.identity().id).filter(|_| !state.is_recovering());
        let Some(federation_update) = partner.map(|partner| state.federation_update(partner, system_time())) else {
            return Ok(None);
        };
        Ok(Some(federation_update.hash())
            .filter(|hash| is_due(*hash))
            .inspect(|_| agent.send(vec![ToAuthority::FederationUpdate(federation_update.into())])))
    }
}
