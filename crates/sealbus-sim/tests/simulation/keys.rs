//! What each node's keys can open, and replacing them.

use sealbus_authority::{AlarmCause, Draft, NewKeys, Observation, PolicyError, State};
use sealbus_crypto::SystemEntropy;
use sealbus_model::{FixedBytes, NodeName, ViewId};
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::KeyStatus;
use sealbus_sim::{Attack, Forger};

use super::*;

#[test]
fn a_readers_keys_open_exactly_what_it_was_delivered_however_its_grants_change() {
    for seed in seeds(4) {
        let mut world = populated(seed, &StreamOptions::default());
        let mut ever_held = Vec::new();
        for _ in 0..8 {
            change_the_moving_grant(&mut world);
            world.settle();
            ever_held.extend(world.view_keys("moving"));
            // One event to a batch, so that batches and events can be counted alike.
            for _ in 0..5 {
                let event = reading(&mut world);
                world.publish("meter", event).unwrap();
                world.run_for(Duration::from_millis(50));
            }
        }
        wind_down(&mut world);
        assert_complete(&world, "moving", seed);
        // After a narrowing, its keys may open an event in the narrower view too.
        let opened = world.relayed().chunks(1).filter(|batch| world.chunks_opened(&ever_held, batch) > 0);
        assert_eq!(opened.count(), world.check_deliveries("moving").delivered, "seed {seed}");
    }
}

#[test]
fn a_revoked_readers_keys_open_nothing_sealed_later() {
    let mut world = populated(1, &StreamOptions::default());
    world.grant("twin", Action::Subscribe, scope(SCOPES[1].0, SCOPES[1].1));
    world.settle();
    publish_bursts(&mut world, &PUBLISHERS, 10);
    let keys = world.view_keys("twin");
    world.revoke("twin");
    world.settle();
    let sealed_before = world.relayed().len();
    publish_bursts(&mut world, &PUBLISHERS, 10);
    wind_down(&mut world);
    let (before, after) = world.relayed().split_at(sealed_before);
    assert!(world.chunks_opened(&keys, before) > 0 && world.chunks_opened(&world.view_keys("north"), after) > 0);
    assert_eq!(world.chunks_opened(&keys, after), 0);
    READERS.iter().for_each(|reader| assert_complete(&world, reader, 1));
}

#[test]
fn only_a_grant_with_history_opens_the_past_and_only_of_its_own_view() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.rotate();
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.settle();
    let past = world.relayed().len();
    let north = || scope(SCOPES[1].0, SCOPES[1].1);
    world.grant("plain", Action::Subscribe, north());
    world.grant_with("historian", Action::Subscribe, north(), |grant| grant.history = true);
    world.grant_with("novel", Action::Subscribe, scope("kv < 200", "id"), |grant| grant.history = true);
    world.grant("mixed", Action::Subscribe, scope(SCOPES[2].0, SCOPES[2].1));
    world.grant_with("mixed", Action::Subscribe, north(), |grant| grant.history = true);
    world.settle();
    let opened = |reader| world.chunks_opened(&world.view_keys(reader), &world.relayed()[..past]);
    assert_eq!(["plain", "novel", "historian", "mixed"].map(opened), [0, 0, opened("north"), opened("north")]);

    let earlier = contents(&world, "north");
    ["plain", "historian", "mixed"].iter().for_each(|reader| world.subscribe(reader, Position::from_start(), None));
    publish_bursts(&mut world, &PUBLISHERS, 5);
    wind_down(&mut world);
    assert_eq!(contents(&world, "historian"), contents(&world, "north"));
    assert_eq!(contents(&world, "plain"), contents(&world, "north")[earlier.len()..]);
    assert!(contents(&world, "mixed").starts_with(&earlier));
    assert!(["plain", "historian", "mixed"].iter().all(|reader| notices(&world, reader).is_empty()));
}

#[test]
fn a_publisher_is_given_no_right_to_read_and_a_relay_no_key_or_field_name() {
    let world = populated(1, &StreamOptions::default());
    let access = &world.snapshot("meter").config.streams[0];
    assert!(access.read.is_none());
    let sealing = |member| world.snapshot(member).config.streams[0].publish.clone().unwrap().views.remove(0);
    assert_eq!(sealing("meter").id, ViewId::FULL);
    assert_ne!(sealing("meter").key, sealing("gauge").key);

    let relay = world.state().nodes().find(|node| node.name.local() == "relay").unwrap();
    let snapshot = world.state().snapshot(relay.id, world.now()).unwrap();
    assert!(snapshot.config.streams.is_empty() && snapshot.config.carried.len() == 1);
    assert!(!String::from_utf8_lossy(&wire::encode(&snapshot)).contains("north"));
}

#[test]
fn old_keys_last_as_long_as_their_data_and_no_longer() {
    let mut world =
        populated(1, &StreamOptions { retain: Some(seconds(300)), lease: Some(seconds(60)), ..Default::default() });
    world.grant("late", Action::Subscribe, scope("", ""));
    world.settle();
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.rotate();
    wind_down(&mut world);
    world.run_for(seconds(230));
    world.subscribe("late", Position::from_start(), None);
    world.settle();
    assert_complete(&world, "late", 1);
    assert_eq!(world.view_keys("late").len(), 2);
    world.run_for(seconds(450));
    assert_eq!(world.view_keys("late").len(), 1);
}

#[test]
fn history_goes_with_the_grant_that_gave_it() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.settle();
    world.grant_with("guest", Action::Subscribe, scope("", ""), |grant| grant.history = true);
    world.grant_with("guest", Action::Subscribe, scope("", "id"), |grant| grant.replace = true);
    world.settle();
    assert_eq!(world.chunks_opened(&world.view_keys("guest"), world.relayed()), 0);
}

fn fingerprint(world: &World, node: &str) -> sealbus_crypto::Digest {
    world.record_of(node).unwrap().as_member().keys.unwrap().fingerprint()
}

/// Makes a world as `populated` does, with one more reader, `late`, that has not subscribed.
fn with_late_reader(seed: u64) -> World {
    let mut world = populated(seed, &StreamOptions::default());
    world.grant("late", Action::Subscribe, scope("", ""));
    world.settle();
    world
}

fn assert_late_reader_gets_all(world: &mut World, seed: u64) {
    world.subscribe("late", Position::from_start(), None);
    wind_down(world);
    assert_complete(world, "late", seed);
}

#[test]
fn new_keys_and_a_new_pad_lose_nothing_whenever_the_link_breaks() {
    for seed in seeds(12) {
        let mut world = with_late_reader(seed);
        let first = fingerprint(&world, "meter");
        publish_bursts(&mut world, &PUBLISHERS, 3);
        world.rekey("meter");
        world.run_for(Duration::from_millis(seed * 30));
        match seed % 2 {
            0 => world.crash_authority(),
            _ => world.set_cut_off("meter", true),
        }
        world.refill_pad("meter");
        publish_bursts(&mut world, &PUBLISHERS, 15);
        world.restart_authority();
        world.set_cut_off("meter", false);
        publish_bursts(&mut world, &PUBLISHERS, 15);
        assert_late_reader_gets_all(&mut world, seed);
        READERS.iter().for_each(|reader| assert_complete(&world, reader, seed));
        let meter = world.record_of("meter").unwrap();
        assert!(!meter.key_history.is_ordered() && !meter.key_history.awaits_use(), "seed {seed}");
        assert!(
            fingerprint(&world, "meter") != first && world.pad_of("meter").unwrap().refill.is_some(),
            "seed {seed}"
        );
    }
}

#[test]
fn a_stolen_signing_key_forges_nothing_under_later_policies() {
    let is_forged = |is_replaced: bool| {
        let mut world = populated(1, &StreamOptions::default());
        let stolen = world.forger("full", "meter");
        is_replaced.then(|| world.rekey("meter"));
        world.settle();
        world.turn_relay_hostile(Attack::Forge(stolen));
        publish_bursts(&mut world, &["meter"], 60);
        wind_down(&mut world);
        assert!(world.tampered_batches() > 0);
        contents(&world, "full").iter().any(|content| content == Forger::CONTENT)
    };
    assert!(is_forged(false) && !is_forged(true));
}

#[test]
fn an_authority_from_before_new_keys_and_pads_catches_up_and_all_events_verify() {
    for is_restore in [true, false] {
        let mut world = with_late_reader(1);
        let backup = world.back_up_authority();
        for _ in 0..2 {
            publish_bursts(&mut world, &PUBLISHERS, 3);
            ["meter", "relay"].into_iter().for_each(|node| (world.rekey(node), world.refill_pad(node)).1);
            world.settle();
        }
        publish_bursts(&mut world, &PUBLISHERS, 3);
        wind_down(&mut world);
        let latest = fingerprint(&world, "meter");
        world.set_cut_off("meter", true);
        if is_restore {
            world.restore_authority(backup)
        } else {
            world.roll_back_authority(backup)
        }
        world.run_for(seconds(3));
        world.confirm_recovery();
        world.settle();
        // Only the recovery copy has the keys of the latest events.
        assert_ne!(fingerprint(&world, "meter"), latest);
        assert_late_reader_gets_all(&mut world, 1);
        world.set_cut_off("meter", false);
        world.settle();
        assert_eq!(fingerprint(&world, "meter"), latest);
        publish_bursts(&mut world, &PUBLISHERS, 3);
        wind_down(&mut world);
        assert_complete(&world, "late", 1);
    }
}

#[test]
fn a_foreign_member_keeps_its_pinned_grants_and_its_old_keys_until_the_owner_has_heard() {
    let (mut world, member) = (World::new(1, &StreamOptions::default()), "ada@clinic");
    world.grant("meter", Action::Publish, scope("", ""));
    world.grant("full", Action::Subscribe, scope("", ""));
    world.grant(member, Action::Publish, scope("", ""));
    let pin = fingerprint(&world, member);
    world.grant_with(member, Action::Subscribe, scope("", ""), |request| request.pin = Some(pin));
    world.run_for(seconds(3));
    [member, "full"].into_iter().for_each(|reader| world.subscribe(reader, Position::from_start(), None));
    let mut published = 0;
    let mut publish = |world: &mut World| {
        for publisher in [member, "meter"] {
            let event = reading(world);
            world.publish(publisher, event).unwrap();
        }
        world.run_for(seconds(3));
        published += 2;
        assert_eq!([member, "full"].map(|reader| contents(world, reader).len()), [published; 2]);
    };
    let key_at_owner = |world: &World| {
        let signers = &world.snapshot("full").config.streams[0].read.as_ref().unwrap().signers;
        signers.iter().find(|signer| signer.name.local() == "ada").unwrap().keys.id()
    };
    let first = key_at_owner(&world);
    world.set_cut_off("clinic", true);
    for _ in 0..2 {
        world.rekey(member);
        publish(&mut world);
    }
    assert_eq!(key_at_owner(&world), first);
    world.set_cut_off("clinic", false);
    (0..2).for_each(|_| publish(&mut world));
    assert_eq!(key_at_owner(&world), world.record_of(member).unwrap().as_member().keys.unwrap().id());
    assert!(key_at_owner(&world) != first && notices(&world, member).is_empty());
}

#[test]
fn a_reader_that_missed_new_keys_waits_for_its_authority_as_after_a_rotation_and_loses_nothing() {
    for change in [World::rotate, |world: &mut World| world.rekey("meter")] {
        let mut world = with_late_reader(1);
        publish_bursts(&mut world, &["meter"], 3);
        world.settle();
        let earlier = contents(&world, "full");
        world.set_cut_off("late", true);
        change(&mut world);
        world.run_for(seconds(3));
        publish_bursts(&mut world, &["meter"], 3);
        world.crash_authority();
        world.restart_member("late");
        world.run_for(seconds(3));
        world.subscribe("late", Position::from_start(), None);
        world.run_for(seconds(10));
        assert_eq!(contents(&world, "late"), earlier);
        world.restart_authority();
        world.set_cut_off("late", false);
        wind_down(&mut world);
        assert!(contents(&world, "full").len() > earlier.len());
        assert_eq!(contents(&world, "late"), contents(&world, "full"));
    }
}

#[test]
fn a_node_changes_its_keys_only_as_often_as_orders_and_recoveries_allow() {
    let mut world = populated(1, &StreamOptions::default());
    world.set_cut_off("meter", true);
    let mut identity = world.identity("meter");
    let mut count = 0;
    // Makes keys that nobody ordered, and returns whether the authority takes them.
    let mut offers = |world: &mut World| {
        count += 1;
        let (order, known) = (Some(FixedBytes([count; 16])), world.record_of("meter").unwrap().as_member().keys);
        let own = KeyStatus { id: identity.signing_keys.id(), order, awaits_use: false };
        assert!(identity.follow_order(own, &mut SystemEntropy));
        let change = identity.key_change(KeyStatus { id: known.unwrap().id(), ..own }).unwrap().into();
        world.observe(&Observation::KeyChange { node: identity.id, change });
        fingerprint(world, "meter") == identity.public_keys().fingerprint()
    };
    assert!(!offers(&mut world));
    assert!(world.state().alarms().any(|(_, alarm)| alarm.cause == AlarmCause::KeysUnordered));
    world.rekey("meter");
    assert_eq!([(); 2].map(|()| offers(&mut world)), [true, false]);
    let backup = world.back_up_authority();
    world.restore_authority(backup);
    world.run_for(seconds(3));
    world.confirm_recovery();
    assert_eq!([(); 2].map(|()| offers(&mut world)), [true, false]);
}

#[test]
fn a_foreign_readers_new_keys_rotate_a_stream_at_once_and_then_once_an_hour() {
    let (mut world, member) = (World::new(1, &StreamOptions::default()), "ada@clinic");
    world.grant(member, Action::Subscribe, scope("", ""));
    world.run_for(seconds(3));
    let (policy, now) = (|state: &State| state.streams().next().unwrap().policy, world.now());
    let first = policy(world.state());
    for _ in 0..3 {
        world.rekey(member);
        world.run_for(seconds(3));
        assert_eq!(policy(world.state()), first + 1);
    }
    let after_upkeep = |state: &State, wait| {
        let mut entropy = SystemEntropy;
        let mut draft = Draft::new(state, now + seconds(wait), &mut entropy);
        draft.upkeep();
        draft.finish().map_or_else(|| state.clone(), |commit| commit.state)
    };
    assert!(world.state().next_deadline() <= now + seconds(3610));
    assert_eq!(policy(&after_upkeep(world.state(), 3590)), first + 1);
    let later = after_upkeep(world.state(), 3610);
    assert_eq!([policy(&later), policy(&after_upkeep(&later, 7300))], [first + 2; 2]);
    let mut entropy = SystemEntropy;
    let mut set_back = Draft::new(world.state(), now - seconds(3600), &mut entropy);
    set_back.upkeep();
    assert_eq!(set_back.finish().map(|commit| policy(&commit.state)), Some(first + 2));
}

#[test]
fn a_recovery_ends_an_offer_to_admit_a_copy_of_a_home() {
    for is_restored in [false, true] {
        let mut world = populated(1, &StreamOptions::default());
        let mut copy = world.identity("meter");
        world.rekey("meter");
        world.run_for(seconds(5));
        world.set_cut_off("meter", true);
        world.change(|draft, _| draft.rekey_node(copy.id, NewKeys::FromAnyCopy).map(drop));
        if is_restored {
            let backup = world.back_up_authority();
            world.restore_authority(backup);
            world.run_for(seconds(3));
            world.confirm_recovery();
        }
        let status = world.state().snapshot(copy.id, world.now()).unwrap().config.keys.unwrap();
        copy.follow_order(status, &mut SystemEntropy);
        world.observe(&Observation::KeyChange { node: copy.id, change: copy.key_change(status).unwrap().into() });
        assert_eq!(fingerprint(&world, "meter") == copy.public_keys().fingerprint(), !is_restored);
    }
}

#[test]
fn an_order_to_all_skips_a_publisher_whose_earlier_keys_fill_a_stream() {
    let mut world = World::new(1, &StreamOptions::default());
    PUBLISHERS.iter().for_each(|member| world.grant(member, Action::Publish, scope("", "")));
    world.settle();
    world.set_cut_off("meter", true);
    let mut identity = world.identity("meter");
    // Each change shows 16 replacements.
    for round in 0..16 {
        let known = KeyStatus { id: identity.signing_keys.id(), order: None, awaits_use: false };
        for step in 0..16 {
            let (id, order) = (identity.signing_keys.id(), Some(FixedBytes([16 * round + step; 16])));
            identity.follow_order(KeyStatus { id, order, ..known }, &mut SystemEntropy);
        }
        world.rekey("meter");
        let change = identity.key_change(known).unwrap().into();
        world.observe(&Observation::KeyChange { node: identity.id, change });
    }
    let name: NodeName = "meter@sim".parse().unwrap();
    let ids = ["meter", "gauge"].map(|node| world.record_of(node).unwrap().id);
    world.change(|draft, _| {
        assert_eq!(draft.rekey_nodes(&ids), (vec![ids[1]], vec![PolicyError::TooManyKeys(name, 256)]));
        Ok(())
    });
}
