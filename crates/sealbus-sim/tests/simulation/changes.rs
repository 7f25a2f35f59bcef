//! What a change costs, and whom it reaches. The simulator checks each commit against the full reconciliation, and
//! what each node has been sent against a whole snapshot.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_authority::{GrantRequest, PendingChange, State, StreamOptions};
use sealbus_model::{Action, NodeName, Principal, StreamName};
use sealbus_sim::{World, scope};

use super::{SCOPES, assert_complete, populated, publish_bursts, seconds, seeds, wind_down};

const STREAMS: usize = 20;
const ROLES: [&str; 3] = ["r0", "r1", "r2"];
const RELAYS: [&str; 3] = ["relay", "east", "west"];

fn stream(number: usize) -> StreamName {
    format!("s{number}@sim").parse().unwrap()
}

fn node(name: &str) -> NodeName {
    format!("{name}@sim").parse().unwrap()
}

fn request(who: &str, action: Action, number: usize) -> GrantRequest {
    let (who, stream) = (Principal::parse_in(who, &"sim".parse().unwrap()).unwrap(), stream(number));
    GrantRequest { who, action, stream, scope: scope("", ""), until: None, history: false, pin: None, replace: false }
}

/// A domain with many streams on three relays, and members that are connected.
fn crowded(seed: u64, members: usize) -> World {
    let mut world = World::new(seed, &StreamOptions::default());
    RELAYS[1..].iter().for_each(|relay| world.add_relay(relay));
    world.settle();
    RELAYS[1..].iter().for_each(|relay| world.link("relay", relay));
    for number in 0..STREAMS {
        let options = StreamOptions { relay: Some(node(RELAYS[number % 3])), copies: Some(1), ..Default::default() };
        world.change(|draft, _| draft.add_stream(&stream(number), &options).map(drop));
    }
    (0..members).for_each(|number| world.add_member(&format!("m{number}"), &ROLES[..number % 4]));
    world.settle();
    world
}

fn change_at_random(world: &mut World, members: &mut usize) {
    let (now, grants) = (world.now(), Vec::from_iter(world.state().grants(world.now()).map(|grant| grant.id)));
    let rng = world.rng();
    let (number, member, relay) = (rng.usize(..STREAMS), format!("m{}", rng.usize(..*members)), RELAYS[rng.usize(..3)]);
    let who = if rng.bool() { member.clone() } else { format!("role:{}", ROLES[rng.usize(..3)]) };
    let mut grant = request(&who, if rng.u8(..3) == 0 { Action::Publish } else { Action::Subscribe }, number);
    let (filter, fields) = SCOPES[rng.usize(..SCOPES.len())];
    grant.scope = scope(filter, if grant.action == Action::Publish { "" } else { fields });
    (grant.history, grant.replace) = (rng.u8(..4) == 0, rng.u8(..4) == 0);
    grant.until = (rng.u8(..5) == 0).then(|| now + seconds(rng.u64(1..20)));
    let (doomed, period) = (rng.choice(grants).unwrap_or(0), seconds(rng.u64(..3) * 60));
    match rng.u8(..24) {
        0..11 => world.try_change(|draft, _| draft.grant(grant.clone()).map(drop)),
        11..14 => world.try_change(|draft, _| draft.revoke_grant(doomed).map(drop)),
        14 => world.try_change(|draft, _| draft.rotate(&stream(number))),
        15 => world.try_change(|draft, _| draft.attach(&node(&member), &[node(relay)])),
        16 => {
            let options = StreamOptions { rotate_every: Some(period), ..Default::default() };
            world.try_change(|draft, _| draft.set_stream(&stream(number), &options).map(drop));
        }
        17 if world.state().stream_named(&stream(number)).is_some() => {
            world.try_change(|draft, _| draft.remove_stream(&stream(number)).map(drop));
        }
        17 | 18 => world.try_change(|draft, _| draft.add_stream(&stream(number), &Default::default()).map(drop)),
        19 => {
            world.try_change(|draft, _| draft.revoke_node(&node(&member)).map(drop));
            world.add_member(&format!("m{members}"), &ROLES[*members % 3..]);
            *members += 1;
        }
        20 if world.record_of(&member).is_some_and(|record| record.has_joined()) => {
            if number % 2 == 0 {
                world.rekey(&member)
            } else {
                world.switch_link(&member)
            }
        }
        21 => {
            world.set_cut_off(relay, true);
            world.run_for(seconds(1));
            world.set_cut_off(relay, false);
        }
        22 => world.run_for(seconds(25)),
        _ => world.restart_authority(),
    }
    let pause = world.rng().u64(..300);
    world.run_for(Duration::from_millis(pause));
}

#[test]
fn any_series_of_changes_gives_what_the_full_reconciliation_would() {
    let mut replaced = 0;
    for seed in seeds(3).take(30) {
        let (mut world, mut members) = (crowded(seed, 12), 12);
        // A member with many streams has its deltas made in another way.
        for number in 0..STREAMS {
            world.change(|draft, _| draft.grant(request("role:r2", Action::Subscribe, number)).map(drop));
        }
        (0..150).for_each(|_| change_at_random(&mut world, &mut members));
        assert!(world.pushes_to("relay") > 30, "seed {seed}");
        replaced += members - 12;
    }
    assert!(replaced > 0);
}

#[test]
fn a_change_to_one_stream_sends_nothing_to_nodes_that_do_not_use_it() {
    let mut world = crowded(0, 8);
    for number in 0..8 {
        let action = if number < 4 { Action::Subscribe } else { Action::Publish };
        world.change(|draft, _| draft.grant(request(&format!("m{number}"), action, number % 4)).map(drop));
    }
    world.settle();
    let nodes: Vec<String> = (0..8).map(|number| format!("m{number}")).chain(RELAYS.map(String::from)).collect();
    let mut told_of = |change: &dyn Fn(&mut World)| {
        let before: Vec<usize> = nodes.iter().map(|name| world.pushes_to(name)).collect();
        change(&mut world);
        world.settle();
        let told = nodes.iter().zip(before).filter(|(name, before)| world.pushes_to(name) > *before);
        told.map(|(name, _)| name.as_str()).collect::<Vec<_>>()
    };
    assert_eq!(told_of(&|world| world.change(|draft, _| draft.rotate(&stream(0)))), ["m0", "m4", "relay"]);
    let reader = Principal::Member(node("m1"));
    let revoke =
        |world: &mut World| world.change(|draft, _| draft.revoke_grants_of(&reader, Some(&stream(1))).map(drop));
    assert_eq!(told_of(&revoke), ["m1", "m5", "east"]);
    assert_eq!(told_of(&|world| world.add_member("new", &[])), [""; 0]);
}

#[test]
fn a_revocation_that_concerns_no_connected_node_still_survives_a_rollback_at_once() {
    let mut world = crowded(0, 1);
    world.set_cut_off("m0", true);
    let backup = world.back_up_authority();
    world.revoke("m0");
    world.settle();
    world.roll_back_authority(backup);
    world.settle();
    assert!(world.state().is_recovering() && world.record_of("m0").is_none());
}

#[test]
fn a_lease_that_was_given_before_leases_were_shortened_still_counts_as_long() {
    let mut world = populated(0, &StreamOptions { lease: Some(seconds(3600)), ..Default::default() });
    let began = world.now();
    for lease in [600, 10] {
        let options = StreamOptions { lease: Some(seconds(lease)), ..Default::default() };
        world.change(|draft, stream| draft.set_stream(stream, &options).map(drop));
    }
    world.settle();
    let before = world.state().clone();
    world.revoke("north");
    let effect = PendingChange::between(&before, world.state()).effect(world.state(), &[], true, world.now());
    assert_eq!(effect.unaware[0].lease_end, began + seconds(3600));
    assert_eq!(before.streams().next().unwrap().lease_end(world.now()), world.now() + seconds(10));
}

#[test]
fn what_is_sealed_on_a_longer_lease_stays_readable_after_leases_are_shortened() {
    let options =
        |lease| StreamOptions { lease: Some(seconds(lease)), retain: Some(seconds(300)), ..Default::default() };
    let mut world = populated(0, &options(1200));
    ["meter", "relay"].iter().for_each(|node| world.set_cut_off(node, true));
    world.change(|draft, stream| draft.set_stream(stream, &options(60)).map(drop));
    world.rotate();
    let keys = |world: &World| world.state().streams().next().unwrap().key_memory();
    world.run_for(seconds(900));
    world.restart_member("full");
    publish_bursts(&mut world, &["meter"], 5);
    ["meter", "relay"].iter().for_each(|node| world.set_cut_off(node, false));
    wind_down(&mut world);
    assert_complete(&world, "full", 0);
    assert!(keys(&world) > seconds(2400));
    world.run_for(seconds(2400));
    assert!(keys(&world) < seconds(600));
}

#[test]
fn a_revocation_names_a_relay_that_is_not_connected() {
    let mut world = populated(0, &StreamOptions::default());
    let mut stragglers = |change: fn(&mut World)| {
        let before = world.state().clone();
        change(&mut world);
        PendingChange::between(&before, world.state()).effect(world.state(), &[], true, world.now()).stragglers
    };
    assert!(stragglers(|world| world.rotate()).is_empty());
    let late = stragglers(|world| world.revoke("north"));
    assert_eq!(stragglers(|world| world.revoke("meter")).len(), 1);
    assert!(
        matches!(&late[..], [relay] if !relay.is_connected && world.state().node_named(&relay.node).unwrap().kind.is_server())
    );
}

#[test]
fn a_change_reaches_more_subscribers_than_one_round_takes() {
    let mut world = World::new(0, &StreamOptions::default());
    let names = Vec::from_iter((0..130).map(|number| format!("m{number}")));
    names.iter().for_each(|name| world.add_member(name, &["r0"]));
    world.settle();
    let grant =
        |stream: &StreamName| GrantRequest { stream: stream.clone(), ..request("role:r0", Action::Subscribe, 0) };
    world.change(|draft, stream| draft.grant(grant(stream)).map(drop));
    world.run_for(Duration::from_millis(30));
    assert!(names.iter().all(|name| world.pushes_to(name) == 1));
}

#[test]
fn a_grant_writes_no_row_of_another_reader_or_stream() {
    let mut world = crowded(0, 8);
    world.change(|draft, _| draft.grant(request("role:r0", Action::Subscribe, 0)).map(drop));
    let before: State = world.state().clone();
    world.change(|draft, _| draft.grant(request("m0", Action::Subscribe, 0)).map(drop));
    let (id, reader) = (before.stream_named(&stream(0)).unwrap().id, world.record_of("m0").unwrap().id);
    let rows: BTreeSet<String> = world.state().rows_since(&before).into_iter().map(|row| row.key).collect();
    let readers: Vec<&String> = rows.iter().filter(|key| key.contains("/reader/")).collect();
    assert_eq!(readers, [&format!("stream/{id}/reader/{reader}")]);
    assert!(rows.iter().all(|key| key.starts_with("grant") || key.contains(&id.to_string())), "{rows:?}");
}

#[test]
fn a_node_that_has_missed_a_delta_takes_no_later_one_and_gets_a_whole_snapshot() {
    for seed in seeds(3) {
        let mut world = populated(seed, &StreamOptions::default());
        world.lose_delta("full");
        world.rotate();
        world.settle();
        let held = world.snapshot("full").revision;
        assert!(held < world.state().revision());
        world.rotate();
        publish_bursts(&mut world, &super::PUBLISHERS, 5);
        wind_down(&mut world);
        assert!(world.snapshot("full").revision > held);
        assert_complete(&world, "full", seed);
    }
}
