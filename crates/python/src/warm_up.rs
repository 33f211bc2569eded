//! Compiling kernels ahead of their use.

use pyo3::prelude::*;

#[pyfunction]
pub fn warm_up(function: &Bound<PyAny>) -> PyResult<()> {
    undivided::warm_up(|| function.call0().map(drop))
}
