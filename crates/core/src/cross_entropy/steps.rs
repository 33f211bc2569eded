//! The steps of a [`Problem`], which any path runs in order.
//!
//! For each chunk of rows [`Rows`] makes the logits, takes their losses and overwrites them with their gradient,
//! and two GEMMs make the chunk's rows of dx and add its share to the weight's gradient. So nothing is computed
//! twice, as long as the loss's own gradient is known up to a factor.

use super::{Options, Problem, Reduction};
use crate::check::{ensure_dtype, ensure_like, ensure_shape};
use crate::matmul::{self, Captured, Gemm};
use crate::{DType, Result, View, ensure};

/// The gradient of f16 logits is at most 1. It is stored times this, so that small probabilities don't underflow.
const F16_GAIN: f32 = 16384.0;
/// The parts of the workspace, and the rows of the logits, start on cache lines.
const LINE_BYTES: usize = 128;

/// A chunk's logits, their losses and their gradient.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// Makes the logits. Without a `gain` nobody reads them, so a path may reduce them in its epilogue instead.
    pub gemm: Gemm,
    /// (rows, classes). Its rows are dense, start at multiples of 16 bytes, and own the memory up to the next one.
    pub logits: View,
    /// (rows), of int64. A target that is neither a class nor ignored gives NaN, or an error on a CPU.
    pub target: View,
    pub options: Options,
    /// (rows), of f32.
    pub losses: View,
    /// If given, the logits are overwritten with their gradient, times this.
    pub gain: Option<f32>,
    /// (rows), of f32: a further factor of each row's gradient.
    pub weights: Option<View>,
}

/// `out = factor · Σ losses`, or just `factor` without them. With `divides`, over the count of rows that are not ignored.
/// If that is 0, a sum gives NaN and a plain factor 0.
#[derive(Clone, Copy, Debug)]
pub struct Reduce {
    /// (rows), of int64.
    pub target: View,
    pub ignore_index: i64,
    /// (rows), of f32.
    pub losses: Option<View>,
    pub factor: f32,
    pub divides: bool,
    /// One float.
    pub out: View,
}

#[derive(Clone, Debug)]
pub enum Step {
    Gemm(Box<Gemm>),
    Rows(Box<Rows>),
    Reduce(Box<Reduce>),
}

/// What the steps write.
#[derive(Clone, Copy, Debug)]
pub struct Outputs {
    pub loss: View,
    /// Those of [`Problem::sum_layouts`] that are wanted.
    pub sums: [Option<View>; 3],
    /// Of [`Problem::workspace_layout`].
    pub workspace: View,
}

/// The parts of the workspace.
struct Workspace {
    logits: View,
    losses: View,
    /// One f32, and a 1 in the type of `x`.
    factor: View,
    one: View,
    bytes: usize,
}

/// One element, so many times.
fn repeated(view: &View, count: usize) -> Result<View> {
    View::new("a factor", view.address, view.dtype, &[count], &[0])
}

impl Problem {
    fn workspace(&self, address: u64) -> Result<Workspace> {
        let (dtype, mut bytes) = (self.x.dtype, 0);
        let start = address.next_multiple_of(LINE_BYTES as u64);
        let mut take = |dtype: DType, shape: &[usize], strides: &[isize]| {
            let view = View::new("the workspace", start + bytes as u64, dtype, shape, strides)?;
            bytes += shape.first().map_or(1, |&rows| rows * strides[0] as usize) * dtype.bytes();
            bytes = bytes.next_multiple_of(LINE_BYTES);
            Ok::<_, crate::Error>(view)
        };
        let pitch = self.classes().next_multiple_of(LINE_BYTES / dtype.bytes()) as isize;
        let logits = take(dtype, &[self.chunk_rows.min(self.rows()), self.classes()], &[pitch, 1])?;
        let (losses, factor, one) =
            (take(DType::F32, &[self.rows()], &[1])?, take(DType::F32, &[], &[])?, take(dtype, &[], &[])?);
        Ok(Workspace { logits, losses, factor, one, bytes: bytes + LINE_BYTES })
    }

    pub fn workspace_layout(&self) -> Result<View> {
        View::contiguous("the workspace", 0, DType::F32, &[self.workspace(0)?.bytes / DType::F32.bytes()])
    }

    /// Without `grad` the sums are the gradients of the loss itself. [`Reduction::None`] needs it for them: (rows) of f32.
    pub fn steps(&self, outputs: &Outputs, grad: Option<&View>) -> Result<Vec<Step>> {
        let (&Self { x, target, options, .. }, wants_sums) = (self, outputs.sums.iter().any(Option::is_some));
        self.check(outputs, grad)?;
        let (workspace, mut steps) = (self.workspace(outputs.workspace.address)?, Vec::new());
        let reduce = |losses, factor, divides, out| {
            Step::Reduce(Box::new(Reduce { target, ignore_index: options.ignore_index, losses, factor, divides, out }))
        };
        let (is_mean, is_reduced) = (options.reduction == Reduction::Mean, options.reduction != Reduction::None);
        let losses = if is_reduced { workspace.losses } else { outputs.loss };
        // The mean's factor joins the logits' gradient, or in f16 the GEMMs' f32 results.
        let (gain, weights, scale) = match grad {
            Some(grad) => (1.0, Some(*grad), None),
            None if x.dtype == DType::F16 => (F16_GAIN, None, Some(workspace.factor)),
            None => (1.0, is_mean.then(|| repeated(&workspace.factor, self.rows())).transpose()?, None),
        };
        if wants_sums && grad.is_none() && (scale.is_some() || is_mean) {
            steps.push(reduce(None, gain.recip(), is_mean, workspace.factor));
        }
        steps.extend(outputs.sums[2].map(|_| reduce(None, 1.0, false, workspace.one)));
        for start in (0..self.rows().max(1)).step_by(self.chunk_rows) {
            let rows = start..self.rows().min(start + self.chunk_rows);
            let chunk = |view: View| view.slice(0, rows.clone());
            let (x, logits) = (chunk(x)?, workspace.logits.slice(0, 0..rows.len())?);
            let problem = matmul::Problem::linear(&x, &self.weight, self.bias.as_ref(), None)?;
            steps.push(Step::Rows(Box::new(Rows {
                gemm: Gemm::new(&problem, &logits)?,
                logits,
                target: chunk(target)?,
                options,
                losses: chunk(losses)?,
                gain: wants_sums.then_some(gain),
                weights: weights.filter(|_| wants_sums).map(chunk).transpose()?,
            })));
            let [dx, dweight, dbias] = outputs.sums;
            let products = [
                (logits, self.weight, dx.map(chunk).transpose()?, false),
                (logits.transposed(), x, dweight, start > 0),
                (repeated(&workspace.one, rows.len())?, logits, dbias, start > 0),
            ];
            for (a, b, out, adds) in products {
                let Some(out) = out else { continue };
                let mut problem = matmul::Problem::matmul(&a, &b)?.capturing(Captured::Scale, scale.as_ref())?;
                problem = problem.capturing(Captured::Residual, adds.then_some(&out))?;
                problem.out_dtype = out.dtype;
                steps.push(Step::Gemm(Box::new(Gemm::new(&problem, &out)?)));
            }
        }
        steps.extend(is_reduced.then(|| reduce(Some(losses), 1.0, is_mean, outputs.loss)));
        Ok(steps)
    }

    fn check(&self, outputs: &Outputs, grad: Option<&View>) -> Result<()> {
        ensure_like("out", &outputs.loss, &self.loss_layout()?)?;
        ensure_like("the workspace", &outputs.workspace, &self.workspace_layout()?)?;
        let (reduction, wants_sums) = (self.options.reduction, outputs.sums.iter().any(Option::is_some));
        ensure!(
            !wants_sums || grad.is_some() == (reduction == Reduction::None),
            Value,
            "expected a gradient for each row with the reduction none and only then, got the reduction {reduction}"
        );
        grad.map_or(Ok(()), |grad| {
            ensure_dtype("grad", grad, DType::F32).and(ensure_shape("grad", grad, &[self.rows()]))
        })
    }
}
