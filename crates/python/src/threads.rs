//! A framework's thread pool, on which calls with its tensors run.

use pyo3::prelude::*;
use undivided::raw::{ExternalPool, ParallelFor, Workers};

/// `_native.pyi` describes the arguments. The address is trusted.
#[pyclass(frozen, module = "undivided._native")]
pub struct ThreadPool {
    count: Py<PyAny>,
    workers: Option<Workers>,
}

#[pymethods]
impl ThreadPool {
    #[new]
    fn new(count: Py<PyAny>, parallel_for: Option<usize>) -> Self {
        let workers = parallel_for.map(|address| {
            let function = std::ptr::with_exposed_provenance::<()>(address);
            // SAFETY: it is the address of such a function, in a library that Python never unloads.
            unsafe { Workers::new(std::mem::transmute::<*const (), ParallelFor>(function)) }
        });
        Self { count, workers }
    }
}

impl ThreadPool {
    /// As it is set for the calling thread now.
    pub fn current(&self, py: Python) -> PyResult<ExternalPool> {
        Ok(ExternalPool { threads: self.count.bind(py).call0()?.extract()?, workers: self.workers })
    }
}
