//! Making connections wait for their turns at what they share.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::num::NonZero;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use sealbus_model::NodeId;
use sealbus_net::{FrameWriter, blocking, steady_time};
use sealbus_proto::relay::{
    Allowances, Capacity, FairQueue, SMALL_BYTES, SourceAddress, TURN_BYTES, turn_capacity, turn_cost, turn_slice,
};
use tokio::io::AsyncWrite;
use tokio::sync::oneshot;

/// A fair queue in which tasks wait. Clones share it.
#[derive(Clone)]
pub(super) struct Turns<K: Ord + Copy>(Arc<Mutex<FairQueue<K, oneshot::Sender<Turn<K>>>>>);

/// A slot of a queue, which is passed on when this is dropped.
pub(super) struct Turn<K: Ord + Copy> {
    /// `None` if the slot has been given back already.
    turns: Option<Turns<K>>,
    party: K,
}

impl<K: Ord + Copy> Turns<K> {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self(Arc::new(Mutex::new(FairQueue::new(capacity))))
    }

    /// Waits for a turn. Safe to cancel.
    pub(super) async fn take(&self, party: K, cost: u64) -> Turn<K> {
        let (grant, granted) = oneshot::channel();
        self.update(|queue| queue.push(party, cost, grant));
        granted.await.expect("the queue drops no request")
    }

    /// Changes the queue, and hands out its free slots.
    fn update(&self, change: impl FnOnce(&mut FairQueue<K, oneshot::Sender<Turn<K>>>)) {
        let mut queue = self.0.lock();
        change(&mut queue);
        while let Some((party, grant)) = queue.pop() {
            if let Err(mut unwanted) = grant.send(Turn { turns: Some(self.clone()), party }) {
                unwanted.turns = None;
                queue.release(party);
            }
        }
    }
}

impl<K: Ord + Copy> Drop for Turn<K> {
    fn drop(&mut self) {
        self.turns.iter().for_each(|turns| turns.update(|queue| queue.release(self.party)));
    }
}

/// Whose share a piece of work is counted against.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    Node(NodeId),
    /// A client that has yet to authenticate.
    Stranger(SourceAddress),
}

/// The queues that all of a relay's connections share.
pub(super) struct Scheduler {
    allowances: Mutex<Allowances>,
    /// Turns at receiving, sending and making handshakes. They leave one core free for small work.
    traffic: Turns<Party>,
    /// Turns at reading a log from the disk.
    disk: Turns<NodeId>,
}

impl Default for Scheduler {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            allowances: Mutex::default(),
            traffic: Turns::new(turn_capacity((cores - 1).max(1))),
            disk: Turns::new(turn_capacity(cores.max(2))),
        }
    }
}

impl Scheduler {
    /// Begins a handshake in a turn of the address that it comes from.
    pub(super) async fn greet<T>(&self, address: IpAddr, handshake: impl Future<Output = T>) -> T {
        self.in_turn(Party::Stranger(address.into()), TURN_BYTES, handshake).await
    }

    /// Runs `work` in a turn until it first has to wait, so that a peer which has stopped holds up nobody else.
    async fn in_turn<T>(&self, party: Party, bytes: usize, work: impl Future<Output = T>) -> T {
        let (turn, mut work) = (self.traffic.take(party, turn_cost(bytes)).await, pin!(work));
        let first = poll_fn(|context| Poll::Ready(work.as_mut().poll(context))).await;
        if bytes > SMALL_BYTES {
            // The runtime looks at its sockets only when it has nothing to run, and small work may be waiting there.
            tokio::task::yield_now().await;
        }
        drop(turn);
        match first {
            Poll::Ready(done) => done,
            Poll::Pending => work.await,
        }
    }
}

/// One node's share of a relay, which all its connections draw on.
#[derive(Clone)]
pub(super) struct Share {
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) node: NodeId,
}

impl Share {
    /// Does work on this many bytes: at once if it is within the node's allowance, and otherwise in its turn.
    pub(super) async fn run<T>(&self, bytes: usize, work: impl Future<Output = T>) -> T {
        let is_admitted = self.scheduler.allowances.lock().admit(self.node, bytes, steady_time());
        if is_admitted { work.await } else { self.scheduler.in_turn(Party::Node(self.node), bytes, work).await }
    }

    /// Sends the first `bytes` of what is queued in the writer.
    pub(super) async fn send(
        &self,
        writer: &mut FrameWriter<impl AsyncWrite + Unpin>,
        mut bytes: usize,
    ) -> io::Result<()> {
        while bytes > 0 {
            let slice = turn_slice(bytes);
            self.run(slice, writer.flush_part(slice)).await?;
            bytes -= slice;
        }
        Ok(())
    }

    /// Does one read of a log, in the node's turn at the disk.
    pub(super) async fn read<T: Send + 'static>(&self, read: impl FnOnce() -> T + Send + 'static) -> T {
        let _turn = self.scheduler.disk.take(self.node, turn_cost(TURN_BYTES)).await;
        blocking(read).await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_task_that_is_cancelled_before_or_after_its_turn_comes_passes_it_on() {
        let turns = Turns::new(turn_capacity(1));
        let held = turns.take(0, 1).now_or_never().unwrap();
        let [mut before, mut after, mut patient] = [1, 2, 3].map(|party| Box::pin(turns.take(party, 1)));
        assert!([&mut before, &mut after, &mut patient].into_iter().all(|one| one.now_or_never().is_none()));
        drop((before, held));
        assert!((&mut patient).now_or_never().is_none());
        drop(after);
        assert!(patient.now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_reader_that_has_stopped_holds_up_not_even_its_own_member() {
        let share = Share { scheduler: Arc::default(), node: NodeId::from_bytes([1; 16]) };
        let (near, _far) = tokio::io::duplex(1);
        let (mut stopped, mut reading) = (FrameWriter::new(near), FrameWriter::new(tokio::io::sink()));
        let frame = vec![0; 4 * TURN_BYTES];
        stopped.queue(&[&frame]);
        reading.queue(&[&frame]);
        tokio::select! {
            biased;
            _ = share.send(&mut stopped, frame.len()) => panic!("nothing reads this"),
            sent = share.send(&mut reading, frame.len()) => sent.unwrap(),
            () = tokio::time::sleep(std::time::Duration::from_secs(60)) => panic!("the turn was kept"),
        }
    }
}
