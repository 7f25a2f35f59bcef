//! The real pad state machines, with their real cryptography, under a model checker.
//!
//! The network keeps every message ever sent, and may deliver any of them to any conversation at any time, or never.
//! That is loss, duplication, replay and reordering. A crash between saving and sending is the loss of that message.
//! Any reply that an end would give without saving anything is added to the network at once. That only gives the
//! network more to choose from, and spares the checker every order of asking.

mod machines;

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};

use machines::{End, Id, Machines};
use sealbus_crypto::stack::Layer;
use sealbus_proto::pad::Wish;
use sealbus_proto::wire::pad::Offer;
use stateright::{Checker, HasDiscoveries, Model, Property};

const IN_STEP: &str = "the ends are in step";
const RECOVERS: &str = "a calm network settles the link";
const ONE_BODY: &str = "no one-time key tags two bodies";
const NO_WASTE: &str = "only the operator uses a slice";

/// A mistake in how the machines are driven.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    ParentSendsBeforeSaving,
    ChildSendsBeforeSaving,
    /// After a crash or a timeout, the parent asks for a fresh key.
    ParentRetriesWithNewKey,
}

#[derive(Clone, Copy, PartialEq)]
enum Restore {
    Child,
    Parent,
}

#[derive(Default)]
struct Link {
    wishes: u8,
    parent_talks: u8,
    child_crashes: u8,
    restore: Option<Restore>,
    flaw: Option<Flaw>,
    machines: Mutex<Machines>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct State {
    parent: Id,
    /// Each process in the child's home can open one.
    parent_talks: Vec<Id>,
    child: End,
    down: BTreeSet<Id>,
    up: BTreeSet<Id>,
    wishes: u8,
    talks_opened: u8,
    child_crashes: u8,
    is_restored: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Action {
    Wish,
    Open,
    /// A delivery, by what it makes of that end, and the reply.
    AtParent(Id, Option<Id>),
    AtChild(End, Option<Id>),
    CrashParent,
    CrashChild,
    Restore,
}

impl Link {
    fn new(wishes: u8, parent_talks: u8, child_crashes: u8) -> Self {
        Self { wishes, parent_talks, child_crashes, ..Self::default() }
    }

    fn machines(&self) -> MutexGuard<'_, Machines> {
        self.machines.lock().unwrap()
    }

    fn deliveries(&self, state: &State) -> Vec<Action> {
        let (mut machines, mut actions) = (self.machines(), Vec::new());
        for message in &state.down {
            for (end, reply) in machines.child_steps(state.child, *message) {
                let saved = if self.flaw == Some(Flaw::ChildSendsBeforeSaving) { state.child.saved } else { end.saved };
                actions.push(Action::AtChild(End { saved, ..*end }, *reply));
            }
        }
        for (talk, message) in state.parent_talks.iter().flat_map(|talk| state.up.iter().map(move |up| (*talk, *up))) {
            for (end, reply) in machines.parent_steps(End { saved: state.parent, talk }, message) {
                let is_unsaved = self.flaw == Some(Flaw::ParentSendsBeforeSaving) && reply.is_some();
                actions.push(Action::AtParent(if is_unsaved { state.parent } else { end.saved }, *reply));
            }
        }
        actions
    }

    fn draw_replies(&self, state: &mut State) {
        let draw = |state: &mut State, delivery| match delivery {
            Action::AtParent(parent, Some(reply)) => parent == state.parent && state.down.insert(reply),
            Action::AtChild(child, Some(reply)) => child.saved == state.child.saved && state.up.insert(reply),
            _ => false,
        };
        while self.deliveries(state).into_iter().filter(|delivery| draw(state, *delivery)).count() > 0 {}
    }

    fn offers(&self, state: &State) -> BTreeSet<Offer> {
        self.offers_in(&self.machines(), state)
    }

    fn offers_in(&self, machines: &Machines, state: &State) -> BTreeSet<Offer> {
        state.down.iter().filter_map(|message| machines.offer_in(*message).cloned()).collect()
    }
}

impl Model for Link {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let (mut machines, (parent_talks, down, up, wishes, talks_opened, child_crashes, is_restored)) =
            (self.machines(), Default::default());
        let (parent, child) =
            (machines.first_parent(), End { saved: machines.first_child(), talk: machines.open_child_talk(0) });
        vec![State { parent, parent_talks, child, down, up, wishes, talks_opened, child_crashes, is_restored }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        actions.extend((state.wishes < self.wishes).then_some(Action::Wish));
        actions.extend((state.talks_opened < self.parent_talks).then_some(Action::Open));
        actions.extend((!state.parent_talks.is_empty()).then_some(Action::CrashParent));
        actions.extend((state.child_crashes < self.child_crashes).then_some(Action::CrashChild));
        actions.extend(self.restore.filter(|_| !state.is_restored).map(|_| Action::Restore));
        for delivery in self.deliveries(state) {
            let is_idle = matches!(delivery, Action::AtParent(parent, _) if parent == state.parent)
                || matches!(delivery, Action::AtChild(child, _) if child == state.child);
            if !is_idle && !actions.contains(&delivery) {
                actions.push(delivery);
            }
        }
    }

    fn next_state(&self, before: &State, action: Action) -> Option<State> {
        let (mut state, mut machines) = (before.clone(), self.machines());
        match action {
            Action::Wish => {
                state.wishes += 1;
                let module = Layer { name: format!("module-{}", state.wishes), ..Layer::default_cipher() };
                state.parent = machines.wish(state.parent, Wish::Remodule(module));
            }
            Action::Open => {
                state.talks_opened += 1;
                let (talk, probe) = machines.open_parent_talk(state.parent, state.talks_opened);
                state.parent_talks.push(talk);
                state.down.insert(probe);
            }
            Action::AtParent(parent, reply) => {
                state.parent = parent;
                state.down.extend(reply);
            }
            Action::AtChild(child, reply) => {
                state.child = child;
                state.up.extend(reply);
            }
            Action::CrashParent => {
                state.parent_talks.clear();
                if self.flaw == Some(Flaw::ParentRetriesWithNewKey) && !machines.parents.get(state.parent).is_settled()
                {
                    state.parent = machines.wish(state.parent, Wish::Rekey);
                }
            }
            Action::CrashChild => {
                state.child_crashes += 1;
                state.child.talk = machines.open_child_talk(state.child_crashes);
            }
            Action::Restore if self.restore == Some(Restore::Child) => {
                state.is_restored = true;
                state.child = End { saved: machines.first_child(), talk: machines.open_child_talk(100) };
            }
            Action::Restore => {
                (state.is_restored, state.parent, state.parent_talks) = (true, machines.first_parent(), Vec::new())
            }
        }
        drop(machines);
        self.draw_replies(&mut state);
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(IN_STEP, |link: &Self, state: &State| {
                let machines = link.machines();
                let (parent, child) = (machines.parents.get(state.parent), machines.children.get(state.child.saved));
                let offered =
                    link.offers_in(&machines, state).iter().any(|offer| offer.generation == child.pad.generation());
                let awaits_parent =
                    offered && child.pad.generation() > parent.current.pad.generation() && !parent.is_settled();
                state.is_restored || *child == parent.current || awaits_parent
            }),
            Property::always(RECOVERS, |link: &Self, state: &State| {
                link.machines().settles(state.parent, state.child.saved)
            }),
            Property::always(ONE_BODY, |link: &Self, state: &State| {
                // A restored parent cannot know of an offer that its child has not taken.
                let has_forgotten = state.is_restored && link.restore == Some(Restore::Parent);
                has_forgotten
                    || link.offers(state).iter().map(|offer| offer.generation).is_sorted_by(|one, next| one < next)
            }),
            Property::always(NO_WASTE, |link: &Self, state: &State| {
                let for_restore = match link.restore.filter(|_| state.is_restored) {
                    None => 0,
                    Some(Restore::Child) => 1,
                    Some(Restore::Parent) => 3,
                };
                link.offers(state).iter().all(|offer| offer.generation <= u32::from(state.wishes) + for_restore)
            }),
            Property::sometimes("every wish is granted", |link: &Self, state: &State| {
                let machines = link.machines();
                let parent = machines.parents.get(state.parent);
                parent.admits(link.wishes.into()) && parent.current.module.name == format!("module-{}", link.wishes)
            }),
        ]
    }
}

fn explore(link: Link) {
    let checker = link.checker().spawn_dfs().join();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

#[test]
fn two_switches_survive_any_network_and_crashes_at_either_end() {
    explore(Link::new(2, 3, 1));
}

#[test]
fn either_end_comes_back_from_a_backup_at_any_moment() {
    for end in [Restore::Child, Restore::Parent] {
        explore(Link { restore: Some(end), ..Link::new(1, 3, 0) });
    }
}

#[test]
fn so_it_does_among_two_switches_and_a_crash() {
    for end in [Restore::Child, Restore::Parent] {
        explore(Link { restore: Some(end), ..Link::new(2, 2, 1) });
    }
}

#[test]
fn each_broken_variant_is_caught() {
    for (flaw, property) in [
        (Flaw::ParentSendsBeforeSaving, ONE_BODY),
        (Flaw::ChildSendsBeforeSaving, IN_STEP),
        (Flaw::ParentRetriesWithNewKey, NO_WASTE),
    ] {
        let checker = Link { flaw: Some(flaw), ..Link::new(2, 3, 0) }.checker();
        checker.finish_when(HasDiscoveries::AnyOf([property].into())).spawn_bfs().join().assert_any_discovery(property);
    }
}
