//! Where a revoked publisher stopped, when its relays disagree or keep silent.

use sealbus_authority::Observation;
use sealbus_model::{NodeId, NodeName, ViewId};
use sealbus_proto::wire::partner::{ReportContent, StreamReport};
use sealbus_proto::wire::snapshot::{Cutoff, RunEnd};

use super::*;

/// Attaches `meter` to a second relay, which says only what the test has it say, and then revokes `meter`.
fn revoked_at_two_relays() -> (World, NodeId) {
    let mut world = populated(1, &StreamOptions::default());
    let second = world.enrol_relay("second");
    let [meter, relays @ ..] = ["meter@sim", "relay@sim", "second@sim"].map(|name| name.parse::<NodeName>().unwrap());
    world.change(|draft, _| draft.attach(&meter, &relays));
    world.settle();
    publish_bursts(&mut world, &["meter"], 5);
    world.settle();
    world.revoke("meter");
    world.run_for(seconds(3));
    (world, second)
}

fn cutoff(world: &World) -> Option<&Cutoff> {
    let signers = &world.snapshot("full").config.streams[0].read.as_ref()?.signers;
    signers.iter().flat_map(|signer| &signer.former).next()?.cutoff.as_ref()
}

#[test]
fn a_relay_that_keeps_silent_holds_up_a_pin_only_for_a_while() {
    let (mut world, _) = revoked_at_two_relays();
    assert_eq!(cutoff(&world), None);
    world.run_for(seconds(35));
    assert!(cutoff(&world).unwrap().ends[0].views.iter().any(|view| view.view == ViewId::FULL && view.next > 0));
}

#[test]
fn one_relay_cannot_disown_what_another_stored() {
    let (mut world, second) = revoked_at_two_relays();
    let header = *world.relayed()[0].header();
    let (run, closed_policy) = (header.run, world.state().stream(header.stream).unwrap().policy);
    let ends = vec![RunEnd { tail: None, run, last_batch: u64::MAX, policy: 0, views: Vec::new() }];
    let content = ReportContent::Ends { publisher: header.signer, closed_policy, ends };
    world.observe(&Observation::StreamReport(StreamReport { reporter: second, stream: header.stream, content }));
    world.settle();
    assert_eq!(cutoff(&world).unwrap().ends.len(), 2);

    let read_live = contents(&world, "full");
    world.subscribe("full", Position::from_start(), None);
    world.run_for(seconds(3));
    assert!(!read_live.is_empty() && contents(&world, "full")[read_live.len()..] == read_live);
}
