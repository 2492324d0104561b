//! Ranks and sets of ranks.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// The most ranks that a job can have.
pub(crate) const MAX_RANKS: usize = 1 << 16;

/// A process's number in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub(crate) struct Rank(pub u32);

impl TryFrom<u32> for Rank {
    type Error = &'static str;

    fn try_from(index: u32) -> Result<Self, Self::Error> {
        if (index as usize) < MAX_RANKS { Ok(Self(index)) } else { Err("not a rank") }
    }
}

impl Rank {
    pub fn new(index: usize) -> Self {
        debug_assert!(index <= MAX_RANKS);
        Self(index as u32)
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}

/// A set of ranks whose size in memory grows with its gaps, not with its members.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Runs")]
pub(crate) struct RankSet {
    /// Half-open, ascending, none empty, and no two touching.
    runs: Runs,
}

type Runs = SmallVec<[(u32, u32); 2]>;

impl TryFrom<Runs> for RankSet {
    type Error = &'static str;

    fn try_from(runs: Runs) -> Result<Self, Self::Error> {
        let edges = runs.iter().flat_map(|&(start, end)| [start, end]).chain([MAX_RANKS as u32 + 1]);
        if edges.is_sorted_by(|one, next| one < next) { Ok(Self { runs }) } else { Err("not a set of ranks") }
    }
}

impl RankSet {
    pub fn all(size: usize) -> Self {
        let mut set = Self::default();
        set.push(0, Rank::new(size).0);
        set
    }

    pub fn one(rank: Rank) -> Self {
        Self { runs: smallvec::smallvec![(rank.0, rank.0 + 1)] }
    }

    pub fn len(&self) -> usize {
        self.runs.iter().map(|(start, end)| (end - start) as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.runs.iter().any(|&(start, end)| (start..end).contains(&rank.0))
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.runs.iter().flat_map(|&(start, end)| (start..end).map(Rank))
    }

    pub fn first(&self) -> Option<Rank> {
        self.iter().next()
    }

    pub fn add(&mut self, other: &Self) {
        *self = self.union(other);
    }

    pub fn union(&self, other: &Self) -> Self {
        self.combine(other, |here, there| here || there)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.combine(other, |here, there| here && there)
    }

    pub fn without(&self, other: &Self) -> Self {
        self.combine(other, |here, there| here && !there)
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.without(self).is_empty()
    }

    pub fn meets(&self, other: &Self) -> bool {
        !self.intersection(other).is_empty()
    }

    /// Sweeps over the edges of both sets' runs. After an odd number of a set's edges the sweep is inside that set.
    fn combine(&self, other: &Self, keep: impl Fn(bool, bool) -> bool) -> Self {
        let edge = |set: &Self, passed: usize| set.runs.get(passed / 2).map(|run| [run.0, run.1][passed % 2]);
        let mut result = Self::default();
        let (mut here, mut there, mut from) = (0, 0, 0);
        while let Some(to) = edge(self, here).into_iter().chain(edge(other, there)).min() {
            if keep(here % 2 == 1, there % 2 == 1) {
                result.push(from, to);
            }
            here += usize::from(edge(self, here) == Some(to));
            there += usize::from(edge(other, there) == Some(to));
            from = to;
        }
        result
    }

    /// Appends a run that starts no earlier than the last one.
    fn push(&mut self, start: u32, end: u32) {
        match self.runs.last_mut() {
            Some(last) if last.1 >= start => last.1 = last.1.max(end),
            _ if start < end => self.runs.push((start, end)),
            _ => {}
        }
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        let mut ranks: Vec<Rank> = ranks.into_iter().collect();
        ranks.sort_unstable();
        let mut set = Self::default();
        ranks.iter().for_each(|rank| set.push(rank.0, rank.0 + 1));
        set
    }
}

/// `rank 3`, or `ranks 0-2, 5`.
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["no rank", "rank", "ranks"][self.len().min(2)])?;
        for (i, &(start, end)) in self.runs.iter().enumerate() {
            write!(f, "{} {start}", if i == 0 { "" } else { "," })?;
            if end - start > 1 {
                write!(f, "-{}", end - 1)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(bits: u32) -> RankSet {
        (0..32).filter(|bit| bits >> bit & 1 == 1).map(Rank).collect()
    }

    #[test]
    fn set_algebra_agrees_with_bit_masks() {
        for (a, b) in (0..128).flat_map(|a| (0..128).map(move |b| (a, b))) {
            assert_eq!(set(a).union(&set(b)), set(a | b));
            assert_eq!(set(a).intersection(&set(b)), set(a & b));
            assert_eq!(set(a).without(&set(b)), set(a & !b));
            assert_eq!(set(a).len(), a.count_ones() as usize);
        }
    }

    #[test]
    fn sets_read_as_ranges() {
        assert_eq!(set(0b100111).to_string(), "ranks 0-2, 5");
        assert_eq!(set(0b1000).to_string(), "rank 3");
    }
}
