//! One operation's tensors: its inputs, its new results, and running it on their device.

use pyo3::prelude::*;
use undivided::internal::ensure_same_device;
use undivided::internal::runtime::Scratch;
use undivided::{Device, Error, ErrorKind, Stream};
use undivided_core::View;

use crate::error::Outcome;
use crate::framework::Framework;
use crate::scratch::FrameworkScratch;
use crate::signals;

pub type Tensor<'py> = Bound<'py, PyAny>;

/// The tensors of one operation, which all lie on the device of the first.
pub struct Operands<'a, 'py> {
    framework: &'a Framework,
    first: &'a Tensor<'py>,
    first_name: &'a str,
    device: Device,
    /// Copies that views point into.
    held: Vec<Tensor<'py>>,
}

impl<'a, 'py> Operands<'a, 'py> {
    pub fn new(framework: &'a Framework, name: &'a str, first: &'a Tensor<'py>) -> Outcome<(Self, View)> {
        let mut operands = Self { framework, first, first_name: name, device: Device::Cpu, held: Vec::new() };
        let (view, device) = operands.locate(name, first)?;
        Ok((Self { device, ..operands }, view))
    }

    fn locate(&mut self, name: &str, tensor: &Tensor<'py>) -> Outcome<(View, Device)> {
        let (view, device, holder) = self.framework.locate(name, tensor)?;
        self.held.extend(holder);
        Ok((view, device))
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// The caller keeps `tensor` alive.
    pub fn input(&mut self, name: &str, tensor: &Tensor<'py>) -> Outcome<View> {
        let (view, device) = self.locate(name, tensor)?;
        ensure_same_device(name, device, self.first_name, self.device)?;
        Ok(view)
    }

    /// An input that is also written, so no copy will do.
    pub fn in_place(&mut self, name: &str, tensor: &Tensor<'py>) -> Outcome<View> {
        let (held, view) = (self.held.len(), self.input(name, tensor)?);
        if self.held[held..].iter().any(|holder| !holder.is(tensor)) {
            let message = format!("{name} is misaligned, byte-swapped or lazy, so it cannot be written in place");
            return Err(Error::new(ErrorKind::Value, message).into());
        }
        Ok(view)
    }

    pub fn optional(&mut self, name: &str, tensor: &Tensor<'py>) -> Outcome<Option<View>> {
        (!tensor.is_none()).then(|| self.input(name, tensor)).transpose()
    }

    /// An optional input, or a copy of it if it lies in what is `written`.
    pub fn apart_from(&mut self, written: &[View], name: &str, tensor: &Tensor<'py>) -> Outcome<Option<View>> {
        let view = self.optional(name, tensor)?;
        if !view.is_some_and(|view| written.iter().any(|target| target.may_overlap(&view))) {
            return Ok(view);
        }
        let copy = tensor.call_method0(if tensor.hasattr("clone")? { "clone" } else { "copy" })?;
        self.held.push(copy.clone());
        self.optional(name, &copy)
    }

    pub fn output(&self, layout: &View) -> Outcome<(Tensor<'py>, View)> {
        let (tensor, view) = self.framework.empty(self.first, self.device, layout)?;
        if self.device == Device::Cpu {
            undivided::internal::prefer_huge_pages(view.address, view.dense_bytes());
        }
        Ok((tensor, view))
    }

    pub fn optional_output(&self, layout: Option<View>) -> Outcome<(Option<Tensor<'py>>, Option<View>)> {
        Ok(layout.map(|layout| self.output(&layout)).transpose()?.unzip())
    }

    /// Runs `work` without the GIL, with the framework's current stream and its allocator.
    pub fn run(&self, work: impl FnOnce(Stream, &mut dyn Scratch) -> undivided::Result<()> + Send) -> Outcome<()> {
        let (framework, beside) = (self.framework, self.first.as_unbound());
        let stream = framework.stream(self.first.py(), self.device)?;
        self.first.py().detach(|| {
            let mut scratch = FrameworkScratch::new(framework, beside);
            let outcome = signals::watching(|| work(stream, &mut scratch))?;
            outcome.map_err(|error| scratch.raised.take().unwrap_or_else(|| error.into()))
        })
    }
}
