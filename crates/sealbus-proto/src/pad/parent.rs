//! The parent's saved state of a link's pad, and its end of a pad exchange.

use sealbus_crypto::stack::Layer;
use sealbus_crypto::{NotAuthentic, digest};
use sealbus_model::NodeId;
use serde::{Deserialize, Serialize};

use super::mac::{Authenticator, MacInput};
use crate::wire;
use crate::wire::enrol::LinkPad;
use crate::wire::pad::{ModuleRefusal, Offer, OfferBody, PadNonce, PadState, ToChild, ToParent};

/// How many slices a restored parent skips, since it may have tagged offers with them and forgotten.
const RESTORE_MARGIN: u32 = 2;
/// How many slices an operator cannot spend, so that either end can still come back from a backup.
pub const RESERVED_SLICES: u32 = RESTORE_MARGIN + 1;
/// The most times that a link is moved on for a child that seems restored. Two copies of a home would each look
/// restored in turn, until the pad was gone.
const MAX_RECOVERIES: u8 = 3;

/// The parent's saved state of one link: its pad, and any switch that is wanted or under way.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ParentLink {
    pub current: LinkPad,
    /// The switch that an operator has asked for. It takes no slice until the child has reported its state, and until
    /// then a later request replaces it.
    #[serde(rename = "wish")]
    request: Option<SwitchRequest>,
    /// The offer that the child has yet to confirm, with the module in it.
    offer: Option<(Offer, Layer)>,
    /// How many times the child has seemed restored since the operator's last request.
    recoveries: u8,
    /// Whether this state comes from a backup, so that any slice up to a little past the child's may have been used.
    is_restored: bool,
}

/// An operator's request for a switch.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SwitchRequest {
    /// Move to a new key.
    Rekey,
    /// Move to a new key and this module.
    Remodule(Layer),
}

/// An outcome of a pad exchange that an operator should know of.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SwitchOutcome {
    Switched,
    /// The link has its new key, but the child refused the module.
    Refused {
        module: Layer,
        refusal: ModuleRefusal,
    },
    /// The child is behind, as if its home had been restored from a backup.
    ChildRestored,
    /// The child is ahead, as if the parent had been restored from a backup.
    ParentRestored,
    /// The child has seemed restored too often, so two copies of its home are probably in use.
    Contested,
    /// The pad has too few slices left for the switch.
    Exhausted,
}

impl ParentLink {
    pub fn new(current: LinkPad) -> Self {
        Self { current, request: None, offer: None, recoveries: 0, is_restored: false }
    }

    /// Whether a child may connect with this generation's key. A key is refused from the moment that a switch is
    /// requested.
    pub fn admits(&self, generation: u32) -> bool {
        self.is_settled() && self.current.pad.generation() == generation
    }

    /// Whether no switch is wanted or under way.
    pub fn is_settled(&self) -> bool {
        self.request.is_none() && self.offer.is_none() && !self.is_restored
    }

    /// The module that the link will have once it is settled.
    pub fn intended_module(&self) -> &Layer {
        match (&self.request, &self.offer) {
            (Some(SwitchRequest::Remodule(module)), _) | (_, Some((_, module))) => module,
            _ => &self.current.module,
        }
    }

    /// How many more switches an operator can ask for, counting any that has yet to be offered.
    pub fn switches_left(&self) -> u32 {
        let reached = self.offer.as_ref().map_or(self.current.pad.generation(), |(offer, _)| offer.generation);
        (self.current.pad.last_generation() - reached).saturating_sub(RESERVED_SLICES)
    }

    /// Requests a switch. Returns false, and changes nothing, if the pad is used up.
    pub fn request_switch(&mut self, request: SwitchRequest) -> bool {
        if self.switches_left() > 0 && (request != SwitchRequest::Rekey || self.request.is_none()) {
            (self.request, self.recoveries) = (Some(request), 0);
        }
        self.switches_left() > 0
    }

    /// Marks the link as having come out of a backup. It then admits nobody until it has moved well past where it was.
    pub fn mark_restored(&mut self) {
        self.is_restored = true;
    }

    /// Completes the switch, if the child's state shows that it has taken the offer.
    fn conclude(&mut self, state: &PadState) -> Option<SwitchOutcome> {
        let (offer, module) = self.offer.as_ref()?;
        let receipt = state.receipt.filter(|receipt| receipt.body == digest(&[&offer.body]))?;
        (receipt.refusal.is_some() || state.module == *module).then_some(())?;
        let pad = self.current.pad.advanced_to(offer.generation).filter(|_| state.generation == offer.generation)?;
        let finding = receipt
            .refusal
            .map_or(SwitchOutcome::Switched, |refusal| SwitchOutcome::Refused { module: module.clone(), refusal });
        (self.current, self.offer) = (LinkPad { pad, module: state.module.clone(), receipt: state.receipt }, None);
        Some(finding)
    }

    /// Makes an offer for a child in this state, if one is needed.
    fn plan(&mut self, state: &PadState, body_for: &dyn Fn(u32, &Layer) -> Option<OfferBody>) -> Option<SwitchOutcome> {
        let own = self.current.state();
        // A restored child can take an offer a second time, and decide differently about its module.
        let [theirs, ours] = [state, &own].map(|state| state.receipt.map(|receipt| receipt.body));
        let is_behind = state.generation < own.generation || (state.generation == own.generation && theirs == ours);
        let requested = if let Some(SwitchRequest::Remodule(module)) = &self.request { Some(module) } else { None };
        let (generation, finding) = match &self.offer {
            offer if self.is_restored => {
                let reached = offer.as_ref().map_or(own.generation, |(offer, _)| offer.generation);
                (reached.max(state.generation).saturating_add(1 + RESTORE_MARGIN), None)
            }
            // A module that the child cannot take must not block the one meant to replace it.
            Some((offer, _)) if state.generation < offer.generation => (requested.map(|_| offer.generation + 1)?, None),
            None if *state == own => (self.request.as_ref().map(|_| own.generation + 1)?, None),
            None if is_behind && self.recoveries >= MAX_RECOVERIES => return Some(SwitchOutcome::Contested),
            None if is_behind => (own.generation + 1, Some(SwitchOutcome::ChildRestored)),
            _ => (state.generation.saturating_add(1 + RESTORE_MARGIN), Some(SwitchOutcome::ParentRestored)),
        };
        if generation > self.current.pad.last_generation() {
            return Some(SwitchOutcome::Exhausted);
        }
        // A restored parent must not take the link back to a module that was replaced, and its request may be as old.
        let is_ahead =
            finding == Some(SwitchOutcome::ParentRestored) || (self.is_restored && state.generation > own.generation);
        let (newer, intended) =
            (Some(&state.module).filter(|_| is_ahead), self.is_restored.then(|| self.intended_module()));
        let candidates = [newer, requested, intended, Some(&own.module), Some(&Layer::default_cipher())];
        let body = candidates.into_iter().flatten().find_map(|module| body_for(generation, module))?;
        let encoded = wire::encode(&body);
        let tag = self.current.pad.one_time_tag(generation, &encoded)?;
        self.recoveries += u8::from(finding == Some(SwitchOutcome::ChildRestored));
        (self.offer, self.request) = (Some((Offer { generation, body: encoded.into(), tag }, body.module)), None);
        self.is_restored = false;
        finding
    }
}

/// The parent's state in one pad exchange. It need not survive a crash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ParentExchange {
    node: NodeId,
    nonce: PadNonce,
    /// The parent's generation when it probed. If that has moved on, the child's answer may be stale, and would look
    /// like that of a restored child.
    probed: u32,
}

impl ParentExchange {
    /// Begins an exchange, and returns the probe to send. `nonce` must be random and new.
    pub fn open(node: NodeId, link: &ParentLink, nonce: PadNonce) -> (Self, ToChild) {
        let generation = link.current.pad.generation();
        (Self { node, nonce, probed: generation }, ToChild::Probe { generation, nonce })
    }

    /// Takes one message from the child. Returns the reply, which is `None` when the exchange is over, and any finding.
    /// `body_for` makes an offer's body for a generation and a module, or `None` if the parent lacks the module.
    pub fn handle(
        &self,
        link: &mut ParentLink,
        message: &ToParent,
        body_for: &dyn Fn(u32, &Layer) -> Option<OfferBody>,
    ) -> Result<(Option<ToChild>, Option<SwitchOutcome>), NotAuthentic> {
        if link.current.pad.generation() != self.probed {
            return Ok((None, None));
        }
        match message {
            ToParent::State { state, mac } => {
                self.authenticator(link).check(MacInput::State { probed: self.probed, state }, mac)?;
                if let Some(finding) = link.conclude(state) {
                    return Ok((None, Some(finding)));
                }
                let finding = link.plan(state, body_for);
                let is_due = |(offer, _): &(Offer, Layer)| offer.generation > state.generation && !link.is_restored;
                let Some((offer, _)) = link.offer.clone().filter(is_due) else {
                    return Ok((None, finding));
                };
                let input = MacInput::Offer { generation: offer.generation, body: &digest(&[&offer.body]) };
                Ok((
                    Some(ToChild::Offer { mac: self.authenticator(link).sign(input)?, offer, nonce: self.nonce }),
                    finding,
                ))
            }
            ToParent::Accept { nonce: child_nonce, mac } => {
                let (offer, _) = link.offer.as_ref().ok_or(NotAuthentic)?;
                let (generation, body) = (offer.generation, &digest(&[&offer.body]));
                self.authenticator(link).check(MacInput::Accept { generation, body, child_nonce }, mac)?;
                let mac = self.authenticator(link).sign(MacInput::Commit { generation, body, child_nonce })?;
                Ok((Some(ToChild::Commit { mac }), None))
            }
            ToParent::Done { state, mac } => {
                self.authenticator(link).check(MacInput::Done { state }, mac)?;
                Ok((None, link.conclude(state)))
            }
        }
    }

    fn authenticator<'a>(&self, link: &'a ParentLink) -> Authenticator<'a> {
        Authenticator { pad: &link.current.pad, node: self.node, parent_nonce: self.nonce }
    }
}
