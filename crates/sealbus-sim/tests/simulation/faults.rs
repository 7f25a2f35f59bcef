//! Honest machines that crash, lose power and lose each other.

use super::*;

/// A stream under every kind of fault and upkeep at once, which are then all healed.
fn storm(seed: u64, prepare: impl FnOnce(&mut World)) -> World {
    // Segments of 128 KiB, so that recovery meets checkpoints too.
    let mut world = populated(seed, &StreamOptions { retain_bytes: Some(1 << 20), ..StreamOptions::default() });
    prepare(&mut world);
    for _ in 0..70 {
        flow(&mut world, &PUBLISHERS, 3);
        let rng = world.rng();
        let (publisher, reader, coin) = (PUBLISHERS[rng.usize(..2)], READERS[rng.usize(..3)], rng.u8(..4) == 0);
        match rng.u8(..14) {
            0 | 1 => {
                world.crash_relay(!coin);
                flow(&mut world, &PUBLISHERS, 1);
                world.restart_relay();
            }
            2 if coin => world.crash_authority(),
            2 | 3 => world.restart_authority(),
            4 => world.restart_member(reader),
            5 => world.restart_member(publisher),
            6 => world.drop_connections(if coin { publisher } else { reader }),
            7 => world.set_stopped(reader, coin),
            8 => {
                let node = [publisher, reader, "relay"][world.rng().usize(..3)];
                world.set_cut_off(node, coin);
            }
            9 => world.set_disk_full(coin),
            10 => world.rotate(),
            11 => {
                let stack = if coin { "aes-256-gcm" } else { "chacha20-poly1305" }.parse().ok();
                world.change(|draft, stream| {
                    draft.set_stream(stream, &StreamOptions { stack, ..Default::default() }).map(drop)
                });
            }
            _ => change_the_moving_grant(&mut world),
        }
    }
    world.restart_authority();
    world.set_disk_full(false);
    READERS.iter().for_each(|reader| world.set_stopped(reader, false));
    READERS.iter().chain(&PUBLISHERS).chain(&["relay"]).for_each(|node| world.set_cut_off(node, false));
    wind_down(&mut world);
    world
}

#[test]
fn nothing_acknowledged_is_lost_when_unsynced_writes_are_discarded() {
    let mut bytes_lost = 0;
    for seed in seeds(12) {
        let world = storm(seed, |_| {});
        READERS.iter().for_each(|reader| assert_complete(&world, reader, seed));
        bytes_lost += world.bytes_lost_in_power_cuts();
    }
    assert!(bytes_lost > 0, "the power cuts must have had something to discard");
}

#[test]
fn a_failed_write_and_a_restart_leave_bookmarks_valid() {
    let mut world = populated(1, &StreamOptions::default());
    flow(&mut world, &PUBLISHERS, 5);
    world.set_disk_full(true);
    flow(&mut world, &PUBLISHERS, 5);
    world.run_for(seconds(3));
    world.set_stopped("full", true);
    world.crash_relay(false);
    world.set_disk_full(false);
    world.restart_relay();
    flow(&mut world, &PUBLISHERS, 5);
    world.settle();
    world.crash_relay(false);
    world.restart_relay();
    world.set_stopped("full", false);
    wind_down(&mut world);
    assert_complete(&world, "full", 1);
}

#[test]
fn the_checker_sees_the_loss_when_a_disk_ignores_fsync() {
    let lost = |seed| {
        let world = storm(seed, World::make_disk_ignore_sync);
        world.judge("full").missing > 0
    };
    assert!((0..12).any(lost));
}

#[test]
fn one_seed_gives_one_trace() {
    let [first, again, other] = [7, 7, 8].map(|seed| storm(seed, |_| {}).trace());
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn a_killed_publisher_is_reported_silent_once() {
    let mut world = populated(1, &StreamOptions::default());
    flow(&mut world, &PUBLISHERS, 5);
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
        flow(&mut world, &PUBLISHERS, 2);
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
        flow(&mut world, &PUBLISHERS, 10);
        world.settle();
        let before = contents(&world, "full").len();
        world.subscribe("late", Position::from_now(world.now()), None);
        flow(&mut world, &PUBLISHERS, 10);
        wind_down(&mut world);
        assert_eq!(contents(&world, "late"), contents(&world, "full")[before..], "seed {seed}");
        assert!(notices(&world, "late").is_empty(), "seed {seed}");
    }
}

#[test]
fn a_pause_in_the_history_of_a_revoked_publisher_is_no_gap() {
    let mut world = populated(1, &StreamOptions::default());
    flow(&mut world, &PUBLISHERS, 3);
    world.set_stopped("meter", true);
    world.run_for(seconds(40));
    world.set_stopped("meter", false);
    flow(&mut world, &PUBLISHERS, 3);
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
    world.set_stopped("full", true);
    world.drop_connections("full");
    world.set_disk_full(true);
    world.change(|draft, stream| {
        draft.set_stream(stream, &StreamOptions { retain: Some(seconds(3600)), ..Default::default() }).map(drop)
    });
    world.settle();
    flow(&mut world, &PUBLISHERS, 5);
    world.settle();
    world.crash_relay(false);
    world.set_disk_full(false);
    world.restart_relay();
    world.set_stopped("full", false);
    wind_down(&mut world);
    assert_complete(&world, "full", 1);
}
