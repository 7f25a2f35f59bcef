//! Each node's pad, which keys its management link, as the authority moves it on.

use std::time::Duration;

use sealbus_crypto::exchange::Mailbox;
use sealbus_crypto::module::Kind;
use sealbus_crypto::stack::{Layer, ModuleRequest};
use sealbus_crypto::{Entropy, NotAuthentic, Pad, PublicKeys, Secret};
use sealbus_model::{NodeId, NodeName, Time};
use sealbus_proto::pad::{OlderCopies, ParentContext, ParentExchange, ParentLink, SwitchOutcome, SwitchRequest};
use sealbus_proto::wire::enrol::{LinkPad, NodeKeys, NodeKind};
use sealbus_proto::wire::pad::{OfferBody, ToChild, ToParent};

use super::tables::{Enrolment, LinkSummary, Node, NodeTag, OWNER, Pads};
use crate::audit::tables::AlarmCause;
use crate::policy::parcel_for;
use crate::state::{Change, Draft, PolicyError, State, require};

impl State {
    /// Finds the module that is asked for, which must be an encryption module.
    pub fn link_module(&self, request: &ModuleRequest) -> Result<Layer, PolicyError> {
        let layer = request.resolve(self)?;
        if layer.kind == Kind::Encryption { Ok(layer) } else { Err(PolicyError::NotForLinks(layer.name, layer.kind)) }
    }

    /// Whether a message of a pad exchange comes from a holder of the node's pad.
    pub fn is_from_node(&self, pads: &Pads, exchange: &ParentExchange, message: &ToParent) -> bool {
        exchange.is_authentic(&pads.link, message, &self.root_keys())
    }

    /// The keys that go into the escrows of pads: one of the present root, and one of each of the last few.
    fn root_keys(&self) -> Vec<Secret> {
        [self.settings.root.recovery_key()].into_iter().chain(self.settings.former_recovery_keys.clone()).collect()
    }
}

impl Draft<'_> {
    /// Gives the draft a node's pads as the store has them. A step that changes a node's link needs those.
    pub fn load_pads(&mut self, id: NodeId, pads: Pads) {
        self.pads.entry(id).or_insert((pads.into(), false));
    }

    /// A node's pads, if they have been loaded or made.
    pub fn pads_of(&self, id: NodeId) -> Option<&Pads> {
        self.pads.get(&id).map(|(pads, _)| &**pads)
    }

    /// Asks a node to switch its link to a new key, and to `module` if one is given.
    ///
    /// From here on the link's present key is refused. If the switch is not done in `time_limit`, an alarm says so.
    pub fn switch_link(
        &mut self,
        id: NodeId,
        module: Option<&ModuleRequest>,
        time_limit: Duration,
    ) -> Result<NodeId, PolicyError> {
        let name = self.joined_home(id)?.name;
        let module = module.map(|request| self.state.link_module(request)).transpose()?;
        let request = module.clone().map_or(SwitchRequest::Rekey, SwitchRequest::Remodule);
        self.changes.push(Change::SwitchRequested { name, module });
        self.await_switch(id, time_limit, |link| link.request_switch(request))
    }

    /// Asks a node to refill its pad. The link's present key is refused, and a delay raises an alarm, as in a switch.
    pub fn refill_pad(&mut self, id: NodeId, time_limit: Duration) -> Result<NodeId, PolicyError> {
        let node = self.joined_home(id)?;
        // Another authority's backup holds its end of the link, so older copies of that must still work.
        let older_copies = if node.kind.is_partner() { OlderCopies::Admitted } else { OlderCopies::ShutOut };
        self.changes.push(Change::RefillRequested { name: node.name });
        self.await_switch(node.id, time_limit, |link| link.request_refill(older_copies))
    }

    /// A copy of the record of a node that has joined, and has a home.
    pub(super) fn joined_home(&self, id: NodeId) -> Result<Node, PolicyError> {
        let node = self.state.node(id).filter(|node| node.revoked_at.is_none()).ok_or("the node has been revoked")?;
        require(node.reusable.is_none(), PolicyError::InMemory(node.name.clone()))?;
        node.has_joined().then(|| node.clone()).ok_or_else(|| PolicyError::NotJoined(node.name.clone()))
    }

    fn await_switch(
        &mut self,
        id: NodeId,
        time_limit: Duration,
        request: impl FnOnce(&mut ParentLink),
    ) -> Result<NodeId, PolicyError> {
        let mut pads = self.pads_of(id).ok_or("the node has changed meanwhile; try again")?.clone();
        request(&mut pads.link);
        set_pads(self, id, pads);
        self.state.nodes.edit(OWNER).update(&id, |node| node.switch_due = Some(self.now + time_limit));
        Ok(id)
    }

    /// Handles one message of a node's pad exchange. The reply must not be sent until the draft is committed.
    pub fn handle_pad_message(
        &mut self,
        id: NodeId,
        exchange: &ParentExchange,
        message: &ToParent,
    ) -> Result<Option<ToChild>, NotAuthentic> {
        let state = &self.state;
        let mut node = state.node(id).filter(|node| node.is_home()).ok_or(NotAuthentic)?.clone();
        let mut pads = self.pads_of(id).ok_or(NotAuthentic)?.clone();
        let body_for = |generation, module: &Layer| {
            let (signed_package, successions) = (parcel_for(state, module)?, state.settings.successions.clone());
            Some(OfferBody { node: id, generation, module: module.clone(), signed_package, successions, refill: None })
        };
        let (exchange_key, root_keys) = (&Mailbox::generate(self.entropy), &state.root_keys());
        let context = ParentContext { body_for: &body_for, exchange_key, root_keys };
        let (reply, finding) = exchange.handle(&mut pads.link, message, &context)?;
        if finding == Some(SwitchOutcome::Refilled) {
            self.changes
                .push(Change::Refilled { name: node.name.clone(), generation: pads.link.current.pad.generation() });
        }
        if matches!(finding, Some(SwitchOutcome::Switched | SwitchOutcome::Refused { .. })) {
            let (generation, module) = (pads.link.current.pad.generation(), pads.link.current.module.clone());
            self.changes.push(Change::Switched { name: node.name.clone(), generation, module });
        }
        let is_late = node.switch_due.is_some_and(|due| due <= self.now);
        node.switch_due = node.switch_due.filter(|_| !is_late && !pads.link.is_settled());
        self.state.nodes.edit(OWNER).insert(id, node);
        set_pads(self, id, pads);
        let cause = finding.and_then(|finding| match finding {
            SwitchOutcome::Switched | SwitchOutcome::Refilled => None,
            SwitchOutcome::Refused { module, refusal } => {
                Some(AlarmCause::SwitchRefused { module: module.name, refusal })
            }
            SwitchOutcome::ChildRestored => Some(AlarmCause::NodeRestored),
            SwitchOutcome::ParentRestored => Some(AlarmCause::AuthorityRestored),
            SwitchOutcome::Contested => Some(AlarmCause::HomeCopied),
            SwitchOutcome::Exhausted => Some(AlarmCause::PadExhausted),
        });
        cause.into_iter().chain(is_late.then_some(AlarmCause::SwitchLate)).for_each(|cause| self.raise(id, cause));
        Ok(reply)
    }
}

/// Replaces a node's pads, and their summary in its record.
pub(super) fn set_pads(draft: &mut Draft<'_>, id: NodeId, pads: Pads) {
    if draft.pads_of(id) != Some(&pads) {
        draft.state.nodes.edit(OWNER).update(&id, |node| node.link = LinkSummary::of(&pads.link));
        draft.pads.insert(id, (pads.into(), true));
    }
}

/// When each switch that is awaited raises an alarm, the earliest first.
pub(crate) fn switch_deadlines(state: &State) -> impl Iterator<Item = (NodeId, Time)> {
    let awaited = state.nodes.tagged_between(NodeTag::SwitchDue(Time::MIN), NodeTag::SwitchDue(Time::MAX));
    awaited.filter_map(|(_, id, node)| Some((*id, node.switch_due?)))
}

/// Raises an alarm for each switch that is overdue. The switch itself stays on offer: giving it up would leave the link
/// on the key that was to be replaced.
pub(crate) fn flag_late_switches(draft: &mut Draft<'_>) {
    let late = switch_deadlines(&draft.state).take_while(|(_, due)| *due <= draft.now);
    for id in late.map(|(id, _)| id).collect::<Vec<_>>() {
        draft.state.nodes.edit(OWNER).update(&id, |node| node.switch_due = None);
        draft.raise(id, AlarmCause::SwitchLate);
    }
}

/// Stops trusting the pads in a backup: each joined node must move to a later slice. One whose pads have not been
/// loaded is shut out.
pub(crate) fn distrust_restored_pads(draft: &mut Draft<'_>) {
    for node in draft.state.clone().nodes().filter(|node| node.is_home()) {
        let mut pads = draft.pads_of(node.id).cloned().unwrap_or_else(|| unusable_pads(draft.entropy));
        pads.link.mark_restored();
        set_pads(draft, node.id, pads);
    }
}

/// Voids each open invite, since it may have been used, replaced or withdrawn in history that is lost. The name keeps
/// its grants.
pub(crate) fn void_invites(draft: &mut Draft<'_>) {
    for node in draft.state.clone().nodes() {
        let Enrolment::Invited { expires_at, .. } = node.enrolment else { continue };
        let was_open = node.revoked_at.is_none() && draft.now < expires_at;
        draft.changes.extend(was_open.then(|| Change::InviteVoided { name: node.name.clone() }));
        let enrolment = Enrolment::Invited { expires_at: draft.now.min(expires_at), candidate: None };
        draft.state.nodes.edit(OWNER).update(&node.id, |node| node.enrolment = enrolment);
        let pads = unusable_pads(draft.entropy);
        set_pads(draft, node.id, pads);
    }
}

/// Adds a publisher that joined in history that is lost, so that what it signed can be verified. Its pad is lost too,
/// so it is added as revoked.
pub(crate) fn add_lost_publisher(draft: &mut Draft<'_>, id: NodeId, name: &NodeName, signing: &PublicKeys) {
    // Only its signing keys are ever used, so the others can be any.
    let admin = draft.state.admin().map(|node| node.enrolment.clone());
    let Some(Enrolment::Joined { keys, certificate }) = admin else { return };
    let pads = unusable_pads(draft.entropy);
    let enrolment = Enrolment::Joined { keys: NodeKeys { signing: signing.clone(), ..keys }, certificate };
    let node = Node::new(id, name.clone(), NodeKind::Member, enrolment, &pads);
    let first_node = draft.state.nodes_named(name).find(|other| other.id != id).map(Node::member_id);
    let node = Node { revoked_at: Some(draft.now), is_revoked_alone: true, first_node, ..node };
    draft.state.nodes.edit(OWNER).insert(id, node);
    set_pads(draft, id, pads);
}

/// A link under a pad that no node has.
pub(super) fn unusable_pads(entropy: &mut dyn Entropy) -> Pads {
    Pads::new(LinkPad::new(Pad::generate(*Pad::SIZES.start(), entropy)))
}

/// Gives `admin` or the built-in relay a new pad after a restore. Both ends of such a link come from the backup, so
/// neither knows which slices were used after it.
pub(crate) fn renew_pad(draft: &mut Draft<'_>, is_it: fn(&Node) -> bool) -> LinkPad {
    let pad = LinkPad::new(Pad::generate(Pad::DEFAULT_BYTES, draft.entropy));
    for node in draft.state.clone().nodes().filter(|node| is_it(node)) {
        let mut pads = Pads::new(pad.clone());
        if node.link.intended_module != pad.module {
            pads.link.request_switch(SwitchRequest::Remodule(node.link.intended_module.clone()));
        }
        set_pads(draft, node.id, pads);
        draft
            .state
            .nodes
            .edit(OWNER)
            .update(&node.id, |node| (node.switch_due, node.key_history.is_restored) = (None, true));
    }
    pad
}
