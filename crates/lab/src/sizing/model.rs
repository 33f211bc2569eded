//! A transformer's sizes, and the work that they give one GPU in a forward pass.

use undivided_core::{DType, Result, ensure};

use crate::operations::attention::Attention;
use crate::operations::matmul::Matmul;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The MLP's intermediate size, in the layers without experts.
    pub mlp: usize,
    /// Whether the MLP's up projection is twice as wide, for a gate.
    pub gated: bool,
    pub vocab: usize,
    pub layers: usize,
    /// Whether the logits use the embedding's weights.
    pub tied: bool,
    pub experts: Option<Experts>,
    pub mla: Option<Mla>,
}

/// A mixture of experts in place of the MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    pub count: usize,
    /// How many of them each token is routed to.
    pub top_k: usize,
    pub width: usize,
    /// The width of the shared expert, or 0.
    pub shared: usize,
    /// How many layers have them.
    pub layers: usize,
}

/// Multi-head latent attention (MLA), as in training: keys and values are expanded for every head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mla {
    /// `None`: queries come straight from the hidden state.
    pub query_rank: Option<usize>,
    pub kv_rank: usize,
    /// The part of a key that has RoPE, which all heads share.
    pub rope_dim: usize,
    pub value_dim: usize,
}

/// How a model is run.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub batch: usize,
    pub length: usize,
    /// The tensor-parallel degree.
    pub ranks: usize,
    /// Whether the vocabulary is sharded across the ranks too.
    pub split_vocab: bool,
    /// Whether attention is one causal kernel rather than two GEMMs.
    pub fused: bool,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Gemm(Matmul),
    Attention(CausalAttention),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CausalAttention {
    dtype: DType,
    pub batch: usize,
    pub length: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    value_dim: usize,
}

impl CausalAttention {
    pub fn attention(&self) -> Attention {
        let Self { dtype, batch, length, heads, kv_heads, dim, value_dim } = *self;
        Attention { dtype, kv_heads, value_dim, causal: true, ..Attention::new([batch, length, heads, dim]) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub name: &'static str,
    pub shape: Shape,
    /// How often a forward pass runs it.
    pub repeats: f64,
}

/// The names of EleutherAI's cookbook, and one for fused attention.
pub const BLOCKS: [&str; 8] = [
    "qkv_transform",
    "attention",
    "attention_score",
    "attention_over_value",
    "attention_linear_projection",
    "mlp_h_to_4h",
    "mlp_4h_to_h",
    LOGITS,
];
const LOGITS: &str = "logit_block";

impl Shape {
    pub fn flops(&self) -> f64 {
        match *self {
            Self::Gemm(gemm) => gemm.flops(),
            Self::Attention(CausalAttention { batch, length, heads, dim, value_dim, .. }) => {
                [batch, length, length + 1, heads, dim + value_dim].iter().map(|&size| size as f64).product()
            }
        }
    }
}

impl Block {
    /// The logits come once, after the last layer.
    pub fn is_in_layer(&self) -> bool {
        self.name != LOGITS
    }

    /// Whether it is fused attention, or one of the two GEMMs of unfused attention.
    pub fn is_attention(&self) -> bool {
        matches!(self.name, "attention" | "attention_score" | "attention_over_value")
    }
}

impl Model {
    pub fn mlp_matrices(&self) -> usize {
        2 + usize::from(self.gated)
    }

    fn value_dim(&self) -> usize {
        self.mla.map_or(self.head_dim, |mla| mla.value_dim)
    }

    /// The layers without experts.
    fn dense_layers(&self) -> usize {
        self.layers - self.experts.map_or(0, |experts| experts.layers)
    }

    /// The width that proposals change: the experts' if there are any, or else the MLP's.
    pub fn width(&self) -> usize {
        self.experts.map_or(self.mlp, |experts| experts.width)
    }

    pub fn with_width(self, width: usize) -> Self {
        let moe = self.experts.map(|experts| Self { experts: Some(Experts { width, ..experts }), ..self });
        moe.unwrap_or(Self { mlp: width, ..self })
    }

    /// The parameters that one more unit of [`Self::width`] adds.
    pub fn parameters_per_column(&self) -> f64 {
        let mlps = self.experts.map_or(self.layers, |experts| experts.layers * experts.count);
        mlps as f64 * (self.hidden * self.mlp_matrices()) as f64
    }

    /// The name, input size and output size of each projection before attention, on a rank with these heads.
    fn projections(&self, heads: usize, kv_heads: usize) -> Vec<(&'static str, usize, usize)> {
        let (hidden, dim) = (self.hidden, self.head_dim);
        let Some(Mla { query_rank, kv_rank, rope_dim, value_dim }) = self.mla else {
            return vec![("qkv_transform", hidden, (heads + 2 * kv_heads) * dim)];
        };
        let down = ("qkv_transform", hidden, query_rank.unwrap_or(heads * dim) + kv_rank + rope_dim);
        let queries = query_rank.map(|rank| ("q_up_projection", rank, heads * dim));
        let keys = ("kv_up_projection", kv_rank, heads * (dim.saturating_sub(rope_dim) + value_dim));
        [Some(down), queries, Some(keys)].into_iter().flatten().collect()
    }

    /// Counts the weight matrices and the embedding. Norms, biases and positions would add about 0.1%.
    pub fn parameters(&self) -> f64 {
        self.parameters_with(|experts| experts.count)
    }

    /// Without the experts that a token is not routed to.
    pub fn active_parameters(&self) -> f64 {
        self.parameters_with(|experts| experts.top_k)
    }

    fn parameters_with(&self, counted: fn(&Experts) -> usize) -> f64 {
        let (hidden, matrices) = (self.hidden as f64, self.mlp_matrices() as f64);
        let projections = self.projections(self.heads, self.kv_heads);
        let attention = projections.iter().map(|&(_, inner, columns)| inner as f64 * columns as f64).sum::<f64>()
            + (self.heads * self.value_dim()) as f64 * hidden;
        let moe = self.experts.map_or(0.0, |experts| {
            let columns = (counted(&experts) * experts.width + experts.shared) as f64;
            experts.layers as f64 * (matrices * columns + experts.count as f64)
        });
        let (dense, embeddings) = (self.dense_layers() * self.mlp, self.vocab * (2 - usize::from(self.tied)));
        self.layers as f64 * attention + hidden * (matrices * dense as f64 + moe + embeddings as f64)
    }

    /// Checks that the heads form GQA groups, and that they and the MLPs can be sharded across `ranks` GPUs.
    pub fn check(&self, ranks: usize) -> Result<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        ensure!(
            heads.is_multiple_of(kv_heads),
            Value,
            "expected a multiple of the {kv_heads} KV heads, got {heads} heads"
        );
        if let Some(Mla { rope_dim, .. }) = self.mla {
            ensure!(heads == kv_heads, Value, "expected {heads} KV heads in MLA, got {kv_heads}");
            ensure!(head_dim > rope_dim, Value, "expected a head dim above the RoPE dim, {rope_dim}, got {head_dim}");
        }
        let mut sharded = vec![(heads, "heads")];
        sharded.extend((self.dense_layers() > 0).then_some((self.mlp, "columns of the MLP")));
        if let Some(Experts { count, top_k, width, shared, .. }) = self.experts {
            ensure!(top_k <= count, Value, "expected a top-k of at most the {count} experts, got {top_k}");
            sharded.extend([(width, "columns of an expert"), (shared, "columns of the shared expert")]);
        }
        for (size, what) in sharded {
            ensure!(size.is_multiple_of(ranks), Value, "expected --tp to divide the {size} {what}, got {ranks}");
        }
        ensure!(
            kv_heads.is_multiple_of(ranks) || ranks.is_multiple_of(kv_heads),
            Value,
            "expected --tp to divide the {kv_heads} KV heads or be a multiple of them, got {ranks}"
        );
        Ok(())
    }

    /// One rank's blocks. With more ranks than KV heads, the KV heads are replicated.
    pub fn blocks(&self, setting: &Setting) -> Result<Vec<Block>> {
        self.check(setting.ranks)?;
        let (Self { hidden, head_dim: dim, layers, .. }, Setting { batch, length, ranks, dtype, .. }) =
            (*self, *setting);
        let [heads, kv_heads] = [self.heads, self.kv_heads].map(|size| size.div_ceil(ranks));
        let (tokens, value_dim, mut blocks) = (batch * length, self.value_dim(), Vec::new());
        let mut add = |name, repeats: usize, shape| {
            blocks.extend((repeats > 0).then_some(Block { name, shape, repeats: repeats as f64 }));
        };
        let linears = |[batch, rows]: [usize; 2], inner, columns| {
            Shape::Gemm(Matmul { batch, ..Matmul::linear(dtype, [rows, inner, columns]) })
        };
        let linear = |inner, columns| linears([1, tokens], inner, columns);
        for (name, inner, columns) in self.projections(heads, kv_heads) {
            add(name, layers, linear(inner, columns));
        }
        if setting.fused {
            let attention = CausalAttention { dtype, batch, length, heads, kv_heads, dim, value_dim };
            add("attention", layers, Shape::Attention(attention));
        } else {
            add("attention_score", layers, linears([batch * heads, length], dim, length));
            let over_values = Matmul { batch: batch * heads, ..Matmul::new(dtype, [length, length, value_dim]) };
            add("attention_over_value", layers, Shape::Gemm(over_values));
        }
        add("attention_linear_projection", layers, linear(heads * value_dim, hidden));
        let mut mlps = vec![(["mlp_h_to_4h", "mlp_4h_to_h"], self.dense_layers(), [1, tokens], self.mlp)];
        if let Some(Experts { count, top_k, width, shared, layers }) = self.experts {
            // Routing is assumed to be uniform.
            let routed = tokens.saturating_mul(top_k);
            add("router", layers, linear(hidden, count));
            mlps.push((["experts_up", "experts_down"], layers, [count.min(routed), routed.div_ceil(count)], width));
            if shared > 0 {
                mlps.push((["shared_expert_up", "shared_expert_down"], layers, [1, tokens], shared));
            }
        }
        for ([up, down], repeats, groups, width) in mlps {
            add(up, repeats, linears(groups, hidden, (self.mlp_matrices() - 1) * (width / ranks)));
            add(down, repeats, linears(groups, width / ranks, hidden));
        }
        add(LOGITS, 1, linear(hidden, self.vocab.div_ceil(setting.vocab_ranks())));
        Ok(blocks)
    }

    /// The FLOPs of one rank in a forward pass.
    pub fn flops(&self, setting: &Setting) -> Result<f64> {
        Ok(self.blocks(setting)?.iter().map(|block| block.repeats * block.shape.flops()).sum())
    }

    /// Its useful FLOPs relative to `old`'s. A speed-up is scaled by this, so that a model gains nothing by being
    /// smaller, nor from the logits of padding tokens.
    pub fn relative_work(&self, old: &Self, setting: &Setting) -> Result<f64> {
        Ok(Self { vocab: old.vocab, ..*self }.flops(setting)? / old.flops(setting)?)
    }

    /// Its heads, in words.
    pub fn describe_heads(&self) -> String {
        let grouped = if self.kv_heads == self.heads { String::new() } else { format!(" on {}", self.kv_heads) };
        let mla = self.mla.map(|mla| format!("/{} from a latent of {}", mla.value_dim, mla.kv_rank));
        format!("{} heads{grouped} of dim {}{}", self.heads, self.head_dim, mla.unwrap_or_default())
    }

    pub fn describe(&self) -> String {
        let (Self { hidden, mlp, vocab, .. }, gated) = (self, if self.gated { "gated " } else { "" });
        let mut mlps = Vec::from_iter((self.dense_layers() > 0).then(|| format!("{gated}MLP {mlp}")));
        if let Some(Experts { count, top_k, width, shared, layers }) = self.experts {
            let shared = if shared > 0 { format!(" and a shared one of {shared}") } else { String::new() };
            mlps.push(format!("{top_k} of {count} {gated}experts of {width}{shared} in {layers} layers"));
        }
        format!("hidden {hidden}, {}, {}, vocabulary {vocab}", self.describe_heads(), mlps.join(" or "))
    }
}

impl Setting {
    pub fn vocab_ranks(&self) -> usize {
        if self.split_vocab { self.ranks } else { 1 }
    }

    pub fn describe(&self) -> String {
        let Self { batch, length, ranks, dtype, .. } = self;
        format!("{batch} × {length} tokens in {dtype}, tensor-parallel degree {ranks}")
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const GPT_3: Model = Model {
        hidden: 2560,
        heads: 32,
        kv_heads: 32,
        head_dim: 80,
        mlp: 10240,
        gated: false,
        vocab: 50257,
        layers: 32,
        tied: true,
        experts: None,
        mla: None,
    };
    pub const LLAMA_3: Model = Model {
        hidden: 4096,
        kv_heads: 8,
        head_dim: 128,
        mlp: 14336,
        gated: true,
        vocab: 128_256,
        tied: false,
        ..GPT_3
    };
    pub const SETTING: Setting =
        Setting { batch: 4, length: 2048, ranks: 1, split_vocab: false, fused: true, dtype: DType::F16 };

    #[test]
    fn a_plain_layer_has_the_operations_of_the_usual_formula() {
        let blocks = GPT_3.blocks(&Setting { ranks: 4, fused: false, ..SETTING }).unwrap();
        let layer = blocks.iter().filter(|block| block.is_in_layer()).map(|block| block.shape.flops());
        let (batch, length, hidden) = (4.0, 2048.0, 2560.0);
        assert_eq!(layer.sum::<f64>(), batch * length * hidden * (24.0 * hidden + 4.0 * length) / 4.0);
    }

    #[test]
    fn ranks_shard_heads_and_gates_and_replicate_kv_heads() {
        let blocks = LLAMA_3.blocks(&Setting { ranks: 16, split_vocab: true, ..SETTING }).unwrap();
        let linear = |inner, columns| Shape::Gemm(Matmul::linear(DType::F16, [8192, inner, columns]));
        let attention = Shape::Attention(CausalAttention {
            dtype: DType::F16,
            batch: 4,
            length: 2048,
            heads: 2,
            dim: 128,
            kv_heads: 1,
            value_dim: 128,
        });
        assert_eq!(
            blocks.iter().map(|block| block.shape).collect::<Vec<_>>(),
            [
                linear(4096, 512),
                attention,
                linear(256, 4096),
                linear(4096, 1792),
                linear(896, 4096),
                linear(4096, 8016)
            ]
        );
    }

    #[test]
    fn a_token_takes_two_operations_for_each_active_parameter() {
        let experts = Some(Experts { count: 64, top_k: 6, width: 1408, shared: 2816, layers: 29 });
        for query_rank in [None, Some(1536)] {
            let mla = Some(Mla { query_rank, kv_rank: 512, rope_dim: 64, value_dim: 128 });
            let model = Model { experts, mla, kv_heads: 32, head_dim: 192, tied: true, ..LLAMA_3 };
            let blocks = model.blocks(&SETTING).unwrap();
            let gemms = blocks.iter().filter(|block| !block.is_attention());
            let flops: f64 = gemms.map(|block| block.repeats * block.shape.flops()).sum();
            assert_eq!(flops, 2.0 * 8192.0 * model.active_parameters());
            assert_eq!(model.with_width(1409).parameters() - model.parameters(), model.parameters_per_column());
        }
    }

    #[test]
    fn parameters_are_the_published_ones_less_the_norms() {
        assert_eq!(LLAMA_3.parameters(), 8_030_261_248.0 - 65.0 * 4096.0);
    }
}
