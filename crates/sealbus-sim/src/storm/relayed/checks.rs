//! What is checked once a storm in relay mode is over.

use std::collections::{BTreeMap, BTreeSet};

use sealbus_crypto::batch::Batch;
use sealbus_crypto::stack::Modules;
use sealbus_model::{Event, RunId};
use sealbus_proto::wire::snapshot::HeldKey;

use super::state::{AUDITOR, RelayStorm};
use crate::storm::deliveries::{DeliveryCheck, Guarantee};
use crate::storm::model::{ModelFilter, require_sealed};

impl RelayStorm<'_> {
    pub(super) fn check(mut self) -> Result<(), String> {
        for (publisher, _) in self.publishers.clone().into_iter().filter(|(_, revoked_at)| revoked_at.is_none()) {
            self.take_acknowledgements(publisher);
            let last = self.world.members[publisher].runs.last();
            let is_stuck = last.is_some_and(|run| run.acknowledged < run.events.len());
            if is_stuck && self.world.members[publisher].is_publishing() && self.guarantee != Guarantee::SafetyOnly {
                return Err(format!("{publisher} was never acknowledged"));
            }
        }
        self.check_deliveries()?;
        self.world.relay.disk.0.borrow().files.values().try_for_each(|(bytes, _)| require_sealed(bytes))?;
        self.check_keys()
    }

    fn check_deliveries(&mut self) -> Result<(), String> {
        let rights = self.world.snapshot(AUDITOR).config.streams.iter().flat_map(|access| &access.read);
        let listed: BTreeSet<RunId> = rights.flat_map(|rights| &rights.runs).map(|listed| listed.run).collect();
        let unlisted = &self.model.published.iter().map(|one| one.run).filter(|run| !listed.contains(run)).collect();
        for (&member, filter) in &self.filters {
            let guarantee = self.guarantee.max(match self.model.has_grant(member) {
                false => Guarantee::SafetyOnly,
                true if self.interrupted.contains(member) => Guarantee::LossReported,
                true => Guarantee::CompleteWithoutNotices,
            });
            let deliveries = self.world.deliveries(member);
            let case = DeliveryCheck {
                member,
                filter,
                deliveries,
                guarantee,
                span: 0..usize::MAX,
                unlisted,
                is_by_cell: false,
                is_late: member == AUDITOR,
            };
            let delivered = case.check(&self.model, self.report)?;
            let backdated = delivered.intersection(&self.too_late).next();
            if let Some(id) = backdated.filter(|_| member == AUDITOR && guarantee != Guarantee::SafetyOnly) {
                return Err(format!("event {id} was delivered, though its publisher had been revoked"));
            }
        }
        Ok(())
    }

    /// Tries every key that each member has ever held on all that the relay was ever sent. The keys that a member is
    /// still handed must open no more than its last grants show.
    fn check_keys(&self) -> Result<(), String> {
        let by_number = self.world.relayed().iter().map(|batch| ((batch.header().run, batch.header().number), batch));
        let members = Vec::from_iter(self.world.members.iter().map(|(name, member)| {
            let is_checked = self.guarantee != Guarantee::SafetyOnly && !member.keys.is_empty();
            (name, member, if is_checked { self.world.view_keys(name) } else { Vec::new() })
        }));
        for batch in by_number.collect::<BTreeMap<_, _>>().into_values() {
            require_sealed(batch.encoded())?;
            for chunk in batch.chunks().map(|chunk| chunk.header()).filter(|chunk| chunk.count > 0) {
                let mut events = None;
                for (name, member, current_keys) in &members {
                    let Some(key) = member.keys.get(&(chunk.view, chunk.key_version)) else { continue };
                    let is_still_handed = current_keys.contains(key);
                    events = events.or_else(|| self.open(batch, key));
                    for event in events.as_ref().ok_or("a key does not open what was sealed under it")? {
                        let permitted = self.model.identify(name, &ModelFilter::default(), event);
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
        let own_keys = &signer.agent.identity.signing_keys;
        let authenticators = modules.authenticators(&key.stack).ok()?;
        let verified =
            batch.verify_as_reader(signer.public_keys(), Some(&own_keys.own_pair_key()), &authenticators).ok()?;
        let transforms = modules.transforms(&key.stack).ok()?;
        verified
            .open(key.view, &mut key.key.as_ref()?.for_publisher(header.signer).for_run(header.run, &transforms))
            .ok()
    }
}
