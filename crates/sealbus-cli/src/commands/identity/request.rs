//! Turning the flags of `invite` into a request to the authority.

use std::time::Duration;

use sealbus_authority::{InviteRequest, Profile};
use sealbus_model::{Attributes, Domain, NodeName};
use sealbus_proto::wire::enrol::NodeKind;

use crate::args::{Invite, InviteKind};
use crate::commands::shared::names::{attributes, relay_names, role_names};
use crate::failure::Failure;

const DEFAULT_LIFETIME: Duration = Duration::from_secs(7 * 86_400);

/// The request to invite `name`, with its own roles and attributes on top of those in the flags.
pub(super) fn invite_request(
    flags: &Invite,
    name: &str,
    (own_roles, own_attributes): (&[String], Attributes),
    domain: &Domain,
) -> Result<InviteRequest, Failure> {
    let mut profile = Profile::default();
    (profile.attributes, profile.is_operator) = (attributes(&flags.attributes)?, flags.operator);
    profile.attributes.extend(own_attributes);
    Ok(InviteRequest {
        name: NodeName::parse_in(name, domain)?,
        kind: match flags.kind {
            InviteKind::Member => NodeKind::Member,
            InviteKind::Relay => NodeKind::Relay,
            InviteKind::Broker => NodeKind::Broker,
            InviteKind::Authority => NodeKind::Authority,
            InviteKind::Peer => NodeKind::Peer,
        },
        roles: role_names(flags.roles.iter().chain(own_roles), domain)?,
        at: relay_names(&flags.at, domain)?,
        lifetime: flags.expires.unwrap_or(if flags.reusable { Duration::MAX } else { DEFAULT_LIFETIME }),
        profile,
        is_further_node: flags.node,
        max_nodes: flags.reusable.then_some(flags.max_nodes),
        pad_bytes: flags.pad.try_into().unwrap_or(usize::MAX),
    })
}
