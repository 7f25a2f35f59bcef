//! Reading a PostgreSQL URL as libpq does. The driver's own parser knows fewer parameters, and reads some differently.

use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;

const DEFAULT_PORT: &str = "5432";
const MALFORMED: &str = "a store's URL has the form postgres://USER@HOST[:PORT][,HOST...]/DATABASE[?NAME=VALUE&...]";
/// The parameters that the driver takes as they are.
const PASSED_ON: [&str; 12] = [
    "user",
    "password",
    "dbname",
    "options",
    "application_name",
    "channel_binding",
    "sslnegotiation",
    "connect_timeout",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_retries",
];
/// The parameters that are read here, or by the store's location.
const READ_HERE: [&str; 10] = [
    "host",
    "hostaddr",
    "port",
    "target_session_attrs",
    "tcp_user_timeout",
    "keepalives_count",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
];
/// The parameters that make no difference to a store.
const IGNORED: [&str; 3] = ["client_encoding", "fallback_application_name", "load_balance_hosts"];

/// The parts of a URL under libpq's names, decoded.
#[derive(Default)]
pub(super) struct Parameters(BTreeMap<String, String>);

/// One of a URL's servers.
pub(super) struct Server {
    /// `HOST:PORT`, or the folder of a Unix socket.
    pub(super) name: String,
    /// The same, with the address that is dialled if the URL gives one.
    pub(super) address: String,
    pub(super) config: Config,
}

impl Parameters {
    /// Reads a URL. An error never quotes a value, since any might be part of a password.
    pub(super) fn parse(url: &str) -> Result<Self, String> {
        let (login, rest) = split_login(url).ok_or(MALFORMED)?;
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (hosts, ports): (Vec<&str>, Vec<&str>) = servers.split(',').map(split_server).unzip();
        let decode = |text: &str| percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| MALFORMED);
        let mut all = BTreeMap::<String, String>::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').ok_or(MALFORMED)?;
            let (name, value) = (decode(name)?, decode(value)?);
            let earlier = all.get(&name).filter(|_| ["host", "hostaddr", "port"].contains(&&*name));
            let value = earlier.map_or(value.clone(), |earlier| format!("{earlier},{value}"));
            all.insert(name, value);
        }
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        for (name, value) in
            [("user", user), ("password", password), ("dbname", database), ("host", &hosts), ("port", &ports)]
        {
            all.entry(name.into()).or_insert(decode(value)?);
        }
        all.retain(|name, value| !value.is_empty() && (&**name, &**value) != ("gssencmode", "disable"));
        match all.keys().find(|name| !is_known(name)) {
            Some(name)
                if !query.contains('@') && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_') =>
            {
                Err(format!("a store's URL cannot have `{name}`; docs/scaling.md lists its parameters"))
            }
            Some(_) => Err(MALFORMED.into()),
            None => Ok(Self(all)),
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The servers, in the URL's order. There is at least one.
    pub(super) fn servers(&self) -> Result<Vec<Server>, String> {
        let list = |name| self.get(name).map_or(Vec::new(), |list| list.split(',').collect());
        let (addresses, ports) = (list("hostaddr"), list("port"));
        let hosts = if self.get("host").is_some() { list("host") } else { addresses.clone() };
        let fits = |list: &[&str]| list.is_empty() || list.len() == hosts.len();
        if hosts.is_empty() || hosts.contains(&"") || !fits(&addresses) || !(fits(&ports) || ports.len() == 1) {
            return Err(MALFORMED.into());
        }
        let common = self.common_config()?;
        let server = |(place, host): (usize, &&str)| {
            let port =
                ports.get(place).or(ports.first()).copied().filter(|port| !port.is_empty()).unwrap_or(DEFAULT_PORT);
            let (mut config, address) = (common.clone(), addresses.get(place));
            config.host(*host).port(port.parse().ok()?);
            if let Some(address) = address {
                config.hostaddr(address.parse().ok()?);
            }
            Some(Server { name: join_server(host, port), address: join_server(address.unwrap_or(host), port), config })
        };
        hosts.iter().enumerate().map(server).collect::<Option<_>>().ok_or(MALFORMED.into())
    }

    fn common_config(&self) -> Result<Config, String> {
        if !matches!(self.get("target_session_attrs"), None | Some("any" | "read-write" | "primary")) {
            return Err("target_session_attrs is primary, read-write or any, since a store must be written".into());
        }
        let invalid = |name: &str| format!("the {name} in a store's URL is not valid");
        let mut text = "application_name=sealbus".to_owned();
        for (name, value) in &self.0 {
            let own_name = if name == "keepalives_count" { "keepalives_retries" } else { name };
            if PASSED_ON.contains(&own_name) {
                text += &format!(" {own_name}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"));
                text.parse::<Config>().map_err(|_| invalid(name))?;
            }
        }
        let mut config: Config = text.parse().map_err(|_| MALFORMED)?;
        if let Some(millis) = self.get("tcp_user_timeout") {
            config.tcp_user_timeout(Duration::from_millis(millis.parse().map_err(|_| invalid("tcp_user_timeout"))?));
        }
        Ok(config)
    }
}

/// Whether an `@` follows the one that ends the login, so that part of a password may be taken for the host.
pub(super) fn has_stray_at(url: &str) -> bool {
    split_login(url).is_some_and(|(_, rest)| rest.split('?').next().is_some_and(|path| path.contains('@')))
}

/// Splits a URL into its user and password, and the rest. `None` if it has another scheme.
fn split_login(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"))?;
    // An `@` may be in a parameter, and a `?` in a password.
    let is_query = |text: &str| {
        let pairs = text.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
        pairs.filter_map(|pair| pair.split_once('=')).any(|(name, _)| is_known(name) || name.ends_with("password"))
    };
    Some(rest.split_once('@').filter(|(login, _)| !is_query(login)).unwrap_or(("", rest)))
}

fn is_known(name: &str) -> bool {
    PASSED_ON.iter().chain(&READ_HERE).chain(&IGNORED).any(|known| *known == name)
}

/// Splits `HOST[:PORT]`, and takes the brackets from an IPv6 address.
fn split_server(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, port)) => (host, port.strip_prefix(':').unwrap_or(port)),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

fn join_server(host: &str, port: &str) -> String {
    match host {
        _ if host.starts_with('/') => host.into(),
        _ if host.contains(':') => format!("[{host}]:{port}"),
        _ => format!("{host}:{port}"),
    }
}
