//! Messages about grants and filters that do not fit their events. They name fields, and never a filter's constants.

use sealbus_model::{Diagnosis, Finding, UnknownCause};

use crate::report::counted;

/// The findings that are printed. The rest are only counted, so that the output stays short with many views.
const MAX_FINDINGS: usize = 8;

const USE_TIME_FIELD: &str =
    "publish with --time-field FIELD, and --time-format if it needs one, and test $time; or write times as 2024-01-31";

/// Prints each finding as a warning. `source` is what the events came from.
pub(crate) fn warn(diagnosis: &Diagnosis, source: &str) {
    let findings = diagnosis.findings();
    for (cause, remedy) in findings.iter().take(MAX_FINDINGS).map(|finding| describe(finding, source)) {
        say!("warning: {cause}");
        say!("help: {remedy}");
    }
    if findings.len() > MAX_FINDINGS {
        say!("warning: and {} like those", counted((findings.len() - MAX_FINDINGS) as u64, "more finding"));
    }
}

/// The cause of a finding, and its remedy.
pub(crate) fn describe(finding: &Finding, source: &str) -> (String, String) {
    match finding {
        Finding::NoSuchField { path, quoted } => (
            format!("no event in {source} has the field {path}"),
            match quoted {
                Some(name) => format!("one has a field with dots in its name, which is written {name}"),
                None => "check its spelling and its case".into(),
            },
        ),
        Finding::AlwaysUnknown { subject, cause } => {
            let (why, remedy) = explain(*cause, subject);
            (format!("a test of {subject} was unknown for every event in {source}, since {why}"), remedy)
        }
        Finding::ShowsOtherElements(array) => (
            format!("a grant tests one element of the array {array}, and shows the other elements too"),
            format!(
                "if they are separate records, publish each as an event, with --each {array} or a path under it, and \
                 start the grant's paths there"
            ),
        ),
    }
}

fn explain(cause: UnknownCause, subject: &str) -> (String, String) {
    let (why, remedy) = match cause {
        UnknownCause::Absent if subject == "$topic" => {
            ("no event has a topic", "give one with --topic, and show it in any --fields")
        }
        UnknownCause::Absent => {
            let remedy = "check its spelling and its case, and that text is in single quotes. A null, or an array \
                          element without the field, is unknown too";
            return (format!("no event has the field {subject}"), remedy.into());
        }
        UnknownCause::NullLiteral => ("nothing equals NULL", "write IS NULL or IS NOT NULL"),
        UnknownCause::Types => ("it is compared with a value of another type", "compare it with a literal"),
        UnknownCause::NotBoolean => ("it holds no true or false", "if it is text, put the literal in single quotes"),
        UnknownCause::NotText => ("it holds no text", "write a number, TRUE or FALSE without quotes"),
        UnknownCause::NotNumber => {
            ("it holds no number", "text such as 007 or 1,5 is no number; put the literal in single quotes")
        }
        UnknownCause::NotTime => ("it holds no ISO 8601 date or time", USE_TIME_FIELD),
        UnknownCause::CoarseTime => (
            "its times lack the day, the time of day or the offset that would settle the test",
            "compare it with a date, or with a time that has no offset",
        ),
        UnknownCause::TooManyPairs => ("it compares two arrays that are too long", "compare it with a literal"),
    };
    (why.into(), remedy.replace("FIELD", subject))
}
