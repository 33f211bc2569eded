//! Layers that are made of GEMMs with epilogues.

use undivided_core::cross_entropy::Outputs;
pub use undivided_core::cross_entropy::{Options as CrossEntropyOptions, Problem as CrossEntropy};
pub use undivided_core::matmul::{Captured, Epilogue};
use undivided_core::matmul::{GatedProblem, Gemm, Problem};
use undivided_cuda::runtime;

use super::{Caller, Operand, Outcome, View, launch, place_optional};
use crate::{Activation, DType};

/// A GEMM's result, and its epilogue's second result if that was given a place.
pub type Pair<C> = (<C as Caller>::Tensor, Option<<C as Caller>::Tensor>);

/// Any `epilogue` of `x · weightᵀ`. If both are FP8, `dtype` may choose the results' type.
pub unsafe fn fused_linear<C: Caller>(
    caller: &mut C,
    [x, weight]: [Operand; 2],
    dtype: Option<DType>,
    epilogue: &Epilogue<View>,
    out: C::Place,
    second: Option<C::Place>,
) -> Outcome<C, Pair<C>> {
    // SAFETY: the module's contract.
    unsafe { with_results(caller, &Problem::fused(x, weight, dtype, epilogue)?, out, second) }
}

/// An `epilogue` without a bias of `x` itself, as a contiguous tensor of `dtype`.
pub unsafe fn elementwise<C: Caller>(
    caller: &mut C,
    x: &View,
    dtype: DType,
    epilogue: &Epilogue<View>,
    out: C::Place,
    second: Option<C::Place>,
) -> Outcome<C, Pair<C>> {
    let problem = Problem::elementwise("x", x, dtype, epilogue.activation)?;
    let problem = epilogue.iter().try_fold(problem, |problem, (which, view)| problem.capturing(which, Some(view)))?;
    // SAFETY: the module's contract.
    unsafe { with_results(caller, &problem, out, second) }
}

unsafe fn with_results<C: Caller>(
    caller: &mut C,
    problem: &Problem,
    out: C::Place,
    second: Option<C::Place>,
) -> Outcome<C, Pair<C>> {
    let (out, view) = caller.place(out, &problem.output_layout()?)?;
    let (second, second_view) = place_optional(caller, second, || problem.second().output_layout())?;
    let gemm = Gemm::with_second(problem, &view, second_view.as_ref())?;
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.matmul(&gemm), |gpu, scratch| runtime::matmul(&gemm, gpu, scratch)) }?;
    Ok((out, second))
}

/// The results of [`gated_linear`], or their places.
pub struct Gated<T> {
    /// `activation(gate) · up`.
    pub out: T,
    /// The gate's pre-activations if `up` is given, and otherwise scratch.
    pub gate: T,
    /// The other pre-activations. The backward pass needs both.
    pub up: Option<T>,
}

/// `activation(x · gate_weightᵀ) · (x · up_weightᵀ)`, with `dtype` as for [`fused_linear`].
pub unsafe fn gated_linear<C: Caller>(
    caller: &mut C,
    [x, gate_weight, up_weight]: [Operand; 3],
    dtype: Option<DType>,
    activation: Activation,
    places: Gated<C::Place>,
) -> Outcome<C, Gated<C::Tensor>> {
    let problem = GatedProblem::new(x, gate_weight, up_weight, activation)?.giving(dtype)?;
    let layout = problem.gate.output_layout()?;
    let ((out, out_view), (gate, gate_view)) =
        (caller.place(places.out, &layout)?, caller.place(places.gate, &layout)?);
    let (up, up_view) = place_optional(caller, places.up, || Ok(layout))?;
    let pass = problem.with_results(&out_view, &gate_view, up_view.as_ref())?;
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.gated(&pass), |gpu, scratch| runtime::gated(&pass, gpu, scratch)) }?;
    Ok(Gated { out, gate, up })
}

/// The results of [`linear_cross_entropy`], or their places.
pub struct Loss<T> {
    /// In f32.
    pub loss: T,
    /// Those that are wanted of [`CrossEntropy::sum_layouts`]. [`elementwise`] scales and rounds them.
    pub sums: [Option<T>; 3],
    /// Of no use afterwards.
    pub workspace: T,
}

/// The loss, and the sums for its gradients. `grad` is that of each row's loss, for the reduction `none`.
pub unsafe fn linear_cross_entropy<C: Caller>(
    caller: &mut C,
    problem: &CrossEntropy,
    grad: Option<&View>,
    places: Loss<C::Place>,
) -> Outcome<C, Loss<C::Tensor>> {
    let (loss, loss_view) = caller.place(places.loss, &problem.loss_layout()?)?;
    let (mut sums, mut views) = ([None, None, None], [None; 3]);
    for (at, (place, layout)) in places.sums.into_iter().zip(problem.sum_layouts()?).enumerate() {
        (sums[at], views[at]) = place_optional(caller, place, || Ok(layout))?;
    }
    let (workspace, workspace_view) = caller.place(places.workspace, &problem.workspace_layout()?)?;
    for step in &problem.steps(&Outputs { loss: loss_view, sums: views, workspace: workspace_view }, grad)? {
        // SAFETY: the module's contract.
        unsafe {
            launch(caller, |cpu| cpu.cross_entropy(step), |gpu, scratch| runtime::cross_entropy(step, gpu, scratch))
        }?;
    }
    Ok(Loss { loss, sums, workspace })
}
