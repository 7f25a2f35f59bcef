//! Mesh mode. No relay runs in any of these.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::harness::{Domain, Flow, Process, Tap, eventually, numbered};

/// The stream `s`, and its publisher `alice`.
pub(crate) fn domain(flags: &str) -> Domain {
    let domain = Domain::serving("");
    domain.admin(&format!("stream add s --mode mesh {flags}"));
    domain.enrol("alice", "");
    domain.admin("grant alice publish s");
    domain
}

fn peers(domain: &Domain, home: &str) -> Vec<Value> {
    domain.run(home, "status --json", 0).json()["mesh"].as_array().unwrap().clone()
}

fn sorted(lines: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = lines.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
#[ignore = "needs real data"]
fn twenty_subscribers_get_exactly_their_rows_while_a_third_are_killed_and_the_epoch_changes() {
    let file = Path::new(&std::env::var("SEALBUS_TEST_DATA").unwrap()).join("iot/noaa_daily_weather.csv");
    let csv = fs::read_to_string(file).unwrap();
    let (header, rows): (_, Vec<&str>) = (csv.lines().next().unwrap(), csv.lines().skip(1).collect());
    let domain = domain("--index location --index temp_max=-20..44/4 --epoch 20s");
    // Even-numbered members have their ranges as grants, and odd-numbered ones as filters of their own.
    let ranges: Vec<(i32, i32, Option<&str>)> = (0..20)
        .map(|one| {
            (
                -12 + one / 3 * 4,
                44 - one % 7 * 4 - one / 7 * 4,
                [None, Some("Seattle"), None, None, Some("New York")][one as usize % 5],
            )
        })
        .map(|(low, high, place)| (low.min(high - 4), high, place))
        .collect();
    assert_eq!(ranges.iter().collect::<BTreeSet<_>>().len(), 20);
    let filter = |(low, high, place): &(i32, i32, Option<&str>)| {
        let place = place.map(|place| format!(" AND location = '{place}'")).unwrap_or_default();
        format!("--where `temp_max >= {low} AND temp_max < {high}{place}`")
    };
    for (one, wanted) in ranges.iter().enumerate() {
        domain.enrol(&format!("m{one}"), "");
        domain
            .admin(&format!("grant m{one} subscribe s {}", if one % 2 == 0 { filter(wanted) } else { String::new() }));
    }
    let start =
        |(one, wanted)| {
            Some(domain.start(
                &format!("m{one}"),
                &format!("sub s {}", if one % 2 == 1 { filter(wanted) } else { String::new() }),
            ))
        };
    let mut subscribers: Vec<Option<Process>> = ranges.iter().enumerate().map(start).collect();

    let mut publisher = domain.start("alice", "pub s --format csv");
    let mut feed = |rows: &[&str]| publisher.feed(&(rows.join("\n") + "\n"));
    feed(&[header]);
    feed(&rows[..700]);
    subscribers[0].as_ref().unwrap().await_lines(700);
    let mut by_children = peers(&domain, "admin");
    by_children.retain(|peer| peer["action"] == "subscribe");
    by_children.sort_by_key(|peer| std::cmp::Reverse(peer["children"].as_u64()));
    let is_inner = |peer: &Value| {
        peer["seats"]
            .as_array()
            .unwrap()
            .iter()
            .any(|virtual_peer| virtual_peer["depth"] != 1 && virtual_peer["children"] != 0)
    };
    assert!(by_children[..7].iter().any(is_inner), "{by_children:?}");
    for (peer, rows) in by_children[..7].iter().zip(rows[700..1400].chunks(100)) {
        feed(rows);
        subscribers[peer["name"].as_str().unwrap()[1..].parse::<usize>().unwrap()] = None;
    }
    let epoch = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 20;
    let (first, mut rest) = (epoch(), rows[1400..].chunks(5));
    while epoch() == first {
        feed(rest.next().unwrap());
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    rest.by_ref().take(40).for_each(&mut feed);
    domain.admin("rotate s");
    rest.for_each(feed);
    publisher.exits(0).says("published 2922 events");

    for ((low, high, place), subscriber) in
        ranges.iter().zip(subscribers).filter_map(|(wanted, one)| Some((wanted, one?)))
    {
        let cells = rows.iter().map(|row| row.split(',').collect::<Vec<_>>());
        let is_owed = |row: &Vec<&str>| {
            (f64::from(*low)..f64::from(*high)).contains(&row[3].parse().unwrap())
                && place.is_none_or(|place| place == row[0])
        };
        let as_json = |row: Vec<&str>| {
            let field = |(name, cell): (&str, &str)| match cell.parse::<f64>() {
                Ok(_) => format!("{name:?}:{cell}"),
                Err(_) => format!("{name:?}:{cell:?}"),
            };
            format!("{{{}}}\n", header.split(',').zip(row).map(field).collect::<Vec<_>>().join(","))
        };
        let owed: String = cells.filter(is_owed).map(as_json).collect();
        subscriber.await_lines(owed.lines().count() as u64);
        let output = subscriber.terminate();
        assert!(!owed.is_empty() && sorted(&output.stdout) == sorted(&owed), "{low}..{high} in {place:?}");
        assert!(!output.stderr.contains("notice"), "{}", output.stderr);
    }
}

#[test]
fn events_pass_from_peer_to_peer_and_go_on_without_the_authority() {
    let mut domain = Domain::empty();
    let tap = Tap::new(&domain.host);
    domain.admin(&format!("init acme --listen {}:0 --advertise {}", domain.host, tap.address));
    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    tap.point_at(domain.authority.as_ref().unwrap());
    domain.admin("stream add s --mode mesh --index n=int:0..1000000/1000000");
    for (member, action) in [("alice", "publish"), ("bob", "subscribe")] {
        domain.enrol(member, "");
        domain.admin(&format!("grant {member} {action} s"));
    }
    let top = domain.start("bob", &format!("sub s --listen {}:0", domain.host));
    let child = domain.start("bob", "sub s --where `n >= 0`");
    let flow = Flow::start(&domain, "alice");
    child.await_progress();
    eventually(
        || "the overlay".into(),
        || peers(&domain, "bob").iter().any(|peer| peer["seats"][0]["parent_name"] == "bob"),
    );
    eventually(|| "a hit rate".into(), || peers(&domain, "alice")[0]["capsule_hit_rate"].as_f64() > Some(0.9));
    assert!(domain.admin("status").stdout.contains("FALSE POSITIVES"));

    let before = tap.recorded.lock().unwrap().len();
    domain.write("large", "x".repeat(1 << 20));
    let whole = domain.start("bob", "sub s --count 1 --where `n IS NULL` --format lines");
    domain.run("alice", "pub s large --format raw", 0);
    assert_eq!(whole.exits(0).stdout.len(), (1 << 20) + 1);
    assert!(tap.recorded.lock().unwrap().len() - before < 1 << 19);

    domain.authority = None;
    drop(top);
    child.await_progress();
    child.assert_got_all(flow.finish());
    domain.run("bob", "sub s", 4).says("needs its authority");
}

#[test]
fn revoking_stops_a_subscriber_and_a_publisher() {
    let domain = domain("");
    for member in ["bob", "carol"] {
        domain.enrol(member, "");
        domain.admin(&format!("grant {member} subscribe s"));
    }
    let (bob, carol, mut alice) =
        (domain.start("bob", "sub s"), domain.start("carol", "sub s --meta"), domain.start("alice", "pub s"));
    alice.feed(&numbered(0..3));
    bob.await_lines(3);
    domain.admin("revoke bob");
    alice.feed(&numbered(3..6));
    assert_eq!(bob.exits(3).stdout, numbered(0..3));
    carol.await_lines(6);
    domain.admin("revoke alice s");
    alice.exits_unprompted(3);
    eventually(|| carol.stderr(), || carol.stderr().contains("publisher revoked"));
    assert!(carol.stdout().contains(r#""publisher":"anonymous-"#) && !carol.stdout().contains("alice"));
}

#[test]
fn bad_input_is_refused_with_its_remedy() {
    let domain = domain("--index temp=-20..44/4 --index site");
    domain.enrol("bob", "");
    for (command, expected) in [
        ("grant bob subscribe s --where `temp > 30`", "within it is: --where \"temp >= 32\""),
        ("grant bob publish s --where `temp > 30`", "around it is: --where \"temp >= 28\""),
        ("preview bob s none.csv --where `wind > 3`", "cannot express wind > 3"),
        ("grant bob subscribe s --fields temp", "add site to --fields"),
        ("grant bob subscribe s --history", "no log"),
        ("stream add t --index temp", "--mode mesh"),
        ("stream add t --mode mesh --index temp=44..-20/4", "must rise"),
        ("stream set s --retain 1h", "no log"),
        ("stream set s --stack ml-dsa-65", "ed25519"),
        ("sub s --durable d", "no log"),
        ("sub s --listen 0.0.0.0:0", "advertise"),
    ] {
        domain.run("admin", command, 2).says(expected);
    }
    assert_eq!(domain.admin("grants --json").json().as_array().unwrap().len(), 1);

    let subscriber = domain.start("admin", "sub s --count 3");
    domain.write("in.csv", "site,temp\nnorth,1\nnorth,44\n,\n");
    let refused = domain
        .run("alice", "pub s in.csv", 2)
        .says("line 3: the indexed attribute temp must be a number from -20 to below 44");
    refused.says("1 event published");
    domain.write("in.jsonl", "{\"temp\":\"warm\"}\n{\"temp\":-20}\n{}\n");
    domain.run("alice", "pub s in.jsonl --skip-bad", 0).says("set 1 bad line aside");
    assert_eq!(sorted(&subscriber.exits(0).stdout), [r#"{"site":"north","temp":1}"#, r#"{"temp":-20}"#, "{}"]);
}
