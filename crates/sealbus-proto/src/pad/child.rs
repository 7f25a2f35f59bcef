//! The child's end of a pad exchange.

use sealbus_crypto::{NotAuthentic, digest};
use sealbus_model::NodeId;

use super::mac::{Authenticator, MacInput};
use crate::wire;
use crate::wire::enrol::LinkPad;
use crate::wire::pad::{ModuleRefusal, Offer, OfferBody, PadNonce, Receipt, ToChild, ToParent};

/// The child's state in one pad exchange. It need not survive a crash.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ChildExchange {
    node: NodeId,
    nonce: PadNonce,
    /// The offer that the child has accepted, with the parent's nonce.
    accepted: Option<(Offer, PadNonce)>,
}

/// The driver's next step after a message from the parent.
#[derive(Debug)]
pub enum ChildStep {
    Reply(ToParent),
    /// Check the offered module, call [`Installation::finish`], save the pad, and then send the reply.
    Install(Installation),
}

/// A switch that the parent has committed to. Only now may the body's module be looked at.
#[derive(Debug)]
pub struct Installation {
    pub body: OfferBody,
    next: LinkPad,
    node: NodeId,
    parent_nonce: PadNonce,
}

impl ChildExchange {
    /// Begins an exchange. `nonce` must be random and new.
    pub fn new(node: NodeId, nonce: PadNonce) -> Self {
        Self { node, nonce, accepted: None }
    }

    /// Takes one message from the parent. `link` is the pad as it is saved now, since another process in the home may
    /// have moved it after the last call.
    pub fn handle(&mut self, link: &LinkPad, message: ToChild) -> Result<ChildStep, NotAuthentic> {
        let (node, child_nonce) = (self.node, &self.nonce);
        let authenticator = |parent_nonce| Authenticator { pad: &link.pad, node, parent_nonce };
        match message {
            ToChild::Probe { generation, nonce } => {
                let state = link.state();
                let mac = authenticator(nonce).sign(MacInput::State { probed: generation, state: &state })?;
                Ok(ChildStep::Reply(ToParent::State { state, mac }))
            }
            ToChild::Offer { offer, nonce, mac } => {
                let (generation, body) = (offer.generation, &digest(&[&offer.body]));
                link.pad.is_one_time_tag(generation, &offer.body, &offer.tag).then_some(()).ok_or(NotAuthentic)?;
                authenticator(nonce).check(MacInput::Offer { generation, body }, &mac)?;
                if generation == link.pad.generation() {
                    return done(link, &authenticator(nonce)).map(ChildStep::Reply);
                }
                let mac = authenticator(nonce).sign(MacInput::Accept { generation, body, child_nonce })?;
                self.accepted = Some((offer, nonce));
                Ok(ChildStep::Reply(ToParent::Accept { nonce: self.nonce, mac }))
            }
            ToChild::Commit { mac } => {
                let (offer, parent_nonce) = self.accepted.as_ref().ok_or(NotAuthentic)?;
                let (generation, body) = (offer.generation, digest(&[&offer.body]));
                authenticator(*parent_nonce).check(MacInput::Commit { generation, body: &body, child_nonce }, &mac)?;
                if generation == link.pad.generation() {
                    return done(link, &authenticator(*parent_nonce)).map(ChildStep::Reply);
                }
                let next = LinkPad {
                    pad: link.pad.advanced_to(generation).ok_or(NotAuthentic)?,
                    module: link.module.clone(),
                    receipt: Some(Receipt { body, refusal: None }),
                };
                let is_ours = |body: &OfferBody| (body.node, body.generation) == (node, generation);
                let body = wire::decode(&offer.body).ok().filter(is_ours).ok_or(NotAuthentic)?;
                Ok(ChildStep::Install(Installation { body, next, node, parent_nonce: *parent_nonce }))
            }
        }
    }
}

impl Installation {
    /// Returns the pad to save, and the reply. The generation moves on even after a refusal, since its one-time key is
    /// spent.
    pub fn finish(self, refusal: Option<ModuleRefusal>) -> (LinkPad, ToParent) {
        let Self { body, mut next, node, parent_nonce } = self;
        next.receipt.iter_mut().for_each(|receipt| receipt.refusal = refusal);
        if refusal.is_none() {
            next.module = body.module;
        }
        let reply =
            done(&next, &Authenticator { pad: &next.pad, node, parent_nonce }).expect("a pad has its current slice");
        (next, reply)
    }
}

fn done(link: &LinkPad, authenticator: &Authenticator<'_>) -> Result<ToParent, NotAuthentic> {
    let state = link.state();
    Ok(ToParent::Done { mac: authenticator.sign(MacInput::Done { state: &state })?, state })
}
