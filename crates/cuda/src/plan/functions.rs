//! What users' functions add to a plan: their programs' arguments, and the launches that prepare a mask function and a
//! block mask.

use undivided_core::attention::mask_blocks::BLOCK;
use undivided_core::attention::score_mod::ScoreMod;
use undivided_core::attention::{BlockLists, Problem};
use undivided_core::{DType, Result};
use undivided_expr::{Leaf, Program, Type};
use undivided_ptx::launch::{Address, Argument};
use undivided_ptx::{Parameter, warp};

use super::builder::PlanBuilder;
use super::tensor::Tensor;
use super::tuning::functions as tuning;
use crate::kernels::Variant;
use crate::kernels::helpers::block_lists::{self, ListArguments, OrderArguments};
use crate::kernels::helpers::function_mask;
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::mask_mod::{KindsArguments, MaskMod};
use crate::kernels::parts::masking::MaskLayout;

/// In the order in which a kernel reads them: the scalars, and then the words.
pub fn program_arguments(score_mod: &ScoreMod, program: Program) -> impl Iterator<Item = Argument> {
    let words = program.leaves().filter_map(|leaf| {
        let Leaf::Word(word, width) = leaf else { return None };
        let value = word.evaluate(score_mod.functions?);
        Some(if width == Type::Long { Argument::I64(value) } else { Argument::I32(value as i32) })
    });
    score_mod.scalars(program).into_iter().map(Argument::F32).chain(words.collect::<Vec<_>>())
}

pub fn mask_mod(problem: &Problem) -> Option<MaskMod> {
    let block_size = problem.block_mask.map(|mask| mask.size);
    problem.function_mask_shape().map(|_| MaskMod { program: problem.score_mod().mask, block_size })
}

/// How a kernel with whole tiles gets the problem's mask function and block mask.
pub fn mask_layout(problem: &Problem) -> Option<MaskLayout> {
    let packs = tuning::packs_bits(problem.function_mask_shape()?) && problem.score_mod().mask.is_some();
    if packs { Some(MaskLayout::BitsAlongRows) } else { mask_mod(problem).map(MaskLayout::Function) }
}

/// A mask function and a block mask, ready for a kernel to evaluate.
pub struct FunctionMask {
    function: MaskMod,
    shape: [usize; 4],
    /// The optional parameters that evaluating it takes.
    pub arguments: Vec<Argument>,
}

impl FunctionMask {
    /// With a block mask, this adds the launch that makes its kinds.
    pub fn new(builder: &mut PlanBuilder, problem: &Problem) -> Result<Option<Self>> {
        let Some((function, shape)) = mask_mod(problem).zip(problem.function_mask_shape()) else { return Ok(None) };
        let score_mod = problem.score_mod();
        let mut arguments: Vec<_> =
            function.program.into_iter().flat_map(|it| program_arguments(&score_mod, it)).collect();
        if let Some(mask) = &problem.block_mask {
            let kinds = builder.scratch_tensor(DType::U8, mask.kinds_shape(&problem.sizes));
            let list = |lists: Option<BlockLists>| ListArguments {
                counts: Tensor::optional(lists.map(|lists| lists.counts)).arguments(),
                indices: Tensor::optional(lists.map(|lists| lists.indices)).arguments(),
                room: lists.map_or(0, |lists| lists.indices.shape()[3] as i32),
            };
            let (lists, extents) = ([Some(mask.partial), mask.full].map(list), kinds.extents());
            let of_launch = block_lists::KindsArguments { lists, kinds: kinds.arguments(), extents };
            builder.launch_tasks(Variant::BlockKinds(builder.target), &kinds.shape[..3], warp::LANES, &of_launch)?;
            let (strides, last) = ([0, 1, 2].map(|axis| kinds.strides[axis]), [extents[2] - 1, extents[3] - 1]);
            KindsArguments { address: kinds.address, strides, last }.push(&mut arguments);
        }
        Ok(Some(Self { function, shape, arguments }))
    }

    /// Adds the launch that makes the mask's table, and if it `packs`, its bits along rows of `side`. Returns both.
    /// `block` is the rows and columns of their reader's steps, if known.
    pub fn classify(
        &self,
        builder: &mut PlanBuilder,
        side: Side,
        packs: bool,
        block: Option<[usize; 2]>,
    ) -> Result<[Tensor; 2]> {
        let [batch, heads, queries, keys] = self.shape;
        let [rows, columns] = side.orient([queries, keys]);
        let [bands, blocks] = [rows, columns].map(|tokens| tokens.div_ceil(BLOCK));
        let table = builder.scratch_tensor(DType::U8, [batch, heads, bands, blocks]);
        // A warp reads a word from each of a few adjacent rows, so those are contiguous.
        let bits = match packs {
            true => builder.scratch_tensor(DType::I64, [batch, heads, blocks, bands * BLOCK]).permuted([0, 1, 3, 2]),
            false => Tensor::NULL,
        };
        let strip = tuning::strip(table.shape.iter().product(), builder.chip);
        let nests = |(own, listed): ([usize; 2], [usize; 2])| {
            own.into_iter()
                .zip(side.orient(listed))
                .all(|(own, listed)| listed.is_multiple_of(BLOCK) && listed.is_multiple_of(own))
        };
        let arguments = function_mask::Arguments {
            table: table.arguments(),
            bits: bits.arguments(),
            extents: [batch, heads, rows, columns].map(|extent| extent as i32),
            strip: strip as i32,
            fills: i32::from(packs && !block.zip(self.function.block_size).is_some_and(nests)),
        };
        let kernel =
            Variant::FunctionMask(function_mask::Config { function: self.function, side, packs }, builder.target);
        if !table.is_empty() {
            builder.launch_tasks(kernel, &[batch, heads, bands, blocks.div_ceil(strip)], warp::LANES, &arguments)?;
            builder.add_optional(&self.arguments);
        }
        Ok([side.pick(table, table.permuted([0, 1, 3, 2])), bits])
    }
}

/// If the block mask says how long each work tile is, adds the launch that sorts them. Returns where that order is, and
/// its strides.
pub fn tile_order(builder: &mut PlanBuilder, problem: &Problem, tiling: Tiling) -> Result<(Address, [i32; 2])> {
    let (sizes, side) = (&problem.sizes, tiling.side);
    let counts = problem.block_mask.map_or([None; 2], |mask| {
        side.pick([Some(mask.partial.counts), mask.full.map(|full| full.counts)], mask.column_counts)
    });
    let (Some(mask), Some(_)) = (problem.block_mask, counts[0]) else { return Ok((Address::NULL, [0; 2])) };
    let (counts, tiles) = (counts.map(Tensor::optional), side.pick(sizes.queries, sizes.keys).div_ceil(tiling.rows));
    let extent = |axis: usize| counts[0].shape[axis].max(counts[1].shape[axis]);
    let shape = [extent(0), extent(1), tiles, 1];
    if !tuning::sorts_tiles(shape) {
        return Ok((Address::NULL, [0; 2]));
    }
    let order = builder.scratch_tensor(DType::I32, shape);
    let arguments = OrderArguments {
        counts: counts.map(|counts| counts.arguments()),
        order: order.arguments(),
        extents: [0, 1, 2].map(|axis| shape[axis] as i32),
        tile_rows: tiling.rows as i32,
        block_rows: side.orient(mask.size)[0] as i32,
    };
    builder.launch_tasks(Variant::TileOrder(builder.target), &shape, warp::LANES, &arguments)?;
    Ok((order.address, [order.strides[0] as i32, order.strides[1] as i32]))
}
