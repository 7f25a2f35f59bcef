//! Where joins begin, and who is shown their tokens.

use std::collections::BTreeSet;

use sealbus_model::Action;
use sealbus_model::mesh::Credential;
use sealbus_proto::wire::mesh::{Frame, Message, Strategy};
use sealbus_sim::mesh::{Behaviour, Mesh, ProcessId};

use super::small;
use crate::{seconds, seeds};

/// Returns the peers that this one has shown a token since the mesh was tapped.
fn shown_tokens(mesh: &Mesh, joiner: ProcessId) -> BTreeSet<ProcessId> {
    let is_join = |frame| matches!(Frame::decode(frame), Ok(Frame::Message(Message::Join(_))));
    let joins = mesh.tapped.iter().flatten().filter(|(from, _, frame)| from.0 == joiner && is_join(frame.clone()));
    joins.map(|(_, to, _)| to.0).collect()
}

/// Makes a root, four children that cover half of its range, and a grandchild. Returns the root and the grandchild.
fn three_levels(mesh: &mut Mesh) -> (ProcessId, ProcessId) {
    let [top, .., leaf] =
        ["", "x < 2", "x < 2", "x < 2", "x < 2", "x = 0"].map(|filter| mesh.subscribe("reader", filter));
    mesh.run_for(seconds(1));
    assert_eq!(mesh.virtual_peers(leaf)[0].depth, 3);
    (top, leaf)
}

#[test]
fn a_joiner_shows_its_tokens_only_to_its_parents() {
    for strategy in [Strategy::Flooding, Strategy::MultiCredential] {
        let mut mesh = small(1, |options| options.mesh.strategy = Some(strategy));
        mesh.subscribe("reader", "");
        mesh.tapped = Some(Vec::new());
        let filters = ["x < 2", "x >= 1", "x = 3", "x < 3"].into_iter().cycle().take(12);
        let peers: Vec<ProcessId> = filters.map(|filter| mesh.subscribe("reader", filter)).collect();
        mesh.run_for(seconds(5));
        for peer in peers {
            assert!(!mesh.parents(peer).is_empty());
            assert_eq!(shown_tokens(&mesh, peer), mesh.parents(peer), "peer {peer}, with {strategy}");
        }
    }
}

#[test]
fn the_credentials_of_one_subscription_get_different_parents_by_default() {
    let mut mesh = small(1, |_| {});
    let [.., peer] = ["", "", "x >= 1"].map(|filter| mesh.subscribe("reader", filter));
    assert_eq!((mesh.virtual_peers(peer).len(), mesh.parents(peer).len()), (2, 2));
}

#[test]
fn roots_that_do_not_cover_each_other_show_each_other_nothing() {
    let mut mesh = small(1, |_| {});
    mesh.tapped = Some(Vec::new());
    let roots = ["x < 2", "x = 2", "x = 3"].map(|filter| mesh.subscribe("reader", filter));
    mesh.run_for(seconds(10));
    assert_eq!(roots.map(|root| shown_tokens(&mesh, root).len()), [0; 3]);
}

#[test]
fn an_orphan_asks_only_its_new_parent_and_without_the_authority_its_ancestors() {
    for has_authority in [true, false] {
        let mut mesh = small(1, |_| {});
        let (top, leaf) = three_levels(&mut mesh);
        let parent = mesh.parents(leaf).pop_first().unwrap();
        mesh.subscribe("reader", "x = 3");
        mesh.tapped = Some(Vec::new());
        if !has_authority {
            mesh.crash_authority();
        }
        mesh.kill(parent);
        mesh.run_for(seconds(3));
        assert_eq!(shown_tokens(&mesh, leaf), mesh.parents(leaf));
        assert_eq!((mesh.parents(leaf).len(), mesh.parents(leaf).contains(&top)), (1, !has_authority));
    }
}

#[test]
fn a_restarted_authority_names_parents_below_a_full_root_again() {
    let mut mesh = small(1, |_| {});
    let [top, ..] = ["", "x < 2", "x < 2", "x < 2", "x < 2"].map(|filter| mesh.subscribe("reader", filter));
    mesh.run_for(seconds(1));
    mesh.restart_authority();
    mesh.run_for(seconds(5));
    let joiner = mesh.subscribe("reader", "x = 0");
    assert!(mesh.parents(joiner).len() == 1 && !mesh.parents(joiner).contains(&top));
}

#[test]
fn a_joiner_whose_named_parent_is_silent_goes_to_a_root() {
    let mut mesh = small(1, |_| {});
    let [top, silent, ..] = ["", "x < 2", "x = 3", "x = 3", "x = 3"].map(|filter| mesh.subscribe("reader", filter));
    mesh.run_for(seconds(1));
    mesh.set_behaviour(silent, Behaviour::Frozen);
    let started_at = mesh.now();
    let joiner = mesh.subscribe("reader", "x = 0");
    assert!(mesh.now().since(started_at) >= seconds(3), "it was not sent to the silent peer");
    assert_eq!(mesh.parents(joiner), [top].into());
}

#[test]
fn peers_that_start_together_or_lose_their_root_end_in_one_tree() {
    for seed in seeds(1) {
        let mut mesh = small(seed, |_| {});
        let mut peers: Vec<ProcessId> = (0..24).map(|_| mesh.start_subscriber("reader", "x < 2")).collect();
        for _ in 0..2 {
            mesh.run_for(seconds(20));
            let roots: Vec<ProcessId> = peers.extract_if(.., |peer| mesh.parents(*peer).is_empty()).collect();
            assert_eq!(roots.len(), 1, "seed {seed}");
            mesh.kill(roots[0]);
        }
    }
}

#[test]
fn the_directory_does_not_say_who_wants_what_the_asker_may_not_read() {
    let mut mesh = small(1, |_| {});
    mesh.grant("limited", Action::Subscribe, "x < 2");
    let [.., asker] = [("reader", "x >= 2"), ("reader", "x < 2"), ("limited", "x = 0")]
        .map(|(member, filter)| mesh.subscribe(member, filter));
    let mut named = |paths: &[[u8; 2]]| {
        let credentials = paths.iter().map(|path| Credential { tree: 0, path: path.to_vec() }).collect();
        mesh.ask_for_entries(asker, credentials).iter().filter(|entry| entry.parent.is_some()).count()
    };
    assert_eq!([named(&[[0, 0], [0, 1]]), named(&[[0, 0], [1, 1]])], [2, 0]);
}
