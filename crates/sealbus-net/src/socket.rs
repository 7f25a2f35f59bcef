//! TCP, with a bound on every wait.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

/// For connecting, and again for a handshake with its first message.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// For the rest of a pad conversation, in which a module may have to cross a slow link and be tested.
pub const SWITCH_TIMEOUT: Duration = Duration::from_secs(120);
/// A peer that vanishes without a word is found out this long after the connection falls idle, plus the probes.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Connects to the first of `addresses` that answers.
pub async fn connect(addresses: &[String]) -> io::Result<TcpStream> {
    let mut first_error = None;
    for address in addresses {
        match within(HANDSHAKE_TIMEOUT, TcpStream::connect(address)).await.and_then(tune) {
            Ok(stream) => return Ok(stream),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    Err(first_error.unwrap_or_else(|| io::Error::other("it has no address")))
}

pub fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(stream)
}

pub async fn within<T, E: From<io::Error>>(limit: Duration, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(timed_out)?
}

/// The host and port of `host:port`, where an IPv6 host is in brackets.
pub fn split_address(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let is_name = !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let bracketed =
        host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).filter(|host| host.parse::<IpAddr>().is_ok());
    Some((if is_name { host } else { bracketed? }, port.parse().ok()?)).filter(|(host, _)| host.len() <= 253)
}

/// Whether an address can mean only the machine on which it is used.
pub fn is_local_only(address: &str) -> bool {
    split_address(address).is_some_and(|(host, _)| {
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    })
}
