//! The containers of records, which any folder can read and only their owner can write, and their rows in a store.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use sealbus_proto::wire::stored::{Stored, StoredError};
use zeroize::Zeroizing;

/// One record as a store holds it.
#[derive(Clone, PartialEq)]
pub struct Row {
    pub key: String,
    /// `None` if the record has been deleted.
    pub value: Option<Zeroizing<Vec<u8>>>,
}

/// Records of one kind by their ids, each stored as the row `PREFIX/ID`. Clones share the records.
///
/// It dereferences to the map for reading. Writing takes an `Owner`, which only one folder can make.
#[derive(Debug, Clone)]
pub(crate) struct Table<K, V, Owner> {
    records: BTreeMap<K, Arc<V>>,
    owner: PhantomData<Owner>,
}

impl<K, V, Owner> Table<K, V, Owner> {
    pub(super) fn new() -> Self {
        Self { records: BTreeMap::new(), owner: PhantomData }
    }

    /// The records, for their owner to change.
    pub(crate) fn edit(&mut self, _: Owner) -> &mut BTreeMap<K, Arc<V>> {
        &mut self.records
    }
}

impl<K: Display + FromStr + Ord, V: Stored + PartialEq, Owner> Table<K, V, Owner> {
    /// Takes in one stored row. No value deletes the record.
    pub(super) fn load(&mut self, id: &str, value: Option<&[u8]>) -> Result<(), StoredError> {
        let id = id.parse().map_err(|_| StoredError::Damaged)?;
        match value {
            Some(value) => self.records.insert(id, V::from_stored(value)?.into()),
            None => self.records.remove(&id),
        };
        Ok(())
    }

    /// Appends the rows that turn `before` into this table.
    pub(super) fn diff(&self, before: &Self, prefix: &str, rows: &mut Vec<Row>) {
        let row = |id: &K, value| Row { key: format!("{prefix}/{id}"), value };
        let is_same = |id: &K, new: &Arc<V>| before.get(id).is_some_and(|old| Arc::ptr_eq(old, new) || old == new);
        rows.extend(self.iter().filter(|(id, new)| !is_same(id, new)).map(|(id, new)| row(id, Some(new.to_stored()))));
        rows.extend(before.keys().filter(|id| !self.contains_key(id)).map(|id| row(id, None)));
    }
}

impl<K, V, Owner> Deref for Table<K, V, Owner> {
    type Target = BTreeMap<K, Arc<V>>;

    fn deref(&self) -> &Self::Target {
        &self.records
    }
}

/// A record of which a domain has exactly one. It is shared, read and written as the records of a [`Table`] are.
#[derive(Debug, Clone)]
pub(crate) struct Singleton<V, Owner> {
    record: Arc<V>,
    owner: PhantomData<Owner>,
}

impl<V: Clone + PartialEq, Owner> Singleton<V, Owner> {
    pub(super) fn new(record: V) -> Self {
        Self { record: record.into(), owner: PhantomData }
    }

    /// The record, for its owner to change.
    pub(crate) fn edit(&mut self, _: Owner) -> &mut V {
        Arc::make_mut(&mut self.record)
    }

    pub(super) fn differs_from(&self, other: &Self) -> bool {
        !Arc::ptr_eq(&self.record, &other.record) && self.record != other.record
    }
}

impl<V, Owner> Deref for Singleton<V, Owner> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.record
    }
}
