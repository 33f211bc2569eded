//! Layers that are made of GEMMs with epilogues.

use undivided_core::cross_entropy::Outputs;
pub use undivided_core::cross_entropy::{Options as CrossEntropyOptions, Problem as CrossEntropy};
use undivided_core::ensure;
pub use undivided_core::matmul::{Captured, Epilogue};
use undivided_core::matmul::{Gemm, Problem};
use undivided_cuda::runtime;

use super::{Caller, Outcome, View, launch, place_optional};
use crate::{Activation, DType, Result};

/// A GEMM's result, and its epilogue's second result if that was given a place.
pub type Pair<C> = (<C as Caller>::Tensor, Option<<C as Caller>::Tensor>);

/// Any `epilogue` of `x · weightᵀ`.
pub unsafe fn fused_linear<C: Caller>(
    caller: &mut C,
    [x, weight]: [&View; 2],
    epilogue: &Epilogue<View>,
    out: C::Place,
    second: Option<C::Place>,
) -> Outcome<C, Pair<C>> {
    // SAFETY: the module's contract.
    unsafe { with_results(caller, &Problem::fused(x, weight, epilogue)?, out, second) }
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
    // SAFETY: the module's contract.
    unsafe { launch_gemms(caller, &[Gemm::with_second(problem, &view, second_view.as_ref())?]) }?;
    Ok((out, second))
}

unsafe fn launch_gemms<C: Caller>(caller: &mut C, gemms: &[Gemm]) -> Outcome<C, ()> {
    // SAFETY: the module's contract.
    gemms.iter().try_for_each(|gemm| unsafe {
        launch(caller, |cpu| cpu.matmul(gemm), |gpu, scratch| runtime::matmul(gemm, gpu, scratch))
    })
}

/// The results of [`gated_linear`], or their places.
pub struct Gated<T> {
    /// `activation(gate) · up`.
    pub out: T,
    /// The pre-activations, which the backward pass needs.
    pub gate: T,
    /// Likewise.
    pub up: Option<T>,
}

/// `activation(x · gate_weightᵀ) · (x · up_weightᵀ)`.
pub unsafe fn gated_linear<C: Caller>(
    caller: &mut C,
    [x, gate_weight, up_weight]: [&View; 3],
    activation: Activation,
    places: Gated<C::Place>,
) -> Outcome<C, Gated<C::Tensor>> {
    let problems = gated_problems(x, gate_weight, up_weight)?;
    let layout = problems[0].output_layout()?;
    let ((out, out_view), (gate, gate_view)) =
        (caller.place(places.out, &layout)?, caller.place(places.gate, &layout)?);
    let (up, up_view) = place_optional(caller, places.up, || Ok(layout))?;
    let mut gated = problems[1].capturing(Captured::Gate, Some(&gate_view))?;
    gated.epilogue.activation = Some(activation);
    let gemms = [Gemm::new(&problems[0], &gate_view)?, Gemm::with_second(&gated, &out_view, up_view.as_ref())?];
    // SAFETY: the module's contract.
    unsafe { launch_gemms(caller, &gemms) }?;
    Ok(Gated { out, gate, up })
}

fn gated_problems(x: &View, gate: &View, up: &View) -> Result<[Problem; 2]> {
    let (shape, other) = (gate.shape(), up.shape());
    ensure!(shape.len() == 2, Value, "expected gate_weight of shape (out, in), got {shape:?}");
    ensure!(shape == other, Value, "expected up_weight of shape {shape:?} like gate_weight, got {other:?}");
    Ok([Problem::named_linear(x, "gate_weight", gate)?, Problem::named_linear(x, "up_weight", up)?])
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
