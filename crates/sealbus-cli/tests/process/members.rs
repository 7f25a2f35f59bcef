//! Members with many nodes, and members that change.

use sealbus_node::Home;

use crate::harness::{Domain, Flow, eventually, numbered};

#[test]
fn a_revoked_nodes_keys_open_nothing_later_while_the_other_node_loses_nothing() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", "{\"early\":true}\n");
    let key = || domain.status_of("streams", "s")["views"][0]["key_version"].as_u64().unwrap();
    let (before, lost) = (key(), domain.node_id("bob"));
    domain.add_node("bob", "spare");
    assert_eq!((key(), domain.history("spare")), (before, "{\"early\":true}\n".into()));

    let (old, spare, flow) =
        (domain.start("bob", "sub s"), domain.start("spare", "sub s"), Flow::start(&domain, "alice"));
    old.await_progress();
    let held = |home| {
        let lease = Home::new(domain.path(home)).lease().unwrap().unwrap();
        let read = lease.snapshot.config.streams.iter().flat_map(|access| &access.read);
        Vec::from_iter(read.flat_map(|read| &read.keys).map(|held| (u64::from(held.version), held.key.clone())))
    };
    let stolen = held("bob");
    domain.run("admin", &format!("revoke alice --node {lost}"), 2).says("alice has no node");
    domain.admin(&format!("revoke bob --node {}", &lost[..8]));
    old.exits(3);
    spare.await_progress();
    spare.assert_got_all(flow.finish());

    let newest = domain.run("relay", "inspect s --json --count 2", 0).json();
    let used = newest["batches"][0]["chunks"][0]["key_version"].as_u64().unwrap();
    let (_, present) = held("spare").into_iter().find(|(version, _)| *version == used).unwrap();
    assert!(present.is_some() && !stolen.is_empty() && stolen.iter().all(|(_, key)| *key != present));
    domain.run("bob", "sub s --from start --no-follow", 3);
    let shown = domain.admin("member show bob --json").json();
    assert_eq!((shown["nodes"].as_array().unwrap().len(), &shown["access"][0]["stream"]), (1, &"s".into()));
}

#[test]
fn a_member_outlives_its_last_node_and_ends_with_all_of_them() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..2));
    for member in ["bob", "alice"] {
        domain.admin(&format!("revoke {member} --node {}", domain.node_id(member))).says("keeps its grants");
    }
    domain.run("admin", "invite bob --out again.invite", 2).says("--node");
    domain.run("admin", "invite bob --node --role x --out again.invite", 2).says("member set");
    for (member, home) in [("alice", "alice2"), ("bob", "bob2"), ("bob", "bob3")] {
        domain.add_node(member, home);
    }
    domain.publish("alice2", &numbered(2..4));
    assert_eq!(domain.history("bob2"), numbered(0..4));
    assert_eq!(domain.admin("rekey bob --json").json().as_array().unwrap().len(), 2);
    assert_eq!(domain.admin("members").stdout.matches("bob").count(), 1);
    assert_eq!(domain.admin("audit who s --from 1h").stdout.matches("bob").count(), 1);
    domain.admin("revoke bob");
    ["bob2", "bob3"].into_iter().for_each(|home| _ = domain.run(home, "sub s --no-follow", 3));
}

#[test]
fn a_pinned_grant_reaches_no_node_that_the_other_domain_adds() {
    let (acme, clinic) = (Domain::named("acme", "").with_publisher(), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    clinic.enrol("nurse", "");
    let pin = clinic.run("nurse", "status --json", 0).json()["fingerprint"].as_str().unwrap().to_owned();
    acme.admin(&format!("grant nurse@clinic subscribe s --pin {pin}"));
    let read = |home, code| clinic.run(home, "sub s@acme --from start --no-follow", code).stdout;
    let await_grant = |home| clinic.await_exit(home, "sub s@acme --no-follow", 0);
    await_grant("nurse");
    acme.publish("alice", &numbered(0..1));
    clinic.add_node("nurse", "added");
    read("added", 3);

    // With a second grant, the added node has that one alone, and nothing of the pinned node's past.
    acme.admin("grant nurse@clinic subscribe s --where `n = 2`");
    await_grant("added");
    acme.publish("alice", &numbered(1..3));
    assert_eq!((read("nurse", 0), read("added", 0)), (numbered(0..3), numbered(2..3)));
    clinic.admin(&format!("revoke nurse --node {}", clinic.node_id("nurse")));
    clinic.add_node("nurse", "third");
    await_grant("third");
    acme.publish("alice", &numbered(1..3));
    assert!(read("third", 0).lines().all(|line| line == "{\"n\":2}"));
}

#[test]
fn a_role_is_given_and_taken_while_a_stream_runs_across_domains() {
    let (acme, clinic) = (Domain::named("acme", "").with_publisher(), Domain::named("clinic", ""));
    acme.invite_peer(&clinic, "clinic", "");
    let flow = Flow::start(&acme, "alice");
    for (domain, role, stream) in [(&acme, "role:staff", "s"), (&clinic, "role:staff@clinic", "s@acme")] {
        domain.enrol("bob", "--role other");
        acme.admin(&format!("grant {role} subscribe s"));
        domain.run("bob", &format!("sub {stream} --count 1"), 3);
        domain.admin("member set bob --role staff").says("no longer has other");
        eventually(|| "the grant".into(), || domain.spawn("bob", &format!("sub {stream} --count 1")).exit_code() == 0);
        let reader = domain.start("bob", &format!("sub {stream}"));
        domain.admin("member set bob --attr desk=4");
        reader.await_progress();
        domain.admin("member set bob --no-roles");
        reader.exits_unprompted(3);
    }
    flow.finish();
}
