//! Policy commands as requests to the running server, and what they do when it cannot take them.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use rustix::process::Signal;

use crate::harness::{Domain, Process, eventually};

const OPENS_DATABASE: &str = "opens the database";

/// Starts `acme` in `home`. The server has another working folder, so it could not open a command's relative paths.
fn serving_in(home: &str) -> Domain {
    let mut domain = Domain::empty();
    domain.run(home, &format!("init acme --listen {}:0", domain.host), 0);
    let script = "cd / && exec \"$0\" --home \"$1\" serve --no-relay";
    let mut serve = Command::new("sh");
    serve.args(["-c", script, env!("CARGO_BIN_EXE_sealbus")]).arg(domain.path(home));
    domain.authority = Some(domain.launch(&mut serve, "serve".into()).ready());
    domain
}

/// Starts `stream add s` on a carrier that never answers, and waits until the command is dialling it.
fn stalled_command(domain: &Domain) -> (Process, Option<(TcpStream, SocketAddr)>) {
    let carrier = TcpListener::bind((domain.host.as_str(), 0)).unwrap();
    let command = domain.spawn("admin", &format!("stream add s --via nats://{}", carrier.local_addr().unwrap()));
    carrier.set_nonblocking(true).unwrap();
    let mut held = None;
    eventually(
        || command.stderr(),
        || {
            held = carrier.accept().ok();
            held.is_some()
        },
    );
    (command, held)
}

#[test]
fn commands_give_the_same_output_and_files_with_a_server_and_without() {
    let (served, mut direct) = (serving_in("admin"), serving_in("admin"));
    direct.authority.take().unwrap().terminate();
    let policy = "version = 1\ndomain = 'acme'\n[streams.s]\n[streams.t]\nlease = '1h'\n";
    let commands = [
        ("stream add s", 0),
        ("stream add s --log-format json", 2),
        ("grant role:a subscribe s --where x=\"y\"", 0),
        ("grant role:a publish s --where `x >`", 2),
        ("grants --json", 0),
        ("apply policy.toml --dry-run", 0),
        ("apply -", 0),
        ("apply missing.toml", 2),
        ("apply secret.toml", 2),
        ("stream set s --via nats://127.0.0.1:1 --via-credentials bad.creds", 2),
        ("export", 0),
        ("module add missing.wasm", 2),
        ("invite bob --out policy.toml", 2),
        ("invite admin --out refused.invite", 2),
        ("invite --from list --out policy.toml", 2),
        ("members", 0),
    ];
    let transcript = |domain: &Domain| {
        domain.write("policy.toml", policy);
        domain.write("secret.toml", format!("{policy}via = 'nats://127.0.0.1:1'\nvia-credentials = 'bad.creds'\n"));
        domain.write("bad.creds", "password = 'x'");
        domain.write("list", "carol\ndave\n");
        let outputs = commands.map(|(arguments, code)| {
            let mut command = domain.spawn("admin", arguments);
            command.feed(policy);
            let output = command.exits(code);
            let untimed = |line: &str| line.split_once("\"level\"").map_or(line, |(_, rest)| rest).to_owned();
            (arguments, output.stdout, output.stderr.lines().map(untimed).collect::<Vec<_>>())
        });
        domain.admin("invite bob --out bob.invite");
        domain.admin("invite --from list --out many");
        domain.run("admin", "invite --from list --out many", 2).says("carol.invite exists");
        for file in ["bob.invite", "many/carol.invite", "many/dave.invite"] {
            assert_eq!(domain.path(file).metadata().unwrap().permissions().mode() & 0o777, 0o600);
        }
        assert!(!domain.path("refused.invite").exists());
        assert_eq!(fs::read_to_string(domain.path("policy.toml")).unwrap(), policy);
        outputs
    };
    let expected = transcript(&direct);
    assert!(expected[8].2[0].contains("the stream t: bad.creds: a password needs a user"), "{:?}", expected[8]);
    assert_eq!(transcript(&served), expected);
    served.run("dave", "join many/dave.invite", 0);
}

#[test]
fn a_command_does_not_open_the_database_even_in_a_home_with_a_long_path() {
    let home = ["long"; 40].join("-");
    let domain = serving_in(&home);
    // The server keeps the file that it has open, and any other process would find this one.
    fs::rename(domain.path(&home).join("authority.db"), domain.path("moved.db")).unwrap();
    domain.write(&format!("{home}/authority.db"), "no database");
    domain.run(&home, "invite bob --out bob.invite", 0);
    assert!(domain.run(&home, "members", 0).stdout.contains("bob"));
    domain.run(&home, "audit log", 1);
}

#[test]
fn a_command_opens_the_database_if_the_server_is_stopped_or_dead() {
    let mut domain = serving_in("admin");
    let socket = domain.path("admin/serve.sock");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    domain.admin("stream add s");
    domain.authority.as_ref().unwrap().signal(Signal::STOP);
    assert!(domain.admin("-v export").says(OPENS_DATABASE).stdout.contains("[streams.s]"));

    domain.authority = None;
    assert!(socket.exists());
    domain.admin("-v stream add t").says(OPENS_DATABASE);
    domain.serve_again();
    // A loaded machine may keep the server from answering in time.
    eventually(|| "a served command".into(), || !domain.admin("-v streams").stderr.contains(OPENS_DATABASE));
    domain.authority.take().unwrap().terminate();
    assert!(!socket.exists());
}

#[test]
fn a_command_whose_server_dies_says_that_its_outcome_is_unknown() {
    let mut domain = serving_in("admin");
    let (command, _carrier) = stalled_command(&domain);
    domain.authority = None;
    command.exits(4).says("it is not known whether the command made a change");
}

#[test]
fn a_request_that_is_not_understood_is_declined_and_its_command_opens_the_database() {
    let mut domain = serving_in("admin");
    let socket = domain.path("admin/serve.sock");
    let (mut client, mut replies) = (UnixStream::connect(&socket).unwrap(), Vec::new());
    client.write_all(b"\0\0\0\x05other").and_then(|()| client.read_to_end(&mut replies)).unwrap();
    assert!(replies.ends_with(b"Declined"), "{replies:?}");

    domain.authority.take().unwrap().terminate();
    let (other_version, command) = (UnixListener::bind(&socket).unwrap(), domain.spawn("admin", "-v stream add s"));
    let (mut accepted, _) = other_version.accept().unwrap();
    let _ = accepted.write_all(&replies);
    command.exits(0).says(OPENS_DATABASE).says("added s");
}
