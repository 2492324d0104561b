//! Ring allreduce: a reduce-scatter, then an allgather, of `size - 1` steps each.
//! Every rank sends `2 * (size - 1) / size` of the buffer, the least any algorithm can.
//!
//! In step `s` a rank sends share `me - 1 - s` to the right and receives share `me - 2 - s` from the left, which is the
//! one that it sends next. Steps do not wait for each other: a byte is passed on as soon as it has been received and
//! summed. The buffer goes round in *windows* that fit the cache, and one window's first step follows the last step of
//! the one before without a pause.

use std::ops::Range;

use super::group::Team;
use super::mover::{Merge, Mover};
use super::{piece, share};
use crate::error::Result;
use crate::tensor::Slices;
use crate::tensor::kernel::Reducer;

/// A rank's share of one window is this many segments, which is as much as it can have in flight.
pub(super) const WINDOW_SEGMENTS: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Steps<'a> {
    ReduceScatter(&'a Reducer),
    Allgather,
    Allreduce(&'a Reducer),
}

/// How far one direction has come. `leg` counts the steps of all windows.
#[derive(Clone, Copy, Default)]
struct Cursor {
    leg: usize,
    bytes: usize,
}

pub(super) struct Ring<'a, F> {
    team: &'a Team,
    steps: Range<usize>,
    reducer: Option<&'a Reducer>,
    /// Gives the share of a window that belongs to a position.
    share: F,
    sent: Cursor,
    received: Cursor,
}

impl<'a, F: Fn(usize, usize) -> Range<usize>> Ring<'a, F> {
    pub fn new(team: &'a Team, steps: Steps<'a>, share: F) -> Self {
        let half = team.len() - 1;
        let (steps, reducer) = match steps {
            Steps::ReduceScatter(reducer) => (0..half, Some(reducer)),
            Steps::Allgather => (half..2 * half, None),
            Steps::Allreduce(reducer) => (0..2 * half, Some(reducer)),
        };
        Self { team, steps, reducer, share, sent: Cursor::default(), received: Cursor::default() }
    }

    /// Finishes the first `needed` windows, and meanwhile works ahead on the first `available`.
    pub fn run(&mut self, mover: &mut Mover, data: &mut Slices, needed: usize, available: usize) -> Result<()> {
        let (needed, available) = (needed * self.steps.len(), available * self.steps.len());
        while self.sent.leg < needed || self.received.leg < needed {
            let has_sent = self.sent.leg < available && self.send(mover, data)?;
            let has_received = self.received.leg < available && self.receive(mover, data)?;
            if !has_sent && !has_received {
                mover.channel.idle(None, None)?;
            }
        }
        Ok(())
    }

    fn send(&mut self, mover: &mut Mover, data: &Slices) -> Result<bool> {
        let Cursor { leg, bytes } = self.sent;
        let (step, share) = self.leg(leg, 1);
        let ready = match self.received {
            received if step == self.steps.start || received.leg >= leg => share.len(),
            received if received.leg + 1 == leg => received.bytes,
            _ => 0,
        };
        let right = self.team.ranks[(self.team.me + 1) % self.team.len()];
        let sent = mover.push(right, data, share.start + bytes..share.start + ready)?;
        Ok(self.sent.advance(sent, share.len()))
    }

    fn receive(&mut self, mover: &mut Mover, data: &mut Slices) -> Result<bool> {
        let (step, share) = self.leg(self.received.leg, 2);
        let merge = self.reducer.filter(|_| step < self.team.len() - 1).map(|reducer| Merge {
            reducer,
            theirs: self.team.weight(self.behind(step + 1), step + 1),
            mine: self.team.weight(self.team.me, 1),
        });
        let left = self.team.ranks[self.behind(1)];
        let received = mover.pull(left, data, share.start + self.received.bytes..share.end, merge)?;
        Ok(self.received.advance(received, share.len()))
    }

    /// The step of a leg, and the share of the position `step + distance` behind this one.
    fn leg(&self, leg: usize, distance: usize) -> (usize, Range<usize>) {
        let step = self.steps.start + leg % self.steps.len();
        (step, (self.share)(leg / self.steps.len(), self.behind(step + distance)))
    }

    fn behind(&self, distance: usize) -> usize {
        (self.team.me + 2 * self.team.len() - distance) % self.team.len()
    }
}

impl Cursor {
    /// Tells whether it moved.
    fn advance(&mut self, bytes: usize, leg_bytes: usize) -> bool {
        self.bytes += bytes;
        let is_done = self.bytes == leg_bytes;
        if is_done {
            *self = Self { leg: self.leg + 1, bytes: 0 };
        }
        is_done || bytes > 0
    }
}

pub(super) fn allreduce(mover: &mut Mover, team: &Team, data: &mut Slices, reducer: &Reducer) -> Result<()> {
    let (all, window_bytes) = (0..data.bytes(), team.len() * WINDOW_SEGMENTS * mover.segment_bytes);
    let windows = all.len().div_ceil(window_bytes);
    let share = |window, position| share(&piece(&all, window_bytes, window), team.len(), position);
    Ring::new(team, Steps::Allreduce(reducer), share).run(mover, data, windows, windows)
}
