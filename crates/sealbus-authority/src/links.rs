//! Each node's pad, as the authority moves it on.

use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::NotAuthentic;
use sealbus_crypto::module::Kind;
use sealbus_crypto::stack::{Layer, ModuleRequest};
use sealbus_model::{NodeId, NodeName};

use super::alarms::Trouble;
use super::change::Change;
use super::draft::Draft;
use super::records::Node;
use super::refused::PolicyError;
use super::state::State;
use sealbus_proto::pad::{Finding, ParentTalk, Wish};
use sealbus_proto::wire::pad::{Body, ToChild, ToParent};

impl State {
    pub fn link_module(&self, request: &ModuleRequest) -> Result<Layer, PolicyError> {
        let layer = request.resolve(self)?;
        if layer.kind == Kind::Encryption { Ok(layer) } else { Err(PolicyError::NotForLinks(layer.name, layer.kind)) }
    }

    /// The nodes that have joined and are not revoked.
    pub fn linked_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes().filter(|node| node.revoked_at.is_none() && node.has_joined())
    }
}

impl Draft<'_> {
    /// From now on the link's present key is refused. If the switch is not done in `time_limit`, an alarm says so.
    pub fn switch_link(
        &mut self,
        name: &NodeName,
        module: Option<&ModuleRequest>,
        time_limit: Duration,
    ) -> Result<NodeId, PolicyError> {
        self.require_local(name.domain())?;
        let mut node = self.state.node_named(name).ok_or_else(|| PolicyError::NoSuchMember(name.clone()))?.clone();
        node.keys().ok_or_else(|| PolicyError::NotJoined(name.clone()))?;
        let module = module.map(|request| self.state.link_module(request)).transpose()?;
        if !node.link.wish_for(module.clone().map_or(Wish::Rekey, Wish::Remodule)) {
            return Err(PolicyError::PadUsedUp(name.clone()));
        }
        node.switch_due = Some(self.now + time_limit);
        self.changes.push(Change::SwitchRequested { name: name.clone(), module });
        let id = node.id;
        self.state.nodes.insert(id, node.into());
        Ok(id)
    }

    /// One step of a pad conversation. The reply must not be sent until the draft is committed.
    pub fn talk_pad(
        &mut self,
        id: NodeId,
        talk: &ParentTalk,
        message: &ToParent,
    ) -> Result<Option<ToChild>, NotAuthentic> {
        let state = &self.state;
        let mut node = state.node(id).filter(|node| node.has_joined()).ok_or(NotAuthentic)?.clone();
        let body_for = |generation, module: &Layer| {
            let (parcel, successions) = (state.parcel_for(module)?, state.settings.successions.clone());
            Some(Body { node: id, generation, module: module.clone(), parcel, successions })
        };
        let (reply, finding) = talk.handle(&mut node.link, message, &body_for)?;
        if matches!(finding, Some(Finding::Switched | Finding::Refused { .. })) {
            let (generation, module) = (node.link.current.pad.generation(), node.link.current.module.clone());
            self.changes.push(Change::Switched { name: node.name.clone(), generation, module });
        }
        let is_late = node.switch_due.is_some_and(|due| due <= self.now);
        node.switch_due = node.switch_due.filter(|_| !is_late && !node.link.is_settled());
        self.state.nodes.insert(id, node.into());
        let trouble = finding.and_then(|finding| match finding {
            Finding::Switched => None,
            Finding::Refused { module, refusal } => Some(Trouble::SwitchRefused { module: module.name, refusal }),
            Finding::ChildRestored => Some(Trouble::NodeRestored),
            Finding::ParentRestored => Some(Trouble::AuthorityRestored),
            Finding::Contested => Some(Trouble::HomeCopied),
            Finding::Exhausted => Some(Trouble::PadExhausted),
        });
        trouble.into_iter().chain(is_late.then_some(Trouble::SwitchLate)).for_each(|trouble| self.raise(id, trouble));
        Ok(reply)
    }

    /// The switch itself stays on offer: giving it up would leave the link on the key that was to be replaced.
    pub(super) fn flag_late_switches(&mut self) {
        let late = self.state.nodes().filter(|node| node.switch_due.is_some_and(|due| due <= self.now));
        for id in late.map(|node| node.id).collect::<Vec<_>>() {
            self.state.nodes.entry(id).and_modify(|node| Arc::make_mut(node).switch_due = None);
            self.raise(id, Trouble::SwitchLate);
        }
    }
}
