//! TCP, with a bound on every wait.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
pub use sealbus_proto::wire::split_address;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

/// The limit on connecting, and separately on a handshake with its first message.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit on the rest of a pad exchange, in which a module may have to cross a slow link and be tested.
pub const SWITCH_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a connection is idle before TCP probes whether its peer has vanished.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// How long one address has to itself, before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);

/// Connects to the first of `addresses` that answers.
pub async fn connect(addresses: &[String]) -> io::Result<TcpStream> {
    first_of(addresses, connect_to).await
}

/// Connects to one `host:port`.
pub async fn connect_to(address: &str) -> io::Result<TcpStream> {
    within(HANDSHAKE_TIMEOUT, TcpStream::connect(address)).await.and_then(tune)
}

/// Tries `addresses` in a staggered race, so that a server which hangs costs only a moment. Returns the first success,
/// or else the error of the earliest address.
pub async fn first_of<'a, T, F: Future<Output = io::Result<T>>>(
    addresses: &'a [String],
    attempt: impl Fn(&'a str) -> F,
) -> io::Result<T> {
    let (mut running, mut errors) = (FuturesUnordered::new(), Vec::new());
    for index in 0.. {
        if let Some(next) = addresses.get(index) {
            let attempt = attempt(next);
            running.push(async move { (index, attempt.await) });
        }
        tokio::select! {
            ended = running.next() => match ended {
                Some((_, Ok(done))) => return Ok(done),
                Some((index, Err(error))) => errors.push((index, error)),
                None => break,
            },
            () = tokio::time::sleep(HEAD_START), if index + 1 < addresses.len() => {}
        }
    }
    let earliest = errors.into_iter().min_by_key(|(index, _)| *index);
    Err(earliest.map_or_else(|| io::Error::other("it has no address"), |(_, error)| error))
}

/// Turns off Nagle's algorithm, and turns on TCP keepalive.
pub fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(stream)
}

/// Runs `work`, and fails with `TimedOut` if it takes longer than `limit`.
pub async fn within<T, E: From<io::Error>>(limit: Duration, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(timed_out)?
}

/// Whether an address can mean only the machine on which it is used.
pub fn is_local_only(address: &str) -> bool {
    split_address(address).is_some_and(|(host, _)| {
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    })
}
