//! The metrics that a relay, a broker or a gateway has of itself.

use sealbus_node::Agent;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::CopyProgress;
use sealbus_relay::Monitor;

use super::scrape::Scrape;

pub(super) fn read_relay(relay: &Monitor, scrape: &mut Scrape) {
    let (agent, snapshot) = (relay.agent(), relay.agent().snapshot());
    read_link_and_leases(agent, scrape);
    let storage = relay.storage();
    if let Some(disk) = storage.disk {
        scrape.gauge("relay_disk_free_bytes", "The free space on its disk.", &[], disk.free);
        scrape.gauge("relay_disk_reserve_bytes", "What it leaves free.", &[], disk.reserve());
        scrape.problems.extend(disk.is_low().then(|| "its disk is nearly full, so it refuses events".into()));
        let wait = storage.full_in().map_or(f64::INFINITY, |wait| wait.as_secs_f64());
        scrape.seconds("relay_disk_full", "How long until its disk is full, at this rate.", &[], wait);
    }
    scrape.problems.extend(relay.unusable_logs());
    for log in relay.logs() {
        let labels = &[("stream", &*log.stream)];
        scrape.counter("relay_stored_bytes", "Bytes that publishers have sent it.", labels, log.received_bytes);
        scrape.gauge("relay_unsynced_bytes", "Those that cannot be acknowledged yet.", labels, log.unsynced_bytes);
        let Some(report) = log.report else { continue };
        scrape.gauge("relay_log_bytes", "The size of a log.", labels, report.bytes);
        report
            .oldest
            .into_iter()
            .for_each(|oldest| scrape.time("relay_log_oldest", "When its oldest batch was stored.", labels, oldest));
        scrape.counter(
            "relay_evicted_bytes",
            "Bytes that a size cap removed before their time.",
            labels,
            report.evicted_bytes,
        );
        scrape.counter("relay_damaged_bytes", "Bytes of a log that were found damaged.", labels, report.damaged_bytes);
        let left = report
            .sources
            .values()
            .map(|progress| if let CopyProgress::Copying { left, .. } = progress { *left } else { 0 });
        scrape.gauge(
            "relay_repair_bytes",
            "Bytes of other logs that a repair has yet to go through.",
            labels,
            left.fold(0, u64::saturating_add),
        );
        scrape.problems.extend(report.is_failing.then(|| format!("it cannot write the log of {}", log.stream)));
    }
    for link in relay.links() {
        let Some(neighbour) = snapshot.config.neighbours.iter().find(|one| one.id == link.neighbour) else {
            continue;
        };
        let name = neighbour.name.seen_from(agent.identity().name.domain());
        let labels = &[("neighbour", &*name)];
        scrape.gauge("relay_neighbour_up", "Whether a neighbour answers.", labels, u64::from(!link.is_down));
        scrape.counter("relay_sent_bytes", "Bytes of streams sent to a neighbour.", labels, link.bytes_sent);
    }
    if agent.identity().kind == NodeKind::Broker && snapshot.config.broker_assignment.is_none() {
        scrape.problems.push("it is not attested".into());
    }
}

pub(super) fn read_member(agent: &Agent, scrape: &mut Scrape) {
    read_link_and_leases(agent, scrape);
    let snapshot = agent.snapshot();
    for (access, totals) in agent.totals().into_iter().filter_map(|(id, totals)| Some((snapshot.stream(id)?, totals))) {
        scrape.traffic("gateway", &access.stream.name.seen_from(agent.identity().name.domain()), totals);
    }
}

/// Adds what every node has. An authority that is away does not make a node unready, until a lease ends.
fn read_link_and_leases(agent: &Agent, scrape: &mut Scrape) {
    let (snapshot, now) = (agent.snapshot(), agent.clock().now());
    let (config, is_linked) = (&snapshot.config, agent.check_link().is_ok());
    scrape.gauge("authority_reachable", "Whether its link to the authority works.", &[], u64::from(is_linked));
    let offset = agent.clock().system_offset() as f64 / 1e9;
    scrape.seconds("clock_offset", "How far the authority's clock is ahead of its own.", &[], offset);
    scrape.time("certificate_end", "When its certificate expires.", &[], config.certificate.expires_at);
    scrape.problems.extend(config.revoked.then(|| "it has been revoked".into()));
    scrape.problems.extend((config.certificate.expires_at <= now).then(|| "its certificate has expired".into()));
    for (name, end) in snapshot.leases() {
        let name = name.seen_from(agent.identity().name.domain());
        scrape.time("lease_end", "When its lease on a stream ends.", &[("stream", &name)], end);
        scrape.problems.extend((end <= now).then(|| format!("its lease on {name} has ended")));
    }
}
