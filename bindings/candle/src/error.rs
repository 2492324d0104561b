//! Sirtaki's errors inside candle's.

use candle_core::Error;

/// candle's I/O variant is the one that keeps the type of what it wraps, and its message as it is.
pub(crate) fn to_candle_error(error: sirtaki::Error) -> Error {
    Error::Io(std::io::Error::other(error))
}

pub(crate) fn to_sirtaki_error(error: Error) -> sirtaki::Error {
    sirtaki_error(&error).cloned().unwrap_or_else(|| sirtaki::Error::new(sirtaki::ErrorKind::Misuse, error))
}

/// The Sirtaki error behind an error from this crate, so that a program can tell a lost peer from a bug.
pub fn sirtaki_error(error: &Error) -> Option<&sirtaki::Error> {
    match error {
        Error::Io(error) => error.get_ref()?.downcast_ref(),
        _ => None,
    }
}
