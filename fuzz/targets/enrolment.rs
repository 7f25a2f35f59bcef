//! Invites, pads, the other files of a home, and the conversation that moves a pad.

#![no_main]

use sealbus_crypto::exchange::Mailbox;
use sealbus_fuzz::{CountingEntropy, FIXTURE, checksummed, pieces};
use sealbus_model::FixedBytes;
use sealbus_proto::link::Lease;
use sealbus_proto::pad::{ChildExchange, ParentContext, ParentExchange, ParentLink};
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::{Identity, Invite, LinkPad, pad_fingerprint};
use sealbus_proto::wire::management::Greeting;
use sealbus_proto::wire::stored::Stored;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (fixture, record) = (&*FIXTURE, checksummed(input));
    let _ = Invite::from_text(&String::from_utf8_lossy(input));
    if let Ok(invite) = Invite::from_stored(&record) {
        assert_eq!(Invite::from_text(&invite.to_text()).unwrap().id, invite.id);
        pad_fingerprint(&invite.name, &invite.pad);
        Identity::generate(&invite, &mut CountingEntropy(0));
        LinkPad::new(invite.pad).keys();
    }
    if let Ok(link) = LinkPad::from_stored(&record) {
        let _ = (link.keys(), link.state(), ParentLink::new(link).switches_left());
    }
    let _ = (Identity::from_stored(&record).map(|identity| identity.public_keys()), Lease::from_stored(&record));
    if let Ok(position) = Position::from_stored(&record) {
        fixture.read(&fixture.reader, position, None, fixture.real_frames());
    }
    if let Some(Ok(greeting)) = input.first_chunk().map(Greeting::decode) {
        let _ = fixture.state.link_key(greeting, fixture.now);
    }
    let node = fixture.state.node(fixture.node("reader")).unwrap();
    let (mut child, mut link) =
        (ChildExchange::new(node.id, FixedBytes([2; _])), ParentLink::new(fixture.reader_pad.clone()));
    let (parent, _) = ParentExchange::open(node.id, &link, FixedBytes([1; _]));
    let exchange_key = &Mailbox::generate(&mut CountingEntropy(0));
    let context = ParentContext { body_for: &|_, _| None, exchange_key, root_keys: &[] };
    for piece in pieces(input) {
        let _ = wire::decode(piece).map(|message| child.handle(&fixture.reader_pad, message));
        let _ = wire::decode(piece).map(|message| parent.handle(&mut link, &message, &context));
    }
    assert!(link.current == fixture.reader_pad, "the pad moved without its holder");
});
