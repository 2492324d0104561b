//! Sirtaki's errors as Python's exceptions.

use pyo3::exceptions::{PyOSError, PySystemExit, PyValueError};
use pyo3::{PyErr, import_exception};
use sirtaki::{Error, ErrorKind};

import_exception!(sirtaki.errors, CollectiveError);
import_exception!(sirtaki.errors, MismatchError);
import_exception!(sirtaki.errors, PeerLostError);

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Misuse | ErrorKind::Config => PyValueError::new_err(message),
        ErrorKind::Mismatch | ErrorKind::Stalled => MismatchError::new_err(message),
        ErrorKind::PeerLost => PeerLostError::new_err(message),
        ErrorKind::Storage => PyOSError::new_err(message),
        ErrorKind::Dismissed => PySystemExit::new_err(0),
        _ => CollectiveError::new_err(message),
    }
}
