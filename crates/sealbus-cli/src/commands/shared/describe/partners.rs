//! Peers, children and the parent, and the limits of a child.

use sealbus_authority::State;
use sealbus_proto::wire::partner::Limits;
use sealbus_server::status::{self, PartnerStatus};
use serde_json::Value;

use crate::report::{self, or_dash, table, when};

pub(crate) fn describe_partners(state: &State) -> (Value, String) {
    let all = status::partners(state);
    let row = |PartnerStatus { partner, state, heard_at, fingerprint, open_relays }: &PartnerStatus<'_>| {
        let limits = (partner.limits != Limits::default()).then(|| describe_limits(&partner.limits));
        let ends = (!open_relays.is_empty()).then(|| format!("links end at {}", open_relays.join("/")));
        [
            partner.domain.to_string(),
            partner.relation.to_string(),
            (*state).into(),
            or_dash(heard_at.map(when)),
            or_dash(fingerprint),
            or_dash(ends.into_iter().chain(limits)),
        ]
    };
    let text = table(["DOMAIN", "IS A", "STATE", "LAST HEARD", "FINGERPRINT", "LIMITS"], all.iter().map(row));
    (all.iter().map(|partner| partner.to_json(state)).collect(), text)
}

pub(crate) fn describe_limits(limits: &Limits) -> String {
    let parts = [
        limits.nodes.map(|most| format!("at most {}", report::counted(most.into(), "member"))),
        limits.streams.map(|most| format!("at most {}", report::counted(most.into(), "stream"))),
        limits.roles.as_ref().map(|roles| format!("only the roles {}", or_dash(roles).replace(", ", "/"))),
        limits.forbids_peers.then(|| "no peers".into()),
    ];
    if *limits == Limits::default() { "none".into() } else { or_dash(parts.into_iter().flatten()) }
}
