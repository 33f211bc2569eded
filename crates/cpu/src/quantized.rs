//! Quantizing to FP8, and back.

use std::ops::Range;

use undivided_core::quantized::{BLOCK, Block, Dequantize, Pass, Quantize, Quantized, scale_for};
use undivided_core::{Result, View};

use crate::attention::ranges::chunks;
use crate::memory::Memory;
use crate::simd::{Simd, floats_mut};
use crate::threads::Team;
use crate::tile::Tile;

/// Multiply-adds that take as long as one element.
const ELEMENT_WORK: u64 = 32;

pub fn run<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Pass) -> Result<()> {
    // Rows are read fastest.
    let lies_transposed = |view: &View| view.strides()[2] == 1 && view.strides()[3] != 1;
    match *pass {
        Pass::Quantize(pass) => {
            let Quantize { x, results } = if lies_transposed(&pass.x) { pass.transposed() } else { pass };
            results.iter().flatten().try_for_each(|result| quantize(simd, memory, team, &x, result))
        }
        Pass::Dequantize(pass) => {
            dequantize(simd, memory, team, &if lies_transposed(&pass.out) { pass.transposed() } else { pass })
        }
    }
}

/// The largest of `least` and the finite magnitudes among `values`.
#[inline(always)]
pub fn largest(least: f32, values: &[f32]) -> f32 {
    let bits = values.iter().map(|value| if value.is_finite() { value.abs().to_bits() } else { 0 });
    f32::from_bits(bits.fold(least.to_bits(), u32::max))
}

/// What is rounded to FP8 for `value`. The rounding saturates, which would hide an infinity.
#[inline(always)]
pub fn quotient(value: f32, scale: f32) -> f32 {
    if value.is_finite() { value / scale } else { f32::NAN }
}

/// A task takes whole blocks, and reads them twice.
fn quantize<S: Simd>(simd: S, memory: Memory, team: &Team, x: &View, result: &Quantized) -> Result<()> {
    let (shape, blocks) = (x.shape(), result.scale.blocks);
    let spans = blocks.map(|block| if block == Block::Whole { block } else { Block::Of128 });
    let [down, across] = [0, 1].map(|axis| spans[axis].count(shape[2 + axis]));
    let threads = team.threads_for(x.elements() as u64 * ELEMENT_WORK);
    team.share(shape[0] * shape[1] * down * across, threads, &|tasks| {
        let mut tile = Tile::new(simd, BLOCK, BLOCK)?;
        for task in tasks {
            let (matrix, place) = (task / (down * across), [task / across % down, task % across]);
            let [outer, inner] = [matrix / shape[1], matrix % shape[1]];
            let [rows, columns] = [0, 1].map(|axis| {
                let side = 1 << spans[axis].shift();
                place[axis] * side..shape[2 + axis].min((place[axis] + 1) * side)
            });
            let pieces = chunks(rows.clone(), BLOCK)
                .flat_map(|rows| chunks(columns.clone(), BLOCK).map(move |columns| (rows.clone(), columns)));
            // At most one axis has more than one scale in a task.
            let (mut maxima, by_column) = ([0.0; BLOCK], blocks[1] == Block::One);
            let of_row = |row: usize| if blocks[0] == Block::One { row } else { 0 };
            for (rows, columns) in pieces.clone() {
                memory.pairs(x, outer, inner, rows, columns).load(&mut tile);
                for (row, values) in tile.rows_mut().map(floats_mut).enumerate() {
                    match by_column {
                        true => {
                            maxima.iter_mut().zip(values).for_each(|(most, value)| *most = largest(*most, &[*value]))
                        }
                        false => maxima[of_row(row)] = largest(maxima[of_row(row)], values),
                    }
                }
            }
            let scales = maxima.map(scale_for);
            for (rows, columns) in pieces {
                memory.pairs(x, outer, inner, rows.clone(), columns.clone()).load(&mut tile);
                for (row, values) in tile.rows_mut().map(floats_mut).enumerate() {
                    for (column, value) in values.iter_mut().enumerate() {
                        *value = quotient(*value, scales[if by_column { column } else { of_row(row) }]);
                    }
                }
                memory.pairs(&result.data, outer, inner, rows, columns).store(&tile);
            }
            let own = |axis: usize, indices: &Range<usize>| match blocks[axis] {
                Block::One => indices.clone(),
                _ => place[axis]..place[axis] + 1,
            };
            let own = memory.pairs(&result.scale.view, outer, inner, own(0, &rows), own(1, &columns));
            own.fill(|row, column| scales[row + column]);
        }
        Ok(())
    })
}

fn dequantize<S: Simd>(simd: S, memory: Memory, team: &Team, Dequantize { from, out }: &Dequantize) -> Result<()> {
    /// Rows in a task, and columns in a tile.
    const PART: [usize; 2] = [16, 8 * BLOCK];
    let (shape, scale) = (out.shape(), &from.scale);
    let (down, run) = (shape[2].div_ceil(PART[0]), if scale.blocks[1] == Block::One { 1 } else { BLOCK });
    team.share(shape[0] * shape[1] * down, team.threads_for(out.elements() as u64 * ELEMENT_WORK), &|tasks| {
        let mut tile = Tile::new(simd, PART[0], PART[1])?;
        for task in tasks {
            let [outer, inner, first] = [task / down / shape[1], task / down % shape[1], task % down * PART[0]];
            let rows = first..shape[2].min(first + PART[0]);
            for columns in chunks(0..shape[3], PART[1]) {
                memory.pairs(&from.data, outer, inner, rows.clone(), columns.clone()).load(&mut tile);
                for (row, values) in rows.clone().zip(tile.rows_mut()) {
                    for (column, values) in columns.clone().step_by(run).zip(floats_mut(values).chunks_mut(run)) {
                        let factor = memory.get(&scale.view, &scale.index([outer, inner, row, column]));
                        values.iter_mut().for_each(|value| *value *= factor);
                    }
                }
                memory.pairs(out, outer, inner, rows.clone(), columns).store(&tile);
            }
        }
        Ok(())
    })
}
