//! Two paths of which one lies, and lower rates against a relay that lies.

use sealbus_model::{Rate, Time};
use sealbus_proto::subscribe::Selection;
use sealbus_sim::Attack;

use super::*;

const ATTACKS: [fn(&World) -> Attack; 9] = [
    |_| Attack::Alter,
    |_| Attack::Replay,
    |_| Attack::Reorder,
    |_| Attack::Drop,
    |_| Attack::PruneChunks,
    |_| Attack::StripCiphertext,
    |_| Attack::WithholdTail,
    |_| Attack::WithholdAll,
    |world| Attack::Forge(world.forger("full", "full")),
];

#[test]
fn with_one_honest_path_no_lie_costs_an_event_or_a_notice_of_loss() {
    for (seed, attack) in seeds(3).flat_map(|seed| ATTACKS.map(|attack| (seed, attack))) {
        let mut world = populated(seed, &StreamOptions::default());
        READERS.iter().for_each(|reader| world.subscribe_with(reader, Position::from_start(), Selection::default(), 2));
        world.turn_relay_hostile(attack(&world));
        // A forger's keys are good only until the first change.
        publish_bursts(&mut world, &PUBLISHERS, 30);
        for round in 0..6 {
            publish_bursts(&mut world, &PUBLISHERS, 6);
            change_the_moving_grant(&mut world);
            if round == 3 {
                world.drop_connections("north");
                world.restart_member("full");
            }
        }
        wind_down(&mut world);
        assert!(world.tampered_batches() > 0);
        READERS.iter().for_each(|reader| assert_complete(&world, reader, seed));
    }
}

/// Has one path drop batches while the other stalls, and returns the notices that come in 40 seconds.
fn notices_with_a_stall(seed: u64, stall: Duration) -> Vec<Notice> {
    let mut world = populated(seed, &StreamOptions::default());
    world.subscribe_with("full", Position::from_start(), Selection::default(), 2);
    world.settle();
    world.turn_relay_hostile(Attack::Drop);
    world.stall_extra_paths("full", stall);
    publish_bursts(&mut world, &PUBLISHERS, 40);
    world.run_for(seconds(40));
    notices(&world, "full").into_iter().cloned().collect()
}

#[test]
fn a_path_that_stalls_is_waited_for_as_one_that_is_down() {
    for seed in seeds(3) {
        assert_eq!(notices_with_a_stall(seed, seconds(9)), [], "seed {seed}");
        let late = notices_with_a_stall(seed, seconds(600));
        assert!(late.iter().any(|notice| matches!(notice, Notice::Gap { .. })), "seed {seed}: {late:?}");
    }
}

#[test]
fn a_run_that_only_a_stalled_path_has_is_no_gap() {
    let mut world = populated(1, &StreamOptions::default());
    world.subscribe_with("full", Position::from_start(), Selection::default(), 2);
    let publish_a_run = |world: &mut World| {
        publish_bursts(world, &["meter"], 2);
        world.exit("meter");
        world.settle();
    };
    publish_a_run(&mut world);
    world.stall_extra_paths("full", seconds(20));
    world.turn_relay_hostile(Attack::WithholdAll);
    publish_a_run(&mut world);
    world.turn_relay_hostile(Attack::Replay);
    publish_a_run(&mut world);
    wind_down(&mut world);
    assert_complete(&world, "full", 1);
}

/// Publishes at 120 Hz, now and then skipping, repeating or going back, and reads at 30 Hz. Returns the events that the
/// reader should get.
fn read_thinned(world: &mut World, position: Position, first_tick: i64) -> Vec<String> {
    let selection = Selection { rate: Rate::new(30, 1).ok(), ..Selection::default() };
    world.subscribe_with("full", position, selection, 1);
    let (mut tick, mut selected) = (first_tick, Vec::new());
    for number in 0..400 {
        tick += [[0, -7, 9, 4][world.rng().usize(..4)], 1][usize::from(world.rng().u8(..12) > 0)];
        let content = format!(r#"{{"id":{number},"tick":{tick}}}"#);
        selected.extend((tick % 4 == 0).then(|| content.clone()));
        world
            .publish(
                "meter",
                Event::json(content).unwrap().with_time(Time::from_unix_nanos(tick * 1_000_000_000 / 120)),
            )
            .unwrap();
        world.run_for(Duration::from_millis(8));
        if number % 150 == 149 {
            world.rotate();
        }
    }
    wind_down(world);
    selected
}

fn rated(seed: u64) -> World {
    populated(seed, &StreamOptions { rate: Rate::new(120, 1).ok(), ..StreamOptions::default() })
}

#[test]
fn a_lower_rate_gets_exactly_its_ticks_from_the_start_or_from_the_middle_of_a_run() {
    for seed in seeds(6) {
        let mut world = rated(seed);
        let position = if seed % 2 == 0 { Position::from_start() } else { begin_in_the_middle(&mut world) };
        let earlier = contents(&world, "full").len();
        let selected = read_thinned(&mut world, position, 1001);
        assert_eq!(contents(&world, "full")[earlier..], selected, "seed {seed}");
        assert!(notices(&world, "full").is_empty(), "seed {seed}: {:?}", notices(&world, "full"));
    }
}

fn begin_in_the_middle(world: &mut World) -> Position {
    for tick in 0..=1001 {
        world
            .publish("meter", Event::json("{}").unwrap().with_time(Time::from_unix_nanos(tick * 1_000_000_000 / 120)))
            .unwrap();
        world.run_for(Duration::from_millis(8));
    }
    world.settle();
    Position::from_now(world.now())
}

#[test]
fn a_relay_cannot_pass_off_a_selected_tick_as_one_that_it_thinned() {
    for (seed, attack) in seeds(3).flat_map(|seed| ATTACKS[2..7].iter().map(move |attack| (seed, attack))) {
        let mut world = rated(seed);
        world.turn_relay_hostile(attack(&world));
        let mut selected = read_thinned(&mut world, Position::from_start(), 1001).into_iter();
        let (mut is_noticed, mut missed) = (false, 0);
        for delivery in world.deliveries("full") {
            let Delivery::Event(received) = delivery else {
                is_noticed = true;
                continue;
            };
            let skipped = selected.position(|content| content.as_bytes() == received.event.content()).unwrap();
            assert!(std::mem::take(&mut is_noticed) || skipped == 0, "seed {seed}");
            missed += skipped;
        }
        assert!((is_noticed || selected.len() == 0) && missed + selected.len() > 0, "seed {seed}");
    }
}

#[test]
fn ticks_that_were_thinned_from_the_end_of_a_revoked_run_are_no_gap() {
    for (last_tick, attack, is_gap) in [(1007, None, false), (1008, Some(Attack::WithholdAll), true)] {
        let mut world = rated(1);
        let selection = Selection { rate: Rate::new(30, 1).ok(), ..Selection::default() };
        world.subscribe_with("full", Position::from_start(), selection, 1);
        let publish = |world: &mut World, tick: i64| {
            let time = Time::from_unix_nanos(tick * 1_000_000_000 / 120);
            world.publish("meter", Event::json("{}").unwrap().with_time(time)).unwrap();
            world.run_for(Duration::from_millis(100));
        };
        (1000..=1005).for_each(|tick| publish(&mut world, tick));
        attack.into_iter().for_each(|attack| world.turn_relay_hostile(attack));
        (1006..=last_tick).for_each(|tick| publish(&mut world, tick));
        world.revoke("meter");
        world.run_for(SILENCE + seconds(25));
        let notices = notices(&world, "full");
        assert!(notices.iter().any(|notice| matches!(notice, Notice::PublisherRevoked { .. })), "{notices:?}");
        assert_eq!(notices.iter().any(|notice| matches!(notice, Notice::Gap { .. })), is_gap, "{notices:?}");
    }
}
