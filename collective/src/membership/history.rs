//! Each rank's last few operations, and the table that shows them side by side.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Roster;
use crate::rank::{Rank, RankSet};

const OPERATIONS: usize = 6;
const MAX_COLUMNS: usize = 4;
const MAX_WIDTH: usize = 44;

/// Recording one must cost next to nothing, so it becomes text only when it is shown.
pub(crate) enum Entry {
    Submitted(Arc<dyn Display + Send + Sync>),
    /// A `Communicator`'s operation, and its number of elements.
    Called(&'static str, Option<usize>),
}

/// A ring, and the number of entries that it has had.
#[derive(Default)]
pub(crate) struct History(Mutex<([Option<Entry>; OPERATIONS], u64)>);

impl History {
    #[inline]
    pub fn push(&self, entry: Entry) {
        let (entries, count) = &mut *self.0.lock();
        entries[*count as usize % OPERATIONS] = Some(entry);
        *count += 1;
    }

    pub(super) fn count(&self) -> u64 {
        self.0.lock().1
    }

    pub(super) fn column(&self, is_final: bool) -> Column {
        let (entries, count) = &*self.0.lock();
        let line = |index: u64| match entries[index as usize % OPERATIONS].as_ref()? {
            Entry::Submitted(request) => Some(format!("{} {request}", index + 1)),
            Entry::Called(name, Some(len)) => Some(format!("{} {name} of {len}", index + 1)),
            Entry::Called(name, None) => Some(format!("{} {name}", index + 1)),
        };
        Column { is_final, lines: (count.saturating_sub(OPERATIONS as u64)..*count).filter_map(line).collect() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Column {
    /// False if it came with a heartbeat, after which the rank may have done more.
    pub is_final: bool,
    lines: Vec<String>,
}

/// Ranks that did the same share a column. If there are too many, those of the fewest ranks say the most.
pub(super) fn table(roster: &Roster, ranks: &BTreeMap<Rank, Column>) -> Option<String> {
    let mut groups = BTreeMap::<&Column, RankSet>::new();
    ranks.iter().for_each(|(&rank, column)| groups.entry(column).or_default().add(&RankSet::one(rank)));
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(column, ranks)| (column.is_final, ranks.len(), ranks.first()));
    if groups.len() > MAX_COLUMNS {
        groups.drain(MAX_COLUMNS - 1..groups.len() - 1);
    }
    groups.sort_by_key(|(_, ranks)| ranks.first());

    let rows = groups.iter().map(|(column, _)| column.lines.len()).max().filter(|&rows| rows > 0)?;
    let mut lines = vec![String::new(); rows + 1];
    for (column, ranks) in &groups {
        let title = roster.describe(ranks) + if column.is_final { "" } else { ", when last heard" };
        let cells: Vec<_> = [&title].into_iter().chain(&column.lines).map(|cell| shortened(cell)).collect();
        let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        for (row, line) in lines.iter_mut().enumerate() {
            *line += &format!("  {:width$} ", cells.get(row).map_or("", String::as_str));
        }
    }
    let shown: usize = groups.iter().map(|(_, ranks)| ranks.len()).sum();
    let part = if shown < roster.size() { format!("{shown} of {}", roster.size()) } else { "all".into() };
    Some(lines.iter().fold(format!("the last operations of {part} ranks:"), |all, line| all + "\n" + line.trim_end()))
}

/// Names differ most at their ends.
fn shortened(cell: &str) -> String {
    let all: Vec<_> = cell.chars().collect();
    if all.len() <= MAX_WIDTH {
        return cell.to_owned();
    }
    all[..MAX_WIDTH / 2 - 3].iter().chain(&['.'; 3]).chain(&all[all.len() - MAX_WIDTH / 2..]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_did_the_same_share_a_column() {
        let column = |rank: u32| {
            let history = History::default();
            (0..if rank == 3 { 2 } else { 7 }).for_each(|len| history.push(Entry::Called("allreduce", Some(len))));
            history.push(if rank == 1 { Entry::Submitted(Arc::new("join")) } else { Entry::Called("barrier", None) });
            (Rank(rank), history.column(rank != 3))
        };
        let expected = "the last operations of 4 of 5 ranks:
  ranks 0, 2 (worker-0, worker-1)   rank 1 (worker-0)   rank 3 (worker-1), when last heard
  3 allreduce of 2                  3 allreduce of 2    1 allreduce of 0
  4 allreduce of 3                  4 allreduce of 3    2 allreduce of 1
  5 allreduce of 4                  5 allreduce of 4    3 barrier
  6 allreduce of 5                  6 allreduce of 5
  7 allreduce of 6                  7 allreduce of 6
  8 barrier                         8 join";
        assert_eq!(table(&Roster::for_test([0, 0, 1, 1, 2]), &(0..4).map(column).collect()).unwrap(), expected);
    }
}
