//! The containers of records, which any folder can read and only their owner can write, and their rows in a store.

use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use sealbus_proto::wire::stored::{Stored, StoredError};
use zeroize::Zeroizing;

use super::records::{Record, Records};

/// One record as a store holds it.
#[derive(Clone, PartialEq)]
pub struct Row {
    pub key: String,
    /// `None` if the record has been deleted.
    pub value: Option<Zeroizing<Vec<u8>>>,
}

impl Row {
    /// The start of the key of each row that holds a node's pads. A state is loaded without those.
    pub const PADS: &str = "pads/";

    pub(crate) fn new(key: impl Into<String>, record: Option<&impl Stored>) -> Self {
        Self { key: key.into(), value: record.map(Stored::to_stored) }
    }
}

/// Records of one kind by their ids, each stored as the row `PREFIX/ID`.
///
/// It dereferences to the records for reading. Writing takes an `Owner`, which only one folder can make.
#[derive(Debug, Clone)]
pub(crate) struct Table<K: Ord, V: Record, Owner> {
    pub(super) records: Records<K, V>,
    owner: PhantomData<Owner>,
}

impl<K: Ord, V: Record, Owner> Table<K, V, Owner> {
    pub(super) fn new() -> Self {
        Self { records: Records::default(), owner: PhantomData }
    }

    /// The records, for their owner to change.
    pub(crate) fn edit(&mut self, _: Owner) -> &mut Records<K, V> {
        &mut self.records
    }
}

impl<K: Clone + Display + FromStr + Ord, V: Record + Stored> Records<K, V> {
    /// Takes in one stored row. No value deletes the record.
    pub(super) fn load(&mut self, id: &str, value: Option<&[u8]>) -> Result<(), StoredError> {
        let id = parse_id(id)?;
        match value {
            Some(value) => self.insert(id, V::from_stored(value)?),
            None => _ = self.remove(&id),
        }
        Ok(())
    }

    /// Appends the rows that turn `before` into these records.
    pub(super) fn diff(&self, before: &Self, prefix: &str, rows: &mut Vec<Row>) {
        rows.extend(self.changes_since(before).map(|(id, _, new)| Row::new(format!("{prefix}/{id}"), new)));
    }
}

pub(super) fn parse_id<K: FromStr>(id: &str) -> Result<K, StoredError> {
    id.parse().map_err(|_| StoredError::Damaged)
}

impl<K: Ord, V: Record, Owner> Deref for Table<K, V, Owner> {
    type Target = Records<K, V>;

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

    pub(crate) fn differs_from(&self, other: &Self) -> bool {
        !Arc::ptr_eq(&self.record, &other.record) && self.record != other.record
    }
}

impl<V, Owner> Deref for Singleton<V, Owner> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.record
    }
}
