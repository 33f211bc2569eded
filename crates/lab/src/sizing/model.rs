//! A transformer's sizes, and the work that they give one GPU in a forward pass.

use undivided_core::{DType, Result, ensure};

use crate::operations::attention::Attention;
use crate::operations::matmul::Matmul;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    pub hidden: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_dim: usize,
    /// The width between the MLP's two products.
    pub mlp: usize,
    /// Whether the MLP's first product is twice as wide, for a gate.
    pub gated: bool,
    pub vocab: usize,
    pub layers: usize,
    /// Whether the logits use the embedding's weights.
    pub tied: bool,
}

/// How a model is run.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub batch: usize,
    pub length: usize,
    /// The tensor-parallel degree.
    pub ranks: usize,
    /// Whether the ranks share out the vocabulary too.
    pub split_vocab: bool,
    /// Whether attention is one causal kernel rather than two products.
    pub fused: bool,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Product(Matmul),
    Attention(Heads),
}

/// Causal attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    dtype: DType,
    /// (batch, length, heads, dim).
    pub sizes: [usize; 4],
    key_heads: usize,
}

impl Heads {
    pub fn attention(&self) -> Attention {
        Attention { dtype: self.dtype, key_heads: self.key_heads, causal: true, ..Attention::new(self.sizes) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub name: &'static str,
    pub shape: Shape,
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
    pub fn operations(&self) -> f64 {
        match *self {
            Self::Product(product) => product.operations(),
            Self::Attention(Heads { sizes, .. }) => {
                2.0 * (sizes[1] + 1) as f64 * sizes.iter().map(|&size| size as f64).product::<f64>()
            }
        }
    }
}

impl Block {
    /// The logits come once, after the last layer.
    pub fn is_in_layer(&self) -> bool {
        self.name != LOGITS
    }

    /// Whether it is fused attention, or one of the two products that stand for that.
    pub fn is_attention(&self) -> bool {
        BLOCKS[1..4].contains(&self.name)
    }

    /// How often a forward pass runs it.
    pub fn repeats(&self, model: &Model) -> f64 {
        if self.is_in_layer() { model.layers as f64 } else { 1.0 }
    }
}

impl Model {
    pub fn mlp_matrices(&self) -> usize {
        2 + usize::from(self.gated)
    }

    /// In the matrices and the embedding. Norms, biases and positions add a thousandth or so.
    pub fn parameters(&self) -> f64 {
        let attention = 2.0 * (self.heads + self.key_heads) as f64 * self.head_dim as f64;
        let layer = attention + (self.mlp_matrices() * self.mlp) as f64;
        self.hidden as f64 * (self.layers as f64 * layer + (self.vocab * (2 - usize::from(self.tied))) as f64)
    }

    /// Checks that the heads form groups, and that `ranks` GPUs can share them and the MLP.
    pub fn check(&self, ranks: usize) -> Result<()> {
        let Self { heads, key_heads, mlp, .. } = *self;
        ensure!(heads.is_multiple_of(key_heads), Value, "{heads} heads are no multiple of the {key_heads} key heads");
        for (size, what) in [(heads, "heads"), (mlp, "columns of the MLP")] {
            ensure!(
                size.is_multiple_of(ranks),
                Value,
                "a tensor-parallel degree of {ranks} does not divide the {size} {what}"
            );
        }
        ensure!(
            key_heads.is_multiple_of(ranks) || ranks.is_multiple_of(key_heads),
            Value,
            "a tensor-parallel degree of {ranks} neither divides the {key_heads} key heads nor is a multiple of them"
        );
        Ok(())
    }

    /// One rank's blocks, in running order. Where ranks outnumber key heads, each has a copy of one.
    pub fn blocks(&self, setting: &Setting) -> Result<Vec<Block>> {
        self.check(setting.ranks)?;
        let (Self { hidden, head_dim: dim, .. }, Setting { batch, length, ranks, dtype, .. }) = (*self, *setting);
        let [heads, key_heads, mlp] = [self.heads, self.key_heads, self.mlp].map(|size| size.div_ceil(ranks));
        let linear = |inner, columns| Some(Shape::Product(Matmul::linear(dtype, [batch * length, inner, columns])));
        let by_head = |product| (!setting.fused).then_some(Shape::Product(Matmul { batch: batch * heads, ..product }));
        let shapes = [
            linear(hidden, (heads + 2 * key_heads) * dim),
            setting.fused.then_some(Shape::Attention(Heads { dtype, sizes: [batch, length, heads, dim], key_heads })),
            by_head(Matmul::linear(dtype, [length, dim, length])),
            by_head(Matmul::new(dtype, [length, length, dim])),
            linear(heads * dim, hidden),
            linear(hidden, (self.mlp_matrices() - 1) * mlp),
            linear(mlp, hidden),
            linear(hidden, self.vocab.div_ceil(setting.vocab_ranks())),
        ];
        Ok(BLOCKS.into_iter().zip(shapes).filter_map(|(name, shape)| Some(Block { name, shape: shape? })).collect())
    }

    /// Of one rank in a forward pass.
    pub fn operations(&self, setting: &Setting) -> Result<f64> {
        Ok(self.blocks(setting)?.iter().map(|block| block.repeats(self) * block.shape.operations()).sum())
    }

    /// Its useful operations over those of `old`. A gain is multiplied by this, so that a model gains nothing by being
    /// smaller, nor by having logits for tokens that don't exist.
    pub fn work_beside(&self, old: &Self, setting: &Setting) -> Result<f64> {
        Ok(Self { vocab: old.vocab, ..*self }.operations(setting)? / old.operations(setting)?)
    }

    /// Its heads, in words.
    pub fn describe_heads(&self) -> String {
        let grouped = if self.key_heads == self.heads { String::new() } else { format!(" on {}", self.key_heads) };
        format!("{} heads{grouped} of dim {}", self.heads, self.head_dim)
    }

    pub fn describe(&self) -> String {
        let (Self { hidden, mlp, vocab, .. }, gated) = (self, if self.gated { "gated " } else { "" });
        format!("hidden {hidden}, {}, {gated}MLP {mlp}, vocabulary {vocab}", self.describe_heads())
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
        key_heads: 32,
        head_dim: 80,
        mlp: 10240,
        gated: false,
        vocab: 50257,
        layers: 32,
        tied: true,
    };
    pub const LLAMA_3: Model = Model {
        hidden: 4096,
        key_heads: 8,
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
        let layer = blocks.iter().filter(|block| block.is_in_layer()).map(|block| block.shape.operations());
        let (batch, length, hidden) = (4.0, 2048.0, 2560.0);
        assert_eq!(layer.sum::<f64>(), batch * length * hidden * (24.0 * hidden + 4.0 * length) / 4.0);
    }

    #[test]
    fn ranks_share_heads_and_gates_and_copy_key_heads() {
        let blocks = LLAMA_3.blocks(&Setting { ranks: 16, split_vocab: true, ..SETTING }).unwrap();
        let linear = |inner, columns| Shape::Product(Matmul::linear(DType::F16, [8192, inner, columns]));
        let attention = Shape::Attention(Heads { dtype: DType::F16, sizes: [4, 2048, 2, 128], key_heads: 1 });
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
    fn parameters_are_the_published_ones_less_the_norms() {
        assert_eq!(LLAMA_3.parameters(), 8_030_261_248.0 - 65.0 * 4096.0);
    }
}
