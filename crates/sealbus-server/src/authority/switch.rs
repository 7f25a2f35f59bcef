//! The authority's side of a pad conversation, and the modules that its links run.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_authority::{State, Trouble};
use sealbus_crypto::module::{Misbehaviour, Obstacle, Transform};
use sealbus_crypto::stack::{Layer, Modules, Unusable};
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, NodeId};
use sealbus_net::socket::{HANDSHAKE_TIMEOUT, SWITCH_TIMEOUT, within};
use sealbus_net::{FrameReader, FrameWriter, HandshakePermit, blocking};
use sealbus_proto::pad::ParentTalk;
use sealbus_proto::wire;
use sealbus_proto::wire::management::HandshakeError;
use sealbus_proto::wire::pad::{MAX_UP_BYTES, ToChild, ToParent};
use sealbus_wasm::ModuleCache;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::Authority;

/// An acceptance, and word that it is done.
const MAX_LATER_MESSAGES: usize = 2;

pub(super) async fn converse(
    authority: &Authority,
    id: NodeId,
    mut stream: TcpStream,
    permit: HandshakePermit,
) -> io::Result<()> {
    let state = authority.state().await.map_err(io::Error::other)?;
    let Some(node) = state.node(id).filter(|node| node.has_joined()) else {
        return stream.write_u8(HandshakeError::Unknown as u8).await;
    };
    let (talk, probe) = ParentTalk::open(id, &node.link, FixedBytes(SystemEntropy.id()));
    stream.write_u8(0).await?;
    let (read, write) = stream.into_split();
    let (mut reader, mut writer) = (FrameReader::new(read), FrameWriter::new(write));
    let mut exchange = async |message: ToChild| -> io::Result<Option<ToChild>> {
        writer.send(&wire::encode(&message)).await?;
        let answer: ToParent = wire::decode(&reader.read(MAX_UP_BYTES).await?).map_err(io::Error::other)?;
        // An outsider gets no further than this, and so never holds up a change.
        if matches!(message, ToChild::Probe { .. }) {
            talk.handle(&mut node.link.clone(), &answer, &|_, _| None).map_err(io::Error::other)?;
        }
        let committed = authority.change(|draft| draft.talk_pad(id, &talk, &answer)).await;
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

pub(super) struct LinkModules {
    module_cache: Arc<ModuleCache>,
    last_misbehaviour: Arc<Mutex<BTreeMap<String, Misbehaviour>>>,
}

impl LinkModules {
    pub(super) fn new() -> Self {
        let last_misbehaviour = Arc::new(Mutex::new(BTreeMap::new()));
        let record = last_misbehaviour.clone();
        Self {
            module_cache: ModuleCache::new(move |name, cause| _ = record.lock().insert(name.to_owned(), cause)).into(),
            last_misbehaviour,
        }
    }

    pub(super) async fn load(&self, state: &State, layer: &Layer) -> Result<Arc<dyn Transform>, Unusable> {
        let Some(hash) = layer.hash else { return Modules::default().transform(layer) };
        if !state.is_approved(&hash) {
            return Err(Unusable { module: layer.name.clone(), obstacle: Obstacle::Unapproved });
        }
        if !self.module_cache.has(&hash) {
            state
                .module(&hash)
                .and_then(|module| module.package())
                .into_iter()
                .for_each(|package| self.module_cache.add(package));
        }
        let (modules, layer) = (
            Modules { library: Some(self.module_cache.clone()), banned: state.settings().banned.clone() },
            layer.clone(),
        );
        blocking(move || modules.transform(&layer)).await
    }

    /// For a link whose module has just failed.
    pub(super) fn trouble_with(&self, layer: &Layer) -> Trouble {
        let misbehaviour = self.last_misbehaviour.lock().get(&layer.name).copied();
        Trouble::LinkModule {
            module: layer.name.clone(),
            misbehaviour: misbehaviour.unwrap_or(Misbehaviour::Unloadable),
        }
    }
}
