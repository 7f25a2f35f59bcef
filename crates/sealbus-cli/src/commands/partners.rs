//! Peers and the hierarchy: joining as an authority, `peers` and `limit`.

use sealbus::{Client, Error};
use sealbus_authority::{Founding, Partner, State, domain_of_invited};
use sealbus_crypto::Digest;
use sealbus_model::{NameError, NodeName, RoleName};
use sealbus_net::system_time;
use sealbus_node::{Home, HomeError};
use sealbus_proto::link::REFRESH_INTERVAL;
use sealbus_proto::wire::enrol::{Invite, NodeKind, pad_fingerprint};
use sealbus_proto::wire::partner::Limits;
use sealbus_server::ServerError;
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use super::enrol::DEFAULT_LISTEN;
use crate::args::{ChildLimits, Limit};
use crate::failure::{Exit, Failure};
use crate::report::{self, or_dash, table, when};

/// Returns the partnership's fingerprint. All is checked before the invite is spent, and it can be run again if it is
/// interrupted.
pub(super) async fn join(home: &Home, invite: &Invite) -> Result<Digest, Failure> {
    let existing = match (Authority::is_in(home), invite.kind) {
        (true, _) => Some(Authority::open(home).await?),
        (false, NodeKind::Peer) => {
            return Err(Failure::new(Exit::BadInput, "this invite is for a peer, and this is not an authority's home")
                .help(format!(
                    "join it in the home of the authority of {0}, which `sealbus init {0}` makes",
                    invite.name.local()
                )));
        }
        (false, _) if matches!(home.identity(), Err(HomeError::NotJoined(_))) => None,
        (false, _) => return Err(ServerError::Occupied(home.path().to_owned()).into()),
    };
    if let Some(authority) = &existing {
        if authority.state().await?.partner_on(invite.id).is_some() {
            return Err(Error::InviteRefused("this invite has already been used, by this home".into()).into());
        }
        authority.change(|draft| draft.check_uplink(invite)).await??;
    }
    let (uplink, domain) = (Authority::uplink_home(home, invite.id), domain_of_invited(&invite.name, invite.kind)?);
    if uplink.lease()?.is_none() {
        Client::join(uplink.path(), &invite.to_text()).await?;
    }
    let authority = match existing {
        Some(authority) => authority,
        None => {
            Authority::found(
                home,
                Founding { domain, listen: DEFAULT_LISTEN.into(), advertise: None },
                Some(invite.approver),
            )
            .await?
        }
    };
    let fingerprint = pad_fingerprint(&invite.name, &uplink.pad()?.pad);
    authority.change(|draft| draft.add_uplink(invite, fingerprint)).await??;
    if let Err(error) = authority.greet(invite.id).await {
        say!("warning: {error}; `sealbus serve` will go on trying");
    }
    Ok(fingerprint)
}

pub(super) async fn list(home: &Home, as_json: bool) -> Result<(), Failure> {
    let (json, text) = describe(&*Authority::open(home).await?.state().await?);
    if text.is_empty() && !as_json {
        say!("there are no peers or children; `sealbus invite DOMAIN --kind peer --out FILE` invites one");
    }
    report::print(as_json, &json, &text)
}

pub(super) async fn limit(home: &Home, limit: Limit) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    let name = local_name(&state, &limit.child)?;
    let role = |role: &String| {
        Ok(RoleName::parse_in(role.strip_prefix("role:").unwrap_or(role), state.domain())?.local().to_owned())
    };
    let roles = limit.roles.iter().map(role).collect::<Result<std::collections::BTreeSet<_>, NameError>>()?;
    let adjust = |limits: &mut Limits| {
        apply(&limit.limits, limits);
        if limit.any_role || !roles.is_empty() {
            limits.roles = (!limit.any_role).then(|| roles.clone());
        }
    };
    let committed = authority.change(|draft| draft.set_limits(&name, adjust)).await??;
    say!("the limits of {}: {}", name.local(), describe_limits(&committed.outcome));
    Ok(())
}

pub(super) fn apply(given: &ChildLimits, limits: &mut Limits) {
    limits.nodes = given.max_members.map_or(limits.nodes, |most| most.0);
    limits.streams = given.max_streams.map_or(limits.streams, |most| most.0);
    limits.forbids_peers = given.peers.map_or(limits.forbids_peers, |may| !may);
}

/// A child may be called by its own name, or by its domain's.
pub(super) fn local_name(state: &State, text: &str) -> Result<NodeName, NameError> {
    let name = NodeName::parse_in(text, state.domain())?;
    let by_domain =
        state.partners().find(|partner| partner.domain.to_string() == text && state.node_named(&name).is_none());
    Ok(by_domain.map_or(name, |partner| partner.name.clone()))
}

pub(super) fn describe(state: &State) -> (Value, String) {
    let entry = |partner: &Partner| {
        let (heard_at, fingerprint) =
            (state.heard_at(&partner.domain), partner.fingerprint.map(|digest| format!("{digest:.32}")));
        let standing = match heard_at {
            _ if partner.ended_at.is_some() => "ended",
            _ if fingerprint.is_none() => "invited",
            Some(at) if system_time().since(at) < REFRESH_INTERVAL * 3 / 2 => "in touch",
            _ => "silent",
        };
        let open: Vec<&str> = partner.open_relays.iter().filter_map(|id| Some(state.node(*id)?.name.local())).collect();
        let guests = state.everyone().filter(|member| *member.name.domain() == partner.domain);
        let guests = guests.map(|member| (member.name, member.keys.map(|keys| keys.fingerprint().to_string())));
        let guests: Vec<Value> = guests.map(|(name, keys)| json!({ "name": name, "fingerprint": keys })).collect();
        let json = json!({
            "name": partner.name.local(), "domain": partner.domain, "relation": partner.relation.to_string(),
            "state": standing,
            "fingerprint": fingerprint, "last_heard": heard_at.map(|at| at.to_string()), "dials": partner.is_uplink,
            "open_relays": (!open.is_empty()).then_some(&open), "limits": limits_json(&partner.limits),
            "members": guests,
        });
        let limits = (partner.limits != Limits::default()).then(|| describe_limits(&partner.limits));
        let notes =
            or_dash((!open.is_empty()).then(|| format!("links end at {}", open.join("/"))).into_iter().chain(limits));
        (
            json,
            [
                partner.domain.to_string(),
                partner.relation.to_string(),
                standing.into(),
                or_dash(heard_at.map(when)),
                or_dash(fingerprint),
                notes,
            ],
        )
    };
    let (json, rows): (Vec<Value>, Vec<_>) = state.all_partners().map(entry).unzip();
    (json.into(), table(["DOMAIN", "IS A", "STATE", "LAST HEARD", "FINGERPRINT", "LIMITS"], rows))
}

pub(super) fn describe_limits(limits: &Limits) -> String {
    let parts = [
        limits.nodes.map(|most| format!("at most {}", report::counted(most.into(), "member"))),
        limits.streams.map(|most| format!("at most {}", report::counted(most.into(), "stream"))),
        limits.roles.as_ref().map(|roles| format!("only the roles {}", or_dash(roles).replace(", ", "/"))),
        limits.forbids_peers.then(|| "no peers".into()),
    ];
    if *limits == Limits::default() { "none".into() } else { or_dash(parts.into_iter().flatten()) }
}

pub(super) fn limits_json(limits: &Limits) -> Value {
    json!({ "members": limits.nodes, "streams": limits.streams, "roles": limits.roles, "peers": !limits.forbids_peers })
}
