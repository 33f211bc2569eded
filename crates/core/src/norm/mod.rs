//! RMSNorm, LayerNorm and RoPE as one problem. Each row of the last axis goes through the steps that a call asks for:
//!
//! ```text
//! sum = x + residual
//! out = rotate(normalize(sum) · weight + bias)
//! ```
//!
//! `out` may be [quantized](Pass::quantizing), with a scale for each row.
//!
//! The backward pass computes a row's statistics again, so the forward pass saves none.

mod rotation;

use std::cmp::Reverse;

pub use self::rotation::{Pairing, Rotation};
use crate::check::{ensure_float, ensure_like, ensure_shape};
use crate::quantized::{Block, Quantized};
use crate::{DType, Result, View, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// `x / sqrt(mean(x²) + eps)`.
    Rms,
    /// The same of `x − mean(x)`.
    Layer,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Rms, Self::Layer];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Rms => "rms_norm",
            Self::Layer => "layer_norm",
        }
    }
}

/// A call's arguments, not yet checked. Each tensor has a float type of its own.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub x: View,
    /// Of the shape and the type of `x`.
    pub residual: Option<View>,
    /// `None` only rotates.
    pub kind: Option<Kind>,
    pub eps: f64,
    /// It broadcasts over the rows, so that each batch entry may have its own, as in adaptive LayerNorm.
    pub weight: Option<View>,
    /// Whether the factor is `1 + weight`.
    pub plus_one: bool,
    pub bias: Option<View>,
    pub rotation: Option<Rotation>,
    /// Of the output.
    pub dtype: DType,
}

impl Call {
    pub fn new(x: View, kind: Option<Kind>, eps: f64) -> Self {
        let (residual, weight, bias, rotation) = (None, None, None, None);
        Self { x, residual, kind, eps, weight, plus_one: false, bias, rotation, dtype: x.dtype }
    }

    pub fn rotating(x: View, rotation: Rotation) -> Self {
        Self { rotation: Some(rotation), ..Self::new(x, None, 0.0) }
    }

    fn check(&self) -> Result<()> {
        let Self { x, eps, dtype, .. } = self;
        ensure_float("x", x)?;
        ensure!(!x.shape().is_empty(), Value, "expected x to have at least one axis, got none");
        ensure!(dtype.is_float(), Type, "expected the output to be float16, bfloat16 or float32, got {dtype}");
        ensure!(*eps >= 0.0 && (*eps as f32).is_finite(), Value, "expected a finite eps of at least 0, got {eps}");
        self.residual.iter().try_for_each(|residual| ensure_like("residual", residual, x))?;
        for (name, view) in [("weight", self.weight), ("bias", self.bias)] {
            let Some(view) = view else { continue };
            ensure_float(name, &view)?;
            ensure!(
                view.shape().last() == x.shape().last() && broadcasts(view.shape(), x.shape()),
                Value,
                "expected {name} of shape [{}], or with more axes that broadcast to x's {:?}, got {:?}",
                self.columns(),
                x.shape(),
                view.shape()
            );
        }
        let only_rotates = self.rotation.is_some() && self.residual.or(self.weight).or(self.bias).is_none();
        ensure!(self.kind.is_some() || only_rotates, Value, "expected a norm, or a rotation alone, got neither");
        self.rotation.map_or(Ok(()), |rotation| rotation.check(x))
    }

    pub fn columns(&self) -> usize {
        self.x.shape().last().copied().unwrap_or(1)
    }

    /// For the sum and for the gradient of `x`: dense, in its stride order, at address 0.
    pub fn input_layout(&self) -> Result<View> {
        self.check().map(|()| self.x.dense_like(self.columns()))
    }

    /// The same in the output's type.
    pub fn output_layout(&self) -> Result<View> {
        let layout = self.input_layout()?;
        View::new("out", 0, self.dtype, layout.shape(), layout.strides())
    }
}

fn broadcasts(shape: &[usize], to: &[usize]) -> bool {
    shape.len() <= to.len() && shape.iter().rev().zip(to.iter().rev()).all(|(own, other)| own == other || *own == 1)
}

/// What a backward pass has beside the forward pass's arguments.
#[derive(Clone, Copy, Debug)]
pub struct Backward {
    /// Of the output.
    pub grad: View,
    /// Of the sum. It is added to the result.
    pub grad_sum: Option<View>,
    /// Like the weight.
    pub dweight: Option<View>,
    /// Like the bias, which is not read. With `dweight` it has that one's shape.
    pub dbias: Option<View>,
}

/// A checked problem with its outputs, which it writes wholly.
///
/// Every view has four axes, with stride 0 where it has one element. The first three number the rows.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// Backward, its rotation is the one to apply to the gradient.
    pub call: Call,
    /// Backward, the gradient of `x`.
    pub out: View,
    pub sum: Option<View>,
    /// Of each row, if `out` is FP8.
    pub scale: Option<View>,
    pub backward: Option<Backward>,
}

impl Pass {
    /// There is a `sum` if the call has a residual.
    pub fn forward(call: &Call, out: &View, sum: Option<&View>) -> Result<Self> {
        ensure_like("out", out, &call.output_layout()?)?;
        ensure!(sum.is_some() == call.residual.is_some(), Value, "expected a residual and a sum, got only one");
        sum.iter().try_for_each(|sum| ensure_like("sum", sum, &call.x))?;
        Ok(Self { call: *call, out: *out, sum: sum.copied(), scale: None, backward: None }.arranged())
    }

    /// [`Self::forward`] into FP8.
    pub fn quantizing(call: &Call, out: &Quantized, sum: Option<&View>) -> Result<Self> {
        ensure_shape("out", &out.data, call.output_layout()?.shape())?;
        ensure!(sum.is_some() == call.residual.is_some(), Value, "expected a residual and a sum, got only one");
        sum.iter().try_for_each(|sum| ensure_like("sum", sum, &call.x))?;
        Self::quantizing_unchecked(call, out, sum)
    }

    /// A pass that does nothing but quantize the rows of `x`.
    pub fn only_quantizing(x: &View, out: &Quantized) -> Result<Self> {
        Self::quantizing_unchecked(&Call::new(*x, None, 0.0), out, None)
    }

    fn quantizing_unchecked(call: &Call, &Quantized { data, scale }: &Quantized, sum: Option<&View>) -> Result<Self> {
        let is_by_row = scale.view.shape()[..3] == data.broadcastable::<4>().shape()[..3];
        let fits = is_by_row && scale.blocks[1] == Block::Whole && call.columns() > 0;
        ensure!(fits, Value, "expected one scale for each row of {:?}, got {:?}", data.shape(), scale.view.shape());
        Ok(Self { call: *call, out: data, sum: sum.copied(), scale: Some(scale.view), backward: None }.arranged())
    }

    /// Of a norm. If the forward pass had a residual, `call` has its sum as `x`, and `dx` is the gradient of both terms.
    /// The gradient of a rotation alone is the forward pass of its transpose.
    pub fn backward(call: &Call, backward: &Backward, dx: &View) -> Result<Self> {
        ensure_like("dx", dx, &call.input_layout()?)?;
        ensure!(call.kind.is_some(), Value, "expected a norm to differentiate, got only a rotation");
        ensure!(call.residual.is_none(), Value, "expected the forward pass's sum as x, got a residual");
        let Backward { grad, grad_sum, dweight, dbias } = backward;
        ensure_float("grad", grad)?;
        ensure_shape("grad", grad, call.x.shape())?;
        grad_sum.iter().try_for_each(|grad_sum| ensure_like("the sum's gradient", grad_sum, &call.x))?;
        for (name, gradient, of) in [("dweight", dweight, call.weight), ("dbias", dbias, call.bias)] {
            ensure!(gradient.is_none() || of.is_some(), Value, "expected a {} for {name}, got none", &name[1..]);
            gradient.zip(of).iter().try_for_each(|(gradient, of)| ensure_like(name, gradient, of))?;
        }
        if let Some((dweight, dbias)) = dweight.zip(*dbias) {
            ensure!(
                dweight.broadcastable::<4>().shape() == dbias.broadcastable::<4>().shape(),
                Unsupported,
                "expected weight and bias of one shape to find both gradients, got {:?} and {:?}",
                dweight.shape(),
                dbias.shape()
            );
        }
        let call = Call { bias: None, rotation: call.rotation.map(Rotation::transposed), dtype: dx.dtype, ..*call };
        Ok(Self { call, out: *dx, sum: None, scale: None, backward: Some(*backward) }.arranged())
    }

    /// Orders the rows' axes: those of one element, those along which a parameter's gradient varies, and then the
    /// others as `x` has them in memory.
    fn arranged(self) -> Self {
        let (x, gradient) = (self.call.x.broadcastable::<4>(), self.gradients().next());
        let is_summed = |axis: usize| gradient.is_none_or(|view| view.broadcastable::<4>().shape()[axis] == 1);
        let mut order = [0, 1, 2, 3];
        order[..3]
            .sort_by_key(|&axis| (x.shape()[axis] != 1, is_summed(axis), Reverse(x.strides()[axis].unsigned_abs())));
        let arrange = |view: View| view.broadcastable::<4>().rearranged(order.map(Some));
        let call = Call {
            x: arrange(x),
            residual: self.call.residual.map(arrange),
            weight: self.call.weight.map(arrange),
            bias: self.call.bias.map(arrange),
            rotation: self.call.rotation.map(|rotation| rotation.arranged(arrange)),
            ..self.call
        };
        let backward = self.backward.map(|Backward { grad, grad_sum, dweight, dbias }| Backward {
            grad: arrange(grad),
            grad_sum: grad_sum.map(arrange),
            dweight: dweight.map(arrange),
            dbias: dbias.map(arrange),
        });
        Self { call, out: arrange(self.out), sum: self.sum.map(arrange), scale: self.scale.map(arrange), backward }
    }

    /// Those of the weight and the bias that are wanted, in this order.
    pub fn gradients(&self) -> impl Iterator<Item = View> + use<> {
        self.backward.into_iter().flat_map(|backward| [backward.dweight, backward.dbias]).flatten()
    }

    pub fn rows(&self) -> usize {
        self.out.shape()[..3].iter().product()
    }

    /// The rows form this many equal runs, each of which is summed to one row of the parameters' gradients.
    pub fn groups(&self) -> usize {
        self.gradients().next().map_or(1, |gradient| gradient.shape()[..3].iter().product())
    }
}
