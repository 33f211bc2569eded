//! What an operation does on the host: from its inputs to outputs and launches.

use std::any::type_name;
use std::hash::Hash;
use std::str::FromStr;

use undivided_core::{DType, Error, ErrorKind, Result, View, ensure};
use undivided_ptx::launch::{self, Launch};
use undivided_ptx::{Parameter, Target};

use crate::kernel::built_once;
use crate::{Kernel, Operand};

pub(crate) type Operation<'a> = dyn Fn(&mut Plan) -> Result<()> + 'a;

/// Gives the address of new memory for a contiguous tensor. The flag says that it is an output, not scratch.
pub(crate) type Allocate<'a> = &'a mut dyn FnMut(&View, bool) -> Result<u64>;

/// A call's tensors, each with its keyword if it has one, and its options.
pub(crate) struct Given {
    pub tensors: Vec<(Option<String>, View)>,
    pub options: Vec<(String, String)>,
}

/// One call of an operation, which reads its inputs here, asks for outputs, and names its launches.
///
/// The launches run in order once the operation has returned. An input or option that it has not asked for is an error.
pub struct Plan<'a> {
    unread: Given,
    allocate: Allocate<'a>,
    capability: (u32, u32),
    multiprocessors: u32,
    launches: Vec<Launch<launch::Kernel>>,
}

impl<'a> Plan<'a> {
    /// The launches of `operation` on a chip of this compute capability.
    pub(crate) fn of(
        operation: &Operation,
        given: Given,
        (capability, multiprocessors): ((u32, u32), u32),
        allocate: Allocate<'a>,
    ) -> Result<launch::Plan<launch::Kernel>> {
        let mut plan = Self { unread: given, allocate, capability, multiprocessors, launches: Vec::new() };
        operation(&mut plan)?;
        let tensors = plan.unread.tensors.iter().map(|(name, _)| name.as_deref().unwrap_or("positional inputs"));
        let unread: Vec<_> = tensors.chain(plan.unread.options.iter().map(|(name, _)| name.as_str())).collect();
        ensure!(unread.is_empty(), Unsupported, "the operation does not take {}", unread.join(", "));
        Ok(launch::Plan { launches: plan.launches, scratch_bytes: 0, uses_flags: false })
    }

    /// All inputs that have no keyword. Kernels may only read them.
    pub fn inputs<const COUNT: usize>(&mut self) -> Result<[Operand; COUNT]> {
        let inputs = self.unread.tensors.extract_if(.., |(name, _)| name.is_none());
        inputs.map(|(_, view)| Operand(view)).collect::<Vec<_>>().try_into().map_err(|inputs: Vec<_>| {
            Error::new(ErrorKind::Value, format!("expected {COUNT} positional inputs, got {}", inputs.len()))
        })
    }

    /// Takes the input with this keyword, if the call has it.
    pub fn named_input(&mut self, name: &str) -> Option<Operand> {
        let at = self.unread.tensors.iter().position(|(own, _)| own.as_deref() == Some(name))?;
        Some(Operand(self.unread.tensors.remove(at).1))
    }

    /// Takes the option with this keyword, if the call has it: a `bool`, a number or a `String`.
    pub fn option<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(at) = self.unread.options.iter().position(|(own, _)| own == name) else { return Ok(None) };
        let (_, text) = self.unread.options.remove(at);
        let wrong =
            |_| Error::new(ErrorKind::Value, format!("expected {name} of type {}, got {text}", type_name::<T>()));
        text.parse().map(Some).map_err(wrong)
    }

    /// A new contiguous tensor, which the call returns. It is not zeroed.
    pub fn output(&mut self, dtype: DType, shape: &[usize]) -> Result<Operand> {
        self.allocated("the output", dtype, shape, true)
    }

    /// A new contiguous tensor that lasts until the launches end. It is not zeroed.
    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<Operand> {
        self.allocated("the scratch", dtype, shape, false)
    }

    fn allocated(&mut self, name: &str, dtype: DType, shape: &[usize], is_output: bool) -> Result<Operand> {
        let layout = View::contiguous(name, 0, dtype, shape)?;
        Ok(Operand(layout.at((self.allocate)(&layout, is_output)?)))
    }

    /// Of the GPU or the simulator: the blocks of a persistent kernel.
    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors as usize
    }

    /// A size as a kernel's `i32`, or an error if it is too large for that.
    pub fn int(&self, size: usize) -> Result<i32> {
        size.try_into()
            .map_err(|_| Error::new(ErrorKind::Unsupported, format!("expected a size under 2^31, got {size}")))
    }

    /// Launches `blocks` of the kernel that `build` makes of `config`. Each is built once on a thread, and compiled
    /// once for a GPU. With no blocks, nothing is launched.
    pub fn launch<C: Clone + Eq + Hash + 'static, A: Parameter>(
        &mut self,
        build: fn(C) -> Kernel<A>,
        config: C,
        blocks: usize,
        arguments: A,
    ) -> Result<()> {
        let ((kernel, target), (major, minor)) = (built_once(build, config), self.capability);
        let (fits, needed) = match target {
            Target::Hopper => (self.capability == (9, 0), "9.0"),
            Target::Ampere => (major >= 8, "8.0 or later"),
        };
        ensure!(fits, Unsupported, "expected compute capability {needed} for {}, got {major}.{minor}", kernel.name);
        if blocks > 0 {
            let (blocks, arguments) = (self.int(blocks)? as u32, arguments.to_arguments());
            self.launches.push(Launch { kernel, blocks, arguments, pdl: false });
        }
        Ok(())
    }
}
