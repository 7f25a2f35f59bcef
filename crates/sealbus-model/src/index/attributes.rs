//! The attributes that filters read (field paths and the topic), each by a small number, and one event's values for
//! them.

use std::collections::HashMap;

use crate::filter::value::{Value, elements};
use crate::{ParsedEvent, Path};

/// The number of a field path, or of the topic, within one index.
pub(super) type AttributeId = u32;

pub(super) const TOPIC: AttributeId = 0;

/// The table that numbers the paths which an index's filters read.
pub(super) struct AttributeTable {
    /// The id of each path, grouped by the path's first name, so that an event costs nothing for paths that it lacks.
    by_name: HashMap<String, HashMap<Path, AttributeId>>,
    /// How each attribute is used, by id.
    uses: Vec<AttributeUse>,
    free: Vec<AttributeId>,
    /// For each attribute: the number of the last event that had it, and the start and end of its values in
    /// [`AttributeValues`].
    value_ranges: Vec<(u64, u32, u32)>,
    /// The number of the event that was last read.
    events: u64,
}

/// An attribute's path, and how filters use it.
#[derive(Default)]
struct AttributeUse {
    /// The field's path. `None` for the topic, and for an id that is free.
    path: Option<Path>,
    /// How many checks read it.
    count: u32,
    /// Bit `n` is set if some filter has asked for a prefix of `n + 1` bytes.
    prefix_lengths: u64,
}

/// One event's values for every attribute.
pub(super) struct AttributeValues<'a> {
    attributes: &'a AttributeTable,
    present: Vec<AttributeId>,
    /// All the values, grouped by attribute. The first is the null that stands for every absent attribute.
    all: Vec<Value<'a>>,
}

impl Default for AttributeTable {
    fn default() -> Self {
        Self {
            by_name: HashMap::new(),
            uses: vec![AttributeUse::default()],
            free: Vec::new(),
            value_ranges: Vec::new(),
            events: 0,
        }
    }
}

impl AttributeTable {
    /// Returns the id of a path, and counts one more use of it.
    pub(super) fn acquire(&mut self, path: Path) -> AttributeId {
        let known = self.by_name.entry(path.0[0].clone()).or_default();
        let attribute = *known.entry(path).or_insert_with_key(|path| {
            let attribute = self.free.pop().unwrap_or_else(|| {
                self.uses.push(AttributeUse::default());
                self.uses.len() as u32 - 1
            });
            self.uses[attribute as usize].path = Some(path.clone());
            attribute
        });
        self.uses[attribute as usize].count += 1;
        attribute
    }

    /// Counts one use fewer, and frees the id after the last.
    pub(super) fn release(&mut self, attribute: AttributeId) {
        let used = &mut self.uses[attribute as usize];
        used.count = used.count.saturating_sub(1);
        let Some(path) = used.path.take_if(|_| used.count == 0) else { return };
        used.prefix_lengths = 0;
        self.free.push(attribute);
        if self.by_name.get_mut(&path.0[0]).is_some_and(|known| known.remove(&path).is_some() && known.is_empty()) {
            self.by_name.remove(&path.0[0]);
        }
    }

    /// Records that some filter tests a prefix of `length` bytes, from 1 to 64.
    pub(super) fn note_prefix(&mut self, attribute: AttributeId, length: usize) {
        self.uses[attribute as usize].prefix_lengths |= 1 << (length - 1);
    }

    /// Extracts an event's values for the attributes that are in use.
    pub(super) fn read<'a>(&'a mut self, event: &'a ParsedEvent<'_>) -> AttributeValues<'a> {
        self.events += 1;
        self.value_ranges.resize(self.uses.len(), (0, 0, 0));
        let (mut present, mut all, fields) = (Vec::new(), vec![Value::Null], event.fields());
        let mut put = |attribute: AttributeId, values: Vec<Value<'a>>| {
            self.value_ranges[attribute as usize] = (self.events, all.len() as u32, (all.len() + values.len()) as u32);
            present.push(attribute);
            all.extend(values);
        };
        event.event.topic().into_iter().for_each(|topic| put(TOPIC, vec![Value::Text(topic.into())]));
        for (name, value) in &fields.0 {
            for (path, attribute) in self.by_name.get(name.as_ref()).into_iter().flatten() {
                put(*attribute, elements(if path.0.len() == 1 { vec![Some(*value)] } else { path.values(fields) }));
            }
        }
        AttributeValues { attributes: self, present, all }
    }
}

impl AttributeValues<'_> {
    /// An attribute's values: one null if the event lacks it.
    pub(super) fn at(&self, attribute: AttributeId) -> &[Value<'_>] {
        match self.attributes.value_ranges[attribute as usize] {
            (event, start, end) if event == self.attributes.events => &self.all[start as usize..end as usize],
            _ => &self.all[..1],
        }
    }

    /// Each attribute that the event has, with the lengths of prefix that are asked for.
    pub(super) fn present(&self) -> impl Iterator<Item = (AttributeId, u64)> {
        self.present.iter().map(|attribute| (*attribute, self.attributes.uses[*attribute as usize].prefix_lengths))
    }
}
