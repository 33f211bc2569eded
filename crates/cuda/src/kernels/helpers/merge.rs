//! Merges attention outputs over disjoint keys by their LSEs, and the backward pass of that for one part. Outputs have
//! aligned rows, and a thread takes four columns at a time.

use std::f32::consts::{LN_2, LOG2_E};

use undivided_ptx::launch::Kernel;
use undivided_ptx::{F32, Float, I32, Target, for_range, grid, parameters, warp, when};

use super::{TensorArguments, with_task};

/// The parts that one launch merges.
pub const MAX_PARTS: usize = 8;
/// Threads that share a row in the forward pass.
pub const ROW_THREADS: usize = 16;
const COLUMNS: usize = 4;

parameters! {
    pub struct PartArguments => PartParameters {
        out: TensorArguments,
        /// (batch, token, head).
        lse: TensorArguments,
    }
}

impl PartParameters {
    fn load(&self, float: Float, row: &[I32; 3], column: I32) -> [F32; COLUMNS] {
        self.out.at(row).index(column, float.bytes()).load_four(float)
    }

    fn store(&self, float: Float, row: &[I32; 3], column: I32, values: [F32; COLUMNS]) {
        self.out.at(row).index(column, float.bytes()).store_floats(float, &values);
    }
}

/// `exp(lse − base)`; 0 for an empty row, whatever the base.
fn weight(lse: F32, base: F32) -> F32 {
    lse.eq(f32::NEG_INFINITY).select(0.0, ((lse - base) * LOG2_E).exp2())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub parts: usize,
    /// More parts than one launch takes are merged in a chain, whose intermediate results are f32.
    pub first: Float,
    pub others: Float,
    pub merged: Float,
}

parameters! {
    pub struct Arguments => Parameters {
        parts: [PartArguments; MAX_PARTS],
        merged: PartArguments,
        extents: [i32; 4],
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("merge", target, |Parameters { parts, merged, extents }, _| {
            with_task(ROW_THREADS, [extents[0], extents[1], extents[2]], |row| {
                let (parts, own) = (&parts[..self.parts], grid::thread() % ROW_THREADS);
                let lses: Vec<F32> = parts.iter().map(|part| part.lse.at(&row).load()).collect();
                let largest = lses.iter().fold(F32::from(f32::NEG_INFINITY), |largest, &lse| largest.max(lse));
                let weights: Vec<F32> = lses.iter().map(|&lse| weight(lse, largest)).collect();
                let total = weights.iter().fold(F32::from(0.0), |total, &weight| total + weight);
                let inverse = total.eq(0.0).select(0.0, total.recip());
                when(own.eq(0), || merged.lse.at(&row).store(total.log2().mul_add(LN_2, largest)));
                for_range(own * COLUMNS, extents[3], ROW_THREADS * COLUMNS, |column| {
                    let mut sums = [F32::from(0.0); COLUMNS];
                    for (at, part) in parts.iter().enumerate() {
                        let is_empty = lses[at].eq(f32::NEG_INFINITY);
                        for (sum, value) in
                            sums.iter_mut().zip(part.load(if at == 0 { self.first } else { self.others }, &row, column))
                        {
                            *sum = is_empty.select(*sum, value.mul_add(weights[at], *sum));
                        }
                    }
                    merged.store(self.merged, &row, column, sums.map(|sum| sum * inverse));
                });
            });
        })
    }
}

parameters! {
    pub struct BackwardArguments => BackwardParameters {
        part: PartArguments,
        merged: PartArguments,
        grad: PartArguments,
        gradient: PartArguments,
        extents: [i32; 4],
    }
}

/// A warp takes a row.
pub fn build_backward(float: Float, target: Target) -> Kernel {
    super::build::<BackwardArguments>("merge_backward", target, |parameters, _| {
        let BackwardParameters { part, merged, grad, gradient, extents } = parameters;
        with_task(warp::LANES, [extents[0], extents[1], extents[2]], |row| {
            let [lse, merged_lse, grad_lse] = [part, merged, grad].map(|of| of.lse.at(&row).load::<F32>());
            let (weight, slope) = (weight(lse, merged_lse), F32::variable(0.0));
            let weighted = |value: F32| weight.eq(0.0).select(0.0, weight * value);
            for_range(warp::lane() * COLUMNS, extents[3], warp::LANES * COLUMNS, |column| {
                let [own, all, upstream] = [part, merged, grad].map(|of| of.load(float, &row, column));
                (0..COLUMNS).for_each(|at| slope.set((own[at] - all[at]).mul_add(upstream[at], slope)));
                gradient.store(float, &row, column, upstream.map(weighted));
            });
            let slope = warp::sum(slope) + grad_lse;
            when(warp::lane().eq(0), || gradient.lse.at(&row).store(weighted(slope)));
        });
    })
}
