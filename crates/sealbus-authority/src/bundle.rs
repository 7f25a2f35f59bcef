//! What an attested broker is given, and so all that it can know.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_crypto::PseudonymKeys;
use sealbus_model::{NodeId, StreamId, Time, ViewId};

use super::records::{self, IntervalRecord, Node, Stream};
use super::snapshots::awaited_ends;
use super::state::State;
use sealbus_proto::wire;
use sealbus_proto::wire::attest::{Provisioning, SealedBundle};
use sealbus_proto::wire::broker::{BrokerAssignment, BrokerPolicy, Reader, Transit};
use sealbus_proto::wire::routing::Feed;
use sealbus_proto::wire::snapshot::{AccessInterval, CarriedReader, RelayAssignment, Snapshot, StreamAccess};

/// The host sees a charter's length, which would otherwise change with each member's roles.
const MIN_PADDED_BYTES: usize = 32 << 10;
const EVERYTHING: AccessInterval = AccessInterval { view: ViewId::FULL, from: 0, to: None };

impl State {
    /// `outer` is the snapshot that it travels in.
    pub(super) fn provisioning(&self, broker: &Node, outer: &Snapshot) -> Provisioning {
        let (known, root) = (self.attestation(broker.id), &self.settings.root);
        let failure = || known.and_then(|known| known.failure.clone()).unwrap_or("it has yet to attest".into());
        Provisioning {
            authority: root.bundle_key().verifier(),
            challenge: known.and_then(|known| known.challenge.clone()),
            simulator: root.simulator_seed(),
            bundle: self.sealed_bundle(broker.id, outer).ok_or_else(failure),
        }
    }

    fn sealed_bundle(&self, broker: NodeId, outer: &Snapshot) -> Option<SealedBundle> {
        let known = self.attestation(broker)?;
        let (process, certificate) = (known.process.as_ref()?, &known.standing.as_ref()?.certificate);
        let is_served_here = |stream: &&Stream| {
            self.service(stream, self.domain()).is_some_and(|served| served.is_ok_and(|(one, _)| one.id == broker))
        };
        let (streams, mut bundle) = (self.streams().filter(is_served_here).collect::<Vec<_>>(), outer.clone());
        let config = &mut bundle.config;
        config.certificate = certificate.clone();
        config.streams = streams.iter().map(|stream| self.full_access(stream)).collect();
        config.carried = streams.iter().map(|stream| self.broker_relay_assignment(stream, broker)).collect();
        config.neighbours = self.broker_neighbours();
        config.foreign_roots = self.roots_of(&config.neighbours);
        config.broker_assignment = Some(Arc::new(BrokerAssignment {
            attested_until: certificate.expires_at,
            broker_policies: streams.iter().map(|stream| self.broker_policy(stream).into()).collect(),
            transits: self.transits(broker, outer.issued_at),
        }));
        let body = zeroize::Zeroizing::new(wire::encode(&bundle));
        let mut padded = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
        padded.resize(
            padded
                .len()
                .next_power_of_two()
                .clamp(MIN_PADDED_BYTES, padded.len().max(1 << 20).next_multiple_of(1 << 20)),
            0,
        );
        let wrapped = process.wrapper.wrap(padded, broker.as_bytes());
        Some(SealedBundle { signature: process.bundle_key.sign(&wire::encode(&wrapped)), wrapped })
    }

    fn full_access(&self, stream: &Stream) -> StreamAccess {
        let intervals = vec![IntervalRecord {
            interval: EVERYTHING,
            closed_at: None,
            is_history: false,
            granted: None,
            withdrawal: None,
        }];
        let read = Some(self.read_rights(stream, None, &records::Reader { intervals, ..Default::default() }));
        StreamAccess {
            stream: stream.facts(),
            paths: Vec::new(),
            plans: Vec::new(),
            broker: None,
            via: None,
            publish: None,
            read,
        }
    }

    /// Only the broker itself and the stream's owner read the log as it is.
    fn broker_relay_assignment(&self, stream: &Stream, broker: NodeId) -> RelayAssignment {
        let current = stream.publishers.iter().filter(|(_, publisher)| publisher.current.is_some());
        let readers = self.members().filter(|node| node.is_admin()).map(|node| node.id).chain([broker]);
        RelayAssignment {
            stream: stream.facts(),
            publishers: current.map(|(id, publisher)| (*id, publisher.until)).collect(),
            readers: readers
                .map(|id| CarriedReader {
                    id,
                    until: None,
                    intervals: vec![EVERYTHING],
                    withdrawn: Vec::new(),
                    is_owner: true,
                })
                .collect(),
            awaited_ends: awaited_ends(stream, broker),
            feeds: vec![Feed { upstream: Vec::new(), downstream: Vec::new() }],
        }
    }

    fn broker_policy(&self, stream: &Stream) -> BrokerPolicy {
        let guest = |id: &NodeId| self.member(*id).filter(|member| member.name.domain() != self.domain());
        let reader = |(id, reader): (&NodeId, &records::Reader)| {
            let foreign = guest(id).map(|member| (member.name.clone(), member.roles.clone()));
            let (intervals, withdrawn) = (reader.readable(), reader.withdrawn());
            (
                *id,
                Reader { intervals, withdrawn, granted_since: reader.granted_since, until: reader.until, foreign }
                    .into(),
            )
        };

        let views: BTreeMap<_, _> = stream.views.iter().map(|(id, record)| (*id, record.view.clone())).collect();
        BrokerPolicy {
            stream: stream.facts(),
            readers: stream.readers.iter().map(reader).collect(),
            proxies: self.proxies(stream),
            pseudonym_keys: PseudonymKeys::derive(&stream.pseudonym_seed, views.values()),
            place_key: stream.pseudonym_seed.derive("sealbus/v1/place-key", &[]),
            views,
        }
    }

    fn transits(&self, broker: NodeId, now: Time) -> Vec<Transit> {
        let mut transits = BTreeMap::<StreamId, Transit>::new();
        for member in self.members() {
            let through_here = self
                .imports_for(member, now)
                .into_iter()
                .filter(|export| export.paths.iter().any(|path| path.relay() == broker));
            for export in through_here {
                let (Some(Ok(served)), Some(mode)) = (export.broker, export.stream.broker) else { continue };
                let transit = || Transit {
                    stream: export.stream.id,
                    origin: served.origin,
                    shape: mode.shape,
                    members: [].into(),
                };
                transits.entry(export.stream.id).or_insert_with(transit).members.insert(member.id);
            }
        }
        transits.into_values().collect()
    }
}
