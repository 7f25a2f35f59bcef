//! The node's side of a pad exchange, which replaces the link's key, module or pad. It has a connection of its own.

use std::io;
use std::sync::Arc;

use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::FixedBytes;
use sealbus_net::noise::{self, DialError};
use sealbus_net::socket::{self, SWITCH_TIMEOUT};
use sealbus_net::{FrameReader, FrameWriter, blocking};
use sealbus_proto::pad::{ChildExchange, ChildStep};
use sealbus_proto::wire;
use sealbus_proto::wire::management::{Greeting, Purpose};
use sealbus_proto::wire::pad::{MAX_DOWN_BYTES, ToChild, ToParent};

use super::state::AgentState;

/// The most messages that the authority sends: a probe, an offer and a commit.
const MAX_MESSAGES: usize = 3;

/// Runs one pad exchange. Returns when the authority hangs up, which it does once it has saved its own end.
pub(super) async fn synchronise(state: &Arc<AgentState>) -> Result<(), DialError> {
    let generation = || state.home.pad().ok().map(|link| link.pad.generation());
    let before = generation();
    // Another process in the home may take the offer first, and erase the slice that this exchange is keyed with.
    run_exchange(state).await.or_else(|error| if generation() == before { Err(error) } else { Ok(()) })
}

async fn run_exchange(state: &Arc<AgentState>) -> Result<(), DialError> {
    let node = state.identity.id;
    let attempt = |address| async move {
        let mut stream = socket::connect_to(address).await?;
        let greeting = Greeting { purpose: Purpose::Pad, node, generation: 0 };
        noise::greet(&mut stream, &greeting.encode()).await.map(|()| stream)
    };
    let addresses = state.addresses();
    let (read, write) = noise::first_authority(&addresses, attempt).await?.into_split();
    let (mut reader, mut writer) = (FrameReader::new(read), FrameWriter::new(write));
    let mut exchange = ChildExchange::new(node, FixedBytes(SystemEntropy.id()));
    socket::within(SWITCH_TIMEOUT, async {
        for _ in 0..=MAX_MESSAGES {
            let message = match reader.read(MAX_DOWN_BYTES).await {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                frame => wire::decode(&frame?).map_err(io::Error::other)?,
            };
            let state = state.clone();
            let reply;
            (reply, exchange) = blocking(move || (answer(&state, &mut exchange, message), exchange)).await;
            writer.send(&wire::encode(&reply?)).await?;
        }
        Err(io::Error::from(io::ErrorKind::InvalidData).into())
    })
    .await
}

/// Handles one message of the exchange, and saves the new pad if the message commits to it. It may block.
fn answer(state: &AgentState, exchange: &mut ChildExchange, message: ToChild) -> io::Result<ToParent> {
    let _lock = state.home.lock_pad().map_err(io::Error::other)?;
    let link = state.home.pad().map_err(io::Error::other)?;
    let installation = match exchange.handle(&link, message) {
        Ok(ChildStep::Reply(reply)) => {
            state.status.lock().is_switching |= matches!(reply, ToParent::Accept { .. });
            return Ok(reply);
        }
        Ok(ChildStep::Install(installation)) => installation,
        Err(_) => return Err(io::Error::other("the other end does not hold this link's pad")),
    };
    let mut refusal = None;
    if let Some(body) = installation.module() {
        refusal = state.modules.install(body).map_err(io::Error::other)?;
        refusal.inspect(|refusal| tracing::warn!("alarm: refused the link module {}: {refusal}", body.module.name));
    }
    let (next, reply) = installation.finish(refusal);
    state.home.save_pad(&next).map_err(io::Error::other)?;
    tracing::debug!("the link is now in generation {}, with {}", next.pad.generation(), next.module);
    Ok(reply)
}
