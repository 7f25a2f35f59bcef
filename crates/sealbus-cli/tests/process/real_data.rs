//! Real files, through `pub`, a separate relay and `sub`.

use std::fs;
use std::path::PathBuf;

use sealbus_model::json::{Json, Object};

use crate::harness::{Domain, files_under};

pub(crate) fn data(name: &str) -> PathBuf {
    PathBuf::from(std::env::var("SEALBUS_TEST_DATA").expect("SEALBUS_TEST_DATA names the data folder"))
        .canonicalize()
        .unwrap()
        .join(name)
}

/// Checks events against the `csv` crate's reading of the file: every name in order, and every value spelled as it was.
fn assert_same_table(path: &PathBuf, received: &str) {
    let mut reader = csv::Reader::from_path(path).unwrap();
    let names = reader.headers().unwrap().clone();
    let rows: Vec<_> = reader.records().map(Result::unwrap).collect();
    assert_eq!(received.lines().count(), rows.len(), "{}", path.display());
    for (row, line) in rows.iter().zip(received.lines()) {
        let object = Object::parse(line.as_bytes()).unwrap();
        assert!(object.0.iter().map(|(name, _)| name.as_ref()).eq(&names), "{line}");
        for (cell, (_, value)) in row.iter().zip(&object.0) {
            let is_same = match value.open() {
                Json::Null => cell.is_empty(),
                Json::Number(text) => text == cell,
                Json::Text(text) => text == cell && cell.parse::<f64>().is_err(),
                _ => false,
            };
            assert!(is_same, "{}: {cell:?} became {}", path.display(), value.text());
        }
    }
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn every_file_arrives_whole_and_in_order() {
    let domain = Domain::new("", &["bob"]);
    let is_sample =
        |path: &PathBuf| path.extension().is_some_and(|extension| extension == "csv" || extension == "ndjson");
    let files: Vec<PathBuf> =
        ["iot", "health", "pmu"].into_iter().flat_map(|folder| files_under(&data(folder))).filter(is_sample).collect();
    assert!(files.len() >= 15, "{files:?}");
    for path in &files {
        domain.run("alice", &format!("pub s `{}`", path.display()), 0);
        let received = domain.run("bob", "sub s --durable d --from start --no-follow", 0).stdout;
        if path.extension().unwrap() == "csv" {
            assert_same_table(path, &received);
        } else {
            assert!(received.lines().eq(fs::read_to_string(path).unwrap().lines()), "{}", path.display());
        }
    }
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn nanosecond_timestamps_become_event_times_exactly() {
    let domain = Domain::new("", &["bob"]);
    domain.run("alice", &format!("pub s `{}` --time-field ``", data("pmu/lbnl_B90_2017-11-05.csv").display()), 0);
    let filter = "$time = '2017-11-06T06:33:20.799999969Z' AND \"\" = 1509950000799999969";
    let first = domain.run("bob", &format!("sub s --from start --no-follow --meta --where `{filter}`"), 0).json();
    assert_eq!((&first["seq"], &first["time"]), (&0.into(), &"2017-11-06T06:33:20.799999969Z".into()));
}

#[test]
#[ignore = "needs SEALBUS_TEST_DATA"]
fn limited_subscribers_get_exactly_the_preview() {
    let domain = Domain::new("", &[]);
    let cases = [
        ("iot/noaa_daily_weather.csv", "location = 'Seattle' AND temp_max > 33", "date,temp_max", 16),
        (
            "health/pathling_Observation.ndjson",
            "code.coding.code = '8302-2'",
            "valueQuantity.value,code.coding.code",
            83,
        ),
        ("health/smart_Patient.ndjson", "gender = 'female'", "birthDate,address.state", 9),
    ];
    for (number, (file, filter, fields, expected)) in cases.into_iter().enumerate() {
        let (member, path) = (format!("reader{number}"), data(file));
        domain.enrol(&member, "");
        domain.admin(&format!("grant {member} subscribe s --where `{filter}` --fields {fields}"));
        domain.run("alice", &format!("pub s `{}`", path.display()), 0);
        let received = domain.history(&member);
        assert_eq!(received.lines().count(), expected, "{file}");
        assert_eq!(received, domain.admin(&format!("preview {member} s `{}`", path.display())).stdout);
    }
}
