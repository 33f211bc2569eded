//! The launches that [find the blocks](crate::kernels::helpers::bias_blocks) that a float mask hides.

use undivided_core::attention::Problem;
use undivided_core::attention::mask_blocks::BLOCK;
use undivided_core::{DType, Result};
use undivided_ptx::warp;

use super::Chip;
use super::builder::PlanBuilder;
use super::problem::Kind;
use super::tensor::{ALIGNMENT, Tensor, float};
use super::tuning::bias_blocks as tuning;
use crate::kernels::Variant;
use crate::kernels::helpers::bias_blocks::{Arguments, INPUTS, InputArguments, Stage};
use crate::kernels::parts::geometry::{Batching, Bounds};
use crate::kernels::parts::masking::MaskLayout;

impl Kind {
    /// With a table from the bias, where that may pay. Nothing else may change or hide a score.
    pub fn with_bias_blocks(mut self, problem: &Problem, chip: &Chip) -> Self {
        let features = self.features;
        let is_alone = (features.batching, features.bounds, features.mask) == (Batching::Dense, Bounds::None, None)
            && (problem.functions.is_none() && problem.alibi.is_none() && problem.sinks.is_none());
        let broadcasts = problem.bias.map(|bias| Tensor::of(&bias).strides.map(|stride| stride == 0));
        let is_mask = matches!(broadcasts, Some([_, true, false, false]));
        let is_aligned = || [&problem.q, &problem.k, &problem.v].iter().all(|it| Tensor::of(it).is_tma_compatible());
        if is_mask && is_alone && tuning::pays(&problem.sizes, chip) && is_aligned() {
            self.features.mask = Some(MaskLayout::Blocks);
        }
        self
    }
}

/// Adds the launches, and returns the table. `grad` is the output's gradient, with aligned rows.
pub fn table(builder: &mut PlanBuilder, problem: &Problem, grad: Option<Tensor>) -> Result<Tensor> {
    let (sizes, bias) = (&problem.sizes, Tensor::optional(problem.bias));
    let extents = [if bias.strides[0] == 0 { 1 } else { sizes.batch }, sizes.queries, sizes.keys];
    let shape = [extents[0], 1, sizes.queries.div_ceil(BLOCK), sizes.keys.div_ceil(BLOCK)];
    let table = builder.scratch_tensor(DType::U8, shape);
    let [q, k, v] = [&problem.q, &problem.k, &problem.v].map(Tensor::of);
    let inputs = [q, k, v, grad.unwrap_or(Tensor { shape: [0; 4], ..Tensor::NULL })];
    let arguments = Arguments {
        bias: bias.arguments(),
        extents: extents.map(|extent| extent as i32),
        inputs: inputs.map(|input| InputArguments { tensor: input.arguments(), extents: input.extents() }),
        bounds: builder.scratch(8 * shape.iter().product::<usize>()),
        magnitudes: builder.scratch(4 * INPUTS),
        table: table.address,
        scale: problem.scale as f32,
    };
    let (target, wide) = (builder.target, bias.has_aligned_rows(ALIGNMENT));
    let kernel = |stage| Variant::BiasBlocks(stage, target);
    builder.launch_tasks(kernel(Stage::Bias { element: float(bias.dtype), wide }), &shape, warp::LANES, &arguments)?;
    builder.launch(kernel(Stage::Inputs(float(problem.dtype))), tuning::input_blocks(builder.chip), &arguments);
    builder.launch_tasks(kernel(Stage::Table), &shape[..3], warp::LANES, &arguments)?;
    Ok(table)
}
