//! An attention problem, and the modes in which our implementation can run it.

use undivided_core::attention::{Call, Causal, Layout, Offsets, Problem};
use undivided_core::{DType, Result, View};

use super::functions::{Function, Places};
use crate::inputs::{Distribution, cu_seqlens};
use crate::operation::OURS;

/// A way to pass a workload to our API. All modes have the same inputs and the same correct result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A window as `window`, and documents as packed sequences.
    Native,
    /// With its window or documents as a prepared boolean mask.
    Mask,
    /// With each batch entry as a packed sequence.
    Packed,
    Deterministic,
    /// With the option that means the same as its function.
    BuiltIn,
    /// Without `precision="fp8"`.
    Wide,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => OURS,
            Self::Mask => "undivided-mask",
            Self::Packed => "undivided-packed",
            Self::Deterministic => "undivided-deterministic",
            Self::BuiltIn => "undivided-built-in",
            Self::Wide => "undivided-16-bit",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Attention {
    pub backward: bool,
    pub dtype: DType,
    pub layout: Layout,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    pub value_dim: usize,
    pub causal: bool,
    /// `precision="fp8"`. Every implementation is then judged by the rule for 8 bits.
    pub fp8: bool,
    /// The sliding window's keys to the left of a query's own.
    pub window: Option<usize>,
    /// Each batch entry is cut into documents of this many tokens, which do not see each other.
    pub document: Option<usize>,
    /// For packed sequences. `queries` and `keys` are then the maximum lengths.
    pub ragged: Option<Lengths>,
    /// A bias of (heads, queries, keys).
    pub bias: bool,
    /// It has as many queries as keys, and no other mask or bias.
    pub function: Option<Function>,
    pub distribution: Distribution,
    pub modes: Vec<Mode>,
}

#[derive(Clone, Debug)]
pub struct Lengths {
    pub queries: Vec<usize>,
    pub keys: Vec<usize>,
}

/// A workload's inputs, all contiguous.
#[derive(Clone, Copy)]
pub struct Operands {
    pub q: View,
    pub k: View,
    pub v: View,
    /// The output's gradient, which has the output's layout.
    pub grad: View,
    /// `cu_seqlens_q` and `cu_seqlens_k`.
    pub offsets: Option<[View; 2]>,
    pub mask: Option<View>,
    pub bias: Option<View>,
    pub of_function: Places,
}

impl Attention {
    /// The forward pass of normal bf16 inputs, (batch, tokens, heads, dim).
    pub fn new([batch, tokens, heads, dim]: [usize; 4]) -> Self {
        Self {
            backward: false,
            dtype: DType::Bf16,
            layout: Layout::Bshd,
            batch,
            queries: tokens,
            keys: tokens,
            heads,
            kv_heads: heads,
            dim,
            value_dim: dim,
            causal: false,
            fp8: false,
            window: None,
            document: None,
            ragged: None,
            bias: false,
            function: None,
            distribution: Distribution::Normal,
            modes: vec![Mode::Native],
        }
    }

    pub fn ragged(self, queries: &[usize], keys: &[usize]) -> Self {
        let longest = |lengths: &[usize]| lengths.iter().copied().max().unwrap_or(0);
        let ragged = Some(Lengths { queries: queries.to_vec(), keys: keys.to_vec() });
        Self { batch: queries.len(), queries: longest(queries), keys: longest(keys), ragged, ..self }
    }

    /// `cu_seqlens_q` and `cu_seqlens_k`, if any mode or peer may take the workload packed.
    pub fn offsets(&self) -> Option<[Vec<i32>; 2]> {
        let cut = |tokens: usize| {
            let document = self.document.unwrap_or(tokens).max(1);
            let lengths = (0..tokens).step_by(document).map(|start| document.min(tokens - start));
            lengths.collect::<Vec<_>>().repeat(self.batch)
        };
        let packable = self.has_mask() || self.modes.contains(&Mode::Packed);
        let uniform = || packable.then(|| Lengths { queries: cut(self.queries), keys: cut(self.keys) });
        self.ragged.clone().or_else(uniform).map(|Lengths { queries, keys }| [cu_seqlens(&queries), cu_seqlens(&keys)])
    }

    /// The queries and the keys of the whole batch.
    pub fn total_tokens(&self) -> (usize, usize) {
        match &self.ragged {
            Some(Lengths { queries, keys }) => (queries.iter().sum(), keys.iter().sum()),
            None => (self.batch * self.queries, self.batch * self.keys),
        }
    }

    fn has_mask(&self) -> bool {
        self.window.is_some() || self.document.is_some()
    }

    /// The boolean mask of a workload with as many queries as keys.
    pub fn sees(&self, query: usize, key: usize) -> bool {
        (!self.causal || key <= query)
            && self.window.is_none_or(|window| query <= key + window)
            && self.document.is_none_or(|document| query / document == key / document)
    }

    /// The layouts of its inputs, at address 0.
    pub fn operands(&self) -> Result<Operands> {
        let layout = |dtype, shape: &[usize]| View::contiguous("a tensor of the workload", 0, dtype, shape);
        let tensor = |packed_tokens, tokens, heads, dim| match (&self.ragged, self.layout) {
            (Some(_), _) => layout(self.dtype, &[packed_tokens, heads, dim]),
            (None, Layout::Bshd) => layout(self.dtype, &[self.batch, tokens, heads, dim]),
            (None, Layout::Bhsd) => layout(self.dtype, &[self.batch, heads, tokens, dim]),
        };
        let (all_queries, all_keys) = self.total_tokens();
        let offsets = self.offsets().map(|[offsets, _]| layout(DType::I32, &[offsets.len()])).transpose()?;
        let of_function = self.function.map(|function| function.inputs(self)).transpose()?.unwrap_or_default();
        Ok(Operands {
            q: tensor(all_queries, self.queries, self.heads, self.dim)?,
            k: tensor(all_keys, self.keys, self.kv_heads, self.dim)?,
            v: tensor(all_keys, self.keys, self.kv_heads, self.value_dim)?,
            grad: tensor(all_queries, self.queries, self.heads, self.value_dim)?,
            offsets: offsets.map(|offsets| [offsets; 2]),
            mask: self.has_mask().then(|| layout(DType::Bool, &[self.queries, self.keys])).transpose()?,
            bias: self.bias.then(|| layout(self.dtype, &[1, self.heads, self.queries, self.keys])).transpose()?,
            of_function: Places::new(|name| of_function.iter().find(|it| it.name == name).map(|it| it.layout)),
        })
    }

    fn is_packed(&self, mode: Mode) -> bool {
        self.ragged.is_some() || mode == Mode::Packed || (self.document.is_some() && mode != Mode::Mask)
    }

    /// Views q, k, v, the output or a gradient as `mode` takes it: packed modes merge the batch and token axes.
    pub fn shaped(&self, mode: Mode, view: View) -> Result<View> {
        match *view.shape() {
            [batch, tokens, heads, dim] if self.is_packed(mode) => {
                View::contiguous("a tensor of the workload", view.address, view.dtype, &[batch * tokens, heads, dim])
            }
            _ => Ok(view),
        }
    }

    pub fn call(&self, mode: Mode, operands: &Operands) -> Result<Call> {
        let [q, k, v] = [operands.q, operands.k, operands.v].map(|view| self.shaped(mode, view));
        let allows_8_bits = self.fp8 && mode != Mode::Wide;
        let call = Call { layout: self.layout, bias: operands.bias, allows_8_bits, ..Call::new(q?, k?, v?) };
        if let Some(function) = self.function {
            let built_in = function.built_in(call).filter(|_| mode == Mode::BuiltIn);
            return built_in.map_or_else(|| function.added_to(call, self, &operands.of_function), Ok);
        }
        let offsets = operands.offsets.filter(|_| self.is_packed(mode));
        Ok(match mode {
            Mode::Mask => Call { mask: operands.mask, ..call },
            _ => Call {
                offsets: offsets.map(|[queries, keys]| Offsets { queries, keys }),
                causal: if self.causal { Causal::BottomRight } else { Causal::No },
                window: [self.window.map_or(-1, |keys| keys as i64), -1],
                ..call
            },
        })
    }

    /// The problem for the reference, in a mode whose results have the operands' shapes.
    pub fn problem(&self, operands: &Operands) -> Result<Problem> {
        Problem::new(&self.call(if self.document.is_some() { Mode::Mask } else { Mode::Native }, operands)?)
    }

    /// The query-key pairs of one head that are not masked.
    fn pairs(&self) -> Result<u64> {
        if let Some(function) = self.function {
            let seen = (0..self.queries).flat_map(|query| function.seen(query, self.keys));
            return Ok(self.batch as u64 * seen.map(|keys| keys.len() as u64).sum::<u64>());
        }
        let problem = Problem::new(&self.call(Mode::Native, &self.operands()?)?)?;
        // The queries' offsets are read first.
        let mut offsets = self.offsets().into_iter().flatten();
        let sequences = problem.list_sequences(|_| Ok(offsets.next().unwrap_or_default()))?;
        Ok(sequences.iter().map(|sequence| sequence.visible_pairs(problem.window)).sum())
    }

    pub fn flops(&self) -> Result<u64> {
        let depth = if self.backward { 3 * self.dim + 2 * self.value_dim } else { self.dim + self.value_dim };
        Ok(self.pairs()?.saturating_mul(self.heads as u64).saturating_mul(2 * depth as u64))
    }

    /// With a smaller batch, or else fewer heads, or else shorter sequences.
    pub fn smaller(mut self) -> Option<Self> {
        let group = self.heads / self.kv_heads;
        if self.batch > 1 && self.ragged.is_none() {
            self.batch /= 2;
        } else if self.heads > 2 && self.kv_heads > 1 {
            self.kv_heads = self.kv_heads.div_ceil(2);
            self.heads = self.kv_heads * group;
        } else if self.heads > 2 {
            self.heads = self.heads.div_ceil(2);
        } else if self.queries.max(self.keys) > 1 {
            let packed = self.ragged.iter_mut().flat_map(|Lengths { queries, keys }| queries.iter_mut().chain(keys));
            let lengths = [&mut self.queries, &mut self.keys].into_iter().chain(packed);
            lengths.chain(&mut self.window).chain(&mut self.document).for_each(|length| *length = length.div_ceil(2));
        } else {
            return None;
        }
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flops_count_only_visible_pairs() {
        let plain = Attention { value_dim: 2, ..Attention::new([2, 10, 3, 4]) };
        let causal = Attention { causal: true, ..plain.clone() };
        for (workload, pairs) in [
            (plain.clone(), 200),
            (causal.clone(), 110),
            (Attention { window: Some(1), ..causal.clone() }, 38),
            (Attention { document: Some(4), ..causal }, 46),
            (plain.ragged(&[1, 1], &[1, 1023]), 1024),
        ] {
            assert_eq!(workload.flops(), Ok(2 * pairs * 3 * (4 + 2)), "{workload:?}");
            assert_eq!(Attention { backward: true, ..workload }.flops(), Ok(2 * pairs * 3 * (12 + 4)));
        }
    }
}
