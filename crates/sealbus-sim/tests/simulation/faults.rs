//! Honest machines that crash, lose power and lose each other.

use super::*;

#[test]
fn a_failed_write_and_a_restart_leave_bookmarks_valid() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.set_disk_full(true);
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.run_for(seconds(3));
    world.set_stopped("full", true);
    world.crash_relay(false);
    world.set_disk_full(false);
    world.restart_relay();
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.settle();
    world.crash_relay(false);
    world.restart_relay();
    world.set_stopped("full", false);
    wind_down(&mut world);
    assert_complete(&world, "full", 1);
}

#[test]
fn a_killed_publisher_is_reported_silent_once() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.settle();
    world.restart_member("meter");
    world.run_for(seconds(90));
    assert!(
        matches!(notices(&world, "north")[..], [Notice::PublisherSilent { publisher, .. }] if &**publisher == "meter")
    );
}

#[test]
fn a_long_backlog_is_not_mistaken_for_silence() {
    let mut world = populated(1, &StreamOptions::default());
    world.set_stopped("north", true);
    for _ in 0..10 {
        publish_bursts(&mut world, &PUBLISHERS, 2);
        world.run_for(seconds(30));
    }
    world.set_stopped("north", false);
    world.restart_member("north");
    wind_down(&mut world);
    assert_complete(&world, "north", 1);
    assert_eq!(notices(&world, "north"), [] as [&Notice; 0]);
}

#[test]
fn a_subscriber_from_now_gets_exactly_what_follows() {
    for seed in seeds(5) {
        let mut world = populated(seed, &StreamOptions::default());
        world.grant("late", Action::Subscribe, scope("", ""));
        world.settle();
        publish_bursts(&mut world, &PUBLISHERS, 10);
        world.settle();
        let before = contents(&world, "full").len();
        world.subscribe("late", Position::from_now(world.now()), None);
        publish_bursts(&mut world, &PUBLISHERS, 10);
        wind_down(&mut world);
        assert_eq!(contents(&world, "late"), contents(&world, "full")[before..], "seed {seed}");
        assert!(notices(&world, "late").is_empty(), "seed {seed}");
    }
}

#[test]
fn a_pause_in_the_history_of_a_revoked_publisher_is_no_gap() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &PUBLISHERS, 3);
    world.set_stopped("meter", true);
    world.run_for(seconds(40));
    world.set_stopped("meter", false);
    publish_bursts(&mut world, &PUBLISHERS, 3);
    world.settle();
    world.revoke("meter");
    world.grant_with("auditor", Action::Subscribe, scope("", ""), |grant| grant.history = true);
    world.settle();
    world.subscribe("auditor", Position::from_start(), None);
    wind_down(&mut world);
    assert_eq!(contents(&world, "auditor"), contents(&world, "full"));
    assert!(!notices(&world, "auditor").iter().any(|notice| notice.is_loss()));
}

#[test]
fn nothing_is_acknowledged_from_memory_while_a_log_cannot_be_started() {
    let mut world = populated(1, &StreamOptions { retain: Some(Duration::ZERO), ..Default::default() });
    publish_bursts(&mut world, &PUBLISHERS, 1);
    world.settle();
    world.set_stopped("full", true);
    world.drop_connections("full");
    world.set_disk_full(true);
    world.change(|draft, stream| {
        draft.set_stream(stream, &StreamOptions { retain: Some(seconds(3600)), ..Default::default() }).map(drop)
    });
    world.settle();
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.settle();
    world.crash_relay(false);
    world.set_disk_full(false);
    world.restart_relay();
    world.set_stopped("full", false);
    wind_down(&mut world);
    assert_complete(&world, "full", 1);
}

#[test]
fn a_publisher_whose_clock_was_ahead_causes_no_gap_in_a_backlog() {
    let mut world = populated(1, &StreamOptions::default());
    world.set_stopped("full", true);
    world.set_cut_off("meter", true);
    world.step_clock("meter", 60);
    world.restart_member("meter");
    publish_bursts(&mut world, &["gauge", "meter"], 10);
    wind_down(&mut world);
    world.set_stopped("full", false);
    world.grant_with("auditor", Action::Subscribe, scope("", ""), |grant| grant.history = true);
    world.settle();
    world.subscribe("auditor", Position::from_start(), None);
    world.run_for(seconds(5));
    assert_eq!(contents(&world, "auditor"), contents(&world, "full"));
    assert!(!notices(&world, "auditor").iter().any(|notice| notice.is_loss()));
}

#[test]
fn revocation_does_not_hide_that_a_relay_lost_the_end_of_a_finished_run() {
    let mut world = populated(1, &StreamOptions::default());
    world.set_stopped("full", true);
    publish_bursts(&mut world, &["meter"], 3);
    world.settle();
    let restore = world.copy_disk();
    publish_bursts(&mut world, &["meter"], 3);
    world.end_run("meter");
    world.settle();
    world.crash_relay(false);
    restore();
    world.restart_relay();
    world.revoke("meter");
    world.set_stopped("full", false);
    world.run_for(seconds(60));
    assert!(matches!(notices(&world, "full")[..], [Notice::Gap { .. }, Notice::PublisherRevoked { .. }]));
}

#[test]
fn a_foreign_subscriber_whose_clock_fell_behind_waits_for_a_new_key() {
    let mut world = populated(1, &StreamOptions::default());
    world.grant("nurse@clinic", Action::Subscribe, scope("", ""));
    world.run_for(seconds(4));
    world.subscribe("nurse@clinic", Position::from_start(), None);
    world.set_cut_off("clinic", true);
    world.step_clock("nurse@clinic", -20);
    world.rotate();
    world.settle();
    publish_bursts(&mut world, &PUBLISHERS, 5);
    world.run_for(seconds(2));
    world.set_cut_off("clinic", false);
    world.run_for(seconds(4));
    wind_down(&mut world);
    assert_eq!(contents(&world, "nurse@clinic"), contents(&world, "full"));
    assert!(!notices(&world, "nurse@clinic").iter().any(|notice| notice.is_loss()));
}
