//! Opening the chunks of a partitioned batch, each under the key of its own partition.

use sealbus_crypto::PrefixKey;
use sealbus_crypto::batch::{Chunk, LaneState, Levels};
use sealbus_crypto::module::Failure;
use sealbus_model::rate::Thinning;
use sealbus_model::{Event, FilterRules, NodeId, View};

use super::admit::{BatchChecker, Declined, OpenedChunk, ungranted};
use super::lanes::LaneCheck;
use super::rights::KnownSigner;
use crate::wire::demand::Lane;
use crate::wire::notice::{Fault, Notice};
use crate::wire::snapshot::HeldKey;

/// The keys for the chunks of one batch.
struct BatchKeys<'a> {
    held: &'a HeldKey,
    signer: NodeId,
    /// For a reader of the whole view, the key of its empty prefix.
    root: Option<PrefixKey>,
}

impl BatchChecker<'_> {
    /// Checks each chunk against its lane, and opens what is new of it.
    pub(super) fn open_chunks(
        &mut self,
        check: &mut LaneCheck<'_>,
        signer: &KnownSigner,
        chunks: &[(Lane, &Chunk)],
        grants: &[(&View, FilterRules)],
    ) -> Result<(), Declined> {
        let (header, rights) = (check.admitted.header, self.rights);
        let held = rights.key(check.interval.view, check.admitted.key_version);
        let root = |held: &HeldKey| held.key.as_ref().map(|key| key.prefix_key());
        let keys = held.map(|held| BatchKeys { held, signer: header.signer, root: root(held) });
        // With several lanes, the events of one must not excuse the silence of another.
        check.admitted.is_heard = check.wanted.len() == 1;
        for (lane, chunk) in chunks {
            let (first, count) = (chunk.header().first, u64::from(chunk.header().count));
            let state = chunk.lane_before(lane.path.depth(), &header);
            let read = check.place.get(lane).map(|at| at.next.saturating_sub(state.next));
            if read.is_some_and(|read| read >= count) {
                continue;
            }
            self.check_lane(check, lane, state);
            // What comes too late to be in the run's order is lost, unless other filters had it delivered.
            let passed = check.admitted.after.next_seq.saturating_sub(first).min(count);
            let is_late = read.map_or(header.sealed_at >= check.place.owed_since, |read| read < passed);
            (check.is_delivering && passed > 0 && is_late).then(|| check.admitted.gap(None));
            check.place.set(lane, chunk.lane_after(lane.path.depth(), &header), |_| {});
            check.admitted.after.next_seq = check.admitted.after.next_seq.max(chunk.header().end());
            let skipped = passed.max(read.unwrap_or(0));
            let is_selected = self
                .rate
                .zip(chunk.header().ticks)
                .is_none_or(|(rate, ticks)| Thinning::new(ticks.rate, rate).selects(ticks.own));
            if !check.is_delivering || skipped == count || !is_selected || chunk.is_skipped() {
                continue;
            }
            let seq = chunk.lane_before(lane.granted.depth(), &header).next + skipped;
            let Some(mut events) = self.open_chunk(check, (chunk, seq..seq + count - skipped), keys.as_ref())? else {
                continue;
            };
            events.drain(..skipped as usize);
            let ungranted = ungranted(first + skipped, &events, grants);
            if !ungranted.is_empty() && self.may_learn_more(signer, &header) {
                return Err(Declined::NeedsAuthority);
            }
            let (lane, path) = (*lane, *chunk.path());
            let state = LaneState { next: state.next + skipped, ..state };
            check.admitted.chunks.push_back(OpenedChunk {
                events,
                ungranted,
                number: first + skipped,
                seq,
                lane,
                state,
                path,
            });
        }
        Ok(())
    }

    /// All the events of a chunk, of which those with these numbers are wanted. `None` if they cannot be had, and then
    /// the batch says why.
    fn open_chunk(
        &mut self,
        check: &mut LaneCheck<'_>,
        (chunk, wanted): (&Chunk, std::ops::Range<u64>),
        keys: Option<&BatchKeys<'_>>,
    ) -> Result<Option<Vec<Event>>, Declined> {
        let (LaneCheck { admitted, interval, batch, .. }, rights) = (check, self.rights);
        let (header, key) = (admitted.header, keys.zip(chunk.levels()).and_then(|(keys, levels)| keys.key_of(levels)));
        let began_policy = self.position.access.map_or(0, |access| access.began_policy);
        let withdrawal = rights.withdrawal_of(interval).filter(|_| key.is_none() || chunk.ciphertext().is_none());
        let fault = match (rights.partitions.erasure_of(chunk.path()), withdrawal, chunk.is_counted_gap()) {
            (Some(order), ..) => {
                admitted.erasures.push(order);
                return Ok(None);
            }
            (_, Some(withdrawal), _) => {
                admitted.lost_to_narrowing = withdrawal.is_loss(began_policy, &header).then_some(withdrawal.policy);
                admitted.is_incomplete = key.is_some().then_some(true).or(admitted.is_incomplete);
                return Ok(None);
            }
            // Only the authority can say that a partition has been erased.
            _ if chunk.is_erased() && !self.is_current => return Err(Declined::NeedsAuthority),
            (.., counted) if counted.is_some() || chunk.ciphertext().is_none() => {
                admitted.is_incomplete = Some(admitted.has_gap() || counted.is_none());
                admitted.gap(Some(wanted).filter(|_| self.rate.is_none() && counted != Some(false)));
                return Ok(None);
            }
            _ if chunk.is_lost() => Fault::ModuleFailed,
            _ => match key.zip(keys) {
                None if header.policy > rights.stream.policy => return Err(Declined::NeedsAuthority),
                None => Fault::NoKey,
                Some((key, keys)) => {
                    let opened = self.ciphers.transforms(&keys.held.stack).map(|transforms| {
                        batch.open_chunk(chunk, &mut key.cipher(header.run, chunk.header().first, transforms))
                    });
                    match opened.map_err(Declined::from) {
                        Ok(Ok(events)) => {
                            let shortfall = rights.shortfall_of(interval, began_policy, &header);
                            admitted.lost_to_narrowing = shortfall.map(|one| one.policy).or(admitted.lost_to_narrowing);
                            return Ok(Some(events));
                        }
                        Ok(Err(Failure::NotAuthentic)) => Fault::Undecryptable,
                        Ok(Err(Failure::Module)) => Fault::ModuleFailed,
                        Err(Declined::Rejected(fault)) => fault,
                        Err(declined) => return Err(declined),
                    }
                }
            },
        };
        let (publisher, run) = (admitted.publisher.clone(), header.run);
        admitted.notices.push(Notice::CannotOpen { publisher, run, events: wanted, fault });
        Ok(None)
    }
}

impl BatchKeys<'_> {
    /// The publisher's key for a chunk's partition. `None` if the reader holds no prefix of that, in that generation.
    fn key_of(&self, levels: &Levels) -> Option<PrefixKey> {
        let own = usize::from(levels.publisher_depth);
        let between = |from, to| levels.path.tags().iter().copied().zip(levels.generations).take(to).skip(from);
        let from_above = |key: &PrefixKey, depth| {
            key.descend(between(depth, own)).for_publisher(self.signer).descend(between(own, usize::MAX))
        };
        if let Some(root) = &self.root {
            return Some(from_above(root, 0));
        }
        let mut fits = self
            .held
            .prefixes
            .iter()
            .filter(|one| one.path.contains(&levels.path) && levels.generations.starts_with(&one.generations));
        fits.find_map(|held| match held.path.depth() {
            depth if depth <= own => Some(from_above(&held.key, depth)),
            depth => {
                let (.., key) = held
                    .of_publishers
                    .iter()
                    .find(|(id, at, _)| (*id, *at) == (self.signer, levels.publisher_depth))?;
                Some(key.descend(between(depth, usize::MAX)))
            }
        })
    }
}
