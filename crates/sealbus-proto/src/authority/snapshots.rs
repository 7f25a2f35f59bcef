//! What each node is given, and so all that it can know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sealbus_crypto::module::Stage;
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{PseudonymKeys, PublicKeys, digest};
use sealbus_model::{Domain, NodeId, Time, View, ViewId};

use super::records::{Enrolment, HoldRecord, LostRight, Node, Publisher, Reader, Stream};
use super::state::State;
use crate::wire::enrol::NodeKind;
use crate::wire::mesh::Entitlement;
use crate::wire::routing::Neighbour;
use crate::wire::snapshot::{
    AwaitedEnds, Carriage, CarriedReader, Checks, FormerRight, HeldKey, Hold, Holdings, ListedRun, Path, Pin,
    PublishRights, ReadRights, Roots, RunEnd, SealingView, Signer, Snapshot, StreamAccess,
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
        let carried = self.streams().filter(|_| is_relay).filter_map(|stream| self.carriage(stream, id));
        let neighbours = if is_relay { self.neighbours(id) } else { Vec::new() };
        let holdings = Holdings {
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
            carried: carried.chain(self.carriages_for(id, now).into_iter().filter(|_| is_relay)).collect(),
            foreign_roots: self.roots_of(&neighbours),
            neighbours,
            dealings: self.dealings(node, now),
            briefing: None,
            brokerage: None,
        };
        let mut snapshot = Snapshot { revision: self.revision, issued_at: now, holdings };
        snapshot.holdings.briefing = is_a(NodeKind::Broker).then(|| self.briefing(node, &snapshot).into());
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
        let holds = holds_of(reader);
        let held: BTreeSet<ViewId> = holds.iter().map(|hold| hold.view).collect();
        let views = || stream.views.iter().filter(|(id, _)| held.contains(id));
        let keys = views().flat_map(|(id, record)| record.keys.iter().map(|key| (*id, key))).filter(|(id, key)| {
            let overlaps = |hold: &Hold| {
                hold.to.is_none_or(|to| key.from_policy < to) && key.end.is_none_or(|end| hold.from < end.policy)
            };
            holds.iter().any(|hold| hold.view == *id && overlaps(hold))
        });
        let keys = keys.map(|(view, key)| HeldKey {
            from_policy: key.from_policy,
            to_policy: key.end.map(|end| end.policy),
            view,
            version: key.version,
            stack: key.stack.without_filters(),
            key: key.key.clone(),
            reader_key: member.and_then(|member| stream.reader_key(key, member)),
        });
        let keys: Vec<HeldKey> = keys.collect();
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
            was_revoked: right.was_revoked,
            pin: right.pin.as_ref().map(|pin| Pin { at: pin.at, ends: pin.ends.iter().map(own_part).collect() }),
        };
        let signer = |(id, publisher): (&NodeId, &Publisher)| {
            let node = self.member(*id)?;
            let (current, former) =
                (publisher.current.as_ref().map(checks), publisher.former.iter().map(former).collect());
            Some(Signer {
                id: *id,
                name: node.name.clone(),
                keys: needed_keys(&authenticators, &node.keys?.signing, publisher),
                current,
                former,
            })
        };
        ReadRights {
            signers: stream.publishers.iter().filter_map(signer).collect(),
            keys,
            runs: self.runs.get(&stream.id).map(|runs| runs.listed.clone()).unwrap_or_default(),
            entitlements: reader.holds.iter().filter_map(entitlement).collect(),
            granted_since: reader.granted_since,
            until: reader.until,
            rate: holds
                .iter()
                .find(|hold| hold.to.is_none())
                .and_then(|hold| stream.views.get(&hold.view)?.view.rate()),
            holds,
        }
    }

    /// `None` if the relay has no part in the stream. It serves only its own domain's members.
    pub(super) fn carriage(&self, stream: &Stream, relay: NodeId) -> Option<Carriage> {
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
            holds: holds_of(reader),
            is_owner: self.node(*id).is_some_and(Node::is_admin),
        };
        Some(Carriage {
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
    let sealed = || stream.live().filter(|(id, ..)| stream.settings.broker.is_none() || *id == ViewId::FULL);
    let views = sealed().map(|(view_id, record, key)| SealingView {
        id: view_id,
        view: record.view.clone(),
        key_version: key.version,
        key: key.key.for_publisher(id),
    });
    Some(PublishRights {
        until: publisher.until,
        since: publisher.since,
        allowed,
        stack: stream.settings.stack.clone(),
        views: views.collect(),
        pseudonym_keys: PseudonymKeys::derive(&stream.pseudonym_seed, sealed().map(|(_, record, _)| &record.view)),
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

fn entitlement(held: &HoldRecord) -> Option<Entitlement> {
    Some(Entitlement { hold: held.hold, granted: held.granted.clone()?, closed_at: held.closed_at })
}

pub(super) fn holds_of(reader: &Reader) -> Vec<Hold> {
    reader.holds.iter().map(|held| held.hold).collect()
}

pub(super) fn awaited_ends(stream: &Stream, relay: NodeId) -> Vec<AwaitedEnds> {
    let awaited = stream.publishers.iter().flat_map(|(id, publisher)| {
        let open = publisher.former.iter().filter(|right| right.pin.is_none() && right.unheard.contains(&relay));
        open.map(|right| AwaitedEnds { publisher: *id, closed_policy: right.closed.policy, closed_at: right.closed.at })
    });
    awaited.collect()
}
