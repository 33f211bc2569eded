//! Softmax, add, activations and their gradients: one kernel that reduces rows, writes their results, or both.
//!
//! Some threads of a block share a *span*: a row, or one part of it. In running order they load it, reduce it to
//! [`Stats`] (the online softmax's maximum and sum), merge those across threads, thread blocks or launches, and store
//! the results. A thread takes one *chunk* of loads at a time. A span of one chunk stays in registers; a longer one is
//! read twice.

mod span;
mod stats;

use std::f32::consts::LN_2;

use undivided_core::rowwise::Operation;
use undivided_ptx::hopper::cluster;
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, Target, for_range, min_blocks_per_sm, parameters, when};

use self::span::{Chunk, Span};
use self::stats::{Stats, exp};
use super::helpers::{TensorArguments, VECTOR_BYTES, griddep_sync};

/// The most in a thread block. An SM always holds this many, which leaves each 64 registers.
pub const MAX_THREADS: usize = 1024;
/// The output's index among the tensors.
const OUT: usize = 2;
/// Two f32.
pub const STATS_BYTES: usize = 8;

/// How a thread loads and stores its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Every span consists of aligned vectors.
    Aligned,
    /// Vectors, with scalar accesses before the first and after the last. All tensors are misaligned alike.
    Peeled,
    /// Scalars, with any strides.
    Scalar,
    /// Scalars, with a warp's lanes in adjacent rows: for rows that run across memory.
    Transposed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Whole,
    /// Writes each span's stats to scratch.
    Reduce,
    /// Merges a row's stats from scratch, and writes the results.
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub operation: Operation,
    pub input: Float,
    pub output: Float,
    pub access: Access,
    pub stage: Stage,
    /// Spans in a block.
    pub rows: usize,
    /// Threads that share a span: a power of two.
    pub threads: usize,
    /// Thread blocks that share a row, with a span each, and merge their stats through distributed shared memory.
    pub cluster: usize,
    /// Loads of each input in a thread's chunk.
    pub loads: usize,
    /// Whether a span may be longer than a chunk.
    pub loops: bool,
    /// Whether more than one axis indexes the rows.
    pub nested: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        /// Two inputs, and the output at [`OUT`].
        tensors: [TensorArguments; 3],
        rows: i64,
        /// Of the second and the third axis.
        extents: [i32; 2],
        columns: i64,
        /// Spans in a row.
        parts: i32,
        /// Columns in every span but a row's last.
        span: i32,
        stats: Address,
    }
}

impl Config {
    pub fn name(&self) -> String {
        let way = match self.stage {
            _ if self.operation.is_elementwise() => "",
            Stage::Whole if self.loops || self.cluster > 1 => "_online",
            Stage::Whole => "_row",
            Stage::Reduce => "_parts",
            Stage::Finish => "_merge",
        };
        let cluster = if self.cluster > 1 { format!("_c{}", self.cluster) } else { String::new() };
        format!("{}{way}_{}x{}{cluster}", self.operation.name(), self.threads, self.loads * self.width())
    }

    /// Elements in a load.
    pub fn width(&self) -> usize {
        if matches!(self.access, Access::Aligned | Access::Peeled) { VECTOR_BYTES / self.input.bytes() } else { 1 }
    }

    pub fn build(&self, target: Target) -> Kernel {
        undivided_ptx::build::<Arguments>(&self.name(), target, self.rows * self.threads, |parameters, shared| {
            min_blocks_per_sm(MAX_THREADS / (self.rows * self.threads));
            let span = Span::new(self, parameters);
            if self.cluster > 1 {
                // Arrives early, so that the wait before the stats are sent costs nothing.
                cluster::arrive_relaxed();
            }
            griddep_sync(target);
            let mut held = (!self.loops).then(|| span.load_all());
            let own = match &mut held {
                _ if self.operation.is_elementwise() => Stats::none(),
                _ if self.stage == Stage::Finish => self.read_stats(&span, parameters),
                Some(chunk) => self.reduce(chunk),
                None => {
                    let running = Stats::variable();
                    span.for_each_chunk(|chunk| running.merge(self.reduce(chunk), self));
                    running
                }
            };
            let whole = if self.operation.is_elementwise() { own } else { own.all_reduce(self, &span, shared) };
            let leads = span.exists & span.thread.eq(0);
            if self.stage == Stage::Reduce {
                when(leads, || whole.store(span.stats_address(span.part)));
            } else if self.operation == Operation::Sum {
                when(leads & span.part.eq(0), || span.starts[OUT].store_float(self.output, whole.sum));
            } else if let Some(chunk) = &held {
                self.finish(&span, chunk, whole, (self.stage == Stage::Whole).then_some(own));
            } else {
                span.for_each_chunk(|chunk| self.finish(&span, chunk, whole, None));
            }
        })
    }

    /// For a softmax this leaves the exponentials in the chunk.
    fn reduce(&self, chunk: &mut Chunk) -> Stats {
        let mut max = Stats::none().max;
        if self.operation.is_softmax() {
            max = pairwise(chunk.elements().map(|[x, _]| *x).collect(), F32::max).max(max);
        }
        let term = |[first, second]: &mut [F32; 2]| match self.operation {
            Operation::Softmax => {
                *first = exp(*first - max);
                *first
            }
            Operation::LogSoftmax => exp(*first - max),
            Operation::SoftmaxGradient => *first * *second,
            _ => *first,
        };
        Stats { sum: pairwise(chunk.elements().map(term).collect(), |a, b| a + b), max }
    }

    /// This thread's share of the stats that the previous launch wrote for its row.
    fn read_stats(&self, span: &Span, parameters: &Parameters) -> Stats {
        let running = Stats::variable();
        for_range(span.thread, parameters.parts, self.threads, |part| {
            running.merge(Stats::load(span.stats_address(part)), self);
        });
        running
    }

    /// Writes a chunk's results. `own` is its stats, if it has been through [`Self::reduce`].
    fn finish(&self, span: &Span, chunk: &Chunk, Stats { sum, max }: Stats, own: Option<Stats>) {
        let factor = own.map_or(1.0.into(), |own| exp(own.max - max)) * sum.recip();
        let log_sum = sum.log2() * LN_2;
        span.store(chunk, |[first, second]| match self.operation {
            Operation::Softmax if own.is_some() => first * factor,
            Operation::Softmax => exp(first - max) * factor,
            Operation::LogSoftmax => first - max - log_sum,
            Operation::SoftmaxGradient => second * (first - sum),
            Operation::LogSoftmaxGradient => exp(second).mul_add(-sum, first),
            Operation::Activate(kind) => undivided_expr::ptx::apply(kind.program(), &[first]),
            Operation::ActivationGradient(kind) => {
                undivided_expr::ptx::apply(kind.gradient_program(), &[first, second])
            }
            Operation::Add | Operation::Sum => first + second,
        });
    }
}

/// A pairwise reduction: short dependency chains, and small rounding errors.
pub fn pairwise(mut values: Vec<F32>, combine: impl Fn(F32, F32) -> F32) -> F32 {
    while values.len() > 1 {
        values = values.chunks(2).map(|pair| pair.iter().copied().reduce(&combine).unwrap_or(pair[0])).collect();
    }
    values[0]
}
