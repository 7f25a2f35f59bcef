//! The wording that this crate adds to the libraries' errors and warnings.

use clap::Parser;
use sealbus::describe_unserved;
use sealbus_authority::PolicyError;
use sealbus_formats::{EventReader, InputFault, InputFormat, ReadError};
use sealbus_proto::wire::attest::Platform;
use sealbus_proto::wire::broker::UnservedReason;

use super::input::{describe_fault, describe_warning};
use crate::args::Input;
use crate::failure::{Exit, Failure};

/// A command line with only the flags about input.
#[derive(Parser)]
struct InputFlags {
    #[command(flatten)]
    input: Input,
}

/// An input, the flags to read it with, and what is then said.
type Case = (&'static [u8], &'static str, &'static str);

/// Starts to read `input` with `flags`. It is CSV unless they say otherwise.
fn open(input: &'static [u8], flags: &str) -> Result<EventReader, ReadError> {
    let mut options = InputFlags::parse_from(["pub"].into_iter().chain(flags.split_whitespace())).input.read_options();
    options.format.get_or_insert(InputFormat::Csv);
    EventReader::new(input, options)
}

#[test]
fn a_fault_in_the_input_names_the_flag_that_bears_on_it() {
    let cases: &[Case] = &[
        (b"{}", "--format jsonl --delimiter ;", "--delimiter is only for CSV"),
        (b"{}", "--format jsonl --decimal point", "--decimal is only for CSV"),
        (b"{}", "--format jsonl --header-line 1", "--header-line is only for CSV"),
        (b"{}", "--format jsonl --skip-rows 1", "--skip-rows is only for CSV"),
        (b"{}", "--format jsonl --text a", "--text is only for CSV"),
        (b"a\n1\n", "--each a", "--each is only for JSON"),
        (b"a\n", "--format lines --encoding latin1", "opaque events pass byte for byte, so they take no --encoding"),
        (
            b"\xff\xfea\0",
            "--format lines",
            "it is UTF-16, and lines pass byte for byte; save it as UTF-8, or send it whole with --format raw",
        ),
        (
            b"a\0,b\n",
            "",
            "line 1: the header cannot be read: it is not text; save a spreadsheet as CSV, or name the --encoding",
        ),
        (
            b"a,b\n\xff,1\n",
            "",
            "line 2: it has bytes that are not UTF-8; save the file as UTF-8, or name its --encoding",
        ),
        (
            b"a,\xff\n1,2\n",
            "",
            "line 1: the header cannot be read: it has bytes that are not UTF-8; save the file as UTF-8, or name \
             its --encoding",
        ),
        (
            b"{\"a\":\0 1}\n",
            "--format jsonl",
            "line 1: it has NUL bytes, which JSON cannot; save the file as UTF-8, or name its --encoding",
        ),
        (
            b"a,b\n",
            "--header-line 3",
            "line 3: the header cannot be read: the input ends before it; check --header-line",
        ),
        (b"a,\"b\n", "", "line 1: the header cannot be read: a quote is opened and never closed"),
        (
            b"a,b\n",
            "--text c",
            "there is no column \"c\" to keep as text; the columns are [\"a\", \"b\"], unless --header-line names \
             another line",
        ),
        (b"a,b\n1,2\n3\n", "", "line 3: the header has 2 cells, but this row has 1"),
        (
            b"a\nx\ny,z\n",
            "",
            "line 3: the header has 1 cell, but this row has 2; if it has a title above it, name its line with \
             --header-line, or else the --delimiter",
        ),
        (
            b"a,b\nx,y,z\n",
            "",
            "line 2: the header has 2 cells, but this row has 3; if that is a title, use --header-line",
        ),
        (
            b"t,v\nTS,m\n",
            "--time-field t",
            "line 2: the time field \"t\" is not a time: write it as 2024-01-31T12:00:00Z, 2024-01-31 or a Unix \
             time; for units or descriptions under the header, add --skip-rows 1",
        ),
        (
            b"{\"b\":1}\n",
            "--format jsonl --each a",
            "line 1: --each finds nothing at a: there is no field \"a\" among [\"b\"]",
        ),
        (
            b"t,v\n20240131,1\n",
            "--time-field t",
            "line 2: the time field \"t\" is digits that could be a date or a Unix time; add --time-format ymd, \
             dmy, mdy or unix",
        ),
        (
            b"t,v\n1/2/2020,1\n",
            "--time-field t",
            "line 2: the time field \"t\" is a date whose order is not certain; add --time-format dmy, mdy or ymd",
        ),
        (
            b"t,v\n02/13/2020,1\n",
            "--time-field t --time-format dmy",
            "line 2: the time field \"t\" is a date whose day and month are the other way round from \
             --time-format, or from earlier dates",
        ),
        (
            b"t,v\n2024-03-31 02:30,1\n",
            "--time-field t --time-zone Europe/Warsaw",
            "line 2: the time field \"t\" is a local time that the zone skipped when its clocks went forward; if \
             this clock keeps no summer time, use --time-zone +01:00",
        ),
        (b"t,v\n2024-02-30,1\n", "--time-field t", "line 2: the time field \"t\" is a day that does not exist"),
        (
            b"t_utc+2,v\n2024-01-31,1\n",
            "--time-field t_utc+2",
            "the times in \"t_utc+2\" have no offset, and its name shows that they are not UTC; add --time-zone \
             +02:00",
        ),
        (
            b"t_PDT,v\n2024-01-31,1\n",
            "--time-field t_PDT",
            "the times in \"t_PDT\" have no offset, and its name shows that they are not UTC; add --time-zone with \
             an offset or a name",
        ),
    ];
    for (input, flags, expected) in cases {
        let said = match open(input, flags).and_then(|mut reader| reader.try_for_each(|event| event.map(drop))) {
            Err(ReadError::Bad(bad)) => format!("line {}: {}", bad.line, describe_fault(&bad.cause)),
            Err(ReadError::Unusable(fault)) => describe_fault(&fault),
            other => panic!("{expected}: {other:?}"),
        };
        assert_eq!(said, *expected);
    }
    assert_eq!(
        describe_fault(&InputFault::FirstLineNotText { line: 1 }),
        "line 1 is not text; save a spreadsheet as CSV, or name the --encoding"
    );
}

#[test]
fn an_oversized_object_has_the_remedy_for_its_kind() {
    let said = |limit_bytes, may_be_unclosed, is_document| {
        describe_fault(&InputFault::ObjectTooLarge { limit_bytes, may_be_unclosed, is_document })
    };
    assert_eq!(said(256 << 20, false, true), "the object is larger than the limit of 256 MiB; split it into several");
    assert_eq!(
        said(1 << 20, true, false),
        "the object is larger than the limit of 1 MiB, or never closed; if it holds many events, name their path with \
         --each"
    );
}

#[test]
fn a_guess_about_the_input_names_the_flag_that_settles_it() {
    let cases: &[Case] = &[
        (
            b"1,2\n3,4\n",
            "",
            "line 1 is taken as the header, but it has numbers, as a row of data would; name another with \
             --header-line, or add one",
        ),
        (
            b"Station,Oslo\nUnit,C\n\ndate,temp\n",
            "",
            "line 4 is taken as a row, but looks like a header below a title; if it is, use --header-line 4",
        ),
        (
            b"a, C;b, hPa\n1;2\n",
            "",
            "the header is split at ';', but has another delimiter too; --delimiter overrides that",
        ),
        (
            b"a,b\ns,m\n1,2\n",
            "",
            "line 2 has text where later rows have numbers; for units or descriptions under the header, add \
             --skip-rows 1; for the real header, --header-line 2",
        ),
        (
            b"a,b\n1,x\nn/a,y\n",
            "",
            "column \"a\" has both numbers and text; if they are codes, --text keeps them all as text",
        ),
        (
            b"a,b\n\"1,234\",x\n",
            "",
            "column \"a\" has numbers in a notation that is not certain, which stay text; --decimal point or \
             --decimal comma settles it, and --text confirms that they are text",
        ),
        (
            b"a;b\n1.234;x\n",
            "",
            "column \"a\" has numbers such as 1.234, which are read with a decimal point; if that groups \
             thousands, add --decimal comma",
        ),
        (
            b"a;b\n1.5;x\n1,234;y\n",
            "",
            "column \"a\" has numbers such as 1,234, which are read as thousands, since earlier ones had a decimal \
             point; --decimal point confirms that",
        ),
        (
            b"a;b\n1,5;x\n",
            "",
            "column \"a\" has numbers such as 1,5, which are read with a decimal comma; --decimal point overrides \
             that",
        ),
        (
            b"t,v\n45322,1\n",
            "--time-field t",
            "a time is a small number, and is read as seconds after the start of 1970; --time-format unix confirms \
             that, and --time-format excel reads a spreadsheet's days",
        ),
        (
            b"t,v\n2024013112,1\n",
            "--time-field t",
            "the first time could be a date and an hour, and is read as a Unix time; --time-format unix confirms \
             that, and ymd, dmy or mdy reads the date",
        ),
        (
            b"t,v\n2024-01-31,1\n",
            "--time-field t",
            "the times in \"t\" have no offset, and are read as UTC; --time-zone names their zone, or confirms UTC",
        ),
        (
            b"t_utc+2,v\n2024-01-31,1\n",
            "--time-field t_utc+2 --time-zone UTC",
            "the name of the time field \"t_utc+2\" has another offset than --time-zone, which is used",
        ),
        (b"a,b\n1,2\na,b\n", "", "line 3 repeats the header; such lines are skipped"),
    ];
    for (input, flags, expected) in cases {
        let mut reader = open(input, flags).unwrap();
        reader.by_ref().for_each(drop);
        assert_eq!(describe_warning(&reader.take_warnings()[0]), *expected);
    }
}

#[test]
fn some_refusals_have_their_remedy_in_the_message() {
    for (refused, expected) in [
        (PolicyError::NoSuchMeasurement, "that measurement is not on the list, which `sealbus attest list` shows"),
        (PolicyError::OnlyForBrokerMode, "that setting is only for a stream with --mode broker"),
        (
            PolicyError::OnlyForMeshMode,
            "an index, an epoch, routing and capsules are only for a stream with --mode mesh",
        ),
        (PolicyError::RelayInBrokerMode, "a stream in broker mode has no relay; name its broker with --broker"),
        (PolicyError::NoCarrier, "the stream has no carrier; name one with --via"),
        (
            PolicyError::CredentialsForOtherServers,
            "name the credentials for the new servers with --via-credentials, and --via-setup-credentials if it has \
             those; an empty file gives none",
        ),
        (PolicyError::RetentionOnMqtt, "an MQTT broker keeps no history, so the stream needs --retain 0"),
        (
            PolicyError::HistoryUnderPairwise,
            "under pairwise-mac a new reader cannot verify earlier events, so no grant on the stream can have \
             --history; `sealbus grants` shows any that has, and --replace gives it again without",
        ),
        (PolicyError::TooManyServers, "an authority has at most 16 servers; `sealbus store forget` drops an old one"),
        (
            PolicyError::NoSuchServer,
            "only a further server can be forgotten, not the first; `sealbus status` lists their addresses",
        ),
    ] {
        let failure = Failure::from(refused);
        assert_eq!((failure.exit, failure.into_parts()), (Exit::BadInput, (expected.into(), String::new())));
    }
}

#[test]
fn a_stream_with_no_broker_names_the_flag_that_would_give_it_one() {
    let domain = "acme".parse().unwrap();
    let broker = sealbus_model::NodeName::parse_in("b", &domain).unwrap();
    for (platform, ending) in [
        (Platform::Simulated, "is simulated, which the stream's owner has not accepted with --danger-simulated"),
        (Platform::Trusted, "is trusted, which the stream's owner has not accepted with --trust-broker"),
    ] {
        let reason = UnservedReason::NotAccepted(broker.clone(), platform);
        assert_eq!(describe_unserved(&reason), format!("the broker {broker} {ending}"));
    }
    assert_eq!(
        describe_unserved(&UnservedReason::NoBroker(domain)),
        "acme has no attested broker; one must join with an invite of --kind broker, and run"
    );
}
