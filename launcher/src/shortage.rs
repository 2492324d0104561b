//! The time that a job without a master has had too few workers.

use std::time::{Duration, Instant};

use crate::backoff::TIME_TO_PROVE;

/// Spells add up until the job has had enough workers for a while, so workers that keep dying cannot hold it for ever.
pub struct Shortage {
    allowed: Duration,
    spent: Duration,
    is_short: bool,
    since: Instant,
}

impl Shortage {
    pub fn new(allowed: Duration, now: Instant) -> Self {
        Self { allowed, spent: Duration::ZERO, is_short: true, since: now }
    }

    /// Returns when the time runs out, if it is running.
    pub fn update(&mut self, is_short: bool, now: Instant) -> Option<Instant> {
        if std::mem::replace(&mut self.is_short, is_short) != is_short {
            let spell = now - std::mem::replace(&mut self.since, now);
            self.spent = match is_short {
                false => self.spent + spell,
                true if spell >= TIME_TO_PROVE => Duration::ZERO,
                true => self.spent,
            };
        }
        self.since.checked_add(self.allowed.saturating_sub(self.spent)).filter(|_| is_short)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spells_add_up_until_the_job_has_run_for_a_while() {
        let start = Instant::now();
        let mut shortage = Shortage::new(Duration::from_secs(10), start);
        let ends = [(true, 1), (false, 3), (true, 20), (false, 24), (true, 25), (false, 26), (true, 86)]
            .map(|(is_short, at)| shortage.update(is_short, start + Duration::from_secs(at)))
            .map(|end| end.map(|end| (end - start).as_secs()));
        assert_eq!(ends, [Some(10), None, Some(27), None, Some(28), None, Some(96)]);
    }
}
