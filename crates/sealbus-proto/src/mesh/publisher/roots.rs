//! Keeping a publisher linked to the roots of every tree.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sealbus_model::{NodeId, Time};

use crate::mesh::base::{DriverAction, PeerCore};
use crate::mesh::links::{CloseReason, LinkId};
use crate::wire::mesh::{Contact, Directory};

/// How often a publisher reads the directory. Roots also dial publishers, so this is only for those that cannot.
const DIRECTORY_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A publisher's links to the roots of the trees.
#[derive(Default)]
pub(super) struct RootLinks {
    /// Each link's peer, and whether that has answered.
    links: BTreeMap<LinkId, (Contact, bool)>,
    /// How many times in a row each root could not be reached.
    failures: BTreeMap<NodeId, u32>,
    /// When to ask for the directory again. `None` until the first has come.
    next_directory_at: Option<Time>,
}

impl RootLinks {
    pub(super) fn are_known(&self) -> bool {
        self.next_directory_at.is_some()
    }

    /// Dials each root in the directory that has no link.
    pub(super) fn handle_directory(&mut self, directory: &Directory, base: &mut PeerCore, now: Time) {
        if directory.is_unsettled && !self.are_known() {
            base.downstream.await_unreached(now);
        }
        self.next_directory_at = Some(now + if directory.is_unsettled { RETRY_AFTER } else { DIRECTORY_INTERVAL });
        let listed: BTreeSet<NodeId> = directory.roots.iter().map(|root| root.id).collect();
        self.failures.retain(|id, _| listed.contains(id));
        for root in &directory.roots {
            if self.links.values().all(|(linked, _)| linked.id != root.id)
                && let Some(link) = base.dial(root, now)
            {
                self.links.insert(link, (root.clone(), false));
                if !self.failures.contains_key(&root.id) {
                    base.downstream.add(link, None);
                }
            }
        }
    }

    pub(super) fn greeted(&mut self, link: LinkId, contact: Contact, base: &mut PeerCore) {
        self.failures.remove(&contact.id);
        self.links.insert(link, (contact, true));
        if !base.downstream.has(link) {
            base.downstream.add(link, None);
        }
    }

    pub(super) fn poll(&mut self, ended: &[(LinkId, CloseReason)], base: &mut PeerCore, now: Time) {
        for (link, reason) in ended {
            let Some((contact, has_answered)) = self.links.remove(link) else { continue };
            if has_answered {
                base.actions.extend((*reason == CloseReason::Silent).then_some(DriverAction::Unreachable(contact)));
                continue;
            }
            let failures = self.failures.entry(contact.id).or_default();
            *failures += 1;
            match failures {
                1 => base.downstream.await_unreached(now),
                2 => base.actions.push(DriverAction::Unreachable(contact)),
                _ => continue,
            }
            self.next_directory_at = self.next_directory_at.min(Some(now + RETRY_AFTER));
        }
        if self.next_directory_at.is_none_or(|at| at <= now)
            && !base.member.awaits_directory()
            && base.member.pass.is_some()
        {
            base.member.request_directory();
        }
    }
}
