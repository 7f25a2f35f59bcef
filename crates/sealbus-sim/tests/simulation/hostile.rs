//! A relay that lies, alone or with a member's keys.

use sealbus_crypto::Digest;
use sealbus_crypto::batch::{Batch, BatchHeader, BatchKind, ChunkHeader, NO_PRIOR};
use sealbus_model::{RunId, Time, ViewId};
use sealbus_proto::publish::events_proved;
use sealbus_proto::subscribe::{Fault, PollResult, RouteAction, RouteId, Selection, SubscriberState};
use sealbus_proto::wire::data::{RelayFrame, Signal};
use sealbus_proto::wire::stored::Stored;
use sealbus_sim::{Attack, Forger};

use super::*;

/// Runs an attack, and checks that every loss has a notice and that `expect` holds of the number of missing events.
/// `check_deliveries` itself fails on any false, repeated or reordered event.
fn assert_caught(attack: impl Fn(&World) -> Attack, expect: impl Fn(&World, usize) -> bool) {
    for seed in seeds(8) {
        let mut world = populated(seed, &StreamOptions::default());
        world.turn_relay_hostile(attack(&world));
        for _ in 0..8 {
            publish_bursts(&mut world, &PUBLISHERS, 6);
            change_the_moving_grant(&mut world);
        }
        wind_down(&mut world);
        let stats = READERS.map(|reader| world.check_deliveries(reader));
        assert!(stats.iter().all(|one| one.unnoticed == 0), "seed {seed}: {stats:?}");
        assert!(
            world.tampered_batches() > 0 && expect(&world, stats.iter().map(|one| one.missing).sum()),
            "seed {seed}: {stats:?}"
        );
    }
}

fn rejections(world: &World, wanted: Fault) -> usize {
    let all = READERS.iter().flat_map(|reader| notices(world, reader));
    all.filter(|notice| matches!(notice, Notice::Rejected { fault, .. } if *fault == wanted)).count()
}

#[test]
fn altering_is_caught() {
    assert_caught(|_| Attack::Alter, |world, missing| missing > 0 && rejections(world, Fault::NotAuthentic) > 0);
}

#[test]
fn replaying_changes_nothing() {
    assert_caught(|_| Attack::Replay, |_, missing| missing == 0);
}

#[test]
fn reordering_is_caught() {
    assert_caught(|_| Attack::Reorder, |_, _| true);
}

#[test]
fn dropping_batches_chunks_or_ciphertext_is_caught() {
    for attack in [|_: &World| Attack::Drop, |_: &World| Attack::PruneChunks, |_: &World| Attack::StripCiphertext] {
        assert_caught(attack, |_, missing| missing > 0);
    }
}

#[test]
fn withholding_the_tail_or_the_whole_of_a_run_is_caught() {
    for attack in [|_: &World| Attack::WithholdTail, |_: &World| Attack::WithholdAll] {
        assert_caught(attack, |world, missing| {
            missing > 0 && READERS.iter().all(|reader| world.check_deliveries(reader).loss_notices > 0)
        });
    }
}

#[test]
fn forging_with_a_subscribers_or_another_publishers_keys_is_rejected_every_time() {
    for (seed, (reader, signer)) in seeds(8).zip([("north", "north"), ("full", "gauge")].into_iter().cycle()) {
        let mut world = populated(seed, &StreamOptions::default());
        world.turn_relay_hostile(Attack::Forge(world.forger(reader, signer)));
        while world.tampered_batches() < 5 {
            publish_bursts(&mut world, &["meter"], 10);
        }
        wind_down(&mut world);
        assert_eq!(rejections(&world, Fault::NotAuthentic), world.tampered_batches(), "seed {seed}");
        assert_eq!(world.check_deliveries(reader).unnoticed, 0, "seed {seed}");
    }
}

/// The headers of the last batch in which `meter`, the only publisher, had events for the full view.
fn last_headers(world: &World) -> (BatchHeader, ChunkHeader, Digest) {
    let batch = world.relayed().iter().rfind(|batch| batch.header().kind == BatchKind::Events).unwrap();
    let chunk = batch.chunks().find(|chunk| chunk.header().view == ViewId::FULL).unwrap();
    (*batch.header(), *chunk.header(), chunk.link())
}

/// A publisher that was revoked in mid-run, its keys, and a reader that has yet to read any of it.
fn after_revoking_a_publisher() -> (World, Forger) {
    let mut world = populated(3, &StreamOptions::default());
    world.grant("auditor", Action::Subscribe, scope("", ""));
    world.settle();
    publish_bursts(&mut world, &["meter"], 10);
    world.settle();
    let forger = world.forger("full", "meter");
    world.revoke("meter");
    world.settle();
    (world, forger)
}

#[test]
fn a_revoked_publisher_cannot_add_to_its_run_or_backdate_another() {
    let (mut world, forger) = after_revoking_a_publisher();
    let (batch, chunk, link) = last_headers(&world);
    let continued =
        (BatchHeader { number: batch.number + 1, ..batch }, ChunkHeader { first: chunk.end(), prior: link, ..chunk });
    let backdated = (
        BatchHeader { run: RunId::from_bytes([9; 16]), number: 0, ..batch },
        ChunkHeader { first: 0, prior: NO_PRIOR, ..chunk },
    );
    for (batch, chunk) in [continued, backdated] {
        world.inject(&forger.forge(batch, chunk).unwrap());
    }
    world.subscribe("auditor", Position::from_start(), None);
    wind_down(&mut world);
    assert_eq!(rejections(&world, Fault::AfterRevocation), 2);
    assert_eq!(world.check_deliveries("full").missing, 0);
    assert_complete(&world, "auditor", 3);
    assert!(matches!(notices(&world, "auditor")[..], [Notice::PublisherRevoked { .. }]));
}

#[test]
fn a_revoked_publisher_cannot_rewrite_its_history_unnoticed() {
    let (mut world, forger) = after_revoking_a_publisher();
    world.turn_relay_hostile(Attack::Forge(forger));
    while world.tampered_batches() == 0 {
        world.restart_member("auditor");
        world.subscribe("auditor", Position::from_start(), None);
        world.settle();
    }
    wind_down(&mut world);
    let is_exposed = |notice: &&Notice| {
        matches!(notice, Notice::Rewritten { .. } | Notice::Rejected { fault: Fault::AfterRevocation, .. })
    };
    assert!(notices(&world, "auditor").iter().any(is_exposed), "{:?}", notices(&world, "auditor"));
}

#[test]
fn a_relay_that_hears_late_of_a_revocation_does_not_move_the_end() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &["meter"], 5);
    world.settle();
    let before = contents(&world, "full");
    ["meter", "relay"].iter().for_each(|node| world.set_cut_off(node, true));
    world.revoke("meter");
    world.run_for(seconds(2));
    publish_bursts(&mut world, &["meter"], 5);
    world.run_for(seconds(6));
    world.set_cut_off("relay", false);
    world.run_for(seconds(5));
    assert_eq!(contents(&world, "full"), before);
    assert!(rejections(&world, Fault::AfterRevocation) > 0);
}

#[test]
fn subscribers_hold_a_publisher_to_its_grant() {
    let mut world = populated(1, &StreamOptions::default());
    world.grant_with("meter", Action::Publish, scope("site = 'north'", ""), |grant| grant.replace = true);
    world.settle();
    assert!(world.publish("meter", Event::json(Forger::CONTENT).unwrap()).is_err());
    world.publish("meter", Event::json(r#"{"id":1,"site":"north"}"#).unwrap()).unwrap();
    world.settle();

    let (batch, chunk, link) = last_headers(&world);
    let outside = world
        .forger("full", "meter")
        .forge(BatchHeader { number: 99, ..batch }, ChunkHeader { first: 1, prior: link, ..chunk });
    world.inject(&outside.unwrap());
    world.settle();
    assert_eq!(contents(&world, "full").len(), 1);
    assert!(matches!(notices(&world, "full")[..], [Notice::CannotOpen { fault: Fault::OutsideGrant, .. }]));
}

#[test]
fn a_revoked_publisher_cannot_hide_a_rewrite_behind_an_early_end_or_a_future_time() {
    for ends_early in [true, false] {
        let (mut world, forger) = after_revoking_a_publisher();
        let (batch, chunk, _) = last_headers(&world);
        let sealed_at = if ends_early { batch.sealed_at } else { world.now() + seconds(86_400) };
        let first = ChunkHeader { first: 0, count: 3, prior: NO_PRIOR, prior_at: Time::MIN, ..chunk };
        let rewrite = forger.forge(BatchHeader { number: 1, sealed_at, ..batch }, first).unwrap();
        let prior = Batch::decode(rewrite.clone()).unwrap().chunks().next().unwrap().link();
        let end = forger.forge(
            BatchHeader { number: 2, kind: BatchKind::End, ..batch },
            ChunkHeader { first: 3, count: 0, prior, ..chunk },
        );

        world.turn_relay_hostile(Attack::WithholdAll);
        world.subscribe("auditor", Position::from_start(), None);
        world.settle();
        [Some(rewrite), end.filter(|_| ends_early)].iter().flatten().for_each(|batch| world.inject(batch));
        wind_down(&mut world);
        assert!(notices(&world, "auditor").iter().any(|notice| matches!(notice, Notice::Gap { .. })), "{ends_early}");
    }
}

#[test]
fn hiding_the_last_moments_of_a_run_from_a_new_subscriber_is_caught() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &["meter"], 3);
    world.grant("late", Action::Subscribe, scope("", ""));
    world.settle();
    world.turn_relay_hostile(Attack::WithholdAll);
    world.subscribe("late", Position::from_now(world.now()), None);
    publish_bursts(&mut world, &["meter"], 3);
    wind_down(&mut world);
    assert!(notices(&world, "late").iter().any(|notice| notice.is_loss()));
}

#[test]
fn a_relay_cannot_claim_more_of_a_run_than_was_signed() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &["meter"], 3);
    world.settle();
    let (batch, chunk, _) = last_headers(&world);
    let keys = &world.forger("full", "meter").signing.into();
    let proved = |evidence| events_proved(evidence, batch.run, keys, &Default::default());
    assert_eq!(proved(world.relayed().last().unwrap().outline()), Some(chunk.end()));
    assert_eq!(proved(world.forger("full", "full").forge(batch, ChunkHeader { first: 1000, ..chunk }).unwrap()), None);
}

/// A reader of everything, to which a test hands batches itself.
fn reader_of(world: &World, position: Position) -> (SubscriberState, RouteId) {
    reader_with(world, position, Selection::default())
}

fn reader_with(world: &World, position: Position, selection: Selection) -> (SubscriberState, RouteId) {
    let snapshot = world.snapshot("full");
    let (home, access) = ("sim".parse().unwrap(), &snapshot.config.streams[0]);
    let mut machine =
        SubscriberState::begin(home, access.stream.id, snapshot, position, selection, None, world.now()).unwrap();
    machine.set_routes(&access.plans[0].routes);
    let Some(RouteAction::Open { id: route_id, .. }) = machine.poll_route_action() else { panic!("no route") };
    (machine, route_id)
}

fn drain(machine: &mut SubscriberState) -> Vec<Delivery> {
    std::iter::from_fn(|| if let PollResult::Delivery(delivery) = machine.poll() { Some(delivery) } else { None })
        .collect()
}

#[test]
fn a_rejected_batch_changes_nothing_of_a_subscribers_position() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &["meter"], 3);
    world.rotate();
    world.settle();
    publish_bursts(&mut world, &["meter"], 3);
    world.settle();
    let (mut machine, route_id) = reader_of(&world, Position::from_start());
    let mut pass = |batch: Vec<u8>| {
        machine.handle(route_id, RelayFrame::Batch { resume: 0, end: 0, batch: batch.into() }, world.now());
        (drain(&mut machine), machine.position())
    };
    let (mut before, mut events) = (pass(Vec::new()).1, 0);
    for batch in world.relayed() {
        let mut altered = batch.encoded().to_vec();
        *altered.last_mut().unwrap() ^= 1;
        let (deliveries, position) = pass(altered);
        assert!(matches!(deliveries[..], [Delivery::Notice(Notice::Rejected { .. })]) && position == before);
        let (deliveries, position) = pass(batch.encoded().to_vec());
        (before, events) = (position, events + deliveries.len());
    }
    assert_eq!(events, contents(&world, "full").len());
}

#[test]
fn a_subscriber_that_stops_between_two_notices_gets_the_second_when_it_resumes() {
    let mut world = populated(1, &StreamOptions::default());
    publish_bursts(&mut world, &PUBLISHERS, 3);
    wind_down(&mut world);
    let (mut machine, route_id) =
        reader_with(&world, Position::from_start(), Selection { stops_at_end: true, ..Default::default() });
    machine.handle(route_id, RelayFrame::Signal(Signal::CaughtUp), world.now());
    machine.handle_tick(world.now());
    assert!(matches!(machine.poll(), PollResult::Delivery(Delivery::Notice(Notice::Gap { .. }))));
    let (mut resumed, _) = reader_of(&world, Position::from_stored(&machine.position().to_stored()).unwrap());
    let rest = drain(&mut machine);
    assert!(rest.len() == 1 && drain(&mut resumed) == rest, "{rest:?}");
}
