//! Problems with no memory behind them, for tests that only plan.

use undivided_cases::Operand;
use undivided_cases::functions::{Blocks, Functions};
use undivided_core::attention::{Backward, BackwardViews, Call, Forward, KeyRange, Offsets, Problem, Saved, Seed};
use undivided_core::{DType, View};
use undivided_cuda::plan::{self, Chip, Plan};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub dtype: DType,
    /// Of q and of v.
    pub dims: [usize; 2],
    /// Batch, queries, keys, heads and KV heads.
    pub sizes: [usize; 5],
    pub padded: bool,
    pub packed: bool,
    pub window: [i64; 2],
    pub scale: f64,
    pub softcap: bool,
    pub alibi: bool,
    pub sinks: bool,
    pub mask: bool,
    /// Its type, if not q's, and which of (batch, heads, queries, keys) it has.
    pub bias: Option<(Option<DType>, [bool; 4])>,
    pub dropout: bool,
    pub deterministic: bool,
    pub lse: bool,
    /// The name of a score function or a mask function of [`Functions`]. A mask function comes with a block mask.
    pub function: Option<&'static str>,
    /// Whether its float tensors get gradients.
    pub learns: bool,
}

impl Options {
    pub const DIMS: [[usize; 2]; 8] =
        [[128, 128], [64, 64], [256, 256], [192, 128], [80, 80], [96, 96], [192, 192], [20, 36]];
    /// Many tiles, a few tiles that are split, and odd lengths that leave masks and biases misaligned.
    const SIZES: [[usize; 5]; 3] = [[4, 4096, 4096, 16, 16], [1, 512, 512, 16, 1], [3, 1001, 777, 12, 4]];
    const BIASES: [Option<(Option<DType>, [bool; 4])>; 5] = [
        None,
        Some((None, [true; 4])),
        Some((Some(DType::F32), [false, true, true, true])),
        Some((None, [true, false, false, true])),
        Some((None, [true, true, true, false])),
    ];
    /// How many values each argument of [`Self::new`] has.
    pub const COUNTS: [usize; 14] =
        [2, Self::DIMS.len(), Self::SIZES.len(), 3, 3, 2, 2, 2, 2, 2, Self::BIASES.len(), 2, 2, 2];
    pub const PLAIN: Self = Self::new([0; 14]);

    pub const fn new(choice: [usize; 14]) -> Self {
        let [
            dtype,
            dims,
            sizes,
            batching,
            window,
            scale,
            softcap,
            alibi,
            sinks,
            mask,
            bias,
            dropout,
            deterministic,
            lse,
        ] = choice;
        Self {
            dtype: [DType::Bf16, DType::F16][dtype],
            dims: Self::DIMS[dims],
            sizes: Self::SIZES[sizes],
            padded: batching == 1,
            packed: batching == 2,
            window: [[-1, -1], [-1, 0], [300, 20]][window],
            scale: [0.1, -0.1][scale],
            softcap: softcap == 1,
            alibi: alibi == 1,
            sinks: sinks == 1,
            mask: mask == 1,
            bias: Self::BIASES[bias],
            dropout: dropout == 1,
            deterministic: deterministic == 1,
            lse: lse == 1,
            function: None,
            learns: false,
        }
    }

    pub fn is_valid(&self) -> bool {
        !self.packed || (!self.mask && self.bias.is_none())
    }

    /// Of the forward pass and of the backward pass.
    pub fn plans(&self, chip: &Chip, flags: bool) -> [Plan; 2] {
        let view = |dtype, shape: &[usize]| View::contiguous("tensor", 1 << 44, dtype, shape).unwrap();
        let ([batch, queries, keys, heads, kv_heads], [dim, value_dim]) = (self.sizes, self.dims);
        let tokens = |length, heads, dim| match self.packed {
            true => view(self.dtype, &[batch * length, heads, dim]),
            false => view(self.dtype, &[batch, length, heads, dim]),
        };
        let scores = [batch, heads, queries, keys];
        let bias = self.bias.map(|(dtype, axes)| {
            view(dtype.unwrap_or(self.dtype), &[0, 1, 2, 3].map(|at| if axes[at] { scores[at] } else { 1 }))
        });
        let named =
            |all: Vec<(&'static str, Functions)>| all.into_iter().find(|(name, _)| Some(*name) == self.function);
        let (mask_mod, place) = (named(Functions::mask_mods(scores)), |it: &Operand| Ok(view(it.dtype, &it.shape)));
        let blocks = mask_mod.as_ref().map(|_| Blocks { size: [128; 2], is_per_head: false });
        let mut functions = mask_mod.or(named(Functions::score_mods(scores))).map(|(_, it)| it.placed(place).unwrap());
        functions.iter_mut().filter(|_| !self.learns).for_each(|functions| functions.learned = 0);
        let call = Call {
            functions,
            block_mask: blocks.map(|blocks| blocks.placed(scores, place).unwrap()),
            offsets: self.packed.then(|| view(DType::I32, &[batch + 1])).map(|it| Offsets { queries: it, keys: it }),
            key_range: self.padded.then(|| view(DType::I32, &[batch])).map(|it| KeyRange { start: it, end: it }),
            scale: Some(self.scale),
            window: self.window,
            softcap: self.softcap.then_some(30.0),
            alibi: self.alibi.then(|| view(DType::F32, &[heads])),
            sinks: self.sinks.then(|| view(self.dtype, &[heads])),
            mask: self.mask.then(|| view(DType::Bool, &[queries, keys])),
            bias,
            dropout: if self.dropout { 0.1 } else { 0.0 },
            seed: Some(Seed::Value(1)),
            ..Call::new(tokens(queries, heads, dim), tokens(keys, kv_heads, dim), tokens(keys, kv_heads, value_dim))
        };
        let (problem, out) = (Problem::new(&call).unwrap(), tokens(queries, heads, value_dim));
        let views = BackwardViews {
            grad: out,
            out,
            saved: Saved::Statistics(problem.statistics_layout().unwrap()),
            grad_lse: None,
            dq: call.q,
            dk: call.k,
            dv: call.v,
            dbias: bias,
            dsinks: call.sinks,
        };
        let mut backward = Backward::new(problem, &views, self.deterministic).unwrap();
        let learned = functions.iter().flat_map(|functions| functions.learned());
        let gradients: Vec<_> = learned.map(|at| problem.captured_gradient_layout(at).unwrap().at(1 << 44)).collect();
        backward.add_captured_gradients(&gradients).unwrap();
        let lse = self.lse.then(|| problem.lse_layout().unwrap().at(1 << 44));
        [
            plan::forward(&Forward::new(problem, &out, lse.as_ref(), None).unwrap(), chip, flags).unwrap(),
            plan::backward(&backward, chip, flags).unwrap(),
        ]
    }
}
