//! What a broker's host learns about an honest subscriber, with the help of a publisher and another subscriber.

use sealbus_authority::BrokerOptions;
use sealbus_model::{Pseudonyms, Scope};
use sealbus_sim::BrokerWorld;

use super::brokered::got;
use super::*;

const SHAPE: Option<&str> = Some("512B@20Hz");
const PROBES: usize = 240;

/// The honest subscriber that the host tries to learn about.
#[derive(Debug, Clone, Copy)]
struct Victim {
    domain: &'static str,
    role: &'static str,
    filter: &'static str,
}

/// What the host and its helpers do.
#[derive(Debug, Clone, Copy)]
struct Attack {
    /// The seed of the moments at which the host cuts and stalls connections.
    seed: u64,
    /// Whether the publisher sends more than a subscriber can take.
    floods: bool,
    /// Whether the victim follows the stream. Otherwise it comes once the probes are stored, and reads to the end.
    follows: bool,
}

/// All that the host saw and the colluding subscriber got, and what the victim got.
struct Outcome {
    observed: (Vec<(u64, String)>, Vec<Option<u64>>),
    delivered: Vec<Option<u64>>,
}

fn shaped_world(shape: Option<&str>) -> BrokerWorld {
    let broker = BrokerOptions { shape: Some(shape.map(|shape| shape.parse().unwrap())), ..BrokerOptions::default() };
    BrokerWorld::new(1, &StreamOptions { broker, ..StreamOptions::default() })
}

/// Every eleventh probe takes most of a second to deliver. Its `tags` grow eightfold under pseudonyms.
fn probe_event(number: usize, floods: bool) -> Event {
    let (injury, ward) = (["burn", "cut", "break"][number % 3], ["east", "west"][number % 2]);
    let is_large = (floods && (40..200).contains(&number)) || number.is_multiple_of(11);
    let (padding, tags) =
        ("x".repeat(if is_large { 6000 } else { 0 }), vec!["a"; if number % 60 == 7 { 400 } else { 1 }]);
    Event::json(format!(r#"{{"n":{number},"injury":"{injury}","ward":"{ward}","tags":{tags:?},"pad":"{padding}"}}"#))
        .unwrap()
}

/// Has the publisher send probes, while the host cuts and stalls the victim's connections.
fn probe(victim: Victim, shape: Option<&str>, attack: Attack) -> Outcome {
    let (mut world, mut rng) = (shaped_world(shape), fastrand::Rng::with_seed(attack.seed));
    let Victim { domain, role, filter } = victim;
    let (name, colluder) = (format!("victim@{domain}"), format!("colluder@{domain}"));
    world.add_member(&name, &[&format!("{role}@{domain}")]);
    world.add_member(&colluder, &[&format!("nurse@{domain}")]);
    let pseudonyms = Some(Pseudonyms::new("tags".parse().unwrap()));
    for (role, scope) in
        [("nurse", scope("", "")), ("researcher", Scope { pseudonyms, ..scope("ward = 'west'", "n,injury") })]
    {
        world.add_member(&format!("{role}@{domain}"), &[&format!("{role}@{domain}")]);
        world.grant(&format!("role:{role}@{domain}"), Action::Subscribe, scope, false);
    }
    let [victim, colluder] = [(name, filter), (colluder, "injury = 'burn'")]
        .map(|(name, filter)| world.subscribe(&name, Position::from_start(), filter));
    (world.connections[victim].follows, world.connections[victim].is_stalled) = (attack.follows, true);
    for number in 0..2 * PROBES {
        (number < PROBES).then(|| world.publish(probe_event(number, attack.floods)));
        let connection = &mut world.connections[victim];
        match rng.u8(..60) {
            _ if !attack.follows && number < PROBES => {}
            0 => connection.hang_up(),
            1 => connection.is_stalled = true,
            2 => connection.is_link_stalled = true,
            3..12 => (connection.is_stalled, connection.is_link_stalled) = (false, false),
            _ => {}
        }
        world.run_for(Duration::from_millis(100));
    }
    (world.connections[victim].is_stalled, world.connections[victim].is_link_stalled) = (false, false);
    // A last cut, while a backlog may remain, and another that shows the place at which the victim has come to rest.
    for pause in [rng.u64(1..30), 75] {
        world.run_for(seconds(pause));
        world.connections[victim].hang_up();
    }
    world.run_for(seconds(1));
    assert_eq!(world.connections[victim].has_ended, !attack.follows, "{attack:?}");
    Outcome { delivered: got(&world, victim), observed: (world.trace.clone(), got(&world, colluder)) }
}

/// A victim, two others that differ from it in their filter or their role, and an attack. Each attack comes once in the
/// broker's own domain and once in its peer.
fn cases() -> impl Iterator<Item = (Victim, [Victim; 2], Attack)> {
    let rounds = seeds(10).end.div_ceil(10);
    (0..8 * rounds).map(|seed| {
        let attack = Attack { seed, floods: seed & 1 != 0, follows: seed & 2 != 0 };
        let one =
            Victim { domain: if seed & 4 == 0 { "sim" } else { "clinic" }, role: "nurse", filter: "injury <> 'cut'" };
        let cohort = format!("injury = 'sprain' AND ward IN ('north'{})", ", 'south'".repeat(800));
        (one, [Victim { filter: cohort.leak(), ..one }, Victim { role: "researcher", ..one }], attack)
    })
}

fn wanted() -> Vec<Option<u64>> {
    (0..PROBES as u64).filter(|number| number % 3 != 1).map(Some).collect()
}

#[test]
fn with_a_shape_the_host_sees_the_same_whatever_the_filter_or_the_roles() {
    let mut overflows = 0;
    for (one, others, attack) in cases() {
        let first = probe(one, SHAPE, attack);
        for other in others {
            let second = probe(other, SHAPE, attack);
            let differences: Vec<_> =
                first.observed.0.iter().zip(&second.observed.0).filter(|(one, other)| one != other).take(3).collect();
            assert!(first.observed == second.observed, "{}, {attack:?}: {differences:?}", other.role);
            assert!(first.delivered != second.delivered && first.observed.0.len() > 2000);
        }
        let (events, gaps): (Vec<_>, Vec<_>) = first.delivered.iter().copied().partition(Option::is_some);
        assert!(events.is_sorted_by(|one, next| one < next), "{attack:?}");
        // A cut can bring back what a flood had dropped.
        assert!(if gaps.is_empty() { events == wanted() } else { attack.floods }, "{attack:?}");
        overflows += gaps.len();
    }
    assert!(overflows > 0);
}

#[test]
fn without_a_shape_the_same_probes_tell_them_apart() {
    for (one, others, attack) in cases() {
        let first = probe(one, None, attack);
        for other in others {
            assert!(first.observed.0 != probe(other, None, attack).observed.0, "{}, {attack:?}", other.role);
        }
        assert_eq!(first.delivered, wanted());
    }
}

#[test]
fn a_shaped_subscriber_that_is_cut_off_every_few_seconds_gets_everything_and_ends() {
    for name in ["nurse@sim", "nurse@clinic"] {
        let mut world = shaped_world(SHAPE);
        world.add_member(name, &[]);
        world.grant(name, Action::Subscribe, scope("", ""), false);
        for number in 0..PROBES {
            world.publish(probe_event(number, false));
            world.run_for(Duration::from_millis(50));
        }
        let reader = world.subscribe(name, Position::from_start(), "injury <> 'cut'");
        world.connections[reader].follows = false;
        for _ in 0..24 {
            world.run_for(seconds(6));
            world.connections[reader].hang_up();
        }
        assert_eq!((got(&world, reader), world.connections[reader].has_ended), (wanted(), true), "{name}");
    }
}

#[test]
fn a_shaped_subscriber_that_stops_once_it_has_caught_up_has_no_gap_when_the_log_has_expired() {
    let broker = BrokerOptions { shape: Some(SHAPE.map(|shape| shape.parse().unwrap())), ..BrokerOptions::default() };
    let mut world =
        BrokerWorld::new(1, &StreamOptions { broker, retain: Some(seconds(20)), ..StreamOptions::default() });
    world.add_member("nurse@sim", &[]);
    world.grant("nurse@sim", Action::Subscribe, scope("", ""), false);
    (0..100).for_each(|number| world.publish(probe_event(number, false)));
    world.run_for(seconds(1));
    let reader = world.subscribe("nurse@sim", Position::from_start(), "n < 3 OR n = 100");
    while !world.connections[reader].is_caught_up {
        world.run_for(Duration::from_millis(50));
    }
    world.connections[reader].hang_up();
    world.connections[reader].is_stalled = true;
    world.run_for(seconds(40));
    world.connections[reader].is_stalled = false;
    world.publish(probe_event(100, false));
    world.run_for(seconds(2));
    assert_eq!(got(&world, reader), [0, 1, 2, 100].map(Some));
}

#[test]
fn a_shaped_subscriber_that_does_not_follow_ends_as_soon_as_the_whole_log_could_have_been_sent() {
    let mut world = shaped_world(SHAPE);
    world.add_member("nurse@sim", &[]);
    world.grant("nurse@sim", Action::Subscribe, scope("", ""), false);
    (1..11).for_each(|number| world.publish(probe_event(number * 11, false)));
    world.run_for(seconds(1));
    let reader = world.subscribe("nurse@sim", Position::from_start(), "injury = 'sprain'");
    world.connections[reader].follows = false;
    // Ten events of 6,000 bytes are six seconds of cells.
    world.run_for(seconds(6));
    assert!(!world.connections[reader].has_ended);
    world.run_for(seconds(2));
    assert!(world.connections[reader].has_ended);
}
