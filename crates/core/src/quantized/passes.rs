//! The passes that make FP8 tensors, and that turn them back into floats.

use super::{Block, Quantized};
use crate::check::{ensure_float, ensure_shape};
use crate::matmul::MAX_SIZE;
use crate::{DType, Result, View, ensure};

/// The scale of a block whose largest finite magnitude is `largest`, which then becomes FP8's largest value.
pub fn scale_for(largest: f32) -> f32 {
    if largest == 0.0 { 1.0 } else { (largest / 448.0).max(f32::MIN_POSITIVE) }
}

/// Each result gets its blocks' [scales](scale_for), and each element over its scale. An element that is not finite
/// becomes NaN, and changes no other.
///
/// All views have four axes.
#[derive(Clone, Copy, Debug)]
pub struct Quantize {
    pub x: View,
    /// A layer's two GEMMs sum along different axes, so one pass can make an operand for each.
    pub results: [Option<Quantized>; 2],
}

/// All views have four axes.
#[derive(Clone, Copy, Debug)]
pub struct Dequantize {
    pub from: Quantized,
    pub out: View,
}

#[derive(Clone, Copy, Debug)]
pub enum Pass {
    Quantize(Quantize),
    Dequantize(Dequantize),
}

fn ensure_small(shape: &[usize]) -> Result<()> {
    let fits = shape.iter().all(|&extent| extent <= MAX_SIZE);
    ensure!(fits, Unsupported, "expected at most {MAX_SIZE} elements on each axis, got shape {shape:?}");
    Ok(())
}

fn with_all_axes(quantized: Quantized) -> Quantized {
    Quantized { data: quantized.data.broadcastable::<4>(), ..quantized }
}

impl Quantize {
    /// Those of a result's data and of its scale: dense, and at address 0.
    pub fn layouts(x: &View, blocks: [Block; 2], is_column_major: bool) -> Result<[View; 2]> {
        ensure_float("x", x)?;
        let (mut shape, rank) = (x.shape().to_vec(), x.shape().len());
        ensure!(rank >= 2, Value, "expected x to have at least two axes, got shape {shape:?}");
        ensure!(blocks != [Block::One; 2], Value, "expected blocks of more than one element, got 1 by 1");
        let data = match is_column_major {
            true => View::contiguous("x", 0, DType::F8E4M3, x.transposed().shape())?.transposed(),
            false => View::contiguous("x", 0, DType::F8E4M3, &shape)?,
        };
        shape[rank - 2..].iter_mut().zip(blocks).for_each(|(extent, block)| *extent = block.count(*extent));
        Ok([data, View::contiguous("the scale", 0, DType::F32, &shape)?])
    }

    /// The scales must not broadcast over the leading axes.
    pub fn new(x: &View, results: [Option<Quantized>; 2]) -> Result<Self> {
        ensure_float("x", x)?;
        ensure_small(x.shape())?;
        results.iter().flatten().try_for_each(|result| ensure_shape("the data", &result.data, x.shape()))?;
        Ok(Self { x: x.broadcastable::<4>(), results: results.map(|result| result.map(with_all_axes)) })
    }

    pub fn transposed(self) -> Self {
        Self { x: self.x.transposed(), results: self.results.map(|result| result.map(Quantized::transposed)) }
    }
}

impl Dequantize {
    pub fn new(from: Quantized, out: &View) -> Result<Self> {
        ensure_float("the result", out)?;
        ensure_shape("the result", out, from.data.shape())?;
        ensure_small(out.shape())?;
        Ok(Self { from: with_all_axes(from), out: out.broadcastable::<4>() })
    }

    pub fn transposed(self) -> Self {
        Self { from: self.from.transposed(), out: self.out.transposed() }
    }
}
