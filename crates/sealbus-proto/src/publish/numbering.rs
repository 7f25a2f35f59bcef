//! Numbering a run, once its relays have said what they know.

use std::time::Duration;

use sealbus_crypto::batch::{Batch, BatchHeader, MAX_SERIAL, PreviousRun, RunLink};
use sealbus_crypto::stack::Modules;
use sealbus_model::{SignerId, Time};

use super::evidence::verify_own;
use super::ledger::RunLedger;
use super::run::PublisherRun;
use super::starting::Starting;
use crate::wire::management::RunStage;
use crate::wire::snapshot::ListedRun;

/// How long a run waits for its other relays, once one has answered.
const OFFER_WAIT: Duration = Duration::from_secs(1);

impl PublisherRun {
    /// Whether the run has no number yet, and has heard from enough of its relays to take one.
    pub fn may_start(&self, now: Time) -> bool {
        let Some(Starting { offers, first_offer_at: Some(first), .. }) = &self.starting else { return false };
        let has_all = self.window.relays_up().all(|relay| offers.contains(&relay));
        self.blocked_by.is_none() && (has_all || now.distance(*first) >= OFFER_WAIT)
    }

    /// Numbers the run above the highest number that the ledger, the authority or a relay can prove, and signs its
    /// first batch. Save the ledger before that is sent.
    pub fn start(&mut self, ledger: &mut RunLedger, now: Time) {
        let Some(Starting { evidence, listed, .. }) = self.starting.take() else { return };
        let describe = |run: &ListedRun| PreviousRun {
            serial: run.serial,
            run: run.run,
            is_finished: run.end_sealed_at.is_some(),
            at: run.end_sealed_at.unwrap_or(run.began_at),
            policy: run.policy,
        };
        let known = listed.iter().chain(&ledger.runs).filter(|run| (1..MAX_SERIAL).contains(&run.serial)).map(describe);
        let mut previous = known.max_by_key(|run| (run.serial, run.is_finished));
        for batch in evidence.values() {
            let floor = previous.map_or(0, |previous| previous.serial);
            previous = Some(batch)
                .filter(|batch| batch.header().serial() > floor)
                .and_then(|batch| self.proved_run(batch, ledger))
                .or(previous);
        }
        ledger.highest = previous.map_or(0, |previous| previous.serial).max(ledger.highest) + 1;
        self.next.link = Some(RunLink { instance: self.instance(), serial: ledger.highest, previous });
        (self.next.began_at, self.next.began_policy) = (now, self.next.policy);
        self.polled_at = now;
        self.sign_heartbeat(now);
    }

    /// Records the run in the ledger, unless nothing of it has been acknowledged.
    pub fn record(&self, ledger: &mut RunLedger) {
        let BatchHeader { run, began_at, policy, .. } = self.next;
        let end_sealed_at = match self.stage() {
            RunStage::Starting => return,
            RunStage::Live => None,
            RunStage::Finished { end_sealed_at } => Some(end_sealed_at),
        };
        let (publisher, serial) = (self.next.signer_id(), self.next.serial());
        ledger.record(ListedRun { publisher, run, serial, began_at, policy, ended_at: None, end_sealed_at });
    }

    fn instance(&self) -> u64 {
        self.signing_context.keys().instance().map_or(0, |instance| instance.number)
    }

    /// The run that a relay's batch proves. `None` if this publisher did not sign it for this stream, or it is void.
    fn proved_run(&self, batch: &Batch, ledger: &RunLedger) -> Option<PreviousRun> {
        let (header, own) = (batch.header(), SignerId { node: self.next.signer, instance: self.instance() });
        let is_own = (header.stream, header.signer_id()) == (self.next.stream, own);
        let is_void = header.serial() <= ledger.highest && batch.chunks().all(|chunk| chunk.header().end() == 0);
        (is_own && !is_void).then_some(())?;
        verify_own(batch, &self.signing_context.keys(), &Modules::default())?;
        let (serial, run, policy) = (header.serial(), header.run, header.policy);
        // An end that is stored may not have been acknowledged, so the run is not called finished.
        Some(PreviousRun { serial, run, is_finished: false, at: header.sealed_at, policy })
    }
}
