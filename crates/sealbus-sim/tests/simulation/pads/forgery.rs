//! An offer of a switch, from an attacker who has most of the pad.

use sealbus_crypto::exchange::Mailbox;
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Entropy, Pad, SystemEntropy};
use sealbus_model::{FixedBytes, NodeId};
use sealbus_proto::pad::{ChildExchange, ChildStep, ParentContext, ParentExchange, ParentLink, SwitchRequest};
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::pad::{OfferBody, ToChild};

const NODE: NodeId = NodeId::from_bytes([7; 16]);

fn child() -> ChildExchange {
    ChildExchange::new(NODE, FixedBytes([1; 16]))
}

/// Makes a well-formed offer of another module with this pad.
fn offer_from(pad: &LinkPad) -> ToChild {
    let mut link = ParentLink::new(pad.clone());
    link.request_switch(SwitchRequest::Remodule(Layer { name: "chacha20-poly1305".into(), ..Layer::default_cipher() }));
    let (exchange, probe) = ParentExchange::open(NODE, &link, FixedBytes([2; 16]));
    let Ok(ChildStep::Reply(reply)) = child().handle(pad, probe) else { panic!("the probe got no reply") };
    let body = |generation, module: &Layer| {
        Some(OfferBody {
            node: NODE,
            generation,
            module: module.clone(),
            signed_package: None,
            successions: Vec::new(),
            refill: None,
        })
    };
    let context =
        ParentContext { body_for: &body, exchange_key: &Mailbox::generate(&mut SystemEntropy), root_keys: &[] };
    exchange.handle(&mut link, &reply, &context).unwrap().0.unwrap()
}

/// The attacker here can make every MAC, as if HMAC were broken, and lacks only the one-time key.
#[test]
fn the_one_time_tag_alone_refuses_a_forged_offer() {
    let real = LinkPad::new(Pad::generate(1024 * 4, &mut SystemEntropy));
    let mut encoded = wire::encode(&real.pad);
    let one_time_key = encoded.len() - 1024 * 4 + 256 + 32;
    SystemEntropy.fill(&mut encoded[one_time_key..one_time_key + 32]);
    let all_but_that_key = LinkPad::new(wire::decode(&encoded).unwrap());
    let is_accepted = |pad| child().handle(&real, offer_from(pad)).is_ok();
    assert!(is_accepted(&real) && !is_accepted(&all_but_that_key));
}
