//! The limits of reusable invites at one server, and the numbers of the nodes that join with them.

use std::collections::BTreeMap;
use std::time::Duration;

use sealbus_crypto::Entropy;
use sealbus_model::{NodeId, SignerId, Time};
use sealbus_proto::wire::management::HandshakeError;

use super::Observation;
use crate::identity::tables::Node;

/// The joins that one invite is allowed in a second. It can save up two seconds' worth.
pub const JOINS_PER_SECOND: u32 = 100;
const SAVED_TIME: Duration = Duration::from_secs(2);

/// The use of each reusable invite since this server started. Its times are of a monotonic clock.
#[derive(Debug, Default)]
pub struct Admissions(BTreeMap<NodeId, Usage>);

#[derive(Debug, Default)]
struct Usage {
    /// The last number that was given out. The first is random, so that no other server or restored copy repeats one.
    last_number: Option<u64>,
    /// When the joins so far would be over, at the rate that is allowed.
    busy_until: Option<Time>,
    /// How many links each node has. One that reconnects has two for a moment.
    links: BTreeMap<u64, u32>,
    uncounted: u64,
}

impl Admissions {
    /// Refuses a link from this instance, or with zero a join, if the invite is at a limit. It changes nothing, since
    /// the other end has yet to prove that it holds the invite.
    pub fn check(&self, invite: &Node, instance: u64, now: Time) -> Result<(), HandshakeError> {
        let (Some(terms), Some(usage)) = (&invite.reusable, self.0.get(&invite.id)) else { return Ok(()) };
        if usage.links.len() >= terms.max_nodes as usize && !usage.links.contains_key(&instance) {
            return Err(HandshakeError::Full);
        }
        let is_too_fast = instance == 0 && usage.busy_until >= Some(now + SAVED_TIME);
        if is_too_fast { Err(HandshakeError::TooFast) } else { Ok(()) }
    }

    /// Counts a join, and numbers its node.
    pub fn admit(&mut self, invite: NodeId, now: Time, entropy: &mut dyn Entropy) -> SignerId {
        let usage = self.0.entry(invite).or_default();
        let instance = usage.last_number.unwrap_or_else(|| (u128::from_be_bytes(entropy.id()) >> 65) as u64) + 1;
        usage.last_number = Some(instance);
        usage.busy_until =
            Some(usage.busy_until.map_or(now, |until| until.max(now)) + Duration::from_secs(1) / JOINS_PER_SECOND);
        usage.uncounted += 1;
        SignerId { node: invite, instance }
    }

    /// Counts a link that has been authenticated, unless others have taken the room meanwhile.
    pub fn open(&mut self, invite: &Node, instance: u64, now: Time) -> Result<(), HandshakeError> {
        self.check(invite, instance, now)?;
        *self.0.entry(invite.id).or_default().links.entry(instance).or_default() += 1;
        Ok(())
    }

    /// Ends what `open` began.
    pub fn close(&mut self, signer: SignerId) {
        if let Some(Usage { links, .. }) = self.0.get_mut(&signer.node) {
            let others = links.remove(&signer.instance).filter(|count| *count > 1);
            links.extend(others.map(|count| (signer.instance, count - 1)));
        }
    }

    /// The joins since the last call.
    pub fn take_observations(&mut self) -> Vec<Observation> {
        let new = self.0.iter_mut().filter(|(_, usage)| usage.uncounted > 0);
        new.map(|(id, usage)| Observation::Joins { invite: *id, count: std::mem::take(&mut usage.uncounted) }).collect()
    }
}
