//! What grants let through.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus::{Client, Delivery, Event, Publisher, SubscribeOptions, Subscription};
use sealbus_sim::conformance::{self, Deployment, Index, Setting};
use tokio::runtime::Runtime;

use crate::harness::{Domain, Flow, numbered};

/// A domain of real processes, as a deployment for the conformance suite.
struct RealDeployment {
    publisher: Publisher,
    subscriptions: BTreeMap<String, Subscription>,
    runtime: Runtime,
    domain: Domain,
}

pub(crate) fn flag(name: &str, value: &str) -> String {
    if value.is_empty() { String::new() } else { format!("{name} `{value}`") }
}

impl Deployment for RealDeployment {
    fn grant(&mut self, reader: &str, filter: &str, fields: &str, replace: bool) {
        if !self.domain.path(reader).exists() {
            self.domain.enrol(reader, "");
        }
        let (filter, fields, replace) =
            (flag("--where", filter), flag("--fields", fields), if replace { "--replace" } else { "" });
        self.domain.admin(&format!("grant {reader} subscribe s {filter} {fields} {replace}"));
    }

    fn subscribe(&mut self, reader: &str, filter: &str) {
        let options = sealbus_sim::scope(filter, "")
            .filter
            .into_iter()
            .fold(SubscribeOptions::default(), SubscribeOptions::filter);
        let subscription = self
            .runtime
            .block_on(async { Client::open(self.domain.path(reader)).await?.subscribe("s", options).await });
        self.subscriptions.insert(reader.to_owned(), subscription.unwrap());
    }

    fn publish(&mut self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.runtime.block_on(self.publisher.publish(event)).unwrap());
        self.runtime.block_on(self.publisher.flush()).unwrap();
    }

    fn received(&mut self, reader: &str, expected: usize) -> Vec<Event> {
        let (subscription, mut events) = (self.subscriptions.get_mut(reader).unwrap(), Vec::new());
        loop {
            let wait = Duration::from_millis(if events.len() < expected { 30_000 } else { 200 });
            match self.runtime.block_on(async { tokio::time::timeout(wait, subscription.recv()).await }) {
                Ok(Ok(Some(Delivery::Event(received)))) => events.push(received.event),
                Ok(other) => panic!("{reader}: {other:?}"),
                Err(_) => return events,
            }
        }
    }
}

pub(crate) const WITH_AND_WITHOUT_A_LOG: [&[&str]; 2] = [&[], &["--retain", "0"]];

/// Runs the conformance suite on each transport, over the carrier at `url`. An empty `url` stands for no carrier.
pub(crate) fn conform_via(url: &str, mode: &'static str, transports: &[&'static [&'static str]]) {
    for &transport in transports {
        conformance::run(Setting { mode, transport }, |setting, index| deploy(url, setting, index));
    }
}

fn deploy(url: &str, Setting { mode, transport }: Setting, index: Index) -> RealDeployment {
    let (flags, runtime) = (transport.join(" "), Runtime::new().unwrap());
    let domain = match mode {
        // A simulated one would hash the whole program for each case.
        "broker" => Domain::serving("")
            .with_broker("trusted", "")
            .with_stream(&format!("--mode broker --trust-broker {flags}"), &[]),
        "mesh" => crate::mesh::domain(&index.iter().fold(flags, |flags, spec| format!("{flags} --index {spec}"))),
        _ if !url.is_empty() => crate::carriers::domain(&format!("--via {url} {flags}"), &[]),
        _ => Domain::new(&flags, &[]),
    };
    let publisher = runtime.block_on(async { Client::open(domain.path("alice")).await?.publisher("s").await }).unwrap();
    RealDeployment { publisher, subscriptions: BTreeMap::new(), runtime, domain }
}

#[test]
fn all_three_modes_deliver_what_the_model_says_of_random_grants_filters_and_events() {
    // The simulator tries more seeds.
    let deliver = |mode| {
        let run = |seed| {
            conformance::run_random(Setting { mode, transport: &[] }, seed, |setting, index| deploy("", setting, index))
        };
        (0..3).map(run).sum::<usize>()
    };
    let counts = ["relay", "broker", "mesh"].map(deliver);
    assert!(counts[0] > 100 && counts == [counts[0]; 3], "{counts:?}");
}

#[test]
fn relay_mode_conforms_with_and_without_a_log() {
    conform_via("", "relay", &WITH_AND_WITHOUT_A_LOG);
}

#[test]
fn broker_mode_conforms_with_and_without_a_log() {
    conform_via("", "broker", &WITH_AND_WITHOUT_A_LOG);
}

#[test]
fn mesh_mode_conforms_under_both_strategies() {
    conform_via("", "mesh", &[&[], &["--routing", "multi-credential"]]);
}

#[test]
fn a_limited_subscriber_gets_exactly_the_preview_and_cannot_probe() {
    let domain = Domain::new("", &[]);
    domain.write("p.csv", "name,ward,age\nAda,east,36\nBo,west,41\nCy,east,\n");
    domain.enrol("bob", "--role nurse");
    domain.run("admin", "preview bob s p.csv", 3).says("sealbus grant bob subscribe s");
    let limits = "--where `ward = 'east'` --fields age,agee";
    let tried =
        domain.admin(&format!("preview bob s p.csv {limits}")).says("no event in p.csv has the field agee").stdout;
    assert_eq!(tried, "{\"age\":36}\n{\"age\":null}\n");

    domain.admin(&format!("grant role:nurse subscribe s {limits}"));
    domain.run("alice", "pub s p.csv", 0).says("2 to view 1");
    assert_eq!([domain.admin("preview bob s p.csv").stdout, domain.history("bob")], [tried.clone(), tried.clone()]);
    let probe =
        |filter: &str| domain.run("bob", &format!("sub s --from start --no-follow --where `{filter}`"), 0).stdout;
    assert_eq!(["name = 'Ada'", "name <> 'Ada'", "ward = 'east'", "name IS NULL"].map(probe), ["", "", "", &tried]);
}

#[test]
fn grants_that_change_under_a_running_stream_give_each_event_once() {
    let domain = Domain::new("", &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::start(&domain, "alice"));
    for change in
        ["--fields n --replace", "--where `n >= 0`", "--where `n > 5` --fields n,m", "", "--fields n,z --replace"]
    {
        subscriber.await_progress();
        domain.admin(&format!("grant bob subscribe s {change}"));
    }
    subscriber.await_progress();
    let total = flow.finish();
    subscriber.assert_got_all(total);
    // A later subscription gets none of the wider views back.
    let (later, all) = (domain.history("bob"), numbered(0..total));
    let mut rest = all.lines().skip(1);
    assert!(later.lines().all(|line| rest.any(|one| one == line)) && later.ends_with(&numbered(total - 1..total)));
}

#[test]
fn history_is_granted_only_when_asked_for_and_revoke_shows_what_remains() {
    let domain = Domain::new("", &[]);
    domain.publish("alice", &numbered(0..2));
    domain.enrol("bob", "--role staff");
    domain.admin("grant bob subscribe s");
    domain.publish("alice", &numbered(2..4));
    assert_eq!(domain.history("bob"), numbered(2..4));
    domain.admin("grant role:staff subscribe s --history").says("history reaches back to 20");
    assert_eq!(domain.history("bob"), numbered(0..4));

    assert!(domain.admin("revoke bob s").stdout.contains("role:staff"));
    assert_eq!(domain.history("bob"), numbered(0..4));
    assert!(domain.admin("revoke --grant 3").stdout.contains("no access"));
    domain.run("bob", "sub s", 3);
}

#[test]
fn a_corrected_invite_gives_nothing_of_the_role_that_it_had_before() {
    let domain = Domain::new("", &[]);
    domain.admin("grant role:doctor subscribe s --history");
    domain.admin("grant role:clerk subscribe s --fields n");
    domain.admin("invite eve --out mistake.invite --role doctor");
    domain.publish("alice", "{\"n\":0,\"secret\":1}\n");
    domain.enrol("eve", "--role clerk");
    domain.publish("alice", "{\"n\":1,\"secret\":1}\n");
    assert_eq!(domain.history("eve"), numbered(1..2));
}

#[test]
fn a_durable_subscriber_is_told_of_a_break_in_its_grant_but_not_of_new_history() {
    let domain = Domain::new("", &[]);
    domain.publish("alice", &numbered(0..1));
    domain.enrol("bob", "");
    domain.admin("grant bob subscribe s");
    let resume = |exit_code| domain.run("bob", "sub s --durable d --from start --no-follow", exit_code);
    resume(0);
    domain.admin("grant bob subscribe s --history");
    assert_eq!(resume(0).stdout, "");

    domain.publish("alice", &numbered(1..2));
    domain.admin("revoke bob s");
    domain.admin("grant bob subscribe s");
    domain.publish("alice", &numbered(2..3));
    assert_eq!(resume(5).says("ended and was given again").stdout, numbered(2..3));
    resume(0);
}
