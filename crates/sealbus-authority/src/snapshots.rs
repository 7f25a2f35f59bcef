//! What each node is given, and so all that it can know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::module::Stage;
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{PseudonymKeys, PublicKeys, digest};
use sealbus_model::{Domain, NodeId, NodeName, Time, View, ViewId};

use super::records::{Enrolment, IntervalRecord, LostRight, Node, Publisher, Reader, Stream};
use super::state::State;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::mesh::Entitlement;
use sealbus_proto::wire::routing::Neighbour;
use sealbus_proto::wire::snapshot::{
    AccessInterval, AwaitedEnds, CarriedReader, Checks, FormerRight, HeldKey, ListedRun, NodeConfig, Path, Pin,
    PublishRights, ReadRights, RelayAssignment, Roots, RunEnd, SealingView, Signer, Snapshot, StreamAccess,
};

impl State {
    /// `None` for a node that has not joined.
    pub fn snapshot(&self, id: NodeId, now: Time) -> Option<Snapshot> {
        let node = self.node(id)?;
        let Enrolment::Joined { certificate, .. } = &node.enrolment else { return None };
        let is_a = |kind| node.kind == kind && node.revoked_at.is_none();
        let (is_member, is_relay, settings) = (is_a(NodeKind::Member), is_a(NodeKind::Relay), &self.settings);
        let streams = self
            .streams()
            .filter(|_| is_member)
            .filter_map(|stream| self.stream_access(stream, id, &|relay| self.path_to(relay)));
        let carried = self.streams().filter(|_| is_relay).filter_map(|stream| self.assignment(stream, id));
        let neighbours = if is_relay { self.neighbours(id) } else { Vec::new() };
        let config = NodeConfig {
            revoked: node.revoked_at.is_some(),
            roles: node.roles.iter().cloned().collect(),
            certificate: certificate.clone(),
            issuers: settings.retiring_root.iter().map(|old| old.endorsement.der.clone()).collect(),
            roots: self.roots(),
            banned: settings.banned.clone(),
            successions: settings.successions.clone(),
            authority: settings.addresses_for(id),
            streams: streams.collect(),
            imported: self.imports_for(node, now),
            carried: carried.chain(self.assignments_for(id, now).into_iter().filter(|_| is_relay)).collect(),
            foreign_roots: self.roots_of(&neighbours),
            neighbours,
            federation: self.federation(node, now),
            provisioning: None,
            broker_assignment: None,
        };
        let mut snapshot = Snapshot { revision: self.revision, issued_at: now, config };
        snapshot.config.provisioning = is_a(NodeKind::Broker).then(|| self.provisioning(node, &snapshot).into());
        Some(snapshot)
    }

    pub(super) fn roots_of(&self, neighbours: &[Neighbour]) -> BTreeMap<Domain, Roots> {
        let linked = self
            .partners()
            .filter(|partner| neighbours.iter().any(|neighbour| *neighbour.name.domain() == partner.domain));
        linked.filter_map(|partner| Some((partner.domain.clone(), partner.heard.as_ref()?.roots.clone()))).collect()
    }

    pub(super) fn stream_access(
        &self,
        stream: &Stream,
        member: NodeId,
        path_to: &dyn Fn(NodeId) -> Option<Path>,
    ) -> Option<StreamAccess> {
        let publisher = stream.publishers.get(&member).filter(|publisher| publisher.current.is_some());
        let publish = publisher.and_then(|publisher| publish_rights(stream, member, publisher));
        let reader = stream.readers.get(&member);
        (publish.is_some() || reader.is_some()).then_some(())?;
        let service = self.service(stream, self.member(member)?.name.domain());
        let relays = match &service {
            Some(service) => service.iter().map(|(broker, _)| broker.id).collect(),
            None => publisher.map(|publisher| publisher.origins.clone()).unwrap_or_default(),
        };
        let (via, domain) = (stream.via().map(Arc::new), self.domain());
        let (paths, plans) = match &via {
            Some(via) => (
                vec![via.path(domain, ViewId::FULL, false)],
                reader.iter().map(|reader| via.plan(domain, &holds_of(reader))).collect(),
            ),
            None => (relays.into_iter().filter_map(path_to).collect(), self.plans(stream.id, member, path_to)),
        };
        Some(StreamAccess {
            stream: stream.facts(),
            paths,
            plans,
            via,
            read: reader.map(|reader| self.read_rights(stream, Some(member), reader)).map(|rights| match service {
                Some(_) => ReadRights { keys: Vec::new(), ..rights },
                // Nobody in a mesh is told who publishes.
                None if stream.settings.mesh.is_some() => {
                    let unnamed = |run: &ListedRun| ListedRun { publisher: NodeId::from_bytes([0; 16]), ..*run };
                    ReadRights { signers: Vec::new(), runs: rights.runs.iter().map(unnamed).collect(), ..rights }
                }
                None => rights,
            }),
            broker: service.map(|service| service.map(|(_, served)| served)),
            publish,
        })
    }

    pub(super) fn read_rights(&self, stream: &Stream, member: Option<NodeId>, reader: &Reader) -> ReadRights {
        let (intervals, all) = (reader.readable(), holds_of(reader));
        let held: BTreeSet<ViewId> = all.iter().map(|interval| interval.view).collect();
        let views = || stream.views.iter().filter(|(id, _)| held.contains(id));
        let keys =
            views().flat_map(|(id, record)| record.keys.iter().map(|key| (*id, key))).filter_map(|(view, key)| {
                let mut held = HeldKey {
                    from_policy: key.from_policy,
                    to_policy: key.end.map(|end| end.policy),
                    view,
                    version: key.version,
                    stack: key.stack.without_filters(),
                    key: None,
                    reader_key: None,
                };
                all.iter().any(|interval| held.is_used_in(interval)).then_some(())?;
                held.key = intervals.iter().any(|interval| held.is_used_in(interval)).then(|| key.key.clone());
                Some(HeldKey { reader_key: member.and_then(|member| stream.reader_key(key, member)), ..held })
            });
        let keys: Vec<HeldKey> = keys.collect();
        let present =
            reader.present().and_then(|held| Some((held.interval.view, &stream.views.get(&held.interval.view)?.view)));
        let labelling = present.and_then(|(_, view)| {
            Some((view.labelling_grant()?, PseudonymKeys::derive(&stream.pseudonym_seed, [view])))
        });
        let name_of = |name: &NodeName| match &labelling {
            Some((grant, keys)) => {
                NodeName::parse_in(&keys.label(*grant, &name.seen_from(self.domain())), self.domain()).ok()
            }
            None => Some(name.clone()),
        };
        let authenticators: BTreeSet<&Layer> = keys.iter().flat_map(|key| key.stack.at(Stage::Batches)).collect();

        let checks = |allowed: &View| -> Checks {
            views().map(|(id, record)| (*id, allowed.checkable_in(&record.view))).collect()
        };
        let own_part = |end: &RunEnd| RunEnd {
            views: end.views.iter().filter(|view| held.contains(&view.view)).copied().collect(),
            ..*end
        };
        let former = |right: &LostRight| FormerRight {
            checks: checks(&right.allowed),
            rules: right.rules,
            was_revoked: right.was_revoked,
            pin: right.pin.as_ref().map(|pin| Pin { at: pin.at, ends: pin.ends.iter().map(own_part).collect() }),
        };
        let signer = |(id, publisher): (&NodeId, &Publisher)| {
            let node = self.member(*id)?;
            let (current, former) =
                (publisher.current.as_ref().map(checks), publisher.former.iter().map(former).collect());
            Some(Signer {
                id: *id,
                name: name_of(node.name)?,
                keys: needed_keys(&authenticators, &node.keys?.signing, publisher),
                current,
                rules: stream.rules,
                former,
            })
        };
        let runs = self.runs.get(&stream.id).map(|runs| runs.listed.clone()).unwrap_or_default();
        let oldest_key = present.and_then(|(id, _)| stream.views[&id].first_provable_key());
        let withdrawn = reader.withdrawn();
        let granted = reader.present().and_then(|held| held.granted.as_ref()).or(present.map(|(_, view)| view));
        let still_granted = granted.filter(|_| !withdrawn.is_empty()).map(View::known_to_readers);
        let began = intervals.iter().map(|interval| interval.from).min().unwrap_or(0);
        ReadRights {
            has_unread_past: oldest_key
                .is_some_and(|key| runs.iter().any(|run| (key.from_policy..began).contains(&run.policy))),
            signers: stream.publishers.iter().filter_map(signer).collect(),
            keys,
            runs,
            entitlements: reader.intervals.iter().filter_map(entitlement).collect(),
            granted_since: reader.granted_since,
            until: reader.until,
            rate: present.and_then(|(_, view)| view.rate()),
            withheld: present.map_or(0, |(id, _)| self.withheld_from(stream.id, id)),
            intervals,
            withdrawn,
            still_granted,
        }
    }

    /// `None` if the relay has no part in the stream. It serves only its own domain's members.
    pub(super) fn assignment(&self, stream: &Stream, relay: NodeId) -> Option<RelayAssignment> {
        let routing = self.routing(stream.id)?;
        let feeds = Some(routing.feeds_at(relay)).filter(|feeds| !feeds.is_empty())?;
        let domain = self.relay_name(relay)?.domain();
        let publishers = stream.publishers.iter().filter(|(id, publisher)| {
            // One that has not heard of its move goes on publishing where it did.
            let may_be_here = publisher.origins.contains(&relay) || stream.archives.contains_key(&relay);
            publisher.current.is_some()
                && may_be_here
                && self.member(**id).is_some_and(|member| member.name.domain() == domain)
        });
        let readers =
            stream.readers.iter().filter(|(id, _)| routing.entrances.get(id).is_some_and(|at| at.contains(&relay)));
        let reader = |(id, reader): (&NodeId, &Reader)| CarriedReader {
            id: *id,
            until: reader.until,
            intervals: reader.readable(),
            withdrawn: reader.withdrawn(),
            is_owner: self.node(*id).is_some_and(Node::is_admin),
        };
        Some(RelayAssignment {
            stream: stream.facts(),
            publishers: publishers.map(|(id, publisher)| (*id, publisher.until)).collect(),
            readers: readers.map(reader).collect(),
            awaited_ends: awaited_ends(stream, relay),
            feeds,
        })
    }
}

fn publish_rights(stream: &Stream, id: NodeId, publisher: &Publisher) -> Option<PublishRights> {
    let allowed = publisher.current.clone()?;
    // In broker mode it is the broker that makes the other views.
    let sealed = stream.live().filter(|(id, ..)| stream.settings.broker.is_none() || *id == ViewId::FULL);
    let views = sealed.map(|(view_id, record, key)| {
        let view = record.view.reachable_by(&allowed);
        let own_key = (!view.scopes().is_empty()).then(|| key.key.for_publisher(id));
        SealingView { id: view_id, view, key_version: key.version, key: own_key }
    });
    let views: Vec<SealingView> = views.collect();
    Some(PublishRights {
        until: publisher.until,
        since: publisher.since,
        allowed,
        stack: stream.settings.stack.clone(),
        pseudonym_keys: PseudonymKeys::derive(&stream.pseudonym_seed, views.iter().map(|one| &one.view)),
        views,
        pair_keys: stream.pair_keys(id),
        registered_keys: publisher.module_keys.iter().map(|(name, key)| (*name, digest(&[key]))).collect(),
    })
}

/// Post-quantum keys are large, so a subscriber is sent only those that its stacks call for.
fn needed_keys(authenticators: &BTreeSet<&Layer>, own: &PublicKeys, publisher: &Publisher) -> PublicKeys {
    let mut needed = PublicKeys::default();
    for layer in authenticators {
        if layer.hash.is_none() {
            needed.built_in.extend(own.get(layer).map(|key| (layer.name.clone(), key.clone())));
        } else {
            let name = PublicKeys::name_of_added(layer);
            needed.added.extend(publisher.module_keys.get(&name).map(|key| (name, key.clone())));
        }
    }
    needed
}

fn entitlement(held: &IntervalRecord) -> Option<Entitlement> {
    Some(Entitlement { interval: held.interval, granted: held.granted.clone()?, closed_at: held.closed_at })
}

/// Withdrawn ones too.
fn holds_of(reader: &Reader) -> Vec<AccessInterval> {
    reader.intervals.iter().map(|held| held.interval).collect()
}

pub(super) fn awaited_ends(stream: &Stream, relay: NodeId) -> Vec<AwaitedEnds> {
    let awaited = stream.publishers.iter().flat_map(|(id, publisher)| {
        let open = publisher.former.iter().filter(|right| right.pin.is_none() && right.unheard.contains(&relay));
        open.map(|right| AwaitedEnds { publisher: *id, closed_policy: right.closed.policy, closed_at: right.closed.at })
    });
    awaited.collect()
}
