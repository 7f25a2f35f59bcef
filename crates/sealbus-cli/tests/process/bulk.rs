//! Inviting from a list.

use std::os::unix::fs::PermissionsExt;

use crate::harness::{Domain, files_under};

#[test]
fn a_list_invites_everyone_or_nobody() {
    let domain = Domain::serving("");
    domain.enrol("taken", "");
    for (list, words) in [
        ("a\nb\nNot A Name!\n", "line 3"),
        ("a\n\nb\na\n", "line 4: a is also on line 1"),
        ("a\ntaken\n", "line 2"),
        ("device,role\ra,x\rb,y\ra,z\r", "line 4: a is also on line 2"),
        ("sep=;\r\nname;role\r\na;x\r\na;y\r\n", "line 4: a is also on line 3"),
        ("Role,name\nnorth,a\n", "line 1: the first column has roles"),
        ("name,role,site\na,x,north\n", "line 1: the column site is neither"),
        ("name,attr.site\na,north,east\n", "line 2: it has a cell under no heading"),
        ("name,attr.site,attr.site\na,north,east\n", "line 1: two columns"),
        ("attr.site,name\nnorth,a\n", "line 1: the first column has an attribute"),
        ("who,what\nname,attr.site\na,north\n", "line 2: this is a header"),
        ("NAME,ATTR.SITE\na,north\n", "line 1: the heading ATTR.SITE"),
        ("meter 8,north\n", "line 1"),
        ("a,north\n\"b,south\n", "line 2: a quote is opened and never closed"),
        ("# nobody\n\"# not even, if quoted\",\n", "names nobody"),
    ] {
        domain.write("list", list);
        domain.run("admin", "invite --from list --out invites", 2).says(words);
        assert!(!domain.path("invites").exists());
    }
    assert_eq!(domain.admin("members --json").json().as_array().unwrap().len(), 2);

    let meters: String = (0..20).map(|number| format!("meter-{number}\r\n")).collect();
    domain.write("list", format!("\u{feff}name,roles\r\n\"pump\",north;\"old, spare\" # a comment\r\n{meters}"));
    // Pads of this size take two transactions.
    domain
        .admin("invite --from list --out invites --role device --pad 1MiB")
        .says("invited 21 members")
        .says("device (21)");
    let files = files_under(&domain.path("invites"));
    assert!(files.len() == 21 && files.iter().all(|file| file.metadata().unwrap().permissions().mode() & 0o077 == 0));
    let joins = ["pump", "meter-0", "meter-19"].map(|name| domain.spawn(name, &format!("join invites/{name}.invite")));
    joins.into_iter().for_each(|join| _ = join.exits(0));
    assert_eq!(
        domain.run("pump", "status --json", 0).json()["roles"],
        serde_json::json!(["device", "north", "old", "spare"])
    );

    domain.write("list", "meter-1\nnew\n");
    domain.run("admin", "invite --from list --out invites", 2).says("meter-1.invite exists");
    domain.admin("invite --from list --out again").says("replaces 1 earlier invite");
    domain.run("meter-1", "join invites/meter-1.invite", 3);
    domain.run("meter-1", "join again/meter-1.invite", 0);
}

#[test]
fn a_column_gives_an_attribute() {
    let domain = Domain::serving("");
    domain.write("list", "\u{feff}Name;attr.site;Role;attr.bed\r\na;\"North; #2, east\";x y;007\r\nb;;;\r\n;;;\r\n");
    domain.admin("invite --from list --out invites --attr site=none");
    let [a, b] = ["a", "b"].map(|name| domain.admin(&format!("member show {name} --json")).json());
    assert_eq!(a["attributes"], serde_json::json!({ "site": "North; #2, east", "bed": "007" }));
    assert_eq!(
        (a["roles"].to_string(), b["attributes"].to_string()),
        (r#"["x","y"]"#.into(), r#"{"site":"none"}"#.into())
    );
}
