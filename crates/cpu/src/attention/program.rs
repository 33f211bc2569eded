//! One of a problem's programs, ready to run on tiles of scores.

use std::ops::Range;

use undivided_core::attention::Sequence;
use undivided_core::attention::score_mod::ScoreMod;
use undivided_expr::{Leaf, Program};

use super::task::Panel;
use crate::memory::Memory;
use crate::simd::Simd;
use crate::simd::expr::{Evaluator, Source};
use crate::tile::Tile;
use crate::tuning::KEY_BLOCK;

/// Which scores a tile holds.
#[derive(Clone, Copy)]
pub struct Indices<'a, V> {
    pub sequence: &'a Sequence,
    pub heads: Source<'a, V>,
    pub queries: Source<'a, V>,
    pub keys: Source<'a, V>,
    /// The tile's rows and columns.
    pub size: [usize; 2],
}

/// The rows of a tile that has one for each key.
pub struct KeyRows([u32; KEY_BLOCK], usize);

impl KeyRows {
    pub fn new(keys: &Range<usize>) -> Self {
        Self(std::array::from_fn(|row| (keys.start + row) as u32), keys.len())
    }

    /// With a column for each of the panel's queries.
    pub fn against<'a, V>(&'a self, &Panel { sequence, head, ref queries }: &Panel<'a>) -> Indices<'a, V> {
        let (heads, keys, size) = (Source::Uniform(head as u32), Source::PerRow(&self.0), [self.1, queries.len()]);
        Indices { sequence, heads, queries: Source::Counting(queries.start as i32), keys, size }
    }
}

/// One thread's.
pub struct TileProgram<S: Simd> {
    evaluator: Evaluator<S>,
    scalars: Vec<f32>,
}

impl<S: Simd> TileProgram<S> {
    pub fn new(simd: S, memory: Memory, score_mod: &ScoreMod, program: Program) -> Self {
        let mut evaluator = Evaluator::new(simd, program);
        if let Some(functions) = score_mod.functions {
            evaluator = evaluator.capturing(functions, functions.tensors().map(|view| memory.gather(view)).collect());
        }
        Self { evaluator, scalars: score_mod.scalars(program) }
    }

    /// Replaces `tile`, the program's input, by its value, and fills `second` with its other output. `loaded` has the
    /// per-head and per-score tensors.
    pub fn run<'a>(
        &mut self,
        indices: &Indices<'a, S::Vector>,
        tile: &mut Tile<S>,
        second: Option<&mut Tile<S>>,
        loaded: &dyn Fn(Leaf) -> Source<'a, S::Vector>,
    ) {
        let [rows, columns] = indices.size;
        tile.reshape(rows, columns);
        let second = second.map(|second| {
            second.reshape(rows, columns);
            second.vectors_mut()
        });
        let source = |leaf| match leaf {
            Leaf::Input(_) => Source::Own,
            Leaf::Query => indices.queries,
            Leaf::Key => indices.keys,
            Leaf::Head => indices.heads,
            Leaf::Sequence => Source::Uniform(indices.sequence.index as u32),
            Leaf::Diagonal => Source::Uniform(indices.sequence.diagonal as u32),
            _ => loaded(leaf),
        };
        let width = tile.width();
        self.evaluator.run(tile.vectors_mut(), width, second, &self.scalars, source);
    }
}

/// For a program that is only a user's function.
pub fn nothing_loaded<'a, V>(leaf: Leaf) -> Source<'a, V> {
    unreachable!("a function does not read {leaf:?}")
}
