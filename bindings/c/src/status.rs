//! Turns errors and panics into a status, and keeps each thread's last error.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use sirtaki::{Error, ErrorKind, Result};

/// `SIRTAKI_OK`, or one of `SIRTAKI_ERROR_*`. Later versions may add errors.
pub type sirtaki_status = i32;

/// Success.
pub const SIRTAKI_OK: sirtaki_status = 0;
/// A rank died, froze or was cut off, which ends the job.
pub const SIRTAKI_ERROR_PEER_LOST: sirtaki_status = 1;
/// A rank that the operation needs has finished. Process sets without it go on.
pub const SIRTAKI_ERROR_PEER_LEFT: sirtaki_status = 2;
/// A bug, on this rank or another.
pub const SIRTAKI_ERROR_PANICKED: sirtaki_status = 3;
/// Ranks disagree on an operation. No buffer has changed, and the job goes on.
pub const SIRTAKI_ERROR_MISMATCH: sirtaki_status = 4;
/// Every rank was waiting for something that another had not started.
pub const SIRTAKI_ERROR_STALLED: sirtaki_status = 5;
/// This rank's own arguments are wrong. No buffer has changed.
pub const SIRTAKI_ERROR_MISUSE: sirtaki_status = 6;
/// This build or this machine cannot do what was asked.
pub const SIRTAKI_ERROR_UNSUPPORTED: sirtaki_status = 7;
/// A setting is missing, does not parse, or differs between ranks.
pub const SIRTAKI_ERROR_CONFIG: sirtaki_status = 8;
/// The ranks did not find each other.
pub const SIRTAKI_ERROR_STARTUP: sirtaki_status = 9;
/// The operating system or MPI refused something, which ends the job.
pub const SIRTAKI_ERROR_SYSTEM: sirtaki_status = 10;

// Reached only by `try_with`: an exit handler may call in after the thread's values are gone.
thread_local!(static LAST: RefCell<(CString, Option<usize>)> = RefCell::default());

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn sirtaki_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// What went wrong in this thread's last call that failed. It is never null, and lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn sirtaki_error_message() -> *const c_char {
    LAST.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"the thread is ending, and has lost the message".as_ptr())
}

/// The rank whose loss, departure or panic caused that failure, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn sirtaki_error_rank() -> c_int {
    LAST.try_with(|last| last.borrow().1).ok().flatten().map_or(-1, |rank| rank as c_int)
}

pub(crate) fn misuse(message: impl Display) -> Error {
    Error::new(ErrorKind::Misuse, message)
}

/// Runs the body of a function that C has called.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> sirtaki_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        Err(Error::new(ErrorKind::Panicked, format!("Sirtaki panicked: {}", cause.unwrap_or("no reason was given"))))
    });
    let Err(error) = outcome else { return SIRTAKI_OK };
    let message = CString::new(error.to_string().replace('\0', "\\0")).unwrap_or_default();
    _ = LAST.try_with(|last| last.replace((message, error.rank())));
    match error.kind() {
        ErrorKind::PeerLost => SIRTAKI_ERROR_PEER_LOST,
        ErrorKind::PeerLeft => SIRTAKI_ERROR_PEER_LEFT,
        ErrorKind::Panicked => SIRTAKI_ERROR_PANICKED,
        ErrorKind::Mismatch => SIRTAKI_ERROR_MISMATCH,
        ErrorKind::Stalled => SIRTAKI_ERROR_STALLED,
        ErrorKind::Misuse => SIRTAKI_ERROR_MISUSE,
        ErrorKind::Unsupported => SIRTAKI_ERROR_UNSUPPORTED,
        ErrorKind::Config => SIRTAKI_ERROR_CONFIG,
        ErrorKind::Startup => SIRTAKI_ERROR_STARTUP,
        _ => SIRTAKI_ERROR_SYSTEM,
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn message() -> CString {
        // SAFETY: it is copied before this thread fails again.
        unsafe { CStr::from_ptr(sirtaki_error_message()) }.to_owned()
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message_of_its_own_thread() {
        assert_eq!(guard(|| panic!("a bug\0")), SIRTAKI_ERROR_PANICKED);
        assert_eq!(message().as_c_str(), c"Sirtaki panicked: a bug\\0");
        assert!(std::thread::spawn(message).join().unwrap().is_empty());
    }
}
