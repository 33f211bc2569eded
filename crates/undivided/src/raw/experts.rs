//! The grouped GEMM, and mixtures of experts.

use undivided_core::experts::Pass;
pub use undivided_core::experts::{Arrangement, Gate, Problem as Experts, Tensors as ExpertTensors};
use undivided_core::matmul::GroupedProblem;
use undivided_cuda::runtime;

use super::{Caller, Operand, Outcome, Pair, View, launch, place_optional};

/// (rows, k) by (groups, k, n), or (m, rows) by (rows, n), where `offsets` are the ends of the groups of rows.
pub unsafe fn grouped_matmul<C: Caller>(
    caller: &mut C,
    [a, b]: [Operand; 2],
    offsets: &View,
    out: C::Place,
) -> Outcome<C> {
    let problem = GroupedProblem::new(a, b, offsets)?;
    let (out, view) = caller.place(out, &problem.output_layout()?)?;
    let gemm = problem.with_results(&view, None)?;
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.matmul(&gemm), |gpu, scratch| runtime::matmul(&gemm, gpu, scratch)) }?;
    Ok(out)
}

/// The output, and if they were given a place the pre-activations that [`experts_backward`] needs. The `workspace` is
/// of no use afterwards.
pub unsafe fn experts<C: Caller>(
    caller: &mut C,
    problem: &Experts,
    out: C::Place,
    saved: Option<C::Place>,
    workspace: C::Place,
) -> Outcome<C, Pair<C>> {
    problem.check()?;
    let (out, out_view) = caller.place(out, &problem.output_layout()?)?;
    let (saved, saved_view) = place_optional(caller, saved, || problem.saved_layout())?;
    // SAFETY: the module's contract.
    unsafe { run(caller, problem, &Pass::Forward { out: out_view, saved: saved_view }, workspace) }?;
    Ok((out, saved))
}

/// The layout of the workspace of [`experts`], if it saves nothing.
pub fn experts_workspace(problem: &Experts) -> crate::Result<View> {
    problem.check()?;
    problem.workspace_layout(&Pass::Forward { out: problem.output_layout()?, saved: None })
}

/// The gradients that are given a place, from `grad`, that of the output.
pub unsafe fn experts_backward<C: Caller>(
    caller: &mut C,
    problem: &Experts,
    [grad, saved]: [&View; 2],
    places: ExpertTensors<Option<C::Place>>,
    workspace: C::Place,
) -> Outcome<C, ExpertTensors<Option<C::Tensor>>> {
    problem.check()?;
    let (mut gradients, mut views) = (std::array::from_fn(|_| None), [None; 6]);
    for (at, (place, layout)) in
        places.into_array().into_iter().zip(problem.gradient_layouts().into_array()).enumerate()
    {
        if let Some(layout) = layout {
            (gradients[at], views[at]) = place_optional(caller, place, || Ok(layout))?;
        }
    }
    // SAFETY: the module's contract.
    unsafe {
        run(caller, problem, &Pass::Backward { grad: *grad, saved: *saved, gradients: views.into() }, workspace)
    }?;
    Ok(gradients.into())
}

unsafe fn run<C: Caller>(caller: &mut C, problem: &Experts, pass: &Pass, workspace: C::Place) -> Outcome<C, ()> {
    let (_workspace, view) = caller.place(workspace, &problem.workspace_layout(pass)?)?;
    for step in &problem.steps(pass, &view)? {
        // SAFETY: the module's contract, and the workspace is freed in stream order.
        unsafe { launch(caller, |cpu| cpu.experts(step), |gpu, scratch| runtime::experts(step, gpu, scratch)) }?;
    }
    Ok(())
}
