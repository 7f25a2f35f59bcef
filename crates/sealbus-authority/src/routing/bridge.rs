//! Sharing a stream that JetStream keeps.
//!
//! Routes are planned as if the stream's relay, its *bridge*, had the log. Another domain's members then read each of
//! their views through it, and the carrier stands at the head of those routes. This domain's members read the carrier
//! itself. Another domain's publishers store their batches at their own relays, as on any stream.

use std::collections::BTreeSet;
use std::sync::Arc;

use sealbus_model::{NodeId, ViewId};
use sealbus_proto::wire::routing::{Feed, Plan, Route, RouteRole};
use sealbus_proto::wire::snapshot::Bridge;

use crate::policy::tables::{Stream, all_intervals};
use crate::state::State;

/// What is added to the numbers of sources on relays, to keep them apart from the carrier's.
const RELAYED_SOURCES: u16 = 1 << 15;

/// Turns a reader's planned routes into those that it uses. `direct` is its plan on the carrier itself.
pub(super) fn bridge_plan(planned: Plan, direct: &Plan, bridge: NodeId, is_foreign: bool) -> Plan {
    let (bridged, relayed): (Vec<Route>, Vec<Route>) =
        planned.routes.into_iter().partition(|one| one.origin() == bridge);
    let through_bridge = |view: &Route, route: &Route| Route {
        upstream: [(view.path.relay(), view.path.name().clone())].into_iter().chain(route.upstream.clone()).collect(),
        duty: RouteRole::Active,
        sources: view.sources.clone(),
        view: view.view,
        ..route.clone()
    };
    let mut routes: Vec<Route> = match is_foreign {
        true => {
            direct.routes.iter().flat_map(|view| bridged.first().map(|route| through_bridge(view, route))).collect()
        }
        false => direct.routes.clone(),
    };
    let shortfall = planned.shortfall.filter(|_| is_foreign || !bridged.is_empty());
    routes.extend(relayed.into_iter().map(|mut route| {
        route.sources.iter_mut().for_each(|source| *source |= RELAYED_SOURCES);
        route
    }));
    Plan { routes, shortfall, ..planned }
}

/// Gives a relay's feeds from the bridge the carrier at their head, once for each view that another domain reads.
/// Returns what the relay needs if it is the bridge itself.
pub(super) fn bridge_feeds(state: &State, stream: &Stream, relay: NodeId, feeds: &mut Vec<Feed>) -> Option<Bridge> {
    let (via, bridge) = stream.via().zip(stream.relay)?;
    let foreign = state.foreign_members.keys().filter_map(|id| stream.readers.get(id));
    let views: BTreeSet<ViewId> = foreign.flat_map(|reader| all_intervals(reader)).map(|one| one.view).collect();
    let views: Vec<_> = views.into_iter().map(|view| (via.path(state.domain(), view, false).relay(), view)).collect();
    let bridged: Vec<Feed> = feeds.extract_if(.., |feed| *feed.upstream.first().unwrap_or(&relay) == bridge).collect();
    for (head, _) in &views {
        feeds.extend(
            bridged.iter().map(|feed| Feed { upstream: [&[*head], &feed.upstream[..]].concat(), ..feed.clone() }),
        );
    }
    (relay == bridge).then(|| Bridge { via: Arc::new(via), views })
}
