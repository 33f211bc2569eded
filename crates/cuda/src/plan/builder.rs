//! Builds a plan: allocates its scratch and flags, and adds the launches of the helper kernels.

use undivided_core::attention::mask_blocks::BLOCK;
use undivided_core::{DType, Result, ensure};
use undivided_ptx::launch::{Address, Argument, FLAG_BYTES, Launch, SCRATCH_ALIGNMENT};
use undivided_ptx::{Parameter, Target, warp};

use super::tensor::{ALIGNMENT, Tensor, float};
use super::{Chip, Plan};
use crate::kernels::Variant;
use crate::kernels::helpers::strided_sum::{self, Terms};
use crate::kernels::helpers::{self, mask_blocks};

/// Axes to sum over: their extents, and their strides in bytes.
pub type TermAxes = [(usize, i64); 3];

pub fn launch(kernel: Variant, blocks: usize, arguments: &impl Parameter) -> Launch<Variant> {
    let pdl = kernel.target() == Target::Hopper;
    Launch { kernel, blocks: blocks as u32, arguments: arguments.to_arguments(), pdl }
}

pub struct PlanBuilder<'a> {
    pub chip: &'a Chip,
    /// What the helper kernels are compiled for.
    pub target: Target,
    plan: Plan,
    free_flag_bytes: usize,
}

impl<'a> PlanBuilder<'a> {
    pub fn new(chip: &'a Chip, flags: bool) -> Result<Self> {
        let plan = Plan { launches: Vec::new(), scratch_bytes: 0, uses_flags: false };
        Ok(Self { chip, target: chip.target()?, plan, free_flag_bytes: if flags { FLAG_BYTES } else { 0 } })
    }

    pub fn finish(self) -> Plan {
        self.plan
    }

    pub fn is_empty(&self) -> bool {
        self.plan.launches.is_empty()
    }

    pub fn scratch(&mut self, bytes: usize) -> Address {
        let offset = self.plan.scratch_bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        self.plan.scratch_bytes = offset.saturating_add(bytes).min(1 << 62);
        Address::Scratch(offset as i64)
    }

    pub fn scratch_tensor(&mut self, dtype: DType, shape: [usize; 4]) -> Tensor {
        Tensor::dense(self.scratch(shape.iter().product::<usize>() * dtype.bytes()), dtype, shape)
    }

    pub fn has_flags(&self, words: usize) -> bool {
        4 * words <= self.free_flag_bytes
    }

    /// Words for counters and semaphores, zero when the plan starts and 8-byte aligned. Null if too few are left.
    pub fn flags(&mut self, words: usize) -> Address {
        if !self.has_flags(words) {
            return Address::NULL;
        }
        self.free_flag_bytes -= 4 * words.next_multiple_of(2);
        self.plan.uses_flags = true;
        Address::Flags(self.free_flag_bytes as i64)
    }

    pub fn launch(&mut self, kernel: Variant, blocks: usize, arguments: &impl Parameter) {
        self.extend([launch(kernel, blocks, arguments)]);
    }

    /// Gives the last launch its optional parameters.
    pub fn add_optional(&mut self, arguments: &[Argument]) {
        self.plan.launches.last_mut().expect("there is a launch").arguments.extend_from_slice(arguments);
    }

    pub fn extend(&mut self, launches: impl IntoIterator<Item = Launch<Variant>>) {
        self.plan.launches.extend(launches);
    }

    /// Launches a helper kernel with `threads` for each of the `tasks`, if there are any.
    pub fn launch_tasks(
        &mut self,
        kernel: Variant,
        tasks: &[usize],
        threads: usize,
        arguments: &impl Parameter,
    ) -> Result<()> {
        let blocks = tasks.iter().product::<usize>().div_ceil(helpers::THREADS / threads);
        ensure!(i32::try_from(blocks).is_ok(), Unsupported, "expected under 2^31 blocks, got {tasks:?} rows");
        if blocks > 0 {
            self.launch(kernel, blocks, arguments);
        }
        Ok(())
    }

    /// Writes each element of `target` as the sum of `source`'s along `axes`, or as zero beyond its columns.
    pub fn sum(&mut self, source: &Tensor, mut axes: TermAxes, target: &Tensor) -> Result<()> {
        axes.sort_unstable();
        let terms = match axes.iter().map(|axis| axis.0).product() {
            1 => Terms::AtMostOne,
            // With fewer terms than threads, a block for each element would mostly idle.
            0..helpers::THREADS => Terms::Few,
            _ => Terms::Many,
        };
        let arguments = strided_sum::Arguments {
            source: source.arguments(),
            target: target.arguments(),
            extents: target.extents(),
            source_columns: source.shape[3] as i32,
            term_extents: axes.map(|axis| axis.0 as i32),
            term_strides: axes.map(|axis| axis.1),
        };
        let config = strided_sum::Config { source: float(source.dtype), target: float(target.dtype), terms };
        let ((threads, columns), [first, second, third, last]) = (terms.task(), target.shape);
        let tasks = [first, second, third, last.div_ceil(columns)];
        self.launch_tasks(Variant::StridedSum(config, self.target), &tasks, threads, &arguments)
    }

    pub fn copy(&mut self, source: &Tensor, target: &Tensor) -> Result<()> {
        self.sum(source, [(1, 0); 3], target)
    }

    pub fn clear(&mut self, target: &Tensor) -> Result<()> {
        self.copy(&Tensor { shape: [0; 4], ..*target }, target)
    }

    /// `tensor` if TMA and vector loads can use it in place, or else an uninitialized stand-in in scratch, with padded
    /// rows.
    pub fn tma_compatible(&mut self, tensor: &Tensor) -> Tensor {
        let [batch, tokens, heads, dim] = tensor.shape;
        let padded = [batch, tokens, heads, dim.next_multiple_of(ALIGNMENT / tensor.dtype.bytes())];
        if tensor.is_tma_compatible() { *tensor } else { self.scratch_tensor(tensor.dtype, padded) }
    }

    /// [`Self::tma_compatible`], holding the tensor's values.
    pub fn copy_in(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let stand_in = self.tma_compatible(tensor);
        if !tensor.is_tma_compatible() {
            self.copy(tensor, &stand_in)?;
        }
        Ok(stand_in)
    }

    /// Copies a [`Self::tma_compatible`] stand-in back to `tensor`, if it needed one.
    pub fn copy_out(&mut self, stand_in: &Tensor, tensor: &Tensor) -> Result<()> {
        if tensor.is_tma_compatible() { Ok(()) } else { self.copy(stand_in, tensor) }
    }

    /// Fills the `table` of hidden and visible blocks. With `bits`, both are the parts of a prepared mask.
    pub fn classify_mask_blocks(&mut self, mask: &Tensor, table: &Tensor, bits: Option<Tensor>) -> Result<()> {
        debug_assert_eq!(table.shape[3], mask.shape[3].div_ceil(BLOCK));
        let config = mask_blocks::Config { wide: mask.has_aligned_rows(ALIGNMENT), packs: bits.is_some() };
        let [mask_arguments, table_arguments, bits] =
            [*mask, *table, bits.unwrap_or(Tensor::NULL)].map(|it| it.arguments());
        let arguments =
            mask_blocks::Arguments { mask: mask_arguments, table: table_arguments, bits, extents: mask.extents() };
        self.launch_tasks(Variant::MaskBlocks(config, self.target), &table.shape, warp::LANES, &arguments)
    }
}
