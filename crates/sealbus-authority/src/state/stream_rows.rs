//! The rows of one stream. Each reader, publisher, view and key has its own, so that a change writes little.
//!
//! | Row | Record |
//! |---|---|
//! | `stream/ID` | The settings and the counters |
//! | `stream/ID/reader/NODE`, `stream/ID/publisher/NODE` | One member's part |
//! | `stream/ID/view/VIEW`, `stream/ID/view/VIEW/VERSION` | A view, and one of its keys |
//! | `stream/ID/prefix/TAG` | One prefix of one view |
//! | `runs/ID/NODE` | One home's runs |
//! | `runs/ID/NODE/PAGE` | The runs of some of a reusable invite's nodes |

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use sealbus_model::{NodeId, SignerId, StreamId, ViewId};
use sealbus_proto::wire::stored::{Stored, StoredError};

use super::domain::State;
use super::records::Records;
use super::table::{Row, parse_id};
use crate::policy::tables::{RecentRuns, Stream, StreamRuns, ViewRecord, changed_members};

/// How many nodes in memory share a row. A store remembers the key of a deleted row for long, and this one names no
/// node.
const INSTANCES_PER_ROW: u64 = 64;

/// The rows under one stream's key, by the rest of their keys. In that order each comes after the one that holds it.
type Parts<'a> = BTreeMap<&'a str, Option<&'a [u8]>>;

impl State {
    pub(super) fn load_stream(&mut self, id: StreamId, parts: Parts<'_>) -> Result<(), StoredError> {
        let mut stream = self.stream(id).cloned();
        for (part, value) in parts {
            match (part.split_once('/'), &mut stream) {
                (None, earlier) if part.is_empty() => {
                    let mut loaded = value.map(Stream::from_stored).transpose()?;
                    // A row of an earlier format holds all the parts, and the first commit since has written each.
                    let was_unsplit = self.unsplit_streams.remove(&id).is_some();
                    match (&mut loaded, earlier.take().filter(|_| !was_unsplit)) {
                        (Some(new), _) if !new.views.is_empty() => _ = self.unsplit_streams.insert(id),
                        (Some(new), Some(old)) => {
                            (new.views, new.readers, new.publishers, new.prefixes) =
                                (old.views, old.readers, old.publishers, old.prefixes)
                        }
                        _ => {}
                    }
                    *earlier = loaded;
                }
                (_, None) if value.is_none() => {}
                (_, None) => return Err(StoredError::Damaged),
                (Some(("reader", node)), Some(stream)) => stream.readers.load(node, value)?,
                (Some(("publisher", node)), Some(stream)) => stream.publishers.load(node, value)?,
                (Some(("prefix", tag)), Some(stream)) => stream.prefixes.load(tag, value)?,
                (Some(("view", rest)), Some(stream)) => load_view(&mut stream.views, rest, value)?,
                _ => return Err(StoredError::OtherKind),
            }
        }
        match stream {
            Some(stream) if !stream.has_views_of(changed_members(self.stream(id), Some(&stream)).into_iter()) => {
                return Err(StoredError::Damaged);
            }
            Some(stream) => self.streams.records.insert(id, stream),
            None => _ = self.streams.records.remove(&id),
        }
        Ok(())
    }

    pub(super) fn load_runs(&mut self, id: StreamId, parts: Parts<'_>) -> Result<(), StoredError> {
        let mut runs = self.runs.get(&id).map(|runs| StreamRuns::clone(runs)).unwrap_or_default();
        for (part, value) in parts {
            match (part, value) {
                ("", Some(value)) => {
                    runs = StreamRuns::from(RecentRuns::from_stored(value)?);
                    self.unsplit_runs.insert(id);
                }
                ("", None) => self.unsplit_runs.remove(&id).into_iter().for_each(|_| runs = StreamRuns::default()),
                (part, value) => {
                    let (node, page) = part.split_once('/').map_or((part, None), |(node, page)| (node, Some(page)));
                    let signers = signers_in((parse_id(node)?, page.map(parse_id).transpose()?));
                    Vec::from_iter(runs.0.range(signers).map(|(id, _)| *id))
                        .iter()
                        .for_each(|id| _ = runs.0.remove(id));
                    let StreamRuns(loaded) = value.map(RecentRuns::from_stored).transpose()?.unwrap_or_default().into();
                    loaded.iter().for_each(|(id, own)| runs.0.insert(*id, own.clone()));
                }
            }
        }
        match runs.0.is_empty() {
            true => _ = self.runs.records.remove(&id),
            false => self.runs.records.insert(id, runs),
        }
        Ok(())
    }

    pub(super) fn stream_rows_since(&self, before: &Self) -> Vec<Row> {
        let mut rows = Vec::new();
        for (id, old, new) in self.streams.changes_since(&before.streams) {
            let key = format!("stream/{id}");
            push_if_changed(&key, old, new, &mut rows);
            let [old_readers, readers] = [old, new].map(|one| one.map(|one| one.readers.clone()).unwrap_or_default());
            readers.diff(&old_readers, &format!("{key}/reader"), &mut rows);
            let [old_publishers, publishers] =
                [old, new].map(|one| one.map(|one| one.publishers.clone()).unwrap_or_default());
            publishers.diff(&old_publishers, &format!("{key}/publisher"), &mut rows);
            let [old_prefixes, prefixes] =
                [old, new].map(|one| one.map(|one| one.prefixes.clone()).unwrap_or_default());
            prefixes.diff(&old_prefixes, &format!("{key}/prefix"), &mut rows);
            let [old_views, views] = [old, new].map(|one| one.map(|one| one.views.clone()).unwrap_or_default());
            for (ViewId(view), old, new) in views.changes_since(&old_views) {
                let key = format!("{key}/view/{view}");
                push_if_changed(&key, old, new, &mut rows);
                let [old_keys, keys] = [old, new].map(|one| one.map(|one| one.keys.clone()).unwrap_or_default());
                keys.diff(&old_keys, &key, &mut rows);
            }
        }
        for (id, old, new) in self.runs.changes_since(&before.runs) {
            let [old, new] = [old, new].map(|runs| runs.cloned().unwrap_or_default());
            let page_of =
                |signer: &SignerId| (signer.node, (signer.instance > 0).then_some(signer.instance / INSTANCES_PER_ROW));
            for (node, page) in BTreeSet::from_iter(new.0.changes_since(&old.0).map(|(signer, ..)| page_of(signer))) {
                let own = RecentRuns::joined(new.0.range(signers_in((node, page))).map(|(_, own)| &**own));
                let key = page.map_or(format!("runs/{id}/{node}"), |page| format!("runs/{id}/{node}/{page}"));
                rows.push(Row::new(key, Some(&own).filter(|own| !own.listed.is_empty())));
            }
        }
        rows
    }
}

/// The nodes whose runs one row holds: a home, or one page of an invite's nodes.
fn signers_in((node, page): (NodeId, Option<u64>)) -> RangeInclusive<SignerId> {
    let first = page.map(|page| page.saturating_mul(INSTANCES_PER_ROW));
    let (first, last) = first.map_or((0, 0), |first| (first.max(1), first.saturating_add(INSTANCES_PER_ROW - 1)));
    SignerId { node, instance: first }..=SignerId { node, instance: last }
}

fn load_view(views: &mut Records<ViewId, ViewRecord>, rest: &str, value: Option<&[u8]>) -> Result<(), StoredError> {
    let (id, version) = rest.split_once('/').map_or((rest, None), |(id, version)| (id, Some(version)));
    let id = ViewId(parse_id(id)?);
    match (version, value) {
        (Some(version), _) => {
            let if_absent = value.map_or(Ok(()), |_| Err(StoredError::Damaged));
            return views.update(&id, |record| record.keys.load(version, value)).unwrap_or(if_absent);
        }
        (None, Some(value)) => {
            let keys = views.get(&id).map(|record| record.keys.clone()).unwrap_or_default();
            views.insert(id, ViewRecord { keys, ..ViewRecord::from_stored(value)? });
        }
        (None, None) => _ = views.remove(&id),
    }
    Ok(())
}

/// Appends a record's own row, unless only its parts have changed.
fn push_if_changed<V: Stored>(key: &str, old: Option<&V>, new: Option<&V>, rows: &mut Vec<Row>) {
    let row = Row::new(key, new);
    rows.extend((row.value != old.map(Stored::to_stored)).then_some(row));
}
