//! The demo's domain: an authority, a separate relay and three members, on loopback.

use std::path::Path;
use std::time::Duration;

use sealbus::Client;
use sealbus_crypto::Pad;
use sealbus_model::{Action, Domain, NodeName, Principal, Scope, StreamId, StreamName};
use sealbus_net::Home;
use sealbus_proto::authority::{Draft, Founding, GrantRequest, InviteRequest, Refused, StreamOptions};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_server::authority::{Authority, ServeOptions, Server};
use sealbus_server::relay::{Addresses, Relay};

use crate::commands::policy::await_effect;
use crate::failure::Failure;
use crate::values;

pub(super) const STREAM: &str = "grid";
pub(super) const FILTER: &str = "station = 'north'";
pub(super) const FIELDS: &str = "station,hz";
const ANY_LOOPBACK_PORT: &str = "127.0.0.1:0";

pub(super) struct System {
    authority: Authority,
    domain: Domain,
    pub(super) stream: StreamId,
    pub(super) relay_home: Home,
    pub(super) meter: Client,
    pub(super) operator: Client,
    pub(super) neighbour: Client,
    _servers: (Server, Relay),
}

impl System {
    pub(super) async fn start(folder: &Path) -> Result<Self, Failure> {
        let domain: Domain = "utility".parse()?;
        let home = Home::new(folder.join("authority"));
        let authority = Authority::found(
            &home,
            Founding { domain: domain.clone(), listen: ANY_LOOPBACK_PORT.into(), advertise: None },
            None,
        )
        .await?;
        let server = Server::start(&home, ServeOptions { no_relay: true, ..ServeOptions::default() }).await?;
        let enrol = async |name: &str, kind| {
            let lifetime = Duration::from_secs(60);
            let request = InviteRequest {
                name: NodeName::parse_in(name, &domain)?,
                kind,
                roles: [].into(),
                lifetime,
                pad_bytes: Pad::DEFAULT_BYTES,
            };
            let invite = authority.change(|draft| draft.invite(request.clone())).await??.outcome;
            Client::join(folder.join(name), &invite.to_text()).await?;
            Ok::<_, Failure>(Home::new(folder.join(name)))
        };
        let relay_home = enrol("cloud", NodeKind::Relay).await?;
        let (relay, _) =
            Relay::start(relay_home.clone(), Addresses { listen: Some(ANY_LOOPBACK_PORT.into()), advertise: None })
                .await?;

        let name = StreamName::parse_in(STREAM, &domain)?;
        let stream = authority.change(|draft| draft.add_stream(&name, &StreamOptions::default())).await??.outcome;
        let member = async |member: &str, action, scope: Scope| {
            let home = enrol(member, NodeKind::Member).await?;
            let who = Principal::parse_in(member, &domain)?;
            let request =
                GrantRequest { who, action, stream: name.clone(), scope, until: None, history: false, replace: false };
            authority.change(|draft| draft.grant(request.clone())).await??;
            Ok::<_, Failure>(Client::open(home.path()).await?)
        };
        let limited = Scope {
            filter: values::expression("--where", Some(FILTER))?,
            fields: values::expression("--fields", Some(FIELDS))?,
        };
        let meter = member("meter", Action::Publish, Scope::default()).await?;
        let operator = member("operator", Action::Subscribe, Scope::default()).await?;
        let neighbour = member("neighbour", Action::Subscribe, limited).await?;
        Ok(Self { authority, domain, stream, relay_home, meter, operator, neighbour, _servers: (server, relay) })
    }

    pub(super) async fn rotate(&self) -> Result<(), Failure> {
        let name = StreamName::parse_in(STREAM, &self.domain)?;
        self.change(|draft| draft.rotate(&name)).await
    }

    pub(super) async fn revoke(&self, member: &str) -> Result<(), Failure> {
        let name = NodeName::parse_in(member, &self.domain)?;
        self.change(|draft| draft.revoke_node(&name).map(drop)).await
    }

    async fn change(&self, decide: impl Fn(&mut Draft<'_>) -> Result<(), Refused>) -> Result<(), Failure> {
        await_effect(&self.authority, &self.authority.change(decide).await??).await
    }
}
