//! A filter, a field list and an event; and the first of them as every other kind of text that a peer can send.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use sealbus_crypto::stack::StackRequest;
use sealbus_fuzz::pieces;
use sealbus_model::mesh::{Attribute, Schema};
use sealbus_model::{
    Bandwidth, Event, Fields, Filter, MatchIndex, NodeName, ParsedEvent, Rate, Scope, Share, Time, TrafficShape, View,
};
use sealbus_proto::wire::carrier::CarrierUrl;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut texts = pieces(input).map(String::from_utf8_lossy);
    let [first, second, third] = [(); 3].map(|()| texts.next().unwrap_or_default());
    let _ = (parse::<Rate>(&first), parse::<Time>(&first), parse::<NodeName>(&first), parse::<TrafficShape>(&first));
    let _ = (first.parse::<Share>(), first.parse::<Bandwidth>(), first.parse::<StackRequest>());
    let _ = (first.parse::<CarrierUrl>(), Filter::topic(&first), sealbus_model::parse_duration(&first));
    let (filter, fields) = (parse::<Filter>(&first), parse::<Fields>(&second));
    let specs = ["kv=-20..44/4", "site=prefix:4", &second];
    let schema = Schema::new(specs.iter().filter_map(|spec| spec.parse::<Attribute>().ok()).collect(), 4).ok();
    let _ = schema.as_ref().map(|schema| schema.exact_regions(filter.as_ref()).map_err(|error| error.to_string()));
    let Ok(event) = Event::json(third.into_owned()) else { return };
    let (parsed, mut index, mut is_found) = (ParsedEvent::new(&event), MatchIndex::default(), false);
    index.insert(filter.as_ref(), ());
    index.find(&parsed, |()| is_found = true);
    assert_eq!(is_found, filter.as_ref().is_none_or(|filter| filter.matches(&event)), "the index disagrees");
    if let Some((schema, Ok(cell))) = schema.as_ref().map(|schema| (schema, schema.cell_of(&parsed))) {
        let is_routed = schema.covering_regions(filter.as_slice()).iter().any(|region| region.contains(&cell));
        assert!(is_routed || !is_found, "a mesh would not route it");
    }
    if let Some(projected) = View::new([Scope { filter, fields, ..Scope::default() }]).project(&parsed) {
        Event::json(projected.content().to_vec()).expect("a projection is JSON");
    }
});

/// Parses a value, and checks that it reads back the same once printed. These types travel as text.
fn parse<T: FromStr<Err: Display> + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().inspect_err(|error: &T::Err| drop(error.to_string())).ok()?;
    assert_eq!(value.to_string().parse::<T>().ok().as_ref(), Some(&value), "{value}");
    Some(value)
}
