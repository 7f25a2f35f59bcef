//! What a broker's host learns about an honest subscriber, with the help of a publisher and another subscriber.

use sealbus_authority::BrokerOptions;
use sealbus_sim::BrokerWorld;

use super::brokered::got;
use super::*;

/// The honest subscriber that the host tries to learn about.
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

/// Has the publisher send probes. With `floods`, it sends more than a subscriber can take, and the host stalls a
/// socket.
fn probe(victim: Victim, shape: Option<&str>, floods: bool) -> Outcome {
    let broker = BrokerOptions { shape: Some(shape.map(|shape| shape.parse().unwrap())), ..BrokerOptions::default() };
    let mut world = BrokerWorld::new(1, &StreamOptions { broker, ..StreamOptions::default() });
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
        // After the victim reconnects, the broker reads the log from the disk.
        (number == 20).then(|| world.connections[victim].hang_up());
        world.run_for(Duration::from_millis(100));
    }
    world.run_for(seconds(70));
    Outcome { delivered: got(&world, victim), observed: (world.trace.clone(), got(&world, colluder)) }
}

/// A victim, two others that differ from it in their filter or their role, and whether the publisher floods. Each case
/// comes once in the broker's own domain and once in its peer.
fn cases() -> impl Iterator<Item = (Victim, [Victim; 2], bool)> {
    let cases = ["sim", "clinic"].into_iter().flat_map(|domain| [false, true].map(|floods| (domain, floods)));
    cases.map(|(domain, floods)| {
        let one = Victim { domain, role: "nurse", filter: "injury <> 'cut'" };
        let others = [
            Victim { filter: "injury = 'sprain' AND ward IN ('north', 'south', 'east')", ..one },
            Victim { role: "researcher", ..one },
        ];
        (one, others, floods)
    })
}

#[test]
fn with_a_shape_the_host_sees_the_same_whatever_the_filter_or_the_roles() {
    for (one, others, floods) in cases() {
        let first = probe(one, Some("512B@20Hz"), floods);
        for other in others {
            let second = probe(other, Some("512B@20Hz"), floods);
            let differences: Vec<_> =
                first.observed.0.iter().zip(&second.observed.0).filter(|(one, other)| one != other).take(3).collect();
            assert!(first.observed == second.observed, "{other:?}, {floods}: {differences:?}");
            assert!(first.delivered != second.delivered && first.observed.0.len() > 2000);
        }
        assert_eq!((first.delivered.contains(&None), first.delivered.len() == 160), (floods, !floods), "{one:?}");
    }
}

#[test]
fn without_a_shape_the_same_probes_tell_them_apart() {
    for (one, others, floods) in cases() {
        let first = probe(one, None, floods);
        for other in others {
            assert!(first.observed.0 != probe(other, None, floods).observed.0, "{other:?}");
        }
        assert_eq!(first.delivered, (0..240).filter(|number| number % 3 != 1).map(Some).collect::<Vec<_>>());
    }
}
