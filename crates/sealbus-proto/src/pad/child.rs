//! The child's end of a pad exchange.

use sealbus_crypto::exchange::{self, KeyShare};
use sealbus_crypto::{NotAuthentic, Pad, Secret, digest};
use sealbus_model::NodeId;

use super::mac::{Authenticator, MacInput};
use crate::wire;
use crate::wire::enrol::LinkPad;
use crate::wire::pad::{ModuleRefusal, Offer, OfferBody, PadNonce, Receipt, Refill, ToChild, ToParent};

/// Answers a key exchange, as [`exchange::respond`] does.
type Responder<'a> = dyn FnMut(&KeyShare) -> Result<(KeyShare, Secret), NotAuthentic> + 'a;

/// The child's state in one pad exchange. It need not survive a crash.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ChildExchange {
    node: NodeId,
    nonce: PadNonce,
    accepted: Option<Accepted>,
}

/// An offer that the child has accepted.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Accepted {
    offer: Offer,
    parent_nonce: PadNonce,
    /// In a refill: the child's half of the key exchange, and the pad that results.
    refill: Option<(KeyShare, Pad)>,
}

/// The driver's next step after a message from the parent.
#[derive(Debug)]
pub enum ChildStep {
    Reply(ToParent),
    /// Check any [`Installation::module`], call [`Installation::finish`], save the pad, and then send the reply.
    Install(Box<Installation>),
}

/// A switch that the parent has committed to. Only now may the body's module be looked at.
#[derive(Debug)]
pub struct Installation {
    body: OfferBody,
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
        self.handle_with(link, message, &mut exchange::respond)
    }

    /// Like `handle`, with the caller's own answer to a key exchange. ML-KEM draws its own randomness, and a model
    /// checker needs every step to repeat.
    pub fn handle_with(
        &mut self,
        link: &LinkPad,
        message: ToChild,
        respond: &mut Responder<'_>,
    ) -> Result<ChildStep, NotAuthentic> {
        let (node, child_nonce) = (self.node, &self.nonce);
        let authenticator = |parent_nonce| Authenticator { pad: &link.pad, node, parent_nonce };
        match message {
            ToChild::Probe { generation, nonce } => {
                let state = link.state();
                let mac = authenticator(nonce).sign(MacInput::State { probed: generation, state: &state })?;
                let input = MacInput::TailState { probed: generation, state: &state, mac: &mac };
                let tail_mac = Some(authenticator(nonce).sign(input)?);
                Ok(ChildStep::Reply(ToParent::State { state, mac, tail_mac }))
            }
            ToChild::Offer { offer, nonce, mac } => {
                let (generation, body) = (offer.generation, &digest(&[&offer.body]));
                link.pad.is_one_time_tag(generation, &offer.body, &offer.tag).then_some(()).ok_or(NotAuthentic)?;
                authenticator(nonce).check(MacInput::Offer { generation, body }, &mac)?;
                if generation == link.pad.generation() {
                    return done(link, &authenticator(nonce)).map(ChildStep::Reply);
                }
                let refill = answer_refill(link, decode_body(&offer, node)?, respond)?;
                let share = refill.as_ref().map(|(share, _)| share.clone());
                let input = MacInput::Accept { generation, body, child_nonce, share: share.as_ref() };
                let mac = authenticator(nonce).sign(input)?;
                self.accepted = Some(Accepted { offer, parent_nonce: nonce, refill });
                Ok(ChildStep::Reply(ToParent::Accept { nonce: self.nonce, mac, share }))
            }
            ToChild::Commit { mac, escrow } => {
                let Accepted { offer, parent_nonce, refill } = self.accepted.as_ref().ok_or(NotAuthentic)?;
                let (generation, body) = (offer.generation, digest(&[&offer.body]));
                let share = refill.as_ref().map(|(share, _)| share);
                let input = MacInput::Commit { generation, body: &body, child_nonce, share, escrow: &escrow };
                authenticator(*parent_nonce).check(input, &mac)?;
                if generation == link.pad.generation() {
                    return done(link, &authenticator(*parent_nonce)).map(ChildStep::Reply);
                }
                let (pad, refill) = match refill.clone() {
                    Some((share, pad)) => {
                        let first_generation = pad.generation();
                        (pad, Some(Refill { first_generation, share, escrow }.into()))
                    }
                    None => (link.pad.advanced_to(generation).ok_or(NotAuthentic)?, link.refill.clone()),
                };
                let receipt = Some(Receipt { body, refusal: None });
                let next = LinkPad { pad, module: link.module.clone(), receipt, refill };
                let body = decode_body(offer, node)?;
                Ok(ChildStep::Install(Installation { body, next, node, parent_nonce: *parent_nonce }.into()))
            }
        }
    }
}

impl Installation {
    /// The offer whose module is to be checked and installed. `None` in a refill, which changes no module.
    pub fn module(&self) -> Option<&OfferBody> {
        self.body.refill.is_none().then_some(&self.body)
    }

    /// Returns the pad to save, and the reply. The generation moves on even after a refusal, since its one-time key is
    /// spent.
    pub fn finish(self, refusal: Option<ModuleRefusal>) -> (LinkPad, ToParent) {
        let Self { body, mut next, node, parent_nonce } = self;
        match refusal {
            _ if body.refill.is_some() => {}
            Some(_) => next.receipt.iter_mut().for_each(|receipt| receipt.refusal = refusal),
            None => next.module = body.module,
        }
        let reply =
            done(&next, &Authenticator { pad: &next.pad, node, parent_nonce }).expect("a pad has its current slice");
        (next, reply)
    }
}

fn decode_body(offer: &Offer, node: NodeId) -> Result<OfferBody, NotAuthentic> {
    let is_ours = |body: &OfferBody| (body.node, body.generation) == (node, offer.generation);
    wire::decode(&offer.body).ok().filter(is_ours).ok_or(NotAuthentic)
}

/// Answers the key exchange in an offer, and derives the new pad. `None` if the offer is not of a refill.
fn answer_refill(
    link: &LinkPad,
    body: OfferBody,
    respond: &mut Responder<'_>,
) -> Result<Option<(KeyShare, Pad)>, NotAuthentic> {
    let Some(refill) = body.refill else { return Ok(None) };
    let (share, shared) = respond(&refill.share)?;
    Ok(Some((share, link.pad.refilled(body.generation, &shared, refill.generations).ok_or(NotAuthentic)?)))
}

fn done(link: &LinkPad, authenticator: &Authenticator<'_>) -> Result<ToParent, NotAuthentic> {
    let state = link.state();
    Ok(ToParent::Done { mac: authenticator.sign(MacInput::Done { state: &state })?, state })
}
