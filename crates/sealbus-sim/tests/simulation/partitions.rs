//! Partitioned streams: what a tenant holds and is sent, and relays that lie to it.

use sealbus_authority::{PolicyError, StreamOptions};
use sealbus_crypto::batch::{Audience, Batch, BatchKind, Keep};
use sealbus_model::{Action, Event, Filter, Principal};
use sealbus_proto::publish::PublishError;
use sealbus_proto::subscribe::{Notice, Position, SILENCE, Selection};
use sealbus_proto::wire;
use sealbus_sim::{Attack, World, scope};

use crate::{contents, notices, seconds};

const TENANTS: [&str; 3] = ["acme", "globex", "initech"];

fn options(fields: &str) -> StreamOptions {
    StreamOptions { partition_by: Some(Some(fields.parse().unwrap())), ..StreamOptions::default() }
}

/// A stream by customer and device, which `hub` may publish, and of which each tenant reads its own.
fn tenancy(seed: u64) -> World {
    let mut world = World::new(seed, &options("customer,device"));
    world.grant("hub", Action::Publish, scope("", ""));
    world.grant_role("tenant", Action::Subscribe, scope("customer = $member", ""));
    TENANTS.iter().for_each(|tenant| world.add_member(tenant, &["tenant"]));
    world.settle();
    world
}

fn text(customer: &str, device: u32, n: u32) -> String {
    format!(r#"{{"customer":"{customer}","device":{device},"n":{n}}}"#)
}

fn publish(world: &mut World, member: &str, customer: &str, device: u32, n: u32) {
    world.publish(member, Event::json(text(customer, device, n)).unwrap()).unwrap();
}

/// Publishes one event for each tenant, and for so many others that relays must fill in the heartbeats.
fn publish_round(world: &mut World, n: u32) {
    (0..40).for_each(|other| publish(world, "hub", &format!("other{other}"), 0, n));
    TENANTS.iter().for_each(|tenant| publish(world, "hub", tenant, 1, n));
    world.settle();
}

fn erase(world: &mut World, filter: &str) {
    world.change(|draft, stream| draft.erase(stream, &filter.parse().unwrap()).map(drop));
}

fn has_words(bytes: &[u8], words: &str) -> bool {
    bytes.windows(words.len()).any(|window| window == words.as_bytes())
}

/// What a lying relay does to the batches that have no events, and would give it away.
#[derive(Debug, Clone, Copy)]
enum Cover {
    PassesThem,
    WithholdsThem,
    StripsTheirProofs,
    HidesTheirStates,
    RepeatsTheFirst,
}

const COVERS: [Cover; 5] = [
    Cover::PassesThem,
    Cover::WithholdsThem,
    Cover::StripsTheirProofs,
    Cover::HidesTheirStates,
    Cover::RepeatsTheFirst,
];

/// A relay that sends a tenant only its first few batches of events.
fn withholding_after(mut passed: usize, cover: Cover) -> Attack {
    let (mut first, mut has_lied) = (None, passed == 0);
    Attack::Edit(Box::new(move |batch: &Batch| {
        let real = batch.encoded().clone();
        if batch.header().kind == BatchKind::Events {
            has_lied |= passed == 0;
            passed = passed.saturating_sub(1);
            return (!has_lied).then_some(real);
        }
        let outlines = Vec::from_iter(batch.numbered_lanes().map(|(number, _)| (number, Keep::Header)));
        match (cover, first.get_or_insert(real.clone())) {
            _ if !has_lied => Some(real),
            (Cover::PassesThem, _) => Some(real),
            (Cover::WithholdsThem, _) => None,
            (Cover::StripsTheirProofs, _) => Some(batch.reduced(|_| Keep::All)),
            (Cover::HidesTheirStates, _) => Some(batch.select(&outlines, &Audience::default())),
            (Cover::RepeatsTheFirst, first) => Some(first.clone()),
        }
    }))
}

/// Has `acme` read three rounds, live or afterwards, of a run that then ends or idles. Returns what it got.
fn read_rounds(attack: Option<Attack>, (is_live, ends, from_last): (bool, bool, bool)) -> (Vec<String>, Vec<Notice>) {
    let mut world = tenancy(1);
    let start = if from_last { Position::from_last(world.now()) } else { Position::from_start() };
    attack.into_iter().for_each(|attack| world.turn_relay_hostile(attack));
    is_live.then(|| world.subscribe("acme", start.clone(), None));
    for n in 0..3 {
        publish_round(&mut world, n);
        world.run_for(seconds(12));
    }
    ends.then(|| world.exit("hub"));
    (!is_live).then(|| world.subscribe("acme", start, None));
    world.run_for(2 * SILENCE + seconds(25));
    (contents(&world, "acme"), notices(&world, "acme").into_iter().cloned().collect())
}

/// Checks that an honest relay causes no notice, and that one which passes only some events always does.
fn assert_caught(passed: usize, from_last: bool) {
    for (is_live, ends) in [(true, true), (true, false), (false, true), (false, false)] {
        if from_last && is_live {
            continue;
        }
        let (case, all) = ((is_live, ends, from_last), Vec::from_iter((0..3).map(|n| text("acme", 1, n))));
        assert_eq!(read_rounds(None, case), (all[if from_last { 2 } else { 0 }..].to_vec(), Vec::new()), "{case:?}");
        for cover in COVERS {
            let (got, notices) = read_rounds(Some(withholding_after(passed, cover)), case);
            assert_eq!(got, all[if from_last { passed - 1 } else { 0 }..passed], "{case:?}, {cover:?}");
            let is_alarm = |notice: &Notice| matches!(notice, Notice::Gap { .. } | Notice::PublisherSilent { .. });
            assert!(notices.iter().any(is_alarm), "{case:?}, {cover:?}: {notices:?}");
        }
    }
}

#[test]
fn a_relay_that_drops_a_tenants_last_event_is_caught() {
    assert_caught(2, false);
}

#[test]
fn a_relay_that_hides_a_tenants_whole_partition_is_caught() {
    assert_caught(0, false);
}

#[test]
fn a_relay_that_serves_an_old_last_value_is_caught() {
    assert_caught(2, true);
}

#[test]
fn a_relay_that_claims_an_erasure_is_caught() {
    for case in [(true, false, false), (false, true, false), (false, true, true)] {
        let claim = |batch: &Batch| Some(batch.erased(|_| true).unwrap_or(batch.clone()).encoded().clone());
        let (got, notices) = read_rounds(Some(Attack::Edit(Box::new(claim))), case);
        assert_eq!(got, [""; 0]);
        assert!(
            !notices.is_empty() && notices.iter().all(|one| matches!(one, Notice::Gap { .. })),
            "{case:?}: {notices:?}"
        );
    }
}

#[test]
fn a_device_holds_no_key_or_name_of_another_and_is_sent_only_its_own() {
    let mut world = World::new(1, &options("device"));
    world.grant("hub", Action::Publish, scope("", ""));
    [Action::Publish, Action::Subscribe]
        .into_iter()
        .for_each(|action| world.grant_role("device", action, scope("device = $member", "")));
    let devices = ["kettle", "toaster", "freezer"];
    devices.iter().for_each(|device| world.add_member(device, &["device"]));
    world.settle();
    let sent = std::rc::Rc::new(std::cell::RefCell::new(Vec::new()));
    let record = sent.clone();
    world.turn_relay_hostile(Attack::Edit(Box::new(move |batch| {
        record.borrow_mut().push(batch.clone());
        Some(batch.encoded().clone())
    })));
    world.subscribe("kettle", Position::from_start(), None);
    let event = |device: &str, from: &str| format!(r#"{{"device":"{device}","from":"{from}"}}"#);
    for (device, from) in devices.into_iter().flat_map(|device| [(device, device), (device, "hub")]) {
        world.publish(from, Event::json(event(device, from)).unwrap()).unwrap();
        world.settle();
    }
    let refused = world.publish("kettle", Event::json(event("toaster", "kettle")).unwrap());
    assert_eq!(refused, Err(PublishError::OutsideGrant));
    world.run_for(seconds(30));

    let own = [event("kettle", "kettle"), event("kettle", "hub")];
    assert_eq!((contents(&world, "kettle"), notices(&world, "kettle")), (own.to_vec(), Vec::new()));
    let opened = world.events_opened_by("kettle");
    assert!(opened.len() == 2 && opened.iter().all(|event| has_words(event.content(), r#""device":"kettle""#)));
    let snapshot = wire::encode(world.snapshot("kettle"));
    assert!(has_words(&snapshot, "kettle") && !has_words(&snapshot, "toaster") && !has_words(&snapshot, "freezer"));
    let (sent, others) = (sent.borrow(), ["toaster", "freezer"].map(|name| world.record_of(name).unwrap().id));
    assert!(sent.iter().all(|batch| !others.contains(&batch.header().signer)));
    assert_eq!(sent.iter().flat_map(Batch::chunks).filter(|chunk| chunk.header().count > 0).count(), 2);
}

#[test]
fn a_tenant_that_joins_or_leaves_changes_only_its_own_key_and_tells_no_other_tenant() {
    let mut world = tenancy(1);
    world.grant("meter", Action::Publish, scope("customer = 'acme'", ""));
    world.subscribe("acme", Position::from_start(), None);
    publish(&mut world, "meter", "acme", 0, 0);
    let round = |world: &mut World, n| {
        world.settle();
        ["acme", "newco"].into_iter().for_each(|customer| publish(world, "hub", customer, 1, n));
        world.settle();
    };
    round(&mut world, 1);
    let pushes = ["acme", "meter"].map(|member| world.pushes_to(member));
    world.add_member("newco", &["tenant"]);
    round(&mut world, 2);
    world.revoke("newco");
    round(&mut world, 3);

    assert_eq!(["acme", "meter"].map(|member| world.pushes_to(member)), pushes);
    let opened = world.events_opened_by("newco");
    assert_eq!(Vec::from_iter(opened.iter().map(|event| event.content().to_vec())), [text("newco", 1, 2).into_bytes()]);
    assert_eq!((contents(&world, "acme").len(), notices(&world, "acme")), (4, Vec::new()));
}

#[test]
fn a_new_tenant_with_history_gets_its_own_past_and_no_other() {
    let mut world = tenancy(1);
    (0..2).for_each(|n| publish_round(&mut world, n));
    world.grant_with("late", Action::Subscribe, scope("customer = 'globex'", ""), |grant| grant.history = true);
    world.settle();
    world.subscribe("late", Position::from_start(), None);
    publish_round(&mut world, 2);
    assert_eq!(
        (contents(&world, "late"), notices(&world, "late")),
        ((0..3).map(|n| text("globex", 1, n)).collect(), vec![])
    );
    assert_eq!(world.events_opened_by("late").len(), 3);
}

#[test]
fn last_values_come_once_for_each_partition_and_then_what_is_new() {
    let mut world = tenancy(1);
    let start = Position::from_last(world.now());
    [(1, 0), (2, 1), (1, 2), (3, 3), (2, 4)]
        .into_iter()
        .for_each(|(device, n)| publish(&mut world, "hub", "acme", device, n));
    world.exit("hub");
    publish(&mut world, "hub", "acme", 3, 5);
    world.settle();
    world.subscribe_with("acme", start, Selection::default(), 1);
    world.settle();
    [6, 7].into_iter().for_each(|n| publish(&mut world, "hub", "acme", 1, n));
    world.settle();
    let expected = [(1, 2), (2, 4), (3, 5), (1, 6), (1, 7)].map(|(device, n)| text("acme", device, n));
    assert_eq!((contents(&world, "acme"), notices(&world, "acme")), (expected.to_vec(), Vec::new()));
}

#[test]
fn an_erasure_reaches_a_relay_that_was_down_and_outlasts_a_restore() {
    let mut world = tenancy(1);
    let mut study = scope("", "customer,device,n");
    study.pseudonyms = Some(sealbus_model::Pseudonyms {
        grant: 0,
        fields: "customer".parse().unwrap(),
        shows_publisher: false,
        are_required: true,
    });
    world.grant("study", Action::Subscribe, study);
    world.grant("owner", Action::Subscribe, scope("", ""));
    world.settle();
    world.subscribe("study", Position::from_start(), None);
    (0..2).for_each(|n| publish_round(&mut world, n));
    let (backup, put_back_disk) = (world.back_up_authority(), world.copy_disk());
    let held = |world: &World| {
        let events = ["owner", "study"].map(|member| world.events_on_disks(member));
        (events[0].iter().filter(|event| has_words(event.content(), "globex")).count(), events[1].len())
    };
    assert_eq!(held(&world), (2, 86));

    world.crash_relay(false);
    erase(&mut world, "customer = 'globex'");
    world.settle();
    assert_eq!(world.publish("hub", Event::json(text("globex", 2, 9)).unwrap()), Err(PublishError::Erased));
    world.restart_relay();
    world.run_for(seconds(5));
    assert_eq!(held(&world), (0, 84));

    world.restore_authority(backup);
    world.run_for(seconds(5));
    world.confirm_recovery();
    world.crash_relay(false);
    put_back_disk();
    world.restart_relay();
    world.run_for(seconds(5));
    assert_eq!(held(&world), (0, 84));

    ["owner", "globex", "acme"].into_iter().for_each(|reader| world.subscribe(reader, Position::from_start(), None));
    world.run_for(SILENCE + seconds(25));
    let erased = |reader| match &notices(&world, reader)[..] {
        [Notice::Erased { values, .. }, ..] if notices(&world, reader).iter().all(|one| !one.is_loss()) => {
            values.clone()
        }
        other => panic!("{reader}: {other:?}"),
    };
    assert_eq!([erased("owner"), erased("globex")], [0; 2].map(|_| vec![("customer".to_owned(), "globex".to_owned())]));
    let pseudonym = erased("study").remove(0).1;
    assert!(
        pseudonym != "globex" && contents(&world, "study").iter().filter(|one| one.contains(&pseudonym)).count() == 2
    );
    assert_eq!(["owner", "globex", "acme"].map(|reader| contents(&world, reader).len()), [84, 0, 2]);
    assert!(notices(&world, "acme").is_empty());
}

#[test]
fn a_copy_that_was_away_erases_on_anothers_word_while_the_authority_is_down() {
    let mut world = tenancy(1);
    world.add_relay("second");
    world.link("second", "relay");
    world.grant("owner", Action::Subscribe, scope("", ""));
    world.settle();
    world.change(|draft, stream| {
        draft.set_stream(stream, &StreamOptions { copies: Some(2), ..Default::default() }).map(drop)
    });
    world.run_for(seconds(3));
    publish_round(&mut world, 0);
    world.run_for(seconds(3));
    world.crash_relay_named("second", false);
    erase(&mut world, "customer = 'globex'");
    world.run_for(seconds(3));
    assert_eq!(world.events_on_disks("owner").len(), 43);

    world.crash_authority();
    world.restart_relay();
    world.run_for(seconds(10));
    assert_eq!(world.events_on_disks("owner").len(), 42);
}

#[test]
fn a_restore_that_may_lack_erasures_raises_an_alarm() {
    for (count, is_alarming) in [(255, false), (300, true)] {
        let mut world = tenancy(1);
        let backup = world.back_up_authority();
        erase(
            &mut world,
            &format!("customer IN ({})", Vec::from_iter((0..count).map(|n| format!("'c{n}'"))).join(", ")),
        );
        world.settle();
        world.restore_authority(backup);
        world.run_for(seconds(5));
        let alarms = format!("{:?}", Vec::from_iter(world.state().alarms().map(|(_, alarm)| alarm)));
        assert_eq!(alarms.contains("256 or more prefixes"), is_alarming, "{alarms}");
    }
}

#[test]
fn a_stream_takes_only_so_many_wide_publishers() {
    let mut world = tenancy(1);
    world.grant_role("own", Action::Publish, scope("customer = $member AND device = 1", ""));
    (0..70).for_each(|number| world.add_member(&format!("p{number}"), &["own"]));
    world.change(|draft, stream| {
        let grant = |number: usize| {
            let (who, stream) = (Principal::parse_in(&format!("p{number}"), stream.domain()).unwrap(), stream.clone());
            let (scope, (until, history, pin, replace)) = (scope("", ""), Default::default());
            sealbus_authority::GrantRequest {
                who,
                action: Action::Publish,
                stream,
                scope,
                until,
                history,
                pin,
                replace,
            }
        };
        assert!((0..63).all(|number| draft.grant(grant(number)).is_ok()));
        assert_eq!(draft.grant(grant(63)), Err(PolicyError::TooManyWidePublishers(stream.clone())));
        let filter: Filter = "device = 1".parse().unwrap();
        assert!(matches!(draft.erase(stream, &filter), Err(PolicyError::NotAPrefix(_))));
        Ok(())
    });
}
