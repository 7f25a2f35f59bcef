//! Authorities under authorities.

use serde_json::Value;

use crate::harness::{Domain, Flow, eventually, numbered};

impl Domain {
    fn child(&self, name: &str, flags: &str) -> Self {
        let mut child = Self::empty();
        self.admin(&format!("invite {name} --kind authority --out {name}.invite {flags}"));
        child.admin(&format!("join {}", self.path(&format!("{name}.invite")).display()));
        child.authority = Some(child.start("admin", &format!("serve --listen {}:0", child.host)));
        child
    }

    fn standing_of(&self, module: &str) -> Value {
        let modules = self.admin("module list --json").json();
        modules
            .as_array()
            .unwrap()
            .iter()
            .find(|listed| listed["name"] == module)
            .map(|listed| listed["standing"].clone())
            .unwrap_or_default()
    }

    /// Runs the command until it exits with this code, since a change takes a moment to come from another authority.
    #[track_caller]
    pub(crate) fn await_exit(&self, home: &str, arguments: &str, code: i32) {
        eventually(|| format!("{arguments} to exit {code}"), || self.spawn(home, arguments).exit_code() == code);
    }
}

#[test]
fn three_levels_pass_a_module_down_and_keep_streams_running_while_the_top_is_down() {
    let mut top = Domain::named("acme", "");
    let middle = top.child("west", "");
    let leaf = middle.child("site", "").with_publisher();
    assert_eq!(leaf.admin("status --json").json()["domain"], "site.west.acme");
    top.add_shipped("example-chacha");
    eventually(|| "the module to come down".into(), || leaf.standing_of("example-chacha") == "approved");
    leaf.admin("stream set s --stack example-chacha --lease 4s");
    leaf.enrol("bob", "");
    middle.enrol("carol", "");
    leaf.admin("grant bob subscribe s");
    leaf.admin("grant carol@west.acme subscribe s");
    let subscribers = [leaf.start("bob", "sub s"), middle.start("carol", "sub s@site.west.acme")];
    let flow = Flow::at(200, &leaf, "alice");
    subscribers[1].await_progress();

    top.authority = None;
    // The top stays down for longer than the lease, while the leaf makes every kind of local decision.
    subscribers[1].await_lines(subscribers[1].lines() + 1200);
    leaf.enrol("late", "");
    leaf.admin("grant late subscribe s --history");
    leaf.admin("rotate s");
    subscribers[1].await_progress();
    let total = flow.finish();
    subscribers.into_iter().for_each(|subscriber| subscriber.assert_got_all(total));
    assert!(leaf.history("late") == numbered(0..total));

    top.admin("module ban example-chacha");
    top.admin("root rotate --algorithm ml-dsa-65");
    top.authority = Some(top.start("admin", "serve"));
    eventually(|| "the ban to come down".into(), || leaf.standing_of("example-chacha") == "banned");
    leaf.await_status("alarms", "admin", "/kind", "banned-above");
    leaf.run("alice", "pub s", 1).says("banned");
    leaf.run("admin", "module unban example-chacha", 3).says("parent forbids");
    leaf.run("admin", "root rotate --algorithm ed25519", 3);
    eventually(
        || "the root to change".into(),
        || leaf.run("bob", "status --json", 0).json()["root"]["algorithm"] == "ml-dsa-65",
    );
    let root = leaf.admin("status --json").json()["root"]["fingerprint"].clone();
    top.admin("module unban example-chacha");
    top.admin("root rotate");
    eventually(|| "a second change".into(), || leaf.admin("status --json").json()["root"]["fingerprint"] != root);
    assert!(middle.run("carol", "sub s@site.west.acme --from start --no-follow", 0).stdout == numbered(0..total));
}

#[test]
fn a_child_stays_inside_the_limits_that_its_parent_sets() {
    let top = Domain::named("acme", "");
    let child = top.child("west", "--max-members 2 --max-streams 1 --role nurse --peers no");
    child.run("admin", "invite x --out x.invite --role doctor", 3).says("the role doctor");
    child.run("admin", "invite other --kind peer --out x.invite", 3).says("peers");
    child.enrol("one", "--role nurse");
    let grandchild = child.child("site", "--max-streams 5");
    child.run("admin", "invite x --out x.invite", 3).says("than 2");
    for domain in [&child, &grandchild] {
        domain.admin("stream add s");
        domain.run("admin", "stream add t", 3).says("more streams than 1");
    }
    child.write_faulty("own", "");
    child.run("admin", "module add own.wasm", 2);
    child.run("admin", "revoke acme", 2).says("only the parent");
    top.admin("limit west --max-streams any").says("at most 2 members");
    grandchild.await_exit("admin", "stream add t", 0);
}

#[test]
fn a_role_that_the_parent_withdraws_stops_working_on_its_streams_until_it_is_allowed_again() {
    let top = Domain::named("acme", "");
    let child = top.child("west", "--role nurse");
    child.enrol("bob", "--role nurse");
    top.admin("stream add s");
    top.admin("grant role:nurse@west.acme subscribe s");
    for (limit, exit) in [("nurse", 0), ("porter", 3), ("nurse", 0)] {
        top.admin(&format!("limit west --role {limit}"));
        child.await_exit("bob", "sub s@acme --no-follow", exit);
    }
}

#[test]
fn a_child_grants_its_parents_stream_within_the_grant_that_it_holds() {
    let mut top = Domain::serving("");
    top.add_relays("relay");
    let mut top = top.with_publisher();
    let child = top.child("west", "");
    ["bob", "carol"].iter().for_each(|member| child.enrol(member, ""));
    top.admin("grant west subscribe s --fields n,site --where `n < 4`");
    child.await_exit("admin", "grant bob subscribe s@acme --fields n --where `site = 'north'`", 0);
    child.admin("grant carol subscribe s@acme");
    for beyond in ["--fields secret", "--where `secret = 1`", "--where `$topic = 'a'`", "--history"] {
        child.run("admin", &format!("grant bob subscribe s@acme {beyond}"), 3).says("fields n,site where n < 4");
    }
    child.run("admin", "grant bob publish s@acme", 3);
    let [bob, carol] = ["bob", "carol"].map(|member| child.start(member, "sub s@acme"));
    assert!(top.admin("grants").stdout.contains("by west.acme"));
    let event =
        |number: usize| format!("{{\"n\":{number},\"site\":\"{}\",\"secret\":1}}\n", ["north", "south"][number % 2]);
    let mut publisher = top.start("alice", "pub s");

    // The child revokes its own grant without the parent.
    top.authority = None;
    publisher.feed(&(0..6).map(event).collect::<String>());
    carol.await_lines(4);
    bob.await_lines(2);
    child.admin("revoke bob s@acme");
    assert_eq!(bob.exits_unprompted(3).stdout, "{\"n\":0}\n{\"n\":2}\n");
    publisher.feed(&event(1));
    carol.await_lines(5);
    assert!(!carol.terminate().stdout.contains("secret"));
}
