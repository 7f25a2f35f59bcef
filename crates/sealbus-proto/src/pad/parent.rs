//! The parent's saved state of a link's pad, and the offers that it makes.

use bytes::Bytes;
use sealbus_crypto::exchange::{KeyShare, Mailbox};
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Pad, Secret, digest};
use serde::{Deserialize, Serialize};

use super::refill::PadHistory;
use crate::wire;
use crate::wire::enrol::LinkPad;
use crate::wire::pad::{ModuleRefusal, Offer, OfferBody, PadState, RefillOffer};

/// How many slices a restored parent skips, since it may have tagged offers with them and forgotten.
const RESTORE_MARGIN: u32 = 2;
/// How many slices do not count as switches that are left, since a recovery from a backup may take them.
const RESERVED_SLICES: u32 = RESTORE_MARGIN + 1;
/// A pad is low when no more than this part of it is left.
const LOW_FRACTION: u32 = 4;
/// The most times that a link is moved on for a child that seems restored. Two copies of a home would each look
/// restored in turn, for ever.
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
    /// The refill that an operator has asked for, until it is offered.
    #[serde(default)]
    refill_request: Option<OlderCopies>,
    /// If `offer` is of a refill: the private key of its exchange, and what it does to older copies of the child.
    #[serde(default)]
    refill: Option<(Mailbox, OlderCopies)>,
    /// `None` while the link has the pad of its enrolment, and no refill has been offered.
    #[serde(default)]
    history: Option<PadHistory>,
}

/// What a refill does to copies of the child's home that have an earlier pad.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OlderCopies {
    /// They can come back, as restored homes.
    Admitted,
    ShutOut,
}

/// What the parent's driver provides for one message of an exchange.
pub struct ParentContext<'a> {
    /// Makes an offer's body for a generation and a module, or `None` if the parent lacks the module.
    pub body_for: &'a dyn Fn(u32, &Layer) -> Option<OfferBody>,
    /// A new key pair, which is used if a refill is offered.
    pub exchange_key: &'a Mailbox,
    /// A key of each of the parent's last few roots, the present one first.
    pub root_keys: &'a [Secret],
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
    /// The link has a new pad.
    Refilled,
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
    /// The numbers of generations have run out.
    Exhausted,
}

impl ParentLink {
    pub fn new(current: LinkPad) -> Self {
        let (request, offer, recoveries, is_restored, refill_request, refill, history) = Default::default();
        Self { current, request, offer, recoveries, is_restored, refill_request, refill, history }
    }

    /// Whether a child may connect with this generation's key. A key is refused from the moment that a switch is
    /// requested.
    pub fn admits(&self, generation: u32) -> bool {
        self.is_settled() && self.current.pad.generation() == generation
    }

    /// Whether no switch is wanted or under way.
    pub fn is_settled(&self) -> bool {
        self.request.is_none() && self.refill_request.is_none() && self.offer.is_none() && !self.is_restored
    }

    /// Whether a refill is wanted or under way.
    pub fn is_refilling(&self) -> bool {
        self.refill_request.is_some() || self.refill.is_some()
    }

    /// The module that the link will have once it is settled.
    pub fn intended_module(&self) -> &Layer {
        match (&self.request, &self.offer) {
            (Some(SwitchRequest::Remodule(module)), _) | (_, Some((_, module))) => module,
            _ => &self.current.module,
        }
    }

    /// How many more switches the present pad has slices for, counting any that has yet to be offered.
    pub fn switches_left(&self) -> u32 {
        self.switches_left_at(self.reached())
    }

    /// Whether the pad is low. A switch that would make it so is made as a refill, so only an earlier release leaves
    /// one low for long.
    pub fn is_low(&self) -> bool {
        self.refill.is_none() && self.is_low_at(self.reached())
    }

    /// Requests a switch.
    pub fn request_switch(&mut self, request: SwitchRequest) {
        if request != SwitchRequest::Rekey || self.request.is_none() {
            (self.request, self.recoveries) = (Some(request), 0);
        }
    }

    /// Requests a new pad.
    pub fn request_refill(&mut self, older_copies: OlderCopies) {
        (self.refill_request, self.recoveries) = (self.refill_request.max(Some(older_copies)), 0);
        // Otherwise a copy with an earlier pad could take the refill, and shut out the node itself.
        if let (OlderCopies::ShutOut, Some(history)) = (older_copies, &mut self.history) {
            history.retire_before(&self.current.pad);
        }
    }

    /// Marks the link as having come out of a backup. It then admits nobody until it has moved well past where it was.
    pub fn mark_restored(&mut self) {
        self.is_restored = true;
    }

    /// The offer that the child has yet to confirm.
    pub(super) fn offer(&self) -> Option<&Offer> {
        self.offer.as_ref().map(|(offer, _)| offer)
    }

    /// The offer to send to a child in this state.
    pub(super) fn offer_for(&self, state: &PadState) -> Option<&Offer> {
        self.offer().filter(|offer| offer.generation > state.generation && (!self.is_restored || self.refill.is_some()))
    }

    /// Completes the switch, if the child's state shows that it has taken the offer.
    pub(super) fn conclude(&mut self, state: &PadState) -> Option<SwitchOutcome> {
        let (offer, module) = self.offer.as_ref().filter(|_| self.refill.is_none())?;
        let receipt = state.receipt.filter(|receipt| receipt.body == digest(&[&offer.body]))?;
        (receipt.refusal.is_some() || state.module == *module).then_some(())?;
        let pad = self.current.pad.advanced_to(offer.generation).filter(|_| state.generation == offer.generation)?;
        let finding = receipt
            .refusal
            .map_or(SwitchOutcome::Switched, |refusal| SwitchOutcome::Refused { module: module.clone(), refusal });
        self.follow_child(pad, state);
        Some(finding)
    }

    /// Makes an offer for a child in this state, if one is needed.
    pub(super) fn plan(&mut self, state: &PadState, context: &ParentContext<'_>) -> Option<SwitchOutcome> {
        let own = self.current.state();
        // A restored child can take an offer a second time, and decide differently about its module.
        let [theirs, ours] = [state, &own].map(|state| state.receipt.map(|receipt| receipt.body));
        let is_behind = state.generation < own.generation || (state.generation == own.generation && theirs == ours);
        let requested = if let Some(SwitchRequest::Remodule(module)) = &self.request { Some(module) } else { None };
        let (generation, finding) = match &self.offer {
            // A refill stays on offer, since the child may be taking it at this moment.
            Some((offer, _)) if self.refill.is_some() && state.generation < offer.generation => return None,
            _ if self.is_restored => (self.reached().max(state.generation).saturating_add(1 + RESTORE_MARGIN), None),
            // A module that the child cannot take must not block the one meant to replace it.
            Some((offer, _)) if state.generation < offer.generation => (requested.map(|_| offer.generation + 1)?, None),
            None if *state == own => ((!self.is_settled()).then_some(own.generation + 1)?, None),
            None if is_behind && self.recoveries >= MAX_RECOVERIES => return Some(SwitchOutcome::Contested),
            None if is_behind => (own.generation + 1, Some(SwitchOutcome::ChildRestored)),
            _ => (state.generation.saturating_add(1 + RESTORE_MARGIN), Some(SwitchOutcome::ParentRestored)),
        };
        // A restored parent must not take the link back to a module that was replaced, and its request may be as old.
        let is_ahead =
            finding == Some(SwitchOutcome::ParentRestored) || (self.is_restored && state.generation > own.generation);
        let (newer, intended) =
            (Some(&state.module).filter(|_| is_ahead), self.is_restored.then(|| self.intended_module()));
        // The slice after the last generation keys no link, so it is always there for a refill.
        let generation = generation.min(self.current.pad.last_generation() + 1);
        let body = self.choose_body(generation, [newer, requested, intended], context)?;
        self.make_offer(body, self.is_refilling() || self.is_low_at(generation), finding, context)
    }

    /// The tail of the pad that a child in this state claims to have, if such a pad is accepted.
    pub(super) fn tail_of(&self, state: &PadState, root_keys: &[Secret]) -> Option<Pad> {
        self.history().tail_of(state, root_keys)
    }

    /// Moves to the tail of the child's pad, and offers a refill from there.
    pub(super) fn refill_from_tail(
        &mut self,
        tail: Pad,
        state: &PadState,
        context: &ParentContext<'_>,
    ) -> Option<SwitchOutcome> {
        let mut history = self.history();
        let is_ahead = history.note(&tail);
        if !is_ahead && self.recoveries >= MAX_RECOVERIES {
            return Some(SwitchOutcome::Contested);
        }
        let modules = [Some(&state.module).filter(|_| is_ahead), Some(self.intended_module())];
        let body = self.choose_body(tail.last_generation() + 1, modules, context)?;
        let finding = if is_ahead { SwitchOutcome::ParentRestored } else { SwitchOutcome::ChildRestored };
        let finding = Some(finding).filter(|_| !self.is_restored);
        (self.current.pad, self.current.receipt, self.history) = (tail, None, Some(history));
        self.make_offer(body, true, finding, context)
    }

    /// The escrow to commit to, for a child that has accepted the offer with this share. `None` if the share is wrong.
    pub(super) fn escrow_for(&self, share: Option<&KeyShare>, root_keys: &[Secret]) -> Option<Vec<Bytes>> {
        if self.refill.is_none() {
            return Some(Vec::new());
        }
        Some(self.history().escrow(&self.pad_from(share?)?, root_keys))
    }

    /// The new pad, if the child's state claims that it has just taken the refill that is on offer.
    pub(super) fn pad_taken_by(&self, state: &PadState) -> Option<Pad> {
        let offer = self.offer().filter(|_| self.refill.is_some())?;
        (state.receipt?.body == digest(&[&offer.body])).then_some(())?;
        self.pad_from(&state.refill.as_ref()?.share).filter(|pad| pad.generation() == state.generation)
    }

    /// Completes the refill that has made this pad.
    pub(super) fn conclude_refill(&mut self, pad: Pad, state: &PadState) -> SwitchOutcome {
        let (mut history, intended) = (self.history(), self.intended_module().clone());
        history.note(&pad);
        if let Some((_, OlderCopies::ShutOut)) = self.refill.take() {
            history.retire_before(&pad);
        }
        if intended != state.module {
            self.request = Some(SwitchRequest::Remodule(intended));
        }
        self.history = Some(history);
        self.follow_child(pad, state);
        SwitchOutcome::Refilled
    }

    fn follow_child(&mut self, pad: Pad, state: &PadState) {
        let PadState { module, receipt, refill, .. } = state.clone();
        (self.current, self.offer) = (LinkPad { pad, module, receipt, refill }, None);
    }

    /// The pad that the refill on offer makes with the child's share.
    fn pad_from(&self, share: &KeyShare) -> Option<Pad> {
        let ((key, _), offer) = self.refill.as_ref().zip(self.offer())?;
        let refill = wire::decode::<OfferBody>(&offer.body).ok()?.refill?;
        self.current.pad.refilled(offer.generation, &key.finish(share).ok()?, refill.generations)
    }

    /// The body for the first module that the parent has: one of those `preferred`, the present one, or the default.
    fn choose_body<const N: usize>(
        &self,
        generation: u32,
        preferred: [Option<&Layer>; N],
        context: &ParentContext<'_>,
    ) -> Option<OfferBody> {
        let fallbacks = [&self.current.module, &Layer::default_cipher()];
        preferred.into_iter().flatten().chain(fallbacks).find_map(|module| (context.body_for)(generation, module))
    }

    /// Saves an offer in place of any request. A refill leaves the body's module to a switch of its own, so that no
    /// module can hold it up.
    fn make_offer(
        &mut self,
        mut body: OfferBody,
        is_refill: bool,
        finding: Option<SwitchOutcome>,
        context: &ParentContext<'_>,
    ) -> Option<SwitchOutcome> {
        let (generation, module) = (body.generation, body.module.clone());
        if is_refill {
            let history = self.history();
            let Some(generations) = history.next_generations() else { return Some(SwitchOutcome::Exhausted) };
            let refill = Some(RefillOffer { share: context.exchange_key.address().clone(), generations });
            body = OfferBody { signed_package: None, successions: Vec::new(), refill, ..body };
            let older_copies = self.refill_request.take().max(self.refill.take().map(|(_, older)| older));
            self.refill = Some((context.exchange_key.clone(), older_copies.unwrap_or(OlderCopies::Admitted)));
            self.history = Some(history);
        }
        let encoded = wire::encode(&body);
        let tag = self.current.pad.one_time_tag(generation, &encoded)?;
        self.recoveries += u8::from(finding == Some(SwitchOutcome::ChildRestored));
        (self.offer, self.request) = (Some((Offer { generation, body: encoded.into(), tag }, module)), None);
        self.is_restored = false;
        finding
    }

    fn history(&self) -> PadHistory {
        self.history.clone().unwrap_or_else(|| PadHistory::new(&self.current.pad))
    }

    /// The last generation whose slice has been spent.
    fn reached(&self) -> u32 {
        self.offer().map_or(self.current.pad.generation(), |offer| offer.generation)
    }

    fn switches_left_at(&self, generation: u32) -> u32 {
        self.current.pad.last_generation().saturating_sub(generation).saturating_sub(RESERVED_SLICES)
    }

    fn is_low_at(&self, generation: u32) -> bool {
        let size = self.current.pad.last_generation().saturating_sub(self.current.first_generation());
        self.switches_left_at(generation) <= size / LOW_FRACTION
    }
}
