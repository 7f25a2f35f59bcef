//! The audit log.

use sealbus_net::system_time;

use crate::harness::Domain;

/// The readers that `audit who` lists, each as `who:sees`.
fn readers(domain: &Domain, flags: &str) -> String {
    let answer = domain.admin(&format!("audit who s --json {flags}")).json();
    let each = answer["readers"].as_array().unwrap().iter().map(|one| format!("{}:{}", one["who"], one["sees"]));
    each.collect::<Vec<_>>().join(" ").replace('"', "")
}

#[test]
fn the_log_says_who_could_read_a_field_and_when() {
    let domain = Domain::new("", &["bob"]);
    for (member, flags) in [("carol", "--role nurse"), ("dave", ""), ("erin", ""), ("fred", "")] {
        domain.enrol(member, flags);
    }
    domain.admin("grant role:nurse subscribe s --fields ward,patient.name");
    domain.admin("grant dave subscribe s --fields ward --pseudonym patient");
    domain.admin("grant erin subscribe s --fields ward --where `patient.age > 60`");
    let before = system_time();
    domain.admin("revoke bob");
    domain.admin("revoke role:nurse s");
    let after = system_time();

    let at = |time| format!("--from {time} --to {time}");
    assert_eq!(
        readers(&domain, &format!("--field patient {}", at(before))),
        "admin:value bob:value carol:part dave:pseudonym erin:test"
    );
    assert_eq!(
        readers(&domain, &format!("--field patient.name {}", at(before))),
        "admin:value bob:value carol:value dave:pseudonym"
    );
    assert_eq!(readers(&domain, &format!("--field cost {}", at(after))), "admin:value");
    domain.admin("grant fred subscribe s --history");
    assert_eq!(readers(&domain, &format!("--field cost {}", at(after))), "admin:value fred:value");
    assert!(readers(&domain, &format!("--field cost --on {:.10}", before.to_string())).contains("bob:value"));
    assert_eq!(readers(&domain, "--on 2020-01-01"), "");
    domain.run("admin", "audit who t", 2).says("no stream");

    let kinds = |flags: &str| {
        let lines = domain.admin(&format!("audit log --json {flags}")).stdout;
        let kind = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["kind"].as_str().unwrap().to_owned();
        lines.lines().map(kind).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(kinds("--who bob"), "invite join grant access revocation revocation access");
    assert!(kinds(&format!("--stream s --from {before}")).contains("key"));
}

#[test]
fn a_changed_or_removed_entry_is_detected_in_the_database_and_in_an_export() {
    let mut domain = Domain::new("", &["bob"]);
    (domain.relay, domain.authority) = (None, None);
    domain.write("early.head", domain.admin("audit head").stdout);
    domain.write("early.log", domain.admin("audit export").stdout);
    domain.admin("root rotate");
    domain.admin("revoke bob");
    let export = domain.admin("audit export").stdout;
    domain.write("log", export.replace('\n', "\r\n"));
    domain.run("nobody", "audit verify --file log --head early.head", 0);
    assert!(domain.run("nobody", "audit who s --file log --from 1h", 0).stdout.contains("bob"));
    domain.run("nobody", "audit verify --file early.log --head log", 1).says("removed");

    let lines: Vec<&str> = export.lines().collect();
    let without = |index: usize| [&lines[..index], &lines[index + 1..]].concat().join("\n");
    for (altered, words) in [
        (export.replacen("bob@acme joined", "eve@acme joined", 1), "has been changed"),
        (without(5), "entry 5 has been removed"),
        (without(lines.len() - 1), "has been removed"),
        (format!("{export}{}", lines[1]), "not under the signed head"),
    ] {
        domain.write("log", altered);
        domain.run("nobody", "audit verify --file log", 1).says(words);
        assert_eq!(domain.run("nobody", "audit who s --file log", 1).stdout, "");
    }

    let database = rusqlite::Connection::open(domain.path("admin/authority.db")).unwrap();
    domain.admin("audit verify --head early.head");
    for (statement, words) in [
        ("DELETE FROM changes WHERE id = (SELECT max(id) FROM changes)", "has been removed"),
        (
            "UPDATE changes SET change = CAST(replace(CAST(change AS TEXT), 'alice', 'carol') AS BLOB)",
            "has been changed",
        ),
        ("DELETE FROM changes WHERE id = 2", "entry 2 has been removed"),
    ] {
        database.execute(statement, []).unwrap();
        domain.run("admin", "audit verify", 1).says(words);
    }
    domain.admin("stream add covers-nothing-up");
    domain.run("admin", "audit head", 1).says("entry 2");
}
