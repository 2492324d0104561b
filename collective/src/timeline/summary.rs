//! A few lines on where the time went, and which rank the others waited for.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::recorder::Record;
use crate::rank::Rank;

/// One rank's sums, in nanoseconds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    pub elapsed: i64,
    pub dropped: u64,
    blocked: i64,
    moving: i64,
    packing: i64,
    /// From each operation's submission until all ranks had it; for a `Communicator`, until it was done.
    meeting: i64,
    operations: i64,
}

impl Totals {
    pub fn add(&mut self, record: &Record) {
        let time = record.end - record.start;
        match record.name {
            "wait" | "call" => self.blocked += time,
            "batch" => self.moving += time,
            "pack" | "unpack" => self.packing += time,
            _ => {}
        }
        if matches!(record.name, "negotiate" | "call") {
            (self.meeting, self.operations) = (self.meeting + time, self.operations + 1);
        }
    }
}

pub(super) fn lines(ranks: &BTreeMap<Rank, Totals>, size: usize) -> Vec<String> {
    let time = |nanoseconds: i64| format!("{:.1?}", Duration::from_nanos(nanoseconds.max(0) as u64));
    let mean = |part: fn(&Totals) -> i64| ranks.values().map(part).sum::<i64>() / ranks.len().max(1) as i64;
    let share = |part| format!("{:.1}%", 100.0 * mean(part) as f64 / mean(|it| it.elapsed).max(1) as f64);
    let mut lines = vec![format!(
        "in {} the average rank had {} operations, and was blocked in them {} of the time",
        time(mean(|it| it.elapsed)),
        mean(|it| it.operations),
        share(|it| it.blocked),
    )];
    if mean(|it| it.moving) > 0 {
        lines.push(format!(
            "batches moved {} of the time, of which packing took {}",
            share(|it| it.moving),
            time(mean(|it| it.packing))
        ));
    }

    // The rank that submits last waits least.
    let active = ranks.iter().filter(|(_, totals)| totals.operations > 0);
    let waits: Vec<_> = active.map(|(&rank, totals)| (totals.meeting / totals.operations, rank)).collect();
    if let Some(&(least, rank)) = waits.iter().min().filter(|_| waits.len() > 1) {
        let others = (waits.iter().map(|(wait, _)| wait).sum::<i64>() - least) / (waits.len() - 1) as i64;
        lines.push(format!(
            "the others waited most for {rank}: its operations came {} after theirs, on average",
            time(others - least)
        ));
    }
    if ranks.len() < size {
        lines.push(format!("only {} of {size} ranks are in it", ranks.len()));
    }
    if let dropped @ 1.. = ranks.values().map(|totals| totals.dropped).sum::<u64>() {
        lines.push(format!("{dropped} spans came faster than they could be written, and are missing"));
    }
    lines
}
