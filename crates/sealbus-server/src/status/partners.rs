//! The state of this domain's partners: its peers, its children and its parent.

use sealbus_authority::{Partner, State};
use sealbus_model::Time;
use sealbus_net::system_time;
use sealbus_proto::link::REFRESH_INTERVAL;
use sealbus_proto::wire::partner::Limits;
use serde_json::{Value, json};

/// One partner, and how lately its authority was heard from.
pub struct PartnerStatus<'a> {
    pub partner: &'a Partner,
    /// `invited`, `in touch`, `silent` or `ended`.
    pub state: &'static str,
    /// `None` if its authority has never been heard from.
    pub heard_at: Option<Time>,
    /// The first half of the link's fingerprint. `None` until the partner has joined.
    pub fingerprint: Option<String>,
    /// The relays of this domain at which its links may end. Empty if they may end at any.
    pub open_relays: Vec<&'a str>,
}

impl PartnerStatus<'_> {
    /// The partner in JSON, with those of its members that `state` knows.
    pub fn to_json(&self, state: &State) -> Value {
        let Self { partner, heard_at, fingerprint, open_relays, .. } = self;
        let members = state.everyone().filter(|member| *member.name.domain() == partner.domain);
        let members = members.map(|member| (member.name, member.keys.map(|keys| keys.fingerprint().to_string())));
        let members: Vec<Value> = members.map(|(name, keys)| json!({ "name": name, "fingerprint": keys })).collect();
        json!({
            "name": partner.name.local(), "domain": partner.domain, "relation": partner.relation.to_string(),
            "state": self.state, "fingerprint": fingerprint, "last_heard": heard_at.map(|at| at.to_string()),
            "dials": partner.is_uplink, "open_relays": (!open_relays.is_empty()).then_some(open_relays),
            "limits": limits_json(&partner.limits), "members": members,
        })
    }
}

/// Every partner, including those that are only invited and those that have ended.
pub fn partners(state: &State) -> Vec<PartnerStatus<'_>> {
    let all = state.all_partners().map(|partner| {
        let (heard_at, fingerprint) =
            (state.last_contact_with(&partner.domain), partner.fingerprint.map(|digest| format!("{digest:.32}")));
        let partner_state = match heard_at {
            _ if partner.ended_at.is_some() => "ended",
            _ if fingerprint.is_none() => "invited",
            Some(at) if system_time().since(at) < REFRESH_INTERVAL * 3 / 2 => "in touch",
            _ => "silent",
        };
        let open_relays = partner.open_relays.iter().filter_map(|id| Some(state.node(*id)?.name.local())).collect();
        PartnerStatus { partner, state: partner_state, heard_at, fingerprint, open_relays }
    });
    all.collect()
}

/// A child authority's limits, in JSON.
pub fn limits_json(limits: &Limits) -> Value {
    json!({ "members": limits.nodes, "streams": limits.streams, "roles": limits.roles, "peers": !limits.forbids_peers })
}
