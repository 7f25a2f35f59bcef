//! Keeping a publisher linked to the roots of every tree.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::{NodeId, Time};

use crate::mesh::base::{Base, DriverAction};
use crate::mesh::links::{Ending, LinkId};
use crate::wire::mesh::{Contact, Directory};

/// Roots also dial publishers, so this is only for those that cannot.
const ENQUIRY_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Roots {
    /// Each link's peer, and whether that has answered.
    links: BTreeMap<LinkId, (Contact, bool)>,
    /// How many times in a row each could not be reached.
    failures: BTreeMap<NodeId, u32>,
    /// `None` until the first directory.
    enquire_at: Option<Time>,
}

impl Roots {
    pub(super) fn are_known(&self) -> bool {
        self.enquire_at.is_some()
    }

    pub(super) fn hear(&mut self, directory: &Directory, base: &mut Base, now: Time) {
        if directory.is_unsettled && !self.are_known() {
            base.feeds.await_strangers(now);
        }
        self.enquire_at = Some(now + if directory.is_unsettled { RETRY_AFTER } else { ENQUIRY_INTERVAL });
        let roots = || directory.trees.iter().flat_map(|tree| &tree.roots);
        let listed: BTreeSet<NodeId> = roots().map(|root| root.id).collect();
        self.failures.retain(|id, _| listed.contains(id));
        for root in roots() {
            if self.links.values().all(|(linked, _)| linked.id != root.id)
                && let Some(link) = base.dial(root, now)
            {
                self.links.insert(link, (root.clone(), false));
                if !self.failures.contains_key(&root.id) {
                    base.feeds.add(link, None);
                }
            }
        }
    }

    pub(super) fn greeted(&mut self, link: LinkId, contact: Contact, base: &mut Base) {
        self.failures.remove(&contact.id);
        self.links.insert(link, (contact, true));
        if !base.feeds.has(link) {
            base.feeds.add(link, None);
        }
    }

    pub(super) fn poll(&mut self, ended: &[(LinkId, Ending)], base: &mut Base, now: Time) {
        for (link, ending) in ended {
            let Some((contact, has_answered)) = self.links.remove(link) else { continue };
            if has_answered {
                base.actions.extend((*ending == Ending::Silent).then_some(DriverAction::Unreachable(contact)));
                continue;
            }
            let failures = self.failures.entry(contact.id).or_default();
            *failures += 1;
            match failures {
                1 => base.feeds.await_strangers(now),
                2 => base.actions.push(DriverAction::Unreachable(contact)),
                _ => continue,
            }
            self.enquire_at = self.enquire_at.min(Some(now + RETRY_AFTER));
        }
        if self.enquire_at.is_none_or(|at| at <= now) && !base.member.is_enquiring() && base.member.pass.is_some() {
            base.member.enquire();
        }
    }
}
