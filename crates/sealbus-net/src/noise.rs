//! The management link's channel: Noise `NNpsk0`, keyed from the link's pad and from no certificate.

use std::io;
use std::sync::Arc;

use sealbus_crypto::Secret;
use sealbus_model::NodeId;
use sealbus_proto::wire;
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::management::{Greeting, Purpose, Rebuff};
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
/// An ephemeral key, and the tag of an empty payload.
const HANDSHAKE_BYTES: usize = 48;
const MAX_PACKET_BYTES: usize = 65_535;
/// What is left of a packet after its tag, and the byte that says whether more of the message follows.
const MAX_PIECE_BYTES: usize = MAX_PACKET_BYTES - 17;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Rebuffed(#[from] Rebuff),
}

pub async fn dial(
    addresses: &[String],
    purpose: Purpose,
    node: NodeId,
    pad: &LinkPad,
) -> Result<(Reader, Writer), DialError> {
    let greeting = Greeting { purpose, node, generation: pad.generation };
    let key = pad.key().ok_or_else(|| io::Error::other("this node's pad is used up"))?;
    let mut stream = socket::connect(addresses).await?;
    socket::within(HANDSHAKE_TIMEOUT, async {
        let mut handshake = start(&greeting, &key, true)?;
        stream.write_all(&[greeting.encode(), write_handshake(&mut handshake)?].concat()).await?;
        if let Some(rebuff) = Rebuff::from_byte(stream.read_u8().await?) {
            return Err(rebuff.into());
        }
        let mut answer = [0; HANDSHAKE_BYTES];
        stream.read_exact(&mut answer).await?;
        handshake.read_message(&answer, &mut []).map_err(not_authentic)?;
        Ok(channel(stream, handshake)?)
    })
    .await
}

/// A connection whose greeting has been read. The first message may be a replay, so a peer counts as authenticated
/// only once a message has been read from the channel.
#[derive(Debug)]
pub struct Greeted {
    stream: TcpStream,
    first_message: [u8; HANDSHAKE_BYTES],
    pub greeting: Result<Greeting, Rebuff>,
}

impl Greeted {
    pub async fn read(mut stream: TcpStream) -> io::Result<Self> {
        let (mut greeting, mut first_message) = ([0; Greeting::BYTES], [0; HANDSHAKE_BYTES]);
        stream.read_exact(&mut greeting).await?;
        stream.read_exact(&mut first_message).await?;
        Ok(Self { stream, first_message, greeting: Greeting::decode(&greeting) })
    }

    pub async fn answer(mut self, key: Result<&Secret, Rebuff>) -> Result<(Reader, Writer), DialError> {
        let opened = self.greeting.and_then(|greeting| {
            let mut handshake = start(&greeting, key?, false).map_err(|_| Rebuff::Unknown)?;
            handshake.read_message(&self.first_message, &mut []).map_err(|_| Rebuff::Unknown)?;
            Ok(handshake)
        });
        match opened {
            Ok(mut handshake) => {
                self.stream.write_all(&[vec![0], write_handshake(&mut handshake)?].concat()).await?;
                Ok(channel(self.stream, handshake)?)
            }
            Err(rebuff) => {
                self.stream.write_u8(rebuff as u8).await?;
                Err(rebuff.into())
            }
        }
    }
}

pub struct Reader {
    frames: FrameReader<OwnedReadHalf>,
    state: Arc<StatelessTransportState>,
    nonce: u64,
    partial: Zeroizing<Vec<u8>>,
}

impl Reader {
    /// Safe to cancel.
    pub async fn read<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<T> {
        loop {
            let packet = self.frames.read(MAX_PACKET_BYTES).await?;
            let mut plain = Zeroizing::new(vec![0; packet.len()]);
            let length = self.state.read_message(self.nonce, &packet, &mut plain).map_err(not_authentic)?;
            self.nonce += 1;
            let (more, piece) = plain[..length].split_first().ok_or(io::ErrorKind::InvalidData)?;
            if self.partial.len() + piece.len() > limit {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "the other end sent an oversized message"));
            }
            self.partial.extend_from_slice(piece);
            if *more == 0 {
                return wire::decode(&std::mem::take(&mut self.partial)).map_err(io::Error::other);
            }
        }
    }
}

pub struct Writer {
    frames: FrameWriter<OwnedWriteHalf>,
    state: Arc<StatelessTransportState>,
    nonce: u64,
}

impl Writer {
    pub async fn send<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        let encoded = Zeroizing::new(wire::encode(message));
        let mut pieces = encoded.chunks(MAX_PIECE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            let plain = Zeroizing::new([&[u8::from(pieces.peek().is_some())], piece].concat());
            let mut packet = vec![0; plain.len() + 16];
            self.state.write_message(self.nonce, &plain, &mut packet).map_err(io::Error::other)?;
            self.nonce += 1;
            self.frames.queue(&[&packet]);
        }
        socket::within(2 * HANDSHAKE_TIMEOUT, self.frames.flush()).await
    }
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

fn channel(stream: TcpStream, handshake: HandshakeState) -> io::Result<(Reader, Writer)> {
    let state = Arc::new(handshake.into_stateless_transport_mode().map_err(io::Error::other)?);
    let (read, write) = stream.into_split();
    let reader =
        Reader { frames: FrameReader::new(read), state: state.clone(), nonce: 0, partial: Zeroizing::default() };
    Ok((reader, Writer { frames: FrameWriter::new(write), state, nonce: 0 }))
}

fn not_authentic(_: snow::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the other end does not hold this link's pad")
}
