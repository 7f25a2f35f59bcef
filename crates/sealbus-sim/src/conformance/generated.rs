//! Cases drawn from a seed, whose grants an index can express, so that every mode can run them.
//!
//! A case has a random index, and readers with several grants, field lists and filters of their own. Grants are added
//! and replaced in mid-stream. What each reader must get comes from the model in `indexed`.

use fastrand::Rng;
use sealbus_model::Event;

use super::cases::{Case, Step};
use super::indexed::{ATTRIBUTES, Attribute, Test, UNINDEXED, Value};

const READERS: [&str; 5] = ["ada", "bo", "cy", "di", "ed"];
/// The events before the grants change, and again after.
const EVENTS: usize = 12;

/// A reader, with all that it must have got so far.
struct Reader {
    name: &'static str,
    grants: Vec<Grant>,
    filter: Option<Test>,
    due: Vec<String>,
}

struct Grant {
    filter: Option<Test>,
    /// The fields that it shows. `None` for the whole event.
    fields: Option<Vec<&'static str>>,
}

/// An event's fields in order, each with its value and its spelling in JSON. The topic is among them.
struct Record(Vec<(&'static str, Value, String)>);

pub(super) fn case(seed: u64) -> Case {
    let (rng, mut index) = (&mut Rng::with_seed(seed), ATTRIBUTES.to_vec());
    rng.shuffle(&mut index);
    index.truncate(rng.usize(1..=4));
    let attributes: Vec<Attribute> = index.iter().chain(&UNINDEXED).copied().collect();
    let (mut steps, mut readers) = (Vec::new(), Vec::<Reader>::new());
    for (phase, newcomers) in [&READERS[1..], &READERS[..1]].into_iter().enumerate() {
        for reader in &mut readers {
            steps.extend(rng.bool().then(|| reader.grant(rng.bool(), &index, rng)));
        }
        for &name in newcomers {
            let filter =
                rng.bool().then(|| rng.usize(1..=3)).map(|tests| Test::for_subscriber(rng, &attributes, tests));
            let mut reader = Reader { name, grants: Vec::new(), filter, due: Vec::new() };
            steps.extend((0..rng.u8(1..=2)).map(|_| reader.grant(false, &index, rng)));
            steps.push(Step::Subscribe { reader: name, filter: text_of(reader.filter.as_ref()) });
            readers.push(reader);
        }
        let records: Vec<Record> =
            (0..EVENTS).map(|id| Record::random(rng, phase * EVENTS + id, &attributes)).collect();
        for reader in &mut readers {
            records.iter().for_each(|record| reader.offer(record));
        }
        steps.push(Step::Publish(records.iter().map(Record::event).collect()));
    }
    steps.extend(readers.into_iter().map(|reader| Step::Expect { reader: reader.name, events: reader.due }));
    let index = Some(index.iter().map(|attribute| attribute.spec).collect());
    Case { name: format!("the case of seed {seed}"), index, steps }
}

impl Reader {
    /// Adds a random grant, or puts one in place of all the others.
    fn grant(&mut self, replace: bool, index: &[Attribute], rng: &mut Rng) -> Step {
        let tests = rng.usize(1..=3);
        let filter = (rng.u8(..6) > 0).then(|| Test::for_grant(rng, index, tests));
        let fields = (rng.u8(..3) == 0).then(|| {
            let shown = index.iter().chain(UNINDEXED.iter().filter(|_| rng.bool()));
            let mut names: Vec<&str> = shown.map(|attribute| attribute.name).chain(["id"]).collect();
            names.sort_unstable();
            names.dedup();
            names
        });
        let listed = fields.as_deref().unwrap_or_default().join(",");
        let step = Step::Grant { reader: self.name, filter: text_of(filter.as_ref()), fields: listed, replace };
        self.grants.retain(|_| !replace);
        self.grants.push(Grant { filter, fields });
        step
    }

    /// Notes what the reader must get of an event: the fields of every grant that matches, if those pass its filter.
    fn offer(&mut self, record: &Record) {
        let matching: Vec<&Grant> = self.grants.iter().filter(|grant| record.passes(grant.filter.as_ref())).collect();
        let is_shown = |name| matching.iter().any(|grant| grant.fields.as_ref().is_none_or(|all| all.contains(&name)));
        let seen = Record(record.0.iter().filter(|(name, ..)| is_shown(*name)).cloned().collect());
        if !matching.is_empty() && seen.passes(self.filter.as_ref()) {
            self.due.push(seen.topic().into_iter().fold(seen.json(), |json, topic| format!("{json} | {topic}")));
        }
    }
}

impl Record {
    fn random(rng: &mut Rng, id: usize, attributes: &[Attribute]) -> Self {
        let mut fields = vec![("id", Value::Null, id.to_string())];
        for attribute in attributes {
            let value = match rng.u8(..12) {
                _ if fields.iter().any(|(name, ..)| *name == attribute.name) => continue,
                0 => continue,
                1 => Value::Null,
                _ => attribute.value(rng),
            };
            fields.push((attribute.name, value, value.spell(rng)));
        }
        Self(fields)
    }

    fn passes(&self, filter: Option<&Test>) -> bool {
        let values: Vec<(&str, Value)> = self.0.iter().map(|(name, value, _)| (*name, *value)).collect();
        filter.is_none_or(|filter| filter.truth(&values) == Some(true))
    }

    fn topic(&self) -> Option<&'static str> {
        self.0.iter().find_map(|field| if let ("$topic", Value::Text(topic), _) = field { Some(*topic) } else { None })
    }

    fn json(&self) -> String {
        let member = |(name, _, json): &(&str, Value, String)| match name.split_once('.') {
            Some((outer, inner)) => format!(r#""{outer}":{{"{inner}":{json}}}"#),
            None => format!(r#""{name}":{json}"#),
        };
        format!("{{{}}}", Vec::from_iter(self.0.iter().filter(|(name, ..)| *name != "$topic").map(member)).join(","))
    }

    fn event(&self) -> Event {
        let event = Event::json(self.json()).expect("valid JSON");
        self.topic().into_iter().fold(event, |event, topic| event.with_topic(topic).expect("a topic"))
    }
}

fn text_of(filter: Option<&Test>) -> String {
    filter.map(Test::to_string).unwrap_or_default()
}
