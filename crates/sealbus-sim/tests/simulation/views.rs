//! Streams without partitions that have very many views.

use sealbus_authority::{Draft, GrantRequest, MAX_VIEWS, PolicyError, StreamOptions};
use sealbus_crypto::batch::BatchKind;
use sealbus_model::{Action, Event, Principal, StreamName};
use sealbus_proto::subscribe::{Notice, Position};
use sealbus_sim::{Attack, BrokerWorld, World, scope};

use crate::{contents, notices, seconds};

/// Gives a role of its own the view `n = number`.
fn add_view(draft: &mut Draft<'_>, stream: &StreamName, number: usize) -> Result<(), PolicyError> {
    let who = Principal::parse_in(&format!("role:r{number}"), stream.domain()).unwrap();
    let (scope, (until, history, pin, replace)) = (scope(&format!("n = {number}"), ""), Default::default());
    let stream = stream.clone();
    draft.grant(GrantRequest { who, action: Action::Subscribe, stream, scope, until, history, pin, replace }).map(drop)
}

fn publish(world: &mut World, number: usize) {
    world.publish("meter", Event::json(format!(r#"{{"n":{number}}}"#)).unwrap()).unwrap();
}

#[test]
fn a_stream_serves_all_the_views_that_it_takes_and_refuses_one_more() {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, scope("", ""));
    world.add_member("last", &[&format!("r{}", MAX_VIEWS - 1)]);
    world.change(|draft, stream| {
        (1..MAX_VIEWS).try_for_each(|number| add_view(draft, stream, number))?;
        assert_eq!(
            add_view(&mut draft.fork(&mut sealbus_crypto::SystemEntropy), stream, 0),
            Err(PolicyError::TooManyViews(stream.clone()))
        );
        Ok(())
    });
    world.settle();
    world.subscribe("last", Position::from_start(), None);
    [1, MAX_VIEWS - 1, 2].into_iter().for_each(|number| publish(&mut world, number));
    world.end_run("meter");
    world.settle();
    assert_eq!((contents(&world, "last"), notices(&world, "last")), (vec![r#"{"n":4095}"#.to_owned()], Vec::new()));
}

#[test]
fn a_broker_has_no_limit_on_views() {
    let world = BrokerWorld::new(1, &StreamOptions::default());
    let (stream, mut entropy) = (world.state().streams().next().unwrap(), sealbus_crypto::SystemEntropy);
    let mut draft = Draft::new(world.state(), world.now(), &mut entropy);
    (0..2 * MAX_VIEWS + 1).try_for_each(|number| add_view(&mut draft, &stream.name, number)).unwrap();
    assert_eq!(draft.finish().unwrap().state.stream(stream.id).unwrap().live_views().count(), 2 * MAX_VIEWS + 2);
}

#[test]
fn heartbeats_stay_small_and_still_expose_a_lost_tail() {
    let mut world = World::new(1, &StreamOptions::default());
    world.grant("meter", Action::Publish, scope("", ""));
    world.add_member("reader", &["r7"]);
    world.change(|draft, stream| (0..200).try_for_each(|number| add_view(draft, stream, number)));
    world.settle();
    world.subscribe("reader", Position::from_start(), None);
    publish(&mut world, 7);
    world.run_for(seconds(30));
    let heartbeats = world.relayed().iter().filter(|batch| batch.header().kind == BatchKind::Heartbeat).skip(1);
    let sizes = Vec::from_iter(heartbeats.map(|batch| batch.encoded().len()));
    assert!(sizes.len() >= 4 && sizes.iter().all(|size| *size < 400), "{sizes:?}");

    // A relay that restarts has no table, and asks for it.
    world.crash_relay(false);
    world.restart_relay();
    world.run_for(seconds(40));
    assert_eq!((contents(&world, "reader").len(), notices(&world, "reader")), (1, Vec::new()));

    let passed = |batch: &sealbus_crypto::batch::Batch| {
        (batch.header().kind != BatchKind::Events).then(|| batch.encoded().clone())
    };
    world.turn_relay_hostile(Attack::Edit(Box::new(passed)));
    publish(&mut world, 7);
    world.run_for(seconds(12));
    assert!(matches!(notices(&world, "reader")[..], [Notice::Gap { missing: Some(_), .. }]));
}
