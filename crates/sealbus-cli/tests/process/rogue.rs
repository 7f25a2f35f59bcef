//! A relay that lies: a proxy with a real relay's keys, which passes each connection on to it in the client's name.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use sealbus_crypto::batch::Batch;
use sealbus_net::Clock;
use sealbus_net::data::{self, Reader, Writer};
use sealbus_net::tls::Credentials;
use sealbus_node::Home;
use sealbus_proto::wire;
use sealbus_proto::wire::data::{Intent, MAX_FRAME_BYTES, RelayFrame, Request, Signal};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use crate::harness::{Domain, listening_address};

/// A way in which a relay misbehaves.
#[derive(Clone, Copy)]
pub(crate) enum Misbehaviour {
    /// Alters, drops, strips, repeats and invents the batches for subscribers, and says that they have expired.
    Tampers,
    /// Acknowledges a publisher's batches, and stores none.
    AcknowledgesAndDiscards,
}

/// A misbehaving proxy in front of a real relay, with that relay's keys.
pub(crate) struct Rogue {
    tampered_batches: Arc<AtomicU32>,
    _runtime: Runtime,
}

impl Rogue {
    /// Starts a relay that has joined, with a rogue in front of it.
    pub(crate) fn before(domain: &mut Domain, relay: &str, misbehaviour: Misbehaviour) -> Self {
        let (runtime, tampered_batches) = (Runtime::new().unwrap(), Arc::new(AtomicU32::new(0)));
        let listener = runtime.block_on(TcpListener::bind((domain.host.as_str(), 0))).unwrap();
        domain
            .start_relay(relay, &format!("--listen {}:0 --advertise {}", domain.host, listener.local_addr().unwrap()));
        let (home, real, counter) =
            (domain.path(relay), listening_address(&domain.relays[relay]), tampered_batches.clone());
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(intercept(stream, home.clone(), real.clone(), misbehaviour, counter.clone()));
            }
        });
        Self { tampered_batches, _runtime: runtime }
    }

    /// How many batches the rogue has interfered with.
    pub(crate) fn tampered_batches(&self) -> u32 {
        self.tampered_batches.load(SeqCst)
    }
}

async fn intercept(
    stream: TcpStream,
    home: PathBuf,
    real: String,
    misbehaviour: Misbehaviour,
    tampered_batches: Arc<AtomicU32>,
) -> io::Result<()> {
    let load = |path: &Path| Some((Home::new(path).identity().ok()?, Home::new(path).lease().ok()??.snapshot));
    let (clock, (own, snapshot)) = (Arc::new(Clock::default()), load(&home).unwrap());
    stream.set_nodelay(true)?;
    let (near, peer) = Credentials::of_node(&own, &snapshot.config, &clock).acceptor()?.accept(stream).await?;
    let homes = std::fs::read_dir(home.parent().unwrap())?.filter_map(|entry| load(&entry.ok()?.path()));
    let (identity, snapshot) = homes.into_iter().find(|(identity, _)| identity.id == peer).unwrap();
    let far = sealbus_net::socket::connect(&[real]).await?;
    let far = Credentials::of_node(&identity, &snapshot.config, &clock).connect(far, own.id).await?;
    let ((mut from_peer, mut to_peer), (mut from_relay, mut to_relay)) = (data::split(near), data::split(far));
    let first = from_peer.read(MAX_FRAME_BYTES).await?;
    to_relay.send(&first).await?;
    match (wire::decode(&first).unwrap(), misbehaviour) {
        (Request::Stream { intent: Intent::Publish, .. }, Misbehaviour::AcknowledgesAndDiscards) => {
            send(&mut to_peer, RelayFrame::Signal(Signal::Publishing)).await?;
            send(&mut to_peer, RelayFrame::Policy(Default::default())).await?;
            loop {
                let batch = Batch::decode(from_peer.read(MAX_FRAME_BYTES).await?).unwrap().header().number;
                send(&mut to_peer, RelayFrame::Signal(Signal::Acknowledged { batch })).await?;
                tampered_batches.fetch_add(1, SeqCst);
            }
        }
        (Request::Stream { intent: Intent::Subscribe(_), .. }, Misbehaviour::Tampers) => loop {
            for frame in tamper(data::receive(&mut from_relay).await?, &tampered_batches) {
                send(&mut to_peer, frame).await?;
            }
        },
        _ => tokio::try_join!(copy(&mut from_peer, &mut to_relay), copy(&mut from_relay, &mut to_peer)).map(drop),
    }
}

fn tamper(frame: RelayFrame, tampered_batches: &AtomicU32) -> Vec<RelayFrame> {
    let RelayFrame::Batch { resume, end, batch: real } = frame else { return vec![frame] };
    let flipped = |index: usize| {
        let mut bytes = real.to_vec();
        bytes[index] ^= 0x40;
        bytes.into()
    };
    let batches = match tampered_batches.fetch_add(1, SeqCst) % 8 {
        0 => vec![flipped(real.len() - 1)],
        1 => vec![],
        2 => vec![Batch::decode(real.clone()).unwrap().outline()],
        3 => vec![real.clone(), real.clone()],
        // The batch's number, and then its policy, far in the future.
        4 => vec![flipped(52)],
        5 => vec![flipped(68)],
        6 => vec![real.slice(..20)],
        _ => {
            return vec![
                RelayFrame::Signal(Signal::Expired),
                RelayFrame::Signal(Signal::Idle { resume: Some(u64::MAX) }),
            ];
        }
    };
    batches.into_iter().map(|batch| RelayFrame::Batch { resume, end, batch }).collect()
}

async fn send(writer: &mut Writer, frame: RelayFrame) -> io::Result<()> {
    let (head, batch) = frame.encode();
    writer.send(&[&head, batch].concat()).await
}

async fn copy(reader: &mut Reader, writer: &mut Writer) -> io::Result<()> {
    loop {
        writer.send(&reader.read(MAX_FRAME_BYTES).await?).await?;
    }
}
