//! The conformance suite, on the simulated relay.

use std::time::Duration;

use sealbus_authority::StreamOptions;
use sealbus_model::{Action, Event};
use sealbus_proto::subscribe::{Delivery, Position};
use sealbus_sim::conformance::{self, Deployment, Setting};
use sealbus_sim::{World, scope};

/// A simulated world, as a deployment for the conformance suite.
struct Simulated(World);

impl Deployment for Simulated {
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
        let event = |delivery: &Delivery| match delivery {
            Delivery::Event(received) => received.event.clone(),
            Delivery::Notice(notice) => panic!("{reader}: {notice}"),
        };
        self.0.deliveries(reader).iter().map(event).collect()
    }
}

#[test]
fn relay_mode_conforms_with_and_without_a_log() {
    for transport in [[].as_slice(), &["--retain", "0"]] {
        conformance::run(Setting { mode: "relay", transport }, |setting, _| {
            let retain = (!setting.transport.is_empty()).then_some(Duration::ZERO);
            let mut world = World::new(1, &StreamOptions { retain, ..StreamOptions::default() });
            world.grant("source", Action::Publish, scope("", ""));
            Simulated(world)
        });
    }
}
