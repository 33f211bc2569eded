//! GEMMs, softmax, activations and add.

use undivided_core::matmul::{Gemm, Problem};
pub use undivided_core::rowwise::Softmax;
use undivided_core::rowwise::{Pass, add_layout, softmax_layout};
use undivided_cuda::runtime;

use super::{Caller, Outcome, View, launch};
use crate::{Activation, Result};

/// `a · b`.
pub unsafe fn matmul<C: Caller>(caller: &mut C, a: &View, b: &View, out: C::Place) -> Outcome<C> {
    // SAFETY: the module's contract.
    unsafe { gemm(caller, &Problem::matmul(a, b)?, out) }
}

/// `activation(x · weightᵀ + bias)`.
pub unsafe fn linear<C: Caller>(
    caller: &mut C,
    x: &View,
    weight: &View,
    bias: Option<&View>,
    activation: Option<Activation>,
    out: C::Place,
) -> Outcome<C> {
    // SAFETY: the module's contract.
    unsafe { gemm(caller, &Problem::linear(x, weight, bias, activation)?, out) }
}

unsafe fn gemm<C: Caller>(caller: &mut C, problem: &Problem, out: C::Place) -> Outcome<C> {
    let (out, view) = caller.place(out, &problem.output_layout()?)?;
    let pass = Gemm::new(problem, &view)?;
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.matmul(&pass), |gpu, scratch| runtime::matmul(&pass, gpu, scratch)) }?;
    Ok(out)
}

/// Softmax or log-softmax.
pub unsafe fn softmax<C: Caller>(caller: &mut C, options: Softmax, x: &View, out: C::Place) -> Outcome<C> {
    // SAFETY: the module's contract.
    unsafe { rowwise(caller, out, &softmax_layout("x", x)?, |out| Pass::softmax(options, x, out)) }
}

/// The gradient of [`softmax`]'s input, from its output and that one's gradient.
pub unsafe fn softmax_backward<C: Caller>(
    caller: &mut C,
    options: Softmax,
    grad: &View,
    out: &View,
    dx: C::Place,
) -> Outcome<C> {
    // SAFETY: the module's contract.
    unsafe { rowwise(caller, dx, &softmax_layout("out", out)?, |dx| Pass::softmax_gradient(options, grad, out, dx)) }
}

/// The activation of `x`, or with `grad` the gradient of `x`.
pub unsafe fn activate<C: Caller>(
    caller: &mut C,
    activation: Activation,
    x: &View,
    grad: Option<&View>,
    out: C::Place,
) -> Outcome<C> {
    // SAFETY: the module's contract.
    unsafe { rowwise(caller, out, &softmax_layout("x", x)?, |out| Pass::activate(activation, x, grad, out)) }
}

/// `x + y`.
pub unsafe fn add<C: Caller>(caller: &mut C, x: &View, y: &View, out: C::Place) -> Outcome<C> {
    // SAFETY: the module's contract.
    unsafe { rowwise(caller, out, &add_layout(x, y)?, |out| Pass::add(x, y, out)) }
}

/// `grad` summed to `shape`, or `None` if there is nothing to sum. It and the partial sums go to default places.
pub unsafe fn add_backward<C: Caller<Place: Default>>(
    caller: &mut C,
    grad: &View,
    shape: &[usize],
) -> Outcome<C, Option<C::Tensor>> {
    let mut sums = Vec::new();
    let passes = Pass::sums(grad, shape, |layout| -> Outcome<C, View> {
        let (sum, view) = caller.place(Default::default(), layout)?;
        sums.push(sum);
        Ok(view)
    })?;
    // SAFETY: the module's contract.
    passes.iter().try_for_each(|pass| unsafe { launch_rowwise(caller, pass) })?;
    Ok(sums.pop())
}

unsafe fn rowwise<C: Caller>(
    caller: &mut C,
    out: C::Place,
    layout: &View,
    check: impl FnOnce(&View) -> Result<Pass>,
) -> Outcome<C> {
    let (out, view) = caller.place(out, layout)?;
    // SAFETY: the module's contract.
    unsafe { launch_rowwise(caller, &check(&view)?) }.map(|()| out)
}

unsafe fn launch_rowwise<C: Caller>(caller: &mut C, pass: &Pass) -> Outcome<C, ()> {
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.rowwise(pass), |gpu, scratch| runtime::rowwise(pass, gpu, scratch)) }
}
