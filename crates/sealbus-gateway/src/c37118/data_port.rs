//! A UDP port to which devices have been set to send. Several may share one.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use sealbus_model::phasor::Header;
use sealbus_net::system_time;
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;

use super::device::{Device, any_like, receive_from};
use crate::throttle::Throttle;

/// The most datagrams that wait for one device's reader.
const QUEUED_DATAGRAMS: usize = 1024;
/// The receive buffer that is asked for, since all of a port's devices send at the same instant.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// A socket, and the devices that send to it.
pub(super) struct DataPort {
    address: SocketAddr,
    socket: UdpSocket,
    /// The readers at each sender's address, by device, each with the IDCODE that it has been given.
    readers: Mutex<BTreeMap<IpAddr, BTreeMap<String, Reader>>>,
}

/// The IDCODE that a device has been given, and the way to its reader.
type Reader = (Option<u16>, mpsc::Sender<Bytes>);

/// One device's share of a port.
pub(super) struct DataFeed {
    port: Arc<DataPort>,
    sender: mpsc::Sender<Bytes>,
    datagrams: mpsc::Receiver<Bytes>,
}

impl DataPort {
    pub(super) fn bind(address: SocketAddr) -> io::Result<Arc<Self>> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        // Other programs may listen to the same group. On any other address they would take datagrams away.
        socket.set_reuse_address(address.ip().is_multicast())?;
        socket.set_nonblocking(true)?;
        // Some systems refuse a size above their limit, and others lower it.
        let _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
        socket.bind(&address.into())?;
        Ok(Arc::new(Self { address, socket: UdpSocket::from_std(socket.into())?, readers: Mutex::default() }))
    }

    pub(super) fn feed(self: &Arc<Self>) -> DataFeed {
        let (sender, datagrams) = mpsc::channel(QUEUED_DATAGRAMS);
        DataFeed { port: self.clone(), sender, datagrams }
    }

    /// Passes each datagram to the reader of the device that sent it, without end.
    pub(super) async fn run(&self, warnings: &Throttle) {
        let mut buffer = Vec::new();
        loop {
            let fault = match receive_from(&self.socket, &mut buffer).await {
                Ok(sender) => self.pass_on(sender, &buffer).err().map(|cause| format!("{sender}, {cause}")),
                Err(error) => Some(format!("the network: {error}")),
            };
            if let Some(fault) = fault {
                warnings.warn(system_time(), format_args!("{}: dropped a datagram from {fault}", self.address));
            }
        }
    }

    fn pass_on(&self, sender: IpAddr, datagram: &[u8]) -> Result<(), &'static str> {
        let (readers, idcode) = (self.readers.lock(), Header::read(datagram).map(|(header, _)| header.idcode));
        let candidates = readers.get(&sender).into_iter().flat_map(BTreeMap::values);
        let reader = candidates.min_by_key(|(own, _)| (*own != idcode, own.is_some()));
        let (_, reader) = reader.ok_or("which no --connect names")?;
        match reader.try_send(Bytes::copy_from_slice(datagram)) {
            Err(TrySendError::Full(_)) => Err("whose earlier ones have yet to be read"),
            // A reader ends only when the gateway stops.
            Ok(()) | Err(TrySendError::Closed(_)) => Ok(()),
        }
    }

    /// Joins the port's multicast group, on the interface that leads to the device.
    async fn join(&self, device: IpAddr) -> io::Result<()> {
        let joined = match self.address {
            SocketAddr::V4(group) => {
                // Connecting sends nothing, and only chooses a route.
                let probe = UdpSocket::bind((any_like(device), 0)).await?;
                probe.connect((device, group.port())).await?;
                let IpAddr::V4(interface) = probe.local_addr()?.ip() else { return Ok(()) };
                self.socket.join_multicast_v4(*group.ip(), interface)
            }
            SocketAddr::V6(group) => self.socket.join_multicast_v6(group.ip(), group.scope_id()),
        };
        // Another device, or an earlier attempt, has joined it already.
        joined.or_else(|error| if error.kind() == io::ErrorKind::AddrInUse { Ok(()) } else { Err(error) })
    }
}

impl DataFeed {
    /// Starts taking datagrams from the addresses that the device has now, and from no other.
    pub(super) async fn listen_to(&self, device: &Device) -> io::Result<()> {
        let (addresses, port, name) = (device.resolve().await?, &self.port, device.to_string());
        for address in
            addresses.iter().filter(|one| port.address.ip().is_multicast() && one.is_ipv4() == port.address.is_ipv4())
        {
            port.join(*address).await.map_err(|error| io::Error::other(format!("cannot join its group: {error}")))?;
        }
        let mut readers = port.readers.lock();
        readers.values_mut().for_each(|own| _ = own.remove(&name));
        for address in addresses {
            readers.entry(address).or_default().insert(name.clone(), (device.idcode, self.sender.clone()));
        }
        Ok(())
    }

    /// Waits for the device's next datagram. It is safe to cancel.
    pub(super) async fn next(&mut self) -> Bytes {
        self.datagrams.recv().await.expect("the feed holds a sender")
    }
}
