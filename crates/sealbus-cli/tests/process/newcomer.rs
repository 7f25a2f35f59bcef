//! What someone does in their first ten minutes.

use std::process::{Command, Stdio};

use crate::harness::{Domain, eventually, numbered};

#[test]
fn five_commands_carry_a_csv_file() {
    let domain = Domain::empty();
    domain.write("w.csv", "site,code,temp\nnorth,007,1.50\n\"south, upper\",,-3\n");
    domain.admin(&format!("init acme --listen {}:0", domain.host));
    let server = domain.start("admin", "serve");
    domain.admin("stream add s");
    domain.admin("pub s w.csv --topic plant/7").says("published 2 events").says("2 to view 0").says("expire in 1d");
    assert_eq!(
        domain.history("admin"),
        "{\"site\":\"north\",\"code\":\"007\",\"temp\":1.50}\n{\"site\":\"south, upper\",\"code\":null,\"temp\":-3}\n"
    );

    let csv = domain.admin("sub s --from 1h --count 2 --format csv").stdout;
    assert_eq!(csv, std::fs::read_to_string(domain.path("w.csv")).unwrap());
    let meta = domain.admin("sub s --from start --no-follow --meta --where `temp < 0`").json();
    assert_eq!((&meta["publisher"], &meta["seq"], &meta["topic"]), (&"admin".into(), &1.into(), &"plant/7".into()));
    assert_eq!(domain.admin("sub s --idle 200ms").says("earlier events").stdout, "");
    let inspected = domain.admin("inspect s --json").json();
    let chunks =
        inspected["batches"].as_array().unwrap().iter().map(|batch| batch["chunks"][0]["count"].as_u64().unwrap());
    assert_eq!(chunks.sum::<u64>(), 2);
    server.terminate();
    domain.run("admin", "pub s w.csv", 4).says("sealbus serve");
}

#[test]
fn the_demo_shows_three_sides_then_rotates_loses_a_relay_and_revokes() {
    let shown = Domain::empty().run("unused", "demo", 0).stdout;
    let rows: Vec<Vec<&str>> =
        shown.lines().filter(|line| line.starts_with('{')).map(|line| line.split('|').collect()).collect();
    assert!(
        rows.len() == 16
            && rows.iter().all(|row| row[0].contains("mw") && !row[1].contains("mw") && !row[2].contains("hz")),
        "{shown}"
    );
    assert!(
        rows[8..12].iter().any(|row| row[1].contains("north"))
            && rows[12..].iter().all(|row| !row[1].contains("north")),
        "{shown}"
    );
    assert_ne!(rows[0][2].split(':').next(), rows[4][2].split(':').next());
    assert!(shown.contains("(revoked)") && shown.contains("16 of 16"), "{shown}");
}

#[test]
fn lines_and_raw_bytes_arrive_as_they_were() {
    let domain = Domain::new("--stack chacha20-poly1305", &["bob"]);
    domain.write("notes.txt", "first, of two\n\nlast");
    domain.write("blob.bin", [0, 255, 10]);
    domain.run("alice", "pub s notes.txt", 0).says("plain lines");
    domain.run("alice", "pub s blob.bin", 0);
    assert_eq!(domain.run("bob", "sub s --from start --count 3 --format lines", 0).stdout, "first, of two\n\nlast\n");
    assert_eq!(domain.history("bob").lines().last(), Some(r#"{"$base64":"AP8K"}"#));
}

#[test]
fn each_line_of_a_pipe_is_published_as_it_arrives_and_a_signal_ends_the_run_cleanly() {
    let domain = Domain::new("", &["bob"]);
    let (subscriber, mut publisher) = (domain.start("bob", "sub s"), domain.start("alice", "pub s"));
    for number in 0..3 {
        publisher.feed(&numbered(number..number + 1));
        subscriber.await_lines(number + 1);
    }
    let doing = || domain.admin("status").stdout;
    eventually(doing, || ["publishing s", "subscribing to s", "relaying s"].iter().all(|text| doing().contains(text)));
    publisher.terminate().says("published 3 events");
    subscriber.assert_got_all(3);
    assert!(!domain.run("bob", "sub s --from start --no-follow", 0).stderr.contains("notice"));
}

#[test]
fn listings_come_as_json() {
    let domain = Domain::new("--retain 2h --retain-size 5MiB", &["bob"]);
    let stream = &domain.admin("streams --json").json()[0];
    assert_eq!(
        (&stream["relay"], &stream["retain_seconds"], &stream["retain_bytes"]),
        (&"relay".into(), &7200.into(), &(5 << 20).into())
    );
    assert_eq!(domain.admin("grants s --json").json()[1]["who"], "bob");
    assert_eq!(domain.admin("members --json").json()[1]["state"], "joined");
    assert_eq!(domain.run("bob", "status --json", 0).json()["streams"][0]["may"][0], "subscribe");
    assert_eq!(domain.run("relay", "status --json", 0).json()["streams"][0]["may"][0], "relay");
}

#[test]
fn sub_ends_when_its_reader_has_gone_and_is_not_idle_during_a_backlog() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &numbered(0..50_000));
    let last = domain.run("bob", "sub s --from start --where `n = 49999` --idle 1ms", 0);
    assert_eq!(last.stdout, numbered(49_999..50_000));

    let mut command = Command::new(env!("CARGO_BIN_EXE_sealbus"));
    command.args(["sub", "s", "--idle", "10m"]).env("SEALBUS_HOME", domain.path("bob"));
    let mut subscriber = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    subscriber.stdout = None;
    eventually(|| "sub to notice".into(), || subscriber.try_wait().unwrap().is_some());
    assert!(subscriber.wait().unwrap().success());
}

#[test]
fn there_are_completions_and_a_manual_page_with_an_example_for_each_command() {
    let domain = Domain::empty();
    assert!(domain.admin("completions bash").stdout.contains("--retain-size"));
    domain.admin("man pages");
    assert!(
        std::fs::read_to_string(domain.path("pages/sealbus-audit-who.1"))
            .unwrap()
            .contains("sealbus audit who weather")
    );
}
