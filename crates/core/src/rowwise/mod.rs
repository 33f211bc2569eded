//! Softmax, add and their gradients as one kind of problem: rows that don't depend on each other.
//!
//! Whatever the caller's axes were, a [`Pass`] has three that number the rows and a last one that runs along them.

mod axes;

use axes::Axes;
use undivided_expr::Program;

use crate::check::{ensure_float, ensure_like, ensure_same_dtype};
use crate::matmul::Activation;
use crate::{DType, Error, Result, View, ensure};

/// How a softmax goes through a row. Both take rows of any length, and meet the same accuracy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// One thread of the CPU, or one block of the GPU, takes a whole row.
    Row,
    /// Online softmax: a row is cut into parts, whose maxima and sums are merged. Threads or blocks can
    /// then share it.
    Online,
}

/// The options of a softmax, not yet checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Softmax {
    /// The axis; a negative one counts from the end.
    pub dim: i64,
    pub log: bool,
    /// `None` picks the faster.
    pub algorithm: Option<Algorithm>,
}

/// What a pass does with a row of each of its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Softmax,
    LogSoftmax,
    /// From `grad` and `out`: `out · (grad − Σ grad · out)`.
    SoftmaxGradient,
    /// From `grad` and `out`: `grad − exp(out) · Σ grad`.
    LogSoftmaxGradient,
    Add,
    /// One number for each row: the gradient of an operand of `add` that was broadcast.
    Sum,
    Activate(Activation),
    /// From `grad` and the activation's argument: `grad` times the derivative there.
    ActivationGradient(Activation),
}

impl Operation {
    /// How many inputs it reads.
    pub const fn inputs(self) -> usize {
        if matches!(self, Self::Softmax | Self::LogSoftmax | Self::Sum | Self::Activate(_)) { 1 } else { 2 }
    }

    /// Whether a result depends on nothing else in its row.
    pub const fn is_elementwise(self) -> bool {
        matches!(self, Self::Add | Self::Activate(_) | Self::ActivationGradient(_))
    }

    /// Whether it needs a row's maximum.
    pub const fn is_softmax(self) -> bool {
        matches!(self, Self::Softmax | Self::LogSoftmax)
    }

    /// For an activation or its gradient, the function of the inputs.
    pub fn program(self) -> Option<Program> {
        match self {
            Self::Activate(activation) => Some(activation.program()),
            Self::ActivationGradient(activation) => Some(activation.gradient_program()),
            _ => None,
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Softmax => "softmax",
            Self::LogSoftmax => "log_softmax",
            Self::SoftmaxGradient => "softmax_gradient",
            Self::LogSoftmaxGradient => "log_softmax_gradient",
            Self::Add => "add",
            Self::Sum => "sum",
            Self::Activate(activation) => activation.name(),
            Self::ActivationGradient(_) => "activation_gradient",
        }
    }
}

/// A checked problem with its output, which it writes wholly.
///
/// The views have four axes and one shape, except that a sum's output has one column. Of the axes that number the
/// rows, those that can be are merged, and the last has the smallest stride.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub operation: Operation,
    pub algorithm: Option<Algorithm>,
    /// An operation with one input has it twice.
    pub inputs: [View; 2],
    pub out: View,
}

/// With fewer adjacent rows than this, most lanes that ran across them would idle.
const FEWEST_ACROSS: usize = 8;

impl Pass {
    pub fn softmax(options: Softmax, x: &View, out: &View) -> Result<Self> {
        ensure_like("out", out, &softmax_layout("x", x)?)?;
        Self::along_dim(if options.log { Operation::LogSoftmax } else { Operation::Softmax }, options, [x, x, out])
    }

    /// `out` is the forward pass's, and `grad` its gradient.
    pub fn softmax_gradient(options: Softmax, grad: &View, out: &View, dx: &View) -> Result<Self> {
        let layout = softmax_layout("out", out)?;
        ensure_like("grad", grad, &layout)?;
        ensure_like("dx", dx, &layout)?;
        let operation = if options.log { Operation::LogSoftmaxGradient } else { Operation::SoftmaxGradient };
        Self::along_dim(operation, options, [grad, out, dx])
    }

    fn along_dim(operation: Operation, options: Softmax, views: [&View; 3]) -> Result<Self> {
        let (shape, dim) = (views[0].shape(), options.dim);
        // As in torch, a tensor without axes is a row of one.
        let rank = shape.len().max(1) as i64;
        let (lowest, highest) = (-rank, rank - 1);
        ensure!(
            (lowest..=highest).contains(&dim),
            Value,
            "expected dim from {lowest} to {highest} for shape {shape:?}, got {dim}"
        );
        let is_along = |axis| axis == dim.rem_euclid(rank) as usize;
        let [rows, along] = Axes::of(shape, views).parted(is_along);
        Ok(Self { algorithm: options.algorithm, ..Self::new(operation, rows.merged(2), along, views)? })
    }

    pub fn add(x: &View, y: &View, out: &View) -> Result<Self> {
        ensure_like("out", out, &add_layout(x, y)?)?;
        Self::elementwise(Operation::Add, [x, y, out])
    }

    /// The activation of `x`, or with `grad` the gradient of `x`. Training a `linear` needs both.
    pub fn activate(activation: Activation, x: &View, grad: Option<&View>, out: &View) -> Result<Self> {
        let layout = softmax_layout("x", x)?;
        ensure_like("out", out, &layout)?;
        let Some(grad) = grad else { return Self::elementwise(Operation::Activate(activation), [x, x, out]) };
        ensure_like("grad", grad, &layout)?;
        Self::elementwise(Operation::ActivationGradient(activation), [grad, x, out])
    }

    fn elementwise(operation: Operation, views: [&View; 3]) -> Result<Self> {
        let (rows, along) = Axes::of(views[2].shape(), views).merged(2).split_last();
        Self::new(operation, rows, along, views)
    }

    /// The passes that sum `grad` over the axes along which a tensor of `shape` was broadcast to it. Axes that don't
    /// merge take a pass each, with f32 between them. `allocate` places each pass's output; the last is the result.
    /// If nothing was broadcast there is no pass: the gradient is `grad` itself.
    pub fn sums<E: From<Error>>(
        grad: &View,
        shape: &[usize],
        mut allocate: impl FnMut(&View) -> Result<View, E>,
    ) -> Result<Vec<Self>, E> {
        ensure_summable(grad, shape)?;
        let given = grad.shape();
        let wanted = |axis: usize| (axis + shape.len()).checked_sub(given.len()).map_or(1, |own| shape[own]);
        let (mut passes, mut source) = (Vec::new(), *grad);
        loop {
            let is_summed = |axis: usize| source.shape()[axis] != wanted(axis);
            let [_, summed] = Axes::of(source.shape(), [&source; 3]).parted(is_summed);
            let (later, now) = summed.merged(0).split_longest();
            if now.is_empty() {
                return Ok(passes);
            }
            let left: Vec<_> = (0..given.len()).map(|at| if now.holds(at) { 1 } else { source.shape()[at] }).collect();
            let (dtype, left) = if later.is_empty() { (grad.dtype, shape) } else { (DType::F32, &left[..]) };
            let out = allocate(&View::contiguous("the sum", 0, dtype, left)?)?;
            let [rows, _] = Axes::of(source.shape(), [&source, &source, &out]).parted(|axis| now.holds(axis));
            passes.push(Self::new(Operation::Sum, rows.merged(0), now.clone(), [&source, &source, &out])?);
            if later.is_empty() {
                return Ok(passes);
            }
            source = out;
        }
    }

    fn new(operation: Operation, rows: Axes, along: Axes, views: [&View; 3]) -> Result<Self> {
        let to_out = if operation == Operation::Sum { Axes::default() } else { along.clone() };
        let inputs = [rows.view(&along, 0, views[0])?, rows.view(&along, 1, views[1])?];
        Ok(Self { operation, algorithm: None, inputs, out: rows.view(&to_out, 2, views[2])? })
    }

    /// The inputs that the operation reads.
    pub fn read(&self) -> &[View] {
        &self.inputs[..self.operation.inputs()]
    }

    pub fn rows(&self) -> usize {
        self.out.shape()[..3].iter().product()
    }

    pub fn columns(&self) -> usize {
        self.inputs[0].shape()[3]
    }

    /// The indices of a row on the first three axes.
    pub fn row_index(&self, row: usize) -> [usize; 3] {
        self.out.row_index(row)
    }

    /// Whether an element's neighbours in memory are in the next rows, as in a softmax over the first of two axes.
    pub fn lies_across(&self) -> bool {
        let leader = if self.operation == Operation::Sum { &self.inputs[0] } else { &self.out };
        let [across, along] = [2, 3].map(|axis| leader.strides()[axis].unsigned_abs());
        leader.shape()[2] >= FEWEST_ACROSS && (across < along || self.columns() == 1)
    }
}

/// For a softmax or an activation of `like`, or their gradients: dense, in its stride order, at address 0.
pub fn softmax_layout(name: &str, like: &View) -> Result<View> {
    ensure_float(name, like)?;
    Ok(dense_like(like))
}

/// For `x + y`: dense, at address 0, in the stride order of the first operand that has the result's shape.
pub fn add_layout(x: &View, y: &View) -> Result<View> {
    ensure_float("x", x)?;
    ensure_same_dtype("y", y, "x", x.dtype)?;
    let shape = broadcast(x.shape(), y.shape());
    ensure!(shape.is_some(), Value, "expected x and y to broadcast, got shapes {:?} and {:?}", x.shape(), y.shape());
    let shape = shape.unwrap_or_default();
    let model = [x, y].into_iter().find(|operand| operand.shape() == shape);
    model.map_or_else(|| View::contiguous("x + y", 0, x.dtype, &shape), |model| Ok(dense_like(model)))
}

fn dense_like(view: &View) -> View {
    view.dense_like(view.shape().last().copied().unwrap_or(1))
}

fn broadcast(first: &[usize], second: &[usize]) -> Option<Vec<usize>> {
    let extent = |shape: &[usize], from_end: usize| shape.len().checked_sub(from_end).map_or(1, |axis| shape[axis]);
    let joint = |from_end| match (extent(first, from_end), extent(second, from_end)) {
        (1, other) => Some(other),
        (one, other) => (other == one || other == 1).then_some(one),
    };
    (1..=first.len().max(second.len())).rev().map(joint).collect()
}

fn ensure_summable(grad: &View, shape: &[usize]) -> Result<()> {
    let given = grad.shape();
    let fits = broadcast(given, shape).is_some_and(|both| both == given);
    ensure!(fits, Value, "expected a shape that broadcasts to grad's {given:?}, got {shape:?}");
    ensure_float("grad", grad)
}
