//! Reading a policy file. Each table goes through the parser of the command whose flags it has.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Args, Command};
use sealbus_authority::{GrantRequest, State, StreamOptions};
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{Domain, StreamName, parse_duration};
use serde::{Deserialize, Serialize};
use toml::{Spanned, Table, Value};

use super::write::VERSION;
use crate::args;
use crate::commands::policy::carrier::CredentialFiles;
use crate::commands::policy::grants::request_of;
use crate::commands::policy::stream::options_of;
use crate::failure::{Exit, Failure};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// Flags that say how a command acts, and not what the policy is.
const NOT_POLICY: [&str; 3] = ["help", "json", "replace"];
/// The keys of a stream whose values are the paths of credentials.
const FILE_KEYS: [&str; 2] = ["via-credentials", "via-setup-credentials"];

/// The text of a policy file, with the credentials that it names.
#[derive(Serialize, Deserialize)]
pub(crate) struct PolicyFile {
    text: String,
    credentials: CredentialFiles,
}

/// The part of a policy file that can name other files.
#[derive(Default, Deserialize)]
struct StreamTables {
    streams: BTreeMap<String, Table>,
}

/// A policy file as TOML, before its tables are read as flags.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyDocument {
    version: i64,
    /// The domain that the file is for. It is required, so that neither an empty file nor another domain's can revoke
    /// every grant.
    domain: Domain,
    #[serde(default)]
    streams: BTreeMap<String, Table>,
    #[serde(default)]
    grants: Vec<Spanned<Table>>,
}

/// A stream as a policy file declares it.
pub(super) struct DeclaredStream {
    pub(super) name: StreamName,
    /// The keys that its table has.
    pub(super) given: Vec<String>,
    pub(super) options: StreamOptions,
    pub(super) dangers: args::CarrierDangers,
    /// The seed of the stream's id, should it be new.
    pub(super) seed: [u8; 16],
}

/// The streams and the grants that a policy file declares.
pub(super) struct DeclaredPolicy {
    pub(super) streams: Vec<DeclaredStream>,
    pub(super) grants: Vec<GrantRequest>,
}

/// Reads a policy file, or standard input, and the credentials that it names.
pub(crate) fn read_file(path: &Path) -> Result<PolicyFile, Failure> {
    let text = text_of(path).map_err(|error| Failure::new(Exit::BadInput, error).at(path.display()))?;
    // A file that does not parse names none, and `policy` says what is wrong with it.
    let streams = toml::from_str::<StreamTables>(&text).unwrap_or_default().streams;
    let values = streams.values().flat_map(|table| FILE_KEYS.iter().filter_map(|key| table.get(*key)));
    let paths = values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    Ok(PolicyFile { credentials: CredentialFiles::read(paths.map(flag_value)), text })
}

/// Parses the file, whose `path` is only for messages.
pub(super) fn policy(path: &Path, file: &PolicyFile, state: &State) -> Result<DeclaredPolicy, Failure> {
    let PolicyFile { text, credentials } = file;
    let bad = |cause: String| Failure::new(Exit::BadInput, cause.trim_end()).at(path.display());
    let not_a_policy = |error: toml::de::Error| bad(error.to_string()).help("`sealbus export` prints such a file");
    let document = toml::from_str::<PolicyDocument>(text);
    // A file of another version is told so, whatever else this release makes of it.
    let version = match &document {
        Ok(document) => Some(document.version),
        Err(_) => text.parse::<Table>().map_err(not_a_policy)?.get("version").and_then(Value::as_integer),
    };
    if let Some(version) = version.filter(|version| *version != VERSION) {
        return Err(bad(format!("it has version {version}, and this release of Sealbus reads {VERSION}")));
    }
    let document = document.map_err(not_a_policy)?;
    if document.domain != *state.domain() {
        return Err(bad(format!("it is for the domain {}, and this is {}", document.domain, state.domain())));
    }
    let (mut stream_parser, mut grant_parser) = (parser::<args::Stream>(), parser::<args::Grant>());
    let stream = |(name, table): (String, Table)| {
        let parsed = || {
            let given = table.keys().cloned().collect();
            let flags: args::Stream = parse(&mut stream_parser, table, vec![name.clone()])?;
            Ok(DeclaredStream {
                name: StreamName::parse_in(&name, state.domain())?,
                given,
                dangers: flags.carrier_flags.dangers,
                options: options_of(flags, state.domain(), credentials)?.or_defaults(),
                seed: SystemEntropy.id(),
            })
        };
        parsed().map_err(|failure: Failure| failure.at(format!("{}: the stream {name}", path.display())))
    };
    let grant = |table: Spanned<Table>| {
        let start = table.span().start;
        let line = || 1 + text.bytes().take(start).filter(|byte| *byte == b'\n').count();
        grant(&mut grant_parser, table.into_inner(), state)
            .map_err(|failure| failure.at(format!("{}: the grant at line {}", path.display(), line())))
    };
    Ok(DeclaredPolicy {
        streams: document.streams.into_iter().map(stream).collect::<Result<_, _>>()?,
        grants: document.grants.into_iter().map(grant).collect::<Result<_, _>>()?,
    })
}

fn text_of(path: &Path) -> io::Result<String> {
    let (file, mut text): (Box<dyn Read>, _) =
        (if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) }, String::new());
    match file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)? as u64 {
        0..=MAX_FILE_BYTES => Ok(sealbus_formats::bom::trim(&text).into()),
        _ => Err(io::Error::other("it is larger than 16MiB")),
    }
}

fn grant(parser: &mut Command, mut table: Table, state: &State) -> Result<GrantRequest, Failure> {
    if table.get("until").is_some_and(|until| until.is_array() || parse_duration(&flag_value(until)).is_ok()) {
        return Err(Failure::new(
            Exit::BadInput,
            "`until` must be a time, since a duration would end later at each apply",
        ));
    }
    let take = |key: &str| {
        table
            .remove(key)
            .map(|value| flag_value(&value))
            .ok_or_else(|| Failure::new(Exit::BadInput, format!("it has no `{key}`")))
    };
    let positional = ["who", "action", "stream"].into_iter().map(take).collect::<Result<_, _>>()?;
    request_of(&parse(parser, table, positional)?, state)
}

/// The parser of the command whose arguments are `T`. It is slow to build, so one serves all the tables of a kind.
fn parser<T: Args>() -> Command {
    T::augment_args(Command::new("").no_binary_name(true))
}

/// Reads a table as the flags of the command whose arguments are `T`.
fn parse<T: Args>(parser: &mut Command, table: Table, positional: Vec<String>) -> Result<T, Failure> {
    let matches = match_table(parser, table, positional)?;
    T::from_arg_matches(&matches).map_err(|error| Failure::new(Exit::BadInput, describe(&error)))
}

fn match_table(command: &mut Command, table: Table, positional: Vec<String>) -> Result<ArgMatches, Failure> {
    let mut words = Vec::new();
    for (key, value) in &table {
        let flag =
            command.get_arguments().find(|flag| flag.get_long() == Some(key) && !NOT_POLICY.contains(&key.as_str()));
        let flag = flag.ok_or_else(|| {
            let known: Vec<&str> = command
                .get_arguments()
                .filter_map(|flag| flag.get_long())
                .filter(|key| !NOT_POLICY.contains(key))
                .collect();
            Failure::new(Exit::BadInput, format!("there is no key `{key}`"))
                .help(format!("the keys are {}", known.join(", ")))
        })?;
        match value {
            Value::Boolean(is_set) if !flag.get_action().takes_values() => {
                words.extend(is_set.then(|| format!("--{key}")))
            }
            Value::Array(all) if ["fields", "stack"].contains(&key.as_str()) => {
                words.push(format!("--{key}={}", all.iter().map(flag_value).collect::<Vec<_>>().join(",")));
            }
            // An empty list is passed on as an empty value, since leaving the flag out would lift the limit.
            Value::Array(all) if all.is_empty() && !matches!(flag.get_action(), clap::ArgAction::Append) => {
                words.push(format!("--{key}="))
            }
            Value::Array(all) => words.extend(all.iter().map(|one| format!("--{key}={}", flag_value(one)))),
            one => words.push(format!("--{key}={}", flag_value(one))),
        }
    }
    let matches = command.try_get_matches_from_mut(words.into_iter().chain(["--".into()]).chain(positional));
    matches.map_err(|error| Failure::new(Exit::BadInput, describe(&error)))
}

fn flag_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Words clap's error in terms of a file's keys, and not of a command line's flags.
fn describe(error: &clap::Error) -> String {
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let flag = context(ContextKind::InvalidArg);
    let key = flag.trim_start_matches(['-', '<']).split([' ', '[', '>']).next().unwrap_or_default().to_lowercase();
    match (error.source(), error.kind()) {
        (Some(cause), _) => format!("`{key}`: {cause}"),
        (None, ErrorKind::InvalidValue) => format!("`{key}` must be one of {}", context(ContextKind::ValidValue)),
        (None, ErrorKind::ArgumentConflict) => format!("`{key}` takes one value"),
        (None, _) => format!("`{key}` must be true or false"),
    }
}
