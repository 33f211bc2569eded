//! Tensors as a plan knows them: the caller's, and those in scratch.

use undivided_core::{DType, Result, View, ensure};
use undivided_ptx::launch::{Address, MapElement, Swizzle, TensorMap};
use undivided_ptx::{Float, Half, TileShape};

use crate::kernels::helpers::TensorArguments;
use crate::kernels::hopper::tma::{RAGGED_TOKENS, TmaArguments};
use crate::kernels::mma::Slice;
use crate::kernels::mma::global_tile::TokenArguments;
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::scoring::HeadTensorArguments;

/// The alignment of addresses and strides that TMA and vector loads need.
pub const ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub address: Address,
    pub dtype: DType,
    pub shape: [usize; 4],
    /// In bytes.
    pub strides: [i64; 4],
}

/// The type of a tensor that validation has found to be a float.
pub fn float(dtype: DType) -> Float {
    match dtype {
        DType::F16 => Float::Half(Half::F16),
        DType::Bf16 => Float::Half(Half::Bf16),
        DType::F8E4M3 => Float::E4m3,
        _ => Float::F32,
    }
}

fn greatest_common_divisor([first, second]: [u64; 2]) -> u64 {
    if second == 0 { first } else { greatest_common_divisor([second, first % second]) }
}

/// A [`Tensor::tensor_map`] as a [ragged](crate::kernels::hopper::tma) one, whose ends count `unit`s of bytes.
pub fn ragged(map: TensorMap, unit: u64, last_end: u64) -> TensorMap {
    let ([dim, _, heads, ..], [token_stride, head_stride, ..], length) =
        (map.extents, map.strides, RAGGED_TOKENS as u64);
    // `length` times this, plus `length` tokens, is a multiple of 2⁶⁴.
    let wrap = token_stride.wrapping_neg() % (u64::MAX / length + 1);
    let (extents, strides) = ([dim, length, heads, last_end + 1, length + 1], [token_stride, head_stride, unit, wrap]);
    TensorMap { rank: 5, extents, strides, ..map }
}

impl Tensor {
    pub const NULL: Self = Self { address: Address::NULL, dtype: DType::F32, shape: [1; 4], strides: [0; 4] };

    /// A view of fewer than four axes gets more at the end.
    pub fn of(view: &View) -> Self {
        let mut tensor = Self { address: Address::Absolute(view.address), dtype: view.dtype, ..Self::NULL };
        for (axis, (&extent, &stride)) in view.shape().iter().zip(view.strides()).enumerate() {
            tensor.shape[axis] = extent;
            tensor.strides[axis] = if extent < 2 { 0 } else { stride as i64 * view.dtype.bytes() as i64 };
        }
        tensor
    }

    pub fn optional(view: Option<View>) -> Self {
        view.map_or(Self::NULL, |view| Self::of(&view))
    }

    /// Contiguous. Like every tensor here, it has stride 0 on axes of one element.
    pub fn dense(address: Address, dtype: DType, shape: [usize; 4]) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() * dtype.bytes();
        let strides = [0, 1, 2, 3].map(|axis| if shape[axis] == 1 { 0 } else { stride(axis) as i64 });
        Self { address, dtype, shape, strides }
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// A slice of the last axis, clipped to its extent.
    pub fn columns(&self, Slice { first, width }: Slice) -> Self {
        let mut part = Self { address: self.address.offset(first as i64 * self.strides[3]), ..*self };
        part.shape[3] = width.min(self.shape[3] - first);
        part
    }

    pub fn permuted(&self, axes: [usize; 4]) -> Self {
        Self { shape: axes.map(|axis| self.shape[axis]), strides: axes.map(|axis| self.strides[axis]), ..*self }
    }

    /// Whether the last axis is contiguous, and rows are aligned and whole multiples of `bytes`.
    pub fn has_aligned_rows(&self, bytes: usize) -> bool {
        let start = self.address.resolve(Default::default()) as i64;
        let row_bytes = (self.shape[3] * self.dtype.bytes()) as i64;
        self.strides[3] == self.dtype.bytes() as i64
            && [start, row_bytes].iter().chain(&self.strides[..3]).all(|offset| offset % bytes as i64 == 0)
    }

    /// Whether TMA can address it in place.
    pub fn is_tma_compatible(&self) -> bool {
        self.has_aligned_rows(ALIGNMENT) && self.strides.iter().all(|stride| (0..1 << 40).contains(stride))
    }

    /// The TMA descriptor of a TMA-compatible (batch, token, head, dim), with a box of `rows` tokens by one panel.
    pub fn tensor_map(&self, rows: usize) -> TensorMap {
        let [batch, tokens, heads, dim] = self.shape.map(|extent| extent as u64);
        let stride = |axis: usize| if self.shape[axis] == 1 { ALIGNMENT as u64 } else { self.strides[axis] as u64 };
        TensorMap {
            address: self.address,
            element: match self.dtype {
                DType::F8E4M3 => MapElement::U8,
                DType::F16 => MapElement::F16,
                _ => MapElement::Bf16,
            },
            rank: 4,
            extents: [dim, tokens, heads, batch, 1],
            strides: [1, 2, 0, 0].map(stride),
            box_extents: [(TileShape::ROW_BYTES / self.dtype.bytes()) as u32, rows as u32, 1, 1, 1],
            swizzle: Swizzle::Bytes128,
        }
    }

    /// The same for attention, where a ragged descriptor ends at each sequence's end: see [`TmaArguments`].
    pub fn map(&self, rows: usize, is_ragged: bool) -> Result<TmaArguments> {
        let map = self.tensor_map(rows);
        if !is_ragged {
            return Ok(TmaArguments { map, steps: [0; 2] });
        }
        let ([_, tokens, _, batch, _], token_stride) = (map.extents, map.strides[0]);
        let strides = [self.strides[0] as u64, token_stride];
        let unit = greatest_common_divisor(strides).max(ALIGNMENT as u64);
        let steps = strides.map(|stride| stride / unit);
        let last_end = (batch - 1) * steps[0] + tokens * steps[1];
        ensure!(
            last_end < i32::MAX as u64,
            Unsupported,
            "expected a batch stride that is a multiple of the token stride, as in a contiguous copy, for key_range on a \
             tensor as large as {:?}, got {strides:?} bytes",
            self.shape
        );
        Ok(TmaArguments { map: ragged(map, unit, last_end), steps: steps.map(|step| step as i32) })
    }

    pub fn extents(&self) -> [i32; 4] {
        self.shape.map(|extent| extent as i32)
    }

    pub fn arguments(&self) -> TensorArguments {
        TensorArguments { address: self.address, strides: self.strides }
    }

    /// Of a TMA-compatible (batch, token, head, dim).
    pub fn token_arguments(&self) -> TokenArguments {
        TokenArguments {
            address: self.address,
            strides: [0, 1, 2].map(|axis| self.strides[axis]),
            dim: self.shape[3] as i32,
        }
    }

    /// Of a (sequence, head).
    pub fn head_arguments(&self) -> HeadTensorArguments {
        HeadTensorArguments { address: self.address, strides: [self.strides[0], self.strides[1]] }
    }

    pub fn score_arguments(&self) -> ScoreTensorArguments {
        ScoreTensorArguments { address: self.address, strides: self.strides }
    }
}
