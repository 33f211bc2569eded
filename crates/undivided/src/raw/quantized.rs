//! Quantizing to FP8, and back.

pub use undivided_core::quantized::{Block, Operand, Quantized};
use undivided_core::quantized::{Dequantize, Pass, Quantize};
use undivided_cuda::runtime;

use super::{Caller, Outcome, View, launch};
use crate::DType;

/// One result of [`quantize`].
pub struct Quantizing<Place> {
    /// Along the last two axes.
    pub blocks: [Block; 2],
    /// How new data lies.
    pub is_column_major: bool,
    /// Of the data and of the scale.
    pub places: [Place; 2],
}

/// The data and the scale of a result.
pub type DataAndScale<C> = [<C as Caller>::Tensor; 2];

impl<Place> Quantizing<Place> {
    pub(super) fn place<C: Caller<Place = Place>>(
        self,
        caller: &mut C,
        x: &View,
    ) -> Outcome<C, (DataAndScale<C>, Quantized)> {
        let ([data, scale], layouts) = (self.places, Quantize::layouts(x, self.blocks, self.is_column_major)?);
        let ((data, data_view), (scale, scale_view)) =
            (caller.place(data, &layouts[0])?, caller.place(scale, &layouts[1])?);
        Ok(([data, scale], Quantized::new("the result", &data_view, &scale_view)?))
    }
}

/// One or two quantized copies of `x`, in one pass.
pub unsafe fn quantize<C: Caller>(
    caller: &mut C,
    x: &View,
    wanted: [Option<Quantizing<C::Place>>; 2],
) -> Outcome<C, [Option<DataAndScale<C>>; 2]> {
    let (mut results, mut views) = ([None, None], [None; 2]);
    for (at, wanted) in wanted.into_iter().enumerate() {
        (results[at], views[at]) = wanted.map(|wanted| wanted.place(caller, x)).transpose()?.unzip();
    }
    // SAFETY: the module's contract.
    unsafe { run(caller, &Pass::Quantize(Quantize::new(x, views)?)) }.map(|()| results)
}

/// Its values in `dtype`, in the stride order of its data.
pub unsafe fn dequantize<C: Caller>(caller: &mut C, from: Quantized, dtype: DType, out: C::Place) -> Outcome<C> {
    let layout = from.data.dense_like(from.data.shape()[from.data.shape().len() - 1]);
    let (out, view) = caller.place(out, &View::new("out", 0, dtype, layout.shape(), layout.strides())?)?;
    // SAFETY: the module's contract.
    unsafe { run(caller, &Pass::Dequantize(Dequantize::new(from, &view)?)) }.map(|()| out)
}

unsafe fn run<C: Caller>(caller: &mut C, pass: &Pass) -> Outcome<C, ()> {
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.quantized(pass), |gpu, scratch| runtime::quantized(pass, gpu, scratch)) }
}
