//! The promises while the authority is away, with idle publishers, lost logs and wrong clocks.

use sealbus_authority::{Draft, Observation, StreamOptions};
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::batch::Batch;
use sealbus_crypto::module::ModuleId;
use sealbus_crypto::stack::Catalogue;
use sealbus_model::{Action, Event, RunId, Time, View};
use sealbus_proto::link::{OlderHead, Uplink};
use sealbus_proto::publish::{PublishError, PublisherRun, RunLedger, SigningContext, StalePolicy};
use sealbus_proto::relay::StreamRelay;
use sealbus_proto::subscribe::{Notice, Position};
use sealbus_proto::wire::data::PolicyOffer;
use sealbus_proto::wire::partner::{ReportContent, StreamReport};
use sealbus_proto::wire::snapshot::{HeadRank, ListedRun, PolicyHead, Snapshot};
use sealbus_proto::wire::stored::Stored;
use sealbus_sim::{Attack, Backup, MemoryDisk, World, scope};

use crate::{contents, notices, seconds};

/// A world in which the idle `meter` publishes, and `bob` may read everything.
fn world() -> World {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, scope("", ""));
    world.grant("bob", Action::Subscribe, scope("", ""));
    world.settle();
    world.exit("meter");
    world
}

/// Publishes one event in a process of its own.
fn run_once(world: &mut World, n: u32) {
    world.publish("meter", Event::json(format!(r#"{{"n":{n}}}"#)).unwrap()).unwrap();
    world.exit("meter");
}

fn numbers(world: &World, reader: &str) -> Vec<u32> {
    contents(world, reader).iter().map(|one| one[5..one.len() - 1].parse().unwrap()).collect()
}

fn gaps(world: &World, reader: &str) -> usize {
    notices(world, reader).iter().filter(|notice| notice.is_loss()).count()
}

#[test]
fn a_subscriber_that_starts_an_hour_fast_without_its_authority_skips_nothing() {
    let mut world = world();
    run_once(&mut world, 0);
    world.crash_authority();
    world.step_clock("bob", 3600);
    world.restart_member("bob");
    world.subscribe_from_now("bob");
    run_once(&mut world, 1);
    world.restart_authority();
    world.run_for(seconds(2));
    world.restart_member("bob");
    run_once(&mut world, 2);
    world.settle();
    assert_eq!((numbers(&world, "bob"), gaps(&world, "bob")), (vec![1, 2], 0));
}

#[test]
fn a_corrected_clock_at_the_authority_raises_an_alarm_and_costs_no_event() {
    let mut world = world();
    world.step_clock("authority", 3600);
    world.run_for(seconds(40));
    world.subscribe_from_now("bob");
    run_once(&mut world, 0);
    world.step_clock("authority", -3600);
    world.restart_member("bob");
    (1..3).for_each(|n| run_once(&mut world, n));
    world.run_for(seconds(40));
    assert_eq!((numbers(&world, "bob"), gaps(&world, "bob")), (vec![0, 1, 2], 0));
    assert!(world.state().alarms().any(|(_, alarm)| alarm.cause.to_string().contains("clock")));
}

#[test]
fn a_publisher_whose_clock_was_reset_is_delivered_with_a_notice() {
    let mut world = world();
    world.crash_authority();
    world.run_for(seconds(20));
    world.subscribe_from_now("bob");
    world.step_clock("meter", -10 * 365 * 86_400);
    run_once(&mut world, 0);
    world.settle();
    assert_eq!(numbers(&world, "bob"), [0]);
    assert!(matches!(notices(&world, "bob")[..], [Notice::Backdated { .. }]));
}

#[test]
fn a_running_publisher_takes_no_notice_of_its_own_clock_being_set() {
    let mut world = world();
    world.subscribe("bob", Position::from_start(), None);
    for (n, step) in [(0, 0), (1, 3600), (2, -7200)] {
        world.step_clock("meter", step);
        world.publish("meter", Event::json(format!(r#"{{"n":{n}}}"#)).unwrap()).unwrap();
        world.run_for(seconds(35));
    }
    assert_eq!((numbers(&world, "bob"), notices(&world, "bob").len()), (vec![0, 1, 2], 0));
}

#[test]
fn runs_that_a_relay_hides_are_missed_whether_or_not_a_later_one_follows() {
    for has_later_run in [true, false] {
        let mut world = world();
        world.subscribe("bob", Position::from_start(), None);
        run_once(&mut world, 0);
        world.settle();
        world.crash_authority();
        world.set_stopped("bob", true);
        world.drop_connections("bob");
        let restore = world.copy_disk();
        (1..20).for_each(|n| run_once(&mut world, n));
        world.crash_relay(false);
        restore();
        world.restart_relay();
        world.set_stopped("bob", false);
        if has_later_run {
            run_once(&mut world, 20);
        } else {
            world.restart_authority();
            world.restart_member("meter");
        }
        world.run_for(seconds(60));
        assert_eq!(numbers(&world, "bob").len(), 1 + usize::from(has_later_run));
        assert!(gaps(&world, "bob") > 0, "{has_later_run}");
    }
}

#[test]
fn a_run_that_was_never_acknowledged_leaves_no_gap() {
    let mut world = world();
    world.subscribe("bob", Position::from_start(), None);
    run_once(&mut world, 0);
    world.set_disk_full(true);
    assert_eq!(world.offer("meter", &Event::json("{}").unwrap(), seconds(1)), Ok(false));
    world.restart_member("meter");
    world.set_disk_full(false);
    run_once(&mut world, 1);
    world.run_for(seconds(60));
    assert_eq!((numbers(&world, "bob"), notices(&world, "bob").len()), (vec![0, 1], 0));
}

#[test]
fn a_revoked_publisher_tells_once_of_a_run_that_its_relay_hides() {
    let mut world = world();
    world.turn_relay_hostile(Attack::WithholdAll);
    world.subscribe("bob", Position::from_start(), None);
    world.crash_authority();
    run_once(&mut world, 0);
    world.revoke("meter");
    world.restart_authority();
    world.restart_member("meter");
    world.run_for(seconds(60));
    assert_eq!(gaps(&world, "bob"), 1);
    let (stream, listed) = runs(&world);
    let invented = ListedRun { run: RunId::from_bytes([7; 16]), serial: 9, ..listed[0] };
    let content = ReportContent::Runs(vec![invented]);
    world.observe(&Observation::StreamReport(StreamReport { reporter: listed[0].publisher.node, stream, content }));
    assert_eq!(runs(&world).1, listed);
}

fn runs(world: &World) -> (sealbus_model::StreamId, Vec<ListedRun>) {
    let bob = world.state().node_named(&"bob@sim".parse().unwrap()).unwrap().id;
    let access = world.state().snapshot(bob, world.now()).unwrap().config.streams.remove(0);
    (access.stream.id, access.read.unwrap().runs)
}

#[test]
fn a_new_reader_is_told_of_a_run_that_could_not_hear_of_its_grant() {
    let mut world = world();

    ["meter", "relay"].iter().for_each(|node| world.set_cut_off(node, true));
    world.grant("carol", Action::Subscribe, scope("", ""));
    world.run_for(seconds(5));
    run_once(&mut world, 0);
    ["meter", "relay"].iter().for_each(|node| world.set_cut_off(node, false));
    world.settle();
    run_once(&mut world, 1);
    world.subscribe("carol", Position::from_start(), None);
    world.run_for(seconds(40));
    assert_eq!((numbers(&world, "carol"), gaps(&world, "carol")), (vec![1], 1));
}

#[test]
fn a_position_and_a_snapshot_stop_growing_with_finished_runs() {
    let mut world = world();
    world.subscribe("bob", Position::from_start(), None);
    let mut sizes_after = |runs| {
        (0..runs).for_each(|n| run_once(&mut world, n));
        world.run_for(seconds(35));
        (world.position("bob").to_stored().len(), sealbus_proto::wire::encode(world.snapshot("bob")).len())
    };
    let (few, many) = (sizes_after(20), sizes_after(100));
    assert!(many.0 < few.0 + 64 && many.1 < few.1 + 64, "{few:?} {many:?}");
}

/// What the relay would offer a publisher now.
fn offer_to(world: &World, publisher: &str) -> PolicyOffer {
    let [relay, publisher] =
        ["relay", publisher].map(|name| world.state().node_named(&format!("{name}@sim").parse().unwrap()).unwrap().id);
    let snapshot = world.state().snapshot(relay, world.now()).unwrap();
    let assignment = &snapshot.config.carried[0];
    let mut log =
        StreamRelay::open(MemoryDisk::default(), sealbus_model::FixedBytes([0; 16]), assignment.stream.id).unwrap();
    log.update(assignment, &snapshot);
    log.offer_for(publisher, world.now()).unwrap()
}

fn begin(world: &World, snapshot: &Snapshot) -> PublisherRun {
    let keys = SigningContext::new(world.forger("bob", "meter").signing, None);
    let (meter, stream) =
        (world.state().node_named(&"meter@sim".parse().unwrap()).unwrap().id, snapshot.config.streams[0].stream.id);
    PublisherRun::begin(meter, keys, RunId::from_bytes([1; 16]), stream, (snapshot, None), world.now()).unwrap()
}

#[test]
fn a_policy_that_is_forged_stale_or_anothers_changes_nothing() {
    let mut world = world();
    world.grant("gauge", Action::Publish, scope("", ""));
    let (snapshot, stale) = (world.snapshot("meter").clone(), offer_to(&world, "meter"));
    world.rotate();
    let (real, relay) = (offer_to(&world, "meter"), snapshot.config.streams[0].paths[0].relay());
    let mut run = begin(&world, &snapshot);
    let (policy, sealed) = (run.report().policy, real.sealed.clone().unwrap());
    let altered = (0..sealed.len()).map(|index| {
        let mut bytes = sealed.to_vec();
        bytes[index] ^= 1;
        PolicyOffer { sealed: Some(bytes.into()), ..real.clone() }
    });
    let others = [
        offer_to(&world, "gauge"),
        PolicyOffer { head: stale.head.clone(), ..real.clone() },
        PolicyOffer { sealed: None, ..real.clone() },
    ];
    for forged in altered.chain(others) {
        assert_eq!(run.handle_offer(relay, forged, &snapshot, world.now()), Err(StalePolicy));
        assert!(run.report().policy == policy && !run.may_start(world.now()));
    }
    assert!(run.handle_offer(relay, real.clone(), &snapshot, world.now()).unwrap().is_some());
    for replayed in [stale, real.clone()] {
        assert_eq!(run.handle_offer(relay, replayed, &snapshot, world.now()), Ok(None));
        assert_eq!(run.report().policy, real.version);
    }
}

#[test]
fn a_relay_raises_a_runs_number_only_by_a_batch_that_its_publisher_signed() {
    let mut world = world();
    run_once(&mut world, 0);
    world.settle();
    let real = world.relayed().last().unwrap().clone();
    // The publisher may have left before the snapshot that lists its run came.
    let snapshot = world.state().snapshot(real.header().signer, world.now()).unwrap();
    let (mut header, chunk) = (*real.header(), *real.chunks().next().unwrap().header());
    header.link.as_mut().unwrap().serial = 1000;
    let own = world.forger("bob", "meter");
    let stranger = world.forger("bob", "bob");
    for (forger, expected) in [(stranger, 2), (own, 1001)] {
        let (mut run, relay) = (begin(&world, &snapshot), snapshot.config.streams[0].paths[0].relay());
        let offer = PolicyOffer { last_run: forger.forge(header, chunk), ..offer_to(&world, "meter") };
        run.handle_offer(relay, offer, &snapshot, world.now()).unwrap();
        run.start(&mut RunLedger::default(), world.now());
        assert_eq!(run.report().serial, expected);
    }
}

#[test]
fn only_a_genuine_head_that_the_authority_lacks_begins_a_recovery() {
    let (mut world, stranger) = (world(), World::new(2, &StreamOptions::default()));
    let (early, backup) = (world.state().head().clone().unwrap(), world.back_up_authority());
    world.revoke("bob");
    let (lost, node) = (world.state().head().clone().unwrap(), world.state().relays().next().unwrap().id);
    world.roll_back_authority(backup);
    let later = HeadRank { epoch: Time::MAX, number: u64::MAX };
    let mut spoilt = lost.sealed[0].to_vec();
    spoilt[20] ^= 1;
    let heads = [
        early.clone(),
        PolicyHead { rank: later, ..early },
        PolicyHead { rank: later, ..lost.clone() },
        PolicyHead { sealed: vec![spoilt.into()], ..lost.clone() },
        PolicyHead { sealed: Vec::new(), ..lost.clone() },
        PolicyHead { rank: lost.rank, ..stranger.state().head().clone().unwrap() },
    ];
    let revision = world.state().revision();
    heads.into_iter().for_each(|head| world.observe(&Observation::Head { node, head: Some(head) }));
    world.observe(&Observation::RecoveryCopy { node, sealed: lost.sealed[0].clone() });
    assert_eq!(world.state().revision(), revision);

    let shown = Observation::Head { node, head: Some(lost) };
    world.observe(&shown);
    assert!(world.state().is_recovering() && world.state().node_named(&"bob@sim".parse().unwrap()).is_none());
    world.confirm_recovery();
    let revision = world.state().revision();
    world.observe(&shown);
    assert_eq!(world.state().revision(), revision);
}

#[test]
fn a_node_refuses_a_snapshot_with_an_older_head() {
    let mut world = world();
    let old = world.snapshot("bob").clone();
    world.rotate();
    world.settle();
    let (mut uplink, _) = Uplink::open(0, world.snapshot("bob").head.clone());
    assert_eq!(uplink.handle(old.into(), None, world.now()).err(), Some(OlderHead));
}

#[test]
fn a_publisher_that_joined_after_the_backup_is_read_up_to_the_confirmation() {
    let mut world = world();
    let backup = world.back_up_authority();
    world.grant("late", Action::Publish, scope("", ""));
    world.settle();
    world.restore_authority(backup);
    for n in 0..2 {
        world.publish("late", Event::json(format!(r#"{{"n":{n}}}"#)).unwrap()).unwrap();
        world.run_for(seconds(20));
    }
    world.confirm_recovery();
    world.settle();
    world.subscribe("bob", Position::from_start(), None);
    world.run_for(seconds(5));
    assert_eq!((numbers(&world, "bob"), gaps(&world, "bob")), (vec![0, 1], 0));
}

#[test]
fn events_that_come_while_no_relay_is_up_are_sealed_under_the_policy_that_one_then_offers() {
    let mut world = World::new(1, &StreamOptions { rate: "10".parse().ok(), ..StreamOptions::default() });
    world.grant("meter", Action::Publish, scope("", ""));
    ["bob", "eve"].iter().for_each(|reader| world.grant(reader, Action::Subscribe, scope("", "")));
    world.settle();
    world.subscribe("bob", Position::from_start(), None);
    let (keys, event) = (world.view_keys("eve"), |n| Event::json(format!(r#"{{"n":{n}}}"#)).unwrap());
    world.publish("meter", event(0)).unwrap();
    world.settle();
    world.set_cut_off("meter", true);
    world.cut("meter", "relay");
    world.revoke("eve");
    for n in 1..5 {
        world.settle();
        world.publish("meter", event(n)).unwrap();
    }
    world.end_run("meter");
    world.settle();
    world.mend_cuts();
    world.run_for(seconds(3));
    assert_eq!((numbers(&world, "bob"), world.chunks_opened(&keys, world.relayed())), (vec![0, 1, 2, 3, 4], 1));
}

#[test]
fn in_a_recovery_a_publisher_that_has_missed_a_revocation_begins_no_run() {
    let mut world = world();
    world.grant("gauge", Action::Publish, scope("", ""));
    world.settle();
    let backup = world.back_up_authority();
    world.set_cut_off("relay", true);
    world.revoke("bob");
    world.settle();
    world.roll_back_authority(backup);
    world.settle();
    let event = Event::json("{}").unwrap();
    assert_eq!(["meter", "gauge"].map(|publisher| world.offer(publisher, &event, seconds(2))), [Ok(false), Ok(true)]);
    world.crash_authority();
    world.restart_member("meter");
    assert_eq!(world.offer("meter", &event, seconds(5)), Ok(false));
    world.restart_authority();
    world.confirm_recovery();
    assert_eq!(world.offer("meter", &event, seconds(5)), Ok(true));
}

/// Returns the showing of the head that the restore loses.
fn recover_and_replace_root(world: &mut World, backup: Backup) -> Observation {
    let (head, node) = (world.state().head().clone(), world.state().relays().next().unwrap().id);
    world.restore_authority(backup);
    world.confirm_recovery();
    world.change(|draft, _| {
        draft.rotate_root(None, seconds(0));
        Ok(())
    });
    Observation::Head { node, head }
}

#[test]
fn a_late_head_still_revokes_after_the_root_is_replaced_and_in_the_end_only_raises_an_alarm() {
    for (days, is_revoked) in [(0, true), (31, false)] {
        let mut world = world();
        let backup = world.back_up_authority();
        world.revoke("bob");
        let late_head = recover_and_replace_root(&mut world, backup);
        world.step_clock("authority", days * 86_400);
        world.change(|draft, _| {
            draft.upkeep();
            Ok(())
        });
        world.observe(&late_head);
        assert_eq!(world.state().node_named(&"bob@sim".parse().unwrap()).is_none(), is_revoked);
        let has_alarm =
            world.state().alarms().any(|(_, alarm)| alarm.cause.to_string().contains("revocations for: bob"));
        assert!(has_alarm != is_revoked && !world.state().is_recovering());
    }
}

#[test]
fn a_late_head_still_bans_after_the_root_is_replaced_and_a_replay_does_not() {
    let mut world = world();
    let backup = world.back_up_authority();
    let module = "deadband";
    let ban = |world: &mut World, is_banned| world.change(|draft, _| draft.set_banned(module, is_banned).map(drop));
    let is_banned = |world: &World| world.state().is_banned(&ModuleId::BuiltIn(module.into()));
    ban(&mut world, true);
    let late_head = recover_and_replace_root(&mut world, backup);
    for is_first in [true, false] {
        ban(&mut world, false);
        world.observe(&late_head);
        assert_eq!(is_banned(&world), is_first);
    }
}

#[test]
fn certificates_from_a_faster_server_are_replaced_unless_it_would_replace_them_again() {
    let world = world();
    let entries = |days: u64, has_jumped: bool| {
        let mut entropy = SystemEntropy;
        let mut draft = Draft::new(world.state(), world.now() - seconds(days * 86_400), &mut entropy);
        has_jumped.then(|| draft.observe(&Observation::ClockJumped { is_forward: false }));
        draft.upkeep();
        draft.finish().map_or(0, |commit| commit.entries.len())
    };
    assert_eq!(entries(30, false), 0);
    assert!(entries(30, true) >= 3 && entries(1, false) >= 3, "one for each certificate");
}

#[test]
fn held_events_that_a_new_policy_refuses_are_lost_and_not_sealed_under_the_old_one() {
    let mut world = world();
    let (old, relay, now) = (world.snapshot("meter").clone(), world.state().relays().next().unwrap().id, world.now());
    let mut run = begin(&world, &old);
    run.start(&mut RunLedger::default(), now);
    run.handle_disconnected(relay, now);
    (0..3).for_each(|n| run.publish(Event::json(format!(r#"{{"n":{n}}}"#)).unwrap(), now).unwrap());
    world.revoke("bob");
    world.restart_member("meter");
    world.settle();
    let mut new = world.snapshot("meter").clone();
    new.config.streams[0].publish.as_mut().unwrap().allowed = View::new(vec![scope("n <> 1", "")]);
    run.update(&new, now);
    run.handle_connected(relay);
    run.end(now);
    let batches: Vec<_> =
        std::iter::from_fn(|| run.poll_send(relay, now)).map(|one| Batch::decode(one).unwrap()).collect();
    let events_under = |snapshot: &Snapshot| -> u32 {
        let sealed = batches.iter().filter(|batch| batch.header().policy == snapshot.config.streams[0].stream.policy);
        sealed.flat_map(Batch::chunks).filter(|chunk| !chunk.is_lost()).map(|chunk| chunk.header().count).sum()
    };
    assert_eq!((events_under(&old), events_under(&new)), (0, 2));
    assert_eq!(batches.iter().flat_map(Batch::chunks).filter(|chunk| chunk.is_lost()).count(), 1);
    assert_eq!((run.first_loss(), run.refusal()), (Some(1), Some(&PublishError::OutsideGrant)));
}

#[test]
fn a_relay_that_starts_again_after_the_authoritys_clock_went_back_gives_a_whole_cutoff() {
    let mut world = world();
    world.crash_authority();
    world.step_clock("authority", -30);
    run_once(&mut world, 0);
    world.revoke("meter");
    world.crash_relay(false);
    world.run_for(seconds(60));
    world.restart_authority();
    world.restart_relay();
    world.run_for(seconds(3));
    world.subscribe("bob", Position::from_start(), None);
    world.run_for(seconds(3));
    assert_eq!(numbers(&world, "bob"), [0]);
}
