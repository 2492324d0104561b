//! After a failure or a stall, brings the ranks' histories to one of them, which prints them.
//!
//! The tree may be cut by then, so each rank calls the first that is not blamed. It also brings what it last heard from
//! its neighbours, which is all that is left of a dead one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix::event::PollFd;

use crate::job::history::{Column, table};
use crate::job::purpose::Purpose;
use crate::job::state::JobState;
use crate::net::{Framed, Socket};
use crate::os;
use crate::rank::Rank;

/// How long a rank waits for the others' part in it.
const PATIENCE: Duration = Duration::from_millis(500);

/// In a larger job, only these and the neighbours of a lost rank call.
const MAX_WITNESSES: usize = 256;

#[derive(Default)]
pub(super) struct Postmortem {
    /// The latest of each rank.
    columns: BTreeMap<Rank, Column>,
    telling: Option<Framed>,
    hearing: Vec<Framed>,
    /// On the rank that prints: how many final columns there can be.
    expected: Option<usize>,
    /// Set while it is under way.
    deadline: Option<Instant>,
}

impl Postmortem {
    pub fn hear(&mut self, rank: Rank, column: Column) {
        if column.is_final || self.deadline.is_none() || !self.columns.contains_key(&rank) {
            self.columns.insert(rank, column);
        }
    }

    fn hear_witness(&mut self, columns: BTreeMap<Rank, Column>, size: usize) {
        columns.into_iter().filter(|(rank, _)| rank.index() < size).for_each(|(rank, column)| self.hear(rank, column));
    }

    pub fn admit(&mut self, socket: Socket) {
        self.hearing.push(Framed::new(socket));
    }

    pub fn open(&mut self, state: &JobState, blamed: Option<Rank>) {
        // A subset's parent has its own, and an elastic job gets over its failures.
        if !state.is_whole || state.config.master.is_some() || self.deadline.is_some() && blamed.is_none() {
            return;
        }
        let departed = state.departed.lock().clone();
        let is_there = |rank: &Rank| Some(*rank) != blamed && departed.iter().all(|(gone, _)| gone != rank);
        let witnesses: Vec<_> = (0..state.roster.size().min(MAX_WITNESSES)).map(Rank::new).filter(is_there).collect();
        let knows_more = blamed.is_some_and(|rank| rank == state.rank || self.columns.contains_key(&rank));
        let Some(&first) = witnesses.first().filter(|_| knows_more || witnesses.contains(&state.rank)) else { return };
        self.columns.insert(state.rank, state.history.column(true));
        self.deadline = Some(Instant::now() + PATIENCE);
        if first == state.rank {
            self.expected = Some(witnesses.len());
        } else {
            let (address, purpose) = (state.roster.member(first).address, Purpose::Postmortem.encode());
            self.telling = Framed::dial(address, &state.pass.at(first), purpose).ok();
            self.telling.iter_mut().for_each(|link| link.send(&self.columns));
        }
    }

    /// Goes as far as it can without waiting.
    pub fn advance(&mut self, state: &JobState) {
        let Some(deadline) = self.deadline else { return };
        self.telling.take_if(|link| link.connect().is_err() || link.flush());
        for mut link in std::mem::take(&mut self.hearing) {
            match link.recv::<BTreeMap<Rank, Column>>() {
                Ok(Some(columns)) => self.hear_witness(columns, state.roster.size()),
                Ok(None) => self.hearing.push(link),
                Err(_) => {}
            }
        }
        let is_heard = self.expected.is_none_or(|all| self.columns.values().filter(|it| it.is_final).count() >= all);
        if is_heard && self.telling.is_none() || Instant::now() >= deadline {
            self.expected.and_then(|_| table(&state.roster, &self.columns)).into_iter().for_each(os::warn);
            let mut columns = std::mem::take(&mut self.columns);
            columns.values_mut().for_each(|column| column.is_final = false);
            *self = Self { columns, ..Self::default() };
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn wakers(&self) -> impl Iterator<Item = PollFd<'_>> {
        let links = self.telling.iter().chain(&self.hearing).filter(|_| self.deadline.is_some());
        links.map(Framed::waker)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Roster;
    use crate::job::history::{Entry, History};

    #[test]
    fn damaged_histories_still_make_a_table() {
        let (roster, history) = (Roster::for_test([0, 0, 1]), History::default());
        history.push(Entry::Called("barrier", None), 0);
        let valid = BTreeMap::from([(Rank(1), history.column(true)), (Rank(2), history.column(false))]);
        let tables = crate::fuzz::messages(&[valid], 2000).into_iter().filter_map(|columns| {
            let mut postmortem = Postmortem::default();
            postmortem.hear_witness(columns, roster.size());
            table(&roster, &postmortem.columns)
        });
        assert!(tables.count() > 1000);
    }
}
