//! The authority's side of switching a node's link to the next key in its pad, or to a new pad.

use std::io;

use sealbus_crypto::{Entropy, NotAuthentic, SystemEntropy};
use sealbus_model::{FixedBytes, NodeId};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, SWITCH_TIMEOUT, within};
use sealbus_net::{FrameReader, FrameWriter, HandshakePermit};
use sealbus_proto::pad::ParentExchange;
use sealbus_proto::wire;
use sealbus_proto::wire::management::HandshakeError;
use sealbus_proto::wire::pad::{MAX_UP_BYTES, ToChild, ToParent};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::handle::Authority;

/// The messages that may follow the probe: an acceptance, and the confirmation that the switch is done.
const MAX_LATER_MESSAGES: usize = 2;

/// Runs the pad protocol with the node `id`, and commits each of its steps.
pub(super) async fn serve(
    authority: &Authority,
    id: NodeId,
    mut stream: TcpStream,
    permit: HandshakePermit,
) -> io::Result<()> {
    let state = authority.state().await.map_err(io::Error::other)?;
    let joined = Vec::from_iter(state.node(id).filter(|node| node.is_home()).map(|node| node.id));
    let Some((_, pads)) = authority.pads(&state, &joined).await.map_err(io::Error::other)?.pop() else {
        return stream.write_u8(HandshakeError::Unknown as u8).await;
    };
    let (conversation, probe) = ParentExchange::open(id, &pads.link, FixedBytes(SystemEntropy.id()));
    stream.write_u8(0).await?;
    let (read, write) = stream.into_split();
    let (mut reader, mut writer) = (FrameReader::new(read), FrameWriter::new(write));
    let mut exchange = async |message: ToChild| -> io::Result<Option<ToChild>> {
        writer.send(&wire::encode(&message)).await?;
        let answer: ToParent = wire::decode(&reader.read(MAX_UP_BYTES).await?).map_err(io::Error::other)?;
        // The answer to the probe is checked before any transaction, so that an outsider never holds up a change.
        if matches!(message, ToChild::Probe { .. }) && !state.is_from_node(&pads, &conversation, &answer) {
            return Err(io::Error::other(NotAuthentic));
        }
        let committed =
            authority.change_with_pads(&joined, |draft| draft.handle_pad_message(id, &conversation, &answer)).await;
        Ok(committed.map_err(io::Error::other)?.map_err(io::Error::other)?.outcome)
    };
    // Nothing large is sent, and no long wait allowed, until the node has answered the probe.
    let mut next = within(HANDSHAKE_TIMEOUT, exchange(probe)).await?;
    drop(permit);
    for _ in 0..MAX_LATER_MESSAGES {
        let Some(message) = next else { break };
        next = within(SWITCH_TIMEOUT, exchange(message)).await?;
    }
    Ok(())
}
