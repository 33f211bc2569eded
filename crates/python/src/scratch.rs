//! Scratch from the framework's allocator, which knows its streams, graphs and memory limits.

use pyo3::prelude::*;
use undivided::internal::runtime::Stream;
use undivided::raw::{Scratch, View};
use undivided::{DType, Device, Error, ErrorKind, Result};

use crate::dlpack::Allocation;
use crate::error::Raised;
use crate::framework::Framework;

pub struct FrameworkScratch<'a> {
    framework: &'a Framework,
    beside: &'a Py<PyAny>,
    allocation: Option<Allocation>,
    tensor: Option<Py<PyAny>>,
    /// The framework's own exception, which its users know how to catch.
    pub raised: Option<Raised>,
}

impl<'a> FrameworkScratch<'a> {
    pub fn new(framework: &'a Framework, beside: &'a Py<PyAny>) -> Self {
        Self { framework, beside, allocation: None, tensor: None, raised: None }
    }
}

impl Scratch for FrameworkScratch<'_> {
    fn take(&mut self, stream: Stream, bytes: usize) -> Result<u64> {
        let ordinal = stream.gpu().ordinal();
        self.allocation = self.framework.exchange.and_then(|table| table.allocate(ordinal, bytes));
        if let Some(address) = self.allocation.as_ref().map(Allocation::address).filter(|&address| address != 0) {
            return Ok(address);
        }
        let layout = View::contiguous("scratch", 0, DType::U8, &[bytes])?;
        Python::attach(|py| match self.framework.empty(self.beside.bind(py), Device::Cuda(ordinal), &layout) {
            Ok((tensor, view)) => {
                self.tensor = Some(tensor.unbind());
                Ok(view.address)
            }
            Err(raised) => {
                self.raised = Some(raised);
                Err(Error::new(ErrorKind::OutOfMemory, "out of memory for scratch"))
            }
        })
    }
}

impl Drop for FrameworkScratch<'_> {
    fn drop(&mut self) {
        // Without the GIL, the tensor would stay until the next call.
        if let Some(tensor) = self.tensor.take() {
            Python::attach(|_| drop(tensor));
        }
    }
}
