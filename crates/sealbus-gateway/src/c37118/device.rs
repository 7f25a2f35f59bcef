//! Where a device is, and the socket to it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::{fmt, io};

use sealbus_net::socket::{self, HANDSHAKE_TIMEOUT, within};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket, lookup_host};

/// The address of a phasor measurement device, written `[udp://]HOST:PORT[/IDCODE]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    pub(super) is_udp: bool,
    address: String,
    /// The only IDCODE that it may send, or `None` to accept any.
    pub idcode: Option<u16>,
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let over_udp = text.strip_prefix("udp://");
        let rest = over_udp.or(text.strip_prefix("tcp://")).unwrap_or(text);
        let (address, idcode) = rest.split_once('/').map_or((rest, None), |(address, idcode)| (address, Some(idcode)));
        socket::split_address(address)
            .filter(|(_, port)| *port != 0)
            .ok_or("a device is [udp://]HOST:PORT[/IDCODE], as in 10.0.0.7:4712/60")?;
        let idcode = idcode.map(str::parse).transpose().map_err(|_| "an IDCODE is a number from 0 to 65535")?;
        Ok(Self { is_udp: over_udp.is_some(), address: address.into(), idcode })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_udp { "udp://" } else { "" }, self.address)?;
        self.idcode.map_or(Ok(()), |idcode| write!(f, "/{idcode}"))
    }
}

/// An open socket to a device.
pub(super) enum DeviceSocket {
    Tcp(TcpStream),
    /// A connected socket, which receives only from the device.
    Udp(UdpSocket),
}

impl DeviceSocket {
    pub(super) async fn open(device: &Device) -> io::Result<Self> {
        if !device.is_udp {
            return socket::connect(std::slice::from_ref(&device.address)).await.map(Self::Tcp);
        }
        let remote = within(HANDSHAKE_TIMEOUT, lookup_host(&device.address)).await?.min_by_key(SocketAddr::is_ipv6);
        let remote = remote.ok_or_else(|| io::Error::other("it has no address"))?;
        let socket = match remote {
            SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
            SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).await?,
        };
        socket.connect(remote).await.map(|()| Self::Udp(socket))
    }

    /// Replaces what `buffer` holds with the next bytes from the device. It is safe to cancel.
    pub(super) async fn receive(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.clear();
        match self {
            Self::Tcp(stream) => match stream.read_buf(buffer).await? {
                0 => Err(io::Error::other("it closed the connection")),
                _ => Ok(()),
            },
            Self::Udp(socket) => socket.recv_buf(buffer).await.map(drop),
        }
    }

    pub(super) async fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        match self {
            Self::Tcp(stream) => within(HANDSHAKE_TIMEOUT, stream.write_all(frame)).await,
            Self::Udp(socket) => socket.send(frame).await.map(drop),
        }
    }
}
