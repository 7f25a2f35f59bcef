//! The walk-throughs in docs/, run as they are written, but on a loopback address of their own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use sealbus_sim::phasors::Source;

use crate::harness::Domain;

fn docs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs")
}

/// In a `console` block, a command follows `$ `, and what it prints on standard output follows it.
fn follow(page: &str) {
    let (domain, mut servers) = (Domain::empty(), Vec::new());
    std::os::unix::fs::symlink(docs(), domain.path("docs")).unwrap();
    let text = fs::read_to_string(docs().join(page)).unwrap().replace("127.0.0.1", &domain.host).replace("\\\n", "");
    let blocks = text.split("```console").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let steps: Vec<&str> = blocks.flat_map(|block| block.split("\n$ ").skip(1)).collect();
    assert!(steps.len() >= 10);
    let binaries = Path::new(env!("CARGO_BIN_EXE_sealbus")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    for step in steps {
        let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
        let launch = |script: &str| {
            domain.launch(
                Command::new("sh")
                    .env("PATH", &path)
                    .env("HOME", domain.path(""))
                    .env_remove("SEALBUS_HOME")
                    .args(["-c", script]),
                command.into(),
            )
        };
        match command.strip_suffix(" &") {
            Some(server) => servers.push(launch(&format!("exec {server}")).ready()),
            None => {
                let printed = launch(command).exits(0).stdout;
                assert!(
                    expected.is_empty() || fits(printed.trim_end(), expected.trim_end()),
                    "{command} printed:\n{printed}"
                );
            }
        }
    }
}

/// `...` stands for any text within a line.
fn fits(printed: &str, expected: &str) -> bool {
    match expected.split_once("...") {
        None => printed == expected,
        Some((start, rest)) => printed.strip_prefix(start).is_some_and(|after| {
            let line = after.lines().next().unwrap_or_default();
            (0..=line.len()).any(|at| after.get(at..).is_some_and(|after| fits(after, rest)))
        }),
    }
}

#[test]
fn a_newcomer_gets_started() {
    follow("getting-started.md");
}

#[test]
fn a_utility_shares_phasors_with_its_neighbour() {
    let sample = Source::new(60, &["North", "South"]).capture(0..150);
    assert!(fs::read(docs().join("samples/substation.c37")).unwrap() == sample);
    follow("utility.md");
}

#[test]
fn a_hospital_shares_fields_with_an_institute() {
    follow("hospital.md");
}

#[test]
#[ignore = "needs openssl and Mosquitto's clients"]
fn devices_speak_mqtt_through_a_distrusted_cloud() {
    follow("devices.md");
}

#[test]
fn every_test_that_the_manual_names_exists() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let sources = crate::harness::files_under(&root.join("crates"));
    let sources = sources.iter().filter(|path| path.extension().is_some_and(|extension| extension == "rs"));
    let code: String = sources.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let page = std::fs::read_to_string(root.join("docs/testing.md")).unwrap();
    let named: Vec<&str> = page.split_once("## Each promise").unwrap().1.split('`').skip(1).step_by(2).collect();
    let missing: Vec<_> = named.iter().filter(|name| !code.contains(&format!("fn {name}("))).collect();
    assert!(named.len() > 50 && missing.is_empty(), "{missing:?}");
}
