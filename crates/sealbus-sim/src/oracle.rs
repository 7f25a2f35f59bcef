//! Checks of the authority's shortcuts against the slow ways: the full reconciliation, and whole snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_authority::{Commit, Draft, Row, SessionId, State};
use sealbus_model::NodeId;
use sealbus_proto::wire::management::FromAuthority;
use sealbus_proto::wire::snapshot::{NodeConfig, Snapshot};

use crate::network::Environment;

/// Finishes a draft of a change to `before`. Panics unless comparing every stream with every member gives the same, and
/// so does reading the rows.
pub(crate) fn finish_checked(draft: &Draft<'_>, before: &State, seed: u64) -> Option<Commit> {
    let commit = draft.fork(&mut Environment::new(seed)).finish();
    let in_full = draft.fork(&mut Environment::new(seed)).finish_in_full();
    let [state, expected] = [&commit, &in_full].map(|one| one.as_ref().map_or(before, |commit| &commit.state));
    assert_eq!(keys(&expected.rows_since(state)), [""; 0], "the full reconciliation differs in these rows");
    let (commit, mut replica) = (commit?, before.clone());
    replica.apply(commit.state.revision(), &commit.rows).expect("what was stored can be read");
    assert_eq!(keys(&replica.rows_since(&commit.state)), [""; 0], "another process would differ in these rows");
    assert!(commit.state.has_true_indexes() && replica.has_true_indexes(), "an index is out of step");
    Some(commit)
}

fn keys(rows: &[Row]) -> Vec<&str> {
    rows.iter().map(|row| row.key.as_str()).collect()
}

/// For each session, the snapshot that all it has been sent adds up to.
#[derive(Default)]
pub(crate) struct SentSnapshots(BTreeMap<SessionId, Sent>);

struct Sent {
    node: NodeId,
    held: Arc<Snapshot>,
    /// The revision against which it was last checked. `None` if it has only just been sent.
    checked: Option<u64>,
}

impl SentSnapshots {
    /// Takes a message that is being sent. If it is a snapshot or a delta, it returns the snapshot that results.
    pub(crate) fn note(&mut self, session: SessionId, node: NodeId, message: &FromAuthority) -> Option<Arc<Snapshot>> {
        let snapshot = match message {
            FromAuthority::Snapshot { snapshot, .. } => snapshot.clone(),
            FromAuthority::Delta { delta, .. } => {
                Arc::new(delta.clone().apply(&self.0[&session].held).expect("a delta follows what was sent"))
            }
            FromAuthority::Switch => {
                self.forget(session);
                return None;
            }
            _ => return None,
        };
        self.0.insert(session, Sent { node, held: snapshot.clone(), checked: None });
        Some(snapshot)
    }

    pub(crate) fn forget(&mut self, session: SessionId) {
        self.0.remove(&session);
    }

    /// Panics unless each session holds what a whole snapshot would give it. Only those that have just been sent
    /// something must have the parts that can wait for a renewal. The others are checked if the change `is_settled`.
    pub(crate) fn check(&mut self, state: &State, is_settled: bool) {
        let is_due = |sent: &&mut Sent| sent.checked.is_none_or(|checked| is_settled && checked != state.revision());
        for Sent { node, held, checked } in self.0.values_mut().filter(is_due) {
            let is_fresh = checked.replace(state.revision()).is_none();
            let Some(whole) = state.snapshot(*node, held.issued_at) else { continue };
            let name = &state.node(*node).expect("it has a snapshot").name;
            match (whole.config.provisioning.is_some(), is_fresh) {
                // A broker is sent only whole snapshots, which are sealed afresh each time.
                (true, _) => {}
                (false, true) => assert_eq!(**held, whole, "the deltas for {name} do not add up"),
                (false, false) => assert_eq!(urgent(&held.config), urgent(&whole.config), "{name} missed a change"),
            }
        }
    }
}

/// A config without what comes from the lists of runs, and without the times at which other domains were heard from.
fn urgent(config: &NodeConfig) -> NodeConfig {
    let mut config = config.clone();
    for access in &mut config.streams {
        // A member of a partitioned stream hears only of the policies that concern it.
        if access.read.iter().any(|own| own.partitions.is_some())
            || access.publish.iter().any(|own| own.partitions.is_some())
        {
            access.stream.policy = 0;
        }
        access.publish.iter_mut().for_each(|publish| publish.runs.clear());
        access.read.iter_mut().for_each(|read| (read.runs, read.withheld, read.has_unread_past) = Default::default());
    }
    config.imported.iter_mut().for_each(|export| export.stream.leased_at = None);
    for mut assignment in config.carried.clone().iter().filter(|one| one.stream.leased_at.is_some()).cloned() {
        assignment.stream.leased_at = None;
        config.carried.insert(assignment);
    }
    config
}
