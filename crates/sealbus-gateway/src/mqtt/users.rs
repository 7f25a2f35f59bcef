//! The users file: who may connect, and what each one may publish and read.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use aws_lc_rs::pbkdf2::{self, PBKDF2_HMAC_SHA256};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use sealbus_crypto::{Digest, Entropy, SystemEntropy, digest};
use sealbus_model::{Event, Filter, ParsedEvent, Scope, TopicFilter, View};
use sealbus_net::files;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::error::GatewayError;

const VERSION: u32 = 1;
const SCHEME: &str = "pbkdf2-sha256";
/// The rounds of PBKDF2 for a password that a person chose, as OWASP recommends.
const ROUNDS_IF_CHOSEN: u32 = 600_000;
/// The rounds for a generated password. Its 128 random bits need no stretching, and few rounds let a fleet reconnect at
/// once.
const ROUNDS_IF_GENERATED: u32 = 1000;
const MAX_ROUNDS: u32 = 10_000_000;
const DEFAULT_MAX_SESSIONS: usize = 256;

/// The users of a gateway, by name.
#[derive(Default)]
pub(crate) struct Users(HashMap<String, Arc<User>>);

/// An MQTT user, with its login and topics. The default is the anonymous user of a gateway that has no users file.
#[derive(PartialEq)]
pub(crate) struct User {
    /// Empty for the anonymous user.
    pub(super) name: String,
    password: Option<PasswordHash>,
    /// Whether it must show a certificate with its name.
    needs_certificate: bool,
    /// What its messages must match, as under a grant to publish. `None` for anything.
    allowed: Option<View>,
    /// The topics that it may publish on, or `None` for all. `subscribe` is likewise.
    publish: Option<Vec<TopicFilter>>,
    subscribe: Option<Vec<TopicFilter>>,
    pub(super) max_sessions: usize,
}

/// What a client shows of who it is.
#[derive(Default)]
pub(super) struct Login {
    pub(super) name: Option<String>,
    pub(super) password: Vec<u8>,
    /// The common name in its certificate, which has been verified.
    pub(super) certified_name: Option<String>,
    /// Whether it is a web page of another site. A browser connects for any page, and with its user's certificate, so
    /// such a client must have a password.
    pub(super) is_cross_site: bool,
}

/// A password's PBKDF2 hash, with its salt and number of rounds.
#[derive(PartialEq)]
struct PasswordHash {
    rounds: NonZeroU32,
    salt: Vec<u8>,
    digest: [u8; 32],
}

/// The users file, as TOML has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UsersFile {
    version: u32,
    #[serde(default)]
    users: BTreeMap<String, UserEntry<Spanned<String>>>,
}

/// One user's section of the users file. When it is read, `Password` keeps its place in the text, so that it can be
/// replaced.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "struct Entry")]
struct UserEntry<Password> {
    password: Option<Password>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    certificate: bool,
    #[serde(default)]
    publish: Vec<TopicFilter>,
    #[serde(rename = "where")]
    filter: Option<String>,
    #[serde(default)]
    subscribe: Vec<TopicFilter>,
    max_sessions: Option<usize>,
}

impl Users {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let user = |(name, entry): (String, UserEntry<Spanned<String>>)| {
            if name.is_empty() || (entry.password.is_none() && !entry.certificate) {
                return Err(format!("{name:?} needs a name, and a password or certificate = true"));
            }
            let not_a_hash = || format!("the password of {name:?} is not a hash that `sealbus gateway user` made");
            let password = entry.password.map(|text| PasswordHash::parse(text.get_ref()).ok_or_else(not_a_hash));
            // The parser's error would put part of the filter into the log.
            let not_a_filter =
                |_| format!("the `where` of {name:?} is not a filter; `sealbus preview --where` says why");
            let filter = entry.filter.map(|text| text.parse::<Filter>().map_err(not_a_filter)).transpose()?;
            let user = User {
                name: name.clone(),
                password: password.transpose()?,
                needs_certificate: entry.certificate,
                allowed: filter.map(|filter| View::new([Scope { filter: Some(filter), ..Scope::default() }])),
                publish: Some(entry.publish),
                subscribe: Some(entry.subscribe),
                max_sessions: entry.max_sessions.unwrap_or(DEFAULT_MAX_SESSIONS),
            };
            Ok((name, Arc::new(user)))
        };
        UsersFile::parse(text)?.users.into_iter().map(user).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn get(&self, name: &str) -> Option<&Arc<User>> {
        self.0.get(name)
    }

    /// The user that the client has shown itself to be. Hashing may take a good part of a second.
    pub(super) fn authenticate(&self, login: &Login) -> Option<Arc<User>> {
        let certified = login.certified_name.as_deref().and_then(|name| self.get(name));
        let user = certified
            .filter(|user| user.needs_certificate)
            .or_else(|| login.name.as_deref().and_then(|name| self.get(name)).filter(|user| !user.needs_certificate));
        if let Some(user) = user.filter(|user| user.password.is_none()) {
            return (!login.is_cross_site).then(|| user.clone());
        }
        // An unknown name is hashed against some other user's entry, so that it costs what a known one does.
        let tried = user.into_iter().chain(self.0.values()).find_map(|user| user.password.as_ref())?;
        let is_right =
            pbkdf2::verify(PBKDF2_HMAC_SHA256, tried.rounds, &tried.salt, &login.password, &tried.digest).is_ok();
        user.filter(|_| is_right).cloned()
    }
}

impl User {
    /// Fails with the cause, unless the user may publish the event.
    pub(super) fn check_publish(&self, event: &Event) -> Result<(), &'static str> {
        let topic = event.topic().unwrap_or_default();
        if !self.publish.as_ref().is_none_or(|all| all.iter().any(|filter| filter.matches(topic))) {
            return Err("the users file does not give it that topic");
        }
        match self.allowed.as_ref().is_none_or(|allowed| allowed.admits(&ParsedEvent::new(event))) {
            true => Ok(()),
            false => Err("it does not match the user's `where` in the users file"),
        }
    }

    pub(super) fn may_read(&self, topic: &str) -> bool {
        self.subscribe.as_ref().is_none_or(|all| all.iter().any(|filter| filter.matches(topic)))
    }

    /// Whether the user may read any topic that `wanted` matches.
    pub(super) fn may_read_some(&self, wanted: &TopicFilter) -> bool {
        self.subscribe.as_ref().is_none_or(|all| all.iter().any(|filter| filter.overlaps(wanted)))
    }

    /// A value that changes with the way in which the user logs in, and is of no use in guessing its password. `None`
    /// for the anonymous user.
    pub(super) fn login_fingerprint(&self) -> Option<Digest> {
        let password =
            self.password.as_ref().map(|hash| digest(&[b"sealbus/v1/mqtt-password", &hash.salt, &hash.digest]));
        match self.needs_certificate {
            true => Some(digest(&[b"sealbus/v1/mqtt-certificate", password.as_ref().map_or(&[], |hash| &hash.0)])),
            false => password,
        }
    }

    pub(super) fn has_login_of(&self, other: &Self) -> bool {
        (&self.password, self.needs_certificate) == (&other.password, other.needs_certificate)
    }
}

impl Default for User {
    fn default() -> Self {
        let (name, password, needs_certificate, allowed, publish, subscribe) = Default::default();
        Self { name, password, needs_certificate, allowed, publish, subscribe, max_sessions: usize::MAX }
    }
}

impl UsersFile {
    fn parse(text: &str) -> Result<Self, String> {
        // The parser's own report quotes the line, which may hold a password.
        let file: Self = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", 1 + before.matches('\n').count(), error.message())
        })?;
        match file.version {
            VERSION => Ok(file),
            other => Err(format!("it has version {other}, and this release of Sealbus reads version {VERSION}")),
        }
    }
}

impl PasswordHash {
    fn parse(text: &str) -> Option<Self> {
        let [SCHEME, rounds, salt, digest] = text.split('$').collect::<Vec<_>>()[..] else { return None };
        Some(Self {
            rounds: rounds.parse().ok().filter(|rounds: &NonZeroU32| rounds.get() <= MAX_ROUNDS)?,
            salt: BASE64.decode(salt).ok()?,
            digest: BASE64.decode(digest).ok()?.try_into().ok()?,
        })
    }

    /// Hashes a password with a fresh salt, in the form that the file holds.
    fn text_for(password: &str, rounds: u32) -> String {
        let (salt, mut digest) = (SystemEntropy.id(), [0; 32]);
        let count = NonZeroU32::new(rounds).expect("both counts are positive");
        pbkdf2::derive(PBKDF2_HMAC_SHA256, count, &salt, password.as_bytes(), &mut digest);
        format!("{SCHEME}${rounds}${}${}", BASE64.encode(salt), BASE64.encode(digest))
    }
}

/// A user to add to the users file, or whose password is to be replaced.
pub struct NewUser<'a> {
    pub name: &'a str,
    /// The chosen password. With `None`, one is generated unless the user has a certificate.
    pub password: Option<&'a str>,
    pub has_certificate: bool,
    /// The filter that its messages must match.
    pub filter: Option<&'a str>,
    pub publish: &'a [TopicFilter],
    pub subscribe: &'a [TopicFilter],
}

/// Adds a user, or with no topics replaces the password of one. The rest of the file stays as it is. Returns the
/// password, if one was generated.
pub fn save_user(path: &Path, user: &NewUser<'_>) -> Result<Option<String>, GatewayError> {
    let bad = |cause: String| GatewayError::BadFile { path: path.into(), cause };
    let mut lock_path = path.as_os_str().to_owned();
    lock_path.push(".lock");
    let _lock = files::Lock::wait_for(lock_path.as_ref()).map_err(|error| bad(error.to_string()))?;
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(bad(error.to_string())),
        read => read.ok().filter(|text| !text.trim().is_empty()).unwrap_or_else(|| format!("version = {VERSION}\n")),
    };
    let generate = || SystemEntropy.id().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let password = (user.password.is_none() && !user.has_certificate).then(generate);
    let hash = match user.password {
        Some(chosen) => Some(PasswordHash::text_for(chosen, ROUNDS_IF_CHOSEN)),
        None => password.as_deref().map(|generated| PasswordHash::text_for(generated, ROUNDS_IF_GENERATED)),
    };
    let changed = with_user(text, user, hash).map_err(bad)?;
    Users::parse(&changed).map_err(bad)?;
    files::replace(path, changed.as_bytes()).map_err(|error| bad(error.to_string()))?;
    Ok(password)
}

fn with_user(mut text: String, user: &NewUser<'_>, hash: Option<String>) -> Result<String, String> {
    let (name, has_topics) = (user.name, !user.publish.is_empty() || !user.subscribe.is_empty());
    match UsersFile::parse(&text)?.users.get(name) {
        Some(_) if has_topics || user.has_certificate || user.filter.is_some() => {
            return Err(format!(
                "{name} is already in it; edit its entry there, or give only its name to replace its password"
            ));
        }
        Some(entry) => {
            let (old, new) =
                entry.password.as_ref().zip(hash).ok_or_else(|| format!("{name} has no password to replace"))?;
            text.replace_range(old.span(), &format!("\"{new}\""));
        }
        None if user.publish.is_empty() && user.filter.is_some() => {
            return Err("--where limits what a user publishes, so it needs --publish".into());
        }
        None if !has_topics => return Err(format!("{name} is new, so it needs --publish or --subscribe")),
        None => {
            let (publish, subscribe) = (user.publish.to_vec(), user.subscribe.to_vec());
            let (certificate, filter) = (user.has_certificate, user.filter.map(String::from));
            let entry = UserEntry { password: hash, certificate, publish, filter, subscribe, max_sessions: None };
            let section = toml::to_string(&BTreeMap::from([("users", BTreeMap::from([(name, entry)]))]));
            text = format!("{}\n\n{}", text.trim_end(), section.map_err(|error| error.to_string())?);
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_password_leaves_the_rest_of_the_file_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (path, topics) = (folder.path().join("users.toml"), ["plant/7/#".parse().unwrap()]);
        let save = |name, publish| {
            save_user(
                &path,
                &NewUser { name, password: None, has_certificate: false, filter: None, publish, subscribe: &[] },
            )
            .map(Option::unwrap)
        };
        let login = |name: &str, password: &str| Login {
            name: Some(name.into()),
            password: password.into(),
            ..Login::default()
        };
        let load = || Users::parse(&fs::read_to_string(&path).unwrap()).unwrap();
        let (old, other) = (save("boiler \"7\"", &topics).unwrap(), save("pump", &topics).unwrap());
        fs::write(&path, format!("# Ours\n{}", fs::read_to_string(&path).unwrap())).unwrap();
        assert!(save("pump", &topics).is_err() && save("stranger", &[]).is_err());
        let new = save("boiler \"7\"", &[]).unwrap();

        let user = load().authenticate(&login("boiler \"7\"", &new)).unwrap();
        let may_publish = |topic| user.check_publish(&Event::opaque("").unwrap().with_topic(topic).unwrap()).is_ok();
        assert!(may_publish("plant/7/temp") && !may_publish("plant/8") && !user.may_read("plant/7"));
        assert!(load().authenticate(&login("boiler \"7\"", &old)).is_none());
        assert!(load().authenticate(&login("pump", &other)).is_some());
        assert!([&new, &other].iter().all(|password| load().authenticate(&login("stranger", password)).is_none()));
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.starts_with("# Ours") && !text.contains(&new));
    }

    #[test]
    fn a_bad_file_is_refused_without_being_quoted() {
        for (text, cause) in [
            ("version = 2", "version 2"),
            ("version = 1\n[users.a]\npassword = \"hunter2\"", "not a hash"),
            ("version = 1\n[users.a]\npassword = hunter2", "line 3"),
            ("version = 1\n[users.a]\npassword = \"hunter2\"\npublsh = []", "publsh"),
            ("version = 1\n[users.a]\npassword = \"hunter2\"\npublish = [\"a#\"]", "whole level"),
            ("version = 1\n[users.a]\npublish = [\"#\"]", "a password or certificate"),
            ("version = 1\n[users.a]\ncertificate = true\nwhere = \"a = hunter2 (\"", "not a filter"),
        ] {
            let error = Users::parse(text).err().unwrap();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
