//! Softmax, add and their gradients: one kernel that summarises rows, finishes them, or both.
//!
//! Some threads of a block share a **span**: a row, or one part of it. Each takes a **chunk** of loads at a time. A span
//! of one chunk stays in registers between its summary and its results; a longer one is read again.

mod span;
mod summary;

use std::f32::consts::LN_2;

use undivided_core::rowwise::Operation;
use undivided_ptx::hopper::cluster;
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, Target, for_range, hopper, min_blocks_per_sm, parameters, when};

use self::span::{Chunk, Span};
use self::summary::{Summary, exp};
use super::helpers::TensorArguments;
use super::matmul::activation;

/// Bytes in the widest load.
pub const VECTOR_BYTES: usize = 16;
/// In a block. A multiprocessor always holds this many, which leaves each 64 registers.
pub const MOST_THREADS: usize = 1024;
/// Two f32.
pub const SUMMARY_BYTES: usize = 8;

/// How a thread reaches its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Every span consists of aligned vectors.
    Aligned,
    /// Vectors, and single elements before the first and after the last. All tensors are misaligned alike.
    Peeled,
    /// Single elements, with any strides.
    Single,
    /// The same, with a warp's lanes in adjacent rows.
    Across,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Whole,
    /// Leaves each span's summary in scratch.
    Summarise,
    /// Merges a row's summaries from scratch, and writes the results.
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
    /// Blocks that share a row, with a span each, and merge their summaries in each other's shared memory.
    pub cluster: usize,
    /// Of each input, in a thread's chunk.
    pub loads: usize,
    /// Whether a span may be longer than a chunk.
    pub loops: bool,
    /// Whether more than one axis numbers the rows.
    pub nested: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        /// Two inputs and the output.
        tensors: [TensorArguments; 3],
        rows: i64,
        /// Of the second and the third axis.
        extents: [i32; 2],
        columns: i64,
        /// Spans in a row.
        parts: i32,
        /// Columns in every span but a row's last.
        span: i32,
        summaries: Address,
    }
}

impl Config {
    pub fn name(&self) -> String {
        let way = match self.stage {
            _ if self.operation.is_elementwise() => "",
            Stage::Whole if self.loops || self.cluster > 1 => "_online",
            Stage::Whole => "_row",
            Stage::Summarise => "_parts",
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
            min_blocks_per_sm(MOST_THREADS / (self.rows * self.threads));
            let span = Span::new(self, parameters);
            if self.cluster > 1 {
                // By the time that summaries are sent, every block has long shown that it runs.
                cluster::arrive_relaxed();
            }
            if target == Target::Hopper {
                hopper::griddep_wait();
                hopper::griddep_launch_dependents();
            }
            let mut held = (!self.loops).then(|| span.load_all());
            let own = match &mut held {
                _ if self.operation.is_elementwise() => Summary::none(),
                _ if self.stage == Stage::Finish => self.read_summaries(&span, parameters),
                Some(chunk) => self.summarise(chunk),
                None => {
                    let running = Summary::variable();
                    span.for_each_chunk(|chunk| running.absorb(self.summarise(chunk), self));
                    running
                }
            };
            let whole = if self.operation.is_elementwise() { own } else { own.shared_by_span(self, &span, shared) };
            let leads = span.exists & span.slot.eq(0);
            if self.stage == Stage::Summarise {
                when(leads, || whole.store(span.summary(span.part)));
            } else if self.operation == Operation::Sum {
                when(leads & span.part.eq(0), || span.starts[2].store_float(self.output, whole.total));
            } else if let Some(chunk) = &held {
                self.finish(&span, chunk, whole, (self.stage == Stage::Whole).then_some(own));
            } else {
                span.for_each_chunk(|chunk| self.finish(&span, chunk, whole, None));
            }
        })
    }

    /// A softmax leaves its exponentials in the chunk.
    fn summarise(&self, chunk: &mut Chunk) -> Summary {
        let mut largest = Summary::none().largest;
        if self.operation.is_softmax() {
            largest = in_pairs(chunk.elements().map(|[x, _]| *x).collect(), F32::max).max(largest);
        }
        let term = |[first, second]: &mut [F32; 2]| match self.operation {
            Operation::Softmax => {
                *first = exp(*first - largest);
                *first
            }
            Operation::LogSoftmax => exp(*first - largest),
            Operation::SoftmaxGradient => *first * *second,
            _ => *first,
        };
        Summary { total: in_pairs(chunk.elements().map(term).collect(), |a, b| a + b), largest }
    }

    /// This thread's share of those that the launch before left for its row.
    fn read_summaries(&self, span: &Span, parameters: &Parameters) -> Summary {
        let running = Summary::variable();
        for_range(span.slot, parameters.parts, self.threads, |part| {
            running.absorb(Summary::load(span.summary(part)), self);
        });
        running
    }

    /// Writes a chunk's results. `own` is its summary, if it has been summarised.
    fn finish(&self, span: &Span, chunk: &Chunk, Summary { total, largest }: Summary, own: Option<Summary>) {
        let factor = own.map_or(1.0.into(), |own| exp(own.largest - largest)) * total.recip();
        let log_total = total.log2() * LN_2;
        span.store(chunk, |[first, second]| match self.operation {
            Operation::Softmax if own.is_some() => first * factor,
            Operation::Softmax => exp(first - largest) * factor,
            Operation::LogSoftmax => first - largest - log_total,
            Operation::SoftmaxGradient => second * (first - total),
            Operation::LogSoftmaxGradient => exp(second).mul_add(-total, first),
            Operation::Activate(kind) => activation::apply(kind, first),
            Operation::ActivationGradient(kind) => first * activation::slope(kind, second),
            Operation::Add | Operation::Sum => first + second,
        });
    }
}

/// Combines neighbours, level by level: short chains for the scheduler, and small errors.
fn in_pairs(mut values: Vec<F32>, combine: impl Fn(F32, F32) -> F32) -> F32 {
    while values.len() > 1 {
        values = values.chunks(2).map(|pair| pair.iter().copied().reduce(&combine).unwrap_or(pair[0])).collect();
    }
    values[0]
}
