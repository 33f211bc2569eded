//! A framework's cheapest ways to make a tensor, called without running any Python.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use undivided::{DType, Device};

/// `_native.Factories`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Factories {
    on_cpu: Option<Py<PyAny>>,
    on_current_gpu: Option<Py<PyAny>>,
    current_gpu: Option<Py<PyAny>>,
    dtypes: Vec<(String, Py<PyAny>)>,
}

impl Factories {
    /// None if no factory fits, or if it fails: `Framework::empty` then asks Python, which raises a clearer error.
    pub fn empty<'py>(
        &self,
        device: Device,
        shape: &Bound<'py, PyTuple>,
        strides: &Bound<'py, PyTuple>,
        dtype: DType,
    ) -> Option<Bound<'py, PyAny>> {
        let py = shape.py();
        let factory = match device {
            Device::Cpu => &self.on_cpu,
            Device::Cuda(ordinal) if self.current_gpu(py) == Some(ordinal) => &self.on_current_gpu,
            _ => return None,
        };
        let (_, dtype) = self.dtypes.iter().find(|(name, _)| name == dtype.name())?;
        factory.as_ref()?.bind(py).call1((shape, strides, dtype)).ok()
    }

    fn current_gpu(&self, py: Python) -> Option<usize> {
        self.current_gpu.as_ref()?.bind(py).call0().ok()?.extract().ok()
    }
}
