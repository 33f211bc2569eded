//! Attention over the union of disjoint sets of keys, from the output and the LSE of each set.

use super::Layout;
use crate::check::{ensure_float, ensure_like};
use crate::{DType, Result, View, ensure};

/// An output and its LSE, or their gradients.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub out: View,
    pub lse: View,
}

/// Checked parts. Here and in the passes, an `out` is (batch, tokens, heads, dim) and an `lse` (batch, tokens, heads).
#[derive(Clone, Debug)]
pub struct MergeProblem {
    /// At least one. The output of a part whose LSE is −∞ is ignored, even if it is NaN.
    pub parts: Vec<Part>,
    /// Dense results at address 0, in the caller's order; the output in the first part's stride order.
    pub layouts: Part,
    layout: Layout,
}

impl MergeProblem {
    /// Outputs of three axes are packed: (tokens, heads, dim), with an LSE of (heads, tokens).
    pub fn new(outs: &[View], lses: &[View], layout: Layout) -> Result<Self> {
        ensure!(
            !outs.is_empty() && outs.len() == lses.len(),
            Value,
            "expected at least one out, and an LSE for each, got {} outs and {} lses",
            outs.len(),
            lses.len()
        );
        let (first, shape) = (&outs[0], outs[0].shape());
        ensure_float("outs[0]", first)?;
        ensure!(
            matches!(shape, [_, _, _, dim] | [_, _, dim] if *dim > 0)
                && shape.iter().all(|&extent| extent <= super::MAX_LENGTH),
            Value,
            "expected outs[0] to be an output of attention, of 4 axes or (tokens, heads, dim), got shape {shape:?}"
        );
        let ordered = layout.in_token_order(first);
        let rows = [0, 2, 1].map(|axis| ordered.shape()[axis]);
        let lse = View::contiguous("lse", 0, DType::F32, &rows[4 - shape.len()..])?;
        let layouts = Part { out: first.dense_like(ordered.shape()[3]), lse };
        let mut problem = Self { parts: Vec::new(), layouts, layout };
        for (at, (&out, &lse)) in outs.iter().zip(lses).enumerate() {
            let part = problem.checked([&format!("outs[{at}]"), &format!("lses[{at}]")], Part { out, lse })?;
            problem.parts.push(part);
        }
        Ok(problem)
    }

    /// A part in the caller's order, as the passes take it.
    pub fn checked(&self, [out_name, lse_name]: [&str; 2], Part { out, lse }: Part) -> Result<Part> {
        ensure_like(out_name, &out, &self.layouts.out)?;
        ensure_like(lse_name, &lse, &self.layouts.lse)?;
        let lse = lse.broadcastable::<3>().rearranged([0, 2, 1].map(Some));
        Ok(Part { out: self.layout.in_token_order(&out), lse })
    }

    /// (batch, tokens, heads, dim).
    pub fn shape(&self) -> [usize; 4] {
        [0, 1, 2, 3].map(|axis| self.parts[0].out.shape()[axis])
    }
}

/// The pass. It sums in f32, and writes every element of `merged`.
#[derive(Clone, Debug)]
pub struct Merge {
    pub problem: MergeProblem,
    pub merged: Part,
}

impl Merge {
    /// `merged` is in the caller's order.
    pub fn new(problem: MergeProblem, merged: Part) -> Result<Self> {
        Ok(Self { merged: problem.checked(["out", "lse"], merged)?, problem })
    }
}

/// The backward pass. With `w = exp(part.lse − merged.lse)`, a part's output has the gradient `w · grad.out`, and its
/// LSE `w · (grad.out · (part.out − merged.out) + grad.lse)`.
#[derive(Clone, Debug)]
pub struct MergeBackward {
    pub problem: MergeProblem,
    pub merged: Part,
    pub grad: Part,
    /// One for each part.
    pub gradients: Vec<Part>,
}

impl MergeBackward {
    /// All are in the caller's order.
    pub fn new(problem: MergeProblem, merged: Part, grad: Part, gradients: &[Part]) -> Result<Self> {
        let (count, parts) = (gradients.len(), problem.parts.len());
        ensure!(count == parts, Value, "expected a gradient for each of {parts} parts, got {count}");
        let gradients =
            gradients.iter().map(|&part| problem.checked(["a gradient"; 2], part)).collect::<Result<_>>()?;
        let (merged, grad) = (problem.checked(["out", "lse"], merged)?, problem.checked(["grad", "grad_lse"], grad)?);
        Ok(Self { problem, merged, grad, gradients })
    }
}
