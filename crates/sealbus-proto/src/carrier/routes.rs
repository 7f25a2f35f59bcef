//! Presenting a carrier to a subscription as routes, one for each view that it reads.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_crypto::digest;
use sealbus_model::{Domain, NodeId, NodeName, ViewId};

use crate::wire;
use crate::wire::carrier::{CarrierAccess, Protocol};
use crate::wire::routing::{Plan, Route, RouteRequirements, RouteRole};
use crate::wire::snapshot::{AccessInterval, Path};

/// The source that all of a subscription's routes share, so that each waits for the others at a gap.
const EVERY_VIEW: u16 = u16::MAX;

impl CarrierAccess {
    /// The path to one view on the carrier, or with `asks` to its publishers' resends. A change of servers or of
    /// credentials makes another path, so members connect afresh.
    pub fn path(&self, domain: &Domain, view: ViewId, asks: bool) -> Path {
        let name_parts = wire::encode(&(&self.carrier.url, self.has_log, view, asks));
        let id = *digest(&[b"sealbus/v1/carrier-path", &name_parts]).0.first_chunk().expect("a digest has 32 bytes");
        let kind = if self.carrier.url.protocol == Protocol::Nats { "nats" } else { "mqtt" };
        let name = NodeName::parse_in(&format!("{kind}-view-{view}"), domain).expect("these are a name's characters");
        let edition = digest(&[self.key.expose(), &wire::encode(&(&self.carrier, &self.credentials))]);
        Path::Carrier { id: NodeId::from_bytes(id), name, view, asks, edition }
    }

    /// The routes of a member with these access intervals: one for each view, and a spare for each if there is no log.
    pub fn plan(&self, domain: &Domain, intervals: &[AccessInterval]) -> Plan {
        // The views go in the order in which the member had them, which is the order in which their backlogs are read.
        let (mut intervals, mut seen) = (intervals.to_vec(), BTreeSet::new());
        intervals.sort_by_key(|interval| interval.from);
        let views = intervals.iter().map(|interval| interval.view).filter(|view| seen.insert(*view));
        let duties = [RouteRole::Active].into_iter().chain((!self.has_log).then_some(RouteRole::Spare));
        let routes = (0..EVERY_VIEW).zip(views).flat_map(|(source, view)| {
            duties.clone().map(move |duty| Route {
                path: self.path(domain, view, duty == RouteRole::Spare),
                upstream: Vec::new(),
                duty,
                sources: vec![source, EVERY_VIEW],
                is_former: false,
                has_copies: false,
                view: Some(view),
                latency: Duration::ZERO,
            })
        });
        Plan { need: RouteRequirements::default(), routes: routes.collect(), shortfall: None, is_current: true }
    }
}
