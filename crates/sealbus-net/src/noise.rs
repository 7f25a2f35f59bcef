//! The management link's channel: Noise `NNpsk0`, keyed from the link's pad and from no certificate.
//! Inside it, each packet has been through the link's module.

use std::io;
use std::sync::{Arc, OnceLock};

use sealbus_crypto::Secret;
use sealbus_crypto::module::{Failure, Transform};
use sealbus_crypto::stack::Unusable;
use sealbus_model::NodeId;
use sealbus_proto::pad::{ChannelKeys, Direction, LinkCipher};
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::management::{Greeting, HandshakeError, Purpose};
use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::{HandshakeState, StatelessTransportState};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use zeroize::Zeroizing;

use crate::socket::{self, HANDSHAKE_TIMEOUT};
use crate::{FrameReader, FrameWriter};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// The size of a handshake message: an ephemeral key, and the tag of an empty payload.
const HANDSHAKE_BYTES: usize = 48;
const MAX_PACKET_BYTES: usize = 65_535;
/// The most plaintext in one packet. That still fits after the link's module has doubled it.
const MAX_PIECE_BYTES: usize = 24 << 10;

/// The reason why a management link could not be opened, or ended.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Rejected(#[from] HandshakeError),
    #[error("the link's module {} is missing or does not work; `pad remodule` replaces it", .0.module)]
    Module(#[from] Unusable),
}

/// Opens a management link to the first of the authority's `addresses` that knows this node.
pub async fn dial(
    addresses: &[String],
    purpose: Purpose,
    node: NodeId,
    pad: &LinkPad,
    module: &dyn Transform,
) -> Result<(Reader, Writer), DialError> {
    let greeting = Greeting { purpose, node, generation: pad.pad.generation() };
    let keys = pad.keys();
    let attempt = |address| {
        let keys = &keys;
        async move {
            let mut stream = socket::connect_to(address).await?;
            let mut handshake = start(&greeting, &keys.handshake, true)?;
            greet(&mut stream, &[greeting.encode(), write_handshake(&mut handshake)?].concat()).await?;
            let mut answer = [0; HANDSHAKE_BYTES];
            socket::within(HANDSHAKE_TIMEOUT, stream.read_exact(&mut answer)).await?;
            handshake.read_message(&answer, &mut []).map_err(not_authentic)?;
            Ok((stream, handshake))
        }
    };
    let (stream, handshake) = first_authority(addresses, attempt).await?;
    Ok(channel(stream, handshake, &keys, module)?)
}

/// Sends a connection's first bytes, and waits for the go-ahead. A rejection is an error that wraps a
/// [`HandshakeError`].
pub async fn greet(stream: &mut TcpStream, opening: &[u8]) -> io::Result<()> {
    stream.write_all(opening).await?;
    let answer = socket::within(HANDSHAKE_TIMEOUT, stream.read_u8()).await?;
    HandshakeError::from_byte(answer).map_or(Ok(()), |rejection| Err(io::Error::other(rejection)))
}

/// Runs `attempt` on each address, as [`socket::first_of`] does.
///
/// A server that does not know the node or its version counts only if no other does better, since another domain may
/// have taken over an old address. Any other rejection ends the race.
pub async fn first_authority<'a, T, F: Future<Output = io::Result<T>>>(
    addresses: &'a [String],
    attempt: impl Fn(&'a str) -> F,
) -> Result<T, DialError> {
    let unrecognised = OnceLock::new();
    let classified = |address| {
        let (attempt, unrecognised) = (attempt(address), &unrecognised);
        async move {
            attempt.await.map(Ok).or_else(|error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rejection @ (HandshakeError::Unknown | HandshakeError::Version)) => {
                    unrecognised.get_or_init(|| *rejection);
                    Err(error)
                }
                Some(rejection) => Ok(Err(DialError::from(*rejection))),
                None => Err(error),
            })
        }
    };
    let outcome = socket::first_of(addresses, classified).await;
    outcome.map_err(|error| unrecognised.get().map_or(DialError::from(error), |rejection| (*rejection).into()))?
}

/// An accepted connection whose greeting has been read.
///
/// The first message may be a replay, so a peer counts as authenticated only once a message has been read from the
/// channel.
#[derive(Debug)]
pub struct Greeted {
    pub stream: TcpStream,
    pub greeting: Result<Greeting, HandshakeError>,
}

impl Greeted {
    /// Reads the greeting of a connection that was just accepted.
    pub async fn read(mut stream: TcpStream) -> io::Result<Self> {
        let mut greeting = [0; Greeting::BYTES];
        stream.read_exact(&mut greeting).await?;
        Ok(Self { stream, greeting: Greeting::decode(&greeting) })
    }

    /// Completes the handshake with these keys and this link module, or sends the node the rejection.
    pub async fn answer(
        mut self,
        keys: Result<(&ChannelKeys, &dyn Transform), HandshakeError>,
    ) -> Result<(Reader, Writer), DialError> {
        let mut first_message = [0; HANDSHAKE_BYTES];
        self.stream.read_exact(&mut first_message).await?;
        let opened = self.greeting.and_then(|greeting| {
            let (keys, module) = keys?;
            let mut handshake = start(&greeting, &keys.handshake, false).map_err(|_| HandshakeError::Unknown)?;
            handshake.read_message(&first_message, &mut []).map_err(|_| HandshakeError::Unknown)?;
            Ok((handshake, keys, module))
        });
        match opened {
            Ok((mut handshake, keys, module)) => {
                self.stream.write_all(&[vec![0], write_handshake(&mut handshake)?].concat()).await?;
                Ok(channel(self.stream, handshake, keys, module)?)
            }
            Err(rejection) => {
                self.stream.write_u8(rejection as u8).await?;
                Err(rejection.into())
            }
        }
    }
}

/// The receiving half of a management link.
pub struct Reader {
    frames: FrameReader<OwnedReadHalf>,
    state: Arc<StatelessTransportState>,
    link_cipher: LinkCipher,
    nonce: u64,
    /// The pieces so far of a message that spans several packets.
    partial: Zeroizing<Vec<u8>>,
}

impl Reader {
    /// Reads the next message, of at most `limit` bytes. Safe to cancel.
    pub async fn read<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<T> {
        wire::decode(&self.read_encoded(limit).await?).map_err(io::Error::other)
    }

    /// Like [`Self::read`], but leaves the decoding to the caller.
    pub async fn read_encoded(&mut self, limit: usize) -> io::Result<Zeroizing<Vec<u8>>> {
        loop {
            let packet = self.frames.read(MAX_PACKET_BYTES).await?;
            let mut plain = Zeroizing::new(vec![0; packet.len()]);
            let length = self.state.read_message(self.nonce, &packet, &mut plain).map_err(not_authentic)?;
            plain.truncate(length);
            self.link_cipher.unwrap(self.nonce, &mut plain).map_err(describe)?;
            self.nonce += 1;
            let (more, piece) = plain.split_first().ok_or(io::ErrorKind::InvalidData)?;
            if self.partial.len() + piece.len() > limit {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "the other end sent an oversized message"));
            }
            self.partial.extend_from_slice(piece);
            if *more == 0 {
                return Ok(std::mem::take(&mut self.partial));
            }
        }
    }
}

/// The sending half of a management link.
pub struct Writer {
    frames: FrameWriter<OwnedWriteHalf>,
    state: Arc<StatelessTransportState>,
    link_cipher: LinkCipher,
    nonce: u64,
}

impl Writer {
    /// Encrypts and sends one message, in as many packets as it needs.
    pub async fn send<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.send_encoded(&Zeroizing::new(wire::encode(message))).await
    }

    /// Like [`Self::send`], for a message that the caller has encoded.
    pub async fn send_encoded(&mut self, encoded: &[u8]) -> io::Result<()> {
        let mut pieces = encoded.chunks(MAX_PIECE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            let mut plain = Zeroizing::new([&[u8::from(pieces.peek().is_some())], piece].concat());
            self.link_cipher.wrap(self.nonce, &mut plain).map_err(describe)?;
            let mut packet = vec![0; plain.len() + 16];
            self.state.write_message(self.nonce, &plain, &mut packet).map_err(io::Error::other)?;
            self.nonce += 1;
            self.frames.queue(&[&packet]);
        }
        socket::within(2 * HANDSHAKE_TIMEOUT, self.frames.flush()).await
    }
}

/// A management link as a stream of bytes. The link closes when either end is dropped.
pub type Pipe = tokio::io::DuplexStream;

/// Carries the bytes of a new [`Pipe`] over a link.
pub fn pipe(mut reader: Reader, mut writer: Writer) -> Pipe {
    let (near, far) = tokio::io::duplex(MAX_PIECE_BYTES);
    let (mut outward, mut inward) = tokio::io::split(far);
    tokio::spawn(async move {
        let sending = async {
            let mut piece = Zeroizing::new(vec![0; MAX_PIECE_BYTES]);
            while let Ok(length @ 1..) = outward.read(&mut piece).await
                && writer.send_encoded(&piece[..length]).await.is_ok()
            {}
        };
        let receiving = async {
            // What comes after this end has been dropped is read all the same, so that its last bytes are still sent.
            while let Ok(piece) = reader.read_encoded(MAX_PIECE_BYTES).await {
                let _ = inward.write_all(&piece).await;
            }
        };
        tokio::select! {
            () = sending => {}
            () = receiving => {}
        }
    });
    near
}

fn start(greeting: &Greeting, key: &Secret, is_dialling: bool) -> io::Result<HandshakeState> {
    let prologue = greeting.encode();
    let builder =
        PATTERN.parse().map(snow::Builder::new).and_then(|builder| builder.prologue(&prologue)?.psk(0, key.expose()));
    builder
        .and_then(if is_dialling { snow::Builder::build_initiator } else { snow::Builder::build_responder })
        .map_err(io::Error::other)
}

fn write_handshake(handshake: &mut HandshakeState) -> io::Result<Vec<u8>> {
    let mut message = vec![0; HANDSHAKE_BYTES];
    handshake.write_message(&[], &mut message).map_err(io::Error::other)?;
    Ok(message)
}

fn channel(
    stream: TcpStream,
    handshake: HandshakeState,
    keys: &ChannelKeys,
    module: &dyn Transform,
) -> io::Result<(Reader, Writer)> {
    let [up, down] = [Direction::Up, Direction::Down]
        .map(|direction| LinkCipher::new(keys, module, handshake.get_handshake_hash(), direction));
    let (outward, inward) = if handshake.is_initiator() { (up, down) } else { (down, up) };
    let state = Arc::new(handshake.into_stateless_transport_mode().map_err(io::Error::other)?);
    let (read, write) = stream.into_split();
    let reader = Reader {
        frames: FrameReader::new(read),
        state: state.clone(),
        link_cipher: inward,
        nonce: 0,
        partial: Zeroizing::default(),
    };
    Ok((reader, Writer { frames: FrameWriter::new(write), state, link_cipher: outward, nonce: 0 }))
}

/// Whether the link's module, at this end, caused the error.
pub fn is_module_failure(error: &io::Error) -> bool {
    error.get_ref().and_then(|cause| cause.downcast_ref()) == Some(&Failure::Module)
}

fn describe(failure: Failure) -> io::Error {
    if failure == Failure::Module { io::Error::other(failure) } else { not_authentic(failure) }
}

fn not_authentic(_: impl std::error::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the other end does not hold this link's pad")
}
