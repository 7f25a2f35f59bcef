//! A small domain for a model checker: a backup, a narrowing, a restore or a rollback, and contacts in any order.
//!
//! The publisher `meter`, the reader `eve` and a relay each come and go, and any conversation may be cut short. Every
//! step runs the real authority, management link, relay and publisher. `eve` is given whatever she asks for at every
//! moment, and never shows what she knows.

mod machines;
mod steps;

use std::collections::BTreeSet;

use self::machines::{DatabaseId, HomeId, KeysId, Machines};
pub use self::steps::{Flaw, Node, Reach, Step};

/// The bounds of a search, with the machines that it runs.
pub struct Scenario {
    /// The points at which a conversation may end.
    reaches: &'static [Reach],
    machines: Machines,
}

/// One state. Databases, homes and keys are named by their numbers in `Machines`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Situation {
    database: DatabaseId,
    publisher: HomeId,
    relay: HomeId,
    /// All that `eve` has been given.
    keys: BTreeSet<KeysId>,
    /// Whether the publisher has ever held a policy with the narrowing.
    pub has_heard: bool,
    has_narrowed: bool,
    has_rotated: bool,
    pub has_confirmed: bool,
    has_lost: bool,
}

impl Scenario {
    pub fn new(reaches: &'static [Reach], flaw: Option<Flaw>) -> Self {
        Self { reaches, machines: Machines::new(flaw) }
    }

    /// The state just after the backup, when every node has the same policy.
    pub fn start(&mut self) -> Situation {
        let (database, [publisher, relay]) = self.machines.start();
        let (has_heard, has_narrowed, has_rotated, has_confirmed, has_lost) = Default::default();
        let keys = [self.machines.keys_given(database)].into();
        Situation { database, publisher, relay, keys, has_heard, has_narrowed, has_rotated, has_confirmed, has_lost }
    }

    pub fn steps(&self, state: &Situation) -> Vec<Step> {
        let (is_recovering, may_lose) = (self.is_recovering(state), state.has_narrowed && !state.has_lost);
        let changes = [
            (Step::Narrow, !state.has_narrowed),
            (Step::Revoke, !state.has_narrowed),
            (Step::Rotate, !state.has_rotated && !is_recovering && state.has_lost),
            (Step::Restore, may_lose),
            (Step::RollBack, may_lose),
            (Step::Confirm, is_recovering),
            (Step::Publish, true),
        ];
        let contacts = |node| self.reaches.iter().map(move |reach| Step::Connect(node, *reach));
        let changes = changes.into_iter().filter_map(|(step, is_possible)| is_possible.then_some(step));
        changes.chain([Node::Publisher, Node::Relay].into_iter().flat_map(contacts)).collect()
    }

    pub fn next(&mut self, before: &Situation, step: Step) -> Situation {
        let (mut state, machines) = (before.clone(), &mut self.machines);
        match step {
            Step::Connect(Node::Publisher, reach) => {
                (state.database, state.publisher) = machines.connect(state.database, state.publisher, reach)
            }
            Step::Connect(Node::Relay, reach) => {
                (state.database, state.relay) = machines.connect(state.database, state.relay, reach)
            }
            Step::Publish => {
                let run = machines.publish(state.publisher, state.relay);
                (state.publisher, state.has_heard) = (run.home, state.has_heard || run.has_heard);
            }
            change => {
                state.has_narrowed |= matches!(change, Step::Narrow | Step::Revoke);
                state.has_rotated |= change == Step::Rotate;
                state.has_confirmed |= change == Step::Confirm;
                state.has_lost |= matches!(change, Step::Restore | Step::RollBack);
                state.database = machines.change(state.database, change);
            }
        }
        state.has_heard |= machines.has_narrowed_lease(state.publisher);
        state.keys.insert(machines.keys_given(state.database));
        state
    }

    pub fn is_recovering(&self, state: &Situation) -> bool {
        self.machines.is_recovering(state.database)
    }

    /// Whether the publisher could seal an event now.
    pub fn can_publish(&mut self, state: &Situation) -> bool {
        !self.machines.publish(state.publisher, state.relay).batches.is_empty()
    }

    /// Whether `eve` could read the hidden field of an event that the publisher sealed now. The relay may offer the
    /// policy that it has, or replay its first.
    pub fn leaks(&mut self, state: &Situation) -> bool {
        let relays = [state.relay, self.machines.start().1[1]];
        relays.into_iter().any(|relay| state.keys.iter().any(|keys| self.machines.leaks(state.publisher, relay, *keys)))
    }
}
