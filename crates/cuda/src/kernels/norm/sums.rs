//! Sums over a row, and the statistics that are made of them.

use undivided_core::norm::Kind;
use undivided_ptx::{F32, I32, SharedMemory, grid, warp, when};

use super::Config;
use super::row::{Row, Source, Vector};
use crate::kernels::rowwise::pairwise;

pub struct RowSums<'a> {
    config: &'a Config,
    shared: &'a mut SharedMemory,
    /// Which of two tables the warps exchange their sums through. A loop alternates, and so needs no second barrier.
    parity: I32,
}

pub fn total(values: Vec<F32>) -> F32 {
    pairwise(values, |a, b| a + b)
}

pub fn dot(first: &[F32], second: &[F32]) -> F32 {
    first.iter().zip(second).skip(1).fold(first[0] * second[0], |sum, (first, &second)| first.mul_add(second, sum))
}

impl<'a> RowSums<'a> {
    pub fn new(config: &'a Config, shared: &'a mut SharedMemory, parity: I32) -> Self {
        Self { config, shared, parity }
    }

    /// Sums each of a vector's `terms` over the row. All of its threads get the same bits.
    pub fn over<T, const COUNT: usize>(
        &mut self,
        source: &Source<T, impl Fn(Vector) -> T>,
        terms: impl Fn(Vector, &T) -> [Option<F32>; COUNT],
    ) -> [Option<F32>; COUNT] {
        let (running, mut sums) = ([0.0; COUNT].map(F32::variable), [None; COUNT]);
        source.for_each_chunk(|chunk| {
            let terms: Vec<_> = chunk.iter().map(|(vector, own)| terms(*vector, own)).collect();
            for (at, running) in running.into_iter().enumerate() {
                let Some(terms) = terms.iter().map(|terms| terms[at]).collect() else { continue };
                running.set(if self.config.loops { running + total(terms) } else { total(terms) });
                sums[at] = Some(running);
            }
        });
        self.all_reduce(sums.iter_mut().flatten().collect(), |a, b| a + b);
        sums
    }

    /// The largest of 0 and the vectors' `terms`.
    pub fn maximum<T>(&mut self, source: &Source<T, impl Fn(Vector) -> T>, term: impl Fn(Vector, &T) -> F32) -> F32 {
        let mut most = F32::variable(0.0);
        source.for_each(|_, vector, own| most.set(most.max(term(vector, own))));
        self.all_reduce(vec![&mut most], F32::max);
        most
    }

    /// Zero must change nothing in `combine`.
    fn all_reduce(&mut self, mut sums: Vec<&mut F32>, combine: fn(F32, F32) -> F32) {
        let Config { threads, rows, .. } = *self.config;
        sums.iter_mut().for_each(|sum| **sum = warp::reduce(**sum, threads.min(warp::LANES), combine));
        let warps = threads / warp::LANES;
        if warps < 2 {
            return;
        }
        let bytes = 4 * rows * warps;
        let table = self.shared.take("sums", 2 * sums.len() * bytes, 4) + self.parity * (sums.len() * bytes);
        let entry = |sum: usize, warp: I32| table + warp * 4 + sum * bytes;
        when(warp::lane().eq(0), || {
            sums.iter().enumerate().for_each(|(at, sum)| entry(at, grid::thread() / warp::LANES).store(**sum));
        });
        grid::sync_block();
        let (readers, first) = (warps.next_power_of_two(), Row::slot(self.config) * warps);
        let reader = warp::lane() % readers;
        for (at, sum) in sums.into_iter().enumerate() {
            let read: F32 = entry(at, first + reader.min(warps - 1)).load();
            *sum = warp::reduce(reader.lt(warps).select(read, 0.0), readers, combine);
        }
    }
}

/// LayerNorm takes two sweeps. The first finds a *center*, which is the mean but for its rounding errors. The second
/// sums the distances from it and their squares, which corrects the center: a constant row becomes exactly 0.
#[derive(Clone, Copy)]
pub struct Statistics {
    center: Option<F32>,
    /// The mean less the center.
    pub correction: F32,
    pub rstd: F32,
}

impl Statistics {
    /// The first sweep, for LayerNorm.
    pub fn center<T>(
        row: &Row,
        sums: &mut RowSums,
        source: &Source<T, impl Fn(Vector) -> T>,
        x: impl Fn(&T) -> &Vec<F32>,
    ) -> Option<F32> {
        row.config.kind.filter(|&kind| kind == Kind::Layer)?;
        let [sum] = sums.over(source, |_, own| [Some(total(x(own).clone()))]);
        Some(sum? * row.parameters.inverse_columns)
    }

    pub fn centered(x: &[F32], center: Option<F32>) -> Vec<F32> {
        x.iter().map(|&x| center.map_or(x, |center| x - center)).collect()
    }

    /// A vector's terms in the second sweep.
    pub fn terms(vector: Vector, x: &[F32], center: Option<F32>) -> [Option<F32>; 2] {
        let distances = Self::centered(x, center);
        let squares = dot(&distances, &distances);
        match center {
            Some(_) => [squares, total(distances)].map(|term| Some(vector.exists.select(term, 0.0))),
            None => [Some(squares), None],
        }
    }

    /// From the sums of those.
    pub fn new(row: &Row, center: Option<F32>, sums: [Option<F32>; 2]) -> Self {
        let [squares, correction] = sums.map(|sum| sum.map_or(0.0.into(), |sum| sum * row.parameters.inverse_columns));
        let variance = if center.is_some() { correction.mul_add(-correction, squares).max(0.0) } else { squares };
        // With an eps of 0, a row that does not exist would put NaN into the gradients of the parameters.
        Self { center, correction, rstd: row.exists.select((variance + row.parameters.eps).rsqrt(), 0.0) }
    }

    pub fn normalize(&self, x: &[F32]) -> Vec<F32> {
        let corrected = |distance: F32| if self.center.is_some() { distance - self.correction } else { distance };
        Self::centered(x, self.center).into_iter().map(|distance| corrected(distance) * self.rstd).collect()
    }
}
