//! The link cipher, which a management message goes through inside the Noise channel: the link's module, then a MAC.

use sealbus_crypto::Secret;
use sealbus_crypto::module::{Failure, KeyedTransform, Transform};
use sealbus_crypto::pad::MacKey;

use crate::wire::pad::ChannelKeys;

const MAC_BYTES: usize = 32;

/// The direction of a packet on a management link.
#[derive(Debug, Clone, Copy)]
pub enum Direction {
    /// From the node to its authority.
    Up = 0,
    Down = 1,
}

/// The keyed module and MAC for one direction of one connection.
pub struct LinkCipher {
    module: Box<dyn KeyedTransform>,
    /// It is expanded for each packet, since that takes a kilobyte and most links are idle.
    mac_key: Secret,
}

impl LinkCipher {
    /// Derives the keys for one direction. `session` is the handshake's hash, which no other connection has.
    pub fn new(keys: &ChannelKeys, module: &dyn Transform, session: &[u8], direction: Direction) -> Self {
        let context = [session, &[direction as u8]];
        Self {
            module: module.with_idle_key(&keys.module_key.derive("sealbus/v1/link-session", &context)),
            mac_key: keys.voucher.derive("sealbus/v1/link-mac", &context),
        }
    }

    /// Transforms the packet and appends its MAC. `number` counts this direction's packets.
    pub fn wrap(&mut self, number: u64, packet: &mut Vec<u8>) -> Result<(), Failure> {
        self.module.forward(number, &[], packet)?;
        packet.extend(MacKey::new(&self.mac_key).sign(&[&number.to_be_bytes(), packet]).0);
        Ok(())
    }

    /// Checks and removes the MAC, and then reverses the transform.
    pub fn unwrap(&mut self, number: u64, packet: &mut Vec<u8>) -> Result<(), Failure> {
        let mac = packet.split_off(packet.len().checked_sub(MAC_BYTES).ok_or(Failure::NotAuthentic)?);
        MacKey::new(&self.mac_key)
            .verifies(&[&number.to_be_bytes(), packet], &mac)
            .then_some(())
            .ok_or(Failure::NotAuthentic)?;
        self.module.reverse(number, &[], packet)
    }
}
