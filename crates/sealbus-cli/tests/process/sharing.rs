//! Broker mode across domains, and what a host sees of it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::brokers::SIMULATED;
use crate::harness::{Domain, eventually, listening_address, numbered};

const RECORDS: &str = r#"{"name":"Ada","age":36,"injury":"burn"}
{"name":"Bo","age":41,"injury":"cut"}
"#;

/// Makes the hospital, its stream `s`, and the institute. With `is_dialled`, the hospital has the inbound port.
fn peered(platforms: [&str; 2], is_dialled: bool, stream_flags: &str) -> (Domain, Domain) {
    let hospital = Domain::named("hospital", "--no-relay").with_broker(platforms[0], "");
    let hospital = hospital.with_stream(&format!("{SIMULATED} --trust-broker {stream_flags}"), &["doctor"]);
    let institute = Domain::named("institute", "--no-relay").with_broker(platforms[1], "");
    if is_dialled {
        hospital.invite_peer(&institute, "institute", "")
    } else {
        institute.invite_peer(&hospital, "hospital", "")
    }
    (hospital, institute)
}

fn read(domain: &Domain, member: &str, flags: &str) -> String {
    domain.run(member, &format!("sub s@hospital --from start --no-follow {flags}"), 0).stdout
}

#[test]
fn a_nurse_gets_name_and_injury_a_researcher_no_name_and_an_event_with_no_policy_stays_home() {
    let pairs = [
        (["simulated", "simulated"], true),
        (["trusted", "simulated"], false),
        (["simulated", "trusted"], false),
        (["trusted", "trusted"], true),
    ];
    for (platforms, is_dialled) in pairs {
        let (hospital, institute) = peered(platforms, is_dialled, "--share-per-event");
        for (role, fields) in [("nurse", ""), ("researcher", "--fields age,injury"), ("clerk", "")] {
            institute.enrol(role, &format!("--role {role}"));
            hospital.admin(&format!("grant role:{role}@institute subscribe s {fields}"));
        }
        institute.await_exit("clerk", "sub s@hospital --no-follow", 0);
        let live = institute.start("nurse", "sub s@hospital --where `injury = 'cut'`");
        hospital.write("records.jsonl", RECORDS);
        let shares = "--share role:nurse@institute=name,injury --share role:researcher@institute=name,injury";
        hospital.publish("alice", "{\"name\":\"Cy\",\"injury\":\"cut\"}\n");
        hospital.run("alice", &format!("pub s records.jsonl {shares}"), 0);

        let for_nurse = "{\"name\":\"Ada\",\"injury\":\"burn\"}\n{\"name\":\"Bo\",\"injury\":\"cut\"}\n";
        let for_researcher = "{\"injury\":\"burn\"}\n{\"injury\":\"cut\"}\n";
        assert_eq!(
            ["nurse", "researcher", "clerk"].map(|member| read(&institute, member, "")),
            [for_nurse, for_researcher, ""]
        );
        assert_eq!(hospital.history("doctor"), format!("{{\"name\":\"Cy\",\"injury\":\"cut\"}}\n{RECORDS}"));
        assert_eq!(hospital.admin(&format!("preview role:nurse@institute s records.jsonl {shares}")).stdout, for_nurse);
        for (member, hidden, all) in [("researcher", "name > 'B'", for_researcher), ("nurse", "age > 40", for_nurse)] {
            let field = hidden.split(' ').next().unwrap();
            let probes = [hidden.to_owned(), format!("NOT {hidden}"), format!("{field} IS NULL")];
            assert_eq!(probes.map(|filter| read(&institute, member, &format!("--where `{filter}`"))), ["", "", all]);
        }
        live.await_lines(1);
        hospital.admin("revoke role:nurse@institute");
        assert_eq!(live.exits(3).stdout, "{\"name\":\"Bo\",\"injury\":\"cut\"}\n");
    }
}

#[test]
fn a_foreign_member_publishes_and_reads_through_its_own_broker_only_while_the_owner_accepts_that() {
    let (hospital, institute) = peered(["simulated", "trusted"], true, "--shape 4KiB@50Hz");
    institute.enrol("lab", "");
    ["publish", "subscribe"].iter().for_each(|action| drop(hospital.admin(&format!("grant lab@institute {action} s"))));
    institute.await_exit("lab", "sub s@hospital --no-follow", 0);
    institute.write("in.jsonl", numbered(0..50));
    institute.run("lab", "pub s@hospital in.jsonl", 0);
    assert_eq!([hospital.history("doctor"), read(&institute, "lab", "")], [numbered(0..50), numbered(0..50)]);
    let first = |domain: &Domain, member| {
        domain.run(member, "sub s@hospital --from start --count 1 --meta", 0).json()["publisher"].clone()
    };
    assert_eq!([first(&hospital, "doctor"), first(&institute, "lab")], ["lab@institute", "lab"]);

    // What has been fetched is not passed on, so links can form no loop.
    institute.run("admin", "grant doctor@hospital subscribe s@hospital", 2).says("only to members of this one");
    hospital
        .run("admin", &format!("grant lab@institute subscribe s --pin {}", "0".repeat(64)), 2)
        .says("cannot keep its authority out");
    hospital.admin("stream set s --trust-broker=no");
    institute.await_exit("lab", "sub s@hospital --no-follow", 4);
    institute.run("lab", "sub s@hospital", 4).says("--trust-broker");
}

/// The lengths of each connection's TLS records: those to the broker, and those from it.
type RecordLengths = Arc<Mutex<Vec<[Vec<usize>; 2]>>>;

fn record(listener: TcpListener, target: String) -> RecordLengths {
    let records = RecordLengths::default();
    let all = records.clone();
    thread::spawn(move || {
        for (index, near) in listener.incoming().flatten().enumerate() {
            let far = TcpStream::connect(&target).unwrap();
            all.lock().unwrap().push(Default::default());
            let directions = [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)];
            for (direction, (mut from, mut to)) in directions.into_iter().enumerate() {
                let (all, mut head) = (all.clone(), [0; 5]);
                thread::spawn(move || {
                    while from.read_exact(&mut head).is_ok() {
                        let mut body = vec![0; u16::from_be_bytes([head[3], head[4]]).into()];
                        from.read_exact(&mut body)?;
                        all.lock().unwrap()[index][direction].push(body.len());
                        to.write_all(&[&head[..], &body].concat())?;
                    }
                    to.shutdown(Shutdown::Both)
                });
            }
        }
    });
    records
}

#[test]
fn on_the_wire_and_in_the_log_a_shape_hides_which_subscriber_matched() {
    for shape in ["1KiB@50Hz", "off"] {
        let domain = Domain::serving("");
        let listener = TcpListener::bind((domain.host.as_str(), 0)).unwrap();
        let domain = domain.with_broker("simulated", &format!("--advertise {}", listener.local_addr().unwrap()));
        let records = record(listener, listening_address(domain.relay.as_ref().unwrap()));
        let domain = domain.with_stream(&format!("{SIMULATED} --shape {shape}"), &["bob"]);
        let [matching, _other] = ["n < 200", "n < 0 AND name = 'a much longer filter'"]
            .map(|filter| domain.start("bob", &format!("sub s --where `{filter}`")));
        let mut publisher = domain.start("alice", "pub s");
        let log = domain.relay.as_ref().unwrap().stderr();
        publisher.feed(&numbered(0..200));
        matching.await_lines(200);
        assert_eq!(domain.relay.as_ref().unwrap().stderr(), log);

        let shortest = || records.lock().unwrap()[..2].iter().flatten().map(Vec::len).min().unwrap();
        let count = if shape == "off" { 0 } else { records.lock().unwrap()[0][1].len() + 10 };
        eventually(|| "more cells".into(), || shortest() >= count);
        let [one, other] = [0, 1].map(|index| records.lock().unwrap()[index].clone());
        if shape == "off" {
            assert!(one[1].iter().sum::<usize>() > other[1].iter().sum::<usize>() + 200 * 40);
        } else {
            // The frame's length, the record's type and its tag come on top of the cell.
            assert!(
                (0..2).all(|way| one[way][..count] == other[way][..count]
                    && one[way][10..].iter().all(|length| *length == 1024 + 4 + 17)),
                "{one:?}\n{other:?}"
            );
        }
    }
}

#[test]
fn a_shaped_subscriber_that_overflows_is_told_so_and_the_publisher_is_not_slowed() {
    let domain = Domain::brokered("--shape 256B@100Hz", &["bob"]);
    let [flooded, narrow] =
        ["n >= 0", "n = 999"].map(|filter| domain.start("bob", &format!("sub s --where `{filter}`")));
    domain.write("in.jsonl", numbered(0..1000).replace('}', &format!(",\"pad\":\"{}\"}}", "x".repeat(1000))));
    domain.run("alice", "pub s in.jsonl", 0);
    narrow.await_lines(1);
    eventually(|| flooded.stderr(), || flooded.stderr().contains("overflowed"));
    assert!((500..1000).contains(&flooded.lines()) && !flooded.stderr().contains("reconnect"));
}
