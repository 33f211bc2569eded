//! A library's tensors as views, and new tensors from its allocator.

use std::ptr;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use undivided::{DType, Device, Error, ErrorKind, Stream};
use undivided_core::{Footprint, View};

use crate::dlpack::Exchange;
use crate::error::Outcome;
use crate::factories::Factories;
use crate::threads::ThreadPool;

const DTYPES: [DType; 8] =
    [DType::F16, DType::Bf16, DType::F32, DType::I32, DType::I64, DType::Bool, DType::U8, DType::F8E4M3];

/// torch or NumPy, as the functions that `_native.pyi` describes. What they say of memory is trusted.
#[pyclass(frozen, module = "undivided._native")]
pub struct Framework {
    describe: Py<PyAny>,
    empty: Py<PyAny>,
    announce_writes: Py<PyAny>,
    stream: Option<Py<PyAny>>,
    pub exchange: Option<&'static Exchange>,
    /// The types whose tensors go through the exchange table. A subclass's memory may not hold its values.
    plain_types: Vec<Py<PyType>>,
    factories: Option<Factories>,
    pub thread_pool: Option<Py<ThreadPool>>,
}

#[pymethods]
impl Framework {
    #[new]
    #[pyo3(signature = (
        describe, empty, announce_writes, *, stream=None, plain_types=Vec::new(), factories=None, thread_pool=None
    ))]
    fn new(
        describe: Py<PyAny>,
        empty: Py<PyAny>,
        announce_writes: Py<PyAny>,
        stream: Option<Py<PyAny>>,
        plain_types: Vec<Bound<PyType>>,
        factories: Option<Factories>,
        thread_pool: Option<Py<ThreadPool>>,
    ) -> Self {
        let capsule = plain_types.first().and_then(|first| first.getattr("__dlpack_c_exchange_api__").ok());
        let exchange = capsule.as_ref().and_then(Exchange::in_capsule);
        let plain_types = plain_types.into_iter().map(Bound::unbind).collect();
        Self { describe, empty, announce_writes, stream, exchange, plain_types, factories, thread_pool }
    }
}

impl Framework {
    fn exported(&self, tensor: &Bound<PyAny>) -> Option<(View, Device)> {
        let exchange = self.exchange?;
        let is_plain = self.plain_types.iter().any(|plain| plain.as_ptr() == tensor.get_type_ptr().cast());
        // SAFETY: the plain types are the table's.
        is_plain.then(|| unsafe { exchange.export(tensor) })?
    }

    /// Asks Python, which is slower than the exchange table but takes any tensor.
    fn description<'py>(&self, name: &str, tensor: &Bound<'py, PyAny>) -> Outcome<Description<'py>> {
        let (holder, address, dtype, shape, strides, gpu): (_, _, String, _, _, Option<usize>) =
            self.describe.bind(tensor.py()).call1((name, tensor))?.extract()?;
        let Some(&dtype) = DTYPES.iter().find(|known| known.name() == dtype) else {
            let wanted = "float16, bfloat16 or float32 (bool for masks, int32 for lengths, int64 for seeds)";
            return Err(Error::new(ErrorKind::Type, format!("expected {name} to be {wanted}, got {dtype}")).into());
        };
        Ok(Description { holder, address, dtype, shape, strides, device: gpu.map_or(Device::Cpu, Device::Cuda) })
    }

    /// Where an argument's values lie. If they cannot be read in place, the view is of the copy that comes too.
    pub fn locate<'py>(
        &self,
        name: &str,
        tensor: &Bound<'py, PyAny>,
    ) -> Outcome<(View, Device, Option<Bound<'py, PyAny>>)> {
        if let Some((view, device)) = self.exported(tensor)
            && holds_its_values(tensor, &view).unwrap_or(false)
        {
            return Ok((view, device, None));
        }
        let description = self.description(name, tensor)?;
        Ok((description.view(name)?, description.device, Some(description.holder).filter(|holder| !holder.is(tensor))))
    }

    /// Comes before the named tensors are written in place, and fails if one is read-only.
    pub fn announce_writes(&self, py: Python, written: &[(&str, Bound<PyAny>)]) -> PyResult<()> {
        let tensors = PyTuple::new(py, written.iter().map(|(_, tensor)| tensor))?;
        let read_only: Option<usize> = self.announce_writes.bind(py).call1((tensors,))?.extract()?;
        read_only.and_then(|at| written.get(at)).map_or(Ok(()), |(name, _)| {
            Err(PyValueError::new_err(format!("expected {name} to be writable, got a read-only array")))
        })
    }

    /// The current stream of a device, for the length of one call.
    pub fn stream(&self, py: Python, device: Device) -> Outcome<Stream> {
        let Device::Cuda(ordinal) = device else { return Ok(device.into()) };
        let handle = match (self.exchange.and_then(|table| table.stream(py, ordinal)), &self.stream) {
            (Some(handle), _) => handle,
            (None, Some(stream)) => ptr::with_exposed_provenance_mut(stream.bind(py).call1((ordinal,))?.extract()?),
            (None, None) => return Ok(device.into()),
        };
        // SAFETY: it is the framework's current stream, and is used only during this call.
        Ok(unsafe { Stream::from_cuda(ordinal, handle) })
    }

    /// A new tensor with a dense `layout`, on the `device` of `beside`, and its view.
    pub fn empty<'py>(
        &self,
        beside: &Bound<'py, PyAny>,
        device: Device,
        layout: &View,
    ) -> Outcome<(Bound<'py, PyAny>, View)> {
        let py = beside.py();
        let (shape, strides) = (PyTuple::new(py, layout.shape())?, PyTuple::new(py, layout.strides())?);
        let tensor = match self.factories.as_ref().and_then(|quick| quick.empty(device, &shape, &strides, layout.dtype))
        {
            Some(tensor) => tensor,
            None => self.empty.bind(py).call1((beside, shape, strides, layout.dtype.name()))?,
        };
        let view = match self.exported(&tensor) {
            Some((view, _)) => view,
            None => self.description("the result", &tensor)?.view("the result")?,
        };
        // A mode of torch's can change what a factory returns.
        if view.dtype != layout.dtype || view.shape() != layout.shape() {
            return Err(
                Error::new(ErrorKind::Type, format!("expected {layout:?} from the allocator, got {view:?}")).into()
            );
        }
        Ok((tensor, view))
    }
}

/// What DLPack does not tell of a torch tensor: it may be lazily negated, and its storage may have shrunk.
fn holds_its_values(tensor: &Bound<PyAny>, view: &View) -> PyResult<bool> {
    let py = tensor.py();
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let start = storage.call_method0(intern!(py, "data_ptr"))?.extract::<i64>()? as u64;
    let is_stored = start != 0 && view.footprint().lies_within(start, storage.len()? as u64);
    Ok(is_stored && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?)
}

/// `_native.Description`.
struct Description<'py> {
    /// The tensor, or the copy of it that the rest describes.
    holder: Bound<'py, PyAny>,
    address: u64,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
    device: Device,
}

impl Description<'_> {
    fn view(&self, name: &str) -> undivided::Result<View> {
        View::new(name, self.address, self.dtype, &self.shape, &self.strides)
    }

    fn footprint(&self) -> Footprint<'_> {
        let element_bytes = self.dtype.bytes();
        Footprint { address: self.address, element_bytes, shape: &self.shape, strides: &self.strides }
    }
}

/// The checks of memory that an operation makes, for tensors with any number of axes. `out` may be None.
#[pyfunction]
pub fn check_memory(
    framework: &Bound<Framework>,
    inputs: Vec<(String, Bound<PyAny>)>,
    out: &Bound<PyAny>,
) -> Outcome<()> {
    let framework = framework.get();
    let described = inputs.iter().map(|(name, tensor)| Ok((name.as_str(), framework.description(name, tensor)?)));
    let described: Vec<_> = described.collect::<Outcome<_>>()?;
    if !out.is_none() {
        let out = framework.description("out", out)?;
        let beside = described.iter().filter(|(_, input)| input.device == out.device);
        out.footprint().ensure_writable_beside(beside.map(|(name, input)| (*name, input.footprint())))?;
    }
    Ok(())
}
