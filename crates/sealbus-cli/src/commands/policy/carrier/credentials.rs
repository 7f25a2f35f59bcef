//! Reading the files of `--via-credentials` and `--via-setup-credentials`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sealbus_proto::wire::carrier::Credentials;
use serde::{Deserialize, Serialize};

use crate::failure::{Exit, Failure};

/// The limit on each file of credentials, since every member's snapshot holds them.
const MAX_FILE_BYTES: u64 = 32 << 10;
const FORM: &str = "it is a NATS .creds file, an nkey seed, or lines like user = \"NAME\", for any of user, \
                    password, token, nats_creds, nkey, ca, certificate and key";

/// The credentials in each file that a command names, or why they cannot be read. That is reported where they are used.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CredentialFiles(BTreeMap<OsString, Result<Credentials, Failure>>);

impl CredentialFiles {
    /// Reads the files, each once.
    pub(crate) fn read(paths: impl Iterator<Item = impl AsRef<Path>>) -> Self {
        let mut files = BTreeMap::new();
        for path in paths {
            files.entry(path.as_ref().into()).or_insert_with(|| read_credentials(path.as_ref()));
        }
        Self(files)
    }

    pub(super) fn get(&self, path: &Path) -> Result<Credentials, Failure> {
        let unread = || Failure::new(Exit::BadInput, format!("the request lacks {}", path.display()));
        self.0.get(path.as_os_str()).ok_or_else(unread)?.clone()
    }
}

/// Credentials as TOML. Its paths are relative to the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CredentialsFile {
    #[serde(alias = "username")]
    user: Option<String>,
    password: Option<String>,
    token: Option<String>,
    nats_creds: Option<PathBuf>,
    nkey: Option<PathBuf>,
    ca: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

/// Reads credentials. No error quotes the file, since it holds secrets.
fn read_credentials(path: &Path) -> Result<Credentials, Failure> {
    let text = read(path)?;
    if text.contains("BEGIN NATS USER JWT") {
        return Ok(Credentials { nats_creds: Some(text), ..Credentials::default() });
    }
    if let Some(seed) = seed_in(&text) {
        return Ok(Credentials { nkey: Some(seed), ..Credentials::default() });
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
        nkey: beside(file.nkey)?
            .map(|text| {
                seed_in(&text).ok_or_else(|| bad("its nkey file holds no user's seed, which begins with SU".into()))
            })
            .transpose()?,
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

/// The line of `text` that is the seed of a NATS user's key, if one is.
fn seed_in(text: &str) -> Option<String> {
    let is_seed = |line: &&str| {
        line.starts_with("SU") && line.len() == 58 && line.bytes().all(|byte| byte.is_ascii_alphanumeric())
    };
    text.lines().map(str::trim).find(is_seed).map(String::from)
}

fn read(path: &Path) -> Result<String, Failure> {
    let mut text = String::new();
    let outcome = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    match outcome {
        Ok(length) if length as u64 > MAX_FILE_BYTES => Err(io::Error::other("it is larger than 32KiB")),
        outcome => outcome,
    }
    .map(|_| sealbus_formats::bom::trim(&text).into())
    .map_err(|error| Failure::new(Exit::BadInput, format!("cannot read {}: {error}", path.display())))
}
