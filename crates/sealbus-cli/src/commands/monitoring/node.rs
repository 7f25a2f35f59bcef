//! What a relay, a broker or a gateway knows of itself.

use sealbus_node::Agent;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_server::relay::{LogFigures, Monitor};

use super::reading::Reading;

pub(super) fn read_relay(relay: &Monitor, logs: &[LogFigures], reading: &mut Reading) {
    let (agent, snapshot) = (relay.agent(), relay.agent().snapshot());
    read_standing(agent, reading);
    for log in logs {
        let labels = &[("stream", &*log.stream)];
        reading.counter("relay_stored_bytes", "Bytes that publishers have sent it.", labels, log.bytes);
        reading.gauge("relay_unsynced_bytes", "Those that cannot be acknowledged yet.", labels, log.unsynced_bytes);
    }
    for link in relay.links() {
        let Some(neighbour) = snapshot.config.neighbours.iter().find(|one| one.id == link.neighbour) else {
            continue;
        };
        let name = neighbour.name.seen_from(agent.identity().name.domain());
        let labels = &[("neighbour", &*name)];
        reading.gauge("relay_neighbour_up", "Whether a neighbour answers.", labels, u8::from(!link.is_down));
        reading.counter("relay_sent_bytes", "Bytes of streams sent to a neighbour.", labels, link.bytes_sent);
    }
    if agent.identity().kind == NodeKind::Broker && snapshot.config.broker_assignment.is_none() {
        reading.problems.push("it is not attested".into());
    }
}

pub(super) fn read_member(agent: &Agent, reading: &mut Reading) {
    read_standing(agent, reading);
    let snapshot = agent.snapshot();
    for (access, totals) in agent.totals().into_iter().filter_map(|(id, totals)| Some((snapshot.stream(id)?, totals))) {
        reading.traffic("gateway", &access.stream.name.seen_from(agent.identity().name.domain()), totals);
    }
}

/// An authority that is away is no reason to stop serving, until a lease ends.
fn read_standing(agent: &Agent, reading: &mut Reading) {
    let (snapshot, now) = (agent.snapshot(), agent.clock().now());
    let (config, is_linked) = (&snapshot.config, agent.check_link().is_ok());
    reading.gauge("authority_reachable", "Whether its link to the authority works.", &[], u8::from(is_linked));
    let offset = agent.clock().offset() as f64 / 1e9;
    reading.gauge("clock_offset_seconds", "How far the authority's clock is ahead of its own.", &[], offset);
    reading.time("certificate_end", "When its certificate expires.", &[], config.certificate.expires_at);
    reading.problems.extend(config.revoked.then(|| "it has been revoked".into()));
    reading.problems.extend((config.certificate.expires_at <= now).then(|| "its certificate has expired".into()));
    for (name, end) in snapshot.leases() {
        let name = name.seen_from(agent.identity().name.domain());
        reading.time("lease_end", "When its lease on a stream ends.", &[("stream", &name)], end);
        reading.problems.extend((end <= now).then(|| format!("its lease on {name} has ended")));
    }
}
