//! The shared tensors of a host's ranks, as a collective works on them in place.
//!
//! A rank *lends* tensors by dealing the list of their places in its [`Arena`]. Once all members have dealt one, each may
//! touch the parts that the algorithm gives it, until it deals the next turn. The loans end when all have dealt that.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use smallvec::SmallVec;

use super::board::Slots;
use super::protocol::Recall;
use super::region::{Region, SharedWord};
use crate::os::fork::Mapping;
use crate::tensor::Arena;

/// An entry of a list is a start and an end. The first has the number of the others, and the greatest end.
type Entry = [usize; 2];

/// This rank's side of its loans.
pub(crate) struct Lender {
    pub arena: Arc<Arena>,
    recall: Recall<SharedWord>,
}

impl Lender {
    /// Call before tensors go back to their owner from a collective that has not finished. It must end the job too.
    pub fn take_back(&self) {
        self.arena.take_back(|| self.recall.announce());
    }
}

pub(crate) struct Loans {
    pub lender: Arc<Lender>,
    /// By seat: its arena's file, and as much of that as has been needed. This rank's own is never mapped here.
    arenas: Vec<(Arc<OwnedFd>, Option<Mapping>)>,
    offer: Vec<Range<usize>>,
}

impl Loans {
    /// `files` are those of the seats' arenas.
    pub fn new(region: &Region, files: Vec<OwnedFd>) -> io::Result<Self> {
        let (arena, recall) =
            (Arena::new(files[region.seat].try_clone()?), Recall(region.word(region.geometry.recall())));
        let arenas = files.into_iter().map(|file| (file.into(), None)).collect();
        Ok(Self { lender: Arc::new(Lender { arena, recall }), arenas, offer: Vec::new() })
    }

    /// Whether `pieces` are shared, and their list fits a slot. They are then what `lend` lends.
    pub fn prepare<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>, slot_bytes: usize) -> bool {
        self.lender.arena.locate(pieces, &mut self.offer) && self.offer.len() < slot_bytes / size_of::<Entry>()
    }

    pub fn lend(&self, slot: &mut [u8]) {
        self.lender.arena.lend(&self.offer);
        let first = [self.offer.len(), self.offer.iter().map(|range| range.end).max().unwrap_or(0)];
        let entries = [first].into_iter().chain(self.offer.iter().map(|range| [range.start, range.end]));
        bytemuck::cast_slice_mut::<_, Entry>(slot).iter_mut().zip(entries).for_each(|(place, entry)| *place = entry);
    }

    /// Gives `work` what the other members have lent in this turn. `seats` are those of all, and `me` is a member.
    pub fn borrow(&mut self, slots: Slots, seats: &[usize], me: usize, work: impl FnOnce(&Lent)) -> io::Result<()> {
        let mut lent = Lent(SmallVec::new());
        for (member, &seat) in seats.iter().enumerate() {
            let (&[count, end], list) =
                bytemuck::cast_slice::<_, Entry>(slots.of(member)).split_first().expect("a slot has room");
            let (file, mapping) = &mut self.arenas[seat];
            if member != me && end > mapping.as_ref().map_or(0, |mapping| mapping.offsets().end) {
                *mapping = Some(Mapping::new(file, 0, rustix::fs::fstat(&**file)?.st_size as usize)?);
            }
            let whole = mapping.as_ref().map(|it| std::ptr::slice_from_raw_parts_mut(it.start(), it.offsets().end));
            lent.0.push((&list[..count], whole.unwrap_or(&mut [])));
        }
        work(&lent);
        self.lender.recall.finish_reading();
        Ok(())
    }

    /// For when no member has worked on them, or all have finished. False if the results cannot be trusted.
    pub fn end(&self) -> bool {
        let is_sound = !self.lender.recall.has_happened();
        if is_sound {
            self.lender.arena.lend(&[]);
        }
        is_sound
    }
}

/// By member: its list, and its arena.
pub(crate) struct Lent<'a>(SmallVec<[(&'a [Entry], *mut [u8]); 8]>);

impl Lent<'_> {
    pub fn count(&self, member: usize) -> usize {
        self.0[member].0.len()
    }

    /// Piece number `index` of another member.
    pub fn piece(&self, member: usize, index: usize) -> *mut [u8] {
        let (list, arena) = self.0[member];
        let [start, end] = list[index];
        assert!(start <= end && end <= arena.len());
        std::ptr::slice_from_raw_parts_mut(arena.cast::<u8>().wrapping_add(start), end - start)
    }

    /// The same, cut down to `range`.
    pub fn part(&self, member: usize, index: usize, range: &Range<usize>) -> *mut [u8] {
        let piece = self.piece(member, index);
        assert!(range.end <= piece.len());
        std::ptr::slice_from_raw_parts_mut(piece.cast::<u8>().wrapping_add(range.start), range.len())
    }
}
