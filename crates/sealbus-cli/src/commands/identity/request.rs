//! Turning the flags of `invite` into a request to the authority.

use sealbus_authority::InviteRequest;
use sealbus_model::{Domain, NameError, NodeName, RoleName};
use sealbus_proto::wire::enrol::NodeKind;

use crate::args::{Invite, InviteKind};
use crate::commands::shared::names::relay_names;
use crate::failure::Failure;

/// The request to invite `name`, with `own_roles` on top of the roles in the flags.
pub(super) fn invite_request(
    flags: &Invite,
    name: &str,
    own_roles: &[String],
    domain: &Domain,
) -> Result<InviteRequest, Failure> {
    let roles = flags.roles.iter().chain(own_roles).map(String::as_str);
    let role = |role: &str| RoleName::parse_in(role.strip_prefix("role:").unwrap_or(role), domain);
    Ok(InviteRequest {
        name: NodeName::parse_in(name, domain)?,
        kind: match flags.kind {
            InviteKind::Member => NodeKind::Member,
            InviteKind::Relay => NodeKind::Relay,
            InviteKind::Broker => NodeKind::Broker,
            InviteKind::Authority => NodeKind::Authority,
            InviteKind::Peer => NodeKind::Peer,
        },
        roles: roles.map(role).collect::<Result<_, NameError>>()?,
        at: relay_names(&flags.at, domain)?,
        lifetime: flags.expires,
        pad_bytes: flags.pad.try_into().unwrap_or(usize::MAX),
    })
}
