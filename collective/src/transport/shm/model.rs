//! The protocol under loom, which tries every interleaving within its bound and reports any data race or deadlock.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex};

use super::protocol::{Bell, End, LAG, Phase, Recall, SLOTS, Turns, Word};

type LoomWord = Arc<AtomicU64>;

impl Word for LoomWord {
    fn load(&self, order: Ordering) -> u64 {
        AtomicU64::load(self, order)
    }

    fn store(&self, value: u64, order: Ordering) {
        AtomicU64::store(self, value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        AtomicU64::swap(self, value, order)
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

/// A host: words, data that only the protocol protects, and a way to sleep that loom can see.
struct Host {
    words: Vec<[[LoomWord; SLOTS]; 2]>,
    cells: Vec<UnsafeCell<u64>>,
    bells: Vec<Bell<LoomWord>>,
    events: Vec<(Mutex<bool>, Condvar)>,
}

// SAFETY: loom fails the test on any access to a cell that is not ordered with the others.
unsafe impl Sync for Host {}

impl Host {
    fn get(&self, cell: usize) -> u64 {
        // SAFETY: checked by loom.
        self.cells[cell].with(|value| unsafe { *value })
    }

    fn set(&self, cell: usize, value: u64) {
        // SAFETY: checked by loom.
        self.cells[cell].with_mut(|place| unsafe { *place = value });
    }

    fn notify(&self, seats: impl IntoIterator<Item = usize>, is_news: impl FnOnce() -> bool) {
        Bell::ring(&self.bells, seats, is_news, |seat| {
            *self.events[seat].0.lock().unwrap() = true;
            self.events[seat].1.notify_one();
        });
    }

    fn publish(&self, turns: &mut Turns<LoomWord>, phase: Phase) {
        turns.finish(phase);
        self.notify(turns.others(), || turns.is_complete(phase));
    }

    /// Waits as a channel does. A lost wake-up is a deadlock.
    fn wait<T>(&self, seat: usize, mut attempt: impl FnMut() -> Option<T>) -> T {
        let (event, changed) = &self.events[seat];
        loop {
            if let Some(value) = attempt() {
                return value;
            }
            *event.lock().unwrap() = false;
            self.bells[seat].arm();
            let found = attempt();
            if found.is_none() {
                let mut is_set = event.lock().unwrap();
                while !*is_set {
                    is_set = changed.wait(is_set).unwrap();
                }
            }
            self.bells[seat].disarm();
            if let Some(value) = found {
                return value;
            }
        }
    }
}

fn check(seats: usize, cells: usize, preemptions: usize, rank: fn(&Host, usize)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 10_000);
    model.check(move || {
        let host = Arc::new(Host {
            words: (0..seats).map(|_| Default::default()).collect(),
            cells: (0..cells).map(|_| UnsafeCell::new(0)).collect(),
            bells: (0..seats).map(|_| Bell(Default::default())).collect(),
            events: (0..seats).map(|_| Default::default()).collect(),
        });
        let spawn = |(seat, host): (usize, Arc<Host>)| loom::thread::spawn(move || rank(&host, seat));
        let others: Vec<_> = (1..seats).zip(std::iter::repeat(host.clone())).map(spawn).collect();
        rank(&host, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_pipe_delivers_in_order_around_its_end() {
    check(2, 2, 2, |host, seat| {
        let [written, read, ..] = host.words[0][0].clone();
        let mut end = if seat == 0 { End::writer(written, read, 2) } else { End::reader(written, read, 2) };
        for value in 1..=3 {
            let cell = host.wait(seat, || end.window().next());
            if seat == 0 {
                host.set(cell, value)
            } else {
                assert_eq!(host.get(cell), value)
            }
            end.advance(1);
            host.notify([1 - seat], || true);
        }
    });
}

/// The cell for a part of a slot, on a host of two.
fn cell(turns: &Turns<LoomWord>, seat: usize, turn: u64, part: usize) -> usize {
    turns.slot(seat, turn) * 2 + part
}

#[test]
fn a_pipelined_allreduce_reuses_slots_without_a_race() {
    check(2, 4 * SLOTS, 1, |host, me| {
        let (mut turns, other) = (Turns::new(me, host.words.clone()), 1 - me);
        let (total, lag) = (SLOTS as u64 + 1, LAG as u64 - 1);
        for turn in 0..total + lag {
            if turn < total {
                host.set(cell(&turns, me, turns.deal(), other), turn);
                host.publish(&mut turns, Phase::Dealt);
            }
            if let Some(turn) = turn.checked_sub(lag) {
                assert_eq!(host.wait(me, || turns.collect(Phase::Combined)), turn);
                assert_eq!(host.get(cell(&turns, me, turn, other)), turn + 100);
                turns.finish_collecting();
            }
            if turn < total {
                let part = cell(&turns, other, host.wait(me, || turns.combine()), me);
                host.set(part, host.get(part) + 100);
                host.publish(&mut turns, Phase::Combined);
            }
        }
    });
}

#[test]
fn dealing_as_far_ahead_as_allowed_overwrites_nothing_unread() {
    check(2, 4 * SLOTS, 1, |host, me| {
        let (mut turns, other) = (Turns::new(me, host.words.clone()), 1 - me);
        let (total, lag) = (SLOTS as u64 + 1, LAG as u64 - 1);
        for turn in 0..total + lag {
            if turn < total {
                host.set(cell(&turns, me, turns.deal(), 0), turn);
                host.publish(&mut turns, Phase::Dealt);
            }
            if let Some(turn) = turn.checked_sub(lag) {
                assert_eq!(host.wait(me, || turns.collect(Phase::Dealt)), turn);
                assert_eq!(host.get(cell(&turns, other, turn, 0)), turn);
                turns.finish_collecting();
            }
        }
    });
}

#[test]
fn the_last_of_three_to_deal_wakes_the_others() {
    check(3, 0, 2, |host, me| {
        let mut turns = Turns::new(me, host.words.clone());
        host.publish(&mut turns, Phase::Dealt);
        assert_eq!(host.wait(me, || turns.collect(Phase::Dealt)), 0);
    });
}

/// Rank 0 lends a value, and takes it back as soon as it has finished its own part. Rank 1 copies it for the last rank.
#[test]
fn no_rank_trusts_what_was_read_after_a_loan_was_taken_back() {
    for seats in [2, 3] {
        check(seats, 0, 3, |host, me| {
            let (mut turns, [recall, lent, copied, ..]) =
                (Turns::new(me, host.words.clone()), host.words[0][1].clone());
            let (recall, is_last) = (Recall(recall), me + 1 == host.words.len());
            if me == 1 {
                Word::store(&copied, 100 + Word::load(&lent, Ordering::Relaxed), Ordering::Relaxed);
                recall.finish_reading();
            }
            turns.finish(Phase::Dealt);
            if me == 0 {
                recall.announce();
                Word::store(&lent, 1, Ordering::Relaxed);
            } else if is_last && turns.collect(Phase::Dealt).is_some() && !recall.has_happened() {
                assert_eq!(Word::load(&copied, Ordering::Relaxed), 100);
            }
        });
    }
}
