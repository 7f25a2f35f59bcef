//! The client library without its default features, as a program that turns them off builds it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::carrier_servers::Server;
use crate::harness::{Domain, Output};

/// Runs Cargo on the library alone, with no features, and returns what it printed.
fn cargo(arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO"));
    command.args(arguments.split(' ')).args(["--package", "sealbus", "--no-default-features", "--locked"]);
    // Built crates are shared with the other tests, but its programs must not replace theirs.
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    command.env("CARGO_BUILD_BUILD_DIR", scratch.parent().unwrap()).env("CARGO_TARGET_DIR", scratch.join("features"));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The library's two examples, built with no features.
struct Examples(Vec<PathBuf>);

impl Examples {
    fn build() -> Self {
        let messages = cargo("build --examples --message-format json-render-diagnostics");
        let messages = messages.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        Self(messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from)).collect())
    }

    #[track_caller]
    fn run(&self, domain: &Domain, name: &str, arguments: &[&str], exit_code: i32) -> Output {
        let program = self.0.iter().find(|path| path.ends_with(name)).unwrap();
        domain.launch(Command::new(program).args(arguments), name.into()).exits(exit_code)
    }
}

#[test]
fn without_features_the_library_needs_few_crates() {
    let tree = cargo("tree --edges normal,build --prefix none");
    let crates: BTreeSet<&str> = tree.lines().map(|line| line.split(" (").next().unwrap()).collect();
    assert!(crates.len() <= 135, "{} crates: {crates:?}", crates.len());
    for absent in ["wasmtime ", "blst ", "async-nats ", "rmqtt-codec "] {
        assert!(!crates.iter().any(|name| name.starts_with(absent)), "{absent}");
    }
}

#[test]
#[ignore = "builds the library again, and needs nats-server and mosquitto"]
fn without_features_a_program_publishes_and_subscribes_and_is_told_which_one_a_stream_needs() {
    let (examples, domain) = (Examples::build(), Domain::new("", &["bob"]));
    assert_eq!(examples.run(&domain, "publish", &["alice", "s"], 0).stdout, "10 events are stored\n");
    let expected: String =
        (68..70).map(|celsius| format!("alice: {{\"sensor\": \"boiler\", \"celsius\": {celsius}}}\n")).collect();
    assert_eq!(examples.run(&domain, "subscribe", &["bob", "s", "celsius > 67"], 0).stdout, expected);

    let (nats, mosquitto) = (Server::nats(""), Server::mosquitto(""));
    domain.add_shipped("example-chacha");
    for (feature, flags) in [
        ("Wasm", "--stack example-chacha".into()),
        ("Mesh", "--mode mesh".into()),
        ("Nats", format!("--via {} --retain 0", nats.url())),
        ("Mqtt", format!("--via {} --retain 0", mosquitto.url())),
    ] {
        let (stream, error) = (&feature.to_lowercase(), format!("FeatureDisabled {{ feature: {feature}"));
        domain.admin(&format!("stream add {stream} {flags}"));
        domain.admin(&format!("grant alice publish {stream}"));
        domain.admin(&format!("grant bob subscribe {stream}"));
        examples.run(&domain, "publish", &["alice", stream], 1).says(&error);
        examples.run(&domain, "subscribe", &["bob", stream, "celsius > 67"], 1).says(&error);
    }
    examples.run(&domain, "publish", &["alice", "s"], 0);
}
