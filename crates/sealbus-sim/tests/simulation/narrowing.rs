//! Narrowing a grant takes its keys back, and a subscription that loses events by that is told.

use sealbus_authority::NARROWING_GRACE;
use sealbus_sim::BrokerWorld;

use super::*;

fn event(n: u32) -> Event {
    Event::json(format!(r#"{{"n":{n},"ssn":"secret"}}"#)).unwrap()
}

/// Makes a world in which `bob` may read everything.
fn wide() -> World {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, scope("", ""));
    world.grant("bob", Action::Subscribe, scope("", ""));
    world.settle();
    world
}

fn publish(world: &mut World, n: u32) {
    world.publish("meter", event(n)).unwrap();
    world.settle();
}

fn replace(world: &mut World, fields: &str) {
    world.grant_with("bob", Action::Subscribe, scope("", fields), |grant| grant.replace = true);
    world.settle();
}

#[test]
fn a_later_subscription_gets_neither_the_wider_past_nor_its_key() {
    let mut world = wide();
    publish(&mut world, 0);
    replace(&mut world, "n");
    assert_eq!(world.chunks_opened(&world.view_keys("bob"), world.relayed()), 0);
    // A later grant without history does not bring it back.
    replace(&mut world, "");
    assert_eq!(world.chunks_opened(&world.view_keys("bob"), world.relayed()), 0);
    publish(&mut world, 1);
    world.subscribe("bob", Position::from_start(), None);
    world.settle();
    assert_eq!(contents(&world, "bob"), [r#"{"n":1,"ssn":"secret"}"#]);
    assert!(notices(&world, "bob").is_empty());
}

#[test]
fn a_running_subscription_crosses_over_and_a_stopped_one_is_told_only_of_real_loss() {
    for (has_backlog, is_restarted, pause, expected) in [
        (true, false, seconds(1), (2, 0)),
        (true, false, NARROWING_GRACE + seconds(5), (1, 1)),
        (true, true, seconds(1), (1, 1)),
        (false, true, seconds(1), (2, 0)),
    ] {
        let mut world = wide();
        world.subscribe("bob", Position::from_start(), None);
        world.settle();
        world.set_stopped("bob", has_backlog);
        world.drop_connections("bob");
        publish(&mut world, 0);
        world.run_for(seconds(if has_backlog { 0 } else { 5 }));
        world.set_stopped("bob", true);
        replace(&mut world, "n");
        publish(&mut world, 1);
        world.run_for(pause);
        // With the relay down, the reader hears of the narrowing before it can read on.
        world.crash_relay(false);
        world.set_stopped("bob", false);
        world.settle();
        if is_restarted {
            world.restart_member("bob");
        }
        world.restart_relay();
        world.run_for(seconds(5));
        let is_interruption = |notice: &&&Notice| matches!(notice, Notice::AccessInterrupted { .. });
        let losses: Vec<&Notice> = notices(&world, "bob").into_iter().filter(|notice| notice.is_loss()).collect();
        assert_eq!(losses.iter().filter(is_interruption).count(), losses.len(), "{losses:?}");
        assert_eq!((contents(&world, "bob").len(), losses.len()), expected, "{has_backlog}, {is_restarted}, {pause:?}");
    }
}

#[test]
fn widening_keeps_the_past_and_an_extra_grant_takes_only_its_own_part_with_it() {
    let mut world = wide();
    replace(&mut world, "n");
    publish(&mut world, 0);
    replace(&mut world, "n,other");
    world.grant("bob", Action::Subscribe, scope("", ""));
    world.settle();
    publish(&mut world, 1);
    world.change(|draft, _| draft.revoke_grant(5).map(drop));
    world.settle();
    world.subscribe("bob", Position::from_start(), None);
    world.settle();
    assert_eq!(contents(&world, "bob"), [r#"{"n":0}"#, r#"{"n":1}"#]);
}

#[test]
fn a_broker_serves_a_withdrawn_view_only_to_the_connection_that_is_crossing_over() {
    // The first field list lies within the old grant, so the broker can give it for the past too. The second does not.
    for (fields, past) in [("n", r#"{"n":0}"#), ("n,other", "told")] {
        let mut world = BrokerWorld::new(1, &StreamOptions::default());
        world.add_member("bob@sim", &[]);
        world.grant("bob@sim", Action::Subscribe, scope("", "n,ssn"), false);
        let [live, away] = [(); 2].map(|()| world.subscribe("bob@sim", Position::from_start(), ""));
        world.run_for(seconds(2));
        world.connections[away].is_stalled = true;
        world.publish(event(0));
        let sealed = world.seal();
        world.grant("bob@sim", Action::Subscribe, scope("", fields), true);
        world.serve(sealed);
        world.connections[away].hang_up();
        world.connections[away].is_stalled = false;
        let late = world.subscribe("bob@sim", Position::from_start(), "");
        world.run_for(seconds(1));
        world.publish(event(1));
        world.run_for(seconds(3));
        let got = |connection: usize| {
            let text = |delivery: &Delivery| match delivery {
                Delivery::Event(received) => String::from_utf8(received.event.content().to_vec()).unwrap(),
                Delivery::Notice(Notice::AccessInterrupted { .. }) => "told".into(),
                Delivery::Notice(notice) => panic!("{notice}"),
            };
            world.connections[connection].deliveries.iter().map(text).collect::<Vec<String>>()
        };
        assert_eq!(got(live), [r#"{"n":0,"ssn":"secret"}"#, r#"{"n":1}"#]);
        assert_eq!(got(away), [past, r#"{"n":1}"#]);
        assert!(got(late).iter().all(|one| !one.contains("secret")) && got(late).contains(&r#"{"n":1}"#.into()));
    }
}

fn give(world: &mut World, filter: &str, fields: &str, history: bool, replace: bool) {
    world.grant_with("bob", Action::Subscribe, scope(filter, fields), |grant| {
        (grant.history, grant.replace) = (history, replace);
    });
    world.settle();
}

fn losses(world: &World) -> usize {
    notices(world, "bob").iter().filter(|notice| notice.is_loss()).count()
}

#[test]
fn history_that_is_taken_back_is_a_loss_only_to_a_reader_that_had_not_read_it() {
    for has_read in [true, false] {
        let mut world = World::new(1, &StreamOptions::default());
        world.grant("meter", Action::Publish, scope("", ""));
        world.settle();
        publish(&mut world, 0);
        give(&mut world, "", "", true, false);
        if !has_read {
            world.crash_relay(false);
        }
        world.subscribe("bob", Position::from_start(), None);
        world.run_for(seconds(5));
        give(&mut world, "", "n", true, true);
        world.restart_member("bob");
        if !has_read {
            world.restart_relay();
        }
        world.run_for(seconds(5));
        publish(&mut world, 1);
        world.run_for(seconds(5));
        assert_eq!((contents(&world, "bob").len(), losses(&world)), if has_read { (2, 0) } else { (1, 1) });
    }
}

#[test]
fn revoking_one_grant_leaves_no_silent_hole_in_the_others() {
    // Of the time when the reader had all three grants, only one of the two that remain can be read.
    for (last, expected) in [(3, vec![1, 2, 3]), (23, vec![1, 2])] {
        let mut world = World::new(1, &StreamOptions::default());
        world.grant("meter", Action::Publish, scope("", ""));
        for (filter, n) in [("n < 10", 1), ("n BETWEEN 10 AND 19", 2), ("n >= 20", last)] {
            give(&mut world, filter, "", false, false);
            publish(&mut world, n);
            if n == 2 {
                publish(&mut world, 15);
            }
        }
        world.change(|draft, _| draft.revoke_grant(3).map(drop));
        world.settle();
        let opened = world.chunks_opened(&world.view_keys("bob"), world.relayed());
        world.subscribe("bob", Position::from_start(), None);
        world.settle();
        let due: Vec<String> = expected.iter().map(|n| format!(r#"{{"n":{n},"ssn":"secret"}}"#)).collect();
        assert_eq!((contents(&world, "bob"), opened), (due, expected.len()));
        assert_eq!(losses(&world), 1, "{last}");
    }
}

#[test]
fn a_stand_in_that_is_being_crossed_still_shows_what_it_lacks() {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, scope("", ""));
    give(&mut world, "n = 1", "", false, false);
    publish(&mut world, 1);
    ["n = 2", "n = 3"].iter().for_each(|filter| give(&mut world, filter, "", false, false));
    (1..=3).for_each(|n| publish(&mut world, n));
    world.change(|draft, _| draft.revoke_grant(4).map(drop));
    world.settle();
    world.crash_relay(false);
    world.subscribe("bob", Position::from_start(), None);
    world.run_for(seconds(1));
    world.change(|draft, _| draft.revoke_grant(2).map(drop));
    world.restart_relay();
    world.run_for(seconds(20));
    assert!(!contents(&world, "bob").iter().any(|event| event.contains(r#""n":2"#)));
    assert_eq!(losses(&world), 1);
}

#[test]
fn a_grant_that_remains_keeps_its_past_though_its_view_is_shared() {
    let mut world = wide();
    world.grant("other", Action::Subscribe, scope("", "n"));
    replace(&mut world, "n");
    publish(&mut world, 0);
    for (n, fields) in [(1, "a"), (2, "b")] {
        give(&mut world, "n > 100", fields, false, false);
        publish(&mut world, n);
    }
    for id in [6, 5] {
        world.change(|draft, _| draft.revoke_grant(id).map(drop));
    }
    world.settle();
    world.subscribe("bob", Position::from_start(), None);
    world.settle();
    assert_eq!(contents(&world, "bob"), [r#"{"n":0}"#, r#"{"n":1}"#, r#"{"n":2}"#]);
    assert_eq!(losses(&world), 0);
}

#[test]
fn a_grant_that_outlasts_two_others_gets_its_whole_past_back() {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, scope("", ""));
    ["n = 1", "n = 2", "n = 3"].iter().for_each(|filter| give(&mut world, filter, "", false, false));
    (1..=3).for_each(|n| publish(&mut world, n));
    for id in [4, 2] {
        world.change(|draft, _| draft.revoke_grant(id).map(drop));
    }
    world.settle();
    world.subscribe("bob", Position::from_start(), None);
    world.settle();
    assert_eq!(contents(&world, "bob"), [r#"{"n":2,"ssn":"secret"}"#]);
    assert_eq!(losses(&world), 0);
}

#[test]
fn history_that_came_and_went_leaves_the_rest_of_a_long_run_readable() {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, scope("", ""));
    world.settle();
    publish(&mut world, 0);
    give(&mut world, "", "n", false, false);
    publish(&mut world, 1);
    give(&mut world, "", "", true, false);
    publish(&mut world, 2);
    world.change(|draft, _| draft.revoke_grant(3).map(drop));
    world.settle();
    world.subscribe("bob", Position::from_start(), None);
    world.settle();
    assert_eq!(contents(&world, "bob"), [r#"{"n":1}"#, r#"{"n":2}"#]);
    assert_eq!(losses(&world), 0);
}
