//! The parent's end of a pad exchange.

use sealbus_crypto::{NotAuthentic, Pad, Secret, digest};
use sealbus_model::NodeId;

use super::mac::{Authenticator, MacInput};
use super::parent::{ParentContext, ParentLink, SwitchOutcome};
use crate::wire::pad::{PadNonce, ToChild, ToParent};

/// The parent's state in one pad exchange. It need not survive a crash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ParentExchange {
    node: NodeId,
    nonce: PadNonce,
    /// The parent's generation when it probed. If that has moved on, the child's answer may be stale, and would look
    /// like that of a restored child.
    probed: u32,
}

/// The pad that a child has proved to hold.
enum ChildPad {
    /// The parent's own, at some generation.
    Present,
    /// The one that the pending refill has made.
    Refilled(Pad),
    /// An earlier or a later one, of which the parent has only this tail. One of the two ends has been restored.
    Other(Pad),
}

impl ParentExchange {
    /// Begins an exchange, and returns the probe to send. `nonce` must be random and new.
    pub fn open(node: NodeId, link: &ParentLink, nonce: PadNonce) -> (Self, ToChild) {
        let generation = link.current.pad.generation();
        (Self { node, nonce, probed: generation }, ToChild::Probe { generation, nonce })
    }

    /// Whether a message comes from a holder of the link's pad. `root_keys` are as in [`ParentContext`].
    pub fn is_authentic(&self, link: &ParentLink, message: &ToParent, root_keys: &[Secret]) -> bool {
        self.authenticate(link, message, root_keys).is_ok()
    }

    /// Takes one message from the child. Returns the reply, which is `None` when the exchange is over, and any finding.
    pub fn handle(
        &self,
        link: &mut ParentLink,
        message: &ToParent,
        context: &ParentContext<'_>,
    ) -> Result<(Option<ToChild>, Option<SwitchOutcome>), NotAuthentic> {
        if link.current.pad.generation() != self.probed {
            return Ok((None, None));
        }
        match (message, self.authenticate(link, message, context.root_keys)?) {
            (ToParent::State { state, .. } | ToParent::Done { state, .. }, ChildPad::Refilled(pad)) => {
                Ok((None, Some(link.conclude_refill(pad, state))))
            }
            (ToParent::State { state, .. }, ChildPad::Other(tail)) => {
                Ok((None, link.refill_from_tail(tail, state, context)))
            }
            (ToParent::State { state, .. }, ChildPad::Present) => {
                if let Some(finding) = link.conclude(state) {
                    return Ok((None, Some(finding)));
                }
                let finding = link.plan(state, context);
                let Some(offer) = link.offer_for(state).cloned() else { return Ok((None, finding)) };
                let input = MacInput::Offer { generation: offer.generation, body: &digest(&[&offer.body]) };
                let mac = self.authenticator(&link.current.pad).sign(input)?;
                Ok((Some(ToChild::Offer { mac, offer, nonce: self.nonce }), finding))
            }
            (ToParent::Accept { nonce: child_nonce, share, .. }, _) => {
                let (offer, share) = (link.offer().ok_or(NotAuthentic)?, share.as_ref());
                let escrow = link.escrow_for(share, context.root_keys).ok_or(NotAuthentic)?;
                let (generation, body) = (offer.generation, &digest(&[&offer.body]));
                let input = MacInput::Commit { generation, body, child_nonce, share, escrow: &escrow };
                Ok((Some(ToChild::Commit { mac: self.authenticator(&link.current.pad).sign(input)?, escrow }), None))
            }
            (ToParent::Done { state, .. }, _) => Ok((None, link.conclude(state))),
        }
    }

    /// Checks a message's MAC under each pad that the child may have.
    fn authenticate(
        &self,
        link: &ParentLink,
        message: &ToParent,
        root_keys: &[Secret],
    ) -> Result<ChildPad, NotAuthentic> {
        let (state, input, mac, tail_mac) = match message {
            ToParent::State { state, mac, tail_mac } => {
                (state, MacInput::State { probed: self.probed, state }, mac, tail_mac.as_ref())
            }
            ToParent::Done { state, mac } => (state, MacInput::Done { state }, mac, None),
            ToParent::Accept { nonce: child_nonce, mac, share } => {
                let offer = link.offer().ok_or(NotAuthentic)?;
                let (generation, body) = (offer.generation, &digest(&[&offer.body]));
                let input = MacInput::Accept { generation, body, child_nonce, share: share.as_ref() };
                return self.authenticator(&link.current.pad).check(input, mac).map(|()| ChildPad::Present);
            }
        };
        let holds = |pad: &Pad, input, mac| self.authenticator(pad).check(input, mac).is_ok();
        if holds(&link.current.pad, input, mac) {
            return Ok(ChildPad::Present);
        }
        if let Some(pad) = link.pad_taken_by(state).filter(|pad| holds(pad, input, mac)) {
            return Ok(ChildPad::Refilled(pad));
        }
        let (tail_mac, tail) = tail_mac.zip(link.tail_of(state, root_keys)).ok_or(NotAuthentic)?;
        let input = MacInput::TailState { probed: self.probed, state, mac };
        holds(&tail, input, tail_mac).then_some(ChildPad::Other(tail)).ok_or(NotAuthentic)
    }

    fn authenticator<'a>(&self, pad: &'a Pad) -> Authenticator<'a> {
        Authenticator { pad, node: self.node, parent_nonce: self.nonce }
    }
}
