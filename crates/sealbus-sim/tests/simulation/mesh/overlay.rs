//! Joining, forwarding and repair.

use std::time::Duration;

use sealbus_model::{Action, Event};
use sealbus_proto::mesh::{Halt, MAX_CHILDREN};
use sealbus_proto::subscribe::Notice;
use sealbus_proto::wire::mesh::Strategy;
use sealbus_proto::wire::snapshot::Overflow;
use sealbus_sim::mesh::{Behaviour, Costs, DelayPair, Mesh, Subscribing, delays, study};

use super::{assert_got, numbered, numbers, publish_numbered, small};
use crate::{seconds, seeds};

#[test]
fn an_overlay_with_churn_loses_nothing_under_either_strategy() {
    // The share of false positives in one overlay depends on the order of joining, so it is summed over several.
    let mut false_positives = [0.0; 2];
    for seed in 1..=5 {
        let [flooding, multi] = [Strategy::Flooding, Strategy::MultiCredential]
            .map(|strategy| study(seed, 20, 32, strategy, Subscribing::Whole));
        for (findings, sum) in [&flooding, &multi].into_iter().zip(&mut false_positives) {
            assert_eq!((findings.lost_events, findings.notices), (0, 0));
            assert!(findings.pairings < 20 * 400, "{} pairings mean that some peer keeps asking", findings.pairings);
            assert!(findings.most_children as usize <= MAX_CHILDREN && findings.depths.last() > Some(&2));
            let [few, _, many] = findings.collusion.map(|one| one.in_all.reconstructed);
            assert!(few < many && findings.collusion[2].as_parents.reconstructed < many, "{:?}", findings.collusion);
            *sum += findings.false_positives;
        }
    }
    assert!(false_positives[1] < false_positives[0] / 4.0, "{false_positives:?}");
}

#[test]
fn security_adds_its_round_trips_and_the_computing_that_it_is_charged() {
    let [free, dear] = [0, 5].map(Duration::from_millis).map(|verify| {
        let costs = Costs { sign: Duration::ZERO, verify, key_exchange: Duration::ZERO, curve: Duration::default };
        delays(1, 1, &[4], costs)[0]
    });
    let DelayPair { plain, secure } = free;
    assert_eq!(dear.plain, plain);
    assert!(
        secure.join > plain.join + Duration::from_millis(30) && dear.secure.join > secure.join,
        "{free:?} {dear:?}"
    );
    assert_eq!(secure.later_event, plain.later_event);
    // Every hop verifies the batch, and before the first event the capsule too.
    assert!(dear.secure.later_event >= secure.later_event + Duration::from_millis(5), "{free:?} {dear:?}");
    assert!(dear.secure.first_event >= dear.secure.later_event + Duration::from_millis(5), "{dear:?}");
}

#[test]
fn roots_give_way_to_a_peer_that_covers_them_and_come_back_when_it_dies() {
    let mut mesh = small(1, |_| {});
    let (low, high) = (mesh.subscribe("reader", "x < 2"), mesh.subscribe("reader", "x = 3"));
    let source = mesh.begin_run("source");
    publish_numbered(&mut mesh, source, 0..20);
    assert!(mesh.parents(low).is_empty() && mesh.parents(high).is_empty());
    let all = mesh.subscribe("reader", "");
    publish_numbered(&mut mesh, source, 20..100);
    assert_eq!([mesh.parents(low), mesh.parents(high)], [[all].into(), [all].into()]);
    assert!(mesh.counters(high).false_positives > 0);
    mesh.kill(all);
    publish_numbered(&mut mesh, source, 100..110);
    mesh.finish(source);
    assert_got(&mesh, low, 0..2, 0..110);
    assert_got(&mesh, high, 3..4, 0..110);
}

#[test]
fn an_event_that_comes_by_two_trees_is_delivered_once() {
    let mut mesh = Mesh::new(1, &["x=int:0..4", "n=int:0..64/32"], |_| {});
    mesh.grant("source", Action::Publish, "");
    mesh.grant("reader", Action::Subscribe, "");
    let [by_x, by_n, both] = ["x < 2", "n < 32", "x = 1 AND n < 32"].map(|filter| mesh.subscribe("reader", filter));
    let source = mesh.begin_run("source");
    publish_numbered(&mut mesh, source, 0..64);
    mesh.finish(source);
    assert_eq!(mesh.parents(both), [by_x, by_n].into());
    assert_got(&mesh, both, 1..2, 0..32);
    assert!(mesh.counters(both).duplicates >= 8);
}

#[test]
fn a_parent_that_fails_in_any_way_is_left_and_nothing_is_lost() {
    let faults =
        [Behaviour::Dead, Behaviour::Frozen, Behaviour::DropsBatches, Behaviour::DropsAll, Behaviour::Corrupts];
    for (seed, fault) in seeds(1).flat_map(|seed| faults.map(|fault| (seed, fault))) {
        let mut mesh = small(seed, |_| {});
        let [top, child, other] = ["", "x < 2", "x = 0"].map(|filter| mesh.subscribe("reader", filter));
        let source = mesh.begin_run("source");
        publish_numbered(&mut mesh, source, 0..20);
        assert_eq!(mesh.parents(child), [top].into());
        // The repair must work without the authority.
        mesh.crash_authority();
        if fault == Behaviour::Dead {
            mesh.kill(top)
        } else {
            mesh.set_behaviour(top, fault)
        }
        publish_numbered(&mut mesh, source, 20..40);
        mesh.run_until(|mesh| !mesh.parents(child).contains(&top));
        publish_numbered(&mut mesh, source, 40..50);
        mesh.finish(source);
        assert_got(&mesh, child, 0..2, 0..50);
        assert_got(&mesh, other, 0..1, 0..50);
    }
}

#[test]
fn a_publisher_does_not_leave_before_the_orphans_of_a_dead_parent_have_its_last_events() {
    for seed in seeds(3) {
        let mut mesh = small(seed, |_| {});
        let [top, child] = ["", "x < 2"].map(|filter| mesh.subscribe("reader", filter));
        let source = mesh.begin_run("source");
        mesh.run_for(seconds(1));
        mesh.set_behaviour(top, Behaviour::DropsAll);
        (0..8).for_each(|number| mesh.publish(source, numbered(number)).unwrap());
        let now = mesh.now();
        mesh.source(source).end(now);
        mesh.run_for(Duration::from_millis(100 * seed));
        mesh.kill(top);
        mesh.finish(source);
        assert_got(&mesh, child, 0..2, 0..8);
    }
}

#[test]
fn a_loss_that_cannot_be_repaired_gets_a_notice() {
    let mut mesh = small(1, |_| {});
    let [top, child, unaffected] = ["", "x < 2", "x = 3"].map(|filter| mesh.subscribe("reader", filter));
    let source = mesh.begin_run("source");
    mesh.set_behaviour(top, Behaviour::DropsBatches);
    publish_numbered(&mut mesh, source, 0..2);
    mesh.run_for(Duration::from_millis(500));
    mesh.kill(source);
    mesh.kill(top);
    mesh.run_for(seconds(20));
    assert!(matches!(mesh.notices(child)[..], [Notice::Gap { .. }, .., Notice::PublisherSilent { .. }]));
    assert!(matches!(mesh.notices(unaffected)[..], [Notice::PublisherSilent { .. }]));
}

#[test]
fn a_subscriber_that_sleeps_through_the_end_of_a_run_is_told_of_a_gap() {
    let mut mesh = small(1, |_| {});
    let (peer, source) = (mesh.subscribe("reader", ""), mesh.begin_run("source"));
    publish_numbered(&mut mesh, source, 0..4);
    mesh.flush(source);
    mesh.set_behaviour(peer, Behaviour::Frozen);
    publish_numbered(&mut mesh, source, 4..8);
    mesh.finish(source);
    mesh.set_behaviour(peer, Behaviour::Honest);
    mesh.run_until(|mesh| {
        let now = mesh.now();
        mesh.peer(peer).is_caught_up(now)
    });
    assert!(matches!(mesh.notices(peer)[..], [Notice::Gap { .. }]) && numbers(&mesh, peer).len() == 4);
}

#[test]
fn a_parent_cannot_hide_a_whole_run() {
    let mut mesh = small(1, |_| {});
    let [top, child] = ["", "x < 2"].map(|filter| mesh.subscribe("reader", filter));
    // The authority tells of a stream's first run at once, and of later ones with the next snapshot.
    let first = mesh.begin_run("source");
    mesh.finish(first);
    mesh.set_behaviour(top, Behaviour::DropsAll);
    let source = mesh.begin_run("source");
    publish_numbered(&mut mesh, source, 0..4);
    mesh.finish(source);
    mesh.run_for(seconds(45));
    let notices = mesh.notices(child);
    assert!(matches!(notices[..], [Notice::Gap { run: Some(_), .. }]), "{notices:?}");
}

#[test]
fn each_cell_stays_in_order_across_epochs_generations_and_capsules_of_one_event() {
    for limit in [0, 1] {
        let mut mesh = small(limit, |options| {
            (options.mesh.epoch, options.mesh.events_per_capsule) = (Some(seconds(2)), Some(limit));
            options.mesh.strategy = Some(Strategy::MultiCredential);
        });
        let [top, child] = ["", "x < 2"].map(|filter| mesh.subscribe("reader", filter));
        let source = mesh.begin_run("source");
        publish_numbered(&mut mesh, source, 0..20);
        mesh.change(|draft, stream| draft.rotate(stream)).unwrap();
        publish_numbered(&mut mesh, source, 20..30);
        // Later events then reach the child first, and the earlier ones only by repair.
        mesh.set_behaviour(top, Behaviour::DropsBatches);
        publish_numbered(&mut mesh, source, 30..40);
        mesh.set_behaviour(top, Behaviour::Honest);
        publish_numbered(&mut mesh, source, 40..60);
        mesh.finish(source);
        assert_got(&mesh, top, 0..4, 0..60);
        assert_got(&mesh, child, 0..2, 0..60);
        assert_eq!(mesh.counters(source).capsules == 60, limit == 1);
    }
}

#[test]
fn steady_events_need_no_pairing_and_a_late_subscriber_starts_from_now() {
    let mut mesh = small(1, |_| {});
    let (early, source) = (mesh.subscribe("reader", "x < 2"), mesh.begin_run("source"));
    publish_numbered(&mut mesh, source, 0..20);
    let late = mesh.subscribe("reader", "x = 1");
    publish_numbered(&mut mesh, source, 20..40);
    mesh.flush(source);
    let pairings = [early, late].map(|peer| mesh.counters(peer).pairings);
    publish_numbered(&mut mesh, source, 40..80);
    mesh.set_filters(late, vec!["x = 2".parse().unwrap()]);
    assert_eq!((mesh.counters(early).pairings, mesh.counters(source).capsules), (pairings[0], 4));
    publish_numbered(&mut mesh, source, 80..90);
    mesh.finish(source);
    assert!(numbers(&mesh, late).starts_with(&[21, 25]) && numbers(&mesh, late).ends_with(&[82, 86]));
}

#[test]
fn a_mesh_outlives_its_authority_to_the_end_of_the_next_epoch() {
    let mut mesh = small(1, |options| options.mesh.epoch = Some(seconds(20)));
    let (peer, source) = (mesh.subscribe("reader", ""), mesh.begin_run("source"));
    mesh.crash_authority();
    let (facts, mut sent) = (mesh.facts(), 0);
    let end = facts.span(facts.epochs_at(mesh.now())[1]).unwrap().end;
    while mesh.now() + seconds(1) < end {
        publish_numbered(&mut mesh, source, sent..sent + 1);
        mesh.run_for(Duration::from_millis(900));
        sent += 1;
    }
    assert_got(&mesh, peer, 0..4, 0..sent);
    mesh.run_for(seconds(20));
    assert_eq!([mesh.halt(peer), mesh.halt(source)], [Some(Halt::OutOfKeys(end)); 2]);
}

#[test]
fn a_reader_that_stops_gets_a_gap_or_holds_the_publisher_up() {
    for overflow in [Overflow::Gap, Overflow::Block] {
        let mut mesh = small(1, |options| options.overflow = Some(overflow));
        let (peer, source) = (mesh.subscribe("reader", ""), mesh.begin_run("source"));
        mesh.set_behaviour(peer, Behaviour::DoesNotRead);
        let (event, mut sent) = (Event::opaque(vec![0; 1 << 20]).unwrap(), 0);
        while sent < 70 && mesh.source(source).may_take_events() {
            mesh.publish(source, event.clone()).unwrap();
            mesh.run_for(Duration::from_millis(100));
            sent += 1;
        }
        mesh.set_behaviour(peer, Behaviour::Honest);
        mesh.finish(source);
        match overflow {
            Overflow::Gap => assert!(sent == 70 && matches!(mesh.notices(peer)[..], [Notice::Gap { .. }])),
            Overflow::Block => assert!(sent < 20 && mesh.events(peer).len() == sent && mesh.notices(peer).is_empty()),
        }
    }
}
