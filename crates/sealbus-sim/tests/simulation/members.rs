//! Members with many nodes, nodes in memory, and grants that follow roles and attributes.

use sealbus_authority::{Admissions, StreamOptions};
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::batch::Batch;
use sealbus_model::{Action, Event, SignerId};
use sealbus_proto::subscribe::Position;
use sealbus_proto::wire::management::HandshakeError;
use sealbus_proto::wire::stored::Stored;
use sealbus_sim::{Attack, World, scope};

use crate::{
    PUBLISHERS, assert_complete, contents, notices, populated, publish_bursts, reading, seconds, seeds, wind_down,
};

fn with_containers(seed: u64, options: &StreamOptions) -> World {
    let mut world = populated(seed, options);
    ["fleet", "fleet#2"].into_iter().for_each(|node| world.add_container(node));
    world.grant("fleet", Action::Publish, scope("", ""));
    world.settle();
    world
}

fn publish_and_exit(world: &mut World, node: &str) {
    let event = reading(world);
    world.publish(node, event).unwrap();
    world.exit(node);
}

fn at(site: &str, id: u32) -> Event {
    Event::json(format!(r#"{{"id":{id},"site":"{site}"}}"#)).unwrap()
}

#[test]
fn a_new_node_has_its_members_past_and_changes_no_key() {
    for seed in seeds(3) {
        let mut world = populated(seed, &StreamOptions::default());
        publish_bursts(&mut world, &PUBLISHERS, 5);
        world.rotate();
        publish_bursts(&mut world, &PUBLISHERS, 5);
        world.settle();
        let keys = world.view_keys("north");
        world.add_node("north#2");
        world.settle();
        assert_eq!([world.view_keys("north"), world.view_keys("north#2")], [keys.clone(), keys]);
        world.subscribe("north#2", Position::from_start(), None);
        publish_bursts(&mut world, &PUBLISHERS, 5);
        wind_down(&mut world);
        assert_complete(&world, "north#2", seed);
    }
}

#[test]
fn a_revoked_node_opens_nothing_later_and_its_sibling_loses_nothing() {
    for (seed, lost, kept) in [(1, "north", "north#2"), (2, "north#2", "north")] {
        let mut world = populated(seed, &StreamOptions::default());
        world.add_node("north#2");
        world.settle();
        world.subscribe("north#2", Position::from_start(), None);
        publish_bursts(&mut world, &PUBLISHERS, 5);
        world.settle();
        let keys = world.view_keys(lost);
        assert!(world.chunks_opened(&keys, world.relayed()) > 0);
        world.revoke_one_node(lost);
        world.settle();
        let earlier = world.relayed().len();
        publish_bursts(&mut world, &PUBLISHERS, 5);
        wind_down(&mut world);
        assert_eq!(world.chunks_opened(&keys, &world.relayed()[earlier..]), 0);
        assert_complete(&world, kept, seed);
    }
}

#[test]
fn a_member_that_has_lost_its_only_node_keeps_its_past() {
    for (reader, next) in [("ada", "ada#2"), ("nurse@clinic", "nurse#2@clinic")] {
        let mut world = populated(1, &StreamOptions::default());
        world.grant(reader, Action::Subscribe, scope("site = 'north'", "id"));
        world.run_for(seconds(4));
        world.publish("meter", at("north", 1)).unwrap();
        world.settle();
        world.revoke_one_node(reader);
        world.run_for(seconds(4));
        world.publish("meter", at("north", 2)).unwrap();
        world.add_node(next);
        world.run_for(seconds(4));
        world.subscribe(next, Position::from_start(), None);
        wind_down(&mut world);
        assert_eq!(contents(&world, next), [r#"{"id":1}"#, r#"{"id":2}"#], "{reader}: {:?}", notices(&world, next));
    }
}

#[test]
fn nodes_in_memory_come_and_go_without_a_notice_or_a_trace() {
    let mut world = with_containers(
        1,
        &StreamOptions { retain: Some(seconds(120)), lease: Some(seconds(60)), ..StreamOptions::default() },
    );
    let position_after = |world: &mut World, count| {
        (0..count).for_each(|turn| publish_and_exit(world, ["fleet", "fleet#2"][turn % 2]));
        world.run_for(seconds(5));
        world.position("full").to_stored().len()
    };
    let (few, pushes) = (position_after(&mut world, 4), ["full", "meter", "relay"].map(|node| world.pushes_to(node)));
    assert!(position_after(&mut world, 60) <= few + 16);
    assert_eq!(["full", "meter", "relay"].map(|node| world.pushes_to(node)), pushes);
    wind_down(&mut world);
    assert_complete(&world, "full", 1);
    assert_eq!(contents(&world, "full").len(), 64);

    let listed = |world: &World| world.snapshot("full").config.streams[0].read.as_ref().unwrap().runs.len();
    world.restart_member("full");
    world.settle();
    assert_eq!(listed(&world), 64);
    (0..10).for_each(|_| world.run_for(seconds(60)));
    world.restart_member("full");
    world.settle();
    assert_eq!(listed(&world), 0);
}

#[test]
fn a_relay_cannot_hide_or_repeat_the_run_of_a_node_in_memory() {
    for seed in seeds(3) {
        for attack in [Attack::WithholdAll, Attack::Drop, Attack::Replay, Attack::Reorder] {
            let mut world = with_containers(seed, &StreamOptions::default());
            world.turn_relay_hostile(attack);
            (0..20).for_each(|_| publish_and_exit(&mut world, "fleet"));
            wind_down(&mut world);
            world.run_for(seconds(60));
            let stats = world.check_deliveries("full");
            assert!(world.tampered_batches() > 0 && stats.unnoticed == 0, "seed {seed}: {stats:?}");
        }
    }
}

#[test]
fn a_node_in_memory_rides_out_an_outage_until_it_restarts() {
    let mut world = with_containers(1, &StreamOptions::default());
    world.crash_authority();
    publish_bursts(&mut world, &["fleet", "fleet#2"], 5);
    world.exit("fleet");
    assert_eq!(world.offer("fleet", &at("north", 1), seconds(5)), Ok(false));
    world.restart_authority();
    world.publish("fleet", at("north", 1)).unwrap();
    ["fleet", "fleet#2"].into_iter().for_each(|node| world.end_run(node));
    wind_down(&mut world);
    assert_complete(&world, "full", 1);
}

#[test]
fn a_template_follows_its_holders_attribute_and_role() {
    let mut world = populated(1, &StreamOptions::default());
    world.add_member("ada", &[]);
    world.grant_role("staff", Action::Subscribe, scope("site = $member.site", ""));
    world.set_member("ada", &["staff"], &[]);
    world.settle();
    assert!(world.view_keys("ada").is_empty());
    for (id, site) in [(1, "north"), (2, "south")] {
        world.set_member("ada", &["staff"], &[("site", site)]);
        world.settle();
        (id == 1).then(|| world.subscribe("ada", Position::from_start(), None));
        ["north", "south"].into_iter().for_each(|site| world.publish("meter", at(site, id)).unwrap());
        world.settle();
    }
    assert_eq!(contents(&world, "ada"), [r#"{"id":1,"site":"north"}"#, r#"{"id":2,"site":"south"}"#]);
    let keys = world.view_keys("ada");
    world.set_member("ada", &[], &[]);
    world.settle();
    let earlier = world.relayed().len();
    publish_bursts(&mut world, &PUBLISHERS, 5);
    assert_eq!(world.chunks_opened(&keys, &world.relayed()[earlier..]), 0);
}

#[test]
fn no_restore_or_rollback_brings_back_a_node_a_role_or_an_attribute() {
    for is_restore in [true, false] {
        let mut world = with_containers(1, &StreamOptions::default());
        world.add_node("north#2");
        ["full", "moving"].into_iter().for_each(|member| world.set_member(member, &["staff"], &[("site", "north")]));
        let backup = world.back_up_authority();
        ["north#2", "fleet"].into_iter().for_each(|node| world.revoke_one_node(node));
        world.set_member("full", &[], &[]);
        world.set_member("moving", &["staff"], &[("site", "south")]);
        world.settle();
        if is_restore {
            world.restore_authority(backup)
        } else {
            world.roll_back_authority(backup)
        }
        world.run_for(seconds(5));
        world.confirm_recovery();
        assert!(world.record_of("north#2").is_none() && world.record_of("fleet").is_none());
        assert!(world.record_of("north").is_some() && world.record_of("full").unwrap().roles.is_empty());
        assert_eq!(world.record_of("moving").unwrap().profile.attributes["site"], "south");
    }
}

#[test]
fn an_invite_admits_only_so_many_nodes_and_only_so_fast() {
    let world = with_containers(1, &StreamOptions::default());
    let (invite, now, mut admissions) = (world.record_of("fleet").unwrap(), world.now(), Admissions::default());
    let mut join_all = |at| {
        let join =
            || admissions.check(invite, 0, at).ok().map(|()| admissions.admit(invite.id, at, &mut SystemEntropy));
        std::iter::from_fn(join).take(1000).count()
    };
    assert_eq!([join_all(now), join_all(now + seconds(1)), join_all(now + seconds(60))], [200, 100, 200]);

    let later = now + seconds(120);
    (1..=1000).for_each(|instance| admissions.open(invite, instance, later).unwrap());
    let outcomes = [0, 1001, 5].map(|instance| admissions.check(invite, instance, later));
    assert_eq!(outcomes, [Err(HandshakeError::Full), Err(HandshakeError::Full), Ok(())]);
    admissions.close(SignerId { node: invite.id, instance: 5 });
    assert_eq!(admissions.check(invite, 0, later), Ok(()));
}

#[test]
fn a_member_stays_revoked_though_the_backup_knows_none_of_its_last_nodes() {
    let mut world = populated(1, &StreamOptions::default());
    let backup = world.back_up_authority();
    world.add_node("north#2");
    world.revoke_one_node("north");
    world.revoke("north");
    world.settle();
    world.restore_authority(backup);
    world.run_for(seconds(5));
    assert!(world.state().node_named(&"north@sim".parse().unwrap()).is_none());
}

#[test]
fn a_late_head_takes_what_it_knows_to_be_lost_and_spares_what_was_given_since() {
    let mut world = populated(1, &StreamOptions::default());
    world.set_member("full", &["old"], &[("desk", "4")]);
    let backup = world.back_up_authority();
    world.settle();
    let others = ["gauge", "full", "north", "moving", "relay"];
    others.into_iter().for_each(|node| world.set_cut_off(node, true));
    world.set_member("full", &[], &[("desk", "")]);
    world.rotate();
    world.settle();
    world.set_cut_off("meter", true);
    world.restore_authority(backup);
    world.confirm_recovery();
    world.set_member("full", &["old", "new"], &[]);
    let second = world.back_up_authority();
    world.restore_authority(second);
    world.confirm_recovery();
    world.set_cut_off("meter", false);
    world.run_for(seconds(5));
    let full = world.record_of("full").unwrap();
    assert_eq!(Vec::from_iter(full.roles.iter().map(|role| role.local())), ["new"]);
    assert!(full.profile.attributes.is_empty());
}

#[test]
fn no_node_in_memory_can_use_the_run_id_of_another() {
    let mut world = with_containers(1, &StreamOptions::default());
    publish_and_exit(&mut world, "fleet");
    let batch = world.relayed().last().unwrap();
    let (mut bytes, number) = (batch.encoded().to_vec(), batch.header().signer_id().instance.to_be_bytes());
    let at = bytes.windows(8).rposition(|window| window == number).unwrap();
    assert!(Batch::decode(bytes.clone().into()).is_ok());
    bytes[at + 7] ^= 1;
    assert!(Batch::decode(bytes.into()).is_err());
}
