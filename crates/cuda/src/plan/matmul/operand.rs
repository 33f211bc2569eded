//! A GEMM's operands as the kernels can load them: in place, or from padded copies.

use undivided_core::{DType, Result};
use undivided_ptx::launch::TensorMap;
use undivided_ptx::warp;

use crate::kernels::Variant;
use crate::kernels::helpers::LINE_BYTES;
use crate::kernels::helpers::realign;
use crate::kernels::matmul::Layout;
use crate::kernels::matmul::mma::MatrixArguments;
use crate::plan::builder::PlanBuilder;
use crate::plan::quantized::{dequantize, has_runs};
use crate::plan::tensor::{ALIGNMENT, Tensor, ragged};

/// Shorter rows would leave most of `realign`'s lanes idle.
const LONG_ROW_BYTES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub layout: Layout,
    /// (batch, batch, rows, columns), in that layout.
    pub stored: Tensor,
    pub needs_copy: bool,
    /// What the kernel loads. A copy widens FP8 to it.
    dtype: DType,
}

/// Gives a single column the stride of a contiguous one.
pub fn with_column_stride(mut tensor: Tensor) -> Tensor {
    if tensor.shape[3] == 1 {
        tensor.strides[3] = tensor.dtype.bytes() as i64;
    }
    tensor
}

/// For alignment checks that ignore the length of rows.
fn starts_only(tensor: &Tensor) -> Tensor {
    Tensor { shape: [0; 4], ..*tensor }
}

/// The tensor map of a (batch, batch, rows, columns), with a box of `rows` × one panel.
pub fn map(tensor: &Tensor, rows: usize) -> TensorMap {
    tensor.permuted([0, 2, 1, 3]).tensor_map(rows)
}

/// The same if the rows do not end with a group's, and otherwise [ragged](crate::kernels::matmul::groups::box_at).
pub fn map_ending(tensor: &Tensor, rows: usize, with_group: bool) -> TensorMap {
    let plain = map(tensor, rows);
    if with_group { ragged(plain, plain.strides[0], plain.extents[1]) } else { plain }
}

impl Operand {
    /// `tensor` is (batch, batch, M or N, K). With `tma`, rows may have any length.
    pub fn new(tensor: &Tensor, dtype: DType, tma: bool, required: Option<Layout>) -> Self {
        let lying = |layout: Layout| {
            let [rows, columns] = layout.place(2, 3);
            let stored = with_column_stride(tensor.permuted([0, 1, rows, columns]));
            let fits = if tma { starts_only(&stored).is_tma_compatible() } else { stored.has_aligned_rows(ALIGNMENT) };
            Self { layout, stored, needs_copy: !fits || dtype != stored.dtype, dtype }
        };
        // A copy reads fastest along the shortest stride, and pads least if its rows have more than one element.
        let cost = |operand: &Self| {
            let Tensor { shape, strides, .. } = operand.stored;
            (operand.needs_copy, shape[3] == 1, strides[3] == 0, strides[3].abs())
        };
        required.map_or_else(|| std::cmp::min_by_key(lying(Layout::KMajor), lying(Layout::MnMajor), cost), lying)
    }

    /// Without its broadcast axes.
    fn collapsed(&self) -> Tensor {
        let Tensor { shape, strides, .. } = self.stored;
        let extent = |axis: usize| if axis < 3 && strides[axis] == 0 { 1 } else { shape[axis] };
        Tensor { shape: [0, 1, 2, 3].map(extent), ..self.stored }
    }

    /// Not counting broadcast axes.
    pub fn bytes(&self) -> f64 {
        self.collapsed().shape.iter().fold(self.dtype.bytes() as f64, |bytes, &extent| bytes * extent as f64)
    }

    /// The row pitch of a copy. Rows that start on a cache line load fastest, but short ones would grow too much.
    fn padded_row_bytes(&self) -> usize {
        let bytes = self.stored.shape[3] * self.dtype.bytes();
        bytes.next_multiple_of(if bytes >= 8 * LINE_BYTES { LINE_BYTES } else { ALIGNMENT })
    }

    /// Whether every row that the kernels load starts on a cache line.
    pub fn starts_on_lines(&self) -> bool {
        match self.needs_copy {
            true => self.padded_row_bytes().is_multiple_of(LINE_BYTES),
            false => starts_only(&self.stored).has_aligned_rows(LINE_BYTES),
        }
    }

    /// The operand itself, or its padded copy.
    pub fn copy_in(&self, builder: &mut PlanBuilder) -> Result<Tensor> {
        if !self.needs_copy {
            return Ok(self.stored);
        }
        let (source, bytes) = (self.collapsed(), self.dtype.bytes());
        let [outer, inner, rows, columns] = source.shape;
        let padded = self.padded_row_bytes() / bytes;
        let copy = builder.scratch_tensor(self.dtype, [outer, inner, rows, padded]);
        let widens = self.dtype != source.dtype;
        if widens && has_runs(&source) {
            dequantize(builder, &source, None, &copy)?;
        } else if widens || columns * bytes < LONG_ROW_BYTES {
            builder.copy(&source, &copy)?;
        } else {
            let arguments = realign::Arguments {
                source: source.arguments(),
                target: copy.arguments(),
                extents: copy.extents(),
                source_columns: columns as i32,
            };
            let tasks = [outer, inner, rows, (padded * bytes).div_ceil(realign::TASK_BYTES)];
            let kernel = Variant::Realign(realign::Config { bytes }, builder.target);
            builder.launch_tasks(kernel, &tasks, warp::LANES, &arguments)?;
        }
        Ok(Tensor { shape: self.stored.shape, ..copy })
    }
}

pub fn matrix_arguments(tensor: &Tensor) -> MatrixArguments {
    let ([.., rows, columns], [outer, inner, row, _]) = (tensor.extents(), tensor.strides);
    MatrixArguments { address: tensor.address, strides: [outer, inner, row], rows, columns }
}
