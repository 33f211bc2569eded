//! Plans a GEMM: the kernel with the least estimated time, with any copies and split-K reduction.

mod candidates;
mod epilogue;
mod fp8;
mod gated;
mod grouped;
mod model;
mod operand;

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use undivided_core::matmul::{Captured, Gemm, GroupedAxis, Groups, Sizes};
use undivided_core::quantized::Scale;
use undivided_core::{DType, Result, ensure};
use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::launch::Address;
use undivided_ptx::{Float, Parameter, Target};

use self::candidates::{Choice, Kernel, Shape};
use self::epilogue::{Tensors, Traits};
use self::fp8::Route;
pub use self::gated::{gated, gated_candidates};
use self::operand::Operand;
use super::builder::PlanBuilder;
use super::tensor::{Tensor, float};
use super::{Chip, Plan, tuning};
use crate::kernels::Variant;
use crate::kernels::helpers::split_k_reduce;
use crate::kernels::matmul::epilogue::{EpilogueArguments, OutputArguments, Source};
use crate::kernels::matmul::groups::Grouping;
use crate::kernels::matmul::hopper;
use crate::kernels::matmul::raster::RasterArguments;
use crate::kernels::matmul::row_reduction::{ReductionArguments, RowReduction};
use crate::kernels::matmul::{A, B, Layout, mma};

/// The plan with the least estimated time. `flags`: whether it may use flags. They change its speed, never its result.
pub fn matmul(gemm: &Gemm, chip: &Chip, flags: bool) -> Result<Plan> {
    let planner = Planner::new(gemm, chip)?;
    planner.plan(planner.choose()?, flags)
}

/// Every plan that [`matmul`] chooses from.
pub fn matmul_candidates(gemm: &Gemm, chip: &Chip, flags: bool) -> Result<Vec<(Estimate, Plan)>> {
    Planner::new(gemm, chip)?.candidates(flags)
}

/// A GEMM of one matrix whose epilogue reduces its rows, and the parts that it leaves of each. `None` if no kernel does.
pub fn reducing_rows(
    gemm: &Gemm,
    (reduction, arguments): (RowReduction, ReductionArguments),
    chip: &Chip,
    flags: bool,
) -> Result<Option<(Plan, usize)>> {
    let mut planner = Planner::new(gemm, chip)?;
    planner.shape.reduction = Some(reduction);
    let Some(choice) = planner.shape.on_hopper.then(|| planner.choose()).transpose()?.flatten() else {
        return Ok(None);
    };
    let mut plan = planner.plan(Some(choice), flags)?;
    plan.launches.last_mut().into_iter().for_each(|launch| arguments.push(&mut launch.arguments));
    Ok(Some((plan, gemm.sizes.columns.div_ceil(choice.kernel.tile()[1]))))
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
    tensors: Tensors<Tensor>,
    /// Of a dual GEMM, as stored.
    gate_weight: Option<Tensor>,
    /// Of A, of B and of that weight, as (batch, batch, M or N, K).
    scales: [Option<Scale>; 3],
    groups: Option<Groups>,
}

impl<'a> Planner<'a> {
    fn new(gemm: &Gemm, chip: &'a Chip) -> Result<Self> {
        let (Gemm { mut sizes, groups, .. }, [a, b]) = (*gemm, [A, B].map(|it| Tensor::of(&gemm.stored(it))));
        let (mut factors, mut names) = ([a, b.permuted([0, 1, 3, 2])], ["a", "b"]);
        let mut scales = [gemm.scales[A], gemm.scales[B].map(Scale::transposed)];
        let mut grouping =
            groups.map(|it| Grouping { axis: it.axis, gathered: it.gather.map(|gather| gather.operand) });
        let mut tensors = Tensors { captured: gemm.epilogue, out: gemm.out, second: gemm.second }.map(Tensor::of);
        // The epilogue stores along rows, so a column-major output is computed as bᵀ·aᵀ.
        let [.., row_stride, column_stride] = tensors.out.strides;
        let groups_rows = grouping.is_some_and(|grouping| grouping.axis == GroupedAxis::Rows);
        if row_stride != 0 && row_stride.abs() < column_stride.abs() && !groups_rows {
            (tensors, sizes) = (tensors.transposed(), Sizes { rows: sizes.columns, columns: sizes.rows, ..sizes });
            factors.reverse();
            names.reverse();
            scales.reverse();
            grouping.iter_mut().flat_map(|it| &mut it.gathered).for_each(|operand| *operand = 1 - *operand);
        }
        (tensors.out, tensors.second) =
            (operand::with_column_stride(tensors.out), tensors.second.map(operand::with_column_stride));
        let (stored, scaling) = (factors.map(|tensor| tensor.dtype), fp8::scaling(&scales));
        let Route { on_hopper, dtypes } =
            Route::new(stored, chip.target()? == Target::Hopper, sizes.rows, grouping.is_some());
        let operands = [A, B].map(|which| {
            let tma = on_hopper && grouping.is_none_or(|grouping| grouping.gathered != Some(which));
            let required = grouping.and_then(|grouping| grouping.required_layout(which));
            let for_scales = (!scaling.is_none()).then_some(Layout::KMajor);
            Operand::new(&factors[which], dtypes[which], tma, required.or(for_scales))
        });
        let (mut traits, is_in_place) = (tensors.map(Traits::of), gemm.is_in_place());
        // Even in a single row, only the thread that overwrites an element may read it.
        traits.captured[Captured::Residual].iter_mut().filter(|_| is_in_place).for_each(|it| it.varies = [true; 2]);
        let shape = Shape {
            elements: dtypes.map(float),
            on_hopper,
            sizes,
            layouts: operands.map(|operand| operand.layout),
            on_lines: operands.each_ref().map(Operand::starts_on_lines),
            operand_bytes: operands.map(|operand| operand.bytes() as u64),
            tensors: traits,
            is_in_place,
            is_dual: false,
            reduction: None,
            grouping,
            scaling,
        };
        let scales = [scales[A], scales[B], None];
        Ok(Self { chip, shape, operands, names, tensors, gate_weight: None, scales, groups })
    }

    /// `None` if there is nothing to multiply, or if no kernel fits a dual GEMM.
    fn choose(&self) -> Result<Option<Choice>> {
        /// Ranking the candidates takes longer than a launch, and a model has few shapes.
        const REMEMBERED: usize = 1024;
        thread_local! {
            static CHOSEN: RefCell<FxHashMap<(Shape, Chip), Option<Choice>>> = RefCell::default();
        }
        if self.tensors.out.is_empty() || self.shape.sizes.depth == 0 {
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
        ensure!(
            best.is_some() || self.shape.is_dual,
            Unsupported,
            "expected shared memory for a GEMM kernel, got {:?}",
            self.chip
        );
        Ok(best)
    }

    fn candidates(&self, flags: bool) -> Result<Vec<(Estimate, Plan)>> {
        let all = candidates::all(&self.shape, self.chip).into_iter();
        all.map(|choice| Ok((self.estimate(&choice), self.plan(Some(choice), flags)?))).collect()
    }

    fn estimate(&self, choice: &Choice) -> Estimate {
        let copies = || self.operands.iter().zip(self.names).filter(|(operand, _)| operand.needs_copy);
        let copying: f64 = copies().map(|(operand, _)| model::copy_seconds(operand.bytes(), self.chip)).sum();
        let (sizes, mut tile) =
            (self.shape.seen_by(&choice.kernel).without_groups(&choice.kernel).sizes, choice.kernel.tile());
        let (tiles, blocks_at_once) = (choice.work_tiles(&sizes), choice.kernel.blocks_at_once(self.chip));
        if choice.kernel.is_transposed() {
            tile.swap(0, 1);
        }
        Estimate {
            kernel: choice.kernel.name(),
            tile,
            cluster: choice.kernel.cluster_blocks(),
            splits: choice.all_splits(),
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
            let sources = self.multiply(&mut builder, &choice, &self.tensors, 0)?;
            builder.add_optional(&sources.to_arguments());
            if let Some(groups) = self.groups.filter(|groups| groups.is_checked) {
                grouped::check(&mut builder, &groups, sizes, &self.tensors.out)?;
            }
            return Ok(builder.finish());
        }
        let (has_splits, traits) = (splits > 0, &self.shape.tensors);
        let width = split_k_reduce::Config::width(has_splits);
        let shape = [sizes.batch[0], sizes.batch[1], sizes.rows, sizes.columns.next_multiple_of(width)];
        let elements = shape.iter().fold(1usize, |elements, &extent| elements.saturating_mul(extent));
        let tasks = elements / width;
        ensure!(tasks < 1 << 30, Unsupported, "expected under 2^33 results when K is 0, got shape {shape:?}");
        let split_bytes = elements * Float::F32.bytes();
        let partials = Tensor::dense(builder.scratch(splits * split_bytes), DType::F32, shape);
        if let Some(choice) = choice {
            let tensors = Tensors { captured: Default::default(), out: partials, second: None };
            self.multiply(&mut builder, &choice, &tensors, split_bytes)?;
        }
        let arguments = split_k_reduce::Arguments {
            splits: if has_splits { partials.address } else { Address::NULL },
            count: splits as i32,
            tasks: tasks as i32,
            inner_batch: sizes.batch[1] as i32,
            output: self.output(&self.tensors.out, 0),
        };
        let (epilogue, aligned) = (traits.in_reduction(width), traits.results().all(|result| result.run >= width));
        let config = split_k_reduce::Config { element: traits.out.element, epilogue, has_splits, aligned };
        builder.launch_tasks(Variant::SplitKReduce(config, builder.target), &[tasks], 1, &arguments)?;
        if !builder.is_empty() {
            builder.add_optional(&self.tensors.arguments(epilogue, false, false).to_arguments());
        }
        Ok(builder.finish())
    }

    fn output(&self, target: &Tensor, split_bytes: usize) -> OutputArguments {
        OutputArguments {
            tensor: target.arguments(),
            split_stride: split_bytes as i64,
            rows: self.shape.sizes.rows as i32,
            columns: self.tensors.out.shape[3] as i32,
        }
    }

    /// Returns the arguments that the launch still needs for its epilogue.
    fn multiply(
        &self,
        builder: &mut PlanBuilder,
        choice: &Choice,
        results: &Tensors<Tensor>,
        split_bytes: usize,
    ) -> Result<EpilogueArguments> {
        let output = self.output(&results.out, split_bytes);
        let shape @ Shape { sizes, grouping, .. } = &self.shape.seen_by(&choice.kernel);
        let (work_tiles, axis) = (shape.most_work_tiles(choice), grouping.map(|grouping| grouping.axis));
        let [groups_rows, groups_depth] = [GroupedAxis::Rows, GroupedAxis::Depth].map(|it| axis == Some(it));
        let gathered = grouping.and_then(|grouping| grouping.gathered);
        ensure!(work_tiles < 1 << 30, Unsupported, "expected under 2^30 tiles, got {work_tiles} for {sizes:?}");
        let mut tensors = [self.operands[A].copy_in(builder)?, self.operands[B].copy_in(builder)?];
        if choice.kernel.is_transposed() {
            tensors.reverse();
        }
        let [tiles_m, tiles_n] = choice.kernel.tiles(sizes).map(|tiles| tiles as i32);
        let raster = RasterArguments {
            tiles_m,
            tiles_n,
            group_m: choice.kernel.group_m(&shape.with_mean_groups().sizes, self.chip) as i32,
            inner_batch: sizes.batch[1] as i32,
            splits: choice.splits as i32,
            k_blocks: choice.kernel.k_blocks(sizes) as i32,
            k_blocks_per_split: choice.k_blocks_per_split(sizes) as i32,
            work_tiles: (work_tiles / choice.kernel.cluster_blocks()) as i32,
        };
        let flush_interval = tuning::flush_interval(choice.k_blocks_per_block(sizes) * choice.kernel.tile()[2])
            .filter(|_| !shape.scaling.promotes(shape.elements[A]));
        let sources = match choice.kernel {
            Kernel::Hopper(config) => {
                let (halves, is_dual) = (config.block_n / config.out_columns(), self.shape.is_dual);
                let (extents, tile) = ([sizes.rows, sizes.columns / halves], [config.tile()[A], config.out_columns()]);
                let boxes = [A, B].map(|which| candidates::loaded(&config, which, sizes));
                let box_rows = [boxes[A].rows, if is_dual { config.out_columns() } else { boxes[B].rows }];
                // A gathered operand has no map of its own.
                let by_tma = [A, B].map(|which| if gathered == Some(which) { 1 - which } else { which });
                let operands = by_tma.map(|which| operand::map_ending(&tensors[which], box_rows[which], groups_depth));
                let fetched = [A, B].into_iter().filter(|&which| gathered != Some(which));
                let tx_bytes =
                    fetched.map(|which| boxes[which].bytes() * config.multicast(which)).sum::<usize>() as i32;
                let shifts = !self.shape.is_in_place && self.shape.reduction.is_none();
                let [last_row, last_column] = [(A, shifts && !groups_rows), (B, shifts)].map(|(which, shifts)| {
                    if shifts {
                        let alignment = [8, shape.scaling.column_alignment()][which];
                        extents[which].saturating_sub(tile[which]).next_multiple_of(alignment) as i32
                    } else {
                        i32::MAX
                    }
                });
                let uses_tma = config.stores_by_tma();
                let out =
                    if uses_tma { operand::map_ending(&results.out, WARPGROUP_ROWS, groups_rows) } else { operands[A] };
                let blocks = work_tiles.min(choice.kernel.blocks_at_once(self.chip));
                let counter = if work_tiles > blocks { builder.flags(1) } else { Address::NULL };
                let arguments =
                    hopper::Arguments { operands, tx_bytes, last_row, last_column, out, raster, counter, output };
                builder.launch(Variant::Matmul(hopper::Config { flush_interval, ..config }), blocks, &arguments);
                let results = if config.is_transposed() { results.transposed() } else { *results };
                let mut sources = results.arguments(config.epilogue, uses_tma, groups_rows);
                if let Some(weight) = &self.gate_weight {
                    sources.captured[Captured::Gate] = Some(Source::Map(operand::map(weight, box_rows[B])));
                }
                sources
            }
            Kernel::Mma(config) => {
                let operands = tensors.each_ref().map(operand::matrix_arguments);
                let kernel = Variant::MmaMatmul(mma::Config { flush_interval, ..config });
                builder.launch(kernel, work_tiles, &mma::Arguments { operands, raster, output });
                results.arguments(config.epilogue, false, false)
            }
        };
        if let Some(groups) = &self.groups {
            builder
                .add_optional(&grouped::arguments(groups, sizes, gathered.map(|which| tensors[which])).to_arguments());
        }
        builder.add_optional(&fp8::arguments(self.scales.iter().flatten()));
        Ok(sources)
    }
}
