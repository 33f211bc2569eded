//! RMSNorm, LayerNorm and RoPE, and their gradients, in one pass over memory.
//!
//! Some threads of a block share a row, and each takes a *chunk* of vectors at a time. A row of one chunk stays in
//! registers; a longer one is read again for each sweep. The forward pass is here, in running order: add the residual,
//! reduce the row's statistics, and then scale, shift, rotate and store each vector. An FP8 output takes one more
//! reduction, for the row's scale.

mod backward;
pub mod reduce;
mod rotation;
pub mod row;
mod sums;

use undivided_core::norm::Kind;
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, Target, grid, min_blocks_per_sm, parameters};

use self::rotation::Angles;
pub use self::rotation::{RotationArguments, RotationConfig};
use self::row::{Row, Vector};
use self::sums::{RowSums, Statistics};
use super::helpers::{TensorArguments, griddep_sync};
use super::quantized::{Divisor, largest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub kind: Option<Kind>,
    pub x: Float,
    pub out: Float,
    /// Backward, the sum's gradient takes its place.
    pub residual: bool,
    pub weight: Option<Float>,
    pub plus_one: bool,
    pub bias: Option<Float>,
    pub rotation: Option<RotationConfig>,
    pub backward: Option<Backward>,
    /// How many of the three axes that number the rows have more than one element. They are the last.
    pub axes: usize,
    /// Elements in a vector. With more than one, all rows are contiguous and aligned.
    pub width: usize,
    /// Vectors in a thread's chunk.
    pub loads: usize,
    /// Whether a row may be longer than a chunk.
    pub loops: bool,
    /// Threads that share a row: a power of two, or whole warps.
    pub threads: usize,
    /// Rows that a block takes at a time.
    pub rows: usize,
    /// Blocks that an SM must hold, which limits the registers.
    pub resident: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backward {
    pub grad: Float,
    pub dweight: bool,
    pub dbias: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        x: TensorArguments,
        residual: TensorArguments,
        weight: TensorArguments,
        bias: TensorArguments,
        grad: TensorArguments,
        out: TensorArguments,
        sum: TensorArguments,
        /// Of each row of an FP8 output.
        scale: TensorArguments,
        rotation: RotationArguments,
        /// Of the second and the third axis.
        extents: [i32; 2],
        columns: i32,
        inverse_columns: f32,
        eps: f32,
        /// In a group. Without gradients of parameters, all rows are one group.
        rows: i32,
        /// Blocks that share a group.
        parts: i32,
        /// Their f32 sums for the gradients of parameters: (block, row of partials, gradient, column).
        partials: Address,
    }
}

impl Config {
    pub fn name(&self) -> String {
        let steps = [self.kind.map(Kind::name), self.rotation.map(|_| "rotary"), self.backward.map(|_| "backward")];
        let steps: Vec<_> =
            steps.into_iter().flatten().chain((self.out == Float::E4m3).then_some("quantize")).collect();
        format!("{}_{}x{}", steps.join("_"), self.threads, self.loads * self.width)
    }

    pub fn build(&self, target: Target) -> Kernel {
        undivided_ptx::build::<Arguments>(&self.name(), target, self.rows * self.threads, |parameters, shared| {
            min_blocks_per_sm(self.resident);
            griddep_sync(target);
            match self.backward {
                Some(backward) => backward::run(self, backward, parameters, shared),
                None => self.forward(parameters, &mut RowSums::new(self, shared, 0.into())),
            }
        })
    }

    fn forward(&self, parameters: &Parameters, sums: &mut RowSums) {
        let number = grid::block() * self.rows + Row::slot(self);
        let row = Row::new(self, parameters, number, number.lt(parameters.rows));
        let angles = Angles::new(&row);
        let input = |vector: Vector| {
            let x = row.load(&parameters.x, self.x, vector);
            if self.residual { zip(&x, &row.load(&parameters.residual, self.x, vector), |x, y| x + y) } else { x }
        };
        let inputs = row.source(input);
        let statistics = self.kind.map(|_| {
            let center = Statistics::center(&row, sums, &inputs, |x| x);
            Statistics::new(&row, center, sums.over(&inputs, |vector, x| Statistics::terms(vector, x, center)))
        });
        let normalized = |vector: Vector, x: &[F32]| {
            let Some(statistics) = statistics else { return x.to_vec() };
            let values = statistics.normalize(x);
            let bias = self.bias.map(|float| row.load(&parameters.bias, float, vector));
            match (row.weight(vector), bias) {
                (Some(weight), Some(bias)) => (0..x.len()).map(|at| values[at].mul_add(weight[at], bias[at])).collect(),
                (Some(weight), None) => zip(&values, &weight, |value, weight| value * weight),
                (None, Some(bias)) => zip(&values, &bias, |value, bias| value + bias),
                (None, None) => values,
            }
        };
        let result = |vector: Vector, x: &Vec<F32>| {
            let mut values = normalized(vector, x);
            if let Some(angles) = &angles {
                // Another thread holds the partners, but computing them again from L1 costs less than an exchange.
                values = angles.rotate(vector, &values, |partner| normalized(partner, &input(partner)));
            }
            if self.residual {
                row.store(&parameters.sum, self.x, vector, x);
            }
            values
        };
        if self.out != Float::E4m3 {
            return inputs.for_each(|_, vector, x| row.store(&parameters.out, self.out, vector, &result(vector, x)));
        }
        let results = inputs.map(result);
        let most = sums.maximum(&results, |vector, values| vector.exists.select(largest(values.clone()), 0.0));
        let divisor = Divisor::for_block(most);
        let scale = parameters.scale.at(&row.indices);
        scale.store_bits_if(row.exists & Row::thread(self).eq(0), divisor.scale.to_bits(), 4);
        results.for_each(|_, vector, values| {
            let quotients: Vec<_> = values.iter().map(|&value| divisor.quotient(value)).collect();
            row.store(&parameters.out, self.out, vector, &quotients);
        });
    }

    /// The gradients of parameters that it sums.
    pub fn gradients(&self) -> usize {
        self.backward.map_or(0, |backward| usize::from(backward.dweight) + usize::from(backward.dbias))
    }

    /// The rows of partial sums that a block writes for each of those.
    pub fn partial_rows(&self) -> usize {
        if self.loops { self.rows } else { 1 }
    }
}

fn zip(first: &[F32], second: &[F32], combine: impl Fn(F32, F32) -> F32) -> Vec<F32> {
    first.iter().zip(second).map(|(&first, &second)| combine(first, second)).collect()
}
