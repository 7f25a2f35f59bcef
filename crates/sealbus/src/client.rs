//! The client: opening a home, and starting publishers and subscriptions.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::{Action, RunId, StreamName};
use sealbus_node::{Agent, Home, INVITE_VARIABLE};

use sealbus_proto::wire::enrol::{Invite, NodeKind};
use sealbus_proto::wire::snapshot::Snapshot;

use crate::error::{Error, StreamUse};
use crate::features::Feature;
use crate::handle::StreamHandle;
use crate::options::{ClientOptions, MeshAddresses};
use crate::publisher::Publisher;
use crate::subscription::{SubscribeOptions, Subscription};
use crate::transport::Connector;

/// How long to wait for a grant in another domain, which takes a few messages between the two authorities to arrive.
const FOREIGN_GRANT_DELAY: Duration = Duration::from_secs(2);

/// A member, with its link to its authority. Clones share the link.
///
/// While the authority is out of reach, the client works from what it last heard, until a stream's lease ends.
#[derive(Debug, Clone)]
pub struct Client {
    agent: Agent,
    options: ClientOptions,
    mesh_addresses: MeshAddresses,
}

impl Client {
    /// Opens a home that has joined a domain. Any number of clients and commands may use one home at once.
    ///
    /// If the environment variable `SEALBUS_INVITE` names the file of a reusable invite, `home` is not used. The client
    /// then joins as [`Client::open_in_memory`] does.
    pub async fn open(home: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_with(home, ClientOptions::default()).await
    }

    /// Like [`Client::open`], with other timeouts or buffer sizes.
    pub async fn open_with(home: impl AsRef<Path>, options: ClientOptions) -> Result<Self, Error> {
        options.check()?;
        Self::internal_open(Self::internal_invited_home().await?.unwrap_or_else(|| Home::new(home.as_ref())), options)
            .await
    }

    /// Joins a domain with the text of a reusable invite, as a new node that ends with this client and writes no file.
    ///
    /// It needs the authority in order to begin, and then rides out an outage as any client does. It can have no spool
    /// and no durable subscription.
    pub async fn open_in_memory(invite: &str, options: ClientOptions) -> Result<Self, Error> {
        options.check()?;
        let home = sealbus_node::join_in_memory(&parse_invite(invite)?).await.map_err(Error::from_join)?;
        Self::internal_open(home, options).await
    }

    /// Joins in memory if `SEALBUS_INVITE` is set, and returns the new home. It is no part of the stable API.
    #[doc(hidden)]
    pub async fn internal_invited_home() -> Result<Option<Home>, Error> {
        let Some(path) = std::env::var_os(INVITE_VARIABLE).filter(|path| !path.is_empty()) else { return Ok(None) };
        let invite = sealbus_node::read_invite(path.as_ref()).map_err(Error::from_join)?;
        sealbus_node::join_in_memory(&invite).await.map(Some).map_err(Error::from_join)
    }

    /// Opens exactly this home. It is no part of the stable API.
    #[doc(hidden)]
    pub async fn internal_open(home: Home, options: ClientOptions) -> Result<Self, Error> {
        options.check()?;
        if home.is_in_memory() && options.spool.is_some() {
            return Err(Error::needs_home("a spool"));
        }
        let started = Agent::start_with_timeout(home.clone(), options.authority_timeout).await;
        // Starting gives the authority its chance to replace the module. A client that cannot run the one that stays
        // would never hear from the authority.
        if Feature::Wasm.is_disabled() && home.pad().is_ok_and(|pad| pad.module.hash.is_some()) {
            return Err(Error::FeatureDisabled { feature: Feature::Wasm, stream: None });
        }
        let agent = started.map_err(Error::from_agent)?;
        let identity = agent.identity();
        if identity.kind != NodeKind::Member {
            return Err(Error::invalid(format!(
                "{} is a {}, and only a member can publish or subscribe",
                identity.name.local(),
                identity.kind
            )));
        }
        Ok(Self { agent, options, mesh_addresses: MeshAddresses::default() })
    }

    /// Sets where this client's publishers and subscriptions listen for their peers, on streams in mesh mode.
    ///
    /// Each needs a port of its own, and port 0 picks a free one. The default is `127.0.0.1:0`, which only peers on the
    /// same machine can reach.
    #[must_use]
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.mesh_addresses.listen = Some(address.into());
        self
    }

    /// Sets the `host:port` that those peers are told to dial, if it is not the one listened on. Port 0 stands for the
    /// port listened on.
    #[must_use]
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.mesh_addresses.advertise = Some(address.into());
        self
    }

    /// Joins a domain with the text of an invite, making this node's private keys in `home`.
    ///
    /// It never replaces another node's keys, and can be called again if it was interrupted.
    pub async fn join(home: impl AsRef<Path>, invite: &str) -> Result<(), Error> {
        let invite = parse_invite(invite)?;
        sealbus_node::join(&Home::new(home.as_ref()), &invite).await.map(drop).map_err(Error::from_join)
    }

    /// The client's management link, for the `sealbus` command. It is no part of the stable API.
    #[doc(hidden)]
    pub fn internal_agent(&self) -> &Agent {
        &self.agent
    }

    /// A client like this one, whose publishers have a spool of this size or none. It is no part of the stable API.
    #[doc(hidden)]
    pub fn internal_with_spool(&self, bytes: Option<u64>) -> Result<Self, Error> {
        let options = ClientOptions { spool: bytes, ..self.options.clone() };
        options.check().map(|()| Self { options, ..self.clone() })
    }

    /// This member's name, as `name@domain`.
    pub fn name(&self) -> String {
        self.agent.identity().name.to_string()
    }

    /// Begins a run on a stream. It returns once a relay has stored the run's beginning, or in a mesh once the run has
    /// its ticket. With a [spool](ClientOptions::spool) it waits for neither.
    pub async fn publisher(&self, stream: &str) -> Result<Publisher, Error> {
        let handle = self.stream_handle(stream, Action::Publish).await?;
        let (agent, started) = (handle.agent.clone(), Publisher::start(handle).await);
        // A node in memory has no later process to tell the authority that this run never began.
        if started.is_err() && agent.home().is_in_memory() {
            let _ = agent.refresh().await;
        }
        started
    }

    /// Subscribes to a stream. Once this returns, no later event can be missed without a notice.
    pub async fn subscribe(&self, stream: &str, options: SubscribeOptions) -> Result<Subscription, Error> {
        Subscription::start(self.stream_handle(stream, Action::Subscribe).await?, options).await
    }

    /// Returns how many events of one of this member's own runs are stored, or `None` if nothing of that run is: it has
    /// expired, or the stream has no log. A mesh never has one.
    ///
    /// The count comes from the run's own signature, so a relay cannot make it too high. A program that saved
    /// [`Publisher::run`] can use it after a crash, to go on exactly where that run stopped:
    ///
    /// ```no_run
    /// # use sealbus::{Client, Event, RunId};
    /// # fn load() -> Option<(RunId, u64)> { None }
    /// # fn save(_: RunId, _: u64) {}
    /// # async fn example(client: Client, events: Vec<Event>) -> Result<(), sealbus::Error> {
    /// let done = match load() {
    ///     Some((run, before_run)) => before_run + client.stored_events("weather", run).await?.unwrap_or(0),
    ///     None => 0,
    /// };
    /// let publisher = client.publisher("weather").await?;
    /// save(publisher.run(), done); // durably, before the first event
    /// for event in events.into_iter().skip(done as usize) {
    ///     publisher.publish(event).await?;
    /// }
    /// publisher.finish().await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// Events that a filter in the stream's stack dropped are not counted, so some may then be published again. Events
    /// that a module lost are counted: after [`Error::ModuleFailed`], resume from [`Publisher::first_loss`] instead.
    pub async fn stored_events(&self, stream: &str, run: RunId) -> Result<Option<u64>, Error> {
        let handle = self.stream_handle(stream, Action::Publish).await?;
        if handle.is_mesh() {
            return Ok(None);
        }
        let paths = self.agent.snapshot().stream(handle.stream).map(|access| access.paths.clone()).unwrap_or_default();
        // One answer is enough. Events that only an unreachable relay has are then published again, so none is lost.
        let (connector, mut proved) = (Connector::new(&handle), Err(handle.no_relay_error()));
        for path in paths {
            proved = match (proved, connector.connection(path).events_proved(run).await) {
                (Ok(earlier), shown) => Ok(shown.unwrap_or_default().max(earlier)),
                (Err(_), shown) => shown,
            };
        }
        proved
    }

    /// Finds a stream by its name, and checks that this member has a grant for `action` on it.
    async fn stream_handle(&self, stream: &str, action: Action) -> Result<StreamHandle, Error> {
        let member = &self.agent.identity().name;
        let name = StreamName::parse_in(stream, member.domain()).map_err(Error::from_name)?;
        let usage = StreamUse { member: member.local().to_owned(), action, stream: name.seen_from(member.domain()) };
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
            return Err(usage.revoked(format!(
                "this node of {} has been revoked from {}",
                member.local(),
                member.domain()
            )));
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
        let stream = granted.ok_or_else(|| usage.denied())?;
        let Self { agent, options, mesh_addresses } = self.clone();
        let handle =
            StreamHandle { agent, stream, usage, options, mesh_addresses, connections_changed: Arc::default() };
        if handle.mesh_addresses.is_set() && !handle.is_mesh() {
            tracing::warn!("{} is not a mesh, so no port is opened for it", handle.usage.stream);
        }
        Ok(handle)
    }
}

fn parse_invite(text: &str) -> Result<Invite, Error> {
    Invite::from_text(text).map_err(|error| Error::invalid(format!("cannot read the invite: {error}")))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{Client, ClientOptions, Error};

    #[tokio::test]
    async fn an_option_out_of_range_is_refused_by_its_name() {
        let default = ClientOptions::default;
        for (options, name) in [
            (default().authority_timeout(Duration::ZERO), "authority_timeout"),
            (default().connect_timeout(Duration::MAX), "connect_timeout"),
            (default().outage_timeout(Duration::ZERO), "outage_timeout"),
            (default().admission_timeout(Duration::MAX), "admission_timeout"),
            (default().publish_buffer(1), "publish_buffer"),
            (default().read_ahead(0), "read_ahead"),
        ] {
            let refused = Client::open_with("nowhere", options).await;
            assert!(matches!(&refused, Err(Error::Invalid(message)) if message.starts_with(name)), "{refused:?}");
        }
    }
}
