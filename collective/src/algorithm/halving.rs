//! Halving-doubling allreduce: as few bytes as the ring sends, in `2 * log2(size)` steps that do not overlap.
//!
//! Ranks swap halves of what they hold with a partner at distance 1, 2, 4, ... and reduce the half that they keep, then
//! retrace those steps to gather the results. Ranks beyond a power of two first hand all their data to a neighbour,
//! and get the result from it.

use std::ops::Range;

use smallvec::SmallVec;

use super::group::Team;
use super::mover::{Merge, Mover};
use super::share;
use crate::error::Result;
use crate::rank::Rank;
use crate::tensor::Slices;
use crate::tensor::kernel::Reducer;

/// A partner in one step, and how many ranks the data of each side stands for.
#[derive(Clone, Copy)]
pub(super) struct Partner {
    pub rank: Rank,
    pub is_later: bool,
    pub theirs: usize,
    pub mine: usize,
}

/// Whom one rank meets in the recursive algorithms.
pub(super) enum Role {
    /// Takes no part in the steps; this neighbour does so for it.
    Guest(Rank),
    Player {
        guest: Option<Partner>,
        steps: SmallVec<[Partner; 4]>,
    },
}

impl Role {
    pub fn in_team(team: &Team) -> Self {
        let players = 1 << team.len().ilog2();
        let guests = team.len() - players;
        if team.me < 2 * guests && team.me % 2 == 1 {
            return Self::Guest(team.ranks[team.me - 1]);
        }
        let position = |player: usize| player + player.min(guests);
        let me = team.me - guests.min(team.me / 2);
        let weight = |player: usize, count: usize| {
            let first = player / count * count;
            team.weight(position(first), position(first + count) - position(first))
        };
        let guest = (me < guests).then(|| Partner {
            rank: team.ranks[team.me + 1],
            is_later: true,
            theirs: team.weight(team.me + 1, 1),
            mine: team.weight(team.me, 1),
        });
        let steps = (0..players.ilog2()).map(|step| 1 << step).map(|distance| Partner {
            rank: team.ranks[position(me ^ distance)],
            is_later: me & distance == 0,
            theirs: weight(me ^ distance, distance),
            mine: weight(me, distance),
        });
        Self::Player { guest, steps: steps.collect() }
    }
}

pub(super) fn allreduce(
    mover: &mut Mover,
    team: &Team,
    data: &mut Slices,
    range: Range<usize>,
    reducer: &Reducer,
) -> Result<()> {
    let (guest, steps) = match Role::in_team(team) {
        Role::Guest(host) => {
            mover.exchange(data, Some((host, range.clone())), None, None)?;
            return mover.exchange(data, None, Some((host, range)), None);
        }
        Role::Player { guest, steps } => (guest, steps),
    };
    let merge = |partner: &Partner| Some(Merge { reducer, theirs: partner.theirs, mine: partner.mine });
    if let Some(guest) = &guest {
        mover.exchange(data, None, Some((guest.rank, range.clone())), merge(guest))?;
    }
    let (mut kept, mut halves) = (range.clone(), SmallVec::<[_; 8]>::new());
    for partner in &steps {
        let given = share(&kept, 2, usize::from(partner.is_later));
        kept = share(&kept, 2, usize::from(!partner.is_later));
        mover.exchange(
            data,
            Some((partner.rank, given.clone())),
            Some((partner.rank, kept.clone())),
            merge(partner),
        )?;
        halves.push((partner.rank, kept.clone(), given));
    }
    for (partner, kept, given) in halves.into_iter().rev() {
        mover.exchange(data, Some((partner, kept)), Some((partner, given)), None)?;
    }
    mover.exchange(data, guest.map(|guest| (guest.rank, range)), None, None)
}
