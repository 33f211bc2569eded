//! An operation with its arguments, and the two places where it can run.

use std::fmt::Display;

use undivided::internal::runtime::KeptScratch;
use undivided::internal::{on_gpu, stream_of, unwritten, view_beside};
use undivided::{Device, Result, Stream, Tensor, TensorView};
use undivided_core::ensure;
use undivided_sim::Settings;

use crate::Plan;
use crate::plan::{Allocate, Given, Operation};
use crate::simulation::simulate;

/// An operation and its arguments, to [simulate](Self::simulate) or to [launch](Self::launch).
pub struct Call<'a> {
    operation: Box<Operation<'a>>,
    tensors: Vec<(Option<String>, TensorView<'a>)>,
    options: Vec<(String, String)>,
    settings: Settings,
}

impl<'a> Call<'a> {
    /// A call without arguments yet.
    pub fn new(operation: impl Fn(&mut Plan) -> Result<()> + 'a) -> Self {
        Self { operation: Box::new(operation), tensors: Vec::new(), options: Vec::new(), settings: Settings::default() }
    }

    /// Adds the next of [`Plan::inputs`]. All tensors must be on one device and stream.
    pub fn input(mut self, tensor: impl Into<TensorView<'a>>) -> Self {
        self.tensors.push((None, tensor.into()));
        self
    }

    /// Sets a [`Plan::named_input`].
    pub fn named_input(mut self, name: &str, tensor: impl Into<TensorView<'a>>) -> Self {
        self.tensors.retain(|(own, _)| own.as_deref() != Some(name));
        self.tensors.push((Some(name.into()), tensor.into()));
        self
    }

    /// Sets a [`Plan::option`].
    pub fn option(mut self, name: &str, value: impl Display) -> Self {
        self.options.retain(|(own, _)| own != name);
        self.options.push((name.into(), value.to_string()));
        self
    }

    /// Decides how the simulator interleaves warps, and how late asynchronous work is. By default 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// Of the simulator. By default 2.
    pub fn multiprocessors(mut self, count: u32) -> Self {
        self.settings.multiprocessors = count;
        self
    }

    /// Runs it on a simulated Hopper GPU, from tensors on the CPU, and gives its outputs.
    ///
    /// A race, a deadlock, a missing fence or an access out of bounds is an error that quotes the PTX. What a kernel has
    /// not written is NaN, or −1 in integers.
    pub fn simulate(&self) -> Result<Vec<Tensor>> {
        let device = self.stream()?.device();
        ensure!(device == Device::Cpu, Value, "expected tensors on cpu for the simulator, got {device}");
        // SAFETY: the simulator checks every access, and writes all of each output.
        unsafe { self.outputs() }
    }

    /// Puts it on the stream of its inputs, which are on a GPU, and gives its outputs without waiting.
    ///
    /// # Safety
    /// The kernels must stay within the call's tensors, only read the inputs, and write all of each output. The
    /// simulator shows whether they do.
    pub unsafe fn launch(&self) -> Result<Vec<Tensor>> {
        ensure!(self.stream()?.device() != Device::Cpu, Value, "expected tensors on a GPU for a launch, got cpu");
        // SAFETY: the caller vouches for the kernels.
        unsafe { self.outputs() }
    }

    fn stream(&self) -> Result<Stream> {
        ensure!(!self.tensors.is_empty(), Value, "expected an input, whose device the call runs on, got none");
        Ok(stream_of(self.tensors[0].1))
    }

    unsafe fn outputs(&self) -> Result<Vec<Tensor>> {
        let (stream, mut tensors) = (self.stream()?, Vec::new());
        // SAFETY: the caller vouches for the kernels. Scratch is freed in the stream's order, after them.
        unsafe {
            self.run(&mut |layout, is_output| {
                let tensor = unwritten(layout, stream)?;
                let address = tensor.address();
                tensors.push((tensor, is_output));
                Ok(address)
            })
        }?;
        Ok(tensors.into_iter().filter_map(|(tensor, is_output)| is_output.then_some(tensor)).collect())
    }

    /// On the GPU of its tensors, or for those on the CPU on the simulator.
    ///
    /// # Safety
    /// As for [`Self::launch`]. `allocate` must give memory of the same device, which lasts until the launches end.
    pub(crate) unsafe fn run(&self, allocate: Allocate) -> Result<()> {
        let stream = self.stream()?;
        let tensors = self.tensors.iter().map(|(name, tensor)| {
            Ok((name.clone(), view_beside(*tensor, name.as_deref().unwrap_or("an input"), "the first", stream)?))
        });
        let given = Given { tensors: tensors.collect::<Result<_>>()?, options: self.options.clone() };
        let Some(stream) = on_gpu(stream)? else {
            ensure!(self.settings.multiprocessors > 0, Value, "expected 1 multiprocessor or more, got 0");
            // SAFETY: the views are the host's, and borrowed.
            return unsafe { simulate(&self.operation, given, self.settings, allocate) };
        };
        let chip = stream.gpu().chip();
        let plan = Plan::of(&self.operation, given, (chip.capability, chip.multiprocessors), allocate)?;
        // SAFETY: `Plan::launch` has matched each kernel's arguments by their type, and the caller vouches for the rest.
        unsafe { stream.run(|_, _| Ok(plan.clone()), &mut KeptScratch::default()) }
    }
}
