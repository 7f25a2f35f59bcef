//! Where a device is, and the sockets to it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::{fmt, io};

use sealbus_net::socket::{self, HANDSHAKE_TIMEOUT, within};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket, lookup_host};

const FORM: &str = "a device is [udp://]HOST:PORT[/IDCODE][,data=ADDR], or HOST[/IDCODE],data=ADDR if it takes no \
                    commands; as in 10.0.0.7:4712/60";
const MAX_DATAGRAM_BYTES: usize = 64 << 10;

/// The address of a phasor measurement device, written `[udp://]HOST[:PORT][/IDCODE][,data=ADDR]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    is_udp: bool,
    host: String,
    /// The port at which it takes commands. `None` if it sends unasked.
    port: Option<u16>,
    /// The only IDCODE that it may send, or `None` to accept any.
    pub idcode: Option<u16>,
    /// The local address or the multicast group to which it sends datagrams, if it has been set to one.
    pub(super) data: Option<SocketAddr>,
}

/// An open socket for a device's commands and their answers.
pub(super) enum CommandSocket {
    Tcp(TcpStream),
    /// A socket with the device's address. It is not connected, since devices may answer from another port.
    Udp(UdpSocket, SocketAddr),
    /// The device takes no commands.
    None,
}

impl Device {
    pub(super) fn takes_commands(&self) -> bool {
        self.port.is_some()
    }

    /// The addresses that the device's name has now.
    pub(super) async fn resolve(&self) -> io::Result<Vec<IpAddr>> {
        let found = within(HANDSHAKE_TIMEOUT, lookup_host((&*self.host, 0))).await?;
        Ok(found.map(|address| address.ip().to_canonical()).collect())
    }

    fn address(&self) -> String {
        let host = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        self.port.map_or(host.clone(), |port| format!("{host}:{port}"))
    }
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let (text, data) = text.split_once(",data=").map_or((text, None), |(text, data)| (text, Some(data)));
        let any = if text.contains('[') { "[::]" } else { "0.0.0.0" };
        let data = data.map(|data| {
            let address = data.parse::<SocketAddr>().or_else(|_| format!("{any}:{data}").parse()).ok();
            address.filter(|address| address.port() != 0).ok_or("data= takes PORT, LOCAL-IP:PORT or GROUP:PORT")
        });
        let over_udp = text.strip_prefix("udp://");
        let rest = over_udp.or(text.strip_prefix("tcp://")).unwrap_or(text);
        let (address, idcode) = rest.split_once('/').map_or((rest, None), |(address, idcode)| (address, Some(idcode)));
        let with_any_port = format!("{address}:1");
        let (host, port) = match (socket::split_address(address), socket::split_address(&with_any_port)) {
            (Some((host, port @ 1..)), _) => (host, Some(port)),
            (None, Some((host, _))) if data.is_some() => (host, None),
            _ => return Err(FORM),
        };
        let idcode = idcode.map(str::parse).transpose().map_err(|_| "an IDCODE is a number from 0 to 65535")?;
        let data = data.transpose()?;
        match (host.parse::<IpAddr>(), data) {
            (Ok(ip), _) if ip.is_multicast() || (ip.is_unspecified() && data.is_some()) => Err(
                "HOST is the device's own address, and a group goes after data=, as in 10.0.0.7,data=239.1.2.3:4713",
            ),
            (Ok(ip), Some(data)) if ip.is_ipv4() != data.is_ipv4() => {
                Err("HOST and data= must both be IPv4, or both IPv6")
            }
            _ => Ok(Self { is_udp: over_udp.is_some() && port.is_some(), host: host.into(), port, idcode, data }),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_udp { "udp://" } else { "" }, self.address())?;
        self.idcode.map_or(Ok(()), |idcode| write!(f, "/{idcode}"))?;
        self.data.map_or(Ok(()), |data| write!(f, ",data={data}"))
    }
}

impl CommandSocket {
    pub(super) async fn open(device: &Device) -> io::Result<Self> {
        let Some(port) = device.port else { return Ok(Self::None) };
        if !device.is_udp {
            return socket::connect(&[device.address()]).await.map(Self::Tcp);
        }
        let remote = device.resolve().await?.into_iter().min_by_key(IpAddr::is_ipv6);
        let remote = remote.ok_or_else(|| io::Error::other("it has no address"))?;
        Ok(Self::Udp(UdpSocket::bind((any_like(remote), 0)).await?, (remote, port).into()))
    }

    /// Replaces what `buffer` holds with the next bytes that come. If they are a stranger's, it returns that address.
    /// It is safe to cancel.
    pub(super) async fn receive(&mut self, buffer: &mut Vec<u8>) -> io::Result<Option<IpAddr>> {
        buffer.clear();
        match self {
            Self::Tcp(stream) => {
                buffer.reserve(8 << 10);
                match stream.read_buf(buffer).await? {
                    0 => Err(io::Error::other("it closed the connection")),
                    _ => Ok(None),
                }
            }
            Self::Udp(socket, device) => Ok(Some(receive_from(socket, buffer).await?).filter(|ip| *ip != device.ip())),
            Self::None => std::future::pending().await,
        }
    }

    pub(super) async fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        match self {
            Self::Tcp(stream) => within(HANDSHAKE_TIMEOUT, stream.write_all(frame)).await,
            Self::Udp(socket, device) => socket.send_to(frame, *device).await.map(drop),
            Self::None => Ok(()),
        }
    }
}

/// Replaces what `buffer` holds with the next datagram, and returns its sender.
pub(super) async fn receive_from(socket: &UdpSocket, buffer: &mut Vec<u8>) -> io::Result<IpAddr> {
    buffer.clear();
    buffer.reserve(MAX_DATAGRAM_BYTES);
    Ok(socket.recv_buf_from(buffer).await?.1.ip().to_canonical())
}

/// The address that stands for all of this machine's, in the family of `other`.
pub(super) fn any_like(other: IpAddr) -> IpAddr {
    if other.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_needs_a_port_for_commands_or_a_place_for_its_data() {
        let read = |text: &str| text.parse::<Device>().map(|device| device.to_string());
        for same in ["a:1", "udp://[::1]:2/3", "a:1/2,data=239.0.0.1:3", "[::1]/4,data=[::]:5"] {
            assert_eq!(read(same).unwrap(), same);
        }
        assert_eq!(read("udp://a,data=7").unwrap(), "a,data=0.0.0.0:7");
        for bad in [
            "a",
            "a/1",
            "a:0",
            "a:1/x",
            "a:1,data=",
            "a:1,data=0",
            "a:1,data=b:2",
            ",data=1",
            "a:x,data=1",
            "239.0.0.1,data=1",
            "[::1],data=239.0.0.1:1",
        ] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}
