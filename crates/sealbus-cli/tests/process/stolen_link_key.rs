//! An attacker who has all of a link's current slice, and so its key and that of its module, and who is on the wire.

use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::exchange::Mailbox;
use sealbus_crypto::module::{Failure, KeyedTransform, Transform};
use sealbus_crypto::stack::{Layer, Modules};
use sealbus_crypto::{Entropy, Pad, Secret, SystemEntropy, ViewKey};
use sealbus_model::{FixedBytes, NodeId};
use sealbus_net::noise::{self, Greeted};
use sealbus_net::{FrameReader, FrameWriter};
use sealbus_node::Home;
use sealbus_proto::pad::{ChildExchange, ChildStep, ParentContext, ParentExchange, ParentLink, SwitchRequest};
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::management::{
    FromAuthority, Greeting, HandshakeError, MAX_MESSAGE_BYTES, Purpose, ToAuthority,
};
use sealbus_proto::wire::pad::{MAX_DOWN_BYTES, OfferBody, ToChild, ToParent};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Domain, Process, listening_address};

/// A member whose current link key has been stolen, with its domain.
struct Victim {
    domain: Domain,
    home: Home,
    id: NodeId,
    authority: String,
    real: LinkPad,
    /// The current slice, then slices of the attacker's own.
    stolen: LinkPad,
}

impl Victim {
    fn new() -> Self {
        let domain = Domain::new("", &["bob"]);
        domain.run("bob", "status", 0);
        let (home, authority) = (Home::new(domain.path("bob")), listening_address(domain.authority.as_ref().unwrap()));
        let real = home.pad().unwrap();
        let mut encoded = wire::encode(&real.pad);
        let after_first_slice = encoded.len() - Pad::DEFAULT_BYTES + 256;
        SystemEntropy.fill(&mut encoded[after_first_slice..]);
        let stolen = LinkPad::new(wire::decode(&encoded).unwrap());
        assert!(stolen.keys().handshake == real.keys().handshake && stolen.keys().module_key == real.keys().module_key);
        Self { id: home.identity().unwrap().id, domain, home, authority, real, stolen }
    }

    /// Makes the node dial the attacker in place of its authority, and returns the attacker's listener.
    async fn divert(&self) -> TcpListener {
        let listener = TcpListener::bind((self.domain.host.as_str(), 0)).await.unwrap();
        let mut identity = self.home.identity().unwrap();
        identity.authority = vec![listener.local_addr().unwrap().to_string()];
        self.home.save_identity(&identity, &self.real).unwrap();
        listener
    }

    /// Accepts the node's next connection. `status` dials for only a few seconds, which a loaded machine can use up, so
    /// it is run again if need be.
    async fn next_call(&self, listener: &TcpListener, status: &mut Process) -> Greeted {
        for _ in 0..12 {
            match tokio::time::timeout(Duration::from_secs(10), listener.accept()).await {
                Ok(call) => match Greeted::read(call.unwrap().0).await {
                    Ok(greeted) => return greeted,
                    Err(_) => continue,
                },
                Err(_) => *status = self.domain.spawn("bob", "status"),
            }
        }
        panic!("the node does not dial")
    }

    /// Runs `status` in the node's home, turns its link away, and returns the pad conversation that it then opens.
    async fn await_pad_conversation(&self, listener: &TcpListener) -> (Process, PadConnection) {
        let mut status = self.domain.spawn("bob", "status");
        loop {
            let mut greeted = self.next_call(listener, &mut status).await;
            if greeted.greeting.unwrap().purpose == Purpose::Pad {
                greeted.stream.write_u8(0).await.unwrap();
                return (status, PadConnection(greeted.stream));
            }
            let _ = greeted.answer(Err(HandshakeError::Unsettled)).await;
        }
    }

    async fn open_pad_conversation(&self) -> PadConnection {
        let mut stream = TcpStream::connect(&self.authority).await.unwrap();
        stream.write_all(&Greeting { purpose: Purpose::Pad, node: self.id, generation: 0 }.encode()).await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), 0);
        PadConnection(stream)
    }

    async fn is_answered(&self, pad: &LinkPad, module: &dyn Transform) -> Result<bool, noise::DialError> {
        let (mut reader, mut writer) =
            noise::dial(std::slice::from_ref(&self.authority), Purpose::Link, self.id, pad, module).await?;
        writer.send(&ToAuthority::Head(None)).await?;
        let _ = writer.send(&ToAuthority::Refresh { request: 1 }).await;
        Ok(reader.read::<FromAuthority>(MAX_MESSAGE_BYTES).await.is_ok())
    }
}

/// A connection that carries the framed messages of a pad conversation.
struct PadConnection(TcpStream);

impl PadConnection {
    async fn read<T: serde::de::DeserializeOwned>(&mut self) -> Option<T> {
        wire::decode(&FrameReader::new(&mut self.0).read(MAX_DOWN_BYTES).await.ok()?).ok()
    }

    async fn ask<T: serde::de::DeserializeOwned>(&mut self, message: &impl serde::Serialize) -> Option<T> {
        FrameWriter::new(&mut self.0).send(&wire::encode(message)).await.ok()?;
        self.read().await
    }
}

fn cipher() -> Arc<dyn Transform> {
    Modules::default().transform(&Layer::default_cipher()).unwrap()
}

fn other_cipher() -> Layer {
    Layer { name: "chacha20-poly1305".into(), ..Layer::default_cipher() }
}

fn reply(node: NodeId, pad: &LinkPad, message: ToChild) -> ToParent {
    let Ok(ChildStep::Reply(reply)) = ChildExchange::new(node, FixedBytes([1; 16])).handle(pad, message) else {
        panic!()
    };
    reply
}

/// Makes a well-formed offer of another module with this pad.
fn offer_from(node: NodeId, pad: &LinkPad) -> ToChild {
    let mut link = ParentLink::new(pad.clone());
    link.request_switch(SwitchRequest::Remodule(other_cipher()));
    let (exchange, probe) = ParentExchange::open(node, &link, FixedBytes([2; 16]));
    let body = |generation, module: &Layer| {
        Some(OfferBody {
            node,
            generation,
            module: module.clone(),
            signed_package: None,
            successions: Vec::new(),
            refill: None,
        })
    };
    let context =
        ParentContext { body_for: &body, exchange_key: &Mailbox::generate(&mut SystemEntropy), root_keys: &[] };
    exchange.handle(&mut link, &reply(node, pad, probe), &context).unwrap().0.unwrap()
}

#[tokio::test]
async fn the_node_takes_no_module_or_key_from_the_attacker() {
    let victim = Victim::new();
    let listener = victim.divert().await;
    let accepts = async |offer: &ToChild| {
        let (_status, mut node) = victim.await_pad_conversation(&listener).await;
        matches!(node.ask(offer).await, Some(ToParent::Accept { .. }))
    };
    assert!(accepts(&offer_from(victim.id, &victim.real)).await, "the same offer from the real pad is good");
    assert!(!accepts(&offer_from(victim.id, &victim.stolen)).await);

    // A real switch is under way, and the attacker puts its own body, or body and tag, into the real offer.
    victim.domain.admin("pad rekey bob");
    let (mut authority, (status, mut node)) =
        (victim.open_pad_conversation().await, victim.await_pad_conversation(&listener).await);
    let standing: ToParent = node.ask(&authority.read::<ToChild>().await.unwrap()).await.unwrap();
    let Some(ToChild::Offer { offer: real, nonce, mac }) = authority.ask(&standing).await else { panic!() };
    drop((status, node));
    let ToChild::Offer { offer: own, .. } = offer_from(victim.id, &victim.stolen) else { panic!() };
    for offer in [wire::pad::Offer { tag: real.tag, ..own.clone() }, own] {
        assert!(!accepts(&ToChild::Offer { offer, nonce, mac }).await);
    }
    assert_eq!(victim.home.pad().unwrap(), victim.real);
}

#[tokio::test]
async fn the_node_takes_no_stream_key_from_the_attacker() {
    let victim = Victim::new();
    let listener = victim.divert().await;
    let mut forged = victim.home.lease().unwrap().unwrap().snapshot;
    let planted = Some(ViewKey::generate(&mut SystemEntropy));
    let snapshot = Arc::make_mut(&mut forged);
    snapshot.revision += 1;
    snapshot.config.streams[0].read.as_mut().unwrap().keys[0].key = planted.clone();
    for (pad, is_taken) in [(&victim.stolen, false), (&victim.real, true)] {
        let mut status = victim.domain.spawn("bob", "status");
        let (mut reader, mut writer) = loop {
            let greeted = victim.next_call(&listener, &mut status).await;
            if let Ok(channel) = greeted.answer(Ok((&pad.keys(), &*cipher()))).await {
                break channel;
            }
        };
        writer.send(&FromAuthority::Snapshot { snapshot: forged.clone(), answers: Some(1) }).await.unwrap();
        assert_eq!(reader.read::<ToAuthority>(MAX_MESSAGE_BYTES).await.is_ok(), is_taken);
        status.exits(0);
        let held = victim.home.lease().unwrap().unwrap().snapshot.config.streams[0].read.clone().unwrap();
        assert_eq!(held.keys[0].key == planted, is_taken);
    }
}

#[tokio::test]
async fn the_authority_gives_the_attacker_nothing_and_spends_no_slice_on_it() {
    let victim = Victim::new();
    assert!(victim.is_answered(&victim.real, &*cipher()).await.unwrap());
    assert!(
        !victim.is_answered(&victim.stolen, &*cipher()).await.unwrap(),
        "the handshake works, and nothing after it"
    );

    victim.domain.admin("pad rekey bob");
    assert!(victim.is_answered(&victim.real, &*cipher()).await.is_err(), "the old key is refused at once");
    let ahead = LinkPad::new(victim.stolen.pad.advanced_to(5).unwrap());
    for pad in [&victim.stolen, &ahead] {
        let mut authority = victim.open_pad_conversation().await;
        let standing = reply(victim.id, pad, authority.read().await.unwrap());
        assert_eq!(authority.ask::<ToChild>(&standing).await, None);
    }
    assert_eq!(victim.domain.status_of("pads", "bob")["switches_left"], 59);
}

#[tokio::test]
async fn after_a_module_switch_only_messages_through_the_new_module_are_understood() {
    /// A transform that leaves its data as it is.
    struct Unchanged;
    impl Transform for Unchanged {
        fn max_output(&self, length: usize) -> usize {
            length
        }
        fn with_key(&self, _: &Secret) -> Box<dyn KeyedTransform> {
            Box::new(Self)
        }
    }
    impl KeyedTransform for Unchanged {
        fn forward(&mut self, _: u64, _: &[u8], _: &mut Vec<u8>) -> Result<(), Failure> {
            Ok(())
        }
        fn reverse(&mut self, _: u64, _: &[u8], _: &mut Vec<u8>) -> Result<(), Failure> {
            Ok(())
        }
    }

    let victim = Victim::new();
    victim.domain.add_shipped("blowfish");
    victim.domain.admin("pad remodule bob blowfish");
    victim.domain.run("bob", "status", 0);
    victim.domain.await_status("pads", "bob", "/module", "blowfish");
    let (pad, module_cache) = (victim.home.pad().unwrap(), sealbus_wasm::ModuleCache::new(|_, _| {}));
    module_cache.add(victim.home.module(&pad.module.hash.unwrap()).unwrap());
    let blowfish =
        Modules { library: Some(Arc::new(module_cache)), ..Modules::default() }.transform(&pad.module).unwrap();
    assert!(victim.is_answered(&pad, &*blowfish).await.unwrap());
    assert!(!victim.is_answered(&pad, &*cipher()).await.unwrap());
    assert!(!victim.is_answered(&pad, &Unchanged).await.unwrap());
}
