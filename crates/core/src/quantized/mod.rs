//! FP8 tensors with scales. An element stands for its value times the f32 scale of its block.

mod passes;

use std::ops::Range;

pub use self::passes::{Dequantize, Pass, Quantize, scale_for};
use crate::check::ensure_dtype;
use crate::{DType, Result, View, ensure};

/// The side of a [`Block::Of128`].
pub const BLOCK: usize = 128;

/// The elements along one of a tensor's last two axes that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Block {
    /// Each index of the axis has scales of its own.
    One,
    /// Runs of 128. The last may be shorter.
    Of128,
    /// The whole axis.
    Whole,
}

impl Block {
    /// The scales along an axis of `extent`.
    pub fn count(self, extent: usize) -> usize {
        if self == Self::Whole { 1 } else { extent.div_ceil(1 << self.shift()) }
    }

    /// From an element's index to its scale's.
    pub const fn shift(self) -> u32 {
        match self {
            Self::One => 0,
            Self::Of128 => BLOCK.ilog2(),
            Self::Whole => 31,
        }
    }
}

/// The scales of a tensor, on the same axes. They have stride 0 where there is only one.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// Of f32, with four axes.
    pub view: View,
    pub blocks: [Block; 2],
}

impl Scale {
    /// Of the tensor with its last two axes swapped.
    pub fn transposed(self) -> Self {
        Self { view: self.view.transposed(), blocks: [self.blocks[1], self.blocks[0]] }
    }

    /// The index of an element's scale.
    pub fn index(&self, [outer, inner, row, column]: [usize; 4]) -> [usize; 4] {
        [outer, inner, row >> self.blocks[0].shift(), column >> self.blocks[1].shift()]
    }

    /// Of the tensor's part that has these `indices` on one of the four axes. They must not start inside a block.
    pub fn slice(self, axis: usize, indices: Range<usize>) -> Result<Self> {
        let block = if axis < 2 { Block::One } else { self.blocks[axis - 2] };
        if self.view.strides()[axis] == 0 {
            return Ok(self);
        }
        let is_aligned = indices.start.is_multiple_of(1 << block.shift());
        ensure!(is_aligned, Unsupported, "expected a slice that starts with a block of scales, got {indices:?}");
        let view = self.view.slice(axis, block.count(indices.start)..block.count(indices.end))?;
        Ok(Self { view: view.broadcastable::<4>(), ..self })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Quantized {
    /// Of FP8, with at least two axes.
    pub data: View,
    pub scale: Scale,
}

impl Quantized {
    /// The blocks follow from the two shapes. Axes that `scale` lacks are its last, as in a scale for each row.
    pub fn new(name: &str, data: &View, scale: &View) -> Result<Self> {
        ensure_dtype(&format!("{name}'s data"), data, DType::F8E4M3)?;
        ensure_dtype(&format!("{name}'s scale"), scale, DType::F32)?;
        let (shape, counts) = (data.shape(), scale.shape());
        ensure!(shape.len() >= 2, Value, "expected {name}'s data to have at least two axes, got shape {shape:?}");
        let block_of = |axis: usize| {
            let allowed = [Block::Whole, Block::One, Block::Of128].into_iter();
            let mut allowed = allowed.take(if axis + 2 < shape.len() { 2 } else { 3 });
            allowed.find(|block| block.count(shape[axis]) == counts.get(axis).copied().unwrap_or(1))
        };
        let blocks: Option<Vec<_>> = (0..shape.len()).map(block_of).collect();
        let blocks = blocks.filter(|_| counts.len() <= shape.len()).and_then(|it| it.last_chunk().copied());
        ensure!(
            blocks.is_some_and(|blocks| blocks != [Block::One; 2] || data.elements() == 0),
            Value,
            "expected {name}'s scale to have one value for each block of 1, 128 or all of the rows and columns of \
             {shape:?}, got shape {counts:?}"
        );
        let own = |axis: usize| (axis + shape.len()).checked_sub(4).filter(|&from| from < counts.len());
        let view = scale.rearranged([0, 1, 2, 3].map(own)).broadcastable::<4>();
        Ok(Self { data: *data, scale: Scale { view, blocks: blocks.expect("it was checked") } })
    }

    pub fn transposed(self) -> Self {
        Self { data: self.data.transposed(), scale: self.scale.transposed() }
    }
}

/// An operand of a GEMM: floats, or FP8 with its scales.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub data: View,
    pub scale: Option<Scale>,
}

impl Operand {
    /// As [`Quantized::new`] if there is a `scale`.
    pub fn new(name: &str, data: &View, scale: Option<&View>) -> Result<Self> {
        scale.map_or(Ok(data.into()), |scale| Quantized::new(name, data, scale).map(Self::from))
    }

    pub fn transposed(self) -> Self {
        Self { data: self.data.transposed(), scale: self.scale.map(Scale::transposed) }
    }

    /// As [`Scale::slice`], on an axis of the data.
    pub fn slice(self, axis: usize, indices: Range<usize>) -> Result<Self> {
        let scale = self.scale.map(|scale| scale.slice(axis + 4 - self.data.shape().len(), indices.clone()));
        Ok(Self { data: self.data.slice(axis, indices)?, scale: scale.transpose()? })
    }
}

impl From<&View> for Operand {
    fn from(data: &View) -> Self {
        Self { data: *data, scale: None }
    }
}

impl From<Quantized> for Operand {
    fn from(Quantized { data, scale }: Quantized) -> Self {
        Self { data, scale: Some(scale) }
    }
}
