//! The paths that filters read, each by a small number, and one event's values at them.

use std::collections::HashMap;

use crate::filter::value::{Value, elements};
use crate::{Parsed, Path};

pub(super) type Attribute = u32;

pub(super) const TOPIC: Attribute = 0;

pub(super) struct Attributes {
    /// By the first name of the path, so that an event costs nothing for paths that it lacks.
    by_name: HashMap<String, HashMap<Path, Attribute>>,
    uses: Vec<Use>,
    free: Vec<Attribute>,
    /// Where each attribute's values lie, if the number is that of the present event.
    places: Vec<(u64, u32, u32)>,
    events: u64,
}

#[derive(Default)]
struct Use {
    path: Option<Path>,
    count: u32,
    /// Bit `n` is set if some filter has asked for a prefix of `n + 1` bytes.
    prefix_lengths: u64,
}

pub(super) struct Values<'a> {
    attributes: &'a Attributes,
    present: Vec<Attribute>,
    /// The first is the null that stands for every absent attribute.
    all: Vec<Value<'a>>,
}

impl Default for Attributes {
    fn default() -> Self {
        Self { by_name: HashMap::new(), uses: vec![Use::default()], free: Vec::new(), places: Vec::new(), events: 0 }
    }
}

impl Attributes {
    pub(super) fn claim(&mut self, path: Path) -> Attribute {
        let known = self.by_name.entry(path.0[0].clone()).or_default();
        let attribute = *known.entry(path).or_insert_with_key(|path| {
            let attribute = self.free.pop().unwrap_or_else(|| {
                self.uses.push(Use::default());
                self.uses.len() as u32 - 1
            });
            self.uses[attribute as usize].path = Some(path.clone());
            attribute
        });
        self.uses[attribute as usize].count += 1;
        attribute
    }

    pub(super) fn release(&mut self, attribute: Attribute) {
        let used = &mut self.uses[attribute as usize];
        used.count = used.count.saturating_sub(1);
        let Some(path) = used.path.take_if(|_| used.count == 0) else { return };
        used.prefix_lengths = 0;
        self.free.push(attribute);
        if self.by_name.get_mut(&path.0[0]).is_some_and(|known| known.remove(&path).is_some() && known.is_empty()) {
            self.by_name.remove(&path.0[0]);
        }
    }

    /// `length` is from 1 to 64.
    pub(super) fn note_prefix(&mut self, attribute: Attribute, length: usize) {
        self.uses[attribute as usize].prefix_lengths |= 1 << (length - 1);
    }

    pub(super) fn read<'a>(&'a mut self, event: &'a Parsed<'_>) -> Values<'a> {
        self.events += 1;
        self.places.resize(self.uses.len(), (0, 0, 0));
        let (mut present, mut all, fields) = (Vec::new(), vec![Value::Null], event.fields());
        let mut put = |attribute: Attribute, values: Vec<Value<'a>>| {
            self.places[attribute as usize] = (self.events, all.len() as u32, (all.len() + values.len()) as u32);
            present.push(attribute);
            all.extend(values);
        };
        event.event.topic().into_iter().for_each(|topic| put(TOPIC, vec![Value::Text(topic.into())]));
        for (name, value) in &fields.0 {
            for (path, attribute) in self.by_name.get(name.as_ref()).into_iter().flatten() {
                put(*attribute, elements(if path.0.len() == 1 { vec![Some(*value)] } else { path.values(fields) }));
            }
        }
        Values { attributes: self, present, all }
    }
}

impl Values<'_> {
    pub(super) fn at(&self, attribute: Attribute) -> &[Value<'_>] {
        match self.attributes.places[attribute as usize] {
            (event, start, end) if event == self.attributes.events => &self.all[start as usize..end as usize],
            _ => &self.all[..1],
        }
    }

    /// Each attribute that the event has, with the lengths of prefix that are asked for.
    pub(super) fn present(&self) -> impl Iterator<Item = (Attribute, u64)> {
        self.present.iter().map(|attribute| (*attribute, self.attributes.uses[*attribute as usize].prefix_lengths))
    }
}
