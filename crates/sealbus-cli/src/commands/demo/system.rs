//! The demo's two domains, on loopback. Each has an authority and two relays, and each relay has one link across.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sealbus::{Client, Event};
use sealbus_authority::{Draft, GrantRequest, InviteRequest, NewDomain, PolicyError, StreamOptions};
use sealbus_model::{Action, Domain, NodeName, Principal, Scope, StreamId, StreamName};
use sealbus_node::Home;
use sealbus_proto::wire::enrol::{Invite, NodeKind};
use sealbus_relay::{Addresses, Relay};
use sealbus_server::authority::{Authority, ServeOptions, Server, TrafficLog};

use crate::commands::identity::partners;
use crate::commands::shared::effect::await_effect;
use crate::commands::shared::names::relay_names;
use crate::failure::{Exit, Failure};
use crate::values;

pub(super) const STREAM: &str = "grid@utility";
pub(super) const NEIGHBOUR: &str = "analyst@neighbour";
pub(super) const FILTER: &str = "station = 'north'";
pub(super) const FIELDS: &str = "station,hz";
pub(super) const FAILING_RELAY: &str = "cloud-a";
const STEADY_RELAY: &str = "cloud-b";
const ANY_LOOPBACK_PORT: &str = "127.0.0.1:0";

/// The demo's two running domains, and the members that it acts as.
pub(super) struct DemoSystem {
    utility: Organisation,
    _neighbour: Organisation,
    pub(super) stream: StreamId,
    pub(super) relay_home: Home,
    pub(super) meter: Client,
    pub(super) operator: Client,
    pub(super) neighbour: Client,
}

/// One domain of the demo, with its running servers.
struct Organisation {
    folder: PathBuf,
    domain: Domain,
    authority: Authority,
    relays: BTreeMap<String, Relay>,
    traffic: Arc<TrafficLog>,
    server: Server,
}

impl DemoSystem {
    pub(super) async fn start(folder: &Path) -> Result<Self, Failure> {
        let utility = Organisation::start(folder, "utility", [FAILING_RELAY, STEADY_RELAY]).await?;
        let neighbour = Organisation::start(folder, "neighbour", ["gate-a", "gate-b"]).await?;
        let invite = utility.invite("neighbour", NodeKind::Peer).await?;
        partners::join(&neighbour.home("authority"), Some(&neighbour.authority), &invite).await?;
        for (own, other) in utility.relays.values().zip(neighbour.relays.values()) {
            utility.change(|draft| draft.add_link([own.name(), other.name()], None, None).map(drop)).await?;
        }
        let name: StreamName = STREAM.parse()?;
        let stream =
            utility.authority.change(|draft| draft.add_stream(&name, &StreamOptions::default())).await??.outcome;
        let (meter, operator, analyst) =
            (utility.member("meter").await?, utility.member("operator").await?, neighbour.member("analyst").await?);
        utility.grant("meter", Action::Publish, Scope::default()).await?;
        utility.grant("operator", Action::Subscribe, Scope::default()).await?;
        let relay_home = utility.home(STEADY_RELAY);
        let system = Self { utility, _neighbour: neighbour, stream, relay_home, meter, operator, neighbour: analyst };
        system.grant_neighbour().await.map(|()| system)
    }

    pub(super) fn authority(&self) -> Arc<Authority> {
        self.utility.server.authority.clone()
    }

    pub(super) fn traffic(&self) -> Arc<TrafficLog> {
        self.utility.traffic.clone()
    }

    pub(super) async fn grant_neighbour(&self) -> Result<(), Failure> {
        let (filter, fields) =
            (values::expression("--where", Some(FILTER))?, values::expression("--fields", Some(FIELDS))?);
        self.utility.grant(NEIGHBOUR, Action::Subscribe, Scope { filter, fields, ..Scope::default() }).await
    }

    pub(super) async fn restart_relay(&mut self) -> Result<(), Failure> {
        self.utility.start_relay(FAILING_RELAY).await
    }

    pub(super) async fn rotate(&self) -> Result<(), Failure> {
        let name = STREAM.parse()?;
        self.utility.change(|draft| draft.rotate(&name)).await
    }

    pub(super) fn fail_relay(&mut self) {
        self.utility.relays.remove(FAILING_RELAY);
    }

    pub(super) async fn revoke_neighbour(&self) -> Result<(), Failure> {
        let who = Principal::parse_in(NEIGHBOUR, &self.utility.domain)?;
        self.utility.change(|draft| draft.revoke_grants_of(&who, None).map(drop)).await
    }
}

impl Organisation {
    async fn start(folder: &Path, name: &str, relays: [&str; 2]) -> Result<Self, Failure> {
        let (folder, domain): (_, Domain) = (folder.join(name), name.parse()?);
        let home = Home::new(folder.join("authority"));
        let authority = Authority::create(
            &home,
            NewDomain { domain: domain.clone(), listen: ANY_LOOPBACK_PORT.into(), advertise: None },
            None,
        )
        .await?;
        let traffic = Arc::new(TrafficLog::default());
        let options = ServeOptions { no_relay: true, traffic: Some(traffic.clone()), ..ServeOptions::default() };
        let server = Server::start(Authority::open(&home).await?, options).await?;
        let mut organisation = Self { folder, domain, authority, relays: BTreeMap::new(), traffic, server };
        for name in relays {
            organisation.enrol(name, NodeKind::Relay).await?;
            organisation.start_relay(name).await?;
        }
        Ok(organisation)
    }

    async fn start_relay(&mut self, name: &str) -> Result<(), Failure> {
        let addresses = Addresses { listen: Some(ANY_LOOPBACK_PORT.into()), advertise: None };
        let (relay, _) = Relay::start(self.home(name), addresses).await?;
        self.relays.insert(name.into(), relay);
        Ok(())
    }

    async fn grant(&self, who: &str, action: Action, scope: Scope) -> Result<(), Failure> {
        let (who, stream) = (Principal::parse_in(who, &self.domain)?, STREAM.parse()?);
        let request =
            GrantRequest { who, action, stream, scope, until: None, history: false, pin: None, replace: false };
        self.change(|draft| draft.grant(request.clone()).map(drop)).await
    }

    fn home(&self, name: &str) -> Home {
        Home::new(self.folder.join(name))
    }

    /// Invites a node. A member attaches at both relays.
    async fn invite(&self, name: &str, kind: NodeKind) -> Result<Invite, Failure> {
        let relays: Vec<String> = self.relays.keys().filter(|_| kind == NodeKind::Member).cloned().collect();
        let plain = InviteRequest::new(NodeName::parse_in(name, &self.domain)?, kind, Duration::from_secs(60));
        let request = InviteRequest { at: relay_names(&relays, &self.domain)?, ..plain };
        Ok(self.authority.change(|draft| draft.invite(request.clone())).await??.outcome)
    }

    async fn enrol(&self, name: &str, kind: NodeKind) -> Result<Home, Failure> {
        Client::join(self.home(name).path(), &self.invite(name, kind).await?.to_text()).await?;
        Ok(self.home(name))
    }

    async fn member(&self, name: &str) -> Result<Client, Failure> {
        Ok(Client::open(self.enrol(name, NodeKind::Member).await?.path()).await?)
    }

    async fn change(&self, decide: impl Fn(&mut Draft<'_>) -> Result<(), PolicyError> + Sync) -> Result<(), Failure> {
        await_effect(&self.authority, &self.authority.change(decide).await??).await
    }
}

/// A made-up measurement from one of two stations, with a slow swing around 50 Hz.
pub(super) fn reading(number: u32) -> Result<Event, Failure> {
    let (station, swing) = (if number.is_multiple_of(2) { "north" } else { "south" }, (f64::from(number) * 0.7).sin());
    let (hz, kv, mw) = (50.0 + 0.02 * swing, 400.0 - 1.5 * swing, 620.0 - 35.0 * swing);
    Event::json(format!(r#"{{"station":"{station}","hz":{hz:.3},"kv":{kv:.1},"mw":{mw:.0}}}"#))
        .map_err(|error| Failure::new(Exit::Other, error))
}
