//! The conformance suite, and the filter model, in all three simulated modes.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_authority::StreamOptions;
use sealbus_model::{Action, Event};
use sealbus_proto::subscribe::{Delivery, Position};
use sealbus_proto::wire::mesh::Strategy;
use sealbus_sim::conformance::{self, Deployment, Index, Setting};
use sealbus_sim::mesh::{Mesh, ProcessId};
use sealbus_sim::{BrokerWorld, World, scope};

use crate::{seconds, seeds};

const WITH_AND_WITHOUT_A_LOG: [&[&str]; 2] = [&[], &["--retain", "0"]];

/// A simulated stream in relay mode, as a deployment for the conformance suite.
struct Relayed(World);

impl Deployment for Relayed {
    fn grant(&mut self, reader: &str, filter: &str, fields: &str, replace: bool) {
        self.0.grant_with(reader, Action::Subscribe, scope(filter, fields), |grant| grant.replace = replace);
        self.0.settle();
    }

    fn subscribe(&mut self, reader: &str, filter: &str) {
        self.0.subscribe(reader, Position::from_now(self.0.now()), scope(filter, "").filter);
        self.0.settle();
    }

    fn publish(&mut self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.0.publish("source", event).unwrap());
        self.0.settle();
    }

    fn received(&mut self, reader: &str, _: usize) -> Vec<Event> {
        only_events(reader, self.0.deliveries(reader))
    }
}

/// A simulated stream in broker mode, as a deployment for the conformance suite.
struct Brokered {
    world: BrokerWorld,
    /// The index of each reader's connection.
    connections: BTreeMap<String, usize>,
}

impl Deployment for Brokered {
    fn grant(&mut self, reader: &str, filter: &str, fields: &str, replace: bool) {
        let member = format!("{reader}@sim");
        if self.world.state().node_named(&member.parse().unwrap()).is_none() {
            self.world.add_member(&member, &[]);
        }
        self.world.grant(reader, Action::Subscribe, scope(filter, fields), replace);
    }

    fn subscribe(&mut self, reader: &str, filter: &str) {
        let connection = self.world.subscribe(&format!("{reader}@sim"), Position::from_now(self.world.now()), filter);
        self.connections.insert(reader.into(), connection);
        self.world.run_for(seconds(1));
    }

    fn publish(&mut self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.world.publish(event));
        self.world.run_for(seconds(1));
    }

    fn received(&mut self, reader: &str, _: usize) -> Vec<Event> {
        only_events(reader, &self.world.connections[self.connections[reader]].deliveries)
    }
}

/// A simulated stream in mesh mode, as a deployment for the conformance suite.
struct Meshed {
    mesh: Mesh,
    publisher: ProcessId,
    subscribers: BTreeMap<String, ProcessId>,
}

impl Deployment for Meshed {
    fn grant(&mut self, reader: &str, filter: &str, fields: &str, replace: bool) {
        self.mesh.try_grant(reader, Action::Subscribe, scope(filter, fields), replace).unwrap();
        self.mesh.run_for(seconds(2));
    }

    fn subscribe(&mut self, reader: &str, filter: &str) {
        self.subscribers.insert(reader.into(), self.mesh.subscribe(reader, filter));
    }

    fn publish(&mut self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.mesh.publish(self.publisher, event).unwrap());
        self.mesh.flush(self.publisher);
        self.mesh.run_for(seconds(2));
    }

    fn received(&mut self, reader: &str, _: usize) -> Vec<Event> {
        assert_eq!(self.mesh.notices(self.subscribers[reader]), [], "{reader}");
        self.mesh.events(self.subscribers[reader])
    }
}

/// The events among a reader's deliveries. Panics on a notice.
fn only_events(reader: &str, deliveries: &[Delivery]) -> Vec<Event> {
    let event = |delivery: &Delivery| match delivery {
        Delivery::Event(received) => received.event.clone(),
        Delivery::Notice(notice) => panic!("{reader}: {notice}"),
    };
    deliveries.iter().map(event).collect()
}

/// The options for one of [`WITH_AND_WITHOUT_A_LOG`].
fn log_options(setting: Setting) -> StreamOptions {
    StreamOptions { retain: (!setting.transport.is_empty()).then_some(Duration::ZERO), ..StreamOptions::default() }
}

fn relayed(setting: Setting, _: Index) -> Relayed {
    let mut world = World::new(1, &log_options(setting));
    world.grant("source", Action::Publish, scope("", ""));
    Relayed(world)
}

fn brokered(setting: Setting, _: Index) -> Brokered {
    Brokered { world: BrokerWorld::new(1, &log_options(setting)), connections: BTreeMap::new() }
}

fn meshed(setting: Setting, index: Index) -> Meshed {
    let flag = |name| setting.transport.iter().skip_while(|flag| **flag != name).nth(1);
    let mut mesh = Mesh::new(1, index, |options| {
        options.mesh.strategy = flag("--routing").map(|_| Strategy::MultiCredential);
        options.mesh.depth = flag("--routing-depth").map(|depth| depth.parse().unwrap());
    });
    mesh.grant("source", Action::Publish, "");
    Meshed { publisher: mesh.begin_run("source"), mesh, subscribers: BTreeMap::new() }
}

#[test]
fn relay_mode_conforms_with_and_without_a_log() {
    for transport in WITH_AND_WITHOUT_A_LOG {
        conformance::run(Setting { mode: "relay", transport }, relayed);
    }
}

#[test]
fn generated_grants_give_the_same_deliveries_with_and_without_partitions() {
    let deploy = |fields: Option<&str>| {
        let partition_by = Some(fields.map(|fields| fields.parse().unwrap()));
        let mut world = World::new(1, &StreamOptions { partition_by, ..StreamOptions::default() });
        world.grant("source", Action::Publish, scope("", ""));
        Relayed(world)
    };
    let delivered: usize = seeds(10).map(|seed| conformance::run_with_and_without(seed, deploy)).sum();
    assert!(delivered > 2000, "only {delivered} events were due");
}

#[test]
fn broker_mode_conforms_with_and_without_a_log() {
    for transport in WITH_AND_WITHOUT_A_LOG {
        conformance::run(Setting { mode: "broker", transport }, brokered);
    }
}

#[test]
fn mesh_mode_conforms_under_both_strategies() {
    for transport in [[].as_slice(), &["--routing", "multi-credential"]] {
        conformance::run(Setting { mode: "mesh", transport }, meshed);
    }
}

#[test]
fn all_three_modes_conform_in_generated_cases_that_an_index_can_express() {
    const ROUTINGS: [&[&str]; 4] = [
        &[],
        &["--routing", "multi-credential"],
        &["--routing-depth", "1"],
        &["--routing", "multi-credential", "--routing-depth", "8"],
    ];
    let mut delivered = 0;
    for (seed, transport) in seeds(8).zip(ROUTINGS.into_iter().cycle()) {
        conformance::run_generated(Setting { mode: "relay", transport: &[] }, seed, relayed);
        conformance::run_generated(Setting { mode: "broker", transport: &[] }, seed, brokered);
        delivered += conformance::run_generated(Setting { mode: "mesh", transport }, seed, meshed);
    }
    assert!(delivered > 200, "only {delivered} events were due");
}

#[test]
fn all_three_modes_deliver_what_the_model_says_of_random_grants_filters_and_events() {
    fn delivered<D: Deployment>(mode: &'static str, deploy: fn(Setting, Index) -> D) -> usize {
        seeds(3).map(|seed| conformance::run_random(Setting { mode, transport: &[] }, seed, deploy)).sum()
    }
    let counts = [delivered("relay", relayed), delivered("broker", brokered), delivered("mesh", meshed)];
    assert!(counts[0] > 100 && counts == [counts[0]; 3], "{counts:?}");
}
