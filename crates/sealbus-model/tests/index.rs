//! A mesh's index, without its cryptography, against the filters that it stands for.

use fastrand::Rng;
use sealbus_model::mesh::{Attribute, Cell, Credential, InexpressibleFilter, Region, Schema};
use sealbus_model::{Event, Filter, ParsedEvent};

const INDEX: [&str; 6] = ["x=-2..2.5/0.3", "n=int:-8..40/4", "k=int:0..7", "s", "p=prefix:3", "p=suffix:2"];
const TEXTS: [&str; 8] = ["", "a", "ab", "abc", "abcb", "b", "éa", "aé"];

fn schema(specs: &[&str]) -> Schema {
    Schema::new(specs.iter().map(|spec| spec.parse().unwrap()).collect(), 2).unwrap()
}

fn pick<'a>(rng: &mut Rng, options: &[&'a str]) -> &'a str {
    options[rng.usize(..options.len())]
}

fn tenths(tenths: i32) -> String {
    format!("{:.1}", f64::from(tenths) / 10.0)
}

fn filter(rng: &mut Rng, depth: u8) -> String {
    let comparison = pick(rng, &["<", ">=", "<", ">=", "<=", ">", "=", "<>"]);
    match rng.u8(..if depth == 0 { 8 } else { 14 }) {
        0 => format!("x {comparison} {}", tenths(rng.i32(-8..10) * 3 + 1)),
        1 => format!("{} {comparison} x", tenths(rng.i32(-25..30))),
        2 => format!("n {comparison} {}{}", rng.i32(-3..12) * 4 - rng.i32(0..2), pick(rng, &["", "", ".5"])),
        3 => format!("k {}BETWEEN {} AND {}", pick(rng, &["", "NOT "]), rng.i32(-1..5), rng.i32(2..9)),
        4 => format!("k {}IN ({}, {})", pick(rng, &["", "NOT "]), rng.u8(..8), pick(rng, &["3", "6", "NULL"])),
        5 => format!("{} = '{}'", pick(rng, &["s", "p"]), pick(rng, &TEXTS)),
        6 => format!("p LIKE '{}{}{}'", pick(rng, &["", "%", ""]), pick(rng, &TEXTS), pick(rng, &["%", "", "_", "%b"])),
        7 => pick(rng, &["other = 1", "x IS NULL", "s <> 'a'", "s = '7'", "s IN ('a', 'b')"]).into(),
        8 => format!("NOT ({})", filter(rng, depth - 1)),
        _ => format!("({}) {} ({})", filter(rng, depth - 1), pick(rng, &["AND", "AND", "OR"]), filter(rng, depth - 1)),
    }
}

fn event(rng: &mut Rng) -> Event {
    let values = [
        ("x", tenths(rng.i32(-20..25))),
        ("n", rng.i32(-8..40).to_string()),
        ("k", format!("{2}{}{}{2}", rng.u8(..7), pick(rng, &["", ".0"]), pick(rng, &["", "\""]))),
        ("s", if rng.u8(..6) == 0 { pick(rng, &["7", "7.0"]).into() } else { format!("{:?}", pick(rng, &TEXTS)) }),
        ("p", format!("{:?}", pick(rng, &TEXTS))),
        ("other", rng.u8(..2).to_string()),
    ];
    let present = values.iter().filter(|_| rng.u8(..8) > 0).map(|(name, value)| format!("{name:?}:{value}"));
    Event::json(format!("{{{}}}", present.collect::<Vec<_>>().join(","))).unwrap()
}

/// Whether a key for one of the regions would open the cell's capsule, by comparing labels.
fn opens(schema: &Schema, regions: &[Region], cell: &Cell) -> bool {
    let labels = schema.labels(cell);
    regions.iter().any(|region| {
        let held = schema
            .clauses(region)
            .into_iter()
            .map(|clause| clause.iter().filter(|one| labels[one.slot] == one.value).count());
        let held: Vec<usize> = held.collect();
        assert!(held.iter().all(|count| *count <= 1), "a clause's labels must exclude one another");
        assert_eq!(region.contains(cell), !held.contains(&0));
        region.contains(cell)
    })
}

fn routes(schema: &Schema, credentials: &[Credential], cell: &Cell) -> bool {
    credentials.iter().any(|one| schema.tag_of(one).is_none_or(|tag| schema.route_of(cell)[tag].as_ref() == Some(one)))
}

#[test]
fn a_grant_is_exact_or_refused_and_routing_misses_nothing() {
    let (schema, mut exact, mut matched) = (schema(&INDEX), 0, 0);
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let (grant, own): (Filter, Filter) = (filter(rng, 2).parse().unwrap(), filter(rng, 2).parse().unwrap());
        let (regions, wanted) =
            (schema.exact_regions(Some(&grant)), schema.covering_regions(std::slice::from_ref(&own)));
        let granted = regions.clone().unwrap_or(schema.exact_regions(None).unwrap());
        let credentials = schema.credentials(&granted, &wanted, rng.bool());
        assert!(credentials.iter().all(|one| schema.permits(&granted, one)), "seed {seed}");
        exact += u32::from(regions.is_ok());
        for event in (0..25).map(|_| event(rng)) {
            let (cell, matches) = (schema.cell_of(&ParsedEvent::new(&event)).unwrap(), grant.matches(&event));
            let context = format!("seed {seed}: {grant}; {own}; {:?}", event.content());
            assert_eq!(schema.decode_cell(&schema.encode_cell(&cell)), Some((cell.clone(), &[][..])));
            match &regions {
                Ok(regions) => assert_eq!(opens(&schema, regions, &cell), matches, "{context}"),
                Err(InexpressibleFilter::Inexact { narrower, wider, .. }) => {
                    assert!(matches || !narrower.as_ref().is_some_and(|inner| inner.matches(&event)), "{context}");
                    assert!(!matches || wider.as_ref().is_none_or(|outer| outer.matches(&event)), "{context}");
                    assert!(
                        narrower.iter().chain(wider).all(|near| schema.exact_regions(Some(near)).is_ok()),
                        "{context}"
                    );
                }
                Err(_) => {}
            }
            matched += u32::from(matches && regions.is_ok());
            let is_owed = own.matches(&event) && (matches || regions.is_err());
            assert!(!is_owed || routes(&schema, &credentials, &cell), "{context}");
        }
    }
    assert!(exact > 300 && matched > 2000, "{exact} grants were exact, and matched {matched} events");
}

#[test]
fn the_nearest_grants_are_named() {
    let schema = schema(&["temp_max=-20..44/4", "code=prefix:4"]);
    let nearest = |filter: &str| match schema.exact_regions(Some(&filter.parse().unwrap())) {
        Err(InexpressibleFilter::Inexact { narrower, wider, .. }) => {
            [narrower, wider].map(|one| one.map(|one| one.to_string()))
        }
        other => panic!("{other:?}"),
    };
    assert_eq!(nearest("temp_max > 30"), [Some("temp_max >= 32".into()), Some("temp_max >= 28".into())]);
    assert_eq!(
        nearest("code LIKE 'I10.5%' AND temp_max < 0"),
        [None, Some("temp_max < 0 AND code LIKE 'I10.%'".into())]
    );
    assert_eq!(nearest("wind > 3"), [None, None]);
}

#[test]
fn a_grant_allows_route_keys_only_within_its_own_bounds() {
    let schema = schema(&["x=0..16/1", "y=0..16/1"]);
    let granted = schema.exact_regions(Some(&"x >= 5 AND x < 8".parse().unwrap())).unwrap();
    let permits = |tree, path: &[u8]| schema.permits(&granted, &Credential { tree, path: path.into() });
    assert!(permits(0, &[0, 1]) && !permits(0, &[]));
    let codes = self::schema(&["code=prefix:4"]);
    let whole = codes.exact_regions(Some(&"code = 'a'".parse().unwrap())).unwrap();
    assert_eq!(
        [&b"a"[..], b"ab"].map(|path| codes.permits(&whole, &Credential { tree: 0, path: path.into() })),
        [true, false]
    );
    assert!(
        !permits(0, &[0]) && !permits(0, &[1, 1]) && !permits(0, &[0, 1, 1]) && !permits(1, &[0]) && !permits(2, &[])
    );
}

#[test]
fn a_value_outside_its_domain_is_an_error_that_does_not_quote_it() {
    let (schema, long) = (schema(&INDEX), format!(r#""s":"{}""#, "7".repeat(256)));
    let cell = |field: &str| schema.cell_of(&ParsedEvent::new(&Event::json(format!("{{{field}}}")).unwrap()));
    for field in [
        r#""x":2.5"#,
        r#""x":-2.0007"#,
        r#""x":"77""#,
        r#""n":"07""#,
        r#""n":7.7"#,
        r#""s":true"#,
        r#""x":[1,2]"#,
        r#""x":[]"#,
        &long,
    ] {
        assert!(!cell(field).unwrap_err().to_string().contains('7'), "{field}");
    }
    assert!(["", r#""x":null"#, r#""x":-2"#, r#""x":2.4999"#].iter().all(|field| cell(field).is_ok()));
}

#[test]
fn specifications_round_trip_or_are_refused() {
    for spec in
        ["a.b=-0.5..0.25/0.05", "t=int:1509950000799999960..1509950000799999976/2", "$topic=prefix:8", "\"a=b\""]
    {
        assert_eq!(spec.parse::<Attribute>().unwrap().to_string(), spec);
    }
    let bad =
        ["", "a=", "a=0..1", "a=1..0/1", "a=0..1/0", "a=0..1e9/1", "a=0..99999999/1", "a,b", "$time", "a=prefix:0"];
    assert!(
        bad.iter()
            .chain(&["a=int:0..1/0.5", "a=0..1.-5/1", "$topic=0..1/1"])
            .all(|spec| spec.parse::<Attribute>().is_err())
    );
}

#[test]
fn a_cell_with_bytes_in_its_padding_is_refused() {
    let schema = Schema::new(vec!["code=prefix:4".parse().unwrap()], 4).unwrap();
    assert!(schema.decode_cell(b"\x02\x01a\0\0\0").is_some());
    assert!(schema.decode_cell(b"\x02\x01a\0\0!").is_none() && schema.decode_cell(b"\0!\0\0\0\0").is_none());
}
