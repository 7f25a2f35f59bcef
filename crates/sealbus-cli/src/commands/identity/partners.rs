//! `peers` and `limit`, and joining another domain as its peer or its child.

use std::collections::BTreeSet;

use sealbus::{Client, Error};
use sealbus_authority::{NewDomain, domain_of_invited};
use sealbus_crypto::Digest;
use sealbus_node::{Home, HomeError};
use sealbus_proto::wire::enrol::{Invite, NodeKind, pad_fingerprint};
use sealbus_proto::wire::partner::Limits;
use sealbus_server::ServerError;
use sealbus_server::authority::Authority;

use crate::args::{ChildLimits, DEFAULT_LISTEN, Limit};
use crate::commands::shared::describe::partners::{describe_limits, describe_partners};
use crate::commands::shared::names::{local_name, role_names};
use crate::failure::{Exit, Failure};
use crate::report;

/// Joins as a peer or a child, and returns the partnership's fingerprint. Everything is checked before the invite is
/// spent, and it can be run again if it is interrupted.
pub(crate) async fn join(home: &Home, existing: Option<&Authority>, invite: &Invite) -> Result<Digest, Failure> {
    match (existing.is_some(), invite.kind) {
        (true, _) => {}
        (false, NodeKind::Peer) => {
            return Err(Failure::new(Exit::BadInput, "this invite is for a peer, and this is not an authority's home")
                .help(format!(
                    "join it in the home of the authority of {0}, which `sealbus init {0}` makes",
                    invite.name.local()
                )));
        }
        (false, _) if matches!(home.identity(), Err(HomeError::NotJoined(_))) => {}
        (false, _) => return Err(ServerError::Occupied(home.path().to_owned()).into()),
    }
    if let Some(authority) = existing {
        if authority.state().await?.partner_on(invite.id).is_some() {
            return Err(Error::InviteRefused("this invite has already been used, by this home".into()).into());
        }
        authority.change(|draft| draft.check_uplink(invite)).await??;
    }
    let (uplink, domain) = (Authority::uplink_home(home, invite.id), domain_of_invited(&invite.name, invite.kind)?);
    if uplink.lease()?.is_none() {
        Client::join(uplink.path(), &invite.to_text()).await?;
    }
    let created;
    let authority = match existing {
        Some(authority) => authority,
        None => {
            created = Authority::create(
                home,
                NewDomain { domain, listen: DEFAULT_LISTEN.into(), advertise: None },
                Some(invite.approver),
            )
            .await?;
            &created
        }
    };
    let fingerprint = pad_fingerprint(&invite.name, &uplink.pad()?.pad);
    authority.change(|draft| draft.add_uplink(invite, fingerprint)).await??;
    if let Err(error) = authority.exchange_first_updates(invite.id).await {
        say!("warning: {error}; `sealbus serve` will go on trying");
    }
    Ok(fingerprint)
}

pub(crate) async fn list(authority: &Authority, as_json: bool) -> Result<(), Failure> {
    let (json, text) = describe_partners(&*authority.state().await?);
    if text.is_empty() && !as_json {
        say!("there are no peers or children; `sealbus invite DOMAIN --kind peer --out FILE` invites one");
    }
    report::print(as_json, &json, &text)
}

pub(crate) async fn limit(authority: &Authority, limit: Limit) -> Result<(), Failure> {
    let state = authority.state().await?;
    let name = local_name(&state, &limit.child)?;
    let roles: BTreeSet<String> =
        role_names(&limit.roles, state.domain())?.iter().map(|role| role.local().into()).collect();
    let adjust = |limits: &mut Limits| {
        apply_limits(&limit.limits, limits);
        if limit.any_role || !roles.is_empty() {
            limits.roles = (!limit.any_role).then(|| roles.clone());
        }
    };
    let committed = authority.change(|draft| draft.set_limits(&name, adjust)).await??;
    say!("the limits of {}: {}", name.local(), describe_limits(&committed.outcome));
    Ok(())
}

/// Changes those of `limits` for which a flag was given.
pub(super) fn apply_limits(given: &ChildLimits, limits: &mut Limits) {
    limits.nodes = given.max_members.map_or(limits.nodes, |most| most.0);
    limits.streams = given.max_streams.map_or(limits.streams, |most| most.0);
    limits.forbids_peers = given.peers.map_or(limits.forbids_peers, |may| !may);
}
