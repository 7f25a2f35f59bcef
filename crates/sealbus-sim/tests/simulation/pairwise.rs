//! The `pairwise-mac` authenticator, which tags each batch for each reader in place of signing it.

use sealbus_authority::{Draft, GrantRequest};
use sealbus_crypto::batch::Batch;
use sealbus_crypto::builtin::pairwise::MAX_READERS;
use sealbus_crypto::stack::Modules;
use sealbus_crypto::{PublicKeys, SystemEntropy};
use sealbus_model::Principal;
use sealbus_proto::publish::events_proved;
use sealbus_proto::subscribe::Fault;
use sealbus_sim::Attack;

use super::*;

fn stack(text: &str) -> StreamOptions {
    StreamOptions { stack: Some(text.parse().unwrap()), ..StreamOptions::default() }
}

fn set_stack(world: &mut World, text: &str) {
    world.change(|draft, name| draft.set_stream(name, &stack(text)).map(drop));
}

#[test]
fn grants_rotations_and_changes_of_authenticator_lose_nothing() {
    for seed in seeds(6) {
        let mut world = populated(seed, &stack("pairwise-mac"));
        for turn in 0..9 {
            publish_bursts(&mut world, &PUBLISHERS, 4);
            match turn % 3 {
                0 => change_the_moving_grant(&mut world),
                1 => world.rotate(),
                _ => set_stack(&mut world, if turn == 2 { "ed25519" } else { "pairwise-mac" }),
            }
        }
        wind_down(&mut world);
        READERS.iter().for_each(|reader| assert_complete(&world, reader, seed));
    }
}

#[test]
fn a_reader_of_the_same_view_cannot_forge_to_another() {
    let mut world = populated(1, &stack("pairwise-mac"));
    world.grant("rival", Action::Subscribe, scope("", ""));
    world.settle();
    world.turn_relay_hostile(Attack::Forge(world.forger("rival", "gauge")));
    publish_bursts(&mut world, &["meter"], 60);
    world.end_run("meter");
    world.settle();
    let is_rejection = |notice: &&Notice| matches!(notice, Notice::Rejected { fault: Fault::NotAuthentic, .. });
    assert!(notices(&world, "full").iter().any(is_rejection));
    assert_eq!(world.check_deliveries("full").unnoticed, 0);
    assert!(contents(&world, "full").iter().all(|content| !content.contains("forged")));
}

#[test]
fn a_readers_own_tag_convinces_only_itself() {
    let mut world = populated(1, &stack("pairwise-mac"));
    publish_bursts(&mut world, &["meter"], 3);
    world.settle();
    let real = world.relayed().iter().rfind(|batch| batch.chunks().any(|chunk| chunk.header().count > 0)).unwrap();
    let (header, chunk) = (*real.header(), *real.chunks().last().unwrap().header());
    let forged = Batch::decode(world.forger("full", "meter").forge(header, chunk).unwrap()).unwrap();
    let convinces = |batch: &Batch, reader: &str| {
        let held = world.view_keys(reader).pop().unwrap();
        let (key, checks) = (held.reader_key.unwrap(), Modules::default().authenticators(&held.stack).unwrap());
        batch.verify_as_reader(&PublicKeys::default(), Some(&key.for_publisher(header.signer)), &checks).is_ok()
    };
    assert!(convinces(real, "full") && convinces(real, "north"));
    assert!(convinces(&forged, "full") && !convinces(&forged, "north"));
    let own = world.forger("meter", "meter").signing.into();
    let proved = |batch: &Batch| events_proved(batch.outline(), header.run, &own, &Modules::default());
    assert_eq!((proved(real), proved(&forged)), (Some(chunk.end()), None));
}

#[test]
fn history_begins_where_signatures_do() {
    let mut world = populated(1, &stack("pairwise-mac"));
    publish_bursts(&mut world, &["meter"], 3);
    set_stack(&mut world, "ed25519");
    world.settle();
    world.publish("meter", Event::json(r#"{"signed":true}"#).unwrap()).unwrap();
    world.settle();
    world.grant_with("late", Action::Subscribe, scope("", ""), |grant| grant.history = true);
    world.settle();
    world.subscribe("late", Position::from_start(), None);
    world.settle();
    assert_eq!((contents(&world, "late"), notices(&world, "late")), (vec![r#"{"signed":true}"#.into()], vec![]));
}

#[test]
fn history_and_one_reader_too_many_are_refused() {
    let mut world = World::new(1, &stack("pairwise-mac"));
    world.grant("meter", Action::Publish, scope("", ""));
    let refusal = |world: &World, history| {
        let stream = world.state().streams().next().unwrap().name.clone();
        let who = Principal::parse_in("meter", stream.domain()).unwrap();
        let (action, scope) = (Action::Subscribe, scope("", ""));
        let request = GrantRequest { who, action, stream, scope, until: None, history, pin: None, replace: false };
        Draft::new(world.state(), world.now(), &mut SystemEntropy).grant(request).err().map(|why| why.to_string())
    };
    assert!(refusal(&world, true).unwrap().contains("cannot verify earlier events"));
    let mut added = 0;
    while refusal(&world, false).is_none() {
        added += 1;
        assert!(added <= MAX_READERS);
        world.grant(&format!("reader{added}"), Action::Subscribe, scope("", ""));
    }
    assert!(added >= MAX_READERS - 1 && refusal(&world, false).unwrap().contains("more than the 64 readers"));
}
