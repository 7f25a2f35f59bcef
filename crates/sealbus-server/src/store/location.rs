//! Where a domain's PostgreSQL database is, and the key under which all in it is wrapped.

use std::str::FromStr;
use std::{fmt, io};

use sealbus_crypto::Secret;
use sealbus_net::socket;
use sealbus_proto::wire::carrier::Credentials;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::libpq::{Parameters, Server, has_stray_at};
use super::tls;

/// The file in an authority's home that holds its store's location. A copy of it makes another folder the home of a
/// further server.
pub const STORE_KEY: &str = "store.key";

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
    /// The URL. Its parameters for TLS are not read again, since their files may have gone.
    text: String,
    password: Option<String>,
    is_tls: bool,
    /// The certificates in `sslrootcert`, as PEM. `None` for the machine's own roots.
    ca: Option<String>,
    /// Whether `sslmode` is `verify-ca`.
    #[serde(default)]
    takes_any_name: bool,
    /// The contents of `sslcert` and `sslkey`.
    #[serde(default)]
    certificate: Option<String>,
    #[serde(default)]
    key: Option<String>,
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

    /// Whether this sends a password beyond this machine without TLS, where `earlier` did not send it there.
    pub(crate) fn newly_exposes_password(&self, earlier: Option<&Self>) -> bool {
        let is_same = |earlier: &Self| (earlier.to_string(), &earlier.password) == (self.to_string(), &self.password);
        self.exposes_password() && !earlier.is_some_and(|earlier| earlier.exposes_password() && is_same(earlier))
    }

    fn exposes_password(&self) -> bool {
        self.password.is_some() && !self.is_tls && !self.parameters().servers().is_ok_and(|servers| are_local(&servers))
    }

    /// The servers, and a connector for those that use TLS. It may block, to read the machine's root certificates.
    pub(super) fn prepare(&self) -> io::Result<(Vec<Server>, Option<MakeRustlsConnect>)> {
        let mut servers = self.parameters().servers().map_err(io::Error::other)?;
        for Server { name, config, .. } in &mut servers {
            config.ssl_mode(if self.is_tls && !name.starts_with('/') { SslMode::Require } else { SslMode::Disable });
            self.password.iter().for_each(|password| _ = config.password(password));
        }
        let (ca, certificate, key) = (self.ca.clone(), self.certificate.clone(), self.key.clone());
        let credentials = Credentials { ca, certificate, key, ..Credentials::default() };
        let tls = self.is_tls.then(|| tls::config(&credentials, self.takes_any_name)).transpose()?;
        Ok((servers, tls.map(MakeRustlsConnect::new)))
    }

    fn parameters(&self) -> Parameters {
        Parameters::parse(&self.text).unwrap_or_default()
    }
}

impl FromStr for StoreUrl {
    /// A message that never quotes the URL, which may hold a password.
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        if has_stray_at(url) {
            return Err("in a store's URL, write an `@` in a name or a password as %40".into());
        }
        let parameters = Parameters::parse(url)?;
        let read = |name| {
            let path = parameters.get(name).filter(|path| (name, *path) != ("sslrootcert", "system"));
            path.map(|path| std::fs::read_to_string(path).map_err(|error| format!("cannot read {path}: {error}")))
                .transpose()
        };
        let (servers, ca, certificate) = (parameters.servers()?, read("sslrootcert")?, read("sslcert")?);
        let is_tls = match parameters.get("sslmode") {
            None => parameters.get("sslrootcert").is_some() || certificate.is_some() || !are_local(&servers),
            Some("disable") => false,
            Some("require" | "verify-ca" | "verify-full") => true,
            Some(_) => return Err("sslmode is verify-full, which require also means here, verify-ca or disable".into()),
        };
        // Anyone can get a certificate for some name under the machine's roots.
        let takes_any_name = parameters.get("sslmode") == Some("verify-ca") && ca.is_some();
        let password = parameters.get("password").map(String::from);
        Ok(Self { text: url.into(), password, is_tls, ca, takes_any_name, certificate, key: read("sslkey")? })
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters = self.parameters();
        let servers: Vec<String> = parameters.servers().into_iter().flatten().map(|server| server.name).collect();
        write!(f, "postgres://{}/{}", servers.join(","), parameters.get("dbname").unwrap_or_default())
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn are_local(servers: &[Server]) -> bool {
    servers.iter().all(|server| server.address.starts_with('/') || socket::is_local_only(&server.address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_never_shows_its_password_and_has_tls_unless_it_is_local() {
        let read = |text: &str| text.parse::<StoreUrl>().map(|url| (url.to_string(), url.is_tls));
        assert_eq!(read("postgres://u:secret@a,b:1/d?password=secret"), Ok(("postgres://a:5432,b:1/d".into(), true)));
        assert_eq!(read("postgresql://u@[::1]/d"), Ok(("postgres://[::1]:5432/d".into(), false)));
        assert_eq!(read("postgres:///d%20e?host=a,b&port=1,2&user=u@v"), Ok(("postgres://a:1,b:2/d e".into(), true)));
        assert_eq!(read("postgres://%2Frun%2Fpg/d"), Ok(("postgres:///run/pg/d".into(), false)));
        assert_eq!(read("postgres://u:se/c?r=et@a/d"), Ok(("postgres://a:5432/d".into(), true)));
        assert_eq!(read("postgres://a:1/d?gssencmode=disable&user=u@v&password=secret").unwrap().0, "postgres://a:1/d");
        for bad in [
            "postgres://a:1/d?x=y&password=p@secret",
            "postgres://a:1/d?sslpassword=p@secret",
            "postgres://u:p@secret@a/d",
            "postgres://u:p@secret/x@a?dbname=d",
        ] {
            assert!(!read(bad).unwrap_err().contains("secret"), "{bad}");
        }
        assert!(read("postgres://localhost/d?hostaddr=192.0.2.1").unwrap().1);
        assert!(read("postgres://a/d?passfile=secret").unwrap_err().contains("`passfile`"));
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
