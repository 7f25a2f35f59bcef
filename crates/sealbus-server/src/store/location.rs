//! Where a domain's PostgreSQL database is, and the key under which all in it is wrapped.

use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use sealbus_crypto::Secret;
use sealbus_net::socket;
use sealbus_proto::wire::carrier::Credentials;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

/// The file in an authority's home that holds its store's location. A copy of it makes another folder the home of a
/// further server.
pub const STORE_KEY: &str = "store.key";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_PORT: u16 = 5432;

/// The URL of a domain's database, and the key that encrypts its values.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoreLocation {
    pub(crate) url: StoreUrl,
    pub(crate) key: Secret,
}

impl Stored for StoreLocation {
    const KIND: [u8; 4] = *b"stor";
}

/// A PostgreSQL URL with its password and TLS settings. It is displayed as its servers and database alone.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StoreUrl {
    /// The URL without the parameters for TLS, which the driver reads differently from libpq.
    text: String,
    password: Option<String>,
    is_tls: bool,
    /// The certificates in `sslrootcert`, as PEM. `None` for the machine's own roots.
    ca: Option<String>,
}

impl StoreUrl {
    /// Adds a password, which is used only if the URL has none of its own.
    #[must_use]
    pub fn or_password(self, password: Option<String>) -> Self {
        Self { password: self.password.or(password), ..self }
    }

    /// Takes over the password of `earlier`, if this has none and both name the same database.
    pub(crate) fn in_place_of(self, earlier: &Self) -> Self {
        let is_same = self.to_string() == earlier.to_string();
        self.or_password(earlier.password.clone().filter(|_| is_same))
    }

    /// The driver's configuration, and its TLS connector unless TLS is off. It may block, to read the machine's root
    /// certificates.
    pub(super) fn prepare(&self) -> io::Result<(Config, Option<MakeRustlsConnect>)> {
        let mut config: Config = self.text.parse().map_err(io::Error::other)?;
        config.ssl_mode(if self.is_tls { SslMode::Require } else { SslMode::Disable });
        config.connect_timeout(CONNECT_TIMEOUT).application_name("sealbus");
        if let (None, Some(password)) = (config.get_password(), &self.password) {
            config.password(password);
        }
        let credentials = Credentials { ca: self.ca.clone(), ..Credentials::default() };
        let tls = self.is_tls.then(|| sealbus_carrier::tls::config(&credentials)).transpose()?;
        Ok((config, tls.map(MakeRustlsConnect::new)))
    }
}

impl FromStr for StoreUrl {
    /// A message that never quotes the URL, which may hold a password.
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        let malformed = || {
            "a store's URL has the form postgres://USER@HOST[:PORT]/DATABASE, with only libpq's parameters".to_owned()
        };
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (tls, rest): (Vec<&str>, Vec<&str>) = query
            .split('&')
            .filter(|pair| !pair.is_empty())
            .partition(|pair| pair.starts_with("sslmode=") || pair.starts_with("sslrootcert="));
        let text = if rest.is_empty() { base.to_owned() } else { format!("{base}?{}", rest.join("&")) };
        let is_url = ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme));
        let config = text.parse::<Config>().ok().filter(|config| is_url && !config.get_hosts().is_empty());
        let config = config.ok_or_else(malformed)?;
        let (servers, password) =
            (servers(&config), config.get_password().map(|bytes| String::from_utf8_lossy(bytes).into()));
        let value = |name| tls.iter().rev().find_map(|pair| pair.strip_prefix(name));
        let read = |path| std::fs::read_to_string(path).map_err(|error| format!("cannot read {path}: {error}"));
        let ca = value("sslrootcert=").filter(|path| *path != "system").map(read).transpose()?;
        let is_local = |server: &String| server.starts_with('/') || socket::is_local_only(server);
        let is_tls = match value("sslmode=") {
            None => ca.is_some() || !servers.iter().all(is_local),
            Some("disable") => false,
            Some("require" | "verify-ca" | "verify-full") => true,
            Some(_) => {
                return Err("sslmode is verify-full, which require and verify-ca also mean here, or disable".into());
            }
        };
        Ok(Self { text, password, is_tls, ca })
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config: Config = self.text.parse().unwrap_or_default();
        write!(f, "postgres://{}/{}", servers(&config).join(","), config.get_dbname().unwrap_or_default())
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn servers(config: &Config) -> Vec<String> {
    let ports = config.get_ports();
    let server =
        |(place, host): (usize, &Host)| match (host, ports.get(place).or(ports.first()).unwrap_or(&DEFAULT_PORT)) {
            (Host::Tcp(name), port) if name.contains(':') => format!("[{name}]:{port}"),
            (Host::Tcp(name), port) => format!("{name}:{port}"),
            (Host::Unix(folder), _) => folder.display().to_string(),
        };
    config.get_hosts().iter().enumerate().map(server).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_never_shows_its_password_and_has_tls_unless_it_is_local() {
        let read = |text: &str| text.parse::<StoreUrl>().map(|url| (url.to_string(), url.is_tls));
        assert_eq!(read("postgres://u:secret@a,b:1/d?password=secret"), Ok(("postgres://a:5432,b:1/d".into(), true)));
        assert_eq!(read("postgresql://u@[::1]/d"), Ok(("postgres://[::1]:5432/d".into(), false)));
        assert!(
            read("postgres://localhost/d?sslmode=require").unwrap().1
                && !read("postgres://a/d?sslmode=disable").unwrap().1
        );
        for bad in
            ["mysql://u:secret@a/d", "postgres://u:secret@a:x/d", "postgres://u:secret@a/d?sslmode=prefer", "host=a"]
        {
            assert!(!read(bad).unwrap_err().contains("secret"), "{bad}");
        }
    }
}
