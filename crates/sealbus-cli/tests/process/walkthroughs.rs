//! The walk-throughs in docs/, run as they are written, but on a loopback address of their own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use sealbus_sim::phasors::Pmu;
use serde_json::{Value, json};

use crate::harness::Domain;
use crate::real_data::data;

fn docs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs")
}

/// Runs the page beside the project's own samples, and checks all that it shows.
fn follow(page: &str) {
    let domain = Domain::empty();
    std::os::unix::fs::symlink(docs(), domain.path("docs")).unwrap();
    run(page, &domain, assert_shown);
}

fn assert_shown(command: &str, printed: &str, shown: &str) {
    assert!(shown.is_empty() || fits(printed.trim_end(), shown.trim_end()), "{command} printed:\n{printed}");
}

/// Runs the commands in a page's `console` blocks. There a command follows `$ `, and its standard output follows it.
/// `check` is given each command that ends, what it printed, and what the page shows.
fn run(page: &str, domain: &Domain, check: impl FnMut(&str, &str, &str)) {
    run_edited(page, domain, str::to_owned, check);
}

/// The same, after `edit` has changed the page's text.
fn run_edited(page: &str, domain: &Domain, edit: fn(&str) -> String, mut check: impl FnMut(&str, &str, &str)) {
    let mut servers = Vec::new();
    let text =
        edit(&fs::read_to_string(docs().join(page)).unwrap()).replace("127.0.0.1", &domain.host).replace("\\\n", "");
    let blocks = text.split("```console").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let steps: Vec<&str> = blocks.flat_map(|block| block.split("\n$ ").skip(1)).collect();
    assert!(steps.len() >= 10);
    let binaries = Path::new(env!("CARGO_BIN_EXE_sealbus")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    for step in steps {
        let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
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
            Some(server) if server.starts_with("mosquitto") => {
                servers.push(launch(&format!("exec {server}")));
                servers.last().unwrap().await_words(" running");
            }
            Some(server) => servers.push(launch(&format!("exec {server}")).ready()),
            None => check(command, &launch(command).exits(0).stdout, shown),
        }
    }
}

/// Whether output matches what a page shows, where `...` stands for any text within a line.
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

/// The authority has a home of its own, in which only the server, the operator's invite and the backup key are made.
#[test]
fn an_operator_gets_started_from_another_home() {
    let edit = |page: &str| {
        let enrolment = "$ sealbus --home authority serve &\n\
            $ sealbus --home authority invite dana --operator --out dana.invite\n\
            $ sealbus --home authority backup key.backup --new-key acme.key\n\
            $ sealbus join dana.invite\n\
            $ sealbus stream add weather\n\
            $ sealbus grant dana publish weather > /dev/null\n\
            $ sealbus grant dana subscribe weather > /dev/null\n";
        (page.replace("$ sealbus init", "$ sealbus --home authority init"))
            .replace("first.backup --new-key acme.key", "first.backup")
            .replace("$ sealbus serve &\n$ sealbus stream add weather\n", enrolment)
            .replace("admin\nbob\n", "admin\nbob\ndana\n")
    };
    let domain = Domain::empty();
    run_edited("getting-started.md", &domain, edit, assert_shown);
    let log = domain.run("authority", "audit log --by dana", 0).stdout;
    assert!(log.contains("bob@acme was revoked") && !domain.path(".sealbus/authority.db").exists(), "{log}");
    domain.run("restored", "restore first.backup --key acme.key", 0);
}

#[test]
fn a_team_runs_many_nodes_and_containers() {
    follow("members.md");
}

#[test]
fn a_company_serves_many_customers() {
    follow("tenants.md");
}

#[test]
fn a_utility_shares_phasors_with_its_neighbour() {
    let sample = Pmu::new(60, &["North", "South"]).capture(0..150);
    assert!(fs::read(docs().join("samples/substation.c37")).unwrap() == sample);
    follow("utility.md");
}

#[test]
fn a_hospital_shares_fields_with_an_institute() {
    follow("hospital.md");
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn a_study_gets_exactly_its_own_entries_of_a_real_bundle() {
    let files = ["pathling_Patient", "smart_Condition", "pathling_Observation", "smart_Encounter"];
    let text = files.map(|name| fs::read_to_string(data(&format!("health/{name}.ndjson"))).unwrap()).join("\n");
    let resources: Vec<Value> = serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap).collect();
    let entries: Vec<Value> = resources.iter().map(|resource| json!({ "resource": resource })).collect();
    let bundle = format!("{:#}", json!({ "resourceType": "Bundle", "type": "collection", "entry": entries }));
    assert!(bundle.len() > 3 << 20);

    let domain = Domain::empty();
    fs::create_dir_all(domain.path("docs/samples")).unwrap();
    fs::copy(docs().join("samples/observations.ndjson"), domain.path("docs/samples/observations.ndjson")).unwrap();
    domain.write("docs/samples/bundle.json", bundle);
    let (mut is_next, mut received) = (false, Vec::new());
    run("hospital.md", &domain, |command, printed, shown| {
        if std::mem::replace(&mut is_next, command.contains("bundle.json")) {
            received = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
        } else {
            assert_shown(command, printed, shown);
        }
    });

    let is_granted = |resource: &&Value| {
        let mut codings = resource["code"]["coding"].as_array().into_iter().flatten();
        resource["status"] == "final" && codings.any(|coding| coding["code"] == "4548-4")
    };
    let granted: Vec<&Value> = resources.iter().filter(is_granted).collect();
    assert!(!granted.is_empty() && received.len() == granted.len(), "{} of {}", received.len(), granted.len());
    let subject = |resource: &Value| resource["subject"]["reference"].as_str().unwrap().to_owned();
    for (event, resource) in received.iter().zip(&granted) {
        let pseudonym = subject(event);
        assert_eq!(
            *event,
            json!({ "subject": { "reference": pseudonym }, "valueQuantity": resource["valueQuantity"] })
        );
        assert!(!text.contains(&pseudonym));
        for (other_event, other) in received.iter().zip(&granted) {
            assert_eq!(subject(other_event) == pseudonym, subject(other) == subject(resource));
        }
    }
}

#[test]
#[ignore = "needs openssl and Mosquitto's clients"]
fn devices_speak_mqtt_through_a_distrusted_cloud() {
    follow("devices.md");
}

#[test]
#[ignore = "needs Mosquitto and its clients"]
fn a_site_bridges_its_broker_to_a_gateway() {
    follow("bridging.md");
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
