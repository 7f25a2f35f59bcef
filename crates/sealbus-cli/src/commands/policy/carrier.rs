//! The part of `stream add` and `stream set` that is about a carrier.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sealbus_authority::{CarrierOptions, Stream, StreamOptions};
use sealbus_carrier::CarrierSession;
use sealbus_net::socket;
use sealbus_proto::wire::carrier::{
    CarrierAccess, Credentials, MAX_MESSAGE_BYTES, MIN_MESSAGE_BYTES, Protocol, UrlError,
};
use serde::Deserialize;

use crate::args::CarrierFlags;
use crate::failure::{Exit, Failure};
use crate::values::describe_size;

/// The limit on each file of credentials, since every member's snapshot holds them.
const MAX_FILE_BYTES: u64 = 32 << 10;
const FORM: &str = "it is a NATS .creds file, or lines like user = \"NAME\", for any of user, password, token, nats_creds, \
                    ca, certificate and key";

/// The TOML form of `--via-credentials`. Its paths are relative to the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CredentialsFile {
    #[serde(alias = "username")]
    user: Option<String>,
    password: Option<String>,
    token: Option<String>,
    nats_creds: Option<PathBuf>,
    ca: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

pub(super) fn options(flags: CarrierFlags) -> Result<CarrierOptions, Failure> {
    let url = flags.via.map(|url| url.parse()).transpose().map_err(|error| match error {
        UrlError::HasSecret => {
            Failure::new(Exit::BadInput, error).help("put them in a file, and name it with --via-credentials")
        }
        _ => Failure::new(Exit::Unreachable, error),
    })?;
    Ok(CarrierOptions {
        url,
        credentials: flags.via_credentials.as_deref().map(read_credentials).transpose()?,
        replicas: flags.replicas,
        max_message_bytes: flags.via_limit.map(|bytes| bytes.try_into().unwrap_or(u32::MAX)),
        cluster: None,
    })
}

/// Makes the carrier ready for the stream that `rehearse` gives, and puts what it learns of the carrier into `options`.
/// This comes before the commit, so no stream is added or changed that its carrier would not take.
pub(super) async fn prepare(
    options: &mut StreamOptions,
    rehearse: impl Fn(&StreamOptions) -> Result<Stream, Failure>,
) -> Result<(), Failure> {
    let is_touched =
        options.carrier != CarrierOptions::default() || options.retain.is_some() || options.retain_bytes.is_some();
    let Some(via) = is_touched.then(|| rehearse(options)).transpose()?.and_then(|stream| stream.via()) else {
        return Ok(());
    };
    let unusable = |error: io::Error| {
        Failure::new(Exit::Unreachable, format!("cannot use the carrier {}: {error}", via.carrier.url))
            .note("the stream was not added or changed")
            .help(remedy(&error.to_string()))
    };
    let survey = sealbus_carrier::survey(&via).await.map_err(unusable)?;
    let stated = survey.max_message_bytes.map(|bytes| bytes.min(MAX_MESSAGE_BYTES));
    if let Some(small) = stated.filter(|bytes| *bytes < MIN_MESSAGE_BYTES) {
        return Err(unusable(io::Error::other(format!(
            "it limits a message to {small} bytes, and at least 64KiB are needed"
        ))));
    }
    let asked =
        options.carrier.max_message_bytes.or(options.carrier.url.is_none().then_some(via.carrier.max_message_bytes));
    options.carrier.max_message_bytes = asked.into_iter().chain(stated).min();
    options.carrier.cluster = Some(survey.cluster);

    let stream = rehearse(options)?;
    let Some(settled) = stream.via() else { return Ok(()) };
    let limit = settled.carrier.max_message_bytes;
    let carrier_session = CarrierSession::new(stream.id, settled.into(), Arc::default());
    sealbus_carrier::provision(&carrier_session, &stream.settings.retention).await.map_err(unusable)?;
    if via.carrier.url.protocol == Protocol::Mqtt {
        sealbus_carrier::check_limit(&carrier_session).await.map_err(|error| {
            let cause =
                format!("{} did not pass on a message of {}: {error}", via.carrier.url, describe_size(limit.into()));
            Failure::new(Exit::Unreachable, cause).help("give its limit with --via-limit")
        })?;
    }
    warn_if_exposed(&via);
    Ok(())
}

/// Deletes a stream's log from its carrier, if it has one there.
pub(super) async fn delete_log(stream: &Stream) -> Result<(), Failure> {
    let Some(via) = stream.via() else { return Ok(()) };
    let url = via.carrier.url.clone();
    let deleted = sealbus_carrier::delete_log(&CarrierSession::new(stream.id, via.into(), Arc::default())).await;
    deleted.map_err(|error| {
        Failure::new(Exit::Unreachable, format!("cannot delete the stream's log from {url}: {error}"))
            .note("the stream was not removed")
            .help("if that server is gone for good, first name one that runs: stream set NAME --via URL --discard")
    })
}

/// The remedy for a carrier's error. It goes by the words, since the libraries pass most causes on only as text.
fn remedy(cause: &str) -> &'static str {
    let remedies = [
        ("insufficient storage", "JetStream reserves the whole --retain-size, so name a smaller one"),
        ("max bytes", "the account allows only streams with a limit, so give --retain-size"),
        ("replicas", "--replicas can be at most the number of servers in the cluster"),
        ("no suitable peers", "the cluster needs --replicas servers, each with room for --retain-size"),
        ("UnknownIssuer", "name its certificate authority in the --via-credentials file, as ca = \"FILE\""),
        ("iolation", "the account needs the permissions that docs/carriers.md lists"),
    ];
    remedies.into_iter().find(|(words, _)| cause.contains(words)).map_or(
        "check the server, --via and --via-credentials; tls://, mqtts://, a ca and a certificate each turn TLS on",
        |(_, remedy)| remedy,
    )
}

fn warn_if_exposed(CarrierAccess { carrier, credentials, .. }: &CarrierAccess) {
    let is_clear = !carrier.url.is_tls && !credentials.calls_for_tls();
    let is_local = carrier.url.servers.iter().all(|server| socket::is_local_only(server));
    if is_clear && !is_local && (credentials.password.is_some() || credentials.token.is_some()) {
        say!(
            "warning: without TLS the carrier's password or token crosses the network in the clear; events stay sealed"
        );
    }
}

/// Reads `--via-credentials`. No error quotes the file, since it holds secrets.
fn read_credentials(path: &Path) -> Result<Credentials, Failure> {
    let text = read(path)?;
    if text.contains("BEGIN NATS USER JWT") {
        return Ok(Credentials { nats_creds: Some(text), ..Credentials::default() });
    }
    let bad = |problem: String| Failure::new(Exit::BadInput, problem).at(path.display()).help(FORM);
    let file: CredentialsFile = toml::from_str(&text).map_err(|error| {
        let line =
            error.span().and_then(|span| text.get(..span.start)).map_or(1, |before| before.matches('\n').count() + 1);
        bad(format!("line {line} has an unknown name, or is not TOML"))
    })?;
    let beside = |name: Option<PathBuf>| name.map(|name| read(&path.with_file_name("").join(name))).transpose();
    let credentials = Credentials {
        user: file.user,
        password: file.password,
        token: file.token,
        nats_creds: beside(file.nats_creds)?,
        ca: beside(file.ca)?,
        certificate: beside(file.certificate)?,
        key: beside(file.key)?,
    };
    if credentials.password.is_some() && credentials.user.is_none() {
        return Err(bad("a password needs a user".into()));
    }
    if credentials.calls_for_tls() || credentials.key.is_some() {
        sealbus_carrier::tls::config(&credentials).map_err(|error| bad(error.to_string()))?;
    }
    Ok(credentials)
}

fn read(path: &Path) -> Result<String, Failure> {
    let mut text = String::new();
    let outcome = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    match outcome {
        Ok(length) if length as u64 > MAX_FILE_BYTES => Err(io::Error::other("it is larger than 32KiB")),
        outcome => outcome,
    }
    .map(|_| text)
    .map_err(|error| Failure::new(Exit::BadInput, format!("cannot read {}: {error}", path.display())))
}
