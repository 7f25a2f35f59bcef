//! Subscribers that fall behind what the relay keeps.

use sealbus_proto::wire::snapshot::Overflow;

use super::*;

fn assert_exact_gap(world: &World, reader: &str, seed: u64) {
    let stats = world.check_deliveries(reader);
    let is_exact = stats.missing > 0 && stats.unnoticed == 0 && stats.counted_in_gaps == stats.missing;
    assert!(is_exact, "seed {seed}: {reader}: {stats:?} {:?}", notices(world, reader));
}

#[test]
fn expiry_by_size_or_time_gives_an_exact_gap() {
    let by_size = StreamOptions { retain_bytes: Some(32 << 10), ..Default::default() };
    let by_time = StreamOptions { retain: Some(seconds(5)), ..Default::default() };
    for (seed, options) in seeds(6).zip([by_size, by_time].iter().cycle()) {
        let mut world = populated(seed, options);
        publish_bursts(&mut world, &PUBLISHERS, 10);
        world.set_stopped("north", true);
        publish_bursts(&mut world, &PUBLISHERS, 50);
        // One whole run begins and ends, and expires, while the reader is away.
        for _ in 0..2 {
            world.end_run("meter");
            world.settle();
            world.restart_member("meter");
            publish_bursts(&mut world, &PUBLISHERS, 10);
        }
        world.run_for(seconds(8));
        publish_bursts(&mut world, &PUBLISHERS, 50);
        world.crash_relay(true);
        world.restart_relay();
        world.set_stopped("north", false);
        world.restart_member("north");
        wind_down(&mut world);
        assert_exact_gap(&world, "north", seed);
        assert_complete(&world, "full", seed);
    }
}

#[test]
fn a_reader_away_for_longer_than_any_evidence_lasts_is_still_told() {
    let mut world =
        populated(1, &StreamOptions { retain: Some(seconds(5)), lease: Some(seconds(20)), ..Default::default() });
    world.settle();
    world.set_stopped("north", true);
    world.drop_connections("north");
    publish_bursts(&mut world, &PUBLISHERS, 10);
    wind_down(&mut world);
    world.run_for(seconds(300));
    world.set_stopped("north", false);
    world.run_for(seconds(5));
    let stats = world.check_deliveries("north");
    assert!(stats.missing > 0 && stats.unnoticed == 0, "{stats:?}");
}

/// Publishes 30 MiB, more than a queue holds, while one reader is stopped.
fn overflow(overflow: Overflow) -> World {
    let mut world =
        populated(1, &StreamOptions { retain: Some(Duration::ZERO), overflow: Some(overflow), ..Default::default() });
    world.settle();
    world.set_stopped("full", true);
    for id in 0..120_u8 {
        world.publish("meter", Event::opaque(vec![id; 256 << 10]).unwrap()).unwrap();
        world.run_for(Duration::from_millis(20));
    }
    world.settle();
    world.set_stopped("full", false);
    wind_down(&mut world);
    world
}

#[test]
fn without_a_log_overflow_gives_an_exact_gap_or_makes_the_publisher_wait() {
    assert_exact_gap(&overflow(Overflow::Gap), "full", 1);
    let blocked = overflow(Overflow::Block);
    assert_complete(&blocked, "full", 1);
    assert_eq!(blocked.check_deliveries("full").delivered, 120);
}

#[test]
fn the_log_can_be_dropped_and_started_again_in_mid_stream() {
    let mut world = populated(1, &StreamOptions::default());
    for retain in [0, 60, 0, 60] {
        publish_bursts(&mut world, &PUBLISHERS, 20);
        world.change(|draft, stream| {
            draft.set_stream(stream, &StreamOptions { retain: Some(seconds(retain)), ..Default::default() }).map(drop)
        });
    }
    publish_bursts(&mut world, &PUBLISHERS, 20);
    wind_down(&mut world);
    READERS.iter().for_each(|reader| assert_complete(&world, reader, 1));
}

#[test]
fn copies_of_a_new_stream_raise_an_alarm_only_if_they_stay_apart() {
    let mut world = World::new(1, &StreamOptions::default());
    world.add_relay("west");
    world.settle();
    world.cut("west", "relay");
    let two_copies = StreamOptions { copies: Some(2), ..Default::default() };
    world.change(|draft, stream| draft.set_stream(stream, &two_copies).map(drop));
    for _ in 0..20 {
        world.run_for(Duration::from_millis(100));
        assert_eq!(world.state().alarms().count(), 0);
    }
    world.run_for(seconds(5));
    assert!(world.state().alarms().any(|(_, alarm)| alarm.cause.to_string().contains("fewer copies")));
    world.mend_cuts();
    world.run_for(seconds(5));
    assert_eq!(world.state().alarms().count(), 0);
}

#[test]
fn a_copy_of_an_older_stream_counts_as_lacking_at_once_since_runs_may_be_unreported() {
    let mut world = World::new(1, &StreamOptions::default());
    world.add_relay("west");
    world.run_for(seconds(20));
    let two_copies = StreamOptions { copies: Some(2), ..Default::default() };
    world.change(|draft, stream| draft.set_stream(stream, &two_copies).map(drop));
    assert!(world.state().alarms().any(|(_, alarm)| alarm.cause.to_string().contains("fewer copies")));
    world.run_for(seconds(5));
    assert_eq!(world.state().alarms().count(), 0);
}

#[test]
fn the_first_run_of_a_new_stream_raises_the_alarm_of_a_copy_that_is_cut_off() {
    let mut world = World::new(1, &StreamOptions::default());
    world.add_relay("west");
    world.grant("meter", Action::Publish, scope("", ""));
    world.settle();
    world.cut("west", "relay");
    let two_copies = StreamOptions { copies: Some(2), ..Default::default() };
    world.change(|draft, stream| draft.set_stream(stream, &two_copies).map(drop));
    world.run_for(Duration::from_millis(1300));
    assert_eq!(world.state().alarms().count(), 0);
    publish_bursts(&mut world, &["meter"], 1);
    world.run_for(Duration::from_millis(300));
    assert!(world.state().alarms().any(|(_, alarm)| alarm.cause.to_string().contains("fewer copies")));
}
