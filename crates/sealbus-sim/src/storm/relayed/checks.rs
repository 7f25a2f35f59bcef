//! What is checked once a storm in relay mode is over.

use std::collections::BTreeMap;

use sealbus_crypto::batch::Batch;
use sealbus_crypto::stack::Modules;
use sealbus_model::{Event, Time};
use sealbus_proto::wire::snapshot::HeldKey;

use super::state::{AUDITOR, RelayStorm, Revoked};
use crate::names::{is_foreign, name};
use crate::storm::deliveries::{DeliveryCheck, Guarantee};
use crate::storm::model::require_sealed;

impl RelayStorm<'_> {
    pub(super) fn check(mut self) -> Result<(), String> {
        self.follow_grants();
        self.check_revocations()?;
        self.world.members.values().try_for_each(|member| self.model.take_policies(&member.runs))?;
        for (publisher, _) in self.publishers.clone().into_iter().filter(|(_, revoked_at)| revoked_at.is_none()) {
            self.model.take_acknowledgements(&self.world.members[publisher].runs);
            if self.world.members[publisher].is_publishing() {
                return Err(format!("{publisher} could not finish its run"));
            }
        }
        self.check_deliveries()?;
        for relay in self.world.relays.values() {
            relay.disk.0.borrow().files.values().try_for_each(|(bytes, _)| require_sealed(bytes))?;
        }
        if self.model.is_partitioned { self.check_partitions() } else { self.check_keys() }
    }

    /// Checks that nothing has come back of which some node had heard that it was revoked.
    fn check_revocations(&self) -> Result<(), String> {
        let state = self.world.state();
        let is_back = |revoked: &Revoked| match revoked {
            Revoked::Grant(number) => state.grants(Time::MIN).any(|grant| grant.id == *number),
            Revoked::Node(node) => self.world.record_of(node).is_some(),
            Revoked::Member(member) => state.node_named(&name(member)).is_some(),
            Revoked::Prefix(kv, unit) => !self.is_erased(*kv, *unit),
        };
        let back = self.revocations.iter().find(|(revoked, _)| is_back(revoked));
        back.map_or(Ok(()), |(revoked, _)| Err(format!("{revoked:?} was revoked, and has come back")))
    }

    fn check_deliveries(&mut self) -> Result<(), String> {
        for (&member, filter) in &self.filters {
            let guarantee = self.guarantee.max(match self.model.has_grant(member) {
                false => Guarantee::SafetyOnly,
                true if self.model.was_interrupted(member) => Guarantee::LossReported,
                true => Guarantee::CompleteWithoutNotices,
            });
            let deliveries = self.world.deliveries(member);
            let case = DeliveryCheck {
                member,
                filter,
                deliveries,
                guarantee,
                span: self.first_ids.get(member).copied().unwrap_or(usize::MAX)..usize::MAX,
                is_by_cell: false,
                is_late: member == AUDITOR,
            };
            let delivered = case.check(&self.model, self.report)?;
            let backdated = delivered.intersection(&self.too_late).next();
            if let Some(id) = backdated.filter(|_| member == AUDITOR && !self.has_wrong_clock) {
                return Err(format!("event {id} was delivered, though its publisher had been revoked"));
            }
        }
        Ok(())
    }

    /// Tries every key that each member has ever held on all that the relay was ever sent. The keys that a member is
    /// still handed must open no more than its last grants show.
    fn check_keys(&self) -> Result<(), String> {
        let by_number = self
            .world
            .relays
            .values()
            .flat_map(|relay| &relay.seen)
            .map(|batch| ((batch.header().run, batch.header().number), batch));
        let members = Vec::from_iter(self.world.members.iter().map(|(name, member)| {
            // A node that joined after a backup is handed nothing once that has been restored.
            let is_lost = !is_foreign(name) && self.world.state().node(member.agent.identity.id).is_none();
            (name, member, if member.keys.is_empty() || is_lost { Vec::new() } else { self.world.view_keys(name) })
        }));
        for batch in by_number.collect::<BTreeMap<_, _>>().into_values() {
            require_sealed(batch.encoded())?;
            for chunk in batch.chunks().map(|chunk| chunk.header()).filter(|chunk| chunk.count > 0) {
                let mut opened: Option<(&HeldKey, Option<Vec<Event>>)> = None;
                for (name, member, current_keys) in &members {
                    let Some(key) = member.keys.get(&(chunk.view, chunk.key_version)) else { continue };
                    let is_still_handed = current_keys.contains(key);
                    opened.take_if(|(tried, _)| tried.key != key.key);
                    let (_, events) = opened.get_or_insert_with(|| (key, self.open(batch, key)));
                    // A repeated revocation may make a key with the number of one that no recovery copy brought back.
                    if events.is_none() && self.losses > 0 && self.may_lose() {
                        continue;
                    }
                    for event in events.as_ref().ok_or("a key does not open what was sealed under it")? {
                        let permitted = self.model.identify_opened(name, event);
                        let published =
                            permitted.map_err(|failure| format!("{name} holds a key to too much: {failure}"))?;
                        if is_still_handed && !self.model.is_still_granted(name, published, event) {
                            return Err(format!("{name} is still handed the key to {published:?}"));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn open(&self, batch: &Batch, key: &HeldKey) -> Option<Vec<Event>> {
        let (header, modules) = (batch.header(), Modules::default());
        let signer = self.world.members.values().find(|member| member.agent.identity.id == header.signer)?;
        let verified = signer.verify(batch, &modules.authenticators(&key.stack).ok()?)?;
        let transforms = modules.transforms(&key.stack).ok()?;
        verified
            .open(key.view, &mut key.key.as_ref()?.for_publisher(header.signer).for_run(header.run, &transforms))
            .ok()
    }
}
