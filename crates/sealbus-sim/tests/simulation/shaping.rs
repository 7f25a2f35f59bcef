//! What a broker's host learns about an honest subscriber, with the help of a publisher and another subscriber.

use sealbus_authority::BrokerOptions;
use sealbus_sim::Brokered;

use super::brokered::got;
use super::*;

#[derive(Debug, Clone, Copy)]
struct Victim {
    domain: &'static str,
    role: &'static str,
    filter: &'static str,
}

/// All that the host saw and the colluding subscriber got, and what the victim got.
struct Outcome {
    observed: (Vec<(u64, String)>, Vec<Option<u64>>),
    delivered: Vec<Option<u64>>,
}

/// The publisher sends probes. With `floods`, it sends more than a subscriber can take, and the host stalls a socket.
fn probe(victim: Victim, shape: Option<&str>, floods: bool) -> Outcome {
    let broker = BrokerOptions { shape: Some(shape.map(|shape| shape.parse().unwrap())), ..BrokerOptions::default() };
    let mut world = Brokered::new(1, &StreamOptions { broker, ..StreamOptions::default() });
    let Victim { domain, role, filter } = victim;
    let (name, colluder) = (format!("victim@{domain}"), format!("colluder@{domain}"));
    world.add_member(&name, &[&format!("{role}@{domain}")]);
    world.add_member(&colluder, &[&format!("nurse@{domain}")]);
    world.grant(&format!("role:nurse@{domain}"), Action::Subscribe, scope("", ""), false);
    world.grant(&format!("role:researcher@{domain}"), Action::Subscribe, scope("ward = 'west'", "n,injury"), false);
    let [victim, colluder] = [(name, filter), (colluder, "injury = 'burn'")]
        .map(|(name, filter)| world.subscribe(&name, Position::from_start(), filter));
    for number in 0..240 {
        let (injury, ward) = (["burn", "cut", "break"][number % 3], ["east", "west"][number % 2]);
        let padding = "x".repeat(if floods && (40..200).contains(&number) { 6000 } else { 0 });
        world.publish(
            Event::json(format!(r#"{{"n":{number},"injury":"{injury}","ward":"{ward}","pad":"{padding}"}}"#)).unwrap(),
        );
        world.connections[victim].is_stalled = floods && (60..120).contains(&number);
        // It then reads the log from the disk.
        (number == 20).then(|| world.connections[victim].hang_up());
        world.run_for(Duration::from_millis(100));
    }
    world.run_for(seconds(70));
    Outcome { delivered: got(&world, victim), observed: (world.trace.clone(), got(&world, colluder)) }
}

/// Pairs of victims that differ in their filters or their roles, at home and abroad.
fn pairs() -> impl Iterator<Item = (Victim, Victim, bool)> {
    let cases = ["sim", "clinic"].into_iter().flat_map(|domain| [false, true].map(|floods| (domain, floods)));
    cases.flat_map(|(domain, floods)| {
        let one = Victim { domain, role: "nurse", filter: "injury <> 'cut'" };
        let others = [
            Victim { filter: "injury = 'sprain' AND ward IN ('north', 'south', 'east')", ..one },
            Victim { role: "researcher", ..one },
        ];
        others.map(|other| (one, other, floods))
    })
}

#[test]
fn with_a_shape_the_host_sees_the_same_whatever_the_filter_or_the_roles() {
    for (one, other, floods) in pairs() {
        let [first, second] = [one, other].map(|victim| probe(victim, Some("512B@20Hz"), floods));
        let differences: Vec<_> =
            first.observed.0.iter().zip(&second.observed.0).filter(|(one, other)| one != other).take(3).collect();
        assert!(first.observed == second.observed, "{other:?}, {floods}: {differences:?}");
        assert!(first.delivered != second.delivered && first.observed.0.len() > 2000);
        assert_eq!((first.delivered.contains(&None), first.delivered.len() == 160), (floods, !floods), "{one:?}");
    }
}

#[test]
fn without_a_shape_the_same_probes_tell_them_apart() {
    for (one, other, floods) in pairs() {
        let [first, second] = [one, other].map(|victim| probe(victim, None, floods));
        assert!(first.observed.0 != second.observed.0, "{other:?}");
        assert_eq!(first.delivered, (0..240).filter(|number| number % 3 != 1).map(Some).collect::<Vec<_>>());
    }
}
