//! Working without the authority until a lease ends, and with wrong clocks.

use sealbus_proto::publish::PublishError;
use sealbus_proto::wire::snapshot::Expiry;

use super::*;

#[test]
fn streams_outlive_the_authority_until_the_lease_ends_and_resume_when_it_returns() {
    let mut world = populated(1, &StreamOptions { lease: Some(seconds(120)), ..Default::default() });
    world.crash_authority();
    world.run_for(seconds(60));
    READERS.iter().chain(&PUBLISHERS).for_each(|member| world.restart_member(member));
    world.crash_relay(true);
    world.restart_relay();
    publish_bursts(&mut world, &PUBLISHERS, 10);
    world.settle();
    READERS.iter().for_each(|reader| assert_complete(&world, reader, 1));

    world.run_for(seconds(60));
    let (event, delivered) = (reading(&mut world), world.check_deliveries("full").delivered);
    assert!(matches!(world.publish("meter", event), Err(PublishError::Expired(Expiry::LeaseEnded(_)))));
    assert!(matches!(world.expiry("full"), Some(Expiry::LeaseEnded(_))));

    world.restart_authority();
    world.settle();
    publish_bursts(&mut world, &PUBLISHERS, 5);
    wind_down(&mut world);
    assert_complete(&world, "full", 1);
    assert!(world.check_deliveries("full").delivered > delivered);
}

#[test]
fn a_reader_that_misses_a_change_waits_only_if_its_own_key_changed() {
    let mut world = populated(1, &StreamOptions::default());
    world.set_cut_off("north", true);
    world.grant("other", Action::Subscribe, scope("kv = 1", ""));
    world.settle();
    publish_bursts(&mut world, &PUBLISHERS, 10);
    world.settle();
    assert_complete(&world, "north", 1);

    world.rotate();
    world.settle();
    publish_bursts(&mut world, &PUBLISHERS, 10);
    world.run_for(seconds(10));
    assert!(world.check_deliveries("north").missing > 0);
    assert!(matches!(notices(&world, "north")[..], [Notice::AwaitingAuthority { .. }]));
    world.set_cut_off("north", false);
    wind_down(&mut world);
    assert_complete(&world, "north", 1);
}

#[test]
fn a_grant_ends_on_time_with_or_without_the_authority() {
    for authority_is_up in [true, false] {
        let mut world = populated(1, &StreamOptions::default());
        let until = world.now() + seconds(30);
        world.grant_with("guest", Action::Subscribe, scope("", ""), |grant| grant.until = Some(until));
        world.settle();
        let key_before = world.view_keys("full").pop();
        world.subscribe("guest", Position::from_start(), None);
        if !authority_is_up {
            world.crash_authority();
        }
        world.run_for(seconds(28));
        assert_eq!(world.expiry("guest"), None);
        world.run_for(seconds(3));
        assert!(matches!(world.expiry("guest"), Some(Expiry::Revoked | Expiry::GrantExpired(_))));
        assert_eq!(world.view_keys("full").pop() != key_before, authority_is_up);
    }
}

#[test]
fn a_member_whose_clock_says_1970_takes_its_time_from_the_authority() {
    let mut world = populated(1, &StreamOptions::default());
    world.step_clock("meter", -world.now().unix_nanos() / 1_000_000_000);
    world.restart_member("meter");
    world.settle();
    world.subscribe("full", Position::from_now(world.now()), None);
    publish_bursts(&mut world, &["meter"], 5);
    world.settle();
    assert_complete(&world, "full", 1);
    let Delivery::Event(received) = &world.deliveries("full")[0] else { panic!() };
    assert!(received.event.time().unwrap().distance(world.now()) < seconds(2));
}
