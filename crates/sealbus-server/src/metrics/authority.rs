//! An authority's metrics, which cover its whole domain.

use std::collections::BTreeSet;

use sealbus_authority::State;
use sealbus_model::Time;

use super::scrape::Scrape;
use crate::authority::{Authority, TrafficLog};
use crate::{status, web};

pub(super) async fn read(authority: &Authority, traffic: &TrafficLog, scrape: &mut Scrape) {
    let Some((state, presence)) = web::read_domain(authority).await else {
        return scrape.problems.push("its database does not answer".into());
    };
    let connected = presence.iter().filter(|one| one.is_connected).count() as u64;
    scrape.gauge("connected_processes", "Processes with a link to the authority.", &[], connected);
    let members = BTreeSet::from_iter(state.members().map(|node| node.member_id()));
    scrape.gauge("members", "Members that are not revoked.", &[], members.len() as u64);
    scrape.gauge("alarms", "Alarms that have not been cleared.", &[], state.alarms().count() as u64);
    let low = state.linked_nodes().filter(|node| node.link.is_low).count() as u64;
    scrape.gauge("low_pads", "Nodes whose pads are running out.", &[], low);
    let entries = state.audit_head().map_or(0, |head| head.entries);
    scrape.counter("audit_entries", "Entries in the audit log.", &[], entries);
    let backed_up = state.last_backup().unwrap_or(Time::from_unix_nanos(0));
    scrape.time("last_backup", "When the last backup was made, or 0.", &[], backed_up);
    read_network(&state, scrape);
    for (stream, totals) in traffic.totals() {
        scrape.traffic("stream", &status::stream_name(&state, stream), totals);
    }
}

fn read_network(state: &State, scrape: &mut Scrape) {
    let (network, never) = (state.network(), Time::from_unix_nanos(0));
    let name_of = |id| network.relays[&id].name.seen_from(state.domain());
    for (id, relay) in &network.relays {
        scrape.gauge("relay_up", "Whether a relay is running.", &[("relay", &name_of(*id))], u64::from(relay.is_up));
    }
    for (ends, (_, is_up)) in &network.links {
        let mut names = ends.map(name_of);
        names.sort();
        let (labels, has_end) =
            ([("one", &*names[0]), ("other", &*names[1])], ends.iter().any(|id| network.relays[id].is_up));
        scrape.gauge("link_up", "Whether a link between two relays works.", &labels, u64::from(*is_up && has_end));
    }
    for broker in state.brokers().filter(|node| node.has_joined()) {
        let until = state.attested(broker.id).map_or(never, |(_, until)| until);
        scrape.time(
            "attestation_end",
            "When a broker's attestation ends, or 0.",
            &[("broker", broker.name.local())],
            until,
        );
    }
    for partner in state.partners().filter(|partner| partner.fingerprint.is_some()) {
        let (domain, heard_at) =
            (partner.domain.to_string(), state.last_contact_with(&partner.domain).unwrap_or(never));
        scrape.time(
            "peer_heard",
            "When another authority was last heard from, or 0.",
            &[("domain", &domain)],
            heard_at,
        );
    }
}
