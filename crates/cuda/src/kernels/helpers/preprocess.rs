//! The backward preprocess: each query's delta = rowsum(dO · O) and LSE. It also zeroes dQaccum.

use std::f32::consts::LOG2_E;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, I32, Pointer, Target, grid, parameters, warp, when};

use super::dq_convert::{DqAccumArguments, Layout};
use super::{TensorArguments, task};
use crate::kernels::parts::Features;
use crate::kernels::parts::geometry::{GeometryParameters, Sequence};
use crate::kernels::parts::scoring::ScoringArguments;

/// The threads that share a row, each reading 16 bytes at a time.
pub const ROW_THREADS: usize = 8;

/// A larger LSE goes into `offset`: converted to base 2 for `shift`, its rounding error could overflow P.
const LARGEST_PLAIN_LSE: f32 = 65536.0;

/// What the backward pass needs of a query: `P = exp2((score − offset) · unit + shift)` and `dS = P · (dP − delta)`.
/// `shift` is −LSE in base 2, relative to `offset`.
#[derive(Clone, Copy)]
pub struct RowStats {
    pub shift: F32,
    pub minus_delta: F32,
    pub offset: F32,
}

impl RowStats {
    pub const SHIFT: usize = 0;
    pub const MINUS_DELTA: usize = 1;
    pub const OFFSET: usize = 2;
    pub const COUNT: usize = 3;
    /// In memory a fourth float follows: the row's contribution to its sink's gradient.
    pub const BYTES: usize = 16;

    pub fn to_array(self) -> [F32; Self::COUNT] {
        [self.shift, self.minus_delta, self.offset]
    }

    /// A query beyond the sequence gets P = 0.
    pub fn of_query(all: Pointer, geometry: &GeometryParameters, sequence: &Sequence, head: I32, query: I32) -> Self {
        let (number, exists) = (geometry.row_number(sequence, head, query), query.lt(sequence.queries.length));
        let [shift, minus_delta, offset, _] =
            (all + exists.select(number, 0i64) * Self::BYTES as i64).load_vector::<F32, 4>();
        Self {
            shift: exists.select(shift, f32::NEG_INFINITY),
            minus_delta: exists.select(minus_delta, 0.0),
            offset: exists.select(offset, 0.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The loads that each thread needs to cover a row.
    pub passes: usize,
    /// The layout of dQaccum, if there is one to zero.
    pub dq_accum: Option<Layout>,
    /// Only `sinks` is read.
    pub features: Features,
}

parameters! {
    pub struct Arguments => Parameters {
        /// (batch, head, query, dim), with rows aligned and zero-padded to 16 bytes.
        out: TensorArguments,
        grad: TensorArguments,
        /// (batch, head, query, 2) statistics, or (batch, head, query) LSE.
        saved: TensorArguments,
        saved_is_lse: i32,
        /// Its address may be null.
        grad_lse: TensorArguments,
        extents: [i32; 4],
        scoring: ScoringArguments,
        row_stats: Address,
        dq_accum: DqAccumArguments,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("attention_backward_preprocess", target, |parameters, _| {
            let Parameters { saved, grad_lse, extents: [batch, heads, queries, dim], scoring, .. } = *parameters;
            let (row, own) = (task(ROW_THREADS, [batch, heads, queries]), grid::thread() % ROW_THREADS);
            let (exists, row) = (row[0].lt(batch), [row[0].min(batch - 1), row[1], row[2]]);
            let bytes = self.element.bytes();
            let dot = (0..self.passes).fold(F32::from(0.0), |sum, pass| {
                let column = (own + pass * ROW_THREADS) * (16 / bytes);
                let [out, grad] = [parameters.out, parameters.grad].map(|tensor| {
                    let words = tensor.at(&row).index(column.lt(dim).select(column, 0), bytes).load_vector::<I32, 4>();
                    words.into_iter().flat_map(|word| self.element.unpack(word))
                });
                column.lt(dim).select(out.zip(grad).fold(sum, |sum, (out, grad)| out.mul_add(grad, sum)), sum)
            });
            let delta = F32::variable(warp::reduce(dot, ROW_THREADS, |a, b| a + b));
            let number = (row[0].widen() * heads.widen() + row[1].widen()) * queries.widen() + row[2].widen();
            if let Some(layout) = self.dq_accum {
                when(exists, || parameters.dq_accum.clear(layout, number, own, ROW_THREADS));
            }
            when(exists & own.eq(0), || {
                when(!grad_lse.address.is_null(), || delta.set(delta - grad_lse.at(&row).load::<F32>()));
                let is_lse = parameters.saved_is_lse.ne(0);
                let [first, last] =
                    [0.into(), is_lse.select(0, 1)].map(|at: I32| saved.at(&row).index(at, 4).load::<F32>());
                let is_empty = last.eq(f32::NEG_INFINITY);
                let lse_is_huge = is_lse & !is_empty & last.abs().gt(LARGEST_PLAIN_LSE);
                let offset = is_lse.select(lse_is_huge.select(last / scoring.unit, 0.0), first);
                let log_sum = is_lse.select(lse_is_huge.select(0.0, last * LOG2_E), last);
                let shift = is_empty.select(f32::NEG_INFINITY, -log_sum);
                let sink = scoring.sink(self.features, row[1]).map_or(0.0.into(), |sink| {
                    let probability = (sink / scoring.unit - offset).mul_add(scoring.unit_log2, shift).exp2();
                    is_empty.select(0.0, -probability * delta)
                });
                (parameters.row_stats + number * RowStats::BYTES as i64).store_vector(&[shift, -delta, offset, sink]);
            });
        })
    }
}
