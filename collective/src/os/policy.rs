//! Whether a thread that is woken takes the processor from one that is running.
#![allow(unsafe_code)]

use std::cell::Cell;

thread_local!(static GIVES_WAY: Cell<bool> = const { Cell::new(false) });

/// From now on this thread, when woken, runs on an idle processor or waits its turn. Its share of time stays the same.
/// A policy that the user has chosen stays too.
pub(crate) fn give_way() {
    // SAFETY: it takes no pointer, and 0 is this thread.
    let is_default = unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER;
    GIVES_WAY.set(is_default && set(libc::SCHED_BATCH));
}

/// Undoes [`give_way`], if this thread has called it.
pub(crate) fn stop_giving_way() {
    if GIVES_WAY.replace(false) {
        set(libc::SCHED_OTHER);
    }
}

fn set(policy: libc::c_int) -> bool {
    // SAFETY: all zeros are a valid `sched_param`, and the only one that these policies take.
    unsafe { libc::sched_setscheduler(0, policy, &std::mem::zeroed()) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_gives_way_and_stops_again() {
        // SAFETY: as above.
        let policy = || unsafe { libc::sched_getscheduler(0) };
        let before = policy();
        give_way();
        assert_eq!(policy(), if before == libc::SCHED_OTHER { libc::SCHED_BATCH } else { before });
        stop_giving_way();
        assert_eq!(policy(), before);
    }
}
