//! `$member` and its attributes in grants.

use crate::harness::Domain;

const EVENTS: [&str; 2] = ["{\"site\":\"north\",\"by\":\"meter\"}\n", "{\"site\":\"south\",\"by\":\"meter\"}\n"];

fn each_holder_gets_its_own(domain: Domain) {
    domain.admin("grant role:staff subscribe s --where `site = $member.site`");
    domain.admin("grant role:device publish s --where `by = $member`");
    domain.enrol_in_memory("meter", "--role device");
    domain.enrol("ada", "--role staff --attr site=north");
    domain.enrol_in_memory("bo", "--role staff");
    domain.run("bo", "sub s", 3);
    domain.admin("member set bo --attr site=south");
    let readers = ["ada", "bo"].map(|name| domain.start(name, "sub s --count 1"));
    domain.publish("meter", &EVENTS.concat());
    assert_eq!(readers.map(|reader| reader.exits(0).stdout), EVENTS);

    domain.write("forged", "{\"site\":\"north\",\"by\":\"other\"}\n");
    domain.run("meter", "pub s forged", 3);
    domain.admin("member set ada --attr site=south");
    let moved = domain.start("ada", "sub s --count 1");
    domain.publish("meter", &EVENTS.concat());
    assert_eq!(moved.exits(0).stdout, EVENTS[1]);
}

#[test]
fn each_holder_gets_its_own_on_relays() {
    each_holder_gets_its_own(Domain::new("", &[]));
}

#[test]
fn each_holder_gets_its_own_from_a_broker() {
    each_holder_gets_its_own(Domain::brokered("", &[]));
}

#[test]
fn each_holder_gets_its_own_in_a_mesh() {
    each_holder_gets_its_own(crate::mesh::domain("--index site --index by"));
}

#[test]
fn templates_are_previewed_exported_and_refused_where_they_would_mislead() {
    let (domain, clinic) = (Domain::named("acme", "").with_publisher(), Domain::named("clinic", ""));
    domain.invite_peer(&clinic, "clinic", "");
    domain.enrol("ada", "--role staff --attr site=north");
    domain.admin("grant role:staff subscribe s --where `site = $member.site`");
    domain.admin("grant role:staff publish s --topic sites/$member.site/$member/#");
    domain.write("events", EVENTS.concat());
    assert_eq!(domain.admin("preview ada s events").stdout, EVENTS[0]);
    domain.run("admin", "preview role:staff s events", 2).says("name one of those members");
    domain.run("admin", "preview alice s events --where `site = $member.site`", 3).says("lacks an attribute");
    assert!(domain.admin("member show ada").stdout.contains("TOPIC('sites/north/ada/#')"));

    let policy = domain.admin("export").stdout;
    domain.write("policy.toml", &policy);
    let grants = domain.admin("grants").stdout;
    domain.admin("apply policy.toml");
    assert!(policy.contains("$member.site") && domain.admin("grants").stdout == grants);

    domain.run("admin", "grant ada publish s --topic devices/{name}/#", 2).says("devices/$member/#");
    domain.run("admin", "grant role:x@clinic subscribe s --where `site = $member.site`", 2).says("could claim");
    domain.run("ada", "sub s --where `by = $member`", 2).says("only in a grant");
    domain.admin("grant role:x@clinic subscribe s --where `by = $member AND org = $member.domain`");
    clinic.enrol("ada", "--role x");
    clinic.await_exit("ada", "sub s@acme --no-follow", 0);
    let own = "{\"by\":\"ada@clinic\",\"org\":\"clinic\"}\n";
    domain.publish("alice", &format!("{{\"by\":\"ada\",\"org\":\"clinic\"}}\n{own}"));
    assert_eq!(clinic.run("ada", "sub s@acme --from start --no-follow", 0).stdout, own);
}
