//! Policy commands from a member's own home.

use serde_json::Value;

use crate::harness::{Domain, numbered};

const COMMANDS: [&str; 22] = [
    "streams",
    "members",
    "member show alice",
    "member set alice --attr desk=4",
    "grants",
    "peers",
    "export",
    "apply policy.toml",
    "link list",
    "module list",
    "attest list",
    "rotate s",
    "rekey alice",
    "pad rekey alice",
    "recover",
    "status --clear-alarms",
    "preview alice s events --fields n",
    "audit log",
    "audit who s",
    "audit verify",
    "audit export",
    "backup later.backup",
];

#[test]
fn only_an_operator_gives_commands_and_the_log_names_it() {
    let domain = Domain::new("", &[]);
    domain.enrol("dana", "");
    domain.admin("backup first.backup --new-key backup.key");
    domain.write("policy.toml", domain.admin("export").stdout);
    domain.write("events", numbered(0..1));
    for command in COMMANDS.into_iter().chain(["member show nobody", "member set dana --operator yes"]) {
        let refused = domain.run("dana", command, 3).says("not an operator");
        assert!(refused.stdout.is_empty() && !refused.stderr.contains("alice"), "{command}");
    }
    domain.admin("member set dana --operator yes");
    COMMANDS.into_iter().for_each(|command| _ = domain.run("dana", command, 0));
    assert_eq!(domain.run("dana", "status --json", 0).json()["kind"], "authority");
    assert!(domain.run("dana", "doctor", 0).stdout.contains("the last backup"));
    domain.run("dana", "backup other.backup --new-key other.key", 3);

    domain.run("dana", "sub s --from start --no-follow", 3);
    domain.run("dana", "grant dana subscribe s", 0);
    let log = domain.admin("audit log --json").stdout;
    let entries: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(entries.iter().all(|entry| entry["by"].is_string()), "{log}");
    let own = entries.iter().rfind(|entry| entry["kind"] == "grant").unwrap();
    assert_eq!([&own["by"], &own["who"], &own["by_node"]], ["dana@acme", "dana@acme", &domain.node_id("dana")]);

    domain.run("dana", "member set dana --operator no", 0);
    domain.run("dana", "streams", 3);
}

#[tokio::test]
async fn the_authority_itself_refuses_a_member_that_is_no_operator() {
    let domain = Domain::new("", &[]);
    let agent = sealbus_node::Agent::start(sealbus_node::Home::new(domain.path("alice"))).await.unwrap();
    let refusal = agent.open_request().await.unwrap().err().unwrap();
    assert_eq!(refusal, sealbus_proto::wire::management::RequestRefusal::NotOperator);
}

#[test]
fn an_operator_in_memory_peers_two_domains_and_needs_its_authority() {
    let (acme, mut clinic) = (Domain::named("acme", ""), Domain::named("clinic", ""));
    acme.enrol_in_memory("pipeline", "--operator");
    clinic.enrol("dana", "--operator");
    let invite = clinic.path("peer.invite");
    acme.run("pipeline", &format!("invite clinic --kind peer --out {}", invite.display()), 0);
    clinic.run("dana", "join peer.invite", 0).says("is now a peer of acme");
    assert!(clinic.admin("peers").stdout.contains("acme"));
    clinic.authority = None;
    clinic.run("dana", "stream add s", 4).says("nothing was done");
    clinic.run("dana", "status --node", 0);
}
