//! The score and mask functions that a workload can name. `_peers/functions.py` has the same ones in torch.

use std::ops::Range;

use undivided_core::attention::{BlockLists, BlockMask, Call, Causal, Functions};
use undivided_core::{DType, Result, View};
use undivided_expr::function::Graph;

use super::Attention;
use crate::inputs::{Distribution, Input};

/// Of a block mask.
const BLOCK: usize = 128;
const WINDOW: usize = 1024;
const DOCUMENT: usize = 1500;
/// A neighbourhood is a square of `2·RADIUS + 1` tokens in an image of this width, and stays inside it.
const WIDTH: usize = 64;
const RADIUS: usize = 6;
const SOFTCAP: f64 = 30.0;
/// In the order of [`BlockMask`]'s fields.
const LISTS: [&str; 6] =
    ["kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_num_blocks", "full_q_num_blocks"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Causal,
    /// Causal, but all see the first eighth.
    Prefix,
    /// Causal.
    Window,
    /// Causal, with each token's document in an int64 tensor.
    Documents,
    Neighbourhood,
    /// A tenth of the blocks, as in video models.
    Sparse,
    Softcap,
    Alibi,
    /// A table of biases for each head, by relative position.
    Relative,
}

/// Where a function's [inputs](Function::inputs) lie.
#[derive(Clone, Copy)]
pub struct Places {
    captured: Option<View>,
    lists: [Option<View>; 6],
}

impl Places {
    pub fn new(find: impl Fn(&str) -> Option<View>) -> Self {
        Self { captured: find("captured"), lists: LISTS.map(find) }
    }
}

impl Function {
    pub const NAMES: [(&str, Self); 9] = [
        ("causal", Self::Causal),
        ("prefix", Self::Prefix),
        ("window", Self::Window),
        ("documents", Self::Documents),
        ("neighbourhood", Self::Neighbourhood),
        ("sparse", Self::Sparse),
        ("softcap", Self::Softcap),
        ("alibi", Self::Alibi),
        ("relative", Self::Relative),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    fn is_mask(self) -> bool {
        !matches!(self, Self::Softcap | Self::Alibi | Self::Relative)
    }

    /// The keys that a query sees, of as many as there are queries.
    pub fn seen(self, query: usize, length: usize) -> Vec<Range<usize>> {
        let clipped = |keys: Range<usize>| keys.start.min(length)..keys.end.min(length);
        let around = |at: usize, extent: usize| {
            let centre = at.max(RADIUS).min(last_centre(extent));
            centre - RADIUS..(centre + RADIUS + 1).min(extent)
        };
        let one = match self {
            Self::Causal => 0..query + 1,
            Self::Prefix => 0..(query + 1).max(length / 8),
            Self::Window => query.saturating_sub(WINDOW)..query + 1,
            Self::Documents => query / DOCUMENT * DOCUMENT..query + 1,
            Self::Neighbourhood => {
                let (rows, columns) = (around(query / WIDTH, length.div_ceil(WIDTH)), around(query % WIDTH, WIDTH));
                return rows.map(|row| clipped(row * WIDTH + columns.start..row * WIDTH + columns.end)).collect();
            }
            Self::Sparse => {
                let blocks =
                    (0..length.div_ceil(BLOCK)).filter(|block| (block + 9 * (query / BLOCK)).is_multiple_of(10));
                return blocks.map(|block| clipped(block * BLOCK..(block + 1) * BLOCK)).collect();
            }
            Self::Softcap | Self::Alibi | Self::Relative => 0..length,
        };
        vec![one]
    }

    /// In [postfix notation](Graph::from_postfix).
    fn formula(self, &Attention { queries: length, heads, .. }: &Attention) -> String {
        let near = |part: &str, extent: usize| {
            let centre = format!("query {WIDTH} {part} {RADIUS} clamp_min {} clamp_max", last_centre(extent));
            format!("{centre} key {WIDTH} {part} sub abs {RADIUS} le")
        };
        match self {
            Self::Causal => "key query le".into(),
            Self::Prefix => format!("key query le key {} lt bitwise_or", length / 8),
            Self::Window => format!("key query le query key sub {WINDOW} le bitwise_and"),
            Self::Documents => "key query le query [0] key [0] eq bitwise_and".into(),
            Self::Neighbourhood => {
                format!("{} {} bitwise_and", near("floor_divide", length.div_ceil(WIDTH)), near("remainder", WIDTH))
            }
            Self::Sparse => format!("key {BLOCK} floor_divide query {BLOCK} floor_divide 9 mul add 10 remainder 0 eq"),
            Self::Softcap => format!("score {SOFTCAP:?} div tanh {SOFTCAP:?} mul"),
            Self::Alibi => format!("score query key sub abs head 1 add -8.0 mul {heads} div exp2 mul sub"),
            Self::Relative => format!("score head query key sub {} add [0] add", length - 1),
        }
    }

    /// The tensor that it captures, if any, and its block mask.
    pub fn inputs(self, workload: &Attention) -> Result<Vec<Input>> {
        let (length, mut inputs) = (workload.queries, Vec::new());
        let layout = |dtype, shape: &[usize]| View::contiguous("a tensor of the workload", 0, dtype, shape);
        if self == Self::Relative {
            let table = layout(DType::F32, &[workload.heads, 2 * length - 1])?;
            inputs.push(Input {
                rotated: false,
                refreshed: false,
                ..Input::random("captured", table, Distribution::Normal)
            });
        } else if self == Self::Documents {
            let documents = move || (0..length).flat_map(|token| ((token / DOCUMENT) as i64).to_ne_bytes()).collect();
            inputs.push(Input::given("captured", layout(DType::I64, &[length])?, documents));
        }
        let blocks = length.div_ceil(BLOCK);
        for (at, name) in LISTS.into_iter().enumerate().filter(|_| self.is_mask()) {
            let shape = &[1, 1, blocks, blocks][..if name.ends_with("indices") { 4 } else { 3 }];
            let bytes = move || self.lists(length)[at].iter().flat_map(|entry| entry.to_ne_bytes()).collect();
            inputs.push(Input::given(name, layout(DType::I32, shape)?, bytes));
        }
        Ok(inputs)
    }

    /// As [`LISTS`] names them.
    fn lists(self, length: usize) -> [Vec<i32>; 6] {
        let blocks = length.div_ceil(BLOCK);
        let mut lists = [1, blocks, 1, blocks, 1, 1].map(|each| vec![0; blocks * each]);
        for row in 0..blocks {
            let mut counts = vec![0; blocks];
            for keys in (row * BLOCK..length.min((row + 1) * BLOCK)).flat_map(|query| self.seen(query, length)) {
                for (column, count) in
                    counts.iter_mut().enumerate().take(keys.end.div_ceil(BLOCK)).skip(keys.start / BLOCK)
                {
                    *count += keys.end.min((column + 1) * BLOCK) - keys.start.max(column * BLOCK);
                }
            }
            for (column, count) in counts.into_iter().enumerate().filter(|(_, count)| *count > 0) {
                let is_full = usize::from(count == BLOCK * BLOCK);
                let place = row * blocks + lists[2 * is_full][row] as usize;
                lists[2 * is_full + 1][place] = column as i32;
                lists[2 * is_full][row] += 1;
                lists[4 + is_full][column] += 1;
            }
        }
        lists
    }

    /// `call` with the function.
    pub fn added_to(self, call: Call, workload: &Attention, places: &Places) -> Result<Call> {
        let (formula, tensors) = (self.formula(workload), Vec::from_iter(places.captured));
        let ranks: Vec<_> = tensors.iter().map(|tensor| tensor.shape().len()).collect();
        let (graph, numbers) =
            Graph::from_postfix(if self.is_mask() { ["", &formula] } else { [&formula, ""] }, &ranks);
        let [counts, indices, full_counts, full_indices, of_partial, of_full] = places.lists;
        let lists =
            |counts: Option<View>, indices: Option<View>| Some(BlockLists { counts: counts?, indices: indices? });
        let (full, column_counts) = (lists(full_counts, full_indices), [of_partial, of_full]);
        let block_mask =
            lists(counts, indices).map(|partial| BlockMask { size: [BLOCK; 2], partial, full, column_counts });
        Ok(Call { functions: Some(Functions::new(graph, &numbers, &tensors)?), block_mask, ..call })
    }

    /// `call` with the option that means the same, if there is one.
    pub fn built_in(self, call: Call) -> Option<Call> {
        match self {
            Self::Causal => Some(Call { causal: Causal::BottomRight, ..call }),
            Self::Softcap => Some(Call { softcap: Some(SOFTCAP), ..call }),
            _ => None,
        }
    }
}

fn last_centre(extent: usize) -> usize {
    extent.saturating_sub(RADIUS + 1).max(RADIUS)
}
