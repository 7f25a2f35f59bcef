//! One member of a domain.

use std::path::Path;
use std::time::Duration;

use sealbus_model::{Action, RunId, StreamName};
use sealbus_node::{Agent, Home};
use sealbus_proto::publish::events_proved;
use sealbus_proto::wire::data::{Down, Intent};
use sealbus_proto::wire::enrol::{Invite, NodeKind};

use sealbus_proto::wire::snapshot::Snapshot;

use crate::error::Purpose;
use crate::mesh::Port;
use crate::transport::{Leg, Target};
use crate::{Error, Publisher, SubscribeOptions, Subscription};

/// A grant in another domain takes a few messages between the two authorities to arrive.
const FOREIGN_GRANT_DELAY: Duration = Duration::from_secs(2);

/// A member, with its link to its authority. Clones share the link.
///
/// While the authority is out of reach, the client works from what it last heard, until a stream's lease ends.
#[derive(Debug, Clone)]
pub struct Client {
    agent: Agent,
    port: Port,
}

impl Client {
    /// Opens a home that has joined a domain. Any number of clients and commands may use one home at once.
    pub async fn open(home: impl AsRef<Path>) -> Result<Self, Error> {
        let agent = Agent::start(Home::new(home.as_ref())).await.map_err(Error::from_agent)?;
        let identity = agent.identity();
        if identity.kind != NodeKind::Member {
            return Err(Error::Invalid(format!(
                "{} is a {}, and only a member can publish or subscribe",
                identity.name.local(),
                identity.kind
            )));
        }
        Ok(Self { agent, port: Port::default() })
    }

    /// Where its publishers and subscriptions listen for their peers, on streams in mesh mode.
    ///
    /// Each needs a port of its own, and port 0 picks a free one. The default is `127.0.0.1:0`, which only peers on
    /// the same machine can reach.
    #[must_use]
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.port.listen = Some(address.into());
        self
    }

    /// The `host:port` that those peers are told to dial, if it is not the one listened on. Port 0 stands for the
    /// port listened on.
    #[must_use]
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.port.advertise = Some(address.into());
        self
    }

    /// Joins a domain with the text of an invite, making this node's private keys in `home`.
    ///
    /// It never replaces another node's keys, and can be called again if it was interrupted.
    pub async fn join(home: impl AsRef<Path>, invite: &str) -> Result<(), Error> {
        let invite =
            Invite::from_text(invite).map_err(|error| Error::Invalid(format!("cannot read the invite: {error}")))?;
        sealbus_node::join(&Home::new(home.as_ref()), &invite).await.map(drop).map_err(Error::from_join)
    }

    /// For the `sealbus` command. It is no part of the stable API.
    #[doc(hidden)]
    pub fn internal_agent(&self) -> &Agent {
        &self.agent
    }

    /// This member's name, as `name@domain`.
    pub fn name(&self) -> String {
        self.agent.identity().name.to_string()
    }

    /// Begins a run on a stream. It returns once a relay has stored the run's beginning, or in a mesh once the run has
    /// its ticket.
    pub async fn publisher(&self, stream: &str) -> Result<Publisher, Error> {
        Publisher::start(self.target(stream, Action::Publish).await?).await
    }

    /// Subscribes to a stream. Once this returns, no later event can be missed without a notice.
    pub async fn subscribe(&self, stream: &str, options: SubscribeOptions) -> Result<Subscription, Error> {
        Subscription::start(self.target(stream, Action::Subscribe).await?, options).await
    }

    /// How many events of one of this member's own runs the relay can prove that it was sent, or `None` if it shows
    /// nothing of that run. A mesh never shows any.
    ///
    /// A program that saved [`Publisher::run`] can use this after a crash, to go on exactly where that run stopped.
    /// Events that a filter in the stream's stack dropped are not counted, so some may then be published again.
    pub async fn stored_events(&self, stream: &str, run: RunId) -> Result<Option<u64>, Error> {
        let target = self.target(stream, Action::Publish).await?;
        if target.is_mesh() {
            return Ok(None);
        }
        let paths = self.agent.snapshot().stream(target.stream).map(|access| access.paths.clone()).unwrap_or_default();
        // What only an absent relay has will then be published again, which loses nothing.
        let mut proved = Err(target.has_no_relay());
        for path in paths {
            proved = match (proved, self.proved_by(&target.leg(path, Vec::new(), true), run).await) {
                (Ok(earlier), shown) => Ok(shown.unwrap_or_default().max(earlier)),
                (Err(_), shown) => shown,
            };
        }
        proved
    }

    async fn proved_by(&self, leg: &Leg, run: RunId) -> Result<Option<u64>, Error> {
        let (snapshot, keys) = (self.agent.snapshot(), &self.agent.identity().signing_keys);
        let (mut connection, mut proved) = (leg.open_soon(Intent::ShowRun(run)).await?, None);
        // A relay has at most two batches to show: the last marks, and the last events.
        for _ in 0..2 {
            let frame = connection.inbound.receive().await.map_err(|error| leg.failed(error))?;
            let Down::Batch { batch, .. } = frame else { break };
            proved = proved.max(events_proved(batch, run, keys, &snapshot.modules(None)));
        }
        Ok(proved)
    }

    async fn target(&self, stream: &str, action: Action) -> Result<Target, Error> {
        let member = &self.agent.identity().name;
        let name = StreamName::parse_in(stream, member.domain()).map_err(Error::from_name)?;
        let purpose = Purpose { member: member.local().to_owned(), action, stream: name.seen_from(member.domain()) };
        // A grant made a moment ago must count, and a subscription needs the newest list of runs. Without the
        // authority, the snapshot in hand decides.
        let refreshed = self.agent.refresh().await;
        if name.domain() != member.domain() && refreshed.is_ok() {
            let is_decided = |snapshot: &Snapshot| {
                snapshot.config.revoked || snapshot.stream_named(&name).is_some_and(|access| access.allows(action))
            };
            let mut snapshots = self.agent.watch();
            let _ = tokio::time::timeout(
                FOREIGN_GRANT_DELAY,
                snapshots.wait_for(|snapshot| snapshot.as_deref().is_some_and(is_decided)),
            )
            .await;
        }
        if self.agent.snapshot().config.revoked {
            return Err(Error::Revoked(format!("{} has been revoked from {}", member.local(), member.domain())));
        }
        let granted = self
            .agent
            .snapshot()
            .stream_named(&name)
            .filter(|access| access.allows(action))
            .map(|access| access.stream.id);
        if let (None, Err(error)) = (granted, refreshed) {
            tracing::warn!("{error}; so a grant made since it was last reached is not known here");
        }
        let stream = granted.ok_or_else(|| purpose.denied())?;
        let target = Target::new(self.agent.clone(), stream, purpose, self.port.clone());
        if self.port.is_set() && !target.is_mesh() {
            tracing::warn!("{} is not a mesh, so no port is opened for it", target.purpose.stream);
        }
        Ok(target)
    }
}
