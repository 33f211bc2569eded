//! A linear layer and its cross-entropy loss as one problem, which runs as [steps](Step) on chunks of rows.

mod steps;

use std::fmt;
use std::str::FromStr;

pub use self::steps::{Outputs, Reduce, Rows, Step};
use crate::check::{ensure_dtype, ensure_shape};
use crate::{DType, Error, ErrorKind, Result, View, ensure, matmul};

/// Logits of up to this size are not worth cutting.
const SMALL_CHUNK_BYTES: usize = 32 << 20;
/// A chunk of more rows makes no GEMM faster.
const LARGE_CHUNK_ROWS: usize = 4096;
/// The chunks that the rows are cut into, where neither limit applies. Up to this many add their shares of a bf16
/// weight's gradient in bf16: an f32 sum would take as much memory as the chunks save.
const CHUNKS: usize = 4;
/// A GEMM tile's M.
const ROW_MULTIPLE: usize = 128;

/// How the rows' losses become the result. It parses from, and prints as, `mean`, `sum` and `none`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Over the rows that are not ignored. It is NaN if there are none.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// A loss for each row, which is 0 where that is ignored.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    pub ignore_index: i64,
    pub reduction: Reduction,
    pub label_smoothing: f64,
    /// The logits become `softcap · tanh(logits / softcap)`.
    pub softcap: Option<f64>,
}

impl Default for Options {
    fn default() -> Self {
        Self { ignore_index: -100, reduction: Reduction::Mean, label_smoothing: 0.0, softcap: None }
    }
}

/// The cross-entropy of `x · weightᵀ + bias` with `target`.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// (rows, in).
    pub x: View,
    /// (classes, in).
    pub weight: View,
    /// (classes).
    pub bias: Option<View>,
    /// (rows), of int64.
    pub target: View,
    pub options: Options,
    /// The rows whose logits are in memory together.
    pub chunk_rows: usize,
    /// Whether the chunks add their shares of the weight's gradient in f32, and not in bf16. It may always be set.
    pub sums_in_f32: bool,
}

impl Problem {
    pub fn new(x: &View, weight: &View, bias: Option<&View>, target: &View, options: Options) -> Result<Self> {
        ensure!(x.shape().len() == 2, Value, "expected x of shape (rows, in), got {:?}", x.shape());
        let is_matrix = matches!(weight.shape(), &[classes, _] if classes > 0);
        ensure!(is_matrix, Value, "expected weight of shape (classes, in) with a class, got {:?}", weight.shape());
        let matmul::Sizes { rows, depth, columns, .. } = matmul::Problem::linear(x, weight, bias, None)?.sizes;
        bias.map_or(Ok(()), |bias| ensure_shape("bias", bias, &[columns]))?;
        ensure_dtype("target", target, DType::I64)?;
        ensure_shape("target", target, &[rows])?;
        let Options { label_smoothing, softcap, .. } = options;
        let is_share = (0.0..=1.0).contains(&label_smoothing);
        ensure!(is_share, Value, "expected label_smoothing from 0 to 1, got {label_smoothing}");
        if let Some(softcap) = softcap {
            let is_usable = softcap > 0.0 && (softcap as f32).is_normal() && (softcap.recip() as f32).is_normal();
            ensure!(is_usable, Value, "expected a positive softcap within float32's range, got {softcap}");
        }
        // Logits of half the weight's size add little to its gradient's memory, and fewer rows would wait for DRAM.
        let fewest = (SMALL_CHUNK_BYTES / (columns * x.dtype.bytes())).max(depth / 2).max(1);
        let chunk_rows = rows.div_ceil(CHUNKS).min(LARGE_CHUNK_ROWS).max(fewest).next_multiple_of(ROW_MULTIPLE);
        let sums_in_f32 = x.dtype != DType::Bf16 || rows > CHUNKS * LARGE_CHUNK_ROWS;
        Ok(Self { sums_in_f32, x: *x, weight: *weight, bias: bias.copied(), target: *target, options, chunk_rows })
    }

    pub fn rows(&self) -> usize {
        self.x.shape()[0]
    }

    pub fn classes(&self) -> usize {
        self.weight.shape()[0]
    }

    /// Like all layouts here, contiguous and at address 0.
    pub fn loss_layout(&self) -> Result<View> {
        let shape: &[usize] = if self.options.reduction == Reduction::None { &[self.rows()] } else { &[] };
        View::contiguous("the loss", 0, DType::F32, shape)
    }

    /// Of the sums that become the gradients of `x`, `weight` and `bias` once they are scaled and rounded.
    pub fn sum_layouts(&self) -> Result<[View; 3]> {
        let weight_dtype = if self.sums_in_f32 { DType::F32 } else { DType::Bf16 };
        Ok([
            View::contiguous("dx", 0, DType::F32, self.x.shape())?,
            View::contiguous("dweight", 0, weight_dtype, self.weight.shape())?,
            View::contiguous("dbias", 0, DType::F32, &[self.classes()])?,
        ])
    }
}

impl Reduction {
    const NAMES: [(Self, &str); 3] = [(Self::Mean, "mean"), (Self::Sum, "sum"), (Self::None, "none")];
}

impl fmt::Display for Reduction {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Reduction {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::NAMES.into_iter().find(|(_, name)| *name == text).map(|(reduction, _)| reduction);
        known.ok_or_else(|| {
            Error::new(ErrorKind::Value, format!("expected reduction to be one of mean, sum, none, got {text:?}"))
        })
    }
}
