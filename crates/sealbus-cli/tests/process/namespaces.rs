//! Two domains in network namespaces of their own, joined by three wires that nftables cuts and heals.

use std::process::Command;

use crate::harness::{Domain, Flow, eventually};

/// The virtual cables: one for each path, and one between the authorities. Wire `n` is 10.77.n.1 in the open domain,
/// and 10.77.n.2 in the closed one.
const WIRES: [u8; 3] = [1, 2, 3];

/// A network namespace with a firewall, by name. Dropping it deletes it.
pub(crate) struct Namespace(pub(crate) String);

impl Namespace {
    pub(crate) fn new(side: &str) -> Self {
        let name = format!("sealbus-test-{}-{side}", std::process::id());
        assert!(Command::new("ip").args(["netns", "add", &name]).status().unwrap().success());
        let namespace = Self(name);
        namespace.run("ip link set lo up");
        namespace.run("nft add table inet wall");
        namespace.run("nft add chain inet wall incoming { type filter hook input priority 0 ; }");
        namespace.run("nft add chain inet wall outgoing { type filter hook output priority 0 ; }");
        namespace
    }

    fn succeeds(&self, words: &[&str]) -> bool {
        Command::new("ip").args(["netns", "exec", &self.0]).args(words).output().unwrap().status.success()
    }

    #[track_caller]
    pub(crate) fn run(&self, command: &str) {
        assert!(self.succeeds(&command.split(' ').collect::<Vec<_>>()), "{command}");
    }

    fn can_dial(&self, host: &str, port: u16) -> bool {
        self.succeeds(&["timeout", "2", "bash", "-c", &format!("echo > /dev/tcp/{host}/{port}")])
    }

    fn cut_only(&self, wires: &[u8]) {
        self.run("nft flush table inet wall");
        for wire in wires {
            self.run(&format!("nft add rule inet wall incoming iifname wire{wire} drop"));
            self.run(&format!("nft add rule inet wall outgoing oifname wire{wire} drop"));
        }
    }

    fn domain(&self, name: &str, advertised: &str) -> Domain {
        let mut domain = Domain::empty();
        domain.namespace = Some(self.0.clone());
        domain.admin(&format!("init {name} --listen 0.0.0.0:7420 --advertise {advertised}:7420"));
        domain.authority = Some(domain.start("admin", "serve --no-relay"));
        domain
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.0]).status();
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_domain_with_no_inbound_port_publishes_over_two_paths_that_are_cut_and_healed() {
    let (open, closed) = (Namespace::new("open"), Namespace::new("closed"));
    for wire in WIRES {
        open.run(&format!("ip link add wire{wire} type veth peer name wire{wire} netns {}", closed.0));
        for (end, namespace) in [(1, &open), (2, &closed)] {
            namespace.run(&format!("ip address add 10.77.{wire}.{end}/24 dev wire{wire}"));
            namespace.run(&format!("ip link set wire{wire} up"));
        }
    }
    let (mut acme, mut plant) = (open.domain("acme", "10.77.3.1"), closed.domain("plant", "10.77.3.2"));
    for (domain, prefix, end) in [(&mut acme, "o", 1), (&mut plant, "c", 2)] {
        for wire in [1, 2] {
            domain.enrol(&format!("{prefix}{wire}"), "--kind relay");
            domain.start_relay(&format!("{prefix}{wire}"), &format!("--listen 10.77.{wire}.{end}:7421"));
        }
    }
    assert!(open.can_dial("10.77.1.2", 7421));
    closed.run("nft add rule inet wall incoming iifname != lo tcp flags & (syn|ack) == syn drop");
    assert!(
        ![("10.77.1.2", 7421), ("10.77.2.2", 7421), ("10.77.3.2", 7420)]
            .iter()
            .any(|(host, port)| open.can_dial(host, *port))
    );

    acme.invite_peer(&plant, "plant", "");
    plant.link("c1-o1@acme c2-o2@acme");
    plant.enrol("meter", "--at c1,c2");
    ["twice", "once"].iter().for_each(|member| acme.enrol(member, "--at o1,o2 --role reader"));
    // One stream is the closed domain's own, and on the other it is a guest.
    plant.admin("stream add s");
    plant.admin("grant meter publish s");
    plant.admin("grant role:reader@acme subscribe s");
    acme.admin("stream add t");
    acme.admin("grant role:reader subscribe t");
    acme.admin("grant meter@plant publish t");
    let flows = ["s", "t@acme"].map(|stream| Flow::on(stream, 100, &plant, "meter"));
    let start = |stream: &str| {
        [("twice", "--paths 2"), ("once", "")]
            .map(|(member, flags)| acme.start(member, &format!("sub {stream} --from start {flags}")))
    };
    let subscribers = ["s@plant", "t"].map(start);
    let await_all =
        || subscribers.iter().flatten().for_each(|subscriber| subscriber.await_lines(subscriber.lines() + 100));
    let both_ways = ["c1@plant o1: up", "c1@plant o1: up", "c2@plant o2: up", "c2@plant o2: up"];

    for (wire, link) in [(1, 0), (2, 1)] {
        acme.await_paths("twice", &both_ways);
        open.cut_only(&[wire]);
        eventually(
            || "the cut to be noticed".into(),
            || acme.admin("link list --json").json()[link]["state"] == "down",
        );
        await_all();
        open.cut_only(&[]);
        eventually(|| "the link to heal".into(), || acme.admin("link list --json").json()[link]["state"] == "up");
    }
    acme.await_paths("twice", &both_ways);
    open.cut_only(&WIRES);
    eventually(|| "both cuts to be noticed".into(), || plant.admin("link list").stdout.matches("down").count() == 2);
    let totals = flows.map(Flow::finish);
    assert!(
        subscribers.iter().zip(totals).all(|(pair, total)| pair.iter().all(|subscriber| subscriber.lines() < total))
    );
    open.cut_only(&[]);
    for (pair, total) in subscribers.into_iter().zip(totals) {
        pair.into_iter().for_each(|subscriber| subscriber.assert_got_all(total));
    }
}
