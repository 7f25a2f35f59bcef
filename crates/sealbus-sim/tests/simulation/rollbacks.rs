//! Revocation, backup, restore and rollback under a model checker.

use std::sync::{Mutex, MutexGuard};

use sealbus_sim::rollback::{Flaw, Reach, Scenario, Situation, Step};
use stateright::{Checker, HasDiscoveries, Model, Property};

const STAYS: &str = "a publisher that has heard of a narrowing never seals for the old reader";

struct Rollbacks(Mutex<Scenario>);

impl Rollbacks {
    fn new(reaches: &'static [Reach], flaw: Option<Flaw>) -> Self {
        Self(Scenario::new(reaches, flaw).into())
    }

    fn scenario(&self) -> MutexGuard<'_, Scenario> {
        self.0.lock().unwrap()
    }
}

impl Model for Rollbacks {
    type State = Situation;
    type Action = Step;

    fn init_states(&self) -> Vec<Situation> {
        vec![self.scenario().start()]
    }

    fn actions(&self, state: &Situation, actions: &mut Vec<Step>) {
        actions.extend(self.scenario().steps(state));
    }

    fn next_state(&self, state: &Situation, step: Step) -> Option<Situation> {
        Some(self.scenario().next(state, step))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(STAYS, |model: &Self, state: &Situation| {
                !state.has_heard || !model.scenario().leaks(state)
            }),
            Property::sometimes("one that has not heard does", |model: &Self, state| model.scenario().leaks(state)),
            Property::sometimes("one that has heard publishes after a recovery", |model: &Self, state: &Situation| {
                state.has_heard && state.has_confirmed && model.scenario().can_publish(state)
            }),
        ]
    }
}

/// `SEALBUS_EXHAUSTIVE=1` adds a third point at which a conversation may be cut, which takes a minute when optimised.
#[test]
fn no_order_of_restores_rollbacks_and_lost_messages_undoes_a_narrowing() {
    let reaches = &[Reach::Answers, Reach::Opening, Reach::Everything]
        [usize::from(std::env::var_os("SEALBUS_EXHAUSTIVE").is_none())..];
    let checker = Rollbacks::new(reaches, None).checker().spawn_bfs().join();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

#[test]
fn each_broken_variant_is_caught() {
    for flaw in [Flaw::ShowsNoHead, Flaw::ForgetsOffer, Flaw::IgnoresLineage] {
        let checker = Rollbacks::new(&[Reach::Everything], Some(flaw))
            .checker()
            .finish_when(HasDiscoveries::AnyOf([STAYS].into()));
        println!("{flaw:?}: {:?}", checker.spawn_bfs().join().assert_any_discovery(STAYS).into_actions());
    }
}
