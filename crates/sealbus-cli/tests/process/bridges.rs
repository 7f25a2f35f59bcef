//! Mosquitto at a site, bridged to an MQTT gateway.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use sealbus_sim::servers::free_port;

use crate::carrier_servers::{Server, Tenant, mosquitto, openssl, write_certificates};
use crate::harness::{Domain, Flow, Process, eventually, listening_address, numbered};

/// A domain with a gateway, and a site's broker that bridges every topic both ways.
struct Site {
    gateway: Option<Process>,
    command: String,
    broker: Option<Server>,
    domain: Domain,
}

impl Site {
    fn new(version: &str, qos: u8, gateway_grant: &str) -> Self {
        let domain = Domain::new("", &["bob"]);
        domain.enrol("gate", "");
        domain.admin(&format!("grant gate publish s {gateway_grant}"));
        domain.admin("grant gate subscribe s");
        let address = format!("{}:{}", domain.host, free_port(&domain.host));
        let command = format!("gateway mqtt s --listen {address}");
        let gateway = domain.start("gate", &command);
        // The bridge has its defaults but for the QoS and a shorter pause. The broker keeps its queues, at any length.
        let broker = Server::mosquitto(&format!(
            "persistence true\nmax_queued_messages 0\nconnection sealbus\naddress {address}\ntopic # both {qos}\n\
             restart_timeout 1\nbridge_protocol_version {version}"
        ));
        let site = Self { gateway: Some(gateway), command, broker: Some(broker), domain };
        site.await_state("1\n");
        site
    }

    /// Waits for what the site's broker says of its bridge.
    fn await_state(&self, state: &str) {
        self.client("mosquitto_sub", &["-t", "$SYS/broker/connection/+/state"]).await_ending(state);
    }

    fn client(&self, program: &str, arguments: &[&str]) -> Process {
        mosquitto(self.broker.as_ref().unwrap(), program, arguments)
    }

    fn send(&self, lines: &str) {
        let mut device = self.client("mosquitto_pub", &["-t", "up", "-l"]);
        device.feed(lines);
        device.exits(0);
    }
}

fn each_message_crosses_once(version: &str) {
    let mut site = Site::new(version, 1, "");
    // The site's own client keeps its session. At QoS 1 it could itself get a message twice, so it is away at restarts.
    let reader = ["-c", "-i", "reader", "-t", "s"];
    site.client("mosquitto_sub", &[&reader[..], &["-E"]].concat()).exits(0);
    site.send(&numbered(0..100));
    let upward = site.domain.start("bob", "sub s --from start --topic up");
    upward.await_lines(100);
    let (flow, mut sent) = (Flow::at(300, &site.domain, "alice"), 100);
    for is_gateway in [true, false, true, false] {
        // Holding the relay leaves the bridge's messages unacknowledged when the restart comes.
        let relay = site.domain.relay.as_ref().unwrap();
        relay.signal(rustix::process::Signal::STOP);
        site.send(&numbered(sent..sent + 200));
        if is_gateway {
            site.gateway.as_ref().unwrap().signal(rustix::process::Signal::TERM);
            relay.signal(rustix::process::Signal::CONT);
            site.gateway.take().unwrap().exits(0);
            site.await_state("0\n");
            site.send(&numbered(sent + 200..sent + 300));
            site.gateway = Some(site.domain.start("gate", &site.command));
        } else {
            site.broker.as_mut().unwrap().stop();
            relay.signal(rustix::process::Signal::CONT);
            site.domain.run("bob", "sub s --count 200", 0);
            site.broker = site.broker.take().map(Server::started);
            // Mosquitto 2.0.11 may send a new message ahead of those that it had saved.
            upward.await_lines(sent + 200);
            site.send(&numbered(sent + 200..sent + 300));
        }
        sent += 300;
        upward.await_lines(sent);
    }
    let total = flow.finish();
    let downward = site.client("mosquitto_sub", &reader);
    downward.await_ending(&numbered(total - 1..total));
    assert!(downward.stdout() == numbered(0..total), "{} of {total} came down", downward.lines());
    site.send(&numbered(sent..sent + 1));
    upward.assert_got_all(sent + 1);
    assert_eq!(site.domain.history("bob").lines().count() as u64, total + sent + 1, "something was echoed");
}

#[test]
#[ignore = "needs mosquitto"]
fn a_bridge_in_3_1_1_delivers_each_message_once_across_restarts() {
    each_message_crosses_once("mqttv311");
}

#[test]
#[ignore = "needs mosquitto"]
fn a_bridge_in_5_delivers_each_message_once_across_restarts() {
    each_message_crosses_once("mqttv50");
}

#[test]
#[ignore = "needs mosquitto"]
fn a_bridge_gets_no_echo_keeps_the_retain_flag_and_outlasts_a_refusal() {
    for version in ["mqttv31", "mqttv311", "mqttv50"] {
        let site = Site::new(version, 1, "--where `n >= 0`");
        let local = Tenant::of(site.broker.as_ref().unwrap());
        site.send("{\"n\":-1}\n{\"n\":0}\n");
        assert_eq!(site.domain.run("bob", "sub s --from start --count 1", 0).stdout, numbered(0..1));
        site.gateway.as_ref().unwrap().await_words("dropped a message from the bridge");
        let message = ["-t", "down", "-r", "-m", "{\"n\":1}"];
        device(&site.domain, site.gateway.as_ref().unwrap(), &message).exits(0);
        eventually(|| "it to come down".into(), || local.received().iter().any(|(topic, _)| topic == "down"));
        assert_eq!(local.received().iter().filter(|(topic, _)| topic == "up").count(), 2);
        site.client("mosquitto_sub", &["-t", "down", "--retained-only", "-C", "1"]).await_ending("{\"n\":1}\n");
    }
}

#[test]
#[ignore = "needs mosquitto"]
fn a_burst_of_qos_2_is_not_more_than_a_bridge_holds() {
    let site = Site::new("mqttv311", 2, "");
    let reader = ["-c", "-i", "reader", "-t", "s"];
    site.client("mosquitto_sub", &[&reader[..], &["-E"]].concat()).exits(0);
    site.domain.publish("alice", &numbered(0..300));
    let downward = site.client("mosquitto_sub", &reader);
    downward.await_lines(300);
    assert!(downward.stdout() == numbered(0..300));
}

/// Starts `mosquitto_pub` at QoS 1, straight to the gateway.
pub(crate) fn device(domain: &Domain, gateway: &Process, arguments: &[&str]) -> Process {
    let address = listening_address(gateway);
    let (host, port) = address.split_once(':').unwrap();
    domain.launch(
        Command::new("mosquitto_pub").args(["-h", host, "-p", port, "-q", "1"]).args(arguments),
        "device".into(),
    )
}

#[test]
fn a_client_of_3_1_may_resend_its_subscription_and_its_release() {
    let domain = Domain::new("", &[]);
    let gateway = domain.start("admin", &format!("gateway mqtt s --listen {}:0", domain.host));
    let mut client = TcpStream::connect(listening_address(&gateway)).unwrap();
    client.write_all(b"\x10\x0F\0\x06MQIsdp\x03\x02\0\0\0\x01a\x8A\x06\0\x01\0\x01t\x01\x6A\x02\0\x02").unwrap();
    let mut answers = [0; 13];
    client.read_exact(&mut answers).unwrap();
    assert_eq!(&answers, b"\x20\x02\0\0\x90\x03\0\x01\x01\x70\x02\0\x02");
}

#[test]
#[ignore = "needs openssl and Mosquitto's clients"]
fn a_device_cannot_speak_for_another_tenant() {
    let domain = Domain::new("", &["bob"]);
    let add = "gateway user boiler --users users.toml --publish plant/7 --where `tenant = 'a'`";
    let password = domain.admin(add).stdout;
    let gateway = domain.start("alice", &format!("gateway mqtt s --listen {}:0 --users users.toml", domain.host));
    let send = |payload, more: &[&str]| {
        device(
            &domain,
            &gateway,
            &[&["-u", "boiler", "-P", password.trim(), "-t", "plant/7", "-m", payload], more].concat(),
        )
    };
    for forged in [r#"{"tenant":"b"}"#, r#"{"tenant":["a","b"]}"#, r#"{"tenant":"a","tenant":"b"}"#, "{}", "text"] {
        send(forged, &["-V", "5"]).exits(0).says("Not authorized");
    }
    let own = r#"{"tenant":"a"}"#;
    assert_ne!(send(own, &["--will-topic", "plant/7", "--will-payload", r#"{"tenant":"b"}"#]).exit_code(), 0);
    send(own, &[]).exits(0);
    assert_eq!(domain.history("bob"), format!("{own}\n"));
    assert!(!gateway.terminate().says("`where`").stderr.contains("tenant"));
}

#[test]
#[ignore = "needs openssl and Mosquitto's clients"]
fn a_certificate_logs_in_only_the_user_that_it_names() {
    let domain = Domain::new("", &["bob"]);
    write_certificates(&domain);
    for (file, name, signer) in [("own", "boiler", true), ("pump", "pump", true), ("forged", "boiler", false)] {
        let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext basicConstraints=CA:FALSE";
        let signer = if signer { " -CA ca.pem -CAkey ca.key" } else { "" };
        openssl(&domain, &format!("{new} -subj /CN={name} -keyout {file}.key -out {file}.pem{signer}"));
    }
    assert_eq!(domain.admin("gateway user boiler --users users.toml --publish boiler --certificate").stdout, "");
    let password = domain.admin("gateway user pump --users users.toml --publish pump").stdout;
    let flags = "--users users.toml --cert cert.pem --key key.pem --client-ca ca.pem";
    let gateway = domain.start("alice", &format!("gateway mqtt s --listen {}:0 {flags}", domain.host));
    for (login, is_let_in) in [
        ("-t boiler --cert own.pem --key own.key".to_owned(), true),
        (format!("-t pump -u pump -P {}", password.trim()), true),
        ("-t pump -u pump --cert own.pem --key own.key".into(), false),
        ("-t boiler -u boiler".into(), false),
        ("-t boiler -u boiler --cert pump.pem --key pump.key".into(), false),
        ("-t pump --cert pump.pem --key pump.key".into(), false),
        ("-t boiler --cert forged.pem --key forged.key".into(), false),
    ] {
        let payload = if is_let_in { r#"{"n":0}"# } else { r#"{"n":1}"# };
        let arguments: Vec<&str> = ["--cafile", "ca.pem", "-m", payload].into_iter().chain(login.split(' ')).collect();
        let mut device = device(&domain, &gateway, &arguments);
        eventually(|| login.clone(), || !device.is_running());
    }
    assert_eq!(domain.history("bob"), numbered(0..1).repeat(2));
}

#[test]
#[ignore = "needs faketime and Mosquitto's clients"]
fn a_gateways_slow_clock_expires_no_message() {
    let domain = Domain::new("", &["bob"]);
    domain.set_clock("alice", "-2h");
    let [near, far] =
        ["alice", "bob"].map(|home| domain.start(home, &format!("gateway mqtt s --listen {}:0", domain.host)));
    let message = ["-V", "5", "-r", "-t", "t", "-m", "fresh", "-D", "publish", "message-expiry-interval", "600"];
    device(&domain, &near, &message).exits(0);
    let address = listening_address(&far);
    let (host, port) = address.split_once(':').unwrap();
    let reader =
        domain.launch(Command::new("mosquitto_sub").args(["-h", host, "-p", port, "-t", "t"]), "reader".into());
    reader.await_ending("fresh\n");
}
