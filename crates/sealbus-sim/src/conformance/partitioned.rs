//! Random grants, filters and events that lend themselves to partitions, for a stream with them and one without.

use fastrand::Rng;
use sealbus_model::Event;

use super::{Deployment, describe};

const PARTITIONINGS: [&str; 5] = ["a", "a,b", "b,a,c.d", "$topic.2,a", "c.d,$topic.2"];
const READERS: [&str; 6] = ["ada", "bo", "cy", "di", "ed", "flo"];
/// Each field, and the values that events and filters give it. An integer and its text are one partition.
const FIELDS: [(&str, [&str; 4]); 5] = [
    ("a", ["'x'", "'y'", "'X'", "'x y'"]),
    ("b", ["1", "'1'", "-2", "'007'"]),
    ("c.d", ["'p'", "'q'", "7", "'é'"]),
    ("$topic.2", ["'t'", "'u'", "'3'", "'t'"]),
    ("other", ["0", "1", "2", "3"]),
];
/// Each shows every field by which a stream may be partitioned.
const FIELD_LISTS: [&str; 4] = ["", "", "id,a,b,c,$topic", "id,a,b,c.d,other,$topic"];

/// Runs the case of this seed on both streams, and panics if any reader gets something else from one. `deploy` is given
/// the fields by which to partition, if any. Returns how many events were delivered.
pub fn run_with_and_without<D: Deployment>(seed: u64, mut deploy: impl FnMut(Option<&str>) -> D) -> usize {
    let rng = &mut Rng::with_seed(seed);
    let fields = PARTITIONINGS[seed as usize % PARTITIONINGS.len()];
    let (mut both, mut script) = ([deploy(None), deploy(Some(fields))], Vec::new());
    for phase in 0..3 {
        for reader in READERS {
            for number in 0..rng.u8(u8::from(phase == 0)..3) {
                let (filter, shown) = (filter(fields, rng), FIELD_LISTS[rng.usize(..FIELD_LISTS.len())]);
                let replace = number == 0 && rng.bool();
                both.iter_mut().for_each(|one| one.grant(reader, &filter, shown, replace));
                script.push(format!("{phase}: grant {reader}: {filter}; {shown}; {replace}"));
            }
            if phase == 0 {
                let own = if rng.bool() { filter(fields, rng) } else { String::new() };
                both.iter_mut().for_each(|one| one.subscribe(reader, &own));
                script.push(format!("subscribe {reader}: {own}"));
            }
        }
        let events = Vec::from_iter((0..60).map(|id| event(phase * 100 + id, rng)));
        both.iter_mut().for_each(|one| one.publish(events.clone()));
    }
    let compare = |reader: &&str| {
        let expected = Vec::from_iter(both[0].received(reader, 0).iter().map(describe));
        let received = Vec::from_iter(both[1].received(reader, expected.len()).iter().map(describe));
        let own = Vec::from_iter(script.iter().filter(|step| step.contains(&format!(" {reader}:"))));
        assert_eq!(received, expected, "seed {seed}, by {fields}: {own:#?}");
        expected.len()
    };
    READERS.iter().map(compare).sum()
}

/// One or two alternatives, which mostly test some leading partition fields, and at times anything else.
fn filter(fields: &str, rng: &mut Rng) -> String {
    let count = 1 + usize::from(rng.u8(..3) == 0);
    let alternative = |_| {
        let leading = fields.split(',').take(rng.usize(..=3).max(usize::from(rng.u8(..5) > 0)));
        let mut tested = Vec::from_iter(leading.filter_map(|name| FIELDS.iter().find(|(own, _)| *own == name)));
        tested.extend((tested.is_empty() || rng.u8(..3) == 0).then(|| &FIELDS[rng.usize(..FIELDS.len())]));
        rng.shuffle(&mut tested);
        Vec::from_iter(tested.into_iter().map(|(name, values)| test(name, values, rng))).join(" AND ")
    };
    Vec::from_iter((0..count).map(alternative)).join(" OR ")
}

fn test(name: &str, values: &[&str; 4], rng: &mut Rng) -> String {
    let [one, other, third] = [0; 3].map(|_| values[rng.usize(..4)]);
    match rng.u8(..10) {
        0 => format!("{name} <> {one}"),
        1 => format!("NOT ({name} = {one} OR {name} = {other})"),
        2 => format!("({name} = {one} OR {other} = {name})"),
        3..7 => format!("{name} IN ({one}, {other}, {third})"),
        _ => format!("{name} = {one}"),
    }
}

fn event(id: usize, rng: &mut Rng) -> Event {
    let [a, b, d, level, other] = FIELDS.map(|(_, values)| values[rng.usize(..4)].replace('\'', "\""));
    let json = format!(r#"{{"id":{id},"a":{a},"b":{b},"c":{{"d":{d},"e":0}},"other":{other},"rest":true}}"#);
    Event::json(json)
        .and_then(|event| event.with_topic(&format!("s/{}/x", level.trim_matches('"'))))
        .expect("a valid event")
}
