//! Members that compete for one relay.

use sealbus_model::Bandwidth;
use sealbus_proto::subscribe::Selection;
use sealbus_proto::wire::snapshot::Overflow;

use super::*;

const MEGABYTE_A_SECOND: Bandwidth = Bandwidth(8_000_000);
const STEP: Duration = Duration::from_millis(20);

/// Has `meter` publish this many events of 128 KiB, which only readers of the whole stream get.
fn flood(world: &mut World, events: u8) {
    for id in 0..events {
        world.publish("meter", Event::opaque(vec![id; 128 << 10]).unwrap()).unwrap();
        world.run_for(STEP);
    }
}

/// How long it takes until the reader has had this many deliveries, or a minute.
fn time_until(world: &mut World, reader: &str, deliveries: usize) -> Duration {
    let began = world.now();
    while world.deliveries(reader).len() < deliveries && world.now().since(began) < seconds(60) {
        world.run_for(STEP);
    }
    world.now().since(began)
}

/// How long one small event takes from `gauge` to `north`.
fn delay_of_a_reading(world: &mut World) -> Duration {
    let (had, id) = (world.deliveries("north").len(), world.rng().u64(..));
    world.publish("gauge", Event::json(format!(r#"{{"id":{id},"site":"north"}}"#)).unwrap()).unwrap();
    time_until(world, "north", had + 1)
}

#[test]
fn a_replay_gets_half_of_a_relay_beside_a_member_with_eight_connections() {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, scope("", ""));
    ["alone", "single", "many"].iter().for_each(|reader| world.grant(reader, Action::Subscribe, scope("", "")));
    world.settle();
    flood(&mut world, 32);
    world.settle();
    world.slow_relay("relay", MEGABYTE_A_SECOND, seconds(120));
    let replay = |world: &mut World, reader| {
        let began = world.now();
        world.subscribe(reader, Position::from_start(), None);
        time_until(world, reader, 32);
        world.now().since(began).as_secs_f64()
    };
    // The log has 4.2 MB.
    let alone = replay(&mut world, "alone");
    world.subscribe_with("many", Position::from_start(), Selection::default(), 8);
    let shared = replay(&mut world, "single");
    assert!((4.0..5.0).contains(&alone) && (1.5..2.3).contains(&(shared / alone)), "{alone} s, then {shared} s");
}

#[test]
fn a_flood_at_a_busy_relay_delays_no_small_event_and_is_itself_delivered_whole() {
    let mut world = populated(1, &StreamOptions::default());
    delay_of_a_reading(&mut world);
    world.slow_relay("relay", Bandwidth(MEGABYTE_A_SECOND.0 / 8), seconds(10));
    flood(&mut world, 24);
    // A turn of the flood takes most of a second, and the network up to 0.3.
    for _ in 0..20 {
        assert!(delay_of_a_reading(&mut world) < Duration::from_millis(500));
        world.run_for(Duration::from_millis(400));
    }
    assert!(world.deliveries("full").len() < 1 + 20 + 12, "the relay was not busy");
    (0..4).for_each(|_| world.settle());
    wind_down(&mut world);
    ["full", "north"].iter().for_each(|reader| assert_complete(&world, reader, 1));
}

#[test]
fn a_publisher_that_has_filled_the_queue_leaves_room_for_another() {
    let options = StreamOptions { retain: Some(Duration::ZERO), overflow: Some(Overflow::Block), ..Default::default() };
    let mut world = populated(1, &options);
    world.settle();
    world.set_stopped("full", true);
    flood(&mut world, 180);
    assert!(delay_of_a_reading(&mut world) < seconds(1));
}

#[test]
fn a_publisher_with_little_waiting_does_not_wait_for_a_segment_that_another_has_filled() {
    let mut world = populated(1, &StreamOptions { retain_bytes: Some(32 << 20), ..Default::default() });
    delay_of_a_reading(&mut world);
    flood(&mut world, 1);
    world.settle();
    world.stall_disk("relay", seconds(10));
    flood(&mut world, 40);
    assert!(delay_of_a_reading(&mut world) < seconds(1));
    assert!(world.deliveries("full").len() < 40, "the flood did not wait for the segment");
}
