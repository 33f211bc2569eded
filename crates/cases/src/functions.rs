//! Users' functions and block masks, as a case holds them, and those that people write.

use undivided_core::attention::block_mask::{FULL, PARTIAL, UNLISTED};
use undivided_core::attention::{self, BlockLists, BlockMask};
use undivided_core::{DType, Result, View};
use undivided_expr::function::Graph;

use crate::{Fill, Operand, Storage};

/// A score function and a mask function, in [postfix notation](Graph::from_postfix). Float tensors get gradients.
#[derive(Clone, Default)]
pub struct Functions {
    pub formulas: [String; 2],
    pub tensors: Vec<Operand>,
    /// Those of floats get gradients.
    pub learns: bool,
}

impl Functions {
    pub fn new(score_mod: &str, mask_mod: &str, tensors: impl Into<Vec<Operand>>) -> Self {
        Self { formulas: [score_mod, mask_mod].map(Into::into), tensors: tensors.into(), learns: true }
    }

    /// `place` puts a tensor into memory.
    pub fn placed(&self, place: impl FnMut(&Operand) -> Result<View>) -> Result<attention::Functions> {
        let ranks: Vec<_> = self.tensors.iter().map(|tensor| tensor.shape.len()).collect();
        let (graph, numbers) = Graph::from_postfix(self.formulas.each_ref().map(String::as_str), &ranks);
        let views = self.tensors.iter().map(place).collect::<Result<Vec<_>>>()?;
        let mut functions = attention::Functions::new(graph, &numbers, &views)?;
        let is_learned = |view: &View| u32::from(self.learns && view.dtype.is_float());
        functions.learned = views.iter().rev().fold(0, |bits, view| 2 * bits + is_learned(view));
        Ok(functions)
    }

    /// Score functions for scores of this shape, by name.
    pub fn score_mods([batch, heads, queries, keys]: [usize; 4]) -> Vec<(&'static str, Self)> {
        let floats = |dtype, shape: &[usize]| Operand::new(dtype, shape, Fill::normal(shape.len() as u64, 1.0));
        let score = |formula: &str, tensors: &[Operand]| Self::new(formula, "", tensors);
        let (table, longest) = (floats(DType::Bf16, &[heads, queries + keys]), queries.max(keys));
        let positions = Operand::new(DType::I64, &[longest], Fill::by(|[.., at]| (at * at % 97) as f64 * -1e13));
        let bucket = "query key sub abs 1 add float log 1.5 mul int64 7 minimum";
        vec![
            ("softcap", score("score 3.0 div tanh 3.0 mul", &[])),
            ("alibi", score("score key query sub head 1 add -2.0 mul exp2 mul add", &[])),
            ("table", score(&format!("score head query key sub {keys} add [0] add"), &[table])),
            ("buckets", score(&format!("score {bucket} head [0] add"), &[floats(DType::F32, &[8, heads])])),
            (
                "gates",
                score(
                    "score head [0] sigmoid mul batch key neg [1] add [2] mul",
                    &[
                        floats(DType::F16, &[heads]),
                        floats(DType::F32, &[batch, keys]).stored(Storage::Transposed),
                        Operand::new(DType::F32, &[], Fill::all(0.75)),
                    ],
                ),
            ),
            ("hiding", score("query key add -3 remainder 0 eq -inf score where", &[])),
            ("long", score("score query [0] key [0] sub key 77 sub floor_divide 5 remainder add", &[positions])),
            (
                "math",
                score(
                    "score query key add sqrt sin mul key 3 div floor log1p add query key sub 7 floor_divide 8 div sub",
                    &[],
                ),
            ),
        ]
    }

    /// Likewise mask functions.
    pub fn mask_mods([batch, _, queries, keys]: [usize; 4]) -> Vec<(&'static str, Self)> {
        let mask = |formula: &str, tensors: &[Operand]| Self::new("", formula, tensors);
        let documents = Fill::by(|[_, _, batch, token]| (token / (70 + 150 * batch)) as f64);
        let prefixes = Operand::new(DType::I32, &[batch], Fill::by(|[.., batch]| (17 + 100 * batch) as f64));
        let padding = Operand::mask(&[keys], |[.., key]| key % 128 < 100);
        let near = |part: &str| format!("query 13 {part} key 13 {part} sub abs 3 le");
        vec![
            ("causal", mask("key query le", &[])),
            ("prefix", mask("key query le key batch [0] lt bitwise_or key [1] bitwise_and", &[prefixes, padding])),
            ("window_per_head", mask("query key sub abs head 100 mul 20 add le", &[])),
            (
                "documents",
                mask(
                    "batch query [0] batch key [0] eq",
                    &[Operand::new(DType::I64, &[batch, queries.max(keys)], documents)],
                ),
            ),
            ("neighbourhood", mask(&format!("{} {} bitwise_and", near("floor_divide"), near("remainder")), &[])),
        ]
    }
}

/// A block mask whose kinds are seeded.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub size: [usize; 2],
    pub is_per_head: bool,
}

impl Blocks {
    /// For scores of this shape. The lists run backwards, and the entries beyond their counts name a block too.
    pub fn placed(
        &self,
        [_, heads, queries, keys]: [usize; 4],
        mut place: impl FnMut(&Operand) -> Result<View>,
    ) -> Result<BlockMask> {
        let (heads, rows, columns) =
            (if self.is_per_head { heads } else { 1 }, queries.div_ceil(self.size[0]), keys.div_ceil(self.size[1]));
        let kind_of = |head: usize, row: usize, column: usize| {
            [PARTIAL, FULL, UNLISTED, UNLISTED, PARTIAL][(head + 2 * row + column * (row + 1) + column / 3) % 5]
        };
        let mut integers = |shape: &[usize], fill| place(&Operand::new(DType::I32, shape, fill));
        let [partial, full] = [PARTIAL, FULL].map(|kind| -> Result<_> {
            let list = move |head, row| (0..columns).rev().filter(move |&column| kind_of(head, row, column) == kind);
            let counts =
                integers(&[1, heads, rows], Fill::by(move |[_, _, head, row]| list(head, row).count() as f64))?;
            let entry = move |[_, head, row, at]: [usize; 4]| list(head, row).nth(at).unwrap_or(0) as f64;
            let indices = integers(&[1, heads, rows, columns], Fill::by(entry))?;
            let in_column = move |[_, _, head, column]: [usize; 4]| {
                (0..rows).filter(|&row| kind_of(head, row, column) == kind).count() as f64
            };
            Ok((BlockLists { counts, indices }, Some(integers(&[1, heads, columns], Fill::by(in_column))?)))
        });
        let (partial, full) = (partial?, full?);
        Ok(BlockMask { size: self.size, partial: partial.0, full: Some(full.0), column_counts: [partial.1, full.1] })
    }
}
