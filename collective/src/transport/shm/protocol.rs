//! Who may touch which shared bytes, and who must be woken. It holds no data, so that loom can check it.

use std::ops::Range;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use smallvec::SmallVec;

/// A handle to an atomic `u64` that starts at zero.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

/// Says that a rank is about to sleep.
///
/// The sleeper arms, then looks for news; a publisher publishes, then looks for sleepers. With a full fence in the
/// middle of each, at least one of them sees the other.
pub(super) struct Bell<W>(pub W);

impl<W: Word> Bell<W> {
    pub fn arm(&self) {
        self.0.swap(1, Relaxed);
        W::fence(SeqCst);
    }

    pub fn disarm(&self) {
        self.0.swap(0, Relaxed);
    }

    /// Call after publishing: `wake` gets those of `seats` that need it, and no other publisher gets them too. If some
    /// sleep, `is_news` is asked whether they have anything to wake for.
    #[inline]
    pub fn ring(
        bells: &[Self],
        seats: impl IntoIterator<Item = usize>,
        is_news: impl FnOnce() -> bool,
        wake: impl Fn(usize),
    ) {
        W::fence(SeqCst);
        let mut sleepers = seats.into_iter().filter(|&seat| bells[seat].0.load(Relaxed) == 1).peekable();
        if sleepers.peek().is_some() && is_news() {
            sleepers.filter(|&seat| bells[seat].0.swap(0, Relaxed) == 1).for_each(wake);
        }
    }
}

/// Says that some rank has given up on a collective, and taken back the tensors that it had lent to it.
///
/// That rank does not wait for the others, who may be frozen. So they may read memory that no longer holds its tensor,
/// and pass that on. Each therefore looks here once all have finished, as the reader of a sequence lock does.
pub(super) struct Recall<W>(pub W);

impl<W: Word> Recall<W> {
    /// Call before the memory changes.
    pub fn announce(&self) {
        self.0.swap(1, Relaxed);
        W::fence(SeqCst);
    }

    /// Call after the last read of lent memory, and before telling the others that this rank has finished.
    pub fn finish_reading(&self) {
        W::fence(Acquire);
    }

    /// Call once all ranks have finished. Without it, all that any of them has read was right.
    pub fn has_happened(&self) -> bool {
        self.0.load(Relaxed) == 1
    }
}

/// One end of a ring buffer. Each end counts the bytes that it has passed, and only it writes its count.
pub(super) struct End<W> {
    mine: W,
    theirs: W,
    capacity: usize,
    /// How far this end may be ahead of the other: the capacity for the writer, 0 for the reader.
    lead: u64,
    passed: u64,
    /// As far as this end may go by the other's count when it was last read.
    limit: u64,
}

impl<W: Word> End<W> {
    pub fn writer(written: W, read: W, capacity: usize) -> Self {
        Self { mine: written, theirs: read, capacity, lead: capacity as u64, passed: 0, limit: 0 }
    }

    pub fn reader(written: W, read: W, capacity: usize) -> Self {
        Self { mine: read, theirs: written, capacity, lead: 0, passed: 0, limit: 0 }
    }

    /// The bytes of the buffer that this end has to itself, up to the buffer's end.
    #[inline]
    pub fn window(&mut self) -> Range<usize> {
        if self.limit == self.passed {
            self.limit = self.theirs.load(Acquire) + self.lead;
        }
        let start = (self.passed % self.capacity as u64) as usize;
        start..(start + (self.limit - self.passed) as usize).min(self.capacity)
    }

    /// Hands the first `bytes` of the window to the other end.
    #[inline]
    pub fn advance(&mut self, bytes: usize) {
        self.passed += bytes as u64;
        self.mine.store(self.passed, Release);
    }
}

/// How many turns a rank may have dealt and not yet collected.
pub(super) const LAG: usize = 2;

/// The slots that each rank has. To deal turn `t` it must have collected `t - LAG`, so it has seen every member deal
/// that turn, so each of them had collected `t - 2 * LAG`, the last turn that used the same slot.
pub(super) const SLOTS: usize = 2 * LAG;

/// The steps of a turn that other ranks wait for.
#[derive(Clone, Copy)]
pub(crate) enum Phase {
    Dealt,
    Combined,
}

/// The turns that the members of a board take together. In each, every member
///
/// 1. *deals*: it has its own slot to itself;
/// 2. *combines*, if the turn has that step: it has its own part of every member's slot to itself;
/// 3. *collects*: it may read every member's slot.
///
/// Each step returns the turn's number if it may start, and `finish` or `finish_collecting` ends it.
pub(super) struct Turns<W> {
    seat: usize,
    /// By seat, phase and `turn % SLOTS`: how many turns that rank had taken through the phase after the last such
    /// turn. Only that rank writes them, and a phase's words may all be the same one.
    counts: Vec<[[W; SLOTS]; 2]>,
    /// The seats of the members.
    pub members: SmallVec<[usize; 8]>,
    /// This rank's own counts.
    done: [u64; 2],
    collected: u64,
    /// Turns in which no slots are swapped.
    kept: Range<u64>,
}

impl<W: Word> Turns<W> {
    /// All seats are members at first.
    pub fn new(seat: usize, counts: Vec<[[W; SLOTS]; 2]>) -> Self {
        Self { seat, members: (0..counts.len()).collect(), counts, done: [0; 2], collected: 0, kept: 0..0 }
    }

    pub fn next(&self) -> u64 {
        self.collected
    }

    /// Goes on with other members, from a turn that none of them has taken. The old members must have ended with a
    /// turn that each dealt only after collecting all before it, and in which no slot was used.
    pub fn regroup(&mut self, members: impl Iterator<Item = usize>, turn: u64) {
        assert!(self.done[Phase::Dealt as usize] == self.collected && turn >= self.collected);
        (self.members, self.done, self.collected) = (members.collect(), [turn; 2], turn);
    }

    /// The number, among all of the board's, of the slot that a member has in a turn.
    ///
    /// Two members swap their slots after each use, so that each writes the cache lines that it was the last to read.
    /// Taking a line back from its reader only to overwrite it is several times slower.
    #[inline]
    pub fn slot(&self, seat: usize, turn: u64) -> usize {
        let seat = match self.members[..] {
            [first, second] if turn / SLOTS as u64 % 2 == 1 && !self.kept.contains(&turn) => first + second - seat,
            _ => seat,
        };
        seat * SLOTS + turn as usize % SLOTS
    }

    /// Has the members keep their own slots in the next `turns` that they deal, which halves the cache that those take.
    /// It is for turns in which each reads back what it dealt. All members must do this at the same point.
    pub fn keep_slots(&mut self, turns: usize) {
        assert!(self.kept.end <= self.collected);
        let next = self.done[Phase::Dealt as usize];
        self.kept = next..next + turns as u64;
    }

    #[inline]
    pub fn deal(&self) -> u64 {
        let turn = self.done[Phase::Dealt as usize];
        assert!(turn - self.collected < LAG as u64, "the slot may still be in use");
        turn
    }

    #[inline]
    pub fn combine(&self) -> Option<u64> {
        self.once_all_have(Phase::Dealt, self.done[Phase::Combined as usize])
    }

    #[inline]
    pub fn collect(&self, after: Phase) -> Option<u64> {
        self.once_all_have(after, self.collected)
    }

    #[inline]
    pub fn finish(&mut self, phase: Phase) {
        let turn = self.done[phase as usize];
        self.done[phase as usize] += 1;
        self.count(self.seat, phase, turn).store(turn + 1, Release);
    }

    /// Whether all members have done the step that this rank has just finished, which is all that anyone waits for.
    /// Of members that ask after a full fence, the last to finish is sure to be told so.
    #[inline]
    pub fn is_complete(&self, phase: Phase) -> bool {
        self.once_all_have(phase, self.done[phase as usize] - 1).is_some()
    }

    #[inline]
    pub fn finish_collecting(&mut self) {
        self.collected += 1;
        let combined = &mut self.done[Phase::Combined as usize];
        *combined = self.collected.max(*combined);
    }

    #[inline]
    pub fn others(&self) -> impl Iterator<Item = usize> {
        self.members.iter().copied().filter(|&seat| seat != self.seat)
    }

    #[inline]
    fn count(&self, seat: usize, phase: Phase, turn: u64) -> &W {
        &self.counts[seat][phase as usize][turn as usize % SLOTS]
    }

    #[inline]
    fn once_all_have(&self, phase: Phase, turn: u64) -> Option<u64> {
        let all_have = self.done[phase as usize] > turn
            && self.others().all(|seat| self.count(seat, phase, turn).load(Acquire) > turn);
        all_have.then_some(turn)
    }
}
