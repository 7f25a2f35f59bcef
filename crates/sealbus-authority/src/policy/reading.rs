//! The keys and rights that a reader is given for one stream, whole or as changes.

use std::collections::BTreeSet;

use sealbus_crypto::PseudonymKeys;
use sealbus_crypto::module::Stage;
use sealbus_crypto::stack::Layer;
use sealbus_model::{NodeId, NodeName, View, ViewId};
use sealbus_proto::wire::mesh::Entitlement;
use sealbus_proto::wire::snapshot::{
    AccessInterval, Checks, Cutoff, Edits, FormerRight, HeldKey, Keyed, KnownPublisher, ReadEdits, ReadRights, RunEnd,
};

use super::lists::edits_between;
use super::reading_parts::PartReading;
use super::rights::{needed_keys, reader_key};
use super::tables::{
    IntervalRecord, KeyVersion, LostRight, PublisherRecord, ReaderRecord, RunTag, Stream, StreamRuns, ViewRecord,
    all_intervals,
};
use crate::state::State;

/// One reader of one stream.
pub(crate) struct Reading<'a> {
    state: &'a State,
    stream: &'a Stream,
    /// `None` for a broker.
    member: Option<NodeId>,
    reader: &'a ReaderRecord,
    /// The intervals whose keys it is given, and those with the withdrawn ones.
    readable: Vec<AccessInterval>,
    all: Vec<AccessInterval>,
    /// The views of all those.
    views: Vec<(ViewId, &'a ViewRecord)>,
    /// `None` unless the stream is partitioned.
    parts: Option<PartReading<'a>>,
}

impl<'a> Reading<'a> {
    pub(crate) fn new(state: &'a State, stream: &'a Stream, member: Option<NodeId>, reader: &'a ReaderRecord) -> Self {
        let all = all_intervals(reader);
        let held: BTreeSet<ViewId> = all.iter().map(|interval| interval.view).collect();
        let views = held.into_iter().filter_map(|id| Some((id, &**stream.views.get(&id)?))).collect();
        Self {
            state,
            stream,
            member,
            reader,
            readable: reader.readable(),
            all,
            views,
            parts: PartReading::new(stream, reader),
        }
    }

    /// What it needs in order to open and verify events.
    pub(crate) fn rights(&self) -> ReadRights {
        let keys = self.keys().filter_map(|(view, key)| self.held_key(view, key)).collect();
        let Self { state, stream, .. } = self;
        let known =
            self.prefixed().map_or_else(|| stream.publishers.keys().copied().collect(), PartReading::publishers);
        let signers =
            self.signers(known.iter().map(|id| (*id, stream.publishers.get(id).map(|publisher| &**publisher))));
        let signers = Vec::from_iter(signers.into_values().flatten());
        let runs = match self.prefixed() {
            Some(_) => signers.iter().flat_map(|signer| state.all_runs_of(stream.id, signer.id)).cloned().collect(),
            None => self.runs().listed().cloned().collect(),
        };
        ReadRights {
            keys,
            signers,
            runs,
            erasures: self.parts.into_iter().flat_map(PartReading::erasures).collect(),
            ..self.rights_without_lists()
        }
    }

    /// The same with no keys, signers, runs or erasures.
    pub(crate) fn rights_without_lists(&self) -> ReadRights {
        let Self { state, stream, reader, .. } = self;
        let (present, withdrawn) = (self.present(), reader.withdrawn());
        let granted = reader.current_interval().and_then(|held| held.granted.as_ref());
        let granted = granted.or(present.map(|(_, record)| &record.view));
        let began = self.readable.iter().map(|interval| interval.from).min().unwrap_or(0);
        let has_unread_run = |key: &KeyVersion| {
            self.runs().0.tagged_between(RunTag::Policy(key.from_policy), RunTag::Policy(began)).next().is_some()
        };
        ReadRights {
            has_unread_past: present.and_then(|(_, record)| record.first_provable_key()).is_some_and(has_unread_run),
            signers: Vec::new(),
            keys: Vec::new(),
            runs: Vec::new(),
            erasures: Default::default(),
            partitions: self.parts.map(PartReading::rights),
            entitlements: reader.intervals.iter().filter_map(mesh_entitlement).collect(),
            granted_since: reader.granted_since,
            granted_at: reader.granted_at,
            until: reader.until,
            rate: present.and_then(|(_, record)| record.view.rate()),
            // The count would be of other prefixes too.
            withheld: present
                .filter(|_| self.prefixed().is_none())
                .map_or(0, |(id, _)| state.withheld_from(stream.id, id)),
            intervals: self.readable.clone(),
            still_granted: granted.filter(|_| !withdrawn.is_empty()).map(View::known_to_readers),
            withdrawn,
        }
    }

    /// What turns the earlier lists into the present ones. `None` if entries may differ whose own records do not.
    pub(crate) fn edits_since(&self, earlier: &Self) -> Option<ReadEdits> {
        let (stream, old) = (self.stream, earlier.stream);
        // The lists of a reader of prefixes are short beside all that has changed in its stream.
        if self.prefixed().is_some() {
            let (had, has) = (earlier.rights(), self.rights());
            return Some(ReadEdits {
                keys: edits_between(had.keys, has.keys, |key| (key.view, key.version)),
                signers: edits_between(had.signers, has.signers, |signer| signer.id),
                runs: edits_between(had.runs, has.runs, |run| (run.publisher, run.run)),
                erasures: edits_between(had.erasures.iter().cloned(), has.erasures.iter().cloned(), Keyed::key),
            });
        }
        let shown = |one: &Self| Vec::from_iter(one.views.iter().map(|(id, record)| (*id, record.view.clone())));
        let is_alike = self.reader == earlier.reader && stream.rules == old.rules && shown(self) == shown(earlier);
        (is_alike && stream.settings == old.settings && stream.settings.mesh.is_none()).then_some(())?;
        let mut edits = ReadEdits::default();
        for ((view, record), (_, old_record)) in self.views.iter().zip(&earlier.views) {
            for (version, old_key, key) in record.keys.changes_since(&old_record.keys) {
                // Signers' keys follow from the stacks in use, of which the present one never comes or goes.
                old_key.into_iter().chain(key).all(|key| key.stack == stream.settings.stack).then_some(())?;
                let had = old_key.and_then(|key| earlier.held_key(*view, key));
                let has = key.and_then(|key| self.held_key(*view, key));
                edits.keys.extend((had != has).then_some(((*view, *version), has)));
            }
        }
        let changed = || stream.publishers.changes_since(&old.publishers);
        let had = earlier.signers(changed().map(|(id, old, _)| (*id, old)));
        edits.signers = self.signers(changed().map(|(id, _, new)| (*id, new)));
        edits.signers.retain(|id, signer| had.get(id) != Some(signer));
        for (publisher, old, new) in self.runs().0.changes_since(&earlier.runs().0) {
            let [old, new] = [old, new].map(|runs| runs.map_or(&[][..], |runs| &runs.listed));
            edits.runs.extend(old.iter().filter(|run| !new.contains(run)).map(|run| ((*publisher, run.run), None)));
            let added = new.iter().filter(|run| !old.contains(run));
            edits.runs.extend(added.map(|run| ((*publisher, run.run), Some(run.clone()))));
        }
        if let Some((parts, earlier)) = self.parts.zip(earlier.parts) {
            let changed = || stream.prefixes.changes_since(&old.prefixes);
            let had = changed().filter_map(|(_, old, _)| earlier.erasure(old?));
            edits.erasures = edits_between(had, changed().filter_map(|(.., new)| parts.erasure(new?)), Keyed::key);
        }
        Some(edits)
    }

    /// Its parts, if some interval is limited to prefixes.
    fn prefixed(&self) -> Option<PartReading<'a>> {
        self.parts.filter(PartReading::has_prefixes)
    }

    fn present(&self) -> Option<(ViewId, &'a ViewRecord)> {
        let id = self.reader.current_interval()?.interval.view;
        self.views.iter().copied().find(|(view, _)| *view == id)
    }

    fn runs(&self) -> StreamRuns {
        self.state.runs.get(&self.stream.id).map(|runs| StreamRuns::clone(runs)).unwrap_or_default()
    }

    /// The keys of its views that seal anything in one of its intervals.
    fn keys(&self) -> impl Iterator<Item = (ViewId, &'a KeyVersion)> {
        let all = self.views.iter().flat_map(|(view, record)| record.keys.values().map(|key| (*view, &**key)));
        all.filter(|(view, key)| is_used_in(&self.all, *view, key))
    }

    /// The key as the reader holds it. `None` if it has no use for it.
    fn held_key(&self, view: ViewId, key: &KeyVersion) -> Option<HeldKey> {
        let whole = Vec::from_iter(self.readable.iter().copied().filter(|interval| interval.part == 0));
        is_used_in(&self.all, view, key).then(|| HeldKey {
            from_policy: key.from_policy,
            to_policy: key.end.map(|end| end.policy),
            view,
            version: key.version,
            stack: key.stack.without_filters(),
            key: is_used_in(&whole, view, key).then(|| key.key.clone()),
            prefixes: self.prefixed().map(|parts| parts.held_prefixes(view, key)).unwrap_or_default(),
            reader_key: self.member.and_then(|member| reader_key(self.stream, key, member)),
        })
    }

    /// These publishers as the reader knows them.
    fn signers(
        &self,
        publishers: impl Iterator<Item = (NodeId, Option<&'a PublisherRecord>)>,
    ) -> Edits<NodeId, KnownPublisher> {
        let (Self { state, stream, .. }, mut publishers) = (self, publishers.peekable());
        if publishers.peek().is_none() {
            return Edits::new();
        }
        let labelling = self.present().and_then(|(_, ViewRecord { view, .. })| {
            Some((view.labelling_grant()?, PseudonymKeys::derive(&stream.pseudonym_seed, [view])))
        });
        let name_of = |name: &NodeName| match &labelling {
            Some((grant, keys)) => {
                NodeName::parse_in(&keys.label(*grant, &name.seen_from(state.domain())), state.domain()).ok()
            }
            None => Some(name.clone()),
        };
        let authenticators: BTreeSet<&Layer> = self.keys().flat_map(|(_, key)| key.stack.at(Stage::Batches)).collect();
        let checks = |allowed: &View| -> Checks {
            let allowed = self.prefixed().map_or_else(|| allowed.clone(), |parts| parts.own_part_of(allowed));
            self.views.iter().map(|(id, record)| (*id, allowed.checkable_in(&record.view))).collect()
        };
        let own_part = |end: &RunEnd| RunEnd {
            views: end.views.iter().filter(|end| self.views.iter().any(|(id, _)| *id == end.view)).copied().collect(),
            tail: end.tail.as_ref().zip(self.parts).map(|(tail, parts)| parts.own_tail(tail)),
            ..*end
        };
        let former = |right: &LostRight| FormerRight {
            checks: checks(&right.allowed),
            rules: right.rules,
            was_revoked: right.was_revoked,
            awaited_relays: right.awaited_relays.iter().copied().collect(),
            cutoff: (right.cutoff.as_ref())
                .map(|cutoff| Cutoff { at: cutoff.at, ends: cutoff.ends.iter().map(own_part).collect() }),
        };
        let signer = |id: NodeId, publisher: &PublisherRecord| {
            let (node, periods) = (state.member(id)?, self.prefixed().map(|parts| parts.periods_of(publisher)));
            periods.iter().all(|periods| !periods.is_empty()).then_some(())?;
            Some(KnownPublisher {
                periods,
                id,
                name: name_of(node.name)?,
                keys: needed_keys(&authenticators, publisher.signing_keys(&node.keys?.signing), &publisher.module_keys),
                former_keys: publisher.former_keys().cloned().collect(),
                current: publisher.current.as_ref().map(checks),
                rules: stream.rules,
                former: publisher.former.iter().map(former).collect(),
            })
        };
        publishers.map(|(id, publisher)| (id, publisher.and_then(|publisher| signer(id, publisher)))).collect()
    }
}

/// Whether the key seals anything that is read in one of these intervals.
fn is_used_in(intervals: &[AccessInterval], view: ViewId, key: &KeyVersion) -> bool {
    intervals.iter().any(|interval| {
        interval.view == view
            && interval.to.is_none_or(|to| key.from_policy < to)
            && key.end.is_none_or(|end| interval.from < end.policy)
    })
}

fn mesh_entitlement(held: &IntervalRecord) -> Option<Entitlement> {
    held.is_in_mesh().then_some(())?;
    Some(Entitlement { interval: held.interval, granted: held.granted.clone()?, closed_at: held.closed_at })
}
