//! Real messages of each kind: the fuzzers start from them, and each release freezes them.

use std::collections::BTreeMap;
use std::fmt::Debug;

use bytes::Bytes;
use sealbus_authority::StreamOptions;
use sealbus_crypto::batch::Batch;
use sealbus_model::{Action, Event, FixedBytes, Scope, Time};
use sealbus_proto::pad::{ChildExchange, ChildStep, ParentExchange, ParentLink};
use sealbus_proto::subscribe::{BrokerPosition, Position};
use sealbus_proto::wire;
use sealbus_proto::wire::broker::{BrokerRequest, FilterChange, ToSubscriber};
use sealbus_proto::wire::data::{Intent, RelayFrame, Request, SubscribeRequest};
use sealbus_proto::wire::management::{FromAuthority, ToAuthority};
use sealbus_proto::wire::mesh::Frame;
use sealbus_proto::wire::pad::{ToChild, ToParent};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::mesh::Mesh;
use crate::names::name;
use crate::{BrokerWorld, World, scope};

/// A function that decodes one kind of message, and returns its debug form and its encoding.
pub type Codec = fn(Bytes) -> Option<(String, Vec<u8>)>;

/// The codec for each kind of message, by the name that its frozen samples begin with.
pub const CODECS: [(&str, Codec); 11] = [
    ("batch", |bytes| {
        Batch::decode(bytes).ok().map(|one| (format!("{:?}", one.header().kind), one.encoded().to_vec()))
    }),
    ("to_authority", cbor::<ToAuthority>),
    ("from_authority", cbor::<FromAuthority>),
    ("request", cbor::<Request>),
    ("to_child", cbor::<ToChild>),
    ("to_parent", cbor::<ToParent>),
    ("opening", cbor::<BrokerRequest>),
    ("change", cbor::<FilterChange>),
    ("down", |bytes| {
        let frame = RelayFrame::decode(bytes).ok()?;
        let (head, rest) = frame.encode();
        Some((format!("{frame:?}"), [&head, rest].concat()))
    }),
    ("from_broker", |bytes| match ToSubscriber::decode(bytes).ok()? {
        ToSubscriber::Event(event) => Some(("Event".into(), event.encode().into())),
        ToSubscriber::Control(message) => Some((format!("{message:?}"), message.encode().into())),
    }),
    ("mesh", |bytes| match Frame::decode(bytes).ok()? {
        Frame::Batch(batch) => Some(("Batch".into(), Frame::of_batch(&batch).into())),
        Frame::Message(message) => Some((format!("{message:?}"), message.encode().into())),
    }),
];

fn cbor<T: Serialize + DeserializeOwned + Debug>(bytes: Bytes) -> Option<(String, Vec<u8>)> {
    wire::decode::<T>(&bytes).ok().map(|message| (format!("{message:?}"), wire::encode(&message)))
}

/// Makes a world in which `meter` has published, and `reader` and `nurse@clinic` have read. Its ids and keys are always
/// the same.
pub fn world() -> World {
    let mut world = World::new(1, &StreamOptions { rate: "10".parse().ok(), ..StreamOptions::default() });
    world.env.tapped = Some(Vec::new());
    world.grant("meter", Action::Publish, scope("kv >= 0", ""));
    world.grant("reader", Action::Subscribe, Scope::default());
    world.grant("nurse@clinic", Action::Subscribe, scope("kv > 1 AND site LIKE 'n%'", "kv,a.b"));
    (0..3).for_each(|_| world.settle());
    ["reader", "nurse@clinic"].iter().for_each(|reader| world.subscribe(reader, Position::from_start(), None));
    for kv in 0..4 {
        world.publish("meter", event(kv)).expect("it has a grant");
        (kv == 1).then(|| world.rotate());
        world.settle();
    }
    world.end_run("meter");
    world.settle();
    world
}

pub fn event(kv: u8) -> Event {
    let event = Event::json(format!(r#"{{"kv":{kv},"site":"north","a":[{{"b":1.5}},{{"b":null}}]}}"#));
    event.and_then(|event| event.with_topic("a/b")?.with_metadata("unit", "kV")).expect("a valid event")
}

/// Returns the longest sample of each variant of message, keyed by the names of its codec and its variant.
pub fn messages() -> BTreeMap<String, Bytes> {
    let mut world = world();
    let mut longest = BTreeMap::<String, Bytes>::new();
    let mut sent = world.env.tapped.take().unwrap_or_default();
    // A relay's new demand needs no sample of its own, since a request has one.
    sent.retain(|frame| wire::decode::<wire::demand::Demand>(frame).is_err());
    for (codecs, frames) in
        [(&CODECS[..9], [sent, requests(&world)].concat()), (&CODECS[9..10], from_broker()), (&CODECS[10..], in_mesh())]
    {
        for frame in frames {
            let decoded = codecs.iter().find_map(|(name, codec)| Some((name, codec(frame.clone())?.0)));
            let (name, form) = decoded.expect("a real message");
            let variant = form.split([' ', ')', '[']).next().unwrap_or_default().split('(').take(2);
            let known = longest.entry(format!("{name}-{}", variant.collect::<Vec<_>>().join("-"))).or_default();
            *known = std::cmp::max_by_key(known.clone(), frame, Bytes::len);
        }
    }
    longest
}

/// Encodes the messages that the simulator passes by function call, and so never sends as bytes.
fn requests(world: &World) -> Vec<Bytes> {
    let (stream, filter) = (world.stream.0, scope("kv > 1", "").filter);
    let start =
        SubscribeRequest { demand: Some(wire::demand::Demand::everything()), ..SubscribeRequest::since(Time::MIN) };
    let (place, filters) =
        (BrokerPosition::new(Position::from_start()), filter.clone().map(|one| (0, one)).into_iter().collect());
    let node = world.state().node_named(&name("reader")).expect("a member");
    let pad = world.pad_of("reader").expect("a member");
    let (_, probe) = ParentExchange::open(node.id, &ParentLink::new(pad.clone()), FixedBytes([1; _]));
    let probed = wire::encode(&probe);
    let Ok(ChildStep::Reply(standing)) = ChildExchange::new(node.id, FixedBytes([2; _])).handle(&pad, probe) else {
        unreachable!("a probe is always answered")
    };
    let encoded = [
        wire::encode(&Request::Stream { stream, intent: Intent::Subscribe(start) }),
        wire::encode(&Request::OnBehalf { member: node.id, stream, intent: Intent::Match }),
        wire::encode(&BrokerRequest { place, filters, rate: None, follow: true, shape: None }),
        wire::encode(&FilterChange { request: 1, filters: [(0, filter), (1, None)].into() }),
        probed,
        wire::encode(&standing),
    ];
    encoded.map(Bytes::from).into()
}

fn from_broker() -> Vec<Bytes> {
    let mut world = BrokerWorld::new(1, &StreamOptions::default());
    world.add_member("reader@sim", &[]);
    world.grant("reader", Action::Subscribe, Scope::default(), false);
    world.subscribe("reader@sim", Position::from_start(), "");
    world.publish(event(1));
    world.run_for(std::time::Duration::from_secs(30));
    std::mem::take(&mut world.connections[0].messages)
}

fn in_mesh() -> Vec<Bytes> {
    let mut mesh = Mesh::new(1, &["kv=int:0..4"], |_| {});
    mesh.tapped = Some(Vec::new());
    mesh.grant("meter", Action::Publish, "");
    mesh.grant("reader", Action::Subscribe, "");
    ["", "kv < 2"].iter().for_each(|filter| _ = mesh.subscribe("reader", filter));
    let source = mesh.begin_run("meter");
    mesh.publish(source, event(1)).expect("it has a grant");
    mesh.finish(source);
    mesh.tapped.into_iter().flatten().map(|(.., frame)| frame).collect()
}
