//! Sharing a resource evenly among those who want it, however many requests each has waiting.

use std::collections::{BTreeMap, VecDeque};

/// The most accounts that are kept for parties with nothing waiting or running. Past that they are all forgotten.
const MAX_IDLE_ACCOUNTS: usize = 4096;

/// The limits of a [`FairQueue`].
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// How many requests run at once.
    pub slots: usize,
    /// How many of those one party may have.
    pub slots_each: usize,
    /// How much of its unused share a party may catch up on. It lets one that asks for little go first.
    pub credit: u64,
}

/// A start-time fair queue of requests `T` from parties `K`. The next to run is from the party that has had least.
///
/// It never holds a request back while a slot is free for it, so a party that is alone does not wait.
#[derive(Debug)]
pub struct FairQueue<K, T> {
    capacity: Capacity,
    accounts: BTreeMap<K, Account<T>>,
    /// The parties whose next request may run, by what they have had and then by when they were put here.
    ready: BTreeMap<(u64, u64), K>,
    times_ready: u64,
    /// The virtual time: the most that a party had had when its request began.
    clock: u64,
    waiting: usize,
    running: usize,
}

/// One party's place in a queue.
#[derive(Debug)]
struct Account<T> {
    /// The virtual time up to which it has been served.
    served: u64,
    /// Its requests with their costs, oldest first.
    waiting: VecDeque<(u64, T)>,
    running: usize,
    /// Its key in `ready`, while it is there.
    place: Option<(u64, u64)>,
}

impl<K: Ord + Copy, T> FairQueue<K, T> {
    pub fn new(capacity: Capacity) -> Self {
        let (accounts, ready) = Default::default();
        Self { capacity, accounts, ready, times_ready: 0, clock: capacity.credit, waiting: 0, running: 0 }
    }

    /// Adds a request. Costs are in any one unit, which is also that of the credit.
    pub fn push(&mut self, party: K, cost: u64, request: T) {
        if self.accounts.len() > self.waiting + self.running + MAX_IDLE_ACCOUNTS {
            self.accounts.retain(|_, account| account.running > 0 || !account.waiting.is_empty());
        }
        let new = || Account { served: 0, waiting: VecDeque::new(), running: 0, place: None };
        self.accounts.entry(party).or_insert_with(new).waiting.push_back((cost, request));
        self.waiting += 1;
        self.line_up(party);
    }

    /// Returns the next request to run, if a slot is free. Give the slot back with [`Self::release`].
    pub fn pop(&mut self) -> Option<(K, T)> {
        (self.running < self.capacity.slots).then_some(())?;
        let ((start, _), party) = self.ready.pop_first()?;
        let account = self.accounts.get_mut(&party).expect("a party that is ready has an account");
        let (cost, request) = account.waiting.pop_front().expect("a party that is ready has a request");
        (account.served, account.running, account.place) = (start + cost, account.running + 1, None);
        (self.clock, self.waiting, self.running) = (self.clock.max(start), self.waiting - 1, self.running + 1);
        self.line_up(party);
        Some((party, request))
    }

    /// Frees the slot of one of this party's requests.
    pub fn release(&mut self, party: K) {
        self.accounts.get_mut(&party).expect("a party that holds a slot has an account").running -= 1;
        self.running -= 1;
        self.line_up(party);
    }

    /// How many requests have yet to run.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// Drops the oldest request of the party that has the most waiting.
    pub(super) fn shed(&mut self) {
        let Some(account) = self.accounts.values_mut().max_by_key(|account| account.waiting.len()) else { return };
        self.waiting -= usize::from(account.waiting.pop_front().is_some());
        if let Some(place) = account.place.take_if(|_| account.waiting.is_empty()) {
            self.ready.remove(&place);
        }
    }

    /// Puts a party among the ready ones, if it has a request that may run.
    fn line_up(&mut self, party: K) {
        let Some(account) = self.accounts.get_mut(&party) else { return };
        if account.place.is_none() && !account.waiting.is_empty() && account.running < self.capacity.slots_each {
            self.times_ready += 1;
            let place = (account.served.max(self.clock - self.capacity.credit), self.times_ready);
            self.ready.insert(*account.place.insert(place), party);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE_EACH: Capacity = Capacity { slots: 1, slots_each: 1, credit: 100 };

    /// Runs `turns` requests, each of which is made again when it ends. Returns the cost that each party was served.
    fn serve(queue: &mut FairQueue<usize, u64>, turns: usize) -> [u64; 4] {
        let (mut served, mut running) = ([0; 4], VecDeque::new());
        for _ in 0..turns {
            running.extend(std::iter::from_fn(|| queue.pop()));
            let (party, cost) = running.pop_front().unwrap();
            served[party] += cost;
            queue.release(party);
            queue.push(party, cost, cost);
        }
        for (party, cost) in running {
            queue.release(party);
            queue.push(party, cost, cost);
        }
        served
    }

    #[test]
    fn shares_depend_neither_on_the_number_of_requests_nor_on_their_size() {
        let mut queue = FairQueue::new(ONE_EACH);
        for (party, requests, cost) in [(0, 1, 10), (1, 50, 10), (2, 1, 70), (3, 9, 1)] {
            (0..requests).for_each(|_| queue.push(party, cost, cost));
        }
        let served = serve(&mut queue, 10_000);
        assert!(served.iter().all(|one| one.abs_diff(served[0]) <= 70), "{served:?}");
    }

    #[test]
    fn spare_slots_give_a_party_with_many_requests_no_more() {
        let mut queue = FairQueue::new(Capacity { slots: 16, ..ONE_EACH });
        (0..=50).for_each(|request| queue.push(request.min(1), 10, 10));
        assert_eq!(serve(&mut queue, 1000), [500, 500, 0, 0].map(|turns| 10 * turns));
    }

    #[test]
    fn a_party_that_was_idle_goes_first_but_only_for_its_credit() {
        let mut queue = FairQueue::new(ONE_EACH);
        (0..3).for_each(|party| queue.push(party, 10, 10));
        serve(&mut queue, 3000);
        queue.push(3, 10, 10);
        assert_eq!(serve(&mut queue, 10), [0, 0, 0, 100]);
        assert!(serve(&mut queue, 400).iter().all(|served| served.abs_diff(1000) <= 10));
    }

    #[test]
    fn parties_that_have_left_are_forgotten() {
        let mut queue = FairQueue::new(ONE_EACH);
        for party in 0..3 * MAX_IDLE_ACCOUNTS {
            queue.push(party, 1, ());
            assert_eq!(queue.pop(), Some((party, ())));
            queue.release(party);
            assert!(queue.accounts.len() <= MAX_IDLE_ACCOUNTS + 1);
        }
    }
}
