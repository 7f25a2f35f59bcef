//! Partitioned streams on real processes: erasure at every holder, other domains, paths, stacks and bad input.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::bridges::device;
use crate::harness::{Domain, Process, eventually, files_under, listening_address};
use crate::network::network;

const BY_CUSTOMER: &str = "--partition-by customer";
const ERASE: &str = "erase s --where `customer = 'globex'` --discard --json";

/// An event for each of these customers in turn, for each of these numbers.
fn readings(customers: &[&str], numbers: std::ops::Range<u32>) -> String {
    let line = |n| customers.iter().map(move |customer| format!("{{\"customer\":\"{customer}\",\"n\":{n}}}\n"));
    numbers.flat_map(line).collect()
}

fn enrol_tenants(domain: &Domain, tenants: &[&str]) {
    domain.admin("grant role:tenant subscribe s --where customer=$member");
    tenants.iter().for_each(|tenant| domain.enrol(tenant, "--role tenant"));
}

/// How many of these byte strings are in some file of a folder.
fn count_held(domain: &Domain, folder: &str, wanted: &[Vec<u8>]) -> usize {
    let files = Vec::from_iter(files_under(&domain.path(folder)).iter().filter_map(|path| fs::read(path).ok()));
    wanted
        .iter()
        .filter(|bytes| files.iter().any(|file| file.windows(bytes.len()).any(|window| window == *bytes)))
        .count()
}

/// The first bytes of the ciphertext of each chunk in the log, in its order.
fn samples(domain: &Domain) -> Vec<Vec<u8>> {
    let batches = domain.admin("inspect s --count 1000 --json").json();
    let chunks = batches["batches"].as_array().unwrap().iter().flat_map(|batch| batch["chunks"].as_array().unwrap());
    chunks
        .filter(|chunk| chunk["count"] != 0)
        .map(|chunk| hex::decode(chunk["sample"].as_str().unwrap()).unwrap())
        .collect()
}

fn spooled_bytes(domain: &Domain) -> u64 {
    files_under(&domain.path("alice/spools")).iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
}

#[test]
fn an_erasure_reaches_each_copy_and_spool_even_if_down_and_a_restore_brings_nothing_back() {
    let mut domain = Domain::serving("");
    domain.add_relays("one two");
    domain.admin(&format!("stream add s {BY_CUSTOMER} --copies 2"));
    domain.enrol("alice", "");
    domain.admin("grant alice publish s");
    enrol_tenants(&domain, &["globex", "initech"]);
    domain.publish("alice", &readings(&["globex", "initech"], 0..5));
    let all = samples(&domain);
    let [erased, kept] = [0, 1].map(|first| Vec::from_iter(all.iter().skip(first).step_by(2).cloned()));
    let held = |domain: &Domain, relay| (count_held(domain, relay, &erased), count_held(domain, relay, &kept));
    eventually(|| "both copies".into(), || [held(&domain, "one"), held(&domain, "two")] == [(5, 5); 2]);
    domain.back_up();

    domain.relays.clear();
    let large = format!("{{\"customer\":\"globex\",\"rest\":\"{}\"}}\n", "x".repeat(100_000));
    let mut spooler = domain.start("alice", "pub s --spool 1MiB");
    spooler.feed(&(large + &readings(&["initech", "globex"], 5..6)));
    eventually(|| "the spool".into(), || spooled_bytes(&domain) > 100_000);
    spooler.terminate();
    domain.start_relay("one", "");
    domain.run("admin", &ERASE.replace(" --discard", ""), 2).says("--discard");
    let report = domain.admin(ERASE).says("two has not confirmed").json();
    assert_eq!(
        (&report["removed"], &report["unconfirmed_relays"]),
        (&json!([{ "relay": "one", "events": 5 }]), &json!(["two"]))
    );
    assert_eq!(report["unconfirmed_members"], json!(["alice", "globex"]));
    assert_eq!([held(&domain, "one"), held(&domain, "two")], [(0, 5), (5, 5)]);
    assert!(!domain.admin("audit log").stdout.lines().any(|line| line.contains("erased") && line.contains("globex")));

    domain.relays.clear();
    let spooler = domain.start("alice", "pub s --spool 1MiB");
    eventually(|| "the spool to be purged".into(), || spooled_bytes(&domain) < 100_000);
    spooler.terminate();

    domain.authority = None;
    fs::remove_dir_all(domain.path("admin")).unwrap();
    domain.restore();
    domain.start_relay("one", "");
    domain.recover();
    domain.start_relay("two", "");
    eventually(|| domain.admin(ERASE).stdout, || domain.admin(ERASE).json()["unconfirmed_relays"] == json!([]));
    assert_eq!([held(&domain, "one"), held(&domain, "two")], [(0, 5); 2]);
    domain.run("alice", "pub s --spool 1MiB", 0);
    assert_eq!(domain.history("initech"), readings(&["initech"], 0..6));
    let former = domain.run("globex", "sub s --from start --no-follow", 0).says("erased").says("customer = \"globex\"");
    assert_eq!(former.stdout, "");
    domain.write("more.jsonl", readings(&["globex"], 9..10));
    domain.run("alice", "pub s more.jsonl", 2).says("line 1").says("erased").says("--skip-bad");
    for (n, spool) in [(6, ""), (7, "--spool 1MiB")] {
        domain.write("more.jsonl", readings(&["globex", "initech"], n..n + 1));
        domain
            .run("alice", &format!("pub s more.jsonl --skip-bad {spool}"), 0)
            .says("dropped 1 event")
            .says("ed 1 event on");
    }
    assert_eq!(domain.history("initech"), readings(&["initech"], 0..8));
    assert!(!domain.path("alice/rejected").exists());
}

#[test]
fn a_copy_that_was_away_hears_of_an_erasure_from_another_while_the_authority_is_down() {
    let mut domain = Domain::serving("");
    domain.add_relays("one two");
    domain.admin(&format!("stream add s {BY_CUSTOMER} --copies 2"));
    domain.publish("admin", &readings(&["globex", "initech"], 0..2));
    let all = samples(&domain);
    eventually(|| "both copies".into(), || ["one", "two"].map(|relay| count_held(&domain, relay, &all)) == [4; 2]);
    domain.relays.clear();
    domain.start_relay("one", "");
    domain.admin(ERASE).says("two has not confirmed");

    domain.authority = None;
    domain.start_relay("two", "");
    let kept = [all[1].clone(), all[3].clone()];
    eventually(|| "the erasure".into(), || [&all[..], &kept].map(|some| count_held(&domain, "two", some)) == [2; 2]);
}

#[test]
#[ignore = "needs Mosquitto's clients"]
fn gateways_partition_by_topic_and_drop_what_is_erased_whether_running_or_not() {
    let domain = Domain::new("--partition-by $topic.2", &["bob", "cy"]);
    domain.admin("grant role:tenant subscribe s --topic site/$member/#");
    domain.enrol("initech", "--role tenant");
    let start = |home| domain.start(home, &format!("gateway mqtt s --listen {}:0", domain.host));
    let (near, running, stopped) = (start("alice"), start("bob"), start("cy"));
    for customer in ["globex", "initech"] {
        device(&domain, &near, &["-r", "-t", &format!("site/{customer}/door"), "-m", &format!("{customer} secret")])
            .exits(0);
    }
    let retained = |gateway: &Process| {
        let address = listening_address(gateway);
        let (host, port) = address.split_once(':').unwrap();
        domain.launch(Command::new("mosquitto_sub").args(["-h", host, "-p", port, "-t", "site/#"]), "reader".into())
    };
    let held = |home| count_held(&domain, home, &[b"globex secret".to_vec(), b"initech secret".to_vec()]);
    eventually(|| "both gateways to save".into(), || [held("bob"), held("cy")] == [2, 2]);
    stopped.terminate();
    assert_eq!(domain.run("initech", "sub s --from start --no-follow --format lines", 0).stdout, "initech secret\n");

    let report = domain.admin("erase s --where `$topic.2 = 'globex'` --discard --json").json();
    assert_eq!(report["unconfirmed_members"], json!(["cy"]));
    eventually(|| "the running gateway to save".into(), || held("bob") == 1);
    let returned = start("cy");
    assert_eq!(held("cy"), 1);
    for reader in [&running, &returned].map(retained) {
        reader.await_ending("initech secret\n");
        assert_eq!(reader.lines(), 1);
    }
}

#[test]
fn another_domains_tenants_read_and_write_their_own_and_its_relay_erases() {
    let (acme, clinic) = (Domain::named("acme", ""), Domain::named("clinic", ""));
    acme.admin(&format!("stream add s {BY_CUSTOMER}"));
    acme.invite_peer(&clinic, "clinic", "");
    ["ada", "bo"].iter().for_each(|name| clinic.enrol(name, "--role tenant"));
    for action in ["subscribe", "publish"] {
        acme.admin(&format!("grant role:tenant@clinic {action} s --where customer=$member"));
    }
    acme.run("admin", "grant ada@clinic publish s", 2).says("--trust-foreign-publishers");
    let readers = ["ada", "bo"].map(|home| {
        eventually(|| "the grant".into(), || clinic.spawn(home, "sub s@acme --no-follow").exit_code() == 0);
        clinic.start(home, "sub s@acme")
    });
    acme.publish("admin", &readings(&["ada@clinic", "bo@clinic", "other"], 0..1));
    readers.iter().for_each(|reader| reader.await_lines(1));
    clinic.write("own.jsonl", readings(&["ada@clinic"], 1..2));
    clinic.run("ada", "pub s@acme own.jsonl", 0);
    clinic.run("bo", "pub s@acme own.jsonl", 3);
    readers[0].await_lines(2);

    let report = acme.admin("erase s --where `customer = 'ada@clinic'` --discard --json").json();
    let removed = Vec::from_iter(report["removed"].as_array().unwrap().iter().map(|one| one["events"].clone()));
    assert_eq!((removed, &report["unconfirmed_relays"]), (vec![Value::from(1); 2], &json!([])));
    readers[0].await_words("erased");
    let [ada, bo] = readers.map(Process::terminate);
    assert_eq!([ada.stdout, bo.stdout], [readings(&["ada@clinic"], 0..2), readings(&["bo@clinic"], 0..1)]);
    assert!(!bo.stderr.contains("notice"), "{}", bo.stderr);
    assert_eq!(acme.history("admin"), readings(&["bo@clinic", "other"], 0..1));
}

#[test]
fn a_tenant_reads_on_two_paths_through_rotation_new_stacks_and_the_loss_of_a_relay() {
    let mut domain = network("a1 a2 b1 b2", "a1-b1 a2-b2", BY_CUSTOMER, "a1,a2", "b1,b2");
    domain.admin("grant bob subscribe s --where `customer IN ('c7', 'c8')` --replace");
    domain.add_shipped("example-chacha");
    let customers = Vec::from_iter((0..200).map(|number| format!("c{number}")));
    let customers = Vec::from_iter(customers.iter().map(String::as_str));
    let (subscriber, mut publisher) = (domain.start("bob", "sub s --paths 2"), domain.start("alice", "pub s"));
    let steps =
        ["rotate s", "stream set s --stack example-chacha,aes-256-gcm,ml-dsa-65", "stream set s --stack pairwise-mac"];
    for n in 0..5 {
        publisher.feed(&readings(&customers, n..n + 1));
        subscriber.await_lines(2 * u64::from(n + 1));
        match steps.get(n as usize) {
            Some(step) => drop(domain.admin(step)),
            None => drop(domain.relays.remove("b1")),
        }
    }
    publisher.exits(0);
    assert_eq!(subscriber.terminate().stdout, readings(&["c7", "c8"], 0..5));
    assert_eq!(
        domain.run("bob", "sub s --from last --no-follow --where customer='c8'", 0).stdout,
        readings(&["c8"], 4..5)
    );
}

#[test]
fn what_does_not_fit_partitions_is_refused_with_its_reason() {
    let domain = Domain::new("--partition-by customer,device", &["bob"]);
    domain
        .write("bad.jsonl", "{\"customer\":\"a\",\"device\":1}\n{\"customer\":\"a\",\"device\":1.5}\n{\"device\":1}\n");
    for (home, command) in [("admin", "preview bob s bad.jsonl"), ("alice", "pub s bad.jsonl")] {
        domain.run(home, command, 2).says("line 2").says("its device is a number but no integer");
    }
    domain.run("alice", "pub s bad.jsonl --skip-bad", 0).says("line 3").says("its customer is missing");
    for (command, reason) in [
        ("grant bob subscribe s --fields customer,n", "add device to --fields"),
        ("erase s --where device=1 --discard", "none without those before it"),
        ("erase s --where `customer LIKE 'a%'` --discard", "= or IN"),
        ("stream set s --partition-by customer", "add a new stream"),
        ("stream add t --partition-by a,b,c,d", "one to three"),
        ("stream add t --partition-by a --mode mesh --index a=int:0..8/4", "index the field instead"),
        ("stream add t --partition-by a --via mqtt://127.0.0.1:1 --retain 0", "leave out the carrier"),
    ] {
        domain.run("admin", command, 2).says(reason);
    }
    domain.write("policy.toml", domain.admin("export").stdout);
    domain.admin("apply policy.toml");
    assert_eq!(domain.admin("streams --json").json()[0]["partition_by"], json!(["customer", "device"]));
}
