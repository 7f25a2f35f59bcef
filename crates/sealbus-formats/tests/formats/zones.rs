//! Times that have no offset.

use sealbus_formats::{InputFault, InputWarning, ReadOptions, TimeFault, TimeFormat, Zone};

use crate::dialects::{csv, diagnose, read};

fn table(column: &str, cells: &[&str], zone: Option<&str>, format: TimeFormat) -> (String, ReadOptions) {
    let rows: String = cells.iter().map(|cell| format!("1|{cell}\n")).collect();
    let (time_field, time_zone) = (Some(column.into()), zone.map(|zone| zone.parse().unwrap()));
    (format!("n|\"{column}\"\n{rows}"), ReadOptions { time_field, time_zone, time_format: Some(format), ..csv() })
}

fn times(column: &str, cells: &[&str], zone: Option<&str>, format: TimeFormat) -> (Vec<String>, String) {
    let (text, options) = table(column, cells, zone, format);
    read(text, options)
}

fn doubts(column: &str, cells: &[&str], zone: Option<&str>) -> (Vec<InputFault>, Vec<InputWarning>) {
    let (text, options) = table(column, cells, zone, TimeFormat::MonthFirst);
    diagnose(text, options)
}

fn time(column: &str, cell: &str, zone: Option<&str>) -> (String, String) {
    let (mut items, warnings) = times(column, &[cell], zone, TimeFormat::MonthFirst);
    (items.remove(0), warnings)
}

#[test]
fn a_zone_applies_to_every_local_spelling_and_to_no_other() {
    let local =
        ["2023-07-04 09:30", "2023-07-04T09:30:00", "07/04/23 09:30:00 AM", "July 4, 2023 9:30", "070420230930"];
    let fixed =
        ["2023-07-04T15:30Z", "2023-07-04 17:30+02:00", "7/4/23 3:30 PM UTC", "7/4/23 15:30 (GMT)", "1688484600"];
    for zone in ["-06:00", "-0600", "-6", "GMT-06:00", "America/Denver", "america/denver"] {
        for cell in local.iter().chain(&fixed[..4]) {
            assert_eq!(time("t", cell, Some(zone)), ("2023-07-04T15:30:00Z".into(), String::new()), "{cell} in {zone}");
        }
        assert_eq!(times("t", &fixed[4..], Some(zone), TimeFormat::Unix).0, ["2023-07-04T15:30:00Z"]);
    }
    assert_eq!(times("t", &["45111.5"], Some("+05:45"), TimeFormat::Spreadsheet).0, ["2023-07-04T06:15:00Z"]);
    assert_eq!(time("t", "2023-01-04", Some("America/Denver")).0, "2023-01-04T07:00:00Z");
    assert!(
        ["EST", "Mars/Olympus", "+25:00", "+1:5", "7", "UTC+", ""].iter().all(|zone| zone.parse::<Zone>().is_err())
    );
}

#[test]
fn a_time_that_the_clocks_skipped_or_repeated_is_bad_until_it_has_an_offset() {
    let warsaw = |cell| time("t", cell, Some("Europe/Warsaw")).0;
    let skipped = InputFault::BadTime { field: "t".into(), cause: TimeFault::Skipped { offset: "+01:00".into() } };
    assert_eq!(doubts("t", &["2024-03-31 02:30"], Some("Europe/Warsaw")).0, [skipped]);
    assert!(warsaw("10/27/24 2:30 AM").ends_with("write +02:00 after it for the first, or +01:00 for the second"));
    assert_eq!(warsaw("10/27/24 2:30 AM +01:00"), "2024-10-27T01:30:00Z");
    assert_eq!(
        [warsaw("2024-10-27 01:59"), warsaw("2024-10-27 03:00")],
        ["2024-10-26T23:59:00Z", "2024-10-27T02:00:00Z"]
    );
    assert_eq!(time("t", "2018-11-04", Some("America/Sao_Paulo")).0, "2018-11-04T03:00:00Z");
}

#[test]
fn utc_is_assumed_aloud_and_never_against_the_columns_name() {
    for column in ["t", "sensor-1 time", "day -1", "Date/Time"] {
        let cells = ["2023-07-04 09:30"; 2];
        assert_eq!(times(column, &cells, None, TimeFormat::MonthFirst).0, ["2023-07-04T09:30:00Z"; 2]);
        assert_eq!(doubts(column, &cells, None).1, [InputWarning::AssumedUtc { field: column.into() }]);
    }
    for column in ["time_utc", "Date Time, GMT+00:00"] {
        assert_eq!(time(column, "2023-07-04 09:30", None), ("2023-07-04T09:30:00Z".into(), String::new()));
    }
    for (column, zone) in [
        ("Date Time, GMT-06:00", Some("-06:00")),
        ("time_utc+2", Some("+02:00")),
        ("Time (UTC \u{2212}3:30)", Some("-03:30")),
        ("time (+0530)", Some("+05:30")),
        ("t [Europe/Oslo]", Some("Europe/Oslo")),
        ("Date-Time (PDT)", None),
    ] {
        let fault = InputFault::NeedsZone { field: column.into(), zone: zone.map(Into::into) };
        assert_eq!(time(column, "2023-07-04 09:30", None).0, fault.to_string());
        assert_eq!(doubts(column, &["2023-07-04 09:30"], None).0, [fault]);
        assert_eq!(time(column, "2023-07-04T09:30Z", None).0, "2023-07-04T09:30:00Z");
    }
    let (overridden, warnings) = time("Date Time, GMT-07:00", "2023-07-04 09:30", Some("America/Denver"));
    assert!(overridden == "2023-07-04T15:30:00Z" && warnings.contains("another offset"), "{warnings}");
}
