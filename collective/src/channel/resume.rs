//! Lets a collective be put down in a wait, and taken up again by any thread.
//!
//! Taking it up means calling it again with the same arguments. That is sound for a collective that changes things only
//! in *steps* (see [`Channel::step`](super::Channel::step)), each of which does its waiting first or notes how far it
//! has come: the steps that are done are skipped, and the one that was cut short goes on.

use std::time::Instant;

use crate::error::Error;

/// Why a collective has returned before its end.
pub(crate) enum Halt {
    /// Its deadline has passed in a wait. Calling it again takes it up.
    Paused,
    /// The ranks' stamps differ. All of them know, and nothing has changed.
    Disagreed,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// For code that has given neither a deadline nor a stamp.
impl From<Halt> for Error {
    fn from(halt: Halt) -> Self {
        let Halt::Failed(error) = halt else { unreachable!("a collective has halted on a route that cannot") };
        error
    }
}

#[derive(Default)]
pub(crate) struct Resume {
    /// How many steps the present call has come to, and how many this and earlier calls have done.
    reached: u64,
    done: u64,
    /// A digest of the addresses that those steps have worked on.
    memory: usize,
    /// A wait that goes on past this pauses the collective.
    pub(super) pause_at: Option<Instant>,
    pub(super) is_paused: bool,
}

impl Resume {
    /// Call before a collective, or before the same one again if it was paused.
    pub fn open(&mut self, pause_at: Option<Instant>) {
        let (done, memory) = if self.is_paused { (self.done, self.memory) } else { (0, 0) };
        *self = Self { done, memory, pause_at, ..Self::default() };
    }

    /// Notes a digest of the addresses of the collective's tensors. False if it was paused with others.
    pub fn stays_on(&mut self, memory: usize) -> bool {
        [0, memory].contains(&std::mem::replace(&mut self.memory, memory))
    }

    /// Comes to the next step, and tells whether it is still to be done.
    #[inline]
    pub(super) fn reach(&mut self) -> bool {
        self.reached += 1;
        self.reached > self.done
    }

    #[inline]
    pub(super) fn finish_step(&mut self) {
        self.done = self.reached;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_paused_collective_must_stay_on_its_memory() {
        let mut resume = Resume::default();
        for (was_paused, memory, is_allowed) in [(false, 1, true), (false, 2, true), (true, 2, true), (true, 3, false)]
        {
            resume.is_paused = was_paused;
            resume.open(None);
            assert_eq!(resume.stays_on(memory), is_allowed);
        }
    }
}
