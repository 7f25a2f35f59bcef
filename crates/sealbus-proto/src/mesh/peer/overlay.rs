//! A peer's side of the connection protocol: answering joiners, adopting children and following parents.

use std::time::Duration;

use sealbus_model::{NodeId, Time};

use super::state::Peer;
use super::upstream::Supplier;
use super::virtual_peer::{DEGREE, MAX_CHILDREN, MAX_DEPTH, Outcome, Surroundings, proof};
use crate::mesh::base::DriverAction;
use crate::mesh::links::LinkId;
use crate::wire::mesh::{Contact, Doubt, Message, Signed, Strategy, Token, Verdict, VirtualPeerReport, Want};

/// How long a root gives a joiner that it does not cover, before asking whether the joiner covers it.
const SWAP_DELAY: Duration = Duration::from_millis(300);

impl Peer {
    pub(super) fn answer_join(&mut self, link: LinkId, token: &Signed<Token>, now: Time) -> Result<(), Doubt> {
        let joiner = self.base.links.contact(link).cloned().ok_or(Doubt::Ended)?;
        let token = match self.base.member.verify(token, now) {
            Ok(token) if token.holder.id == joiner.id && !self.base.feeds.has(link) => Some(token),
            Err(Doubt::Early | Doubt::Ended) => None,
            _ => return Err(Doubt::Forged),
        };
        let verdict = token.and_then(|token| self.verdict(link, &token, now));
        self.base.links.send(link, &Message::Verdict(verdict));
        Ok(())
    }

    fn verdict(&mut self, link: LinkId, token: &Token, now: Time) -> Option<Verdict> {
        let (keys, joiner, own) = (self.keyring.virtual_peer_keys(token.epoch)?, &token.holder, self.base.id());
        let in_tree =
            || (0..self.virtual_peers.len()).filter(|seat| self.keyring.credentials[*seat].tree == token.what.tree);
        self.join_quota.take(in_tree().count() as u32, now).then_some(())?;
        let opened = in_tree().find_map(|seat| {
            self.base.counters.pairings += 1;
            Some((seat, token.what.token.open(self.keyring.credentials[seat].path.len(), &keys[seat].join)?))
        });
        // A peer below the joiner can never take it, and saying "not now" would have it ask for ever.
        let is_above = |seat: usize| self.virtual_peers[seat].ancestry.iter().any(|ancestor| ancestor.id == joiner.id);
        let Some((seat, secret)) = opened.filter(|(seat, _)| !is_above(*seat)) else {
            let ancestry =
                in_tree().map(|seat| &self.virtual_peers[seat].ancestry).max_by_key(|all| all.len()).cloned();
            for seat in in_tree().filter(|seat| self.virtual_peers[*seat].is_root()).collect::<Vec<_>>() {
                self.virtual_peers[seat].consider(joiner, now + SWAP_DELAY, now);
            }
            return Some(Verdict {
                proof: None,
                ancestry: ancestry.unwrap_or_default(),
                weight: 0,
                children: Vec::new(),
            });
        };
        self.virtual_peers[seat].can_adopt(own, joiner.id).then_some(())?;
        self.applicants.insert(link, seat);
        Some(Verdict {
            proof: Some(proof(&secret, joiner.id, own)),
            ancestry: self.virtual_peers[seat].ancestry.clone(),
            weight: self.base.feeds.weight(seat),
            children: self.children(seat).filter_map(|child| self.base.links.contact(child).cloned()).collect(),
        })
    }

    pub(super) fn answer_want(&mut self, link: LinkId, want: Want, now: Time) -> Result<(), Doubt> {
        if !self.base.feeds.has(link) {
            let seat = self.applicants.remove(&link).ok_or(Doubt::Forged)?;
            let (joiner, siblings) =
                (self.base.links.contact(link).cloned().ok_or(Doubt::Ended)?, self.children(seat).collect::<Vec<_>>());
            if siblings.len() >= MAX_CHILDREN || !self.virtual_peers[seat].can_adopt(self.base.id(), joiner.id) {
                self.base.links.part(link, false, now);
                return Ok(());
            }
            self.base.feeds.add(link, Some(seat));
            self.base.links.send(link, &self.ancestry_for_children(seat));
            // Those that the newcomer covers move below it.
            for sibling in siblings.iter().filter(|_| siblings.len() >= DEGREE) {
                self.base.links.send(*sibling, &Message::Consider(joiner.clone()));
            }
        }
        let sifts = self.base.member.facts.settings.strategy == Strategy::MultiCredential;
        self.base.feeds.want(link, want, sifts.into());
        Ok(())
    }

    pub(super) fn follow_ancestry(&mut self, link: LinkId, ancestry: Vec<Contact>, now: Time) -> Result<(), Doubt> {
        let Some(Supplier::Parent(seat)) = self.upstream.supplier(link) else { return Err(Doubt::Forged) };
        (ancestry.last() == self.base.links.contact(link)).then_some(()).ok_or(Doubt::Forged)?;
        if ancestry.len() > MAX_DEPTH || ancestry.iter().any(|ancestor| ancestor.id == self.base.id()) {
            self.base.links.part(link, true, now);
            return Ok(());
        }
        if self.virtual_peers[seat].has_chosen(link) {
            let earlier = self.virtual_peers[seat].adopted(link, &mut self.base, now);
            earlier.into_iter().for_each(|earlier| self.base.links.part(earlier, true, now));
        }
        if self.virtual_peers[seat].parent == Some(link) && self.virtual_peers[seat].ancestry != ancestry {
            self.virtual_peers[seat].ancestry = ancestry;
            self.tell_children(seat);
        }
        Ok(())
    }

    pub(super) fn handle_ended(&mut self, link: LinkId, now: Time) {
        self.applicants.remove(&link);
        self.upstream.remove(link, now);
        for seat in 0..self.virtual_peers.len() {
            self.virtual_peers[seat].handle_ended(link, now);
            if self.virtual_peers[seat].parent == Some(link) {
                self.virtual_peers[seat].lose_parent(&mut self.base, now);
                self.show_directory(seat, now);
                self.tell_children(seat);
                self.base.counters.repairs += 1;
                self.base.member.enquire();
            }
        }
    }

    pub(super) fn poll_seats(&mut self, now: Time) {
        let spreads = self.base.member.facts.settings.strategy == Strategy::MultiCredential;
        for seat in 0..self.virtual_peers.len() {
            let Some(keys) = self.keyring.present(&self.base.member, now) else { return };
            let siblings = self
                .virtual_peers
                .iter()
                .zip(&self.keyring.credentials)
                .filter(|(_, other)| spreads && other.tree == self.keyring.credentials[seat].tree);
            let taken: Vec<NodeId> = siblings.filter_map(|(other, _)| other.parent_or_chosen()).collect();
            match self.virtual_peers[seat]
                .poll(Surroundings { base: &mut self.base, keys: &keys[seat], taken: &taken }, now)
            {
                Outcome::Pending => {}
                Outcome::Chosen(link) => self.upstream.add(link, Supplier::Parent(seat), now),
                // It registers and then reads, as publishers do, so at least one of the two finds the other.
                Outcome::BecameRoot => self.base.member.enquire(),
            }
        }
        let virtual_peers = self.virtual_peer_reports();
        if virtual_peers != self.reported_seats {
            self.reported_seats = virtual_peers;
            self.base.actions.push(DriverAction::Report);
        }
    }

    fn virtual_peer_reports(&self) -> Vec<VirtualPeerReport> {
        let settled = self
            .virtual_peers
            .iter()
            .zip(&self.keyring.credentials)
            .enumerate()
            .filter(|(_, (seat, _))| seat.has_settled);
        settled
            .map(|(place, (seat, credential))| VirtualPeerReport {
                tree: credential.tree,
                parent: seat.ancestry.last().map(|parent| parent.id),
                depth: seat.ancestry.len() as u32 + 1,
                children: self.children(place).count() as u32,
            })
            .collect()
    }

    fn children(&self, seat: usize) -> impl Iterator<Item = LinkId> {
        self.base.feeds.children(seat).map(|(link, _)| link)
    }

    fn ancestry_for_children(&self, seat: usize) -> Message {
        Message::Ancestry(
            self.virtual_peers[seat].ancestry.iter().cloned().chain([self.base.member.contact()]).collect(),
        )
    }

    fn tell_children(&mut self, seat: usize) {
        let message = self.ancestry_for_children(seat);
        self.children(seat).collect::<Vec<_>>().into_iter().for_each(|child| self.base.links.send(child, &message));
    }
}
