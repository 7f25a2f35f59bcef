//! A phasor device and a concentrator, on loopback.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_sim::phasors::{Pmu, checksum, frames, is_data};

use crate::harness::eventually;

const POLL: Duration = Duration::from_millis(5);

/// A simulated phasor measurement unit. Dropping it switches it off.
///
/// The device answers only to its own IDCODE, and sends data only after it is told to start.
pub(crate) struct Device {
    pub(crate) address: SocketAddr,
    /// Every command that it was sent.
    pub(crate) commands: Arc<Mutex<Vec<u16>>>,
    config: Arc<Mutex<Vec<u8>>>,
    queue: Arc<Mutex<VecDeque<Vec<u8>>>>,
    is_off: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// A device's socket, with its peer once it has one.
enum Port {
    Tcp(TcpListener, Option<TcpStream>),
    /// The last field is the socket from which it answers.
    Udp(UdpSocket, Option<SocketAddr>, UdpSocket),
}

impl Device {
    pub(crate) fn tcp(address: &str, config: &[u8]) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self::on(listener.local_addr().unwrap(), Port::Tcp(listener, None), config)
    }

    pub(crate) fn udp(address: &str, config: &[u8]) -> Self {
        let socket = UdpSocket::bind(address).unwrap();
        Self::answering_from(socket.try_clone().unwrap(), socket, config)
    }

    /// A device that takes commands on one UDP socket, and answers from another.
    pub(crate) fn answering_from(outlet: UdpSocket, socket: UdpSocket, config: &[u8]) -> Self {
        socket.set_read_timeout(Some(POLL)).unwrap();
        Self::on(socket.local_addr().unwrap(), Port::Udp(socket, None, outlet), config)
    }

    /// Queues bytes, which the device sends once it has been started.
    pub(crate) fn send(&self, bytes: impl Into<Vec<u8>>) {
        self.queue.lock().push_back(bytes.into());
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.queue.lock().is_empty()
    }

    /// Changes the configuration. The device sends the new one only when asked for it.
    pub(crate) fn reconfigure(&self, config: Vec<u8>) {
        *self.config.lock() = config;
    }

    fn on(address: SocketAddr, mut port: Port, config: &[u8]) -> Self {
        let (queue, config) = (Arc::default(), Arc::new(Mutex::new(config.to_vec())));
        let mut device =
            Self { address, commands: Arc::default(), config, queue, is_off: Arc::default(), thread: None };
        let (commands, config, is_off) = (device.commands.clone(), device.config.clone(), device.is_off.clone());
        let queued = device.queue.clone();
        device.thread = Some(thread::spawn(move || {
            let mut is_started = false;
            while !is_off.load(SeqCst) {
                let (command, config) = (port.receive(), config.lock().clone());
                if let Some(command) = command.filter(|command| command[4..6] == config[4..6]) {
                    assert_eq!(checksum(&command[..16]).to_be_bytes(), command[16..]);
                    commands.lock().push(command[15].into());
                    match (command[15], config[1] >> 4) {
                        (code @ (1 | 2), _) => is_started = code == 2,
                        (5, 3) | (6, 5) => port.send(&config),
                        _ => {}
                    }
                }
                is_started &= !matches!(port, Port::Tcp(_, None));
                if is_started {
                    std::iter::from_fn(|| queued.lock().pop_front()).take(20).for_each(|bytes| port.send(&bytes));
                }
            }
        }));
        device
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.is_off.store(true, SeqCst);
        let _ = self.thread.take().unwrap().join();
    }
}

impl Port {
    fn receive(&mut self) -> Option<[u8; 18]> {
        let mut command = [0; 18];
        match self {
            Self::Udp(socket, peer, _) => *peer = Some(socket.recv_from(&mut command).ok()?.1),
            Self::Tcp(listener, connection @ None) => {
                thread::sleep(POLL);
                *connection = listener.accept().ok().map(|(stream, _)| stream);
                connection.as_ref()?.set_read_timeout(Some(POLL)).unwrap();
                return None;
            }
            Self::Tcp(_, connection) => {
                if let Err(error) = connection.as_ref()?.read_exact(&mut command) {
                    connection.take_if(|_| error.kind() != ErrorKind::WouldBlock);
                    return None;
                }
            }
        }
        Some(command)
    }

    fn send(&mut self, bytes: &[u8]) {
        let _ = match self {
            Self::Tcp(_, connection) => connection.as_ref().map(|mut stream| stream.write_all(bytes)),
            Self::Udp(_, peer, socket) => peer.map(|peer| socket.send_to(bytes, peer).map(drop)),
        };
    }
}

/// A simulated phasor data concentrator, which sends commands and records all that it receives.
pub(crate) struct Concentrator {
    stream: TcpStream,
    source: Pmu,
    received: Arc<Mutex<Vec<u8>>>,
}

impl Concentrator {
    pub(crate) fn connect(address: &str, idcode: u16) -> Self {
        let (stream, received) = (TcpStream::connect(address).unwrap(), Arc::<Mutex<Vec<u8>>>::default());
        let (mut reader, sink) = (stream.try_clone().unwrap(), received.clone());
        thread::spawn(move || -> io::Result<()> {
            let mut buffer = [0; 16 << 10];
            while let length @ 1.. = reader.read(&mut buffer)? {
                sink.lock().extend_from_slice(&buffer[..length]);
            }
            Ok(())
        });
        Self { stream, source: Pmu::new(idcode, &[]), received }
    }

    pub(crate) fn command(&self, code: u16) -> &Self {
        (&self.stream).write_all(&self.source.command(code)).unwrap();
        self
    }

    /// Waits for at least `count` frames of any kind, and returns all that has arrived.
    #[track_caller]
    pub(crate) fn await_frames(&self, count: usize) -> Vec<u8> {
        let has = || frames(&self.received.lock()).count();
        eventually(|| format!("{count} frames, of which {} came", has()), || has() >= count);
        self.received.lock().clone()
    }
}

pub(crate) fn data_frames(bytes: &[u8]) -> Vec<&[u8]> {
    frames(bytes).filter(|frame| is_data(frame)).collect()
}
