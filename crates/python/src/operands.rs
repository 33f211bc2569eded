//! The Python tensors of one operation, as the [`Caller`] of the front end.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use undivided::internal::{ensure_same_device, prefer_huge_pages};
use undivided::raw::{Caller, ExternalPool, Operand, Scratch, View, clear_if_warming_up};
use undivided::{Device, Stream};

use crate::error::{Outcome, Raised};
use crate::framework::Framework;
use crate::scratch::FrameworkScratch;
use crate::signals;

pub type Tensor<'py> = Bound<'py, PyAny>;
/// The user's `out`, or `None` for a new tensor.
pub type Place<'py> = Option<(Tensor<'py>, View)>;

/// The tensors of one operation. They meet the contract of [`undivided::raw`] as long as they are alive: all lie on
/// the device of the first, and a result is new or has been checked for overlap.
pub struct Operands<'a, 'py> {
    framework: &'a Framework,
    first: &'a Tensor<'py>,
    first_name: &'a str,
    device: Device,
    /// Tensors that cannot be read where they lie.
    copied: Vec<Tensor<'py>>,
    /// The copies that views point into.
    copies: Vec<Tensor<'py>>,
    /// The user's tensors that the operation writes, by name.
    written: Vec<(&'static str, Tensor<'py>)>,
    out: Option<View>,
}

impl<'a, 'py> Operands<'a, 'py> {
    pub fn new(framework: &'a Bound<Framework>, name: &'a str, first: &'a Tensor<'py>) -> Outcome<(Self, View)> {
        let (framework, device, (copied, copies, written)) = (framework.get(), Device::Cpu, Default::default());
        let mut operands = Self { framework, first, first_name: name, device, copied, copies, written, out: None };
        let view;
        (view, operands.device) = operands.locate(name, first)?;
        Ok((operands, view))
    }

    /// The place for a user's `out`. It may overlap neither `first`, nor an input that is added later.
    pub fn out(&mut self, out: Option<Tensor<'py>>, first: &View) -> Outcome<Place<'py>> {
        let Some(out) = out else { return Ok(None) };
        let view = self.input("out", &out)?;
        self.mark_written("out", &out)?;
        self.out = Some(view);
        self.ensure_apart_from_out(self.first_name, first)?;
        Ok(Some((out, view)))
    }

    fn locate(&mut self, name: &str, tensor: &Tensor<'py>) -> Outcome<(View, Device)> {
        let (view, device, copy) = self.framework.locate(name, tensor)?;
        if let Some(copy) = copy {
            self.copied.push(tensor.clone());
            self.copies.push(copy);
        }
        Ok((view, device))
    }

    fn ensure_apart_from_out(&self, name: &str, input: &View) -> undivided::Result<()> {
        self.out.as_ref().map_or(Ok(()), |out| out.footprint().ensure_writable_beside([(name, input.footprint())]))
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// The caller keeps `tensor` alive.
    pub fn input(&mut self, name: &str, tensor: &Tensor<'py>) -> Outcome<View> {
        let (view, device) = self.locate(name, tensor)?;
        ensure_same_device(name, device, self.first_name, self.device)?;
        self.ensure_apart_from_out(name, &view)?;
        Ok(view)
    }

    pub fn optional(&mut self, name: &str, tensor: &Tensor<'py>) -> Outcome<Option<View>> {
        (!tensor.is_none()).then(|| self.input(name, tensor)).transpose()
    }

    /// An input of a GEMM, whose `data` is an input already. It is FP8 if there is a `scale`.
    pub fn scaled(&mut self, name: &str, data: &View, scale: &Option<Tensor<'py>>) -> Outcome<Operand> {
        let scale = scale.as_ref().map(|scale| self.input("a scale", scale)).transpose()?;
        Ok(Operand::new(name, data, scale.as_ref())?)
    }

    /// An optional input, or a copy of it if it lies in what is `written`.
    pub fn apart_from(&mut self, written: &[View], name: &str, tensor: &Tensor<'py>) -> Outcome<Option<View>> {
        let view = self.optional(name, tensor)?;
        if !view.is_some_and(|view| written.iter().any(|target| target.may_overlap(&view))) {
            return Ok(view);
        }
        let copy = tensor.call_method0(if tensor.hasattr("clone")? { "clone" } else { "copy" })?;
        self.copies.push(copy.clone());
        self.optional(name, &copy)
    }

    /// Says that the operation writes one of its inputs, so that a copy of it will not do.
    pub fn mark_written(&mut self, name: &'static str, tensor: &Tensor<'py>) -> PyResult<()> {
        if self.copied.iter().any(|copied| copied.is(tensor)) {
            let got = "one that is misaligned, byte-swapped or lazy";
            return Err(PyValueError::new_err(format!("expected {name} to be writable in place, got {got}")));
        }
        self.written.push((name, tensor.clone()));
        Ok(())
    }
}

impl<'py> Caller for Operands<'_, 'py> {
    type Place = Place<'py>;
    type Tensor = Tensor<'py>;
    type Error = Raised;

    fn place(&mut self, place: Place<'py>, layout: &View) -> Outcome<(Tensor<'py>, View)> {
        if let Some(given) = place {
            return Ok(given);
        }
        let (tensor, view) = self.framework.empty(self.first, self.device, layout)?;
        if self.device == Device::Cpu {
            prefer_huge_pages(view.address, view.dense_bytes());
        }
        // SAFETY: the tensor is dense and new.
        unsafe { clear_if_warming_up(&view, || self.framework.stream(self.first.py(), self.device)) }?;
        Ok((tensor, view))
    }

    /// Runs `work` without the GIL, with the framework's current stream and its allocator.
    fn launch(&mut self, work: impl FnOnce(Stream, &mut dyn Scratch) -> undivided::Result<()> + Send) -> Outcome<()> {
        let (framework, beside) = (self.framework, self.first.as_unbound());
        if !self.written.is_empty() {
            framework.announce_writes(self.first.py(), &self.written)?;
        }
        let stream = framework.stream(self.first.py(), self.device)?;
        self.first.py().detach(|| {
            let mut scratch = FrameworkScratch::new(framework, beside);
            let outcome = signals::watching(|| work(stream, &mut scratch))?;
            outcome.map_err(|error| scratch.raised.take().unwrap_or_else(|| error.into()))
        })
    }

    fn thread_pool(&self) -> Outcome<Option<ExternalPool>> {
        let pool = self.framework.thread_pool.as_ref().filter(|_| self.device == Device::Cpu);
        Ok(pool.map(|pool| pool.get().current(self.first.py())).transpose()?)
    }
}
