//! The backward pass. With n the normalized row and g the output's gradient, rotated back and times the weight:
//!
//! ```text
//! dx = rstd · (g − mean(g) − n · mean(g · n))      RMSNorm has no mean(g)
//! ```
//!
//! For the gradients of the weight and the bias the blocks are persistent. A thread keeps its columns' sums in
//! registers over all its rows, the block writes one row of partial sums, and [`reduce`](super::reduce) adds those.

use undivided_ptx::{F32, Float, I32, Pointer, SharedMemory, for_range, grid, when};

use super::rotation::Angles;
use super::row::{self, Row, Vector};
use super::sums::{RowSums, Statistics, dot, total};
use super::{Backward, Config, Parameters, zip};

struct Loaded {
    x: Vec<F32>,
    /// Rotated back.
    grad: Vec<F32>,
    /// That times the weight.
    weighted: Vec<F32>,
}

pub fn run(config: &Config, backward: Backward, parameters: &Parameters, shared: &mut SharedMemory) {
    let (group, part) = grid::block().div_rem(parameters.parts);
    let (step, parity) = (parameters.parts * config.rows, I32::variable(0));
    let partials = Partials::new(config, parameters);
    let row_at = |first: I32| {
        let within = first + Row::slot(config);
        Row::new(config, parameters, group * parameters.rows + within, within.below(parameters.rows))
    };
    for_range(part * config.rows, parameters.rows, step, |first| {
        let row = row_at(first);
        let angles = Angles::new(&row);
        let loaded = row.source(|vector| {
            let fetch = |vector| row.load(&parameters.grad, backward.grad, vector);
            let (x, mut grad) = (row.load(&parameters.x, config.x, vector), fetch(vector));
            if let Some(angles) = &angles {
                grad = angles.rotate(vector, &grad, fetch);
            }
            let weighted = row.weight(vector).map_or(grad.clone(), |weight| zip(&grad, &weight, |a, b| a * b));
            Loaded { x, grad, weighted }
        });
        if config.gradients() > 0 && !config.loops {
            prefetch(&row_at(first + step), backward);
        }

        let sums = &mut RowSums::new(config, shared, parity.now());
        let center = Statistics::center(&row, sums, &loaded, |own| &own.x);
        let [squares, distances, products, gradients] = sums.over(&loaded, |vector, Loaded { x, weighted, .. }| {
            let [squares, distances] = Statistics::terms(vector, x, center);
            let products = dot(weighted, &Statistics::centered(x, center));
            [squares, distances, Some(products), center.map(|_| total(weighted.clone()))]
        });
        let statistics = Statistics::new(&row, center, [squares, distances]);
        let [products, mean] =
            [products, gradients].map(|sum| sum.map_or(0.0.into(), |sum| sum * parameters.inverse_columns));
        let slope = if center.is_some() { statistics.correction.mul_add(-mean, products) } else { products };
        let slope = -(slope * statistics.rstd);

        loaded.for_each(|at, vector, Loaded { x, grad, weighted }| {
            let normalized = statistics.normalize(x);
            let centered = Statistics::centered(weighted, center.map(|_| mean));
            let unscaled = zip(&normalized, &centered, |n, g| n.mul_add(slope, g));
            let dx = match config.residual {
                true => {
                    let grad_sum = row.load(&parameters.residual, config.x, vector);
                    zip(&unscaled, &grad_sum, |own, other| own.mul_add(statistics.rstd, other))
                }
                false => unscaled.iter().map(|&own| own * statistics.rstd).collect(),
            };
            row.store(&parameters.out, config.out, vector, &dx);
            if backward.dweight {
                partials.add(0, at, vector, |element, sum| grad[element].mul_add(normalized[element], sum));
            }
            if backward.dbias {
                partials.add(usize::from(backward.dweight), at, vector, |element, sum| grad[element] + sum);
            }
        });
        parity.set(parity ^ 1);
    });
    partials.finish(shared);
}

/// The sums leave room for few threads on an SM, too few to cover DRAM's latency. L2's they can.
fn prefetch(next: &Row, backward: Backward) {
    let (config, parameters) = (next.config, next.parameters);
    let tensors = [(&parameters.x, config.x), (&parameters.grad, backward.grad), (&parameters.residual, config.x)];
    for vector in next.chunk(0.into()) {
        when(vector.exists, || {
            for (tensor, float) in &tensors[..2 + usize::from(config.residual)] {
                next.address(tensor, *float, vector).prefetch();
            }
        });
    }
}

/// A thread's sums for the gradients of the parameters. Those of a long row stay in scratch.
struct Partials<'a> {
    /// Has every column.
    whole: Row<'a>,
    /// By gradient, vector of the chunk, and element.
    registers: Vec<Vec<Vec<F32>>>,
}

impl<'a> Partials<'a> {
    fn new(config: &'a Config, parameters: &'a Parameters) -> Self {
        let zeros = || (0..config.width).map(|_| F32::variable(0.0)).collect::<Vec<_>>();
        let of_gradient = |_| (0..config.loads).map(|_| zeros()).collect();
        let registers = (0..if config.loops { 0 } else { config.gradients() }).map(of_gradient).collect();
        let partials = Self { whole: Row::new(config, parameters, 0.into(), true.into()), registers };
        for gradient in (0..config.gradients()).filter(|_| config.loops) {
            partials.whole.source(|_| ()).for_each(|_, vector, ()| {
                let zeros = vec![0.0.into(); config.width];
                row::store(partials.address(gradient, vector.column()), Float::F32, vector.exists, &zeros);
            });
        }
        partials
    }

    fn address(&self, gradient: usize, column: I32) -> Pointer {
        let Row { config, parameters, .. } = self.whole;
        let own = grid::block() * config.partial_rows() + if config.loops { Row::slot(config) } else { 0.into() };
        let row = own.widen() * config.gradients() as i64 + gradient as i64;
        (parameters.partials + row * parameters.columns.widen() * 4i64).index(column, 4)
    }

    /// `added` gives an element's new sum from its old one. `at` is the vector's index in its chunk.
    fn add(&self, gradient: usize, at: usize, vector: Vector, added: impl Fn(usize, F32) -> F32) {
        let config = self.whole.config;
        if !config.loops {
            let sums = self.registers[gradient][at].iter().enumerate();
            return sums.for_each(|(element, &sum)| sum.set(added(element, sum)));
        }
        let place = self.address(gradient, vector.column());
        let sums = row::load(place, Float::F32, config.width, vector.exists, 0).into_iter().enumerate();
        row::store(place, Float::F32, vector.exists, &sums.map(|(at, sum)| added(at, sum)).collect::<Vec<_>>());
    }

    /// Adds the registers of the block's rows through shared memory, and writes them.
    fn finish(&self, shared: &mut SharedMemory) {
        let Row { config, parameters, .. } = self.whole;
        let (chunk, bytes) = (self.whole.chunk(0.into()), 4 * config.threads * config.loads * config.width);
        for (gradient, registers) in self.registers.iter().enumerate() {
            if config.rows == 1 {
                for (vector, sums) in chunk.iter().zip(registers) {
                    row::store(self.address(gradient, vector.column()), Float::F32, vector.exists, sums);
                }
                continue;
            }
            let table = shared.take("partials", config.rows * bytes, 16);
            for (vector, sums) in chunk.iter().zip(registers) {
                let place = table + Row::slot(config) * bytes + vector.column() * 4;
                sums.chunks(4).enumerate().for_each(|(at, four)| (place + 16 * at).store_vector(four));
            }
            grid::sync_block();
            for_range(grid::thread(), parameters.columns, config.rows * config.threads, |column| {
                let terms = (0..config.rows).map(|slot| (table + column * 4 + slot * bytes).load());
                self.address(gradient, column).store(total(terms.collect()));
            });
        }
    }
}
