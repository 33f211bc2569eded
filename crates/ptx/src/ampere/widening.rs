//! An FP8 tile as the B operand of a wider `mma.sync`. Each thread widens its own fragments.
//!
//! `ldmatrix` moves pairs of bytes, so a thread gets other elements than the instruction expects. They stay where they
//! are, and the other operand or the result takes their order.

use std::array::from_fn;
use std::cell::RefCell;
use std::collections::HashMap;

use super::mma::{Loader, Operand};
use crate::{Accumulator, Cell, Float, I32, SharedTile, e4m3, warp};

pub fn loader(b: Operand, element: Float) -> Loader<'static> {
    let Float::Half(half) = element else { return f32_loader(b) };
    let (load, loaded) = (b.loader(!b.transposed), RefCell::new(HashMap::new()));
    // One `ldmatrix` serves two k-steps, or two groups of columns.
    let words = move |step, at| *loaded.borrow_mut().entry([step, at]).or_insert_with(|| load(step, at));
    Box::new(move |step, at| {
        if b.transposed {
            let words = words(step / 2, at);
            let [upper, lower] = [0, 2].map(|rows| e4m3::widen(half, words[rows + step % 2]));
            return [upper[0], upper[1], lower[0], lower[1]];
        }
        // A word has two columns of one row, and then of the next.
        let words = words(step, at / 2);
        let [upper, lower] = [0, 1].map(|rows| words[at % 2 * 2 + rows].permute_bytes(0.into(), 0x3120));
        let [upper, lower] = [upper, lower].map(|word| e4m3::widen(half, word));
        [upper[0], lower[0], upper[1], lower[1]]
    })
}

/// It loads each element alone, so the orders are those of f32.
fn f32_loader(b: Operand) -> Loader<'static> {
    let [line, pair] = Accumulator::origin();
    let element = move |row: I32, column: I32, [rows, columns]: [usize; 2]| {
        let place = b.places(row, (columns / 16 % 2).into(), (column & -4) + columns % 16);
        Float::E4m3.decode(place(rows, columns / 32).load::<I32>() >> (column % 4 * 8)).to_bits()
    };
    Box::new(move |step, at| {
        from_fn(|index| match b.transposed {
            true => element(line, pair / 2, [16 * at + index / 2 * 8, 8 * step + index % 2 * 4]),
            false => element(pair + index % 2, line, [8 * step, 16 * at + index / 2 * 8]),
        })
    })
}

/// See [`OperandA::BesideFp8`](super::OperandA::BesideFp8). A thread takes four adjacent elements of every 16.
pub fn reordering_loader(a: Operand) -> Loader<'static> {
    let [row, column] = Accumulator::origin();
    let place = a.places(row, column / 4, column % 4 * 4);
    Box::new(move |step, m_tile| {
        let load = |below: usize| place(m_tile * Accumulator::ROWS + below, step).load_vector::<I32, 2>();
        let [upper, lower] = [0, Cell::HALVES_APART].map(load);
        [upper[0], lower[0], upper[1], lower[1]]
    })
}

/// The warp rewrites its 16 rows of 16-bit elements in place, to be the A operand beside a transposed FP8 tile.
/// `change` is given each pair, and which of the thread's two rows it is of.
pub fn reorder_for_fp8(tile: SharedTile, change: impl Fn(usize, I32) -> I32) {
    let ([row, column], operand) = (Accumulator::origin(), Operand::from(tile));
    let source = operand.places(row, column / 4, column % 4 * 4);
    let targets = [0, 1].map(|chunk| operand.places(row, chunk.into(), column * 2));
    let steps: Vec<usize> = (0..tile.shape.columns / 16).collect();
    for steps in steps.chunks(8) {
        let places = || steps.iter().flat_map(|&step| [0, 1].map(|half| (step, half, half * Cell::HALVES_APART)));
        let fours: Vec<[I32; 2]> = places().map(|(step, _, below)| source(below, step).load_vector()).collect();
        warp::sync();
        for ((step, half, below), four) in places().zip(fours) {
            targets.iter().zip(four).for_each(|(target, pair)| target(below, step).store(change(half, pair)));
        }
    }
}
