//! Capsules, routing tags, join tokens, keys and cells.

#![no_main]

use std::sync::LazyLock;

use sealbus_crypto::digest;
use sealbus_crypto::mesh::{Capsule, JoinToken, NodeKey, PublishedParameters, SubscriptionKey, Tags};
use sealbus_fuzz::{CountingEntropy, MESH};
use sealbus_model::mesh::{Label, Schema};
use sealbus_proto::wire;

static KEYS: LazyLock<(SubscriptionKey, NodeKey, NodeKey)> = LazyLock::new(|| {
    let key = MESH.0.subscription_key(&[vec![Label { slot: 0, value: vec![7] }]], &mut CountingEntropy(0));
    (key, MESH.0.route_key(&[7]), MESH.0.join_key(&[7]))
});
static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    Schema::new(["a=-20..44/4", "b", "c=prefix:4", "d=suffix:3"].map(|spec| spec.parse().unwrap()).into(), 4).unwrap()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let ((key, route_key, join_key), context) = (&*KEYS, digest(&[]));
    if let Ok(capsule) = wire::decode::<Capsule>(input) {
        let opened = capsule.open(key, &MESH.1, &context, |content| Some(vec![content.to_vec()]));
        assert!(opened.is_none_or(|(content, _)| *content == [7]), "an altered capsule opened");
    }
    let _ = wire::decode::<Tags>(input).map(|tags| tags.test(&context, [(0, route_key), (1, route_key)]));
    let _ = wire::decode::<JoinToken>(input).map(|token| token.open(0, join_key));
    let _ = wire::decode::<PublishedParameters>(input).map(|parameters| parameters.decode());
    if let Some((cell, rest)) = SCHEMA.decode_cell(input) {
        assert_eq!([&SCHEMA.encode_cell(&cell), rest].concat(), input);
        let _ = (SCHEMA.labels(&cell), SCHEMA.route_of(&cell));
    }
});
