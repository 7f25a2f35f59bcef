//! The broker's core, against slow subscribers and against a host that tampers with its disk and its link.

use sealbus_authority::BrokerOptions;
use sealbus_model::{RunId, Scope};
use sealbus_proto::broker::BrokerSubscriber;
use sealbus_proto::subscribe::{Notice, Received};
use sealbus_proto::wire::attest::Platform;
use sealbus_proto::wire::data::RelayError;
use sealbus_proto::wire::snapshot::ListedRun;
use sealbus_proto::wire::stored::Stored;
use sealbus_sim::BrokerWorld;

use super::*;

pub(super) fn with_reader(seed: u64, options: &StreamOptions, limits: Scope) -> BrokerWorld {
    let mut world = BrokerWorld::new(seed, options);
    world.add_member("bob@sim", &[]);
    world.grant("bob", Action::Subscribe, limits, false);
    world
}

fn publish(world: &mut BrokerWorld, numbers: Range<u64>, padding: usize) {
    for number in numbers {
        let text = format!(r#"{{"n":{number},"odd":{},"pad":"{}"}}"#, number % 2 == 1, "x".repeat(padding));
        world.publish(Event::json(text).unwrap());
    }
    world.run_for(Duration::from_millis(200));
}

/// The number of each event, with `None` for each notice of loss.
pub(super) fn got(world: &BrokerWorld, connection: usize) -> Vec<Option<u64>> {
    let number = |delivery: &Delivery| match delivery {
        Delivery::Event(received) => {
            let digits = received.event.content()[5..].iter().take_while(|byte| byte.is_ascii_digit());
            Some(Some(digits.fold(0, |number, digit| number * 10 + u64::from(digit - b'0'))))
        }
        Delivery::Notice(notice) => notice.is_loss().then_some(None),
    };
    world.connections[connection].deliveries.iter().filter_map(number).collect()
}

fn each(numbers: impl Iterator<Item = u64>) -> Vec<Option<u64>> {
    numbers.map(Some).collect()
}

#[test]
fn through_stalls_lost_connections_restarts_and_changed_grants_each_event_comes_once_and_in_order() {
    for seed in seeds(6) {
        let (mut world, mut rng) =
            (with_reader(seed, &StreamOptions::default(), scope("", "")), fastrand::Rng::with_seed(seed));
        for (name, grant) in [("carol@sim", "carol"), ("nurse@clinic", "nurse@clinic")] {
            world.add_member(name, &[]);
            world.grant(grant, Action::Subscribe, scope("odd", ""), false);
        }
        for (member, filter) in
            [("bob@sim", ""), ("bob@sim", "NOT odd"), ("carol@sim", "n >= 50"), ("nurse@clinic", "n >= 50")]
        {
            world.subscribe(member, Position::from_start(), filter);
        }
        let mut was_set_apart = false;
        for round in 0..40 {
            publish(&mut world, round * 10..round * 10 + 10, [10, 40_000][rng.usize(..2)]);
            let connection = &mut world.connections[rng.usize(..4)];
            match rng.u8(..12) {
                0..4 => connection.is_stalled ^= true,
                4..7 => connection.hang_up(),
                7 if round < 20 => {
                    world.stop_broker(Platform::Trusted);
                    world.start_broker();
                    world.run_for(seconds(rng.u64(..2) * 20));
                }
                8 | 9 => {
                    world.grant("carol", Action::Subscribe, scope("odd", ["n", "n,pad", ""][rng.usize(..3)]), true)
                }
                _ => world.run_for(seconds(2)),
            }
            was_set_apart |= world.live_subscriptions() < 4;
        }
        world.connections.iter_mut().for_each(|connection| connection.is_stalled = false);
        world.run_for(seconds(20));
        let expected =
            [each(0..400), each((0..400).step_by(2)), each((51..400).step_by(2)), each((51..400).step_by(2))];
        assert_eq!([0, 1, 2, 3].map(|connection| got(&world, connection)), expected, "seed {seed}");
        assert!(was_set_apart && world.live_subscriptions() == 4, "seed {seed}");
    }
}

#[test]
fn a_subscriber_that_stops_reading_is_set_apart_and_rejoins_the_rest() {
    let mut world = with_reader(1, &StreamOptions::default(), scope("", ""));
    let [slow, quick] = [(); 2].map(|()| world.subscribe("bob@sim", Position::from_now(world.now()), ""));
    world.run_for(seconds(1));
    world.connections[slow].is_stalled = true;
    (0..20).for_each(|round| publish(&mut world, round * 5..round * 5 + 5, 50_000));
    assert_eq!((world.live_subscriptions(), got(&world, quick)), (1, each(0..100)));
    world.connections[slow].is_stalled = false;
    world.run_for(seconds(3));
    assert_eq!((world.live_subscriptions(), got(&world, slow)), (2, each(0..100)));
}

#[test]
fn a_host_that_rolls_the_log_back_is_noticed_even_if_the_run_returns_long_afterwards() {
    for absence in [0, 40] {
        let mut world = with_reader(1, &StreamOptions::default(), scope("", "n"));
        let bob = world.subscribe("bob@sim", Position::from_start(), "");
        publish(&mut world, 0..3, 0);
        world.run_for(seconds(2));
        let roll_back = world.copy_disk();
        world.connections[bob].is_stalled = true;
        publish(&mut world, 3..6, 0);
        world.stop_broker(Platform::Trusted);
        roll_back();
        world.with_publisher_away(|world| {
            world.start_broker();
            world.connections[bob].is_stalled = false;
            world.run_for(seconds(absence));
        });
        assert_eq!(world.live_subscriptions(), usize::from(absence > 0));
        publish(&mut world, 6..8, 0);
        world.run_for(seconds(1));
        assert_eq!(got(&world, bob), [Some(0), Some(1), Some(2), None, Some(6), Some(7)], "{absence}");
    }
}

#[test]
fn a_broker_that_is_kept_from_hearing_of_a_revocation_delivers_nothing_sealed_after_it() {
    let mut world = with_reader(1, &StreamOptions::default(), scope("", "n"));
    let bob = world.subscribe("bob@sim", Position::from_start(), "");
    publish(&mut world, 0..3, 0);
    world.is_cut_off = true;
    world.change(|draft| draft.revoke_node(&"bob@sim".parse().unwrap())).unwrap();
    publish(&mut world, 3..6, 0);
    world.run_for(seconds(5));
    assert_eq!((got(&world, bob), world.connections[bob].refusal), (each(0..3), None));
    world.is_cut_off = false;
    world.hand_out_snapshots();
    world.run_for(seconds(1));
    assert!(
        got(&world, bob) == each(0..3) && matches!(world.connections[bob].refusal, Some(RelayError::Denied { .. }))
    );
}

#[test]
fn a_reader_without_history_gets_neither_earlier_events_nor_a_gap_for_them() {
    let mut world = with_reader(1, &StreamOptions::default(), scope("", ""));
    publish(&mut world, 0..3, 0);
    world.add_member("late@sim", &[]);
    world.grant("late", Action::Subscribe, scope("odd", "n"), false);
    let late = world.subscribe("late@sim", Position::from_start(), "");
    publish(&mut world, 3..8, 0);
    let seqs =
        world.connections[late].deliveries.iter().map(|one| if let Delivery::Event(one) = one { one.seq } else { 99 });
    assert_eq!((got(&world, late), seqs.collect::<Vec<_>>()), (each([3, 5, 7].into_iter()), vec![0, 1, 2]));
}

#[test]
fn a_member_has_only_so_many_subscriptions() {
    let mut world = with_reader(1, &StreamOptions::default(), scope("", ""));
    (0..257).for_each(|_| _ = world.subscribe("bob@sim", Position::from_now(world.now()), ""));
    world.run_for(Duration::from_millis(100));
    let refusals: Vec<_> = world.connections.iter().filter_map(|connection| connection.refusal).collect();
    assert_eq!(refusals, [RelayError::TooMany]);
}

#[test]
fn a_broker_that_is_kept_from_hearing_that_shares_are_needed_sends_nothing_more_to_a_peer() {
    let mut world = BrokerWorld::new(1, &StreamOptions::default());
    world.add_member("nurse@clinic", &[]);
    world.grant("nurse@clinic", Action::Subscribe, scope("", ""), false);
    let nurse = world.subscribe("nurse@clinic", Position::from_start(), "");
    publish(&mut world, 0..3, 0);
    world.is_cut_off = true;
    let broker = BrokerOptions { shares_per_event: Some(true), ..BrokerOptions::default() };
    let options = StreamOptions { broker, ..StreamOptions::default() };
    world.change(|draft| draft.set_stream(&"events@sim".parse().unwrap(), &options)).unwrap();
    publish(&mut world, 3..6, 0);
    assert_eq!(got(&world, nurse), each(0..3));
}

#[test]
fn a_subscriber_notices_a_listed_run_of_which_the_broker_has_said_nothing() {
    let mut world = with_reader(1, &StreamOptions::default(), scope("", ""));
    let bob = world.subscribe("bob@sim", Position::from_start(), "n < 0");
    publish(&mut world, 0..3, 0);
    let unfiltered = world.subscribe("bob@sim", Position::from_start(), "");
    world.run_for(seconds(2));
    let Delivery::Event(Received { run: seen, .. }) = world.connections[unfiltered].deliveries[0] else { panic!() };
    let (hidden, now) = (RunId::from_bytes([7; 16]), world.now());
    let id = world.state().node_named(&"bob@sim".parse().unwrap()).unwrap().id;
    let mut rights = world.state().snapshot(id, now).unwrap().config.streams[0].read.clone().unwrap();
    let (publisher, policy) = (rights.runs[0].publisher, rights.granted_since);
    let listed = |(run, serial)| ListedRun {
        publisher,
        run,
        serial,
        began_at: now,
        policy,
        ended_at: Some(now),
        end_sealed_at: Some(now),
    };
    rights.runs = [(seen, 1), (hidden, 2)].map(listed).into();
    let (following, home) = (&mut world.connections[bob].following, "sim".parse().unwrap());
    following.review(&rights, &home, now + seconds(1), true);
    let mut resumed = BrokerSubscriber::from_stored(&following.to_stored()).unwrap();
    assert!(matches!(resumed.next_notice(), Some(Notice::Gap { run: Some(run), .. }) if run == hidden));
    resumed.review(&rights, &home, now + seconds(1), true);
    assert_eq!(resumed.next_notice(), None);
}

#[test]
fn a_position_gets_past_an_overflow() {
    let broker = BrokerOptions { shape: Some("256B@20Hz".parse().ok()), ..BrokerOptions::default() };
    let mut world = with_reader(1, &StreamOptions { broker, ..StreamOptions::default() }, scope("", ""));
    publish(&mut world, 0..200, 1000);
    let bob = world.subscribe("bob@sim", Position::from_start(), "");
    world.run_for(seconds(35));
    world.connections[bob].hang_up();
    publish(&mut world, 200..201, 0);
    world.run_for(seconds(2));
    assert!(got(&world, bob).ends_with(&[None, Some(200)]));
}
