//! Plans quantizing and dequantizing.

use undivided_core::quantized::{BLOCK, Block, Dequantize, Pass, Quantize, Quantized};
use undivided_core::{DType, Result, View, norm};
use undivided_ptx::warp;

use super::tensor::{ALIGNMENT, Tensor, float};
use super::{Chip, Plan, PlanBuilder};
use crate::kernels::Variant;
use crate::kernels::helpers::THREADS;
use crate::kernels::quantized::dequantize;
use crate::kernels::quantized::quantize::{self, Maxima, Output, SIDE};

pub fn quantized(pass: &Pass, chip: &Chip) -> Result<Plan> {
    // The kernels load along rows.
    let lies_transposed = |view: &View| view.strides()[2] == 1 && view.strides()[3] != 1;
    match *pass {
        Pass::Quantize(pass) => quantize(&if lies_transposed(&pass.x) { pass.transposed() } else { pass }, chip),
        Pass::Dequantize(pass) => {
            let Dequantize { from, out } = if lies_transposed(&pass.from.data) { pass.transposed() } else { pass };
            let mut builder = PlanBuilder::new(chip, false)?;
            let scale = (Tensor::of(&from.scale.view), from.scale.blocks);
            dequantize(&mut builder, &Tensor::of(&from.data), Some(scale), &Tensor::of(&out))?;
            Ok(builder.finish())
        }
    }
}

/// Whether its rows consist of aligned runs of [`SIDE`] elements.
pub fn has_runs(tensor: &Tensor) -> bool {
    tensor.shape[3].is_multiple_of(SIDE) && tensor.has_aligned_rows(ALIGNMENT.min(SIDE * tensor.dtype.bytes()))
}

/// `out` has the shape of `data`.
pub fn dequantize(
    builder: &mut PlanBuilder,
    data: &Tensor,
    scale: Option<(Tensor, [Block; 2])>,
    out: &Tensor,
) -> Result<()> {
    let (tensor, blocks) = scale.unwrap_or((Tensor::NULL, [Block::Whole; 2]));
    let width = if has_runs(data) && has_runs(out) && blocks[1] != Block::One { SIDE } else { 1 };
    let config = dequantize::Config { out: float(out.dtype), width, is_scaled: scale.is_some() };
    let arguments = dequantize::Arguments {
        data: data.arguments(),
        scale: tensor.arguments(),
        shifts: blocks.map(|block| block.shift() as i32),
        out: out.arguments(),
        extents: data.extents(),
    };
    let [outer, inner, rows, columns] = data.shape;
    let tasks = [outer, inner, rows, columns.div_ceil(config.columns())];
    builder.launch_tasks(Variant::Dequantize(config, builder.target), &tasks, warp::LANES, &arguments)
}

fn quantize(pass: &Quantize, chip: &Chip) -> Result<Plan> {
    let (mut builder, x) = (PlanBuilder::new(chip, false)?, Tensor::of(&pass.x));
    // The norms' kernel holds a whole row, and so reads it once.
    if let [Some(result), None] = pass.results
        && x.shape[3] > BLOCK
        && let Ok(by_row) = norm::Pass::only_quantizing(&pass.x, &result)
    {
        return super::norm(&by_row, chip);
    }
    let (mut outputs, mut tensors) = ([None; 2], [[Tensor::NULL; 3]; 2]);
    // An empty block still has a scale.
    let mut tasks = [x.shape[0], x.shape[1], 0, 0];
    for (at, result) in pass.results.iter().enumerate() {
        let Some(Quantized { data, scale }) = result.filter(|result| result.scale.view.elements() > 0) else {
            continue;
        };
        let (data, scales) = (Tensor::of(&data), Tensor::of(&scale.view));
        let spans_tiles = (0..2).any(|axis| scale.blocks[axis] == Block::Whole && x.shape[2 + axis] > BLOCK);
        let maxima = if spans_tiles { builder.scratch_tensor(DType::F32, scales.shape) } else { Tensor::NULL };
        if spans_tiles {
            builder.clear(&maxima)?;
        }
        outputs[at] = Some(Output {
            scaled_axis: scale.blocks.iter().position(|&block| block == Block::One),
            maxima: if spans_tiles { Maxima::Loaded } else { Maxima::Own },
            dense_axis: [data.permuted([0, 1, 3, 2]), data].iter().rposition(has_runs),
        });
        tensors[at] = [data, scales, maxima];
        (2..4).for_each(|axis| tasks[axis] = x.shape[axis].div_ceil(BLOCK).max(1));
    }
    let arguments = quantize::Arguments {
        x: x.arguments(),
        outputs: tensors.map(|tensors| {
            let [data, scale, maxima] = tensors.map(|tensor| tensor.arguments());
            quantize::OutputArguments { data, scale, maxima }
        }),
        tasks: tasks.map(|count| count as i32),
        extents: [x.shape[2] as i32, x.shape[3] as i32],
    };
    let raising =
        |it: Output| (it.maxima == Maxima::Loaded).then_some(Output { maxima: Maxima::Raised, dense_axis: None, ..it });
    for outputs in [outputs.map(|output| output.and_then(raising)), outputs].into_iter().filter(|it| *it != [None; 2]) {
        let config = quantize::Config { x: float(x.dtype), is_dense: has_runs(&x), outputs };
        builder.launch_tasks(Variant::Quantize(config, builder.target), &tasks, THREADS, &arguments)?;
    }
    Ok(builder.finish())
}
