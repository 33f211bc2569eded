//! The two microkernels, each with the order in which it wants its operands packed.
//!
//! Both multiply a **panel** of rows of `a` by a **strip** of columns of `b`.

use crate::memory::Matrix;
use crate::pack::pack;
use crate::simd::amx::{BLOCK, Block, Grid, TILE};
use crate::simd::convert::Stored;
use crate::simd::microkernel::{Panel, ROW_STRIDE, ROWS};
use crate::simd::{Simd, floats, floats_mut, vectorized};
use crate::source::terms;

#[derive(Clone, Copy)]
pub struct Microkernel<S> {
    pub simd: S,
}

impl<S: Simd> Microkernel<S> {
    pub fn panel_rows(&self) -> usize {
        if self.simd.amx().is_some() { BLOCK } else { ROWS }
    }

    pub fn strip_vectors(&self) -> usize {
        if self.simd.amx().is_some() { BLOCK / TILE } else { S::TILE_WIDTH }
    }

    /// The packed lanes of K for `depth` terms.
    pub fn lanes(&self, depth: usize) -> usize {
        depth.div_ceil(terms::<S>()).next_multiple_of(if self.simd.amx().is_some() { TILE } else { 1 })
    }

    /// The vectors that `rows` of `a` take when they are packed.
    pub fn packed_rows(&self, rows: usize, lanes: usize) -> usize {
        match self.simd.amx() {
            Some(_) => rows.next_multiple_of(BLOCK) * lanes / TILE,
            None => rows.next_multiple_of(2) * ROW_STRIDE / S::LANES,
        }
    }

    /// For AMX, a panel's tiles follow each other in the order of their loads. Otherwise its rows are `ROW_STRIDE`
    /// apart.
    pub fn pack_a<T: Stored>(&self, a: Matrix, to: &mut [S::Vector]) {
        if S::PAIRS && self.simd.amx().is_some() {
            let steps = self.lanes(a.size()[1]) / TILE;
            pack::<S, T, true>(self.simd, a, to, |row, step| (row / BLOCK * steps + step) * BLOCK + row % BLOCK);
        } else {
            pack::<S, T, true>(self.simd, a, to, |row, vector| row * (ROW_STRIDE / S::LANES) + vector);
        }
    }

    /// One strip after the other, each with its vectors for one lane of K side by side.
    pub fn pack_b<T: Stored>(&self, b: Matrix, to: &mut [S::Vector]) {
        let (simd, [depth, columns], width) = (self.simd, b.size(), self.strip_vectors());
        let (lanes, shift) = (self.lanes(depth), width.ilog2());
        pack::<S, T, false>(simd, b, to, |lane, vector| {
            (((vector >> shift) * lanes + lane) << shift) + (vector & (width - 1))
        });
        let filled = depth.div_ceil(terms::<S>());
        if filled < lanes {
            vectorized!(simd, {
                for strip in to.chunks_exact_mut(lanes * width).take(columns.div_ceil(width * S::LANES)) {
                    strip[filled * width..].fill(simd.splat(0.0));
                }
            });
        }
    }

    /// Adds `panel · strip` to the first `rows` and `vectors` of `out`, or with `overwrites` replaces them. It may do
    /// the same with the rest of the panel's rows and the strip's columns.
    pub fn multiply(&self, [panel, strip]: [&[S::Vector]; 2], out: Accumulators<S>, ahead: &[usize]) {
        let Accumulators { sums, width, rows, vectors, overwrites } = out;
        let Some(amx) = self.simd.amx() else {
            let panel = Panel { simd: self.simd, left: floats(panel), right: strip, ahead };
            return panel.multiply(vectors, sums, width, overwrites);
        };
        amx.multiply(Block {
            a: Grid { lanes: floats(panel), stride: TILE, tile_strides: [TILE * TILE, BLOCK * TILE] },
            b: Grid::row_major(floats(strip), BLOCK),
            c: Grid::row_major(floats_mut(sums), width * TILE),
            tiles: [rows.div_ceil(TILE), vectors].map(|tiles| tiles.min(2)),
            steps: strip.len() / BLOCK,
            overwrites,
            streams_b: true,
            ahead,
        });
    }
}

pub struct Accumulators<'a, S: Simd> {
    pub sums: &'a mut [S::Vector],
    /// Vectors to the next row.
    pub width: usize,
    pub rows: usize,
    pub vectors: usize,
    pub overwrites: bool,
}
