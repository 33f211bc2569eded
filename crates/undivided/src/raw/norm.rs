//! The norms and RoPE.

use undivided_core::norm::{Backward, Pass};
pub use undivided_core::norm::{Call as NormCall, Kind as NormKind, Pairing, Rotation};
use undivided_cuda::runtime;

use super::{Block, Caller, DataAndScale, Outcome, Quantizing, View, launch, place_optional};

/// The gradients of a norm's arguments, or their places.
pub struct NormGradients<T> {
    /// Of the residual too.
    pub x: T,
    /// `None` if it is not wanted.
    pub weight: Option<T>,
    /// `None` if it is not wanted.
    pub bias: Option<T>,
}

/// The output, and with a residual the sum.
pub unsafe fn norm<C: Caller>(
    caller: &mut C,
    call: &NormCall,
    out: C::Place,
    sum: Option<C::Place>,
) -> Outcome<C, (C::Tensor, Option<C::Tensor>)> {
    let (out, out_view) = caller.place(out, &call.output_layout()?)?;
    let (sum, sum_view) = place_optional(caller, sum, || call.input_layout())?;
    // SAFETY: the module's contract.
    unsafe { run(caller, &Pass::forward(call, &out_view, sum_view.as_ref())?) }.map(|()| (out, sum))
}

/// [`norm`] with a contiguous FP8 output, which has a scale for each row.
pub unsafe fn quantizing_norm<C: Caller>(
    caller: &mut C,
    call: &NormCall,
    places: [C::Place; 2],
    sum: Option<C::Place>,
) -> Outcome<C, (DataAndScale<C>, Option<C::Tensor>)> {
    let wanted = Quantizing { blocks: [Block::One, Block::Whole], is_column_major: false, places };
    let (out, out_view) = wanted.place(caller, &call.output_layout()?)?;
    let (sum, sum_view) = place_optional(caller, sum, || call.input_layout())?;
    // SAFETY: the module's contract.
    unsafe { run(caller, &Pass::quantizing(call, &out_view, sum_view.as_ref())?) }.map(|()| (out, sum))
}

/// If the forward pass had a residual, `call` has its sum as `x`, and `grad_sum` is that one's gradient.
pub unsafe fn norm_backward<C: Caller>(
    caller: &mut C,
    call: &NormCall,
    grad: &View,
    grad_sum: Option<&View>,
    places: NormGradients<C::Place>,
) -> Outcome<C, NormGradients<C::Tensor>> {
    let (x, dx) = caller.place(places.x, &call.input_layout()?)?;
    let mut place = |place: Option<C::Place>, of: Option<View>| {
        let of_view = of.unwrap_or(dx);
        place_optional(caller, of.and(place), || View::contiguous("a gradient", 0, of_view.dtype, of_view.shape()))
    };
    let ((weight, dweight), (bias, dbias)) = (place(places.weight, call.weight)?, place(places.bias, call.bias)?);
    let backward = Backward { grad: *grad, grad_sum: grad_sum.copied(), dweight, dbias };
    // SAFETY: the module's contract.
    unsafe { run(caller, &Pass::backward(call, &backward, &dx)?) }.map(|()| NormGradients { x, weight, bias })
}

unsafe fn run<C: Caller>(caller: &mut C, pass: &Pass) -> Outcome<C, ()> {
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.norm(pass), |gpu, scratch| runtime::norm(pass, gpu, scratch)) }
}
