//! A library's tensors as views, and new tensors from its allocator.

use std::ptr;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use undivided::internal::ensure_same_device;
use undivided::internal::runtime::Scratch;
use undivided::{DType, Device, Error, ErrorKind, Stream};
use undivided_core::{Footprint, View};

use crate::dlpack::Exchange;
use crate::error::Outcome;
use crate::scratch::FrameworkScratch;
use crate::signals;

const DTYPES: [DType; 7] = [DType::F16, DType::Bf16, DType::F32, DType::I32, DType::I64, DType::Bool, DType::U8];

/// torch or NumPy, as the functions that `_native.pyi` describes. What they say of memory is trusted.
#[pyclass(frozen, module = "undivided._native")]
pub struct Framework {
    describe: Py<PyAny>,
    empty: Py<PyAny>,
    stream: Option<Py<PyAny>>,
    pub exchange: Option<&'static Exchange>,
    /// The types whose tensors the table may be asked about. A subclass may mean anything by its memory.
    plain_types: Vec<Py<PyType>>,
}

#[pymethods]
impl Framework {
    #[new]
    #[pyo3(signature = (describe, empty, stream=None, plain_types=Vec::new()))]
    fn new(
        py: Python,
        describe: Py<PyAny>,
        empty: Py<PyAny>,
        stream: Option<Py<PyAny>>,
        plain_types: Vec<Py<PyType>>,
    ) -> Self {
        let capsule = plain_types.first().and_then(|first| first.bind(py).getattr("__dlpack_c_exchange_api__").ok());
        Self { describe, empty, stream, exchange: capsule.as_ref().and_then(Exchange::in_capsule), plain_types }
    }
}

impl Framework {
    fn exported(&self, tensor: &Bound<PyAny>) -> Option<(View, Device)> {
        let exchange = self.exchange?;
        let is_plain = self.plain_types.iter().any(|plain| plain.as_ptr() == tensor.get_type_ptr().cast());
        // SAFETY: the plain types are the table's.
        is_plain.then(|| unsafe { exchange.export(tensor) })?
    }

    /// The slow way, which takes anything.
    fn description<'py>(&self, name: &str, tensor: &Bound<'py, PyAny>) -> Outcome<Description<'py>> {
        let (holder, address, dtype, shape, strides, gpu): (_, _, String, _, _, Option<usize>) =
            self.describe.bind(tensor.py()).call1((name, tensor))?.extract()?;
        let Some(&dtype) = DTYPES.iter().find(|known| known.name() == dtype) else {
            let taken = "values are float16, bfloat16 or float32, masks bool, lengths int32 and seeds int64";
            return Err(Error::new(ErrorKind::Type, format!("{name} is {dtype}; {taken}")).into());
        };
        Ok(Description { holder, address, dtype, shape, strides, device: gpu.map_or(Device::Cpu, Device::Cuda) })
    }

    /// A new tensor with a dense `layout`, on the device of `beside`, and its view.
    pub fn empty<'py>(&self, beside: &Bound<'py, PyAny>, layout: &View) -> Outcome<(Bound<'py, PyAny>, View)> {
        let py = beside.py();
        let (shape, strides) = (PyTuple::new(py, layout.shape())?, PyTuple::new(py, layout.strides())?);
        let tensor = self.empty.bind(py).call1((beside, shape, strides, layout.dtype.name()))?;
        let view = match self.exported(&tensor) {
            Some((view, _)) => view,
            None => self.description("the result", &tensor)?.view("the result")?,
        };
        // A mode of torch's can change what a factory returns.
        if view.dtype != layout.dtype || view.shape() != layout.shape() {
            return Err(Error::new(ErrorKind::Type, format!("the allocator gave {view:?} for {layout:?}")).into());
        }
        Ok((tensor, view))
    }
}

/// What DLPack does not tell of a torch tensor: it may be lazily negated, and its storage may have shrunk.
fn holds_its_values(tensor: &Bound<PyAny>, view: &View) -> PyResult<bool> {
    let py = tensor.py();
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let start: u64 = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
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

/// The tensors of one operation, which all lie on the device of the first.
pub struct Operands<'a, 'py> {
    framework: &'a Framework,
    first: &'a Bound<'py, PyAny>,
    first_name: &'a str,
    device: Device,
    /// Copies that views point into.
    held: Vec<Bound<'py, PyAny>>,
}

impl<'a, 'py> Operands<'a, 'py> {
    pub fn new(framework: &'a Framework, name: &'a str, first: &'a Bound<'py, PyAny>) -> Outcome<(Self, View)> {
        let mut operands = Self { framework, first, first_name: name, device: Device::Cpu, held: Vec::new() };
        let (view, device) = operands.locate(name, first)?;
        Ok((Self { device, ..operands }, view))
    }

    fn locate(&mut self, name: &str, tensor: &Bound<'py, PyAny>) -> Outcome<(View, Device)> {
        if let Some((view, device)) = self.framework.exported(tensor)
            && holds_its_values(tensor, &view).unwrap_or(false)
        {
            return Ok((view, device));
        }
        let description = self.framework.description(name, tensor)?;
        let found = (description.view(name)?, description.device);
        self.held.push(description.holder);
        Ok(found)
    }

    /// The caller keeps `tensor` alive.
    pub fn input(&mut self, name: &str, tensor: &Bound<'py, PyAny>) -> Outcome<View> {
        let (view, device) = self.locate(name, tensor)?;
        ensure_same_device(name, device, self.first_name, self.device)?;
        Ok(view)
    }

    /// An input that is also written, so no copy will do.
    pub fn in_place(&mut self, name: &str, tensor: &Bound<'py, PyAny>) -> Outcome<View> {
        let (held, view) = (self.held.len(), self.input(name, tensor)?);
        if self.held[held..].iter().any(|holder| !holder.is(tensor)) {
            let message = format!("{name} is misaligned, byte-swapped or lazy, so it cannot be written in place");
            return Err(Error::new(ErrorKind::Value, message).into());
        }
        Ok(view)
    }

    pub fn optional(&mut self, name: &str, tensor: &Bound<'py, PyAny>) -> Outcome<Option<View>> {
        (!tensor.is_none()).then(|| self.input(name, tensor)).transpose()
    }

    /// An optional input, or a copy of it if it lies in what is `written`.
    pub fn apart_from(&mut self, written: &[View], name: &str, tensor: &Bound<'py, PyAny>) -> Outcome<Option<View>> {
        let view = self.optional(name, tensor)?;
        if !view.is_some_and(|view| written.iter().any(|target| target.may_overlap(&view))) {
            return Ok(view);
        }
        let copy = tensor.call_method0(if tensor.hasattr("clone")? { "clone" } else { "copy" })?;
        self.held.push(copy.clone());
        self.optional(name, &copy)
    }

    pub fn output(&self, layout: &View) -> Outcome<(Bound<'py, PyAny>, View)> {
        let (tensor, view) = self.framework.empty(self.first, layout)?;
        if self.device == Device::Cpu {
            undivided::internal::prefer_huge_pages(view.address, view.dense_bytes());
        }
        Ok((tensor, view))
    }

    pub fn optional_output(&self, layout: Option<View>) -> Outcome<(Option<Bound<'py, PyAny>>, Option<View>)> {
        Ok(layout.map(|layout| self.output(&layout)).transpose()?.unzip())
    }

    /// Runs `work` without the GIL, with the framework's current stream and its allocator.
    pub fn run(&self, work: impl FnOnce(Stream, &mut dyn Scratch) -> undivided::Result<()> + Send) -> Outcome<()> {
        let (framework, stream, beside) = (self.framework, self.stream()?, self.first.as_unbound());
        self.first.py().detach(|| {
            let mut scratch = FrameworkScratch::new(framework, beside);
            let outcome = signals::watching(|| work(stream, &mut scratch))?;
            outcome.map_err(|error| scratch.raised.take().unwrap_or_else(|| error.into()))
        })
    }

    fn stream(&self) -> Outcome<Stream> {
        let (py, Device::Cuda(ordinal)) = (self.first.py(), self.device) else { return Ok(self.device.into()) };
        let handle = match (self.framework.exchange.and_then(|table| table.stream(py, ordinal)), &self.framework.stream)
        {
            (Some(handle), _) => handle,
            (None, Some(stream)) => ptr::with_exposed_provenance_mut(stream.bind(py).call1((ordinal,))?.extract()?),
            (None, None) => return Ok(self.device.into()),
        };
        // SAFETY: it is the framework's current stream, and is used only during this call.
        Ok(unsafe { Stream::from_cuda(ordinal, handle) })
    }
}
