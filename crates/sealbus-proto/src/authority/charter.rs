//! What an attested broker is given, and so all that it can know.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_crypto::PseudonymKeys;
use sealbus_model::{NodeId, StreamId, Time, ViewId};

use super::records::{self, HoldRecord, Node, Stream};
use super::snapshots::awaited_ends;
use super::state::State;
use crate::wire;
use crate::wire::attest::{Briefing, SealedCharter};
use crate::wire::broker::{Brokerage, Mandate, Reader, Transit};
use crate::wire::routing::Feed;
use crate::wire::snapshot::{Carriage, CarriedReader, Hold, Snapshot, StreamAccess};

/// The host sees a charter's length, which would otherwise change with each member's roles.
const MIN_PADDED_BYTES: usize = 32 << 10;
const EVERYTHING: Hold = Hold { view: ViewId::FULL, from: 0, to: None };

impl State {
    /// `outer` is the snapshot that it travels in.
    pub(super) fn briefing(&self, broker: &Node, outer: &Snapshot) -> Briefing {
        let (known, root) = (self.attestation(broker.id), &self.settings.root);
        let failure = || known.and_then(|known| known.failure.clone()).unwrap_or("it has yet to attest".into());
        Briefing {
            authority: root.charter_key().verifier(),
            challenge: known.and_then(|known| known.challenge.clone()),
            simulator: root.simulator_seed(),
            charter: self.sealed_charter(broker.id, outer).ok_or_else(failure),
        }
    }

    fn sealed_charter(&self, broker: NodeId, outer: &Snapshot) -> Option<SealedCharter> {
        let known = self.attestation(broker)?;
        let (process, certificate) = (known.process.as_ref()?, &known.standing.as_ref()?.certificate);
        let is_served_here = |stream: &&Stream| {
            self.service(stream, self.domain()).is_some_and(|served| served.is_ok_and(|(one, _)| one.id == broker))
        };
        let (streams, mut charter) = (self.streams().filter(is_served_here).collect::<Vec<_>>(), outer.clone());
        let holdings = &mut charter.holdings;
        holdings.certificate = certificate.clone();
        holdings.streams = streams.iter().map(|stream| self.full_access(stream)).collect();
        holdings.carried = streams.iter().map(|stream| self.broker_carriage(stream, broker)).collect();
        holdings.neighbours = self.broker_neighbours();
        holdings.foreign_roots = self.roots_of(&holdings.neighbours);
        holdings.brokerage = Some(Arc::new(Brokerage {
            attested_until: certificate.expires_at,
            mandates: streams.iter().map(|stream| self.mandate(stream).into()).collect(),
            transits: self.transits(broker, outer.issued_at),
        }));
        let body = zeroize::Zeroizing::new(wire::encode(&charter));
        let mut padded = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
        padded.resize(
            padded
                .len()
                .next_power_of_two()
                .clamp(MIN_PADDED_BYTES, padded.len().max(1 << 20).next_multiple_of(1 << 20)),
            0,
        );
        let wrapped = process.wrapper.wrap(padded, broker.as_bytes());
        Some(SealedCharter { signature: process.charter_key.sign(&wire::encode(&wrapped)), wrapped })
    }

    fn full_access(&self, stream: &Stream) -> StreamAccess {
        let holds =
            vec![HoldRecord { hold: EVERYTHING, closed_at: None, is_history: false, granted: None, withdrawal: None }];
        let read = Some(self.read_rights(stream, None, &records::Reader { holds, ..Default::default() }));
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
    fn broker_carriage(&self, stream: &Stream, broker: NodeId) -> Carriage {
        let current = stream.publishers.iter().filter(|(_, publisher)| publisher.current.is_some());
        let readers = self.members().filter(|node| node.is_admin()).map(|node| node.id).chain([broker]);
        Carriage {
            stream: stream.facts(),
            publishers: current.map(|(id, publisher)| (*id, publisher.until)).collect(),
            readers: readers
                .map(|id| CarriedReader {
                    id,
                    until: None,
                    holds: vec![EVERYTHING],
                    withdrawn: Vec::new(),
                    is_owner: true,
                })
                .collect(),
            awaited_ends: awaited_ends(stream, broker),
            feeds: vec![Feed { upstream: Vec::new(), downstream: Vec::new() }],
        }
    }

    fn mandate(&self, stream: &Stream) -> Mandate {
        let guest = |id: &NodeId| self.member(*id).filter(|member| member.name.domain() != self.domain());
        let reader = |(id, reader): (&NodeId, &records::Reader)| {
            let foreign = guest(id).map(|member| (member.name.clone(), member.roles.clone()));
            let (holds, withdrawn) = (reader.readable(), reader.withdrawn());
            (*id, Reader { holds, withdrawn, granted_since: reader.granted_since, until: reader.until, foreign }.into())
        };

        let views: BTreeMap<_, _> = stream.views.iter().map(|(id, record)| (*id, record.view.clone())).collect();
        Mandate {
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
