//! The grouped GEMM: one axis is cut into groups, whose ends lie on the device.

use std::ops::Range;

use super::{Captured, Gemm, Problem, Sizes};
use crate::check::{ensure_dtype, ensure_like, ensure_shape};
use crate::quantized::{Block, Operand};
use crate::{DType, Result, View, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GroupedAxis {
    /// M. All groups share `a` and the output, and each has a `b` of its own.
    Rows,
    /// K, as in a weight's gradient. All groups share `a` and `b`, and each has an output of its own.
    Depth,
}

/// An operand whose place along the grouped axis goes through an index.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    /// 0 for `a`, and 1 for `b`.
    pub operand: usize,
    /// With the operand's four axes.
    pub source: View,
    /// Dense int32, each within the source.
    pub indices: View,
}

#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub axis: GroupedAxis,
    /// (groups), of int32: where each one ends.
    pub offsets: View,
    /// Whether the offsets are a user's. Then they are checked, and rows beyond the last one are cleared.
    pub is_checked: bool,
    pub gather: Option<Gather>,
}

impl Groups {
    /// Of the grouped axis.
    pub fn extent(&self, sizes: &Sizes) -> usize {
        if self.axis == GroupedAxis::Rows { sizes.rows } else { sizes.depth }
    }

    /// Each group's part of an axis of `extent`, from the values of the offsets.
    pub fn ranges(offsets: &[i32], extent: usize) -> Result<Vec<Range<usize>>> {
        let mut start = 0;
        let range = |(index, &end): (usize, &i32)| {
            let is_valid = usize::try_from(end).is_ok_and(|end| (start..=extent).contains(&end));
            ensure!(is_valid, Value, "expected offsets[{index}] from {start} to {extent}, got {end}");
            Ok(std::mem::replace(&mut start, end as usize)..end as usize)
        };
        offsets.iter().enumerate().map(range).collect()
    }
}

/// A checked grouped GEMM, without a place for its result.
#[derive(Clone, Copy, Debug)]
pub struct GroupedProblem {
    /// A batch of (1, groups) whose matrices span all of the grouped axis.
    pub whole: Problem,
    pub groups: Groups,
}

impl GroupedProblem {
    /// (rows, k) by (groups, k, n) gives (rows, n). (m, rows) by (rows, n) gives (groups, m, n).
    pub fn new(a: impl Into<Operand>, b: impl Into<Operand>, offsets: &View) -> Result<Self> {
        let (left, right) = (a.into(), b.into());
        let (a, b) = (&left.data, &right.data);
        ensure!(a.shape().len() == 2, Value, "expected a of shape (rows, k), got {:?}", a.shape());
        ensure_dtype("offsets", offsets, DType::I32)?;
        let (axis, b) = match (b.shape(), offsets.shape()) {
            (&[groups, _, _], _) => ensure_shape("offsets", offsets, &[groups]).map(|()| (GroupedAxis::Rows, *b))?,
            (&[rows, columns], &[groups]) => {
                let strides = [0, b.strides()[0], b.strides()[1]];
                (GroupedAxis::Depth, View::new("b", b.address, b.dtype, &[groups, rows, columns], &strides)?)
            }
            (&[_, _], shape) => return Err(value_error(format!("expected offsets of shape (groups), got {shape:?}"))),
            (shape, _) => return Err(value_error(format!("expected b of shape (groups, k, n), got {shape:?}"))),
        };
        let groups = Groups { axis, offsets: *offsets, is_checked: true, gather: None };
        // A group may start anywhere, and so inside a block of scales.
        let is_plain = left.scale.or(right.scale).is_none();
        ensure!(
            axis == GroupedAxis::Rows || is_plain,
            Unsupported,
            "expected b of (groups, k, n) with FP8, got a matrix"
        );
        let has_row_blocks = left.scale.is_some_and(|scale| scale.blocks[0] == Block::Of128);
        ensure!(!has_row_blocks, Unsupported, "expected a to have scales for each row or for all, got blocks of 128");
        Ok(Self { whole: Problem::matmul(left, Operand { data: b, ..right })?, groups })
    }

    /// With offsets that a kernel of ours has made. `gathered` names an operand that is a source, and its indices.
    pub fn trusted(mut operands: [Operand; 2], offsets: &View, gathered: Option<(usize, View)>) -> Result<Self> {
        let is_depth = operands[1].data.shape().len() == 2;
        let resized = |view: &View, operand: usize, extent: usize| {
            let mut shape = view.shape().to_vec();
            shape[view.shape().len() - 2 + usize::from(is_depth && operand == 0)] = extent;
            View::new("a gathered operand", view.address, view.dtype, &shape, view.strides())
        };
        let sources = operands.map(|operand| operand.data);
        if let Some((operand, indices)) = gathered {
            operands[operand].data = resized(&sources[operand], operand, indices.elements())?;
        }
        let Self { whole, groups } = Self::new(operands[0], operands[1], offsets)?;
        let gather = |(operand, indices): (usize, View)| -> Result<_> {
            let extent = sources[operand].shape()[usize::from(is_depth && operand == 0)];
            Ok(Gather { operand, source: resized(&[whole.a, whole.b][operand], operand, extent)?, indices })
        };
        Ok(Self { whole, groups: Groups { is_checked: false, gather: gathered.map(gather).transpose()?, ..groups } })
    }

    /// With a `bias` of (groups, n).
    pub fn with_bias(self, bias: Option<&View>) -> Result<Self> {
        let bias = bias.map(|bias| bias.rearranged([Some(0), None, Some(1)]));
        Ok(Self { whole: self.whole.capturing(Captured::Bias, bias.as_ref())?, ..self })
    }

    /// Contiguous and at address 0.
    pub fn output_layout(&self) -> Result<View> {
        let Sizes { batch, rows, columns, .. } = self.whole.sizes;
        let shape = [batch[1], rows, columns];
        View::contiguous("out", 0, self.whole.out_dtype, &shape[usize::from(self.groups.axis == GroupedAxis::Rows)..])
    }

    pub fn with_results(&self, out: &View, second: Option<&View>) -> Result<Gemm> {
        let (Problem { dtype, mut sizes, mut a, mut b, mut scales, epilogue, .. }, mut groups) =
            (self.whole, Some(self.groups));
        ensure_like("out", out, &self.output_layout()?)?;
        if self.groups.is_checked {
            let inputs = [("a", &a), ("b", &b), ("offsets", &self.groups.offsets)];
            out.footprint().ensure_writable_beside(inputs.map(|(name, view)| (name, view.footprint())))?;
        }
        // With no terms the result is zero, whatever the groups are.
        if sizes.depth == 0 || sizes.matrices() == 0 {
            let count = if self.groups.axis == GroupedAxis::Rows { 1 } else { sizes.batch[1] };
            let empty = |rows, columns| View::new("an operand", 0, dtype, &[1, count, rows, columns], &[0; 4]);
            (sizes, groups) = (Sizes { batch: [1, count], depth: 0, ..sizes }, None);
            (a, b, scales) = (empty(sizes.rows, 0)?, empty(0, sizes.columns)?, [None; 2]);
        }
        let shape = [1, sizes.batch[1], sizes.rows, sizes.columns];
        let spread =
            |view: &View| View::new("out", view.address, view.dtype, &shape, view.broadcastable::<4>().strides());
        let (out, second) = (spread(out)?, second.map(spread).transpose()?);
        Ok(Gemm { dtype, sizes, a, b, scales, epilogue, out, second, groups })
    }
}

fn value_error(message: String) -> crate::Error {
    crate::Error::new(crate::ErrorKind::Value, message)
}
