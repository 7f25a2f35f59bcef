//! Broker mode in one domain.

use std::fs;

use rustix::process::Signal;
use sealbus::{Client, Delivery, Event, SubscribeOptions};
use sealbus_node::{Agent, Home};
use serde_json::Value;

use crate::grants::flag;
use crate::harness::{Domain, Flow, Process, broker_program, eventually, files_under, numbered};
use crate::real_data::data;

pub(crate) const SIMULATED: &str = "--mode broker --danger-simulated";

impl Domain {
    /// Adds and starts a broker. Its home is `broker`, and its process is the domain's `relay`.
    pub(crate) fn with_broker(mut self, platform: &str, flags: &str) -> Self {
        self.enrol("broker", "--kind broker");
        if platform == "simulated" {
            self.admin(&format!("attest allow {}", self.measurement()));
        }
        self.relay =
            Some(self.start("broker", &format!("broker -v --listen {}:0 --platform {platform} {flags}", self.host)));
        self
    }

    pub(crate) fn brokered(stream_flags: &str, subscribers: &[&str]) -> Self {
        Self::serving("").with_broker("simulated", "").with_stream(&format!("{SIMULATED} {stream_flags}"), subscribers)
    }

    fn measurement(&self) -> String {
        let program = broker_program().map(|path| format!("--program `{path}`")).unwrap_or_default();
        self.run("broker", &format!("attest measure --json {program}"), 0).json()["measurement"]
            .as_str()
            .unwrap()
            .into()
    }

    fn restart_broker(&mut self) {
        self.relay = None;
        self.relay = Some(self.start("broker", "broker --platform simulated"));
    }

    fn key_version(&self) -> u64 {
        self.status_of("streams", "s")["views"][0]["key_version"].as_u64().unwrap()
    }
}

#[test]
fn a_broker_serves_only_once_it_is_allowed_and_a_stream_accepts_its_platform() {
    let mut domain = Domain::serving("");
    domain.enrol("broker", "--kind broker");
    domain.admin("stream add s --mode broker").says("no attested broker");
    let command = format!("broker --listen {}:0 --platform simulated", domain.host);
    let allow = format!("attest allow {}", domain.measurement());
    domain.run("broker", &command, 3).says(&allow);
    domain.admin(&format!("{allow} --min-patch 2"));
    domain.run("broker", &command, 3).says("at least 2");
    for (platform, cause) in [("sgx", "gramine-sgx"), ("tdx", "configfs-tsm")] {
        domain.run("broker", &format!("broker --platform {platform}"), 2).says(cause);
    }
    domain.run("broker", "relay", 2).says("--kind relay");
    domain.admin(&allow);
    domain.relay = Some(domain.start("broker", &command));
    domain.run("admin", "pub s", 4).says("--danger-simulated");
    domain.admin("stream set s --trust-broker").says("--danger-simulated");
    domain.admin("stream set s --danger-simulated");
    domain.publish("admin", &numbered(0..3));
    assert_eq!(domain.history("admin"), numbered(0..3));
    assert!(domain.admin("status").stdout.contains("SIMULATED") && domain.admin("inspect s").stdout.contains("events"));

    domain.run("admin", "stream set s --mode relay", 2).says("keeps its mode");
    domain.run("admin", "stream set s --stack on-change", 2).says("no filter module");
    domain.run("admin", "sub s --paths 2", 2).says("one path");
    domain.run("admin", "stream add plain --shape 1KiB@20Hz", 2).says("--mode broker");
    domain.admin("stream add plain").says("relay none yet");
    domain.run("admin", "pub plain --share clinic=a", 2).says("not in broker mode");
}

#[test]
fn an_expired_attestation_costs_the_broker_its_clients_and_the_stream_its_key_but_nothing_acknowledged() {
    let mut domain = Domain::serving("");
    domain.admin("attest period 4s");
    domain = domain.with_broker("simulated", "").with_stream(SIMULATED, &["bob"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    let (until, version) = (domain.status_of("brokers", "broker")["until"].clone(), domain.key_version());
    eventually(|| "a renewal".into(), || domain.status_of("brokers", "broker")["until"] != until);

    domain.admin(&format!("attest deny {}", domain.measurement())).says("no longer passes");
    [&subscriber, &flow.publisher].into_iter().for_each(|client| client.await_words("has lapsed"));
    assert!(domain.key_version() > version);
    domain.admin(&format!("attest allow {}", domain.measurement()));
    subscriber.await_progress();

    // With no authority to tell it, the broker stops by itself.
    domain.authority = None;
    subscriber.await_words("only the authority can renew it");
    domain.authority = Some(domain.start("admin", "serve --no-relay"));
    subscriber.await_progress();
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history("bob") == numbered(0..total));
}

#[test]
#[ignore = "needs SEALBUS_BROKER, built by `cargo build --package sealbus-broker`"]
fn a_broker_without_the_sandbox_is_given_no_stream_that_needs_one_and_nothing_is_lost() {
    let mut domain =
        Domain::serving("").with_broker("trusted", "").with_stream("--mode broker --trust-broker", &["bob"]);
    let (alone, whole) = ("broker --platform trusted", "broker --platform trusted --metrics 127.0.0.1:0");
    domain.add_shipped("example-chacha");
    domain.run("admin", "stream set s --stack example-chacha", 2).says("--features wasm");
    domain.admin("stream add t --mode broker --trust-broker --stack example-chacha").says("no sandbox");
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(200, &domain, "alice"));
    for (command, change) in [(whole, Some("stream set s --stack example-chacha")), (alone, None), (whole, None)] {
        domain.relay = None;
        domain.relay = Some(domain.start("broker", command));
        change.map(|change| domain.admin(change));
        if command == alone { subscriber.await_words("no sandbox") } else { subscriber.await_progress() }
    }
    let total = flow.finish();
    subscriber.assert_got_all(total);
    assert!(domain.history("bob") == numbered(0..total));
}

#[test]
fn upkeep_and_crashes_lose_nothing_and_revocation_bites() {
    let mut domain = Domain::brokered("", &["bob", "carol"]);
    let (subscriber, flow) = (domain.start("bob", "sub s"), Flow::at(500, &domain, "alice"));
    for change in ["rotate s", "stream set s --stack chacha20-poly1305", "root rotate", "pad rekey broker"] {
        domain.admin(change);
        subscriber.await_progress();
    }
    let revoked = domain.start("carol", "sub s");
    domain.restart_broker();
    revoked.await_progress();
    domain.admin("revoke carol s");
    revoked.exits(3);
    let total = flow.finish();
    subscriber.assert_got_all(total);

    let read = |flags| domain.run("bob", &format!("sub s --from start --durable d --where `n < 9` {flags}"), 0).stdout;
    assert_eq!(
        [read("--count 4"), read("--no-follow"), read("--no-follow")],
        [numbered(0..4), numbered(4..9), "".into()]
    );
}

#[tokio::test]
async fn an_earlier_process_of_a_broker_cannot_pass_for_the_present_one() {
    let mut domain = Domain::brokered("", &["bob"]);
    let bob = Agent::start(Home::new(domain.path("bob"))).await.unwrap();
    let path = || bob.snapshot().config.streams[0].paths[0].clone();
    let earlier = path();
    assert!(bob.connect(&earlier).await.is_ok());
    domain.restart_broker();
    bob.refresh().await.unwrap();
    assert!(path().relay() == earlier.relay() && bob.connect(&path()).await.is_ok());
    // The same id, address and root, and a certificate that is valid: only the process differs.
    let refusal = bob.connect(&earlier).await.err().unwrap().to_string();
    assert!(refusal.contains("not valid for name"), "{refusal}");
}

#[test]
fn a_stream_that_blocks_waits_for_a_stopped_subscriber_and_one_that_does_not_reports_a_gap() {
    for (overflow, exit) in [("block", 0), ("gap", 5)] {
        let domain = Domain::brokered(&format!("--retain 0 --overflow {overflow}"), &["bob"]);
        let line = format!("{}\n", "x".repeat(500_000));
        domain.write("big.txt", line.repeat(100) + "last\n");
        let subscriber = domain.start("bob", "sub s --format lines");
        subscriber.signal(Signal::STOP);
        let mut publisher = domain.spawn("alice", "pub s big.txt --format lines");
        if overflow == "gap" {
            eventually(|| "it to finish".into(), || !publisher.is_running());
        } else {
            std::thread::sleep(std::time::Duration::from_secs(5));
            assert!(publisher.is_running());
        }
        subscriber.signal(Signal::CONT);
        publisher.exits(0);
        subscriber.await_ending("last\n");
        subscriber.signal(Signal::TERM);
        assert_eq!(subscriber.exits(exit).stdout.lines().count() == 101, overflow == "block");
    }
}

#[tokio::test]
async fn filters_can_be_added_changed_and_deleted_in_either_mode() {
    for domain in
        [Domain::new("", &["bob"]), Domain::brokered("", &["bob"]), Domain::brokered("--shape 1KiB@50Hz", &["bob"])]
    {
        let bob = Client::open(domain.path("bob")).await.unwrap();
        let mut subscription =
            bob.subscribe("s", SubscribeOptions::default().filter("n = 0".parse().unwrap())).await.unwrap();
        let publisher = Client::open(domain.path("alice")).await.unwrap().publisher("s").await.unwrap();
        let steps: [(&[&str], &[u64]); 4] = [
            (&["n = 0", "n > 2", "n = 4"], &[0, 3, 4]),
            (&["n = 1", "n > 2"], &[1, 3, 4]),
            (&["n = 4"], &[4]),
            (&[], &[0, 1, 2, 3, 4]),
        ];
        for (filters, expected) in steps {
            subscription.set_filters(filters.iter().map(|text| text.parse().unwrap())).await.unwrap();
            for line in numbered(0..5).lines() {
                publisher.publish(Event::json(line.to_owned()).unwrap()).await.unwrap();
            }
            for number in expected {
                let Some(Delivery::Event(received)) = subscription.recv().await.unwrap() else { panic!() };
                assert_eq!(
                    (received.event.content(), received.seq % 5),
                    (&format!("{{\"n\":{number}}}").into(), *number)
                );
            }
        }
        assert!(subscription.set_filters(vec!["n = 1".parse().unwrap(); 1025]).await.is_err());
    }
}

#[test]
fn no_event_filter_or_key_is_in_the_brokers_folder_or_logs_or_a_subscribers_home() {
    let domain = Domain::brokered("", &["bob"]);
    domain.admin("grant role:study subscribe s --where `unit = 'cardiology'` --fields diagnosis");
    let subscriber = domain.start("bob", "sub s --where `diagnosis IN ('hypertension', 'scurvy')`");
    domain.write("p.csv", format!("patient,diagnosis,unit\n{}", "Lovelace,hypertension,cardiology\n".repeat(200)));
    domain.run("alice", "pub s p.csv --topic ward/seven --share role:nurse@faraway=patient", 0);
    subscriber.await_lines(200);
    assert_eq!(domain.history("bob"), subscriber.stdout());

    let logs = domain.relay.as_ref().unwrap().stderr() + &domain.run("broker", "status", 0).stdout;
    let folder = |home| {
        files_under(&domain.path(home)).iter().filter_map(|path| fs::read(path).ok()).flatten().collect::<Vec<u8>>()
    };
    let seen = [folder("broker"), logs.into_bytes()].concat();
    assert!(seen.len() > 200 * 60);
    let contains = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|window| window == part);
    for secret in ["Lovelace", "hypertension", "scurvy", "diagnosis", "cardiology", "ward/seven", "faraway"] {
        assert!(!contains(&seen, secret.as_bytes()), "{secret}");
    }
    for home in ["broker", "bob"] {
        let snapshot = Home::new(domain.path(home)).lease().unwrap().unwrap().snapshot;
        assert!(snapshot.config.streams.iter().flat_map(|access| &access.read).all(|read| read.keys.is_empty()));
    }
}

/// A file of real events, with what to try on it: the field that names an event, and grants. Each grant has its filter,
/// its fields, and the subscribers' filters to try under it.
type Trial = (&'static str, &'static str, &'static [(&'static str, &'static str, &'static [&'static str])]);

/// One subscription of a trial: the member, its grant's filter and fields, and its own filter.
type Case = (String, [&'static str; 3]);

const TRIALS: [Trial; 3] = [
    (
        "iot/noaa_daily_weather.csv",
        "date",
        &[
            (
                "",
                "",
                &["", "temp_max > 30 AND weather IN ('sun', 'fog')", "date LIKE '2014-0_-1%' OR wind BETWEEN 8 AND 9"],
            ),
            (
                "location = 'Seattle'",
                "date,temp_max",
                &["temp_max >= 25", "location = 'Seattle' OR temp_max < 2", "wind IS NULL AND date >= '2015-12'"],
            ),
            (
                "precipitation > 20",
                "date,location,weather",
                &["NOT weather = 'rain'", "location LIKE 'New%' AND NOT precipitation > 0"],
            ),
        ],
    ),
    (
        "health/pathling_Observation.ndjson",
        "id",
        &[
            ("", "", &["valueQuantity.value > 100 AND valueQuantity.unit <> 'cm'", "valueQuantity.value IS NULL"]),
            (
                "valueQuantity.unit = 'kg'",
                "id,valueQuantity.value",
                &["valueQuantity.value < 60 OR valueQuantity.unit = 'kg'"],
            ),
        ],
    ),
    (
        "health/smart_Patient.ndjson",
        "id",
        &[("gender = 'female'", "id,birthDate", &["birthDate < '1990' OR gender = 'female'"])],
    ),
];

/// The names of the events that SQLite selects, with each field that the grant hides as NULL.
fn oracle(rows: &[Value], name: &str, [granted, fields, filter]: [&str; 3]) -> Vec<String> {
    let columns = [
        "location",
        "date",
        "precipitation",
        "temp_max",
        "wind",
        "weather",
        "id",
        "gender",
        "birthDate",
        "valueQuantity.value",
        "valueQuantity.unit",
    ];
    let select = |is_shown: &dyn Fn(&str) -> bool| {
        let column = |path: &str| {
            format!(
                "{} AS {}",
                if is_shown(path) { format!("json ->> '$.{path}'") } else { "NULL".into() },
                path.replace('.', "_")
            )
        };
        columns.map(column).join(", ")
    };
    let [granted, filter] =
        [granted, filter].map(|text| if text.is_empty() { "1".into() } else { text.replace("Quantity.", "Quantity_") });
    let sqlite = rusqlite::Connection::open_in_memory().unwrap();
    sqlite.execute_batch("PRAGMA case_sensitive_like = ON; CREATE TABLE events (json)").unwrap();
    rows.iter().for_each(|row| _ = sqlite.execute("INSERT INTO events VALUES (?1)", [row.to_string()]).unwrap());
    let (all, shown) =
        (select(&|_| true), select(&|path| fields.is_empty() || fields.split(',').any(|field| field == path)));
    let query = format!(
        "SELECT {name} FROM (SELECT place, {shown} FROM (SELECT rowid AS place, json, {all} FROM events) \
         WHERE {granted}) WHERE {filter} ORDER BY place"
    );
    sqlite.prepare(&query).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

fn rows_of(file: &str) -> Vec<Value> {
    if !file.ends_with(".csv") {
        return fs::read_to_string(data(file))
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
    }
    let mut reader = csv::Reader::from_path(data(file)).unwrap();
    let names = reader.headers().unwrap().clone();
    let cell = |(name, cell): (&str, &str)| (name.to_owned(), cell.parse::<f64>().map_or(cell.into(), Value::from));
    reader.records().map(|row| Value::Object(names.iter().zip(&row.unwrap()).map(cell).collect())).collect()
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn both_modes_deliver_the_same_real_events_as_sqlite_selects() {
    let domains = [Domain::new("", &[]), Domain::brokered("", &[])];
    let mut nonempty = 0;
    for (number, (file, name, grants)) in TRIALS.into_iter().enumerate() {
        let cases = grants.iter().enumerate().flat_map(|(index, (granted, fields, filters))| {
            filters.iter().map(move |filter| (format!("r{number}-{index}"), [*granted, *fields, *filter]))
        });
        let (cases, rows): (Vec<_>, _) = (cases.collect(), rows_of(file));
        let expected: Vec<Vec<String>> = cases.iter().map(|(_, case)| oracle(&rows, name, *case)).collect();
        let [relayed, brokered] = domains.each_ref().map(|domain| {
            let subscribe = |(member, [granted, fields, filter]): &Case| {
                if !domain.path(member).exists() {
                    domain.enrol(member, "");
                    domain.admin(&format!(
                        "grant {member} subscribe s {} {}",
                        flag("--where", granted),
                        flag("--fields", fields)
                    ));
                }
                domain.start(member, &format!("sub s {}", flag("--where", filter)))
            };
            let live: Vec<Process> = cases.iter().map(subscribe).collect();
            domain.run("alice", &format!("pub s `{}`", data(file).display()), 0);
            let finish = |((live, (member, [.., filter])), expected): ((Process, &Case), &Vec<String>)| {
                let replayed = domain
                    .run(member, &format!("sub s --from start --no-follow {}", flag("--where", filter)), 0)
                    .stdout;
                live.await_lines(expected.len() as u64);
                assert!(live.terminate().stdout == replayed, "{file}: {filter}");
                replayed
            };
            live.into_iter().zip(&cases).zip(&expected).map(finish).collect::<Vec<String>>()
        });
        assert!(relayed == brokered, "{file}");
        for ((output, expected), case) in brokered.iter().zip(&expected).zip(&cases) {
            let names = output
                .lines()
                .map(|line| serde_json::from_str::<Value>(line).unwrap()[name].as_str().unwrap().to_owned());
            assert_eq!(&names.collect::<Vec<_>>(), expected, "{case:?}");
            nonempty += usize::from(!expected.is_empty());
        }
    }
    // The one case with no events probes a hidden field.
    assert_eq!(nonempty, 11);
}
