//! Metrics, health checks, structured logs, and the console's guards.
//!
//! A browser tests the console's page, in tests/test_console.py.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Domain, Process, eventually, numbered};

const ANY_PORT: &str = "127.0.0.1:0";

/// Sends an HTTP request, and returns the response's status and body.
fn ask(address: &str, request: &str, headers: &str) -> (u16, String) {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "{request} HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
}

pub(crate) fn get(server: &Process, path: &str) -> (u16, String) {
    ask(&server.web_address("metrics"), &format!("GET {path}"), "Host: localhost")
}

#[track_caller]
fn await_sample(server: &Process, sample: &str) {
    let metrics = || get(server, "/metrics").1;
    eventually(|| format!("{sample} in:\n{}", metrics()), || metrics().lines().any(|line| line.starts_with(sample)));
}

fn watched(stream_flags: &str) -> Domain {
    let mut domain = Domain::serving(&format!("--metrics {ANY_PORT} --console {ANY_PORT}"));
    domain.enrol("relay", "--kind relay");
    domain.relay = Some(domain.start("relay", &format!("relay --listen {}:0 --metrics {ANY_PORT}", domain.host)));
    domain.with_stream(stream_flags, &["bob"])
}

#[test]
fn every_server_counts_what_passes_and_the_authority_sees_a_relay_fail() {
    let mut domain = watched("");
    let gateway = domain.start("bob", &format!("gateway mqtt s --listen {ANY_PORT} --metrics {ANY_PORT}"));
    domain.publish("alice", &numbered(0..70));
    let (authority, relay) = (domain.authority.take().unwrap(), domain.relay.take().unwrap());
    for sample in
        ["published_events_total{stream=\"s\"} 70", "delivered_events_total{stream=\"s\"} 70", "latency_seconds"]
    {
        await_sample(&authority, &format!("sealbus_stream_{sample}"));
    }
    await_sample(&gateway, "sealbus_gateway_delivered_events_total{stream=\"s\"} 70");
    await_sample(&relay, "sealbus_relay_unsynced_bytes{stream=\"s\"} 0");
    for server in [&authority, &relay, &gateway] {
        assert_eq!(["/healthz", "/readyz", "/"].map(|path| get(server, path).0), [200, 200, 404]);
    }
    await_sample(&authority, "sealbus_relay_up{relay=\"relay\"} 1");
    drop(relay);
    await_sample(&authority, "sealbus_relay_up{relay=\"relay\"} 0");
}

#[test]
fn a_relay_whose_lease_has_ended_is_alive_but_not_ready() {
    let mut domain = watched("--lease 1s");
    domain.authority = None;
    let relay = domain.relay.as_ref().unwrap();
    await_sample(relay, "sealbus_authority_reachable 0");
    eventually(|| "the lease to end".into(), || get(relay, "/readyz") == (503, "its lease on s has ended\n".into()));
    assert_eq!(get(relay, "/healthz").0, 200);
}

#[test]
fn the_console_needs_its_token_its_host_and_its_origin() {
    let domain = watched("");
    let server = domain.authority.as_ref().unwrap();
    let (address, token) =
        (server.web_address("console"), server.stderr().split_once("token=").unwrap().1[..64].to_owned());
    let (host, bearer) = (format!("Host: {address}"), format!("Authorization: Bearer {token}"));
    for (request, headers, status) in [
        (format!("GET /?token={token}"), host.clone(), 200),
        ("GET /overview".into(), format!("{host}\r\n{bearer}\r\nOrigin: http://{address}"), 200),
        ("GET /overview".into(), format!("Host: localhost:8000\r\n{bearer}"), 200),
        ("GET /".into(), host.clone(), 401),
        ("GET /overview?token=".into(), host.clone(), 401),
        (format!("GET /overview?token={}", &token[..63]), host.clone(), 401),
        ("GET /overview".into(), format!("Host: elsewhere.example\r\n{bearer}"), 403),
        ("GET /overview".into(), format!("{host}\r\n{bearer}\r\nOrigin: http://elsewhere.example"), 403),
        ("GET /overview".into(), format!("{host}\r\n{bearer}\r\nOrigin: null"), 403),
        ("POST /overview".into(), format!("{host}\r\n{bearer}"), 405),
    ] {
        let (given, body) = ask(&address, &request, &headers);
        assert!(given == status && (status == 200 || !body.contains("acme")), "{request} {headers}: {given}");
    }
}

#[test]
fn with_json_logs_every_line_but_ready_is_an_object() {
    let domain = Domain::serving("--log-format json").with_stream("", &[]);
    let logged = domain.authority.as_ref().unwrap().stderr();
    let lines = logged.lines().filter(|line| !line.starts_with("ready"));
    let entries: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(entries.iter().any(|one| one["event"] == "join" && one["node"] == "alice" && one["timestamp"].is_string()));
    let refusal = domain.run("admin", "--log-format json rotate t", 2).stderr;
    assert_eq!(serde_json::from_str::<Value>(refusal.lines().next().unwrap()).unwrap()["level"], "ERROR");
}

#[test]
#[ignore = "needs promtool"]
fn prometheus_takes_the_metrics_and_the_example_rules_name_only_those() {
    let mut domain = watched("");
    domain.invite_peer(&Domain::named("clinic", ""), "clinic", "");
    domain.add_relays("other");
    domain.link("other-relay");
    domain.enrol("broker", "--kind broker");
    let broker = domain.start("broker", &format!("broker --platform trusted --listen {ANY_PORT} --metrics {ANY_PORT}"));
    let subscriber = domain.start("bob", "sub s");
    domain.publish("alice", &numbered(0..1));
    subscriber.await_lines(1);
    let servers = [domain.authority.as_ref().unwrap(), domain.relay.as_ref().unwrap(), &broker];
    await_sample(servers[0], "sealbus_stream_latency_seconds");
    let pages = servers.map(|server| get(server, "/metrics").1);
    for page in &pages {
        let mut check = domain.launch(Command::new("promtool").args(["check", "metrics"]), "promtool".into());
        check.feed(page);
        check.exits(0);
    }
    let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/alerts.yml");
    domain.launch(Command::new("promtool").args(["check", "rules", rules]), "promtool".into()).exits(0);
    let (text, all) = (std::fs::read_to_string(rules).unwrap(), pages.concat());
    let named: Vec<&str> = text
        .split(|next: char| !next.is_alphanumeric() && next != '_')
        .filter(|word| word.starts_with("sealbus_"))
        .collect();
    let unknown: Vec<_> = named.iter().filter(|name| !all.contains(&format!("# TYPE {name} "))).collect();
    assert!(named.len() >= 10 && unknown.is_empty(), "{unknown:?}");
}
