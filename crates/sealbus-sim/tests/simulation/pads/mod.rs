//! The real pad state machines, with their real cryptography, under a model checker.
//!
//! The network keeps every message ever sent, and may deliver any of them to any conversation at any time, or never.
//! That is loss, duplication, replay and reordering. A crash between saving and sending is the loss of that message.
//! Any reply that an end would give without saving anything is added to the network at once. That only gives the
//! network more to choose from, and spares the checker every order of asking.

mod forgery;
mod machines;

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};

use machines::{End, Id, Machines};
use sealbus_crypto::digest;
use sealbus_crypto::stack::Layer;
use sealbus_proto::pad::{OlderCopies, ParentLink, SwitchRequest};
use sealbus_proto::wire::pad::Offer;
use stateright::{Checker, HasDiscoveries, Model, Property};

const IN_STEP: &str = "the ends are in step";
const RECOVERS: &str = "a calm network settles the link";
const ONE_BODY: &str = "no one-time key tags two bodies";
const NO_WASTE: &str = "only the operator uses a slice";
const NEVER_LOW: &str = "a settled pad is never low";
const SHUT_OUT: &str = "after a refill, a copy of the first pad comes back only if it is meant to";

/// The last generation of the model's first pad at which that is not low, so that the next switch refills it.
const NEARLY_LOW: u32 = 7;

/// A mistake in how the machines are driven.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    ParentSendsBeforeSaving,
    ChildSendsBeforeSaving,
    /// After a crash or a timeout, the parent asks for a fresh key.
    ParentRetriesWithNewKey,
}

/// The end of the link that is restored from a backup.
#[derive(Clone, Copy, PartialEq)]
enum Restore {
    Child,
    /// The parent is put back, and does not know it.
    Parent,
    /// The parent is restored by `restore`, so it knows.
    MarkedParent,
}

/// The model of one link, with the bounds of the search and any fault to plant.
#[derive(Default)]
struct LinkModel {
    /// How many switches of module the operator may ask for.
    switches: u8,
    /// The refill that the operator may ask for.
    refill: Option<OlderCopies>,
    parent_conversations: u8,
    child_crashes: u8,
    restore: Option<Restore>,
    flaw: Option<Flaw>,
    machines: Mutex<Machines>,
}

/// One state of the model: both ends, every message sent so far, and how much of each bound is used.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct LinkState {
    parent: Id,
    /// The parent's open conversations. Each process in the child's home can open one.
    parent_conversations: Vec<Id>,
    child: End,
    down: BTreeSet<Id>,
    up: BTreeSet<Id>,
    switches: u8,
    has_asked_for_refill: bool,
    conversations_opened: u8,
    child_crashes: u8,
    is_restored: bool,
}

/// One step of the model.
#[derive(Debug, Clone, Copy, PartialEq)]
enum LinkAction {
    RequestSwitch,
    RequestRefill(OlderCopies),
    Open,
    /// A message reaches the parent. This holds the parent's saved state afterwards, and its reply.
    AtParent(Id, Option<Id>),
    /// A message reaches the child. This holds the child afterwards, and its reply.
    AtChild(End, Option<Id>),
    CrashParent,
    CrashChild,
    Restore,
}

impl LinkModel {
    fn new(switches: u8, parent_conversations: u8, child_crashes: u8) -> Self {
        Self { switches, parent_conversations, child_crashes, ..Self::default() }
    }

    /// Begins the link at the point where a switch refills its pad.
    fn nearly_low(self) -> Self {
        self.machines().first_generation = NEARLY_LOW;
        self
    }

    fn may_refill(&self) -> bool {
        self.refill.is_some() || self.machines().first_generation == NEARLY_LOW
    }

    fn machines(&self) -> MutexGuard<'_, Machines> {
        self.machines.lock().unwrap()
    }

    fn deliveries(&self, state: &LinkState) -> Vec<LinkAction> {
        let (mut machines, mut actions) = (self.machines(), Vec::new());
        for message in &state.down {
            for (end, reply) in machines.child_steps(state.child, *message) {
                let saved = if self.flaw == Some(Flaw::ChildSendsBeforeSaving) { state.child.saved } else { end.saved };
                actions.push(LinkAction::AtChild(End { saved, ..*end }, *reply));
            }
        }
        for (conversation, message) in state
            .parent_conversations
            .iter()
            .flat_map(|conversation| state.up.iter().map(move |up| (*conversation, *up)))
        {
            for (end, reply) in machines.parent_steps(End { saved: state.parent, conversation }, message) {
                let is_unsaved = self.flaw == Some(Flaw::ParentSendsBeforeSaving) && reply.is_some();
                actions.push(LinkAction::AtParent(if is_unsaved { state.parent } else { end.saved }, *reply));
            }
        }
        actions
    }

    /// Adds to the network every reply that an end would give without saving anything.
    fn draw_replies(&self, state: &mut LinkState) {
        let draw = |state: &mut LinkState, delivery| match delivery {
            LinkAction::AtParent(parent, Some(reply)) => parent == state.parent && state.down.insert(reply),
            LinkAction::AtChild(child, Some(reply)) => child.saved == state.child.saved && state.up.insert(reply),
            _ => false,
        };
        while self.deliveries(state).into_iter().filter(|delivery| draw(state, *delivery)).count() > 0 {}
    }

    fn offers(&self, state: &LinkState) -> BTreeSet<Offer> {
        self.offers_in(&self.machines(), state)
    }

    fn offers_in(&self, machines: &Machines, state: &LinkState) -> BTreeSet<Offer> {
        state.down.iter().filter_map(|message| machines.offer_in(*message).cloned()).collect()
    }
}

impl Model for LinkModel {
    type State = LinkState;
    type Action = LinkAction;

    fn init_states(&self) -> Vec<LinkState> {
        let (
            mut machines,
            (parent_conversations, down, up, switches, conversations_opened, child_crashes, is_restored),
        ) = (self.machines(), Default::default());
        let (parent, child) = (
            machines.first_parent(),
            End { saved: machines.first_child(), conversation: machines.open_child_conversation(0) },
        );
        vec![LinkState {
            parent,
            parent_conversations,
            child,
            down,
            up,
            switches,
            has_asked_for_refill: false,
            conversations_opened,
            child_crashes,
            is_restored,
        }]
    }

    fn actions(&self, state: &LinkState, actions: &mut Vec<LinkAction>) {
        actions.extend((state.switches < self.switches).then_some(LinkAction::RequestSwitch));
        actions.extend(self.refill.filter(|_| !state.has_asked_for_refill).map(LinkAction::RequestRefill));
        actions.extend((state.conversations_opened < self.parent_conversations).then_some(LinkAction::Open));
        actions.extend((!state.parent_conversations.is_empty()).then_some(LinkAction::CrashParent));
        actions.extend((state.child_crashes < self.child_crashes).then_some(LinkAction::CrashChild));
        actions.extend(self.restore.filter(|_| !state.is_restored).map(|_| LinkAction::Restore));
        for delivery in self.deliveries(state) {
            let is_idle = matches!(delivery, LinkAction::AtParent(parent, _) if parent == state.parent)
                || matches!(delivery, LinkAction::AtChild(child, _) if child == state.child);
            if !is_idle && !actions.contains(&delivery) {
                actions.push(delivery);
            }
        }
    }

    fn next_state(&self, before: &LinkState, action: LinkAction) -> Option<LinkState> {
        let (mut state, mut machines) = (before.clone(), self.machines());
        match action {
            LinkAction::RequestSwitch => {
                state.switches += 1;
                let module = Layer { name: format!("module-{}", state.switches), ..Layer::default_cipher() };
                state.parent = machines.request_switch(state.parent, SwitchRequest::Remodule(module));
            }
            LinkAction::RequestRefill(older_copies) => {
                (state.has_asked_for_refill, state.parent) =
                    (true, machines.request_refill(state.parent, older_copies));
            }
            LinkAction::Open => {
                state.conversations_opened += 1;
                let (conversation, probe) = machines.open_parent_conversation(state.parent, state.conversations_opened);
                state.parent_conversations.push(conversation);
                state.down.insert(probe);
            }
            LinkAction::AtParent(parent, reply) => {
                state.parent = parent;
                state.down.extend(reply);
            }
            LinkAction::AtChild(child, reply) => {
                state.child = child;
                state.up.extend(reply);
            }
            LinkAction::CrashParent => {
                state.parent_conversations.clear();
                if self.flaw == Some(Flaw::ParentRetriesWithNewKey) && !machines.parents.get(state.parent).is_settled()
                {
                    state.parent = machines.request_switch(state.parent, SwitchRequest::Rekey);
                }
            }
            LinkAction::CrashChild => {
                state.child_crashes += 1;
                state.child.conversation = machines.open_child_conversation(state.child_crashes);
            }
            LinkAction::Restore if self.restore == Some(Restore::Child) => {
                state.is_restored = true;
                state.child =
                    End { saved: machines.first_child(), conversation: machines.open_child_conversation(100) };
            }
            LinkAction::Restore => {
                (state.is_restored, state.parent, state.parent_conversations) =
                    (true, machines.first_parent(), Vec::new());
                if self.restore == Some(Restore::MarkedParent) {
                    state.parent = machines.change_parent(state.parent, ParentLink::mark_restored);
                }
            }
        }
        drop(machines);
        self.draw_replies(&mut state);
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(IN_STEP, |link: &Self, state: &LinkState| {
                let machines = link.machines();
                let (parent, child) = (machines.parents.get(state.parent), machines.children.get(state.child.saved));
                let taken = child.receipt.map(|receipt| receipt.body);
                let offered = link.offers_in(&machines, state).iter().any(|offer| {
                    Some(digest(&[&offer.body])) == taken
                        && (offer.generation == child.pad.generation() || parent.is_refilling())
                });
                let awaits_parent =
                    offered && child.pad.generation() > parent.current.pad.generation() && !parent.is_settled();
                state.is_restored || *child == parent.current || awaits_parent
            }),
            Property::always(RECOVERS, |link: &Self, state: &LinkState| {
                link.machines().settles(state.parent, state.child.saved)
            }),
            Property::always(ONE_BODY, |link: &Self, state: &LinkState| {
                // A restored parent cannot know of an offer that its child has not taken.
                let has_forgotten = state.is_restored && link.restore != Some(Restore::Child);
                has_forgotten
                    || link.offers(state).iter().map(|offer| offer.generation).is_sorted_by(|one, next| one < next)
            }),
            Property::always(NO_WASTE, |link: &Self, state: &LinkState| {
                let for_restore = match link.restore.filter(|_| state.is_restored) {
                    None => 0,
                    Some(Restore::Child) => 1,
                    Some(Restore::Parent | Restore::MarkedParent) => 3,
                };
                if link.may_refill() {
                    // A refill skips generations, and one that a switch brings about is an offer of its own.
                    // A parent that knows of its restore may offer to skip slices just as the child leaves that pad.
                    let restore_offers = if link.restore == Some(Restore::MarkedParent) { 2 } else { 1 };
                    let unasked = usize::from(link.refill.is_none()) + restore_offers * usize::from(state.is_restored);
                    let asked = usize::from(state.switches) + usize::from(state.has_asked_for_refill);
                    return link.offers(state).len() <= asked + unasked;
                }
                link.offers(state).iter().all(|offer| offer.generation <= u32::from(state.switches) + for_restore)
            }),
            Property::always(NEVER_LOW, |link: &Self, state: &LinkState| {
                !link.machines().parents.get(state.parent).is_low()
            }),
            Property::always(SHUT_OUT, |link: &Self, state: &LinkState| {
                let mut machines = link.machines();
                let (copy, parent) = (machines.first_child(), machines.parents.get(state.parent));
                parent.current.refill.is_none()
                    || state.is_restored
                    || machines.settles(state.parent, copy) == (link.refill != Some(OlderCopies::ShutOut))
            }),
            Property::sometimes("every switch and refill completes", |link: &Self, state: &LinkState| {
                let (may_refill, machines) = (link.may_refill(), link.machines());
                let parent @ ParentLink { current, .. } = machines.parents.get(state.parent);
                (if may_refill {
                    parent.is_settled() && current.refill.is_some()
                } else {
                    parent.admits(link.switches.into())
                }) && (link.switches == 0 || current.module.name == format!("module-{}", link.switches))
            }),
        ]
    }
}

fn explore(link: LinkModel) {
    let checker = link.checker().spawn_dfs().join();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

#[test]
fn two_switches_survive_any_network_and_crashes_at_either_end() {
    explore(LinkModel::new(2, 3, 1));
}

#[test]
fn either_end_comes_back_from_a_backup_at_any_moment() {
    for end in [Restore::Child, Restore::Parent] {
        explore(LinkModel { restore: Some(end), ..LinkModel::new(1, 3, 0) });
    }
}

#[test]
fn either_end_comes_back_from_a_backup_among_two_switches_and_a_crash() {
    for end in [Restore::Child, Restore::Parent] {
        explore(LinkModel { restore: Some(end), ..LinkModel::new(2, 2, 1) });
    }
}

#[test]
fn a_refill_and_a_switch_survive_any_network_and_crashes_at_either_end() {
    explore(LinkModel { refill: Some(OlderCopies::ShutOut), ..LinkModel::new(1, 2, 1) });
}

#[test]
fn a_switch_that_would_leave_the_pad_low_refills_it_first() {
    explore(LinkModel::new(1, 2, 1).nearly_low());
}

#[test]
fn either_end_comes_back_from_a_backup_at_any_moment_of_a_refill() {
    for (end, older_copies) in [
        (Restore::Child, OlderCopies::Admitted),
        (Restore::Parent, OlderCopies::ShutOut),
        (Restore::MarkedParent, OlderCopies::ShutOut),
    ] {
        explore(LinkModel { restore: Some(end), refill: Some(older_copies), ..LinkModel::new(0, 3, 0) });
    }
}

#[test]
fn each_broken_refill_is_caught() {
    let refilling =
        |flaw, restore| LinkModel { flaw, restore, refill: Some(OlderCopies::ShutOut), ..LinkModel::new(0, 2, 0) };
    let without_escrow = refilling(None, Some(Restore::Parent));
    without_escrow.machines().keys.roots.clear();
    for (link, property) in [(without_escrow, RECOVERS), (refilling(Some(Flaw::ChildSendsBeforeSaving), None), IN_STEP)]
    {
        let checker = link.checker().finish_when(HasDiscoveries::AnyOf([property].into()));
        checker.spawn_bfs().join().assert_any_discovery(property);
    }
}

#[test]
fn each_broken_variant_is_caught() {
    for (flaw, property) in [
        (Flaw::ParentSendsBeforeSaving, ONE_BODY),
        (Flaw::ChildSendsBeforeSaving, IN_STEP),
        (Flaw::ParentRetriesWithNewKey, NO_WASTE),
    ] {
        let checker = LinkModel { flaw: Some(flaw), ..LinkModel::new(2, 3, 0) }.checker();
        checker.finish_when(HasDiscoveries::AnyOf([property].into())).spawn_bfs().join().assert_any_discovery(property);
    }
}
