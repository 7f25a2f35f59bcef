//! A peer's side of the connection protocol: answering joiners, adopting children and following parents.

use std::time::Duration;

use sealbus_model::{NodeId, Time};

use super::state::Peer;
use super::upstream::Supplier;
use super::virtual_peer::{DEGREE, MAX_CHILDREN, MAX_DEPTH, SearchContext, SearchOutcome, proof};
use crate::mesh::base::DriverAction;
use crate::mesh::links::LinkId;
use crate::wire::mesh::{
    Contact, FeedRequest, JoinVerdict, Message, Rejection, Signed, Strategy, Token, VirtualPeerReport,
};

/// How long a root gives a joiner that it does not cover, before asking whether the joiner covers the root.
const SWAP_DELAY: Duration = Duration::from_millis(300);

impl Peer {
    /// Checks a joiner's token, and sends it a verdict.
    pub(super) fn answer_join(&mut self, link: LinkId, token: &Signed<Token>, now: Time) -> Result<(), Rejection> {
        let joiner = self.base.links.contact(link).cloned().ok_or(Rejection::Ended)?;
        let token = match self.base.member.verify(token, now) {
            Ok(token) if token.holder.id == joiner.id && !self.base.downstream.has(link) => Some(token),
            Err(Rejection::Early | Rejection::Ended) => None,
            _ => return Err(Rejection::Forged),
        };
        let verdict = token.and_then(|token| self.verdict(link, &token, now));
        self.base.links.send(link, &Message::Verdict(verdict));
        Ok(())
    }

    /// Works out whether a virtual peer covers the joiner. `None` tells the joiner to ask again later.
    fn verdict(&mut self, link: LinkId, token: &Token, now: Time) -> Option<JoinVerdict> {
        let (keys, joiner, own) = (self.keyring.virtual_peer_keys(token.epoch)?, &token.holder, self.base.id());
        let in_tree =
            || (0..self.virtual_peers.len()).filter(|index| self.keyring.credentials[*index].tree == token.what.tree);
        self.join_quota.take(in_tree().count() as u32, now).then_some(())?;
        let opened = in_tree().find_map(|index| {
            self.base.counters.pairings += 1;
            Some((index, token.what.token.open(self.keyring.credentials[index].path.len(), &keys[index].join)?))
        });
        // A peer below the joiner can never take it, and saying "not now" would have it ask for ever.
        let is_above =
            |index: usize| self.virtual_peers[index].ancestry.iter().any(|ancestor| ancestor.id == joiner.id);
        let Some((index, secret)) = opened.filter(|(index, _)| !is_above(*index)) else {
            let ancestry =
                in_tree().map(|index| &self.virtual_peers[index].ancestry).max_by_key(|all| all.len()).cloned();
            for index in in_tree().filter(|index| self.virtual_peers[*index].is_root()).collect::<Vec<_>>() {
                self.virtual_peers[index].consider(joiner, now + SWAP_DELAY, now);
            }
            return Some(JoinVerdict {
                proof: None,
                ancestry: ancestry.unwrap_or_default(),
                weight: 0,
                children: Vec::new(),
            });
        };
        self.virtual_peers[index].can_adopt(own, joiner.id).then_some(())?;
        self.applicants.insert(link, index);
        // A joiner needs the children only if it must go on to them, and each name tells of that child's credential.
        let is_full = self.children(index).count() >= DEGREE;
        let children = self.children(index).filter(|_| is_full);
        Some(JoinVerdict {
            proof: Some(proof(&secret, joiner.id, own)),
            ancestry: self.virtual_peers[index].ancestry.clone(),
            weight: self.base.downstream.weight(index),
            children: children.filter_map(|child| self.base.links.contact(child).cloned()).collect(),
        })
    }

    /// Begins sending to a child, and first adopts it if it is a joiner that was told that it is covered.
    pub(super) fn answer_want(&mut self, link: LinkId, want: FeedRequest, now: Time) -> Result<(), Rejection> {
        if !self.base.downstream.has(link) {
            let index = self.applicants.remove(&link).ok_or(Rejection::Forged)?;
            let (joiner, siblings) = (
                self.base.links.contact(link).cloned().ok_or(Rejection::Ended)?,
                self.children(index).collect::<Vec<_>>(),
            );
            if siblings.len() >= MAX_CHILDREN || !self.virtual_peers[index].can_adopt(self.base.id(), joiner.id) {
                self.base.links.close(link, false, now);
                return Ok(());
            }
            self.base.downstream.add(link, Some(index));
            self.base.links.send(link, &self.ancestry_for_children(index));
            // The siblings that the newcomer covers move below it.
            for sibling in siblings.iter().filter(|_| siblings.len() >= DEGREE) {
                self.base.links.send(*sibling, &Message::Consider(joiner.clone()));
            }
        }
        let takes_route_keys = self.base.member.facts.settings.strategy == Strategy::MultiCredential;
        self.base.downstream.want(link, want, takes_route_keys.into());
        Ok(())
    }

    /// Takes a parent's list of ancestors, and leaves that parent if the list shows a loop or is too long.
    pub(super) fn follow_ancestry(&mut self, link: LinkId, ancestry: Vec<Contact>, now: Time) -> Result<(), Rejection> {
        let Some(Supplier::Parent(index)) = self.upstream.supplier(link) else { return Err(Rejection::Forged) };
        (ancestry.last() == self.base.links.contact(link)).then_some(()).ok_or(Rejection::Forged)?;
        if ancestry.len() > MAX_DEPTH || ancestry.iter().any(|ancestor| ancestor.id == self.base.id()) {
            self.base.links.close(link, true, now);
            return Ok(());
        }
        if self.virtual_peers[index].has_chosen(link) {
            let earlier = self.virtual_peers[index].adopted(link, &mut self.base, now);
            earlier.into_iter().for_each(|earlier| self.base.links.close(earlier, true, now));
        }
        if self.virtual_peers[index].parent == Some(link) && self.virtual_peers[index].ancestry != ancestry {
            self.virtual_peers[index].ancestry = ancestry;
            self.tell_children(index);
        }
        Ok(())
    }

    /// Forgets a link that has ended, and looks for a new parent if it led to one.
    pub(super) fn handle_ended(&mut self, link: LinkId, now: Time) {
        self.applicants.remove(&link);
        self.upstream.remove(link, now);
        for index in 0..self.virtual_peers.len() {
            self.virtual_peers[index].handle_ended(link, now);
            if self.virtual_peers[index].parent == Some(link) {
                self.virtual_peers[index].lose_parent(&mut self.base, now);
                self.tell_children(index);
                self.base.counters.repairs += 1;
                self.base.member.request_directory();
            }
        }
    }

    pub(super) fn poll_virtual_peers(&mut self, now: Time) {
        for index in 0..self.virtual_peers.len() {
            let Some(keys) = self.keyring.present(&self.base.member, now) else { return };
            let siblings = self
                .virtual_peers
                .iter()
                .zip(&self.keyring.credentials)
                .filter(|(_, other)| other.tree == self.keyring.credentials[index].tree);
            let taken: Vec<NodeId> = siblings.filter_map(|(other, _)| other.parent_or_chosen()).collect();
            match self.virtual_peers[index]
                .poll(SearchContext { base: &mut self.base, keys: &keys[index], taken: &taken }, now)
            {
                SearchOutcome::Pending => {}
                SearchOutcome::Chosen(link) => self.upstream.add(link, Supplier::Parent(index), now),
                // A new root reports itself and then reads the directory, as publishers do, so at least one of the two
                // finds the other.
                SearchOutcome::BecameRoot => self.base.member.request_directory(),
            }
        }
        let virtual_peers = self.virtual_peer_reports();
        if virtual_peers != self.reported_virtual_peers {
            self.reported_virtual_peers = virtual_peers;
            self.base.actions.push(DriverAction::Report);
        }
    }

    fn virtual_peer_reports(&self) -> Vec<VirtualPeerReport> {
        let settled = self
            .virtual_peers
            .iter()
            .zip(&self.keyring.credentials)
            .enumerate()
            .filter(|(_, (one, _))| one.has_settled);
        settled
            .map(|(index, (one, credential))| VirtualPeerReport {
                tree: credential.tree,
                parent: one.ancestry.last().map(|parent| parent.id),
                depth: one.ancestry.len() as u32 + 1,
                children: self.children(index).count() as u32,
            })
            .collect()
    }

    fn children(&self, index: usize) -> impl Iterator<Item = LinkId> {
        self.base.downstream.children(index).map(|(link, _)| link)
    }

    fn ancestry_for_children(&self, index: usize) -> Message {
        Message::Ancestry(
            self.virtual_peers[index].ancestry.iter().cloned().chain([self.base.member.contact()]).collect(),
        )
    }

    fn tell_children(&mut self, index: usize) {
        let message = self.ancestry_for_children(index);
        self.children(index).collect::<Vec<_>>().into_iter().for_each(|child| self.base.links.send(child, &message));
    }
}
