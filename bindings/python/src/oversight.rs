//! What any thread can do about a job.

use std::time::Duration;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::dlpack::Array;
use crate::error::raise;

#[pyclass(frozen, module = "sirtaki._native")]
pub struct Oversight(pub sirtaki::internals::Oversight);

#[pymethods]
impl Oversight {
    fn check(&self) -> PyResult<()> {
        self.0.check().map_err(raise)
    }

    fn shared_bytes(&self, py: Python<'_>, bytes: usize) -> PyResult<Array> {
        let tensor = py.detach(|| self.0.shared_tensor(sirtaki::DType::U8, &[bytes]));
        Array::new(tensor.map_err(|error| PyMemoryError::new_err(error.to_string()))?)
    }

    fn fail(&self, cause: &str) {
        self.0.fail(cause);
    }

    fn set_timeout(&self, timeout: Duration) {
        self.0.set_timeout(timeout);
    }

    fn include(&self, part: &Self) {
        self.0.include(&part.0);
    }

    fn while_awaited<'py>(&self, wait: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.while_awaited(|| wait.call0())
    }
}
