//! The signals that the launcher gets.

use std::io;
use std::time::Duration;

use rustix::process::Signal;
use signal_hook::iterator::Signals;
use signal_hook::low_level::raise;

use super::group::{ENDING, PASSING};

/// How long ranks get to exit after a signal that asks them to.
pub const TIME_TO_EXIT: Duration = Duration::from_secs(10);

/// From now on, they go to `handler`, on a thread of its own.
pub fn catch(handler: impl Fn(Signal) + Send + 'static) -> io::Result<()> {
    let mut signals = Signals::new(ENDING.into_iter().chain(PASSING).map(Signal::as_raw))?;
    std::thread::Builder::new()
        .spawn(move || signals.forever().filter_map(Signal::from_named_raw).for_each(handler))?;
    Ok(())
}

/// Does what `SIGTSTP` would have done, had it not been caught.
pub fn suspend() -> io::Result<()> {
    raise(Signal::STOP.as_raw())
}

/// As a shell gives it.
pub fn exit_code(signal: i32) -> u8 {
    128 + signal as u8
}
