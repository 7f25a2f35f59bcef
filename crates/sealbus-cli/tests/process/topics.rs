//! Topic filters in grants and subscriptions, and what a field list withholds.

use crate::harness::{Domain, eventually};

#[test]
fn grants_and_subscriptions_take_wildcards_in_both_stored_modes() {
    for domain in [Domain::new("", &[]), Domain::brokered("", &[])] {
        domain.enrol("bob", "");
        domain.admin("grant bob subscribe s --topic plant/+/boiler/#");
        domain.admin("grant alice publish s --topic plant/# --replace");
        let publish = |topic: &str, code| {
            domain.write("event.jsonl", format!("{{\"at\":\"{topic}\"}}\n"));
            domain.run("alice", &format!("pub s event.jsonl --topic {topic}"), code)
        };
        ["plant/7/boiler", "plant/7/pump", "plant/8/boiler/temp"].iter().for_each(|topic| _ = publish(topic, 0));
        publish("office/7/boiler", 3);
        publish("plant/+", 2);
        assert_eq!(domain.history("bob"), "{\"at\":\"plant/7/boiler\"}\n{\"at\":\"plant/8/boiler/temp\"}\n");
        assert_eq!(domain.run("bob", "sub s --from start --no-follow --topic +/7/#", 0).json()["at"], "plant/7/boiler");
        domain.run("bob", "sub s --topic plant/#/7", 2).says("whole last level");
    }
}

#[test]
fn a_hidden_topic_cannot_be_probed_and_withheld_events_are_counted() {
    let domain = Domain::new("", &[]);
    domain.enrol("bob", "");
    domain.admin("grant bob subscribe s --topic plant/# --fields n").says("hides the topic");
    domain.write("event.jsonl", "{\"n\":1}\n");
    domain.write("notes.txt", "one\ntwo\n");
    domain.run("alice", "pub s event.jsonl --topic plant/7", 0);
    domain.run("alice", "pub s notes.txt --topic plant/7", 0).says("withheld 2 events for having no fields");
    domain.run("alice", "pub s notes.txt --topic office/7", 0);
    assert_eq!(domain.history("bob"), "{\"n\":1}\n");
    assert_eq!(domain.run("bob", "sub s --from start --no-follow --topic plant/7", 0).stdout, "");
    let views = || domain.admin("status --json").json()["views"].clone();
    eventually(|| views().to_string(), || views()[1]["withheld"] == 2);
    domain.admin("preview bob s notes.txt --topic plant/7").says("withholds 2 events for having no fields");
}
