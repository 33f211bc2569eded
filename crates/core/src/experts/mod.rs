//! A mixture of experts as one problem, which runs as [steps](Step).
//!
//! A token and one of its choices are a *pair*. The pairs are sorted by expert, and each is then a row of the grouped
//! GEMMs.

mod gate;
mod steps;

use undivided_expr::Leaf;

pub use self::gate::{Arrangement, Gate};
pub use self::steps::{Combine, FewTokens, GateBackward, GatePass, Pass, Sort, Step};
use crate::check::{ensure_float, ensure_same_dtype, ensure_shape};
use crate::matmul::MAX_SIZE;
use crate::quantized::Scale;
use crate::{DType, Result, View, ensure};

/// A `T` for each tensor that has a gradient.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tensors<T> {
    /// (tokens, hidden).
    pub x: T,
    /// (experts, 2 · intermediate, hidden), or without a gate (experts, intermediate, hidden).
    pub gate_up_weight: T,
    /// (experts, hidden, intermediate).
    pub down_weight: T,
    /// (tokens, top_k), of any float type.
    pub expert_weights: T,
    /// Of the weights' first two axes, and in their type.
    pub gate_up_bias: T,
    pub down_bias: T,
}

impl<T> Tensors<T> {
    pub const NAMES: [&'static str; 6] =
        ["x", "gate_up_weight", "down_weight", "expert_weights", "gate_up_bias", "down_bias"];

    /// In the order of [`Self::NAMES`].
    pub fn each_ref(&self) -> [&T; 6] {
        [&self.x, &self.gate_up_weight, &self.down_weight, &self.expert_weights, &self.gate_up_bias, &self.down_bias]
    }

    pub fn into_array(self) -> [T; 6] {
        [self.x, self.gate_up_weight, self.down_weight, self.expert_weights, self.gate_up_bias, self.down_bias]
    }
}

impl<T> From<[T; 6]> for Tensors<T> {
    fn from([x, gate_up_weight, down_weight, expert_weights, gate_up_bias, down_bias]: [T; 6]) -> Self {
        Self { x, gate_up_weight, down_weight, expert_weights, gate_up_bias, down_bias }
    }
}

/// For each token, the sum of its chosen experts' MLPs, each times its weight. See [`Tensors`] for the shapes.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub x: View,
    pub gate_up_weight: View,
    pub down_weight: View,
    /// (tokens, top_k), of int32 or int64. One that names no expert adds nothing.
    pub expert_ids: View,
    pub expert_weights: View,
    pub gate_up_bias: Option<View>,
    pub down_bias: Option<View>,
    pub gate: Gate,
    pub arrangement: Arrangement,
    /// Of those of the two weights that are FP8. There is then no backward pass.
    pub scales: [Option<Scale>; 2],
    /// Whether the GEMMs' other operands are quantized too. Both weights must be.
    pub is_fp8: bool,
}

impl Problem {
    /// With the gate's rows first, and no bias.
    pub fn new([x, gate_up_weight, down_weight, expert_ids, expert_weights]: [View; 5], gate: Gate) -> Self {
        let (gate_up_bias, down_bias, arrangement) = (None, None, Arrangement::Halves);
        Self {
            x,
            gate_up_weight,
            down_weight,
            expert_ids,
            expert_weights,
            gate_up_bias,
            down_bias,
            gate,
            arrangement,
            scales: [None; 2],
            is_fp8: false,
        }
    }

    /// Every other method needs this to pass.
    pub fn check(&self) -> Result<()> {
        let Self { x, gate_up_weight, down_weight, expert_ids, expert_weights, .. } = self;
        ensure_float("x", x)?;
        ensure!(x.shape().len() == 2, Value, "expected x of shape (tokens, hidden), got {:?}", x.shape());
        let (hidden, shape) = (x.shape()[1], down_weight.shape());
        ensure!(
            shape.len() == 3 && shape[1] == hidden && !shape.contains(&0),
            Value,
            "expected down_weight of shape (experts, {hidden}, intermediate) with no size of 0, got {shape:?}"
        );
        ensure_shape("gate_up_weight", gate_up_weight, &[self.experts(), self.width(), hidden])?;
        let has_inputs = self.arrangement.inputs() == 2 || self.gate.value.leaves().all(|leaf| leaf == Leaf::Input(0));
        ensure!(has_inputs, Value, "expected a function of one input for experts without a gate, got one of two");
        let layers = [
            ("gate_up_weight", gate_up_weight, "gate_up_bias", self.gate_up_bias),
            ("down_weight", down_weight, "down_bias", self.down_bias),
        ];
        for ((name, weight, bias_name, bias), scale) in layers.into_iter().zip(self.scales) {
            if scale.is_none() {
                ensure!(
                    !self.is_fp8,
                    Type,
                    "expected {name} to be a Quantized for FP8 precision, got {}",
                    weight.dtype
                );
                ensure_same_dtype(name, weight, "x", x.dtype)?;
            }
            let Some(bias) = bias else { continue };
            ensure_same_dtype(bias_name, &bias, "x", x.dtype)?;
            ensure_shape(bias_name, &bias, &weight.shape()[..2])?;
        }
        let (dtype, shape, tokens) = (expert_ids.dtype, expert_ids.shape(), self.tokens());
        ensure!(
            matches!(dtype, DType::I32 | DType::I64),
            Type,
            "expected expert_ids to be int32 or int64, got {dtype}"
        );
        let fits = matches!(shape, &[rows, _] if rows == tokens);
        ensure!(fits, Value, "expected expert_ids of shape ({tokens}, top_k), got {shape:?}");
        ensure_float("expert_weights", expert_weights)?;
        ensure_shape("expert_weights", expert_weights, shape)?;
        let pairs = self.pairs();
        ensure!(pairs <= MAX_SIZE, Unsupported, "expected at most {MAX_SIZE} expert_ids, got {pairs}");
        Ok(())
    }

    pub fn tokens(&self) -> usize {
        self.x.shape()[0]
    }

    pub fn pairs(&self) -> usize {
        self.expert_ids.elements()
    }

    pub fn experts(&self) -> usize {
        self.down_weight.shape()[0]
    }

    pub fn intermediate(&self) -> usize {
        self.down_weight.shape()[2]
    }

    /// Of a pair's pre-activations.
    pub fn width(&self) -> usize {
        self.intermediate() * self.arrangement.inputs()
    }

    pub fn inputs(&self) -> Tensors<Option<View>> {
        let given = [self.x, self.gate_up_weight, self.down_weight, self.expert_weights].map(Some);
        [given[0], given[1], given[2], given[3], self.gate_up_bias, self.down_bias].into()
    }

    /// Like all layouts here, dense and at address 0.
    pub fn output_layout(&self) -> Result<View> {
        View::contiguous("out", 0, self.x.dtype, self.x.shape())
    }

    /// Of the sorted pairs' pre-activations: all that the backward pass needs beside the inputs.
    pub fn saved_layout(&self) -> Result<View> {
        View::contiguous("the pre-activations", 0, self.x.dtype, &[self.pairs(), self.width()])
    }

    /// Each has the stride order of its input.
    pub fn gradient_layouts(&self) -> Tensors<Option<View>> {
        self.inputs().into_array().map(|input| input.map(|it| it.dense_like(it.shape()[it.shape().len() - 1]))).into()
    }
}
