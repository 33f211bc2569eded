//! Plans a GEMM: the kernel with the least estimated time, with any copies and split-K reduction.

mod candidates;
mod model;
mod operand;

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use undivided_core::matmul::{Gemm, Sizes};
use undivided_core::{DType, Result, ensure};
use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::launch::Address;
use undivided_ptx::{Float, Target};

use self::candidates::{Choice, Kernel, Shape};
use self::operand::Operand;
use super::builder::PlanBuilder;
use super::tensor::{Tensor, float};
use super::{Chip, Plan, tuning};
use crate::kernels::Variant;
use crate::kernels::helpers::split_k_reduce;
use crate::kernels::matmul::epilogue::{Epilogue, OutputArguments};
use crate::kernels::matmul::hopper::{self, Store};
use crate::kernels::matmul::raster::RasterArguments;
use crate::kernels::matmul::staging::Staged;
use crate::kernels::matmul::{A, B, mma};

/// The plan with the least estimated time. `flags`: whether it may use flags. They change its speed, never its result.
pub fn matmul(gemm: &Gemm, chip: &Chip, flags: bool) -> Result<Plan> {
    let planner = Planner::new(gemm, chip)?;
    planner.plan(planner.choose()?, flags)
}

/// Every plan that [`matmul`] chooses from.
pub fn matmul_candidates(gemm: &Gemm, chip: &Chip, flags: bool) -> Result<Vec<(Estimate, Plan)>> {
    let planner = Planner::new(gemm, chip)?;
    candidates::all(&planner.shape, chip)
        .into_iter()
        .map(|choice| Ok((planner.estimate(&choice), planner.plan(Some(choice), flags)?)))
        .collect()
}

/// What [`matmul`] would choose. No size may be 0.
pub fn matmul_estimate(gemm: &Gemm, chip: &Chip) -> Result<Estimate> {
    let planner = Planner::new(gemm, chip)?;
    let choice = planner.choose()?;
    ensure!(choice.is_some(), Value, "expected a GEMM with no size of 0, got {:?}", gemm.sizes);
    Ok(planner.estimate(&choice.expect("it was checked")))
}

/// How a GEMM is tiled, and how long the model expects it to take.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    /// The name that a profiler shows.
    pub kernel: String,
    /// The tile's M, N and K.
    pub tile: [usize; 3],
    /// Blocks in a cluster.
    pub cluster: usize,
    /// Of K.
    pub splits: usize,
    /// Of the whole batch, counting each split, and the empty ones that complete a cluster.
    pub tiles: usize,
    pub blocks_at_once: usize,
    /// `tiles` over `blocks_at_once`.
    pub waves: f64,
    /// Including the copies.
    pub seconds: f64,
    /// Of `a` and `b`, those that are first copied to align their rows.
    pub copied: Vec<&'static str>,
}

/// A GEMM as the kernels see it.
struct Planner<'a> {
    chip: &'a Chip,
    shape: Shape,
    operands: [Operand; 2],
    names: [&'static str; 2],
    out: Tensor,
    bias: Tensor,
}

impl<'a> Planner<'a> {
    fn new(gemm: &Gemm, chip: &'a Chip) -> Result<Self> {
        let Gemm { dtype, mut sizes, bias, activation, .. } = *gemm;
        let transposed = |tensor: Tensor| tensor.permuted([0, 1, 3, 2]);
        let (mut tensors, mut names) = ([Tensor::of(&gemm.a), transposed(Tensor::of(&gemm.b))], ["a", "b"]);
        let mut out = Tensor::of(&gemm.out);
        // The epilogue stores along rows, so a column-major output is computed as bᵀ·aᵀ.
        if bias.is_none() && out.strides[2] != 0 && out.strides[2].abs() < out.strides[3].abs() {
            (out, sizes) = (transposed(out), Sizes { rows: sizes.columns, columns: sizes.rows, ..sizes });
            tensors.reverse();
            names.reverse();
        }
        let on_hopper = chip.target()? == Target::Hopper && dtype != DType::F32;
        let (operands, out) =
            (tensors.map(|tensor| Operand::new(&tensor, on_hopper)), operand::with_column_stride(out));
        let shape = Shape {
            elements: tensors.map(|tensor| float(tensor.dtype)),
            out_element: float(out.dtype),
            on_hopper,
            sizes,
            layouts: operands.map(|operand| operand.layout),
            on_lines: operands.each_ref().map(Operand::starts_on_lines),
            operand_bytes: operands.map(|operand| operand.bytes() as u64),
            epilogue: Epilogue { bias: bias.map(|bias| float(bias.dtype)), activation },
            out_takes_tma: out.is_tma_compatible(),
            out_has_adjacent_columns: out.strides[3] == out.dtype.bytes() as i64,
            out_is_paired: out.has_aligned_rows(2 * out.dtype.bytes()),
        };
        Ok(Self { chip, shape, operands, names, out, bias: Tensor::optional(bias) })
    }

    /// `None` if there is nothing to multiply.
    fn choose(&self) -> Result<Option<Choice>> {
        /// Ranking the candidates takes longer than a launch, and a model has few shapes.
        const REMEMBERED: usize = 1024;
        thread_local! {
            static CHOSEN: RefCell<FxHashMap<(Shape, Chip), Option<Choice>>> = RefCell::default();
        }
        if self.out.is_empty() || self.shape.sizes.depth == 0 {
            return Ok(None);
        }
        let best = CHOSEN.with_borrow_mut(|chosen| {
            if chosen.len() >= REMEMBERED {
                chosen.clear();
            }
            *chosen.entry((self.shape, *self.chip)).or_insert_with(|| {
                let timed = |choice: Choice| (model::seconds(&self.shape, &choice, self.chip), choice);
                let all = candidates::all(&self.shape, self.chip).into_iter().map(timed);
                all.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, choice)| choice)
            })
        });
        ensure!(best.is_some(), Unsupported, "expected shared memory for a GEMM kernel, got {:?}", self.chip);
        Ok(best)
    }

    fn estimate(&self, choice: &Choice) -> Estimate {
        let copies = || self.operands.iter().zip(self.names).filter(|(operand, _)| operand.needs_copy);
        let copying: f64 = copies().map(|(operand, _)| model::copy_seconds(operand.bytes(), self.chip)).sum();
        let (sizes, mut tile) = (self.shape.seen_by(&choice.kernel).sizes, choice.kernel.tile());
        let (tiles, blocks_at_once) = (choice.work_tiles(&sizes), choice.kernel.blocks_at_once(self.chip));
        if choice.kernel.is_transposed() {
            tile.swap(0, 1);
        }
        Estimate {
            kernel: choice.kernel.name(),
            tile,
            cluster: choice.kernel.cluster().iter().product(),
            splits: choice.splits,
            tiles,
            blocks_at_once,
            waves: tiles as f64 / blocks_at_once as f64,
            seconds: model::seconds(&self.shape, choice, self.chip) + copying,
            copied: copies().map(|(_, name)| name).collect(),
        }
    }

    fn plan(&self, choice: Option<Choice>, flags: bool) -> Result<Plan> {
        let (mut builder, sizes) = (PlanBuilder::new(self.chip, flags)?, &self.shape.sizes);
        let splits = choice.map_or(0, |choice| choice.splits);
        if let Some(choice) = choice.filter(|_| splits == 1) {
            self.multiply(&mut builder, &choice, self.output(&self.out, 0))?;
            return Ok(builder.finish());
        }
        let shape = [sizes.batch[0], sizes.batch[1], sizes.rows, sizes.columns.next_multiple_of(split_k_reduce::WIDTH)];
        let elements = shape.iter().fold(1usize, |elements, &extent| elements.saturating_mul(extent));
        let (tasks, split_bytes) = (elements / split_k_reduce::WIDTH, elements * Float::F32.bytes());
        ensure!(tasks < 1 << 30, Unsupported, "expected under 2^32 results when K is 0, got shape {shape:?}");
        let partials = Tensor::dense(builder.scratch(splits * split_bytes), DType::F32, shape);
        if let Some(choice) = choice {
            self.multiply(&mut builder, &choice, self.output(&partials, split_bytes))?;
        }
        let arguments = split_k_reduce::Arguments {
            splits: if splits == 0 { Address::NULL } else { partials.address },
            count: splits as i32,
            tasks: tasks as i32,
            inner_batch: sizes.batch[1] as i32,
            output: self.output(&self.out, 0),
        };
        let config = split_k_reduce::Config { element: self.shape.out_element, epilogue: self.shape.epilogue };
        builder.launch_tasks(Variant::SplitKReduce(config, builder.target), &[tasks], 1, &arguments)?;
        Ok(builder.finish())
    }

    fn output(&self, target: &Tensor, split_bytes: usize) -> OutputArguments {
        OutputArguments {
            address: target.address,
            strides: target.strides,
            split_stride: split_bytes as i64,
            rows: self.shape.sizes.rows as i32,
            columns: self.shape.sizes.columns as i32,
            bias: self.bias.address,
            bias_stride: self.bias.strides[0],
        }
    }

    fn multiply(&self, builder: &mut PlanBuilder, choice: &Choice, output: OutputArguments) -> Result<()> {
        let sizes = &self.shape.seen_by(&choice.kernel).sizes;
        let work_tiles = choice.work_tiles(sizes);
        ensure!(work_tiles < 1 << 30, Unsupported, "expected under 2^30 tiles, got {work_tiles} for {sizes:?}");
        let mut tensors = [self.operands[A].copy_in(builder)?, self.operands[B].copy_in(builder)?];
        if choice.kernel.is_transposed() {
            tensors.reverse();
        }
        let [tiles_m, tiles_n] = choice.kernel.tiles(sizes).map(|tiles| tiles as i32);
        let raster = RasterArguments {
            tiles_m,
            tiles_n,
            group_m: choice.kernel.group_m(sizes, self.chip) as i32,
            inner_batch: sizes.batch[1] as i32,
            splits: choice.splits as i32,
            k_blocks: choice.kernel.k_blocks(sizes) as i32,
            k_blocks_per_split: choice.k_blocks_per_split(sizes) as i32,
            work_tiles: (work_tiles / choice.kernel.cluster().iter().product::<usize>()) as i32,
        };
        let flush_interval = tuning::flush_interval(choice.k_blocks_per_split(sizes) * choice.kernel.tile()[2]);
        match choice.kernel {
            Kernel::Hopper(config) => {
                let (extents, tile) = ([sizes.rows, sizes.columns], config.tile());
                let boxes = [A, B].map(|which| candidates::loaded(&config, which, sizes));
                let operands = [A, B].map(|which| operand::map(&tensors[which], boxes[which].rows));
                let tx_bytes = (0..2).map(|which| boxes[which].bytes() * config.multicast(which)).sum::<usize>() as i32;
                let [last_row, last_column] =
                    [A, B].map(|which| extents[which].saturating_sub(tile[which]).next_multiple_of(8) as i32);
                let uses_tma = matches!(config.store, Store::Staged(Staged { tma: true, .. }));
                let out = if uses_tma { operand::map(&self.out, WARPGROUP_ROWS) } else { operands[A] };
                let blocks = work_tiles.min(choice.kernel.blocks_at_once(self.chip));
                let counter = if work_tiles > blocks { builder.flags(1) } else { Address::NULL };
                builder.launch(
                    Variant::Matmul(hopper::Config { flush_interval, ..config }),
                    blocks,
                    &hopper::Arguments { operands, tx_bytes, last_row, last_column, out, raster, counter, output },
                );
            }
            Kernel::Mma(config) => {
                let operands = tensors.each_ref().map(operand::matrix_arguments);
                builder.launch(
                    Variant::MmaMatmul(mma::Config { flush_interval, ..config }),
                    work_tiles,
                    &mma::Arguments { operands, raster, output },
                );
            }
        }
        Ok(())
    }
}
