//! Two routes that are fed frame by frame, for timings that the simulated network would seldom bring about.

use sealbus_crypto::batch::{Batch, BatchKind};
use sealbus_model::{FixedBytes, NodeId, Time};
use sealbus_proto::subscribe::{PollResult, RouteAction, RouteId, Selection, SubscriberState};
use sealbus_proto::wire::data::{Bookmark, RelayFrame, Signal};
use sealbus_proto::wire::routing::Route;

use super::*;

/// A subscriber with two routes, to which the test hands each frame.
struct TwoRouteSubscriber {
    machine: SubscriberState,
    now: Time,
    events: usize,
    gaps: usize,
}

impl TwoRouteSubscriber {
    fn new(world: &World) -> Self {
        Self::with(world, Selection::default())
    }

    fn with(world: &World, selection: Selection) -> Self {
        let (snapshot, now) = (world.snapshot("full"), world.now());
        let (access, home) = (&snapshot.config.streams[0], world.state().domain().clone());
        let position = Position::from_start();
        let mut machine =
            SubscriberState::begin(home, access.stream.id, snapshot, position, selection, None, now).unwrap();
        let (direct, other) = (access.plans[0].routes[0].clone(), NodeId::from_bytes([1; 16]));
        machine
            .set_routes(&[direct.clone(), Route { upstream: vec![(other, "other@sim".parse().unwrap())], ..direct }]);
        let mut reader = Self { machine, now, events: 0, gaps: 0 };
        let start = Bookmark { log: FixedBytes([0; 16]), offset: 0 };
        (0..2).for_each(|route_id| reader.signal(route_id, Signal::Subscribed { start, from: 0, has_earlier: false }));
        while reader.machine.poll_route_action().is_some() {}
        reader
    }

    fn signal(&mut self, route_id: RouteId, signal: Signal) {
        self.machine.handle(route_id, RelayFrame::Signal(signal), self.now);
        self.work_for(0);
    }

    fn deliver(&mut self, route_id: RouteId, batch: &Batch) {
        self.machine.handle(route_id, RelayFrame::Batch { resume: 0, end: 0, batch: batch.pruned(|_| true) }, self.now);
        self.work_for(0);
    }

    /// Lets seconds pass in which no frame is ready.
    fn wait(&mut self, time: u64) {
        for _ in 0..4 * time {
            (0..2).for_each(|route_id| self.machine.handle_drained(route_id));
            self.now = self.now + Duration::from_millis(250);
            self.work_for(0);
        }
    }

    /// Lets seconds pass in which the application reads nothing, and then takes what is to be delivered.
    fn work_for(&mut self, time: u64) {
        self.now = self.now + seconds(time);
        self.machine.handle_tick(self.now);
        while let PollResult::Delivery(delivery) = self.machine.poll() {
            self.events += usize::from(matches!(delivery, Delivery::Event(_)));
            self.gaps += usize::from(matches!(delivery, Delivery::Notice(Notice::Gap { .. })));
        }
    }
}

/// Publishes twenty events from one publisher and then three from the other, each in a batch of its own.
fn two_runs() -> World {
    let mut world = populated(1, &StreamOptions::default());
    for publisher in ["meter"; 20].into_iter().chain(["gauge"; 3]) {
        let event = reading(&mut world);
        world.publish(publisher, event).unwrap();
        world.run_for(Duration::from_millis(50));
    }
    world
}

#[test]
fn a_slow_route_is_waited_for_while_it_brings_earlier_events_of_another_run() {
    let world = two_runs();
    let (mut reader, (last, earlier)) = (TwoRouteSubscriber::new(&world), world.relayed().split_last().unwrap());
    reader.deliver(0, last);
    for batch in earlier {
        reader.wait(10);
        reader.deliver(1, batch);
    }
    assert_eq!((reader.events, reader.gaps), (23, 0));
}

#[test]
fn a_route_that_is_far_behind_is_told_to_skip_to_what_is_missing() {
    let world = two_runs();
    let (mut reader, all) = (TwoRouteSubscriber::new(&world), world.relayed());
    all[..all.len() - 2].iter().chain(all.last()).for_each(|batch| reader.deliver(0, batch));
    for batch in &all[..5] {
        reader.wait(1);
        reader.deliver(1, batch);
    }
    let orders: Vec<RouteAction> = std::iter::from_fn(|| reader.machine.poll_route_action()).collect();
    let is_told = matches!(&orders[..], [RouteAction::Close { id: 1 }, RouteAction::Open { id: 1, start, .. }] if start.have.len() == 2);
    assert!(is_told, "{orders:?}");
    reader.deliver(1, &all[all.len() - 2]);
    assert_eq!((reader.events, reader.gaps), (23, 0));
}

#[test]
fn an_origin_with_an_empty_log_does_not_hide_that_anothers_has_expired() {
    let mut reader = TwoRouteSubscriber::new(&two_runs());
    reader.signal(1, Signal::CaughtUp);
    reader.signal(0, Signal::Expired);
    reader.wait(2);
    reader.signal(1, Signal::Idle { resume: Some(0) });
    reader.wait(1);
    assert_eq!(reader.gaps, 1);
}

#[test]
fn a_slow_application_gets_what_is_queued_on_another_route() {
    let world = two_runs();
    let [earlier @ .., missing, last] = world.relayed() else { panic!("there are many batches") };
    for pauses in [&[60][..], &[1; 5]] {
        let mut reader = TwoRouteSubscriber::new(&world);
        (0..2).for_each(|route_id| reader.signal(route_id, Signal::CaughtUp));
        reader.deliver(0, last);
        earlier.iter().for_each(|batch| reader.deliver(1, batch));
        for pause in pauses {
            reader.work_for(*pause);
            reader.signal(1, Signal::Idle { resume: Some(0) });
        }
        reader.deliver(1, missing);
        assert_eq!((reader.events, reader.gaps), (23, 0), "{pauses:?}");
    }
}

#[test]
fn an_application_that_seldom_reads_still_gets_its_gap() {
    let world = two_runs();
    let mut reader = TwoRouteSubscriber::new(&world);
    reader.deliver(0, world.relayed().last().unwrap());
    (0..30).for_each(|_| reader.work_for(60));
    assert_eq!((reader.events, reader.gaps), (1, 1));
}

#[test]
fn a_slow_application_that_stops_at_the_end_gets_what_only_the_later_route_has() {
    let world = two_runs();
    let mut reader = TwoRouteSubscriber::with(&world, Selection { stops_at_end: true, ..Selection::default() });
    let (last, earlier) = world.relayed().split_last().unwrap();
    earlier.iter().for_each(|batch| reader.deliver(0, batch));
    reader.signal(0, Signal::CaughtUp);
    reader.work_for(60);
    reader.deliver(1, last);
    assert_eq!((reader.events, reader.gaps), (23, 0));
}

#[test]
fn routes_that_fall_silent_in_turn_cannot_put_off_the_gap_for_a_run() {
    let mut world = populated(1, &StreamOptions::default());
    for _ in 0..3 {
        publish_bursts(&mut world, &["meter"], 1);
        world.exit("meter");
        world.settle();
    }
    let mut reader = TwoRouteSubscriber::new(&world);
    (0..2).for_each(|route_id| reader.signal(route_id, Signal::CaughtUp));
    let runs = Vec::from_iter(world.relayed().iter().filter(|batch| batch.header().kind == BatchKind::End));
    let hidden = runs[runs.len() - 2].header().run;
    world.relayed().iter().filter(|batch| batch.header().run != hidden).for_each(|batch| reader.deliver(0, batch));
    for turn in 0..8 {
        reader.wait(4);
        reader.signal(turn % 2, Signal::Idle { resume: Some(0) });
    }
    assert_eq!(reader.gaps, 1);
}
