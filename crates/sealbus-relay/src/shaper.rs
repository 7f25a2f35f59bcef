//! Sharing one link among the flows that cross it: within its bandwidth, live traffic first, and evenly by member.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use sealbus_model::Bandwidth;
use sealbus_net::{FrameWriter, system_time};
use sealbus_proto::relay::{Capacity, TokenBucket};
use tokio::io::AsyncWrite;
use tokio::time::Instant;

use super::turns::{Share, Turns};

/// Flows take turns of a fiftieth of a second, so that a large batch holds up no other flow for long.
const TURNS_PER_SECOND: u64 = 50;
const SLICE_BYTES: std::ops::RangeInclusive<u64> = 256..=64 << 10;
/// A flow gives way for at most this long at a time, so that it slows to a trickle and never times out.
const LONGEST_YIELD: Duration = Duration::from_secs(1);
/// A flow whose write has taken this long is held up by its reader and not by the link, so none gives way to it.
const STUCK: Duration = Duration::from_millis(250);
const YIELD_STEP: Duration = Duration::from_millis(2);

/// The priority of a flow on a link, the most urgent first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Priority {
    Reserved = 0,
    Live = 1,
    Replay = 2,
}

/// The scheduler of what one link sends. Its arrays have an element for each priority.
pub(super) struct Shaper {
    /// Bits a second, or zero for a link that declares no limit.
    bandwidth: AtomicU64,
    bucket: Mutex<TokenBucket>,
    /// Turns at the bucket, by the label of the member that a flow is for. Flows for no one member count as one.
    turns: Turns<Option<u64>>,
    /// Flows that are waiting for the bucket.
    queued: [AtomicUsize; 3],
    /// Flows that are writing to their sockets.
    writing: [AtomicUsize; 3],
    write_began_at: [Mutex<Instant>; 3],
    pub(super) bytes_sent: AtomicU64,
}

/// A guard that adds one to a count for as long as it lasts.
struct CountGuard<'a>(&'a AtomicUsize);

impl Shaper {
    pub(super) fn new() -> Self {
        let (bandwidth, bucket, queued, writing, bytes_sent) = Default::default();
        Self {
            bandwidth,
            bucket,
            turns: Turns::new(Capacity { slots: 1, slots_each: 1, credit: 0 }),
            queued,
            writing,
            write_began_at: [(); 3].map(|()| Mutex::new(Instant::now())),
            bytes_sent,
        }
    }

    pub(super) fn set_bandwidth(&self, bandwidth: Option<Bandwidth>) {
        self.bandwidth.store(bandwidth.map_or(0, |bandwidth| bandwidth.0), Relaxed);
    }

    /// Sends all that is queued in the writer. Background work has no `share`, since it would hold turns for long.
    pub(super) async fn flush(
        &self,
        writer: &mut FrameWriter<impl AsyncWrite + Unpin>,
        priority: Priority,
        label: Option<u64>,
        share: Option<&Share>,
    ) -> io::Result<()> {
        let rank = priority as usize;
        while writer.unsent() > 0 {
            self.give_way(rank).await;
            let bandwidth = self.bandwidth.load(Relaxed);
            let slice = if bandwidth == 0 { u64::MAX } else { bandwidth / 8 / TURNS_PER_SECOND };
            let bytes = writer.unsent().min(slice.clamp(*SLICE_BYTES.start(), *SLICE_BYTES.end()) as usize);
            if bandwidth > 0 {
                let _queued = CountGuard::new(&self.queued[rank]);
                let _turn = self.turns.take(label, bytes as u64).await;
                let wait = self.bucket.lock().wait(system_time());
                // Even a sleep of no length would wait for the timer's next tick.
                if !wait.is_zero() {
                    tokio::time::sleep(wait).await;
                }
                self.bucket.lock().charge(bytes, Bandwidth(bandwidth), system_time());
            }
            let _writing = CountGuard::new(&self.writing[rank]);
            *self.write_began_at[rank].lock() = Instant::now();
            match share {
                Some(share) => share.send(writer, bytes).await?,
                None => writer.flush_part(bytes).await?,
            }
            self.bytes_sent.fetch_add(bytes as u64, Relaxed);
        }
        Ok(())
    }

    /// Waits while a more urgent flow is busy, for at most `LONGEST_YIELD`.
    async fn give_way(&self, rank: usize) {
        let is_busy = |other: usize| {
            self.queued[other].load(Relaxed) > 0
                || (self.writing[other].load(Relaxed) > 0 && self.write_began_at[other].lock().elapsed() < STUCK)
        };
        for _ in 0..LONGEST_YIELD.as_millis() / YIELD_STEP.as_millis() {
            if !(0..rank).any(is_busy) {
                break;
            }
            tokio::time::sleep(YIELD_STEP).await;
        }
    }
}

impl<'a> CountGuard<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for CountGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many bytes of `other`, which began first, are still unsent when a flow of `own` class has sent as many.
    async fn left_of(other: Priority, own: Priority) -> usize {
        let shaper = Shaper::new();
        shaper.set_bandwidth(Some(Bandwidth(800_000)));
        let [mut first, mut second] = [(); 2].map(|()| FrameWriter::new(tokio::io::sink()));
        first.queue(&[&[0; 100_000]]);
        second.queue(&[&[0; 50_000]]);
        let later = async {
            tokio::task::yield_now().await;
            shaper.flush(&mut second, own, None, None).await
        };
        tokio::select! {
            biased;
            _ = shaper.flush(&mut first, other, None, None) => {}
            _ = later => {}
        }
        first.unsent()
    }

    #[tokio::test]
    async fn live_traffic_goes_before_replay_and_equals_take_turns() {
        assert!(left_of(Priority::Replay, Priority::Live).await > 75_000);
        assert!(left_of(Priority::Live, Priority::Reserved).await > 75_000);
        assert!((10_000..55_000).contains(&left_of(Priority::Live, Priority::Live).await));
    }

    #[tokio::test]
    async fn a_member_with_many_replays_gets_no_more_of_a_link() {
        let shaper = Shaper::new();
        shaper.set_bandwidth(Some(Bandwidth(800_000)));
        let [mut single, mut many @ ..] = [(); 9].map(|()| FrameWriter::new(tokio::io::sink()));
        many.iter_mut().chain([&mut single]).for_each(|writer| writer.queue(&[&[0; 50_000]]));
        let greedy = many.iter_mut().map(|writer| shaper.flush(writer, Priority::Replay, Some(1), None));
        tokio::select! {
            biased;
            _ = futures_util::future::join_all(greedy) => {}
            _ = shaper.flush(&mut single, Priority::Replay, Some(2), None) => {}
        }
        // Each delay of this test lets the first in line send one burst more.
        let sent: usize = many.iter().map(|writer| 50_004 - writer.unsent()).sum();
        assert!((30_000..200_000).contains(&sent), "{sent}");
    }
}
